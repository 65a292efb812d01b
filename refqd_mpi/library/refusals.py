"""The command line's refusals are a program's `ValueError`s."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from refqd_mpi.common.errors import Refusal


@contextlib.contextmanager
def as_value_errors() -> Iterator[None]:
    """Turn a `Refusal` that is raised inside into a `ValueError` with the same message."""
    try:
        yield
    except Refusal as refusal:
        raise ValueError(str(refusal)) from None


def optional(module: str, extra: str, who: str) -> Any:
    """Import a module of an optional dependency, or raise an `ImportError` that names the extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{who} needs {error.name}: pip install 'refqd_mpi[{extra}]'") from error
