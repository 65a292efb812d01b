"""A digest of Python values and of the code that they hold, for definitions that have no file.

It follows a function to the variables that it reads, and a user's class to its methods. Of a
library's code it takes only the name. Line numbers, comments and addresses do not count, so a
notebook's cell that is run again gives the digest that it gave before.
"""

import dis
import hashlib
import logging
import sys
import warnings
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from refqd_mpi.common.user_code import short_digest, users_line

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_DEEPEST = 60


def value_digest(value: Any) -> str:
    """Return twelve hexadecimal digits, which change if anything that `value` reaches does."""
    with warnings.catch_warnings(action="ignore"):
        return short_digest(_Walk().digest(value, 0))


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, bytes]] = {}  # It keeps them alive, so no id is reused.

    def digest(self, value: Any, depth: int) -> bytes:
        if type(value) in _PLAIN:
            text = value if isinstance(value, bytes) else repr(value).encode()
            return hashlib.sha256(type(value).__name__.encode() + text).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"itself"
            parts = [self.digest(x, depth + 1) for x in _parts(value)] if depth < _DEEPEST else []
            if isinstance(value, set | frozenset):
                parts.sort()
            kind = type(value).__name__.encode()
            self._seen[id(value)] = value, hashlib.sha256(b"".join([kind, *parts])).digest()
        return self._seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    """Return the values on which this one's digest depends."""
    if type(value) in (list, tuple, set, frozenset):
        return list(value)
    if type(value) is dict:
        return [x for pair in value.items() for x in pair]
    if isinstance(value, FunctionType):
        return _of_function(value)
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
    if isinstance(value, ModuleType):
        return [value.__name__, *([_members(value)] if _is_users(vars(value)) else [])]
    if isinstance(value, type):
        home = sys.modules.get(value.__module__)
        own = [value.__bases__, _members(value)] if home is None or _is_users(vars(home)) else []
        return [value.__qualname__, *own]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, logging.Logger):
        return []
    try:
        return _of_instance(value)
    except Exception:  # A lock, a file or a simulator's handle has no state to tell.
        return [type(value)]


def _of_instance(value: Any) -> list[Any]:
    if hasattr(value, "sharding") and hasattr(value, "dtype"):  # A JAX array, perhaps of keys.
        is_key = str(value.dtype).startswith("key")
        return [np.asarray(sys.modules["jax"].random.key_data(value) if is_key else value)]
    if isinstance(value, np.ndarray):
        contents = value.tolist() if value.dtype.hasobject else value.tobytes()
        return [str(value.dtype), value.shape, contents]
    if isinstance(value, staticmethod | classmethod) or "__wrapped__" in _attributes(value):
        return [value.__wrapped__]  # Such as a jitted function.
    if isinstance(reduced := value.__reduce_ex__(4), str):
        return [reduced]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _attributes(value: Any) -> Mapping[str, Any]:
    return getattr(value, "__dict__", {})


def _of_function(function: FunctionType) -> list[Any]:
    code, variables = function.__code__, function.__globals__
    closure = [_contents(cell) for cell in function.__closure__ or ()]
    if not _is_users(variables):
        return [variables.get("__name__"), code.co_qualname, closure]
    read = {name: variables[name] for name in _globals_read(code) if name in variables}
    return [code, function.__defaults__, function.__kwdefaults__, closure, read]


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


def _globals_read(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_read(inner)


def _members(owner: Any) -> dict[str, Any]:
    """Return what a module or a class defines, without what Python and libraries add to it."""
    return {
        name: member
        for name, member in sorted(vars(owner).items())
        if not name.startswith("__") or isinstance(member, FunctionType)
    }


def _is_users(variables: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of a script, a notebook or a module of the user's."""
    if file := variables.get("__file__"):
        return variables.get("__name__") == "__main__" or bool(users_line([(file, 0)]))
    return variables.get("__spec__") is None
