"""The one format of checkpoints and results: NumPy's `.npz`, versioned, and never pickled."""

import json
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import replacing
from refqd_mpi.common.trees import Arrays

FORMAT_VERSION = 1


class Damaged(Exception):
    """A stored file cannot be read. The message says why."""


def check_version(path: Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise Refusal(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}: upgrade refqd_mpi"
        )


def write_arrays(path: Path, arrays: Arrays) -> None:
    contents: dict[str, Any] = {"format_version": np.array(FORMAT_VERSION), **arrays}
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **contents)


def read_arrays(path: Path, names: Iterable[str] | None = None) -> dict[str, np.ndarray]:
    """Return the named arrays, or all. Each is checked against its checksum.

    Raises:
        Damaged: if the file is cut short, altered or of another kind.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            stored = [name.removesuffix(".npy") for name in archive.namelist()]
            check_version(path, int(_read_member(archive, "format_version")))
            return {
                name: _read_member(archive, name) for name in (stored if names is None else names)
            }
    except (Refusal, MemoryError):
        raise
    except Exception as error:  # Damage shows as almost any error of zipfile's or NumPy's.
        raise Damaged(str(error) or type(error).__name__) from error


def _read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # The checksum is only compared at the member's end.
            raise ValueError(f"{name} is longer than its header says")
    return np.asarray(array)


def pack_json(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def unpack_json(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())
