"""The types of values that several of these commands take."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

Point = Annotated[
    tuple[float, ...], BeforeValidator(lambda x: tuple(x) if isinstance(x, list) else (x,))
]
ArchiveName = Literal["stored", "measured"]
Inches = Annotated[float, Field(ge=2, le=30)]
