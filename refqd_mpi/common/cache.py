"""A disk cache for what is slow to make. Deleting it costs time and changes no result."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from refqd_mpi.common.files import replacing

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    if chosen := os.environ.get("REFQD_MPI_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "refqd_mpi")


def cached(label: str, identity: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """Return what `make` gives, from the cache if it was stored under the same `identity`."""
    if (data := read(label, identity)) is None:
        write(label, identity, data := make())
    return data


def read(label: str, identity: Sequence[str]) -> bytes | None:
    """An entry starts with a checksum, and a damaged one counts as missing."""
    try:
        stored = _path(label, identity).read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None


def write(label: str, identity: Sequence[str], data: bytes) -> None:
    path = _path(label, identity)
    try:
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.write(hashlib.sha256(data).digest() + data)
    except OSError as error:
        log.warning(
            "cannot write to the cache %s (%s), so the next start will compile again; "
            "set REFQD_MPI_CACHE to another folder",
            cache_folder(),
            error.strerror,
            extra={"once": True},
        )


def _path(label: str, identity: Sequence[str]) -> Path:
    digest = hashlib.sha256(json.dumps(list(identity)).encode()).hexdigest()
    return cache_folder() / f"{label}-{digest[:32]}"
