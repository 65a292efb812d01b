"""The values of the parameters of a user's definition, or of a Gymnasium environment."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

_LONGEST_NAME = 100


class Kwargs(Mapping[str, Any]):
    """Plain values by name, which cannot be changed. 1, 1.0 and true are three values."""

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._texts = {name: as_text(value) for name, value in (values or {}).items()}

    def __getitem__(self, name: str) -> Any:
        return json.loads(self._texts[name])  # A copy, which users' code may alter.

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self._texts == _frozen(other)._texts

    def __hash__(self) -> int:
        return hash(frozenset(self._texts.items()))

    def __repr__(self) -> str:
        return f"Kwargs({dict(self)})"

    def words(self) -> dict[str, str]:
        """Return each name's `name=value`, as it would be typed."""
        return {name: f"{name}={_as_typed(value)}" for name, value in self.items()}


def as_text(value: Any) -> str:
    """Return a plain value as JSON. The order of a dict counts, since code can depend on it."""
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def for_a_folder(text: str) -> str:
    """Return the text if it can be in a folder's name, and else some of it with its digest."""
    safe = re.sub(r"[^\w.,=+\[\]-]+", "_", text, flags=re.ASCII)[:_LONGEST_NAME]
    if safe == text:
        return text
    return f"{safe}-{hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:8]}"


def _frozen(values: Mapping[str, Any]) -> Kwargs:
    return values if isinstance(values, Kwargs) else Kwargs(values)


def _as_typed(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_as_typed, value))}]"
    is_bare = isinstance(value, str) and not re.fullmatch(r"null|true|false|[\d.e+-]*", value)
    return value if is_bare else as_text(value)
