"""`reeval RUN...`: the reproducibility study, on any number of ranks."""

import contextlib
import importlib
import itertools
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.archives import with_shared_trunks
from refqd_mpi.analysis.frameworks import Reevaluation
from refqd_mpi.analysis.other_task import OtherTask, other_task
from refqd_mpi.analysis.reading import (
    by_framework,
    places_and_settings,
    task_has_changed,
    tree_of,
    without_task,
)
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.analysis.settings.reeval import StudySettings
from refqd_mpi.analysis.study_files import marked
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.gpus import gpu_obstacle
from refqd_mpi.cluster.launcher import terminal_width
from refqd_mpi.cluster.placement import Placement, place
from refqd_mpi.cluster.resources import Resources, check_memory
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.memory import Need
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT, RunSettings
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.rollout import Rollout
from refqd_mpi.job.console import log
from refqd_mpi.job.network_check import require_one_network
from refqd_mpi.job.numerics import explain_device, settle_numerics
from refqd_mpi.job.ranks import stop_check, survey_all, validate_on_this_rank
from refqd_mpi.job.start import agree_on_engine, agree_on_network, agree_on_task, start_evaluator
from refqd_mpi.run.progress import Progress
from refqd_mpi.run.save_schedule import SaveSchedule
from refqd_mpi.tasks.identity import Fingerprint
from refqd_mpi.tasks.mujoco.task import MujocoTask

_CHUNKS_PER_THREAD = 32  # In a batch: seconds of work, between which the study can stop.
_GPU_BATCH = 4096  # What a GPU's chunk is sized for. A study has far more episodes.


def run(world: World, words: Sequence[str], catalog: Catalog) -> Exit:
    """Play the saved policies of the named runs again, and save and print their scores."""
    with contextlib.ExitStack() as cleanup:
        root = _Root(world, survey_all(world), cleanup)
        plan = world.decide(lambda: root.prepare(words, catalog))
        placement = Placement(**plan["placements"][world.rank])
        devices, rollouts = start_jax(placement), dict[Any, Rollout]()
        agree = cache(partial(agree_on_task, world))
        fingerprints = [agree(_config(job["tree"]).task) for job in plan["jobs"]]
        left = world.decide(partial(root.begin, fingerprints))
        for number, job in itertools.compress(enumerate(plan["jobs"]), left):
            world.watch.timeout = DEFAULT_TIMEOUT
            workload = _workload(job["tree"], job["options"])
            require_one_network(world, workload.policy)
            # A custom rollout may depend on more than the task and the policy.
            kind = (workload.task, workload.policy, workload.custom_rollout and number)
            if kind not in rollouts:
                options = (job["engine"], job["chunk_size"], placement)
                factory = agree_on_engine(
                    world, workload.task, *options, gpu=devices.for_rollouts[0]
                )
                agree_on_network(world, factory, workload.plain_policy)
                rollouts = {kind: workload.make_rollout(factory)}
            evaluator = start_evaluator(world, workload, rollouts[kind], devices, plan["timeout"])
            if not world.decide(partial(root.play, number, workload, evaluator)):
                return Exit.STOPPED
        world.decide(root.finish)
    return Exit.FINISHED


def _config(tree: Tree) -> Config:
    return validate_on_this_rank(tree, trains=False)


def _workload(tree: Tree, options: dict[str, Any]) -> TaskWorkload:
    config = _config(tree)
    analysis = importlib.import_module(config.framework.analysis)
    return analysis.reevaluation_workload(config, **options)


class _Root:
    """Rank 0's part, in the order in which it is called."""

    def __init__(
        self, world: World, resources: list[Resources], cleanup: contextlib.ExitStack
    ) -> None:
        self._world, self._resources, self._cleanup = world, resources, cleanup
        self._reevaluations: list[Reevaluation] = []
        self._jobs: list[tuple[Reevaluation, SavedRun, dict[str, Any]]] = []
        """One for each run, with what the other ranks are told of it."""
        self._others: dict[SavedRun, OtherTask] = {}

    def prepare(self, words: Sequence[str], catalog: Catalog) -> dict[str, Any]:
        words, of_task = without_task(words)
        paths, settings = places_and_settings(words, StudySettings, catalog)
        self._settings, (folder, runs) = settings, find_runs(paths)
        runs = _with_results(runs)
        if settings.archive == "measured":
            runs = with_shared_trunks(runs)
        trees = {run: tree_of(run, catalog) for run in runs}
        self._device = self._settled_device(runs)
        for run in runs if of_task else ():
            self._others[run] = other = other_task(run, trees[run], of_task, catalog)
            trees[run] = other.tree
        options = {"others": self._others} if of_task else {}
        for analysis, its_runs in by_framework(runs, catalog).items():
            if reevaluation := analysis.reevaluation(its_runs, folder, settings, **options):
                self._cleanup.callback(reevaluation.close)
                self._reevaluations.append(reevaluation)
                for run in its_runs:
                    self._jobs.append((reevaluation, run, self._job(reevaluation, run, trees[run])))
        if settings.out and len(self._reevaluations) > 1:
            raise Refusal(
                "these runs need one study for MOME and one for the other emitters; leave out "
                "out, or name the folders of one kind"
            )
        if not (jobs := [job for _, _, job in self._jobs]):
            raise Refusal(f"no run under {folder} has anything to play again")
        placements = place(jobs[0]["device"], self._world.nodes, self._resources)
        self._threads = sum(len(p.gpus) if p.evaluates_on_gpu else p.threads for p in placements)
        return {
            "jobs": jobs,
            "placements": list(map(asdict, placements)),
            "timeout": settings.timeout,
        }

    def begin(self, fingerprints: Sequence[Fingerprint | None]) -> list[int]:
        """Take up what was played before, and return how many episodes each job still lacks."""
        numerics = {}
        for (_, run, job), now in zip(self._jobs, fingerprints, strict=True):
            numerics[run] = _what_bits_depend_on(job)
            if other := self._others.get(run):
                numerics[run] = marked(numerics[run], other.version(now))
            elif task_has_changed(run, _config(job["tree"]).task, now) and now:
                numerics[run] = marked(numerics[run], now["digest"])
        for reevaluation in self._reevaluations:
            reevaluation.begin(numerics)
        left = [reevaluation.remaining(run) for reevaluation, run, _ in self._jobs]
        self._total = self._played() + sum(left)
        self._progress = Progress(self._played(), self._total, (), terminal_width(), unit="episode")
        self._cleanup.callback(self._progress.close)
        self._should_stop = stop_check(self._world, self._settings.max_time)
        self._schedule = SaveSchedule(RunSettings(checkpoint_time=60.0), time.monotonic())
        return left

    def play(self, number: int, workload: TaskWorkload, evaluator: Evaluator | None) -> bool:
        """Play one run's episodes; return whether the study goes on."""
        assert evaluator
        reevaluation, run, job = self._jobs[number]
        chunks = 1 if workload.task.steps_on_host else _CHUNKS_PER_THREAD
        batch_size = chunks * self._threads * job["chunk_size"]
        stops = False
        try:
            for _ in reevaluation.play(run, evaluator, workload, batch_size):
                self._progress.update(self._played(), {})
                stops = self._should_stop() and self._played() < self._total
                if self._schedule.is_due(1, now := time.monotonic()) or stops:
                    self._save()
                    self._schedule.note_save(now, time.monotonic())
                if stops:
                    print("stopped and saved; the same command goes on from there")
                    break
        except Refusal:
            self._save()
            evaluator.close()
            raise
        evaluator.close()
        return not stops

    def finish(self) -> None:
        self._progress.close()
        self._save()
        for reevaluation in self._reevaluations:
            print(f"\n{reevaluation.summary()}")

    def _played(self) -> int:
        return sum(reevaluation.played for reevaluation in self._reevaluations)

    def _save(self) -> None:
        for reevaluation in self._reevaluations:
            reevaluation.save()

    def _settled_device(self, runs: Sequence[SavedRun]) -> str:
        """`auto` takes GPUs only for runs that played on them, and so keeps their engine."""
        device, engine = self._settings.device, self._settings.engine
        if device != "auto":
            return device
        if engine == "cuda":
            return "gpu"
        if engine in ("simd", "mujoco") or any(
            x.runtime["numerics"]["device"] != "gpu" for x in runs
        ):
            return "cpu"
        obstacles = itertools.starmap(gpu_obstacle, enumerate(self._resources))
        if obstacle := next(filter(None, obstacles), None):
            log.warning("device=auto chose cpu, although the runs played on GPUs: %s", obstacle)
        return "cpu" if obstacle else "gpu"

    def _job(self, reevaluation: Reevaluation, run: SavedRun, tree: Tree) -> dict[str, Any]:
        """On its own task and kind of device, a run keeps its engine and chunk size."""
        settings, trained = self._settings, run.runtime["numerics"]
        workload = _workload(tree, options := reevaluation.options(run))
        was_on_gpu, on_gpu = trained["device"] == "gpu", self._device == "gpu"
        engine = None if settings.engine == "auto" else settings.engine
        wanted: dict[str, Any] = {"engine": engine, "chunk_size": settings.chunk_size}
        if other := self._others.get(run):
            wanted["engine"] = other.engine(wanted["engine"], trained["engine"])
        elif trained["engine"] == "mujoco":
            if wanted["engine"] not in (None, "mujoco"):
                raise Refusal(
                    f"{run.path} was trained on MuJoCo in C, and a study on engine="
                    f"{settings.engine} would pass for its own; leave out engine"
                )
            wanted["engine"] = "mujoco"
        elif isinstance(workload.task, MujocoTask) and not wanted["engine"]:
            # Its own study stays on MJX, also where a new run would choose C.
            own = trained["engine"] if on_gpu == was_on_gpu else None
            wanted["engine"] = own or ("xla" if on_gpu else "simd")
        many = replace(workload, batch_size=_GPU_BATCH) if workload.plain_policy else workload
        numerics = settle_numerics(
            workload.task, self._resources, True, **wanted, device=self._device, workload=many
        )
        if on_gpu == was_on_gpu and not other:
            numerics |= {key: wanted[key] or trained[key] for key in ("engine", "chunk_size")}
        explain_device(numerics)
        needs = workload.memory_needs(numerics["chunk_size"], self._world.size)
        needs.append(Need("the results", reevaluation.result_bytes(run), "root", "episodes"))
        check_memory(needs, self._world.nodes, self._resources)
        return {"tree": tree, "options": options, **numerics}


def _with_results(runs: Sequence[SavedRun]) -> list[SavedRun]:
    """Return the runs that have a result, with a note on the others."""
    saved = [run for run in runs if run.config and run.generation is not None]
    if not saved:
        raise Refusal(f"{runs[0].path} has saved no result yet")
    for run in runs:
        if run.generation is None:
            log.warning("%s has saved nothing yet, and is left out", run.name)
        elif not run.is_finished:
            log.warning("%s is unfinished, at generation %d", run.name, run.generation)
    return saved


def _what_bits_depend_on(job: dict[str, Any]) -> str:
    """Return the settings that a score depends on. On simd, the chunk size changes nothing."""
    keys = ["engine"] if job["engine"] == "simd" else ["engine", "chunk_size", "device"]
    return " ".join(f"{key}={job[key]}" for key in keys)
