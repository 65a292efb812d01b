"""Notes and tables for the user, and what a run tells them as it starts."""

import itertools
import logging
import shutil
import sys
from collections.abc import Sequence

from tqdm import tqdm

from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.common.memory import format_bytes
from refqd_mpi.common.text import format_table, plural
from refqd_mpi.evaluator.dealing import count_chunks
from refqd_mpi.job.numerics import explain_device, explain_engine
from refqd_mpi.job.plan import Plan

log = logging.getLogger(__name__)


class _Notes(logging.Handler):
    """A note logged with `extra={"once": True}` is not repeated for a command's other runs."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        note = f"note: {record.getMessage()}"
        if getattr(record, "once", False):
            if note in self._said:
                return
            self._said.add(note)
        tqdm.write(note, file=sys.stderr)  # Keeps a bar in one piece.


def show_notes() -> None:
    """Print the package's warnings as single lines."""
    logger = logging.getLogger("refqd_mpi")
    logger.handlers, logger.propagate = [_Notes()], False


def introduce(
    plan: Plan, placements: Sequence[Placement], resources: Sequence[Resources], deals_chunks: bool
) -> None:
    """Print the start-up table, and notes on anything that the user may not expect."""
    run, numerics, workload = plan.run, plan.numerics, plan.run.algorithm.workload
    size = numerics["chunk_size"] if deals_chunks else 1
    n_chunks = count_chunks(max(workload.batch_size, workload.n_extra), size)
    method = run.settings.part_names.get("emitter", run.settings.framework.name)
    start = f"resuming at generation {run.checkpoint.generation}" if run.checkpoint else "new run"
    print(f"{method} on {workload.task.label}, seed {run.settings.seed}: {start}")
    print(f"folder: {run.folder.path}")
    if origin := run.algorithm.origin:
        elites = plural(origin.elites, "elite")
        print(f"generation 0: the {elites} of {origin.file}, at its generation {origin.generation}")
    chunks = f", in {plural(count_chunks(workload.batch_size, size), 'chunk')}" * deals_chunks
    extra = f", and {plural(workload.n_extra, 'further evaluation')}" if workload.n_extra else ""
    print(f"{workload.batch_size} {workload.batch_noun}{chunks}{extra}\n")
    print(_table(numerics["engine"], placements, resources), end="\n\n", flush=True)

    explain_device(numerics)
    explain_engine(workload.task, numerics)
    if (spare := len(resources) - n_chunks) > 0:
        log.warning(
            "%d ranks but %s, so %s no children; to use more ranks, raise %s%s in a new run",
            len(resources),
            f"{plural(n_chunks, 'chunk')} a generation"
            if deals_chunks
            else f"a batch of {n_chunks}",
            "1 rank plays" if spare == 1 else f"{spare} ranks play",
            workload.batch_setting,
            " or lower chunk_size" * deals_chunks,
        )
    if workload.task.holds_interpreter and n_chunks > 1 and (threads := placements[0].threads) > 1:
        idle = "%s steps in Python, so a rank uses one of its %d cores; start a rank for each"
        log.warning(idle, workload.task.name, threads, extra={"once": True})
    on_budget = run.settings.generations is None and run.settings.typ == "main"
    if on_budget and (note := run.algorithm.budget_note()):
        log.warning("%s", note)
    needed = run.algorithm.forecast(min(run.target, run.algorithm.generations)).disk_bytes
    if not run.checkpoint and needed > (free := shutil.disk_usage(run.folder.path).free):
        log.warning(
            "the folder will take about %s, and its disk has %s free",
            *map(format_bytes, (needed, free)),
        )
    if len(numerics["processors"]) > 1:
        log.warning("the hosts' processors differ, so the bits may depend on the ranks' places")
    if len(gpus := numerics.get("gpus", [])) > 1:
        log.warning("the GPUs or their drivers differ, so the bits may depend on the ranks' places")
    began = run.checkpoint.numerics if run.checkpoint else numerics
    old, new = began["versions"], numerics["versions"]
    changed = ["the processor"] * (began["processors"] != numerics["processors"])
    changed += ["the GPU or its driver"] * (began.get("gpus", gpus) != gpus)
    if changed := changed + [name for name in new if old.get(name, new[name]) != new[name]]:
        log.warning(
            "since the checkpoint, %s changed, so from here the bits may differ from an "
            "unbroken run's",
            " and ".join(changed),
        )


def _table(engine: str, placements: Sequence[Placement], resources: Sequence[Resources]) -> str:
    """Return a table with one row for each stretch of ranks that are placed alike."""
    rows = [("ranks", "host", "devices", "engine")]
    stretches = itertools.groupby(
        range(len(resources)), lambda rank: (resources[rank].host, placements[rank].describe())
    )
    for (host, devices), stretch in stretches:
        first, *rest = stretch
        ranks = f"{first}-{rest[-1]}" if rest else str(first)
        rows.append((ranks, host, devices, engine))
    return format_table(rows)
