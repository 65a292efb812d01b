"""`reeval RUN...`: the reproducibility study, on any number of ranks."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import psutil

from refqd_mpi.analysis.rollouts import play_batches, study_workload
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.analysis.study import Study, Trials
from refqd_mpi.analysis.tables import Table
from refqd_mpi.cli.catalog import Catalog
from refqd_mpi.cli.config import validate
from refqd_mpi.cli.console import log
from refqd_mpi.cli.job import stop_check, survey_all
from refqd_mpi.cli.plan import default_numerics
from refqd_mpi.cli.reading import places_and_settings, tree_of
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.launcher import terminal_width
from refqd_mpi.cluster.placement import DeviceChoice, Placement, place
from refqd_mpi.cluster.resources import Resources, check_memory
from refqd_mpi.cluster.watch import DEFAULT_TIMEOUT
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit, Failure, Refusal
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count, Duration, Settings
from refqd_mpi.common.spare_cores import SpareCores
from refqd_mpi.evaluator.engine_choice import agree_on_rollout
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.worker import Worker
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.rollout.base import Player
from refqd_mpi.run.lock import WriterLock
from refqd_mpi.run.progress import Progress
from refqd_mpi.run.save_schedule import SaveSchedule
from refqd_mpi.run.settings import RunSettings
from refqd_mpi.tasks.base import HostTask

_CHUNKS_PER_THREAD = 32  # In a batch: seconds of work, between which the study can stop.


class StudySettings(Settings):
    episodes: Count = 512
    mode: Literal["archive", "actor"] = "archive"
    starts: Literal["random", "scored"] = "random"
    out: str | None = None
    engine: Literal["auto", "simd", "xla"] = "auto"
    device: Literal["auto", DeviceChoice] = "auto"
    chunk_size: Count | None = None
    max_time: Duration | None = None
    timeout: Duration = DEFAULT_TIMEOUT


def run(world: World, words: Sequence[str], catalog: Catalog) -> Exit:
    with contextlib.ExitStack() as cleanup:
        root = _Root(world, survey_all(world), cleanup)
        plan = world.decide(lambda: root.prepare(words, catalog))
        placement = Placement(**plan["placements"][world.rank])
        devices, rollouts = start_jax(placement), dict[Any, Player]()
        for job in plan["jobs"]:
            world.watch.timeout = DEFAULT_TIMEOUT
            workload = _workload(job["tree"], plan["mode"], job["n_filled"])
            if (kind := (workload.task, workload.policy)) not in rollouts:
                options = (job["engine"], job["chunk_size"], placement)
                rollouts[kind] = agree_on_rollout(world, workload, *options)
            worker = Worker(world, workload, rollouts[kind], devices.players)
            world.watch.timeout = plan["timeout"]
            if world.rank != 0:
                worker.serve()
            evaluator = Evaluator(world, worker, SpareCores())
            if not world.decide(lambda j=job, e=evaluator, w=workload: root.play(j, e, w)):  # type: ignore[misc]
                return Exit.STOPPED
        world.decide(root.finish)
    return Exit.FINISHED


def _workload(tree: dict[str, Any], mode: str, n_filled: int) -> Workload:
    config = validate(tree)
    return study_workload(config.task, config.framework.algorithm(config).workload.policy, mode, n_filled)


class _Root:
    """Rank 0's part, in the order in which it is called."""

    def __init__(self, world: World, resources: list[Resources], cleanup: contextlib.ExitStack) -> None:
        self._world, self._resources, self._cleanup = world, resources, cleanup

    def prepare(self, words: Sequence[str], catalog: Catalog) -> dict[str, Any]:
        places, settings = places_and_settings(words, StudySettings, catalog)
        folder, runs = find_runs(places)
        self._settings, self._runs = settings, _with_results(runs, settings.mode)
        scored = "-scored" * (settings.starts == "scored")
        default = folder / f"study-{settings.mode}-{settings.episodes}{scored}.npz"
        self._path = Path(os.path.expanduser(settings.out or default))
        self._unfinished = self._path.with_name(f"{self._path.name}.unfinished")

        jobs = [self._job(index, run, catalog) for index, run in enumerate(self._runs)]
        placements = place(jobs[0]["device"], self._world.nodes, self._resources)
        self._threads = sum(len(p.gpus) if p.plays_on_gpu else p.threads for p in placements)
        trials = [
            Trials.empty(run, settings.episodes, _what_bits_depend_on(job))
            for run, job in zip(self._runs, jobs, strict=True)
        ]
        self._study = Study(settings.mode, settings.starts, settings.episodes, trials)
        self._take_over()
        for job, own in zip(jobs, trials, strict=True):
            job["n_filled"] = len(own.filled)
        self._done = sum(own.played for own in trials)
        total = self._done + sum(own.remaining for own in trials)
        self._progress = Progress(self._done, total, (), terminal_width(), unit="episode")
        self._cleanup.callback(self._progress.close)
        self._should_stop = stop_check(self._world, settings.max_time)
        self._schedule = SaveSchedule(RunSettings(), time.monotonic())
        return {
            "jobs": [job for job, own in zip(jobs, trials, strict=True) if own.remaining],
            "placements": list(map(asdict, placements)),
            **settings.model_dump(),
        }

    def play(self, job: dict[str, Any], evaluator: Evaluator, workload: Workload) -> bool:
        """Play one run's episodes; return whether the study goes on."""
        run, trials, settings = self._runs[job["index"]], self._study.trials[job["index"]], self._settings
        seed = run.config["seed"] if settings.starts == "random" else None
        chunks = 1 if isinstance(workload.task, HostTask) else _CHUNKS_PER_THREAD
        options = (settings.mode, seed, chunks * self._threads * job["chunk_size"])
        with contextlib.closing(evaluator):
            archive = _archive(run, trials)
            for _ in play_batches(evaluator, workload, archive, trials, *options):
                self._progress.update(sum(own.played for own in self._study.trials), {})
                stops = self._should_stop() and any(own.remaining for own in self._study.trials)
                if stops or self._schedule.is_due(1, now := time.monotonic()):
                    self._write(self._unfinished)
                    if stops:
                        print("stopped and saved; the same command goes on from there")
                        return False
                    self._schedule.note_save(now, time.monotonic())
        return True

    def finish(self) -> None:
        self._progress.close()
        self._write(self._path)
        self._unfinished.unlink(missing_ok=True)
        print(f"\n{_summary(self._study).text()}\n{self._path}")
