"""Times whole generations of a job on some ranks, and keeps nothing of the run."""

import contextlib
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from refqd_mpi.algorithms.base import Algorithm
from refqd_mpi.bench import critical_path, peers
from refqd_mpi.bench.jobs import Job
from refqd_mpi.bench.results import Generation
from refqd_mpi.bench.rollouts import seconds_of
from refqd_mpi.cluster.devices import Devices, start_jax
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.watch import Watch
from refqd_mpi.cluster.world import World
from refqd_mpi.common.memory import FLOAT
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.job.start import agree_on_engine, agree_on_network, start_evaluator

_PHASES = ("ask", "evaluate", "commit", "train")
_TRAFFIC = ("genotypes", "context", "results")
_GENERATIONS_A_ROUND = 3
_GA_STEPS = "total_num_env_steps"

_Row = dict[str, Any]


class Interrupted(Exception):
    """A signal has come."""


@dataclass(frozen=True)
class Timing:
    """Says where a job is timed, and how."""

    placement: Placement
    shares_cores: bool
    warmup: int
    rounds: int
    stops_early: bool = True
    with_qdax: bool = False
    with_critical_path: bool = False


def measure_generations(world: World, job: Job, timing: Timing) -> Generation | None:
    """Time a job on all ranks together. Rank 0 gets the result, unless a signal has come."""
    algorithm, devices = job.algorithm(), start_jax(timing.placement)
    engine, chunk_size = job.numerics["engine"], job.numerics["chunk_size"]
    workload = algorithm.workload
    options = (engine, chunk_size, timing.placement)
    factory = agree_on_engine(world, workload.task, *options, gpu=devices.for_rollouts[0])
    agree_on_network(world, factory, workload.plain_policy)
    if timing.stops_early or workload.custom_rollout:
        rollout = workload.make_rollout(factory)
    else:
        rollout = factory.rollout(workload.policy, workload.records_transitions, stops_early=False)
    threads = int(world.all_gather(np.array([len(workload.usable(devices.for_rollouts))])).sum())
    with world.watch.clock.running() if timing.with_critical_path else contextlib.nullcontext():
        if (evaluator := start_evaluator(world, workload, rollout, devices)) is None:
            return None
        try:
            with world.busy_workers():
                generations = _generations(algorithm, evaluator, world.watch)
                rows, qdax = _after_warmup(generations, job, timing, devices)
        except Interrupted:
            rows, qdax = [], []
        evaluator.close()
    if not rows:
        return None

    def typical(column: str) -> float:
        """Return the median, which leaves out the few generations that refresh or measure."""
        return float(statistics.median(row[column] for row in rows))

    path_phases = critical_path.PHASES if timing.with_critical_path else ()
    evaluations = workload.batch_size + workload.n_extra
    return Generation(
        job=job.name,
        ranks=world.size,
        threads=threads,
        batch=workload.batch_size,
        seconds=typical("seconds"),
        phases={phase: typical(f"{phase}_time") for phase in _PHASES},
        store_seconds=typical("store_seconds"),
        live_steps=typical("live_steps"),
        bytes={kind: typical(f"bytes_{kind}") for kind in _TRAFFIC},
        weight_bytes=evaluations * workload.match_size * FLOAT * workload.genotype_size,
        qdax_seconds=statistics.median(qdax) if qdax else None,
        dealt_together=1 if rollout.is_separable else chunk_size,
        shares_cores=timing.shares_cores,
        critical_path=typical("path") if path_phases else None,
        critical_phases={phase: typical(f"path_{phase}") for phase in path_phases},
    )


def _generations(algorithm: Algorithm[Any], evaluator: Evaluator, watch: Watch) -> Iterator[_Row]:
    """Run one generation after another, and yield each one's metrics and times."""
    timed = critical_path.TimedEvaluator(evaluator, watch.clock)
    state, row = algorithm.init(cast(Evaluator, timed))
    for generation in itertools.count(1):
        if watch.stop_requested():
            raise Interrupted
        timed.take_seconds()
        before, start, evaluator.commit_seconds = row, time.perf_counter(), 0.0
        state, row = algorithm.step(cast(Evaluator, timed), state, generation)
        seconds, path = time.perf_counter() - start, timed.take_seconds()
        # The GA has no learner, and counts its steps from the start.
        steps = (row.get(_GA_STEPS) or 0) - (before.get(_GA_STEPS) or 0)
        yield {
            "train_time": 0.0,
            "live_steps": steps,
            **row,
            # Extract-ME's replays are a refresh in every generation.
            "evaluate_time": (row["evaluate_time"] or 0) + (row.get("refresh_time") or 0),
            "seconds": seconds,
            "store_seconds": evaluator.commit_seconds,
            "path": sum(path.values()),
            **{f"path_{phase}": part for phase, part in path.items()},
        }


def _after_warmup(
    generations: Iterator[_Row], job: Job, timing: Timing, devices: Devices
) -> tuple[list[_Row], list[float]]:
    """Return the rows after the warm-up, and the seconds of QDax's generations between them."""
    for _ in range(timing.warmup):
        next(generations)
    if not timing.with_qdax:
        return list(itertools.islice(generations, timing.rounds * _GENERATIONS_A_ROUND)), []
    where_children_play = partial(jax.default_device, devices.for_rollouts[0])
    with where_children_play():
        (rival := peers.qdax_generations(job.config))()  # Compiles.
    rows: list[_Row] = []
    rival_seconds = []
    for _ in range(timing.rounds):
        rows += itertools.islice(generations, _GENERATIONS_A_ROUND)
        with where_children_play():
            rival_seconds.append(seconds_of(rival))
    return rows, rival_seconds
