"""Digests of a model, by which an edit is noticed and no kernel of another model is used."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.user_code import short_digest
from refqd_mpi.tasks.robots import without_notices


def digest_of_files(path: Path) -> str:
    """Return a digest of an MJCF file, its includes and its assets, the same on any machine.

    Where they lie, their line ends and a byte order mark do not count.
    """
    with without_notices():
        import mujoco

        files = {os.path.realpath(file) for file in mujoco.mju_getXMLDependencies(str(path))}
    contents = (Path(file).read_bytes() for file in files if os.path.isfile(file))
    plain = (b"\n".join(data.removeprefix(b"\xef\xbb\xbf").splitlines()) for data in contents)
    return short_digest("".join(sorted(map(short_digest, plain))).encode())


def digest_of_model(model: Any) -> str:
    """Return a digest of every value in an `MjModel`, other than the paths of its files."""
    digest = hashlib.sha256()
    for part in (model, model.opt, model.stat):
        for name in (name for name in dir(part) if not name.startswith("_") and "path" not in name):
            if isinstance(value := getattr(part, name), np.ndarray | float | bytes):
                digest.update(f"{name}{np.shape(value)}".encode() + np.asarray(value).tobytes())
            elif isinstance(value, int) and part is not model:  # The model's own are sizes.
                digest.update(f"{name}={value}".encode())
    return digest.hexdigest()
