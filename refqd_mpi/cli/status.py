"""`status DIR`: where each run under a folder stands."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from refqd_mpi.cluster.slurm import queued_tasks
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.text import format_table, printable
from refqd_mpi.common.timing import format_duration
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import compose, validate
from refqd_mpi.job.console import log
from refqd_mpi.job.plan import run_of
from refqd_mpi.run.folder import run_folders
from refqd_mpi.run.progress import headline_number
from refqd_mpi.run.restarts import read_losses
from refqd_mpi.run.status import Queue, standing_of


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Print a line for each run under the folder that `words` name, by default logs."""
    if len(words) > 1:
        raise Refusal("status takes one folder, such as: status logs")
    root = anchored(words[0] if words else "logs")
    if not root.is_dir():
        raise Refusal(f"{root} is not a folder")
    folders = list(run_folders(root))
    if not folders:
        raise Refusal(f"there is no run under {root}: no folder has a cfg.yaml")

    @functools.cache
    def queue() -> set[tuple[str, int]]:
        try:
            return queued_tasks()
        except Refusal as refusal:
            log.warning("runs that wait in SLURM's queue cannot be told apart: %s", refusal)
            return set()

    rows = [(str(f.relative_to(root)), *_describe(f, catalog, queue)) for f in folders]
    titles = ("run", "state", "generation", "score", "time left", "restarts", "")
    table = [list(map(printable, row)) for row in (titles, *rows)]
    if not any(row[-2] for row in rows):
        table = [[*row[:-2], row[-1]] for row in table]
    print(format_table(table))
    counts = Counter(row[1] for row in rows)
    print("\n" + ", ".join(f"{count} {state}" for state, count in counts.most_common()))
    return Exit.FINISHED


def _describe(folder: Path, catalog: Catalog, queue: Queue) -> tuple[str, ...]:
    try:
        words = [f"config={folder.absolute() / 'cfg.yaml'}", f"out={folder.absolute()}"]
        run = run_of(validate(compose(words, catalog)))
        standing = standing_of(run.folder, run.target, queue)
    except (Refusal, OSError) as error:
        return ("unreadable", "", "", "", "", str(error))
    name = run.algorithm.headline[0]
    value = standing.last_row.get(name)
    score = "" if value is None else f"{name} {headline_number(value)}"
    done = "-" if standing.generation is None else standing.generation
    left = "" if standing.seconds_left is None else format_duration(standing.seconds_left)
    losses = read_losses(folder)
    restarts = str(sum(loss.restarted_on is not None for loss in losses)) if losses else ""
    details = [standing.detail, *(f"last loss: {loss.cause}" for loss in losses[-1:])]
    detail = "; ".join(filter(None, details))
    return (standing.state, f"{done}/{standing.target}", score, left, restarts, detail)
