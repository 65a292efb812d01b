"""Keeps the outcome of compiling on disk: a kernel, or the reason why there is none."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from refqd_mpi.common import cache
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import start_folder
from refqd_mpi.simd import Crash, Unsupported


@contextlib.contextmanager
def failing_as_unsupported() -> Iterator[None]:
    """Turn any error into a `Crash`. If the fault is the user's, it shows again on XLA."""
    try:
        yield
    except (Unsupported, Refusal):
        raise
    except Exception as error:
        raise Crash(error) from error


def cached_outcome(label: str, identity: list[str], make: Callable[[], bytes]) -> bytes:
    """Like `cached`, but an `Unsupported` is kept too, unless it may be the machine's fault."""
    if (data := cache.read(label, identity)) is not None:
        return data
    refused = (f"{label}-refused", [*identity, str(start_folder())])
    if (data := cache.read(*refused)) is not None:
        obstacle, place, digest = json.loads(data)
        if digest == _digest_of(place):  # An edit may move the line and compute the same.
            raise Unsupported(obstacle)
    try:
        cache.write(label, identity, data := make())
    except Unsupported as error:
        if not isinstance(error, Crash):
            verdict = [str(error), error.place, _digest_of(error.place)]
            cache.write(*refused, json.dumps(verdict).encode())
        raise
    return data


def _digest_of(place: str | None) -> str:
    path = Path((place or "").rpartition(", line ")[0])
    return hashlib.sha256(path.read_bytes() if path.is_file() else b"").hexdigest()
