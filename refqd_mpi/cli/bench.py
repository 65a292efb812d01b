"""`bench`: rollouts, generations and scaling, on the ranks that it is started on."""

import itertools
import os
import platform
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from refqd_mpi.analysis.reading import write_output
from refqd_mpi.bench import peers, tables
from refqd_mpi.bench.cores import ranks_with_own_cores
from refqd_mpi.bench.jobs import Job, check_timeable
from refqd_mpi.bench.parts import Parts, place_job
from refqd_mpi.bench.results import Results
from refqd_mpi.bench.rollouts import rollouts_memory_need
from refqd_mpi.bench.scaling import plan_sizes
from refqd_mpi.bench.settings import BenchSettings
from refqd_mpi.bench.stopping import ended_by_signals
from refqd_mpi.cluster.resources import Resources, check_memory
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit, Refusal, missing_extra, nearest
from refqd_mpi.common.memory import Need
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.run_settings import RunSettings
from refqd_mpi.common.text import plural
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree, compose_runs, validate
from refqd_mpi.config.words import alternatives, command_settings, split_words, unquote
from refqd_mpi.job.console import log
from refqd_mpi.job.numerics import explain_device
from refqd_mpi.job.plan import Plan, plan_run, run_of
from refqd_mpi.job.ranks import survey_all, validate_on_this_rank
from refqd_mpi.tasks.mujoco.task import MujocoTask

_PARTS = ("rollouts", "generations", "scaling")
_MOST_JOBS, _BATCH = 100, "emitter.env_batch_size"
_OF_A_JOB = ("seed", "overlap", "engine", "chunk_size", "device", "learner_ranks", "timeout")


def run(world: World, words: Sequence[str], catalog: Catalog) -> Exit:
    """Time the named parts, or all of them, and print each part's table as it ends."""
    resources = survey_all(world)
    plan = world.decide(lambda: _plan(words, catalog, world, resources))
    jobs = [
        Job(validate_on_this_rank(job["tree"]), job["numerics"], plan["lists_batches"])
        for job in plan["jobs"]
    ]
    world.watch.timeout = jobs[0].config.timeout
    settings = BenchSettings.model_validate(plan["settings"])
    results = Results(command=list(words), machine=plan["machine"])
    parts = Parts(world, resources, settings, results)
    output = _Output(results, plan["json"], plan["parts"])

    def should_stop() -> bool:
        output.save()
        return world.watch.stop_requested()

    with ended_by_signals(world, output.print_stop):
        for part in plan["parts"]:
            steps = itertools.chain(getattr(parts, part)(jobs), [None])
            if any(world.decide(should_stop) for _ in steps):
                world.decide(output.print_stop)
                return Exit.STOPPED
            world.decide(output.print_part)
    return Exit.FINISHED


class _Output:
    """Saves and prints rank 0's results. After a signal, a second thread may do so too."""

    def __init__(self, results: Results, file: str | None, parts: Sequence[str]) -> None:
        self._results, self._file, self._unprinted = results, file, list(parts)
        self._lock = threading.RLock()

    def save(self) -> None:
        results = self._results
        with self._lock:
            found = (results.rollouts, results.mujoco, results.generations, results.scaling)
            if self._file and any(found):
                write_output(Path(self._file), f"{results.model_dump_json(indent=1)}\n".encode())

    def print_part(self) -> None:
        with self._lock:
            if self._unprinted and (text := tables.text_of(self._results, self._unprinted.pop(0))):
                print(text, flush=True)

    def print_stop(self) -> None:
        with self._lock:
            if self._unprinted:
                self.save()
                self.print_part()
                print("stopped; the figures that were complete are above", flush=True)
            self._file, self._unprinted = None, []


def _plan(
    words: Sequence[str], catalog: Catalog, world: World, resources: Sequence[Resources]
) -> dict[str, Any]:
    """Refuse now whatever would be refused after minutes of timing."""
    named = [_part(word) for word in words if "=" not in word]
    texts = split_words([word for word in words if "=" in word], catalog)
    settings, file = command_settings(texts, BenchSettings), _json_file(texts.pop("json", None))
    if settings.ranks and (most := max(settings.ranks)) > world.size:
        raise Refusal(
            f"ranks lists {most}, and bench was started on {plural(world.size, 'rank')}; start it "
            f"with mpirun -n {most}, which works on fewer cores too"
        )
    trees = list(_trees({k: v for k, v in texts.items() if k not in dict(settings)}, catalog))
    plans = [_plan_job(tree, resources) for tree in trees]
    parts = [part for part in _PARTS if part in (named or _PARTS)]
    jobs = [Job(plan.run.settings, plan.numerics) for plan in plans]
    tasks, first_batch = [job.config.task for job in jobs], jobs[0].batch
    if "rollouts" in named and (other := [task for task in tasks if not task.compilable]):
        raise Refusal(f"bench rollouts compares engines, and task={other[0].name} has only one")
    for part, plan in itertools.product(parts, plans):
        needs = _needs(part, plan, settings, first_batch, resources)
        check_memory(needs, world.nodes, resources)
    for plan in plans:
        explain_device(plan.numerics)
    placements = [p for job in jobs for p in place_job(job, world.nodes, resources)]
    all_on_mujoco = all(isinstance(task, MujocoTask) for task in tasks)
    if settings.peers and parts != ["scaling"] and not all_on_mujoco and not peers.has_qdax():
        log.warning("%s", missing_extra("figures for QDax", "qdax"))
    _note_shared_cores(parts, world, resources)
    return {
        "parts": parts,
        "json": file,
        "lists_batches": len(alternatives(texts.get(_BATCH, "1"), 1)) > 1,
        "settings": settings.model_dump(),
        "jobs": [{"tree": t, "numerics": p.numerics} for t, p in zip(trees, plans, strict=True)],
        "machine": {
            "ranks": world.size,
            "nodes": len(world.nodes),
            "devices": sorted({placement.describe() for placement in placements}),
            "mpi": world.library,
            "python": platform.python_version(),
            **{key: plans[0].numerics[key] for key in ("processors", "versions")},
            "gpus": sorted({gpu for plan in plans for gpu in plan.numerics.get("gpus", ())}),
        },
    }


def _plan_job(tree: Tree, resources: Sequence[Resources]) -> Plan:
    config = validate(tree)
    check_timeable(config)
    return plan_run(run_of(config), resources)


def _part(word: str) -> str:
    if word.lower() in _PARTS:
        return word.lower()
    hint = f" Did you mean {guess}?" if (guess := nearest(word, _PARTS)) else ""
    raise Refusal(f"bench has the parts {', '.join(_PARTS)}, and not {word!r}.{hint}")


def _json_file(text: str | None) -> str | None:
    if text is None:
        return None
    path = anchored(unquote(text))
    folder = next(parent for parent in path.parents if os.path.exists(parent))
    if path.suffix.lower() != ".json" or os.path.isdir(path):
        raise Refusal(f"json={text} should name a file that ends in .json, by which plot knows it")
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise Refusal(f"cannot write {path}: {folder} is not a folder that you may write to")
    return str(path)


def _trees(texts: Mapping[str, str], catalog: Catalog) -> Iterator[Tree]:
    """Yield a job for each of the listed emitters on each task, at each batch size."""
    for key in texts:
        if key in RunSettings.model_fields and key not in _OF_A_JOB:
            raise Refusal(
                f"{key} means nothing to bench, which keeps no run; see warmup and rounds"
            )
    keys = [key for key in ("emitter", "task", _BATCH) if key in texts]
    listed = {key: alternatives(texts[key], _MOST_JOBS) for key in keys}
    choices = list(itertools.islice(itertools.product(*listed.values()), _MOST_JOBS + 1))
    if len(choices) > _MOST_JOBS:
        raise Refusal(f"bench takes at most {_MOST_JOBS} jobs: emitters times tasks times batches")
    for choice in choices:
        chosen = {**texts, **dict(zip(listed, choice, strict=True))}
        tree, *others = compose_runs([f"{key}={text}" for key, text in chosen.items()], catalog)
        if others:
            raise Refusal("bench takes one seed; rounds says how often it repeats a timing")
        yield tree


def _needs(
    part: str, plan: Plan, settings: BenchSettings, first_batch: int, resources: Sequence[Resources]
) -> list[Need]:
    job, n_ranks = Job(plan.run.settings, plan.numerics), len(resources)
    if part == "rollouts":
        task = job.config.task.compilable
        batches = settings.mjx_batches if isinstance(task, MujocoTask) else settings.brax_batches
        return [rollouts_memory_need(task, max([first_batch, *batches]))] if task else []
    if part == "scaling":
        sizes = [size for _, size in plan_sizes(job, settings, n_ranks)]
        largest = job.with_batch(max(size.batch for size in sizes))
        return plan_run(run_of(largest.config), resources).memory_needs(n_ranks)
    with_qdax = settings.peers and peers.qdax_has_job(job.config)
    return plan.memory_needs(n_ranks) + ([peers.qdax_memory_need(job.config)] if with_qdax else [])


def _note_shared_cores(parts: list[str], world: World, resources: Sequence[Resources]) -> None:
    if (most := ranks_with_own_cores(world.nodes, resources)) < world.size and parts != [
        "rollouts"
    ]:
        log.warning(
            "more than %s must share cores here, so by the clock they cannot be faster",
            plural(most, "rank"),
        )
