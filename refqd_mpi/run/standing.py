"""Where a run stands, from its folder and the scheduler's queue. Looking changes nothing."""

import csv
import json
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from refqd_mpi.common.files import replace_text
from refqd_mpi.common.storage import FORMAT_VERSION
from refqd_mpi.run.folder import RunFolder

State = Literal["finished", "running", "queued", "failed", "stopped", "interrupted", "not started"]
Queue = Callable[[], Collection[tuple[str, int]]]
"""Gives the (job name, array index) of the tasks that SLURM has not finished with."""

_RECENT_ROWS = 100


class Standing(NamedTuple):
    state: State
    generation: int | None
    last_row: dict[str, str]
    """With each blank filled by the latest value before it."""
    seconds_left: float | None
    """Of work, at the pace of the last generations."""
    detail: str


def record_job(folder: RunFolder, name: str, index: int) -> None:
    """Note which task of which array is to run here."""
    job = {"format_version": FORMAT_VERSION, "name": name, "index": index}
    replace_text(folder.job_path, json.dumps(job) + "\n")


def standing_of(folder: RunFolder, target: int, queue: Queue) -> Standing:
    rows = _rows(folder)
    generation = len(rows) - 1 if rows else None
    saved = max(folder.checkpoints.paths(), default=None)
    job, detail = _job(folder), ""
    state: State
    if holder := folder.lock.holder():
        state, detail = "running", holder
    elif saved is not None and saved >= target and folder.result_generation() == saved:
        state = "finished"
    elif job is not None and job in queue():
        state, detail = "queued", f"{job[0]}, task {job[1]}"
    elif folder.error_path.exists():
        state = "failed"
        detail = folder.error_path.read_text(errors="replace").strip().rpartition("\n")[2]
    elif generation is not None and generation == saved:
        state = "stopped"
    elif generation is None and job is None and not folder.runtime_path.exists():
        state = "not started"
    else:
        state = "interrupted"
        detail = f"see {folder.log_path.name}" if folder.log_path.exists() else "killed"
    resumes_from = generation if state == "running" else saved
    left = None if state == "finished" else _seconds_left(rows, target - (resumes_from or 0))
    latest = {name: value for row in rows for name, value in row.items() if value}
    return Standing(state, generation, latest, left, detail)


def _rows(folder: RunFolder) -> list[dict[str, str]]:
    try:
        text = folder.metrics_path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return []
    return list(csv.DictReader(text[: text.rfind("\n") + 1].splitlines()))  # Whole lines only.


def _job(folder: RunFolder) -> tuple[str, int] | None:
    try:
        job = json.loads(folder.job_path.read_bytes())
        return str(job["name"]), int(job["index"])
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _seconds_left(rows: list[dict[str, str]], generations: int) -> float | None:
    recent = rows[1:][-_RECENT_ROWS:]  # Generation 1 includes compiling.
    try:
        seconds = float(recent[-1]["total_time"]) - float(recent[0]["total_time"])
        return max(generations, 0) * seconds / (len(recent) - 1)
    except (LookupError, TypeError, ValueError, ZeroDivisionError):
        return None
