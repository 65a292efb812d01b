"""The exit statuses, and the errors that users see without a traceback."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator
from enum import IntEnum


class Exit(IntEnum):
    """The program's exit status. A run that has STOPPED can be resumed."""

    FINISHED = 0
    FAILED = 1
    REFUSED = 2
    STOPPED = 75


class Refusal(Exception):
    """Input that cannot be used. The message is all that the user sees."""


class Failure(Exception):
    """A fault outside the program, such as a full disk, of which a traceback would say nothing."""


@contextlib.contextmanager
def located(origin: str | None) -> Iterator[None]:
    """Begin any refusal with where it arose, such as a setting's file and line, if given."""
    try:
        yield
    except Refusal as refusal:
        refusal.args = (f"{origin}: {refusal}",) if origin else refusal.args
        raise


def nearest(word: str, known: Iterable[str]) -> str | None:
    """Return the known name that `word` most likely misspells."""
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def missing_extra(what: str, extra: str) -> str:
    """Return the message that `what`, a plural, cannot run without an optional dependency."""
    return f"{what} need the extra: pip install 'refqd_mpi[{extra}]'"
