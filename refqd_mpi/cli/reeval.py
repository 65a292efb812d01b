"""`reeval RUN...`: the reproducibility study, on any number of ranks."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from refqd_mpi.analysis.report import study_summary
from refqd_mpi.analysis.rollouts import play_batches, study_workload
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.analysis.study import Study, Trials, fingerprint
from refqd_mpi.analysis.study_file import StudyFile
from refqd_mpi.cli.catalog import Catalog
from refqd_mpi.cli.config import validate
from refqd_mpi.cli.console import log
from refqd_mpi.cli.job import stop_check, survey_all
from refqd_mpi.cli.plan import settle_numerics
from refqd_mpi.cli.reading import places_and_settings, tree_of
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.launcher import terminal_width
from refqd_mpi.cluster.placement import DeviceChoice, Placement, place
from refqd_mpi.cluster.resources import Resources, check_memory
from refqd_mpi.cluster.watch import DEFAULT_TIMEOUT
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count, Duration, Settings
from refqd_mpi.common.spare_cores import SpareCores
from refqd_mpi.evaluator.engine_choice import agree_on_rollout
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.worker import Worker
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.rollout.base import Player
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
            if not world.decide(partial(root.play, job, workload, worker)):
                return Exit.STOPPED
        world.decide(root.finish)
    return Exit.FINISHED


def _workload(tree: dict[str, Any], mode: str, n_filled: int) -> Workload:
    config = validate(tree)
    return study_workload(
        config.task, config.framework.algorithm(config).workload.policy, mode, n_filled
    )


class _Root:
    """Rank 0's part, in the order in which it is called."""

    def __init__(
        self, world: World, resources: list[Resources], cleanup: contextlib.ExitStack
    ) -> None:
        self._world, self._resources, self._cleanup = world, resources, cleanup

    def prepare(self, words: Sequence[str], catalog: Catalog) -> dict[str, Any]:
        places, settings = places_and_settings(words, StudySettings, catalog)
        folder, runs = find_runs(places)
        self._settings, self._runs = settings, _with_results(runs, settings.mode)
        if settings.mode == "actor" and settings.starts == "scored":
            raise Refusal("starts=scored is for mode=archive: the actor was never scored")
        scored = "-scored" * (settings.starts == "scored")
        default = folder / f"study-{settings.mode}-{settings.episodes}{scored}.npz"
        self._file = StudyFile(Path(os.path.expanduser(settings.out or default)))
        self._cleanup.callback(self._file.lock.release)

        jobs = [self._job(index, run, catalog) for index, run in enumerate(self._runs)]
        placements = place(jobs[0]["device"], self._world.nodes, self._resources)
        self._threads = sum(len(p.gpus) if p.plays_on_gpu else p.threads for p in placements)
        trials = [
            Trials.empty(run, settings.episodes, _what_bits_depend_on(job))
            for run, job in zip(self._runs, jobs, strict=True)
        ]
        self._study = Study(settings.mode, settings.starts, settings.episodes, trials)
        self._file.take_over(self._study)
        done = sum(own.played for own in trials)
        total = done + sum(own.remaining for own in trials)
        self._progress = Progress(done, total, (), terminal_width(), unit="episode")
        self._cleanup.callback(self._progress.close)
        self._should_stop = stop_check(self._world, settings.max_time)
        self._schedule = SaveSchedule(RunSettings(checkpoint_time=60.0), time.monotonic())
        return {
            "jobs": [job for job, own in zip(jobs, trials, strict=True) if own.remaining],
            "placements": list(map(asdict, placements)),
            **settings.model_dump(),
        }

    def play(self, job: dict[str, Any], workload: Workload, worker: Worker) -> bool:
        """Play one run's episodes; return whether the study goes on."""
        run, trials, settings = (
            self._runs[job["index"]],
            self._study.trials[job["index"]],
            self._settings,
        )
        evaluator = Evaluator(self._world, worker, SpareCores())
        seed = run.config["seed"] if settings.starts == "random" else None
        chunks = 1 if isinstance(workload.task, HostTask) else _CHUNKS_PER_THREAD
        options = (settings.mode, seed, chunks * self._threads * job["chunk_size"])
        try:
            archive = run.arrays("archive.npz")
            if fingerprint(archive) != trials.fingerprint:
                raise Refusal(f"{run.path} has changed during the study; start it again")
        except Refusal:
            self._file.save(self._study)
            evaluator.close()
            raise
        stops = False
        for _ in play_batches(evaluator, workload, archive, trials, *options):
            self._progress.update(sum(own.played for own in self._study.trials), {})
            stops = self._should_stop() and any(own.remaining for own in self._study.trials)
            if self._schedule.is_due(1, now := time.monotonic()) or stops:
                self._file.save(self._study)
                self._schedule.note_save(now, time.monotonic())
            if stops:
                print("stopped and saved; the same command goes on from there")
                break
        evaluator.close()
        return not stops

    def finish(self) -> None:
        self._progress.close()
        self._file.save(self._study)
        print(f"\n{study_summary(self._study).text()}\n{self._file.path}")

    def _job(self, index: int, run: SavedRun, catalog: Catalog) -> dict[str, Any]:
        """On the kind of device that it trained on, a run keeps its engine and chunk size."""
        settings, tree, trained = self._settings, tree_of(run, catalog), run.runtime["numerics"]
        scores = run.arrays("archive.npz", ["fitnesses"])["fitnesses"]
        n_filled = int(np.isfinite(scores).sum())
        workload = _workload(tree, settings.mode, n_filled)
        wanted = {key: getattr(settings, key) for key in ("engine", "chunk_size", "device")}
        wanted = {key: None if value == "auto" else value for key, value in wanted.items()}
        numerics = settle_numerics(workload.task, self._resources, True, **wanted)
        if (numerics["device"] == "gpu") == (trained["device"] == "gpu"):
            numerics |= {key: wanted[key] or trained[key] for key in ("engine", "chunk_size")}
        results = 4 * FLOAT * len(self._runs) * settings.episodes * len(scores)
        needs = workload.memory_needs(numerics["chunk_size"], self._world.size)
        needs.append(Need("the results", results, "root", "episodes"))
        check_memory(needs, self._world.nodes, self._resources)
        return {"index": index, "tree": tree, "n_filled": n_filled, **numerics}


def _with_results(runs: Sequence[SavedRun], mode: str) -> list[SavedRun]:
    ready = [run for run in runs if run.config and run.generation is not None]
    if not ready:
        raise Refusal(f"{runs[0].path} has saved no result yet")
    for run in ready:
        if "actor" not in run.arrays("archive.npz") and mode == "actor":  # Finds any damage too.
            raise Refusal(
                f"mode=actor, but {run.path / 'archive.npz'} has no actor: only DCRL-ME and "
                "DCG-ME train one"
            )
    for run in runs:
        if run not in ready:
            log.warning("%s has saved nothing yet, and is left out", run.name)
        elif not run.is_finished:
            log.warning("%s is unfinished, at generation %d", run.name, run.generation)
    return ready


def _what_bits_depend_on(job: dict[str, Any]) -> str:
    """In the SIMD engine a lane computes the same, however many there are."""
    keys = ["engine"] if job["engine"] == "simd" else ["engine", "chunk_size", "device"]
    return " ".join(f"{key}={job[key]}" for key in keys)
