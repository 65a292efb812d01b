"""The base class and value types of every part's settings."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

_PLAIN_WORDS = (
    ("a valid tuple", "a list such as [64,64]"),
    ("a valid boolean", "true or false"),
    ("a valid integer", "a whole number"),
    ("a valid string", "text"),
    ("a valid ", "a "),
    (" after validation", ""),
)


class Settings(BaseModel):
    """Typed, immutable settings. Only a config file may set a field that is declared `frozen`."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


class Part(Settings):
    """The settings of one part of a run, such as its framework."""

    name: str = Field(frozen=True)
    """The word that chose the part, as `GA` does in `framework=GA`."""


def explain(errors: ValidationError) -> tuple[str, str]:
    """Return the first wrong setting's dotted name, and a message in the user's terms."""
    error = errors.errors()[0]
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    message = re.sub(r"^(Value error,|Input|String|Tuple|Value) ", "", error["msg"])
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        return key, message  # A rule over several fields, which names them itself.
    for theirs, ours in _PLAIN_WORDS:
        message = message.replace(theirs, ours)
    shown = "null" if error["input"] is None else repr(error["input"])
    return key, f"{key} {message}; got {shown}"


def share_of(count: int, proportion: float) -> int:
    """Return that proportion of a count, rounded down. In floats, 0.29 of 100 falls short of 29."""
    return int(proportion * count + 1e-9)


def _whole(value: Any) -> Any:
    """Let `1e6` and a job script's `007` stand for integers."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _tuple(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _pair(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError("takes each size as [height,width]")
    return tuple(value)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+\.?\d*) ?([smhd]?)", value.lower()):
        return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
    if match := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", value):
        days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    # 02:00 is left out on purpose: it means two minutes to SLURM and two hours to most people.
    raise ValueError("should be a duration such as 90, 15m, 2h, 02:00:00 or 1-12:00:00")


_INT32_MAX = 2**31 - 1

Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[Integer, Field(ge=1, le=_INT32_MAX)]
Natural = Annotated[Integer, Field(ge=0, le=_INT32_MAX)]
NonNegative = Annotated[float, Field(ge=0, le=1e30)]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
Fraction = Annotated[float, Field(ge=0, le=1)]
AS_TUPLE = BeforeValidator(_tuple)
LayerSizes = Annotated[tuple[Count, ...], AS_TUPLE, Field(max_length=32)]
Size2D = Annotated[tuple[Count, Count], BeforeValidator(_pair)]
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=1e9)]
"""In seconds."""
