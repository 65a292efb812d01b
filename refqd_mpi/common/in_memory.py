"""Import paths for the definitions that a program gives the library as objects.

Everything else finds a definition by its path. One that no module holds, as in a notebook or inside
a function, is put into a module that exists only in this process, as `in_memory:NAME`.
"""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, cast

from refqd_mpi.common.user_code import IN_MEMORY
from refqd_mpi.common.value_digest import value_digest


class _Home(ModuleType):
    """Its other attributes are the definitions."""

    def __init__(self) -> None:
        super().__init__(IN_MEMORY)
        self.__versions__: dict[str, str] = {}
        """Stands for the digest of each one's file."""
        self.__origins__: dict[str, str] = {}
        """The version of a definition by its digest after a run, which may have filled a cache."""


def path_of(definition: Any, otherwise: str) -> str:
    """Return the path that a module gives it, or else one in memory, which `holding` makes valid.

    That is named after its variable in the script, or its first function, or `otherwise`.
    """
    script = sys.modules["__main__"]
    # A module comes after those that it imports, so the first is where it was defined.
    for name, module in list(sys.modules.items()):
        variables = vars(module) if type(module) is ModuleType and module is not script else {}
        if variables.get("__file__") and (variable := _variable_of(definition, variables)):
            return f"{name}:{variable}"
    members = filter(callable, getattr(definition, "__dict__", {}).values())
    functions = [getattr(definition, "__name__", "")]
    functions += (getattr(member, "__name__", type(member).__name__) for member in members)
    names = (_variable_of(definition, vars(script)), *functions, otherwise)
    return f"{IN_MEMORY}:{next(name for name in names if _is_public(name))}"


def is_in_memory(path: str) -> bool:
    """Return whether no other process can import what this path names."""
    return path.startswith(f"{IN_MEMORY}:")


def unused(path: str) -> str:
    """Return the path with a number, so that no other definition will take its place."""
    numbered = (f"{path}_{number}" for number in itertools.count(1))
    return next(free for free in numbered if not hasattr(_home(), _name(free)))


@contextlib.contextmanager
def holding(path: str, definition: Any, version: str | None = None) -> Iterator[None]:
    """Make an in-memory path name this definition for a while.

    Args:
        version: what a run records of it, in place of the digest of a file.
    """
    variables, versions, name = vars(_home()), _home().__versions__, _name(path)
    before: list[tuple[Any, Any]] = [(table, table.get(name)) for table in (variables, versions)]
    variables[name], versions[name] = definition, version or "unknown"
    try:
        yield
    finally:
        for table, value in before:
            table[name] = value
            if value is None:
                del table[name]


@contextlib.contextmanager
def version_of(definition: Any) -> Iterator[str]:
    """Yield its digest, and enclose a run. What that changes, such as a cache, is no edit."""
    origins, digest = _home().__origins__, value_digest(definition)
    try:
        yield (version := origins.get(digest, digest))
    finally:
        origins[value_digest(definition)] = version


def _home() -> _Home:
    return cast(_Home, sys.modules.setdefault(IN_MEMORY, _Home()))


def _name(path: str) -> str:
    return path.partition(":")[2]


def _variable_of(definition: Any, variables: dict[str, Any]) -> str:
    pairs = list(variables.items())
    return next((name for name, value in pairs if value is definition and _is_public(name)), "")


def _is_public(name: Any) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("_")
