"""The parameters that a function's signature declares, and the checks on their values."""

import contextlib
import copy
import enum
import functools
import inspect
import math
import numbers
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.kwargs import as_text
from refqd_mpi.common.text import in_plain_words

_Argument = inspect.Parameter
_BY_KEYWORD = (_Argument.POSITIONAL_OR_KEYWORD, _Argument.KEYWORD_ONLY)
_SCALARS = (bool, int, float, str)


class Parameter:
    """One keyword argument. A run records its value as plain data: what JSON can hold.

    Attributes:
        default: as plain data.
        is_text: whether it takes only a string, which must then not be parsed.
    """

    def __init__(self, kind: Any = Any, default: Any = None) -> None:
        self._kind, self._default, self.default = kind, copy.deepcopy(default), plain(default)
        self._adapter = TypeAdapter(kind)
        self.is_text = _is_text(kind)
        with contextlib.suppress(ValueError):  # Python holds no default to its annotation.
            self.default = plain(self._validated(self.default))

    def checked(self, key: str, value: Any) -> Any:
        """Return a value as the run records it, or raise a `Refusal` that calls it `key`."""
        if as_text(value) == as_text(self.default):
            return value
        try:
            return plain(self._validated(plain(value)))
        except ValidationError as errors:
            error, *others = errors.errors()
            if any(isinstance(part, str) for part in error["loc"]) and others:  # A union.
                problem = f" should be of the type {inspect.formatannotation(self._kind)}"
            elif error["type"] == "missing":
                problem = " has too few values"
            else:
                place = "".join(f"[{part}]" for part in error["loc"])
                problem = f"{place} {in_plain_words(error['msg'])}"
            if error["type"] == "int_type" and isinstance(error["input"], float):
                raise Refusal(
                    f"{key}{problem}; got {as_text(value)}. For fractions, declare it as a float"
                ) from None
            raise Refusal(f"{key}{problem}; got {as_text(value)}") from None
        except ValueError as error:
            raise Refusal(f"{key} cannot be recorded: {error}") from None

    def argument(self, key: str, value: Any) -> Any:
        """Return what the function is given for a recorded value."""
        if as_text(self.checked(key, value)) == as_text(self.default):
            return copy.deepcopy(self._default)
        argument = self._validated(value)
        return _as_tuples(argument) if isinstance(self._default, tuple) else argument

    def _validated(self, value: Any) -> Any:
        try:
            return self._adapter.validate_json(as_text(value), strict=True)
        except ValidationError:
            return self._adapter.validate_json(as_text(_whole(value)), strict=True)


class Signature(NamedTuple):
    """What the command line may pass to a function."""

    parameters: Mapping[str, Parameter] = {}
    takes_any: bool = False
    """Whether it has `**kwargs`."""
    fixed: Mapping[str, str] = {}
    """Why each of its other keyword arguments cannot be set."""
    records_defaults: bool = True

    def parameter(self, name: str) -> Parameter | None:
        """Return what checks the values of that name, or None if it takes no such name."""
        is_free = self.takes_any and name not in self.fixed and name.isidentifier()
        return self.parameters.get(name, Parameter() if is_free else None)


@functools.cache
def signature_of(function: Callable[..., Any]) -> Signature:
    """Return a user's parameters. Each has the type of its annotation, or else of its default."""
    parameters, fixed = {}, {}
    for name, argument in _arguments(function).items():
        if argument.kind in _BY_KEYWORD:
            try:
                parameters[name] = _declared(argument)
            except ValueError as error:
                fixed[name] = f"a run cannot record its default: {error}"
    return Signature(parameters, _takes_any(function), fixed)


def loose_signature_of(function: Callable[..., Any]) -> Signature:
    """Return a library's parameters. Only flags, numbers and text are held to their types."""
    kinds = {bool: bool | None, int: int | float | None, float: int | float | None, str: str | None}
    parameters = {}
    for name, argument in _arguments(function).items():
        if argument.kind in _BY_KEYWORD:
            is_bare = argument.annotation is _Argument.empty
            declared = type(argument.default) if is_bare else argument.annotation
            parameters[name] = Parameter(next((kinds[k] for k in kinds if k is declared), Any))
    return Signature(parameters, _takes_any(function), records_defaults=False)


def plain(value: Any) -> Any:
    """Return a value as JSON would give it back, or raise a ValueError that says why not."""
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, numbers.Real) and type(value) not in _SCALARS:  # Such as NumPy's.
        return plain(int(value) if isinstance(value, numbers.Integral) else float(value))
    if isinstance(value, float) and math.isnan(value):
        raise ValueError("NaN equals nothing, not even itself")
    if value is None or type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple):
        return list(map(plain, value))
    if type(value) is not dict:
        raise ValueError(f"it is of type {type(value).__name__}")
    if not all(isinstance(key, str) for key in value):
        raise ValueError("a dict's keys should be text")
    return {key: plain(item) for key, item in value.items()}


def _arguments(function: Callable[..., Any]) -> Mapping[str, _Argument]:
    """Return the arguments, with their annotations evaluated one by one, as far as they can be."""
    inner: Any = inspect.unwrap(getattr(function, "func", function))
    namespace = getattr(inner.__init__ if inspect.isclass(inner) else inner, "__globals__", {})

    def evaluated(argument: _Argument) -> _Argument:
        holder = types.SimpleNamespace(__annotations__={"it": argument.annotation})
        try:
            hints = typing.get_type_hints(holder, namespace, include_extras=True)
        except Exception:  # It may name what is imported only for a type checker.
            return argument.replace(annotation=_Argument.empty)
        return argument.replace(annotation=hints["it"])

    return {name: evaluated(a) for name, a in inspect.signature(function).parameters.items()}


def _takes_any(function: Callable[..., Any]) -> bool:
    arguments = inspect.signature(function).parameters.values()
    return any(argument.kind is _Argument.VAR_KEYWORD for argument in arguments)


def _declared(argument: _Argument) -> Parameter:
    plain(argument.default)
    try:
        if argument.annotation is not _Argument.empty:
            return Parameter(argument.annotation, argument.default)
    except PydanticUserError:  # No value on a command line is of that type, such as an array's.
        pass
    return Parameter(_kind_of(argument.default), argument.default)


def _kind_of(default: Any) -> Any:
    if isinstance(default, list | tuple):
        kinds = set(map(_kind_of, default))
        item = float if kinds == {int, float} else kinds.pop() if len(kinds) == 1 else Any
        return types.GenericAlias(type(default), item if type(default) is list else (item, ...))
    if isinstance(default, enum.Enum | Path):
        return type(default) if isinstance(default, enum.Enum) else Path
    return Any if default is None else type(plain(default))


def _is_text(kind: Any) -> bool:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Annotated:
        return _is_text(parts[0])
    if origin in (typing.Union, types.UnionType):
        return all(part is type(None) or _is_text(part) for part in parts)
    return kind in (str, Path)


def _whole(value: Any) -> Any:
    """Let 1e6 stand for an integer."""
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else value
