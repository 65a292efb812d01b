"""Text for people."""

import re
from collections.abc import Sequence

_PLAIN_WORDS = (
    ("a valid tuple", "a list such as [64,64]"),
    ("a valid array", "a list such as [64,64]"),
    ("an object", "a mapping such as {a:1}"),
    ("a valid boolean", "true or false"),
    ("a valid integer", "a whole number"),
    ("a valid string", "text"),
    ("a valid ", "a "),
    (" after validation", ""),
)


def plural(number: int, noun: str) -> str:
    """Return a count with its noun, which gains an s unless the count is 1."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out line breaks and terminal codes."""
    return "".join(mark if mark.isprintable() else repr(mark)[1:-1] for mark in text)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as lines, with their columns aligned on the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def in_plain_words(message: str) -> str:
    """Return one of pydantic's messages as the rest of a sentence that a setting's name begins."""
    message = re.sub(r"^(Value error,|Input|String|Tuple|Value) ", "", message)
    for theirs, ours in _PLAIN_WORDS:
        message = message.replace(theirs, ours)
    return message
