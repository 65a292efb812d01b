"""What the files of every framework's studies and tests share.

Until all is played, a file has another name, so that no script takes it for the result. Each
records what its bits depend on, as text. If a user's task had changed, or is not the run's,
that ends in its digest.
"""

import logging
from pathlib import Path

from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.common.storage import write_arrays
from refqd_mpi.common.trees import Arrays

log = logging.getLogger(__name__)
IN_C, IN_C_ENDING = "MuJoCo in C", "-mujoco"
"""What marks the scores and the files of `reeval engine=mujoco`."""
_MARK = " task="


def unfinished(path: Path) -> Path:
    """Return the file that stands in for `path` until all episodes have been played."""
    return path.with_name(f"{path.name}.unfinished")


def save_played(path: Path, arrays: Arrays, is_finished: bool) -> None:
    """Write what has been played, under its final name once nothing remains."""
    try:
        write_arrays(path if is_finished else unfinished(path), arrays)
        if is_finished:
            unfinished(path).unlink(missing_ok=True)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror or error}") from error


def marked(numerics: str, digest: str) -> str:
    """Return a study's `numerics`, marked as played on the changed task with this digest."""
    return f"{numerics}{_MARK}{digest}"


def mark_of(numerics: object) -> str:
    """Return the digest that `marked` added, or nothing."""
    return str(numerics).partition(_MARK)[2]


def require_same_task(path: Path, old: object, new: object, advice: str) -> None:
    """Refuse to take a study's episodes for those of another task."""
    if mark_of(old) != mark_of(new):
        raise Refusal(f"{path} was played when the task computed something else; {advice}")


def is_of_own_task(path: Path, numerics: object) -> bool:
    """Return whether a study belongs in its run's tables and figures, with a note if not."""
    if has_changed := bool(mark_of(numerics)):
        note = "%s was played after the task had changed, and is left out"
        log.warning(note, path, extra={"once": True})
    return not has_changed
