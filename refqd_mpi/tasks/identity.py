"""Tells whether two ranks, or a stored run and a new start, have the same task."""

import hashlib
from importlib.metadata import version
from pathlib import Path

from refqd_mpi.common.processor import host_name_and_features
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.numerics import fixed_numerics

Fingerprint = dict[str, str]
"""The `digest` of what a user's task computes, and of the `conditions` under which it was taken.

On another processor or with other libraries, an unchanged task may have another digest. A model
also has the digest of its `files`, which tells even there that they were edited.
"""


def fingerprint_of(task: Task) -> Fingerprint | None:
    """Return the fingerprint of a user's task, or None if it is built in or does not repeat."""
    with fixed_numerics():
        if (digest := task.fingerprint()) is None:
            return None
    libraries = ("jax", "jaxlib", "numpy", "brax", "mujoco", "mujoco-mjx", *task.libraries)
    conditions = hashlib.sha256(repr([*map(version, libraries), host_name_and_features()]).encode())
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        conditions.update(path.read_bytes())
    files = {"files": of_files} if (of_files := task.digest_of_files()) else {}
    return {"digest": digest, "conditions": conditions.hexdigest()[:16], **files}


def differ(one: Fingerprint | None, other: Fingerprint | None) -> bool | None:
    """Return whether two fingerprints are of different tasks, or None if that cannot be told."""
    if not (one and other):
        return None
    if one["digest"].startswith(other["digest"]) or other["digest"].startswith(one["digest"]):
        return False
    is_sure = one["conditions"] == other["conditions"] or one.get("files") != other.get("files")
    return True if is_sure else None
