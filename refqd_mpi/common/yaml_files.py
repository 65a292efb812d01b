"""Reads the YAML files that users write.

Every value stays text, for the setting's own type to interpret. YAML's guesses would turn
`12:00:00` into 43200 and `no` into false, and would not take `1e6` for a number.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from refqd_mpi.common.errors import Refusal

_LARGEST_FILE = 1 << 18
_MOST_ENTRIES = 1000
_MOST_VALUES, _DEEPEST = 10_000, 100
_TYPED = ("null", "bool", "int", "float")


class Entry(NamedTuple):
    """One setting's value in a file, as text."""

    value: str | list[Any] | None
    """A list holds text, or lists of text."""
    where: str
    """The file and line, for messages."""
    node: Any = None
    """What `data_of` reads."""


def read_entries(path: Path, is_whole: Callable[[str], Any] = lambda _: False) -> dict[str, Entry]:
    """Return a file of nested `key: value` lines by their dotted keys.

    Where a key `is_whole`, a list or a mapping is not looked into, and is left to `data_of`.
    """
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise Refusal(
                f"{path} is larger than {_LARGEST_FILE >> 10} KiB, so not a settings file"
            )
        root = yaml.compose(data, yaml.SafeLoader)
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hidden = "; the file has no-break spaces, which YAML takes for letters"
        hint = hidden if "\N{NO-BREAK SPACE}".encode() in data else ""
        raise Refusal(f"{path}, line {line}: {error.problem}{hint}") from None
    except (yaml.YAMLError, RecursionError):
        raise Refusal(f"{path} is not YAML text; save it as UTF-8") from None
    if not isinstance(root, yaml.MappingNode):
        raise Refusal(f"{path} should hold lines of the form 'key: value'")
    entries: dict[str, Entry] = {}
    pending: list[tuple[Any, ...]] = [("", *pair) for pair in reversed(root.value)]
    for _ in range(_MOST_ENTRIES):  # Aliases can make a small file endless.
        if not pending:
            return entries
        prefix, key, node = pending.pop()
        where = f"{path}, line {key.start_mark.line + 1}"
        name = f"{prefix}{_text(key, where)}"
        if name in entries:
            raise Refusal(f"{where}: {name} is given twice")
        if isinstance(node, yaml.ScalarNode):
            entries[name] = Entry(None if node.tag.endswith(":null") else node.value, where, node)
        elif is_whole(name):
            entries[name] = Entry([], where, node)
        elif isinstance(node, yaml.MappingNode):
            pending += [(f"{name}.", *pair) for pair in reversed(node.value)]
        else:
            entries[name] = Entry(_items(node, where), where, node)
    raise Refusal(f"{path} has more than {_MOST_ENTRIES} settings")


def data_of(entry: Entry, read: Callable[[str], Any] | None = None) -> Any:
    """Return an entry as nested lists and dicts. Unquoted text is `read`, or else typed by YAML."""
    budget = iter(range(_MOST_VALUES))

    def data(node: Any, depth: int) -> Any:
        if next(budget, None) is None or depth > _DEEPEST:
            raise Refusal("this value is too large, or holds itself")
        if isinstance(node, yaml.SequenceNode):
            return [data(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {_text(key, "a key"): data(item, depth + 1) for key, item in node.value}
        kind = node.tag.rpartition(":")[2]
        if read and not (node.style or kind == "null" or node.value.lower().endswith(".inf")):
            return read(node.value)
        return yaml.safe_load(node.value) if kind in _TYPED and not node.style else node.value

    return data(entry.node, 0)


def _items(node: Any, where: str) -> list[Any]:
    inner = [item.value for item in node.value if isinstance(item, yaml.SequenceNode)]
    if len(node.value) + sum(map(len, inner)) > _MOST_ENTRIES:
        raise Refusal(f"{where}: the list has more than {_MOST_ENTRIES} entries")
    return [
        [_text(part, where) for part in item.value]
        if isinstance(item, yaml.SequenceNode)
        else _text(item, where)
        for item in node.value
    ]


def _text(node: Any, where: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise Refusal(f"{where}: expected plain text; put it in quotes if it has ': ' or brackets")
    return str(node.value)
