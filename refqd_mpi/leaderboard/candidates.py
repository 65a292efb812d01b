"""The file of the settings that each method is tuned among."""

from pathlib import Path

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.yaml_files import read_entries

DEFAULTS = "defaults"
"""The candidate that changes nothing of its preset."""


def read_candidates(path: Path) -> dict[str, list[str]]:
    """Return each method's candidates, as the words that a command line would have."""
    found: dict[str, list[str]] = {}
    for name, (value, where, _) in read_entries(path).items():
        if not (isinstance(value, list) and value and all(isinstance(x, str) for x in value)):
            raise Refusal(
                f"{where}: a method should have a list of candidates, such as "
                f"[{DEFAULTS}, emitter.iso_sigma=0.01]"
            )
        found[name] = [" ".join(candidate.split()) for candidate in value]
        for word in (word for candidate in found[name] for word in words_of(candidate)):
            if not (word.startswith("emitter.") and "=" in word):
                raise Refusal(
                    f"{where}: a candidate has only emitter.KEY=VALUE words, not {word!r}"
                )
        if len(value) != len(found[first := next(iter(found))]):
            raise Refusal(
                f"{where}: {name} and {first} have different numbers of candidates, but every "
                "method must get the same effort"
            )
    return found


def words_of(candidate: str) -> list[str]:
    """Return a candidate's `key=value` words."""
    return [] if candidate == DEFAULTS else candidate.split(" ")
