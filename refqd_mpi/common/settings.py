"""The base class and value types of every part's settings."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    PlainSerializer,
    PlainValidator,
    ValidationError,
)

from refqd_mpi.common.kwargs import Kwargs, for_a_folder
from refqd_mpi.common.source import Source
from refqd_mpi.common.text import in_plain_words


class Settings(BaseModel):
    """Typed, immutable settings. Only a config file may set a field that is declared `frozen`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        ser_json_inf_nan="constants",
    )


class Described(Settings):
    """A command's settings. Its `--help` prints each field's docstring."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Part(Settings):
    """The settings of one part of a run, such as its framework."""

    name: str = Field(frozen=True)
    """The word that chose the part, as `GA` does in `framework=GA`."""

    @property
    def folder_name(self) -> str:
        """What it is called in the path of a run's default folder."""
        return self.name


class OpenPart(Part):
    """A part that users may define, and give parameters of their own."""

    kwargs: Annotated[Kwargs, PlainValidator(Kwargs), PlainSerializer(dict)] = Field(
        default=Kwargs(), frozen=True, exclude_if=lambda kwargs: not kwargs
    )
    """The value of each of its parameters."""
    given_kwargs: Annotated[tuple[str, ...], BeforeValidator(tuple)] = Field(
        default=(), frozen=True, exclude=True
    )
    """The names of those that the command gave."""

    @property
    def source(self) -> Source:
        """What finds its definition, and keys whatever is remembered of that."""
        return Source(self.name, self.kwargs)

    @property
    def folder_name(self) -> str:
        """Its name with the parameters that were given.

        Defaults are left out, so that a command keeps its folder when one of them changes.
        """
        words = ",".join(self.kwargs.words()[name] for name in sorted(self.given_kwargs))
        return f"{self.name},{for_a_folder(words)}" if words else self.name


def explain(errors: ValidationError) -> tuple[str, str]:
    """Return the first wrong setting's dotted name, and a message in the user's terms."""
    error = errors.errors()[0]
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if isinstance(error["input"], dict) and error["type"] == "value_error":
        # A rule over several fields, which names them itself.
        return key, error["msg"].removeprefix("Value error, ")
    shown = "null" if error["input"] is None else repr(error["input"])
    return key, f"{key} {in_plain_words(error['msg'])}; got {shown}"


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


def _by_name(kind: Any) -> GetPydanticSchema:
    """Hold `Kwargs` in the order of their names, once each value is found to be of that kind."""
    plain = Annotated[
        dict[str, kind],
        AfterValidator(lambda values: Kwargs(dict(sorted(values.items())))),
        PlainSerializer(dict),
    ]
    return GetPydanticSchema(lambda _, handler: handler(plain))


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
Factors = Annotated[Kwargs, _by_name(NonNegative)]
"""Like any setting that holds `Kwargs`, it is given by its entries, as `SETTING.NAME=VALUE`."""
