"""Notices when a call overwrites what a user's module keeps in its globals."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

from refqd_mpi.common.user_files import user_sources

_DEPTH, _MOST_ENTRIES = 3, 1000
_LARGEST_ARRAY = 1 << 20


class ModuleState:
    """What the globals of a module, and of the user's others that it imports, hold just now."""

    def __init__(self, module: str) -> None:
        self._modules = [name for name in (module, *user_sources(module)) if name in sys.modules]
        self._values = self._read()

    def overwritten(self) -> str | None:
        """Return the name of a value that is another by now. What was added does not count."""
        now = self._read()
        return next((k for k, old in self._values.items() if not _same(old, now.get(k))), None)

    def _read(self) -> dict[str, Any]:
        return {
            path: value
            for module in dict.fromkeys(self._modules)
            for name, held in list(vars(sys.modules[module]).items())
            if not name.startswith("__")
            for path, value in self._walk(f"{module}.{name}", held, _DEPTH)
        }

    def _walk(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        is_array = type(value).__name__ == "ndarray" and value.nbytes <= _LARGEST_ARRAY
        yield path, value.tobytes() if is_array else value
        for name, part in itertools.islice(self._parts(value), _MOST_ENTRIES if depth else 0):
            yield from self._walk(path + name, part, depth - 1)

    def _parts(self, value: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(value, dict):
            return ((f"[{key!r}]", item) for key, item in value.items())
        if isinstance(value, list | tuple):
            return ((f"[{index}]", item) for index, item in enumerate(value))
        home = (value if isinstance(value, type) else type(value)).__module__
        if isinstance(value, ModuleType) or home not in (*self._modules, "types", "argparse"):
            return ()  # A library's objects change for reasons of their own.
        fields = getattr(value, "__dict__", {}).items()
        return ((f".{name}", item) for name, item in fields if not name.startswith("__"))


def _same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) in (int, float, str, bytes) and old == new)
