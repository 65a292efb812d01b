"""Digests of a model, by which an edit is noticed and no kernel of another model is used."""

import codecs
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.user_code import short_digest
from refqd_mpi.tasks.mujoco.model import load_model
from refqd_mpi.tasks.robots import without_notices


def digest_of_files(path: Path) -> str:
    """Return a digest of an MJCF file, its includes and its assets, the same on any machine.

    Where they lie, their line ends and a byte order mark do not count.
    """
    with without_notices():
        import mujoco

        files = {path, *map(Path, mujoco.mju_getXMLDependencies(str(path)))}
    # That list is wrong for an asset that lies beside the include which names it.
    files |= {path.parent / os.fsdecode(asset) for asset in load_model(path).paths.split(b"\0")}

    def digest(file: Path) -> str:
        lines = file.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        return ("" if file.samefile(path) else file.name) + short_digest(b"\n".join(lines))

    return short_digest(repr(sorted({digest(file) for file in files if file.is_file()})).encode())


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
