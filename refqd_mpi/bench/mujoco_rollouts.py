"""Live steps a second on a MuJoCo task: of its physics alone, and of whole rollouts."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from refqd_mpi.bench import mujoco_contenders as contenders
from refqd_mpi.bench.live_steps import Episodes, record_steps
from refqd_mpi.bench.mujoco_contenders import Contender, play
from refqd_mpi.bench.results import PHYSICS, MujocoRate
from refqd_mpi.bench.rollouts import NETWORKS
from refqd_mpi.bench.settings import BenchSettings
from refqd_mpi.rollout.base import TaskRollout
from refqd_mpi.rollout.choice import choose_engine
from refqd_mpi.rollout.cuda_engine import cuda_engine_alone
from refqd_mpi.rollout.engines import (
    Engine,
    EngineName,
    SimdEngine,
    cached_kernels,
    uncompiled_engine,
)
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.simd import Unsupported
from refqd_mpi.tasks.mujoco.built_in import BuiltIn
from refqd_mpi.tasks.mujoco.task import MujocoTask

log = logging.getLogger(__name__)

_POLICY = "own 64-64"
_ENOUGH_STEPS = 8000
"""Once the episodes have so many, more would only make the slow contenders' turns longer."""
_TURN_SECONDS = 0.5


class _Entry(NamedTuple):
    policy: str
    contender: Contender
    is_peer: bool
    compile_seconds: float = 0


class _Ready(NamedTuple):
    engine: Engine
    rollout: TaskRollout
    compile_seconds: float


def measure_mujoco(
    task: MujocoTask,
    engines: Sequence[EngineName],
    batch: int,
    chunk_size: int,
    settings: BenchSettings,
) -> list[MujocoRate]:
    """Return the engines' rates and their peers'. All take turns, since a machine's speed drifts.

    The physics alone and MJX are timed on the kernel's states, and so only beside `simd`.
    """
    episodes = Episodes.draw(task, NETWORKS[_POLICY], batch)
    ready = [x for name in engines if (x := _prepare(task, name, episodes, chunk_size))]
    if not ready:
        return []
    episodes, live_steps = _enough(ready[0].rollout, episodes)
    if not live_steps:
        log.warning("%s has no figures, since its episodes fail as they start", task.label)
        return []
    count = len(episodes.heads)
    entries = [
        _Entry(_POLICY, Contender(engine.name, count, partial(play, rollout, episodes)), False, s)
        for engine, rollout, s in ready
    ]
    if settings.peers and isinstance(task, BuiltIn):
        entries += [_Entry(_POLICY, x, True) for x in contenders.gymnasium_rollouts(task, episodes)]
    if isinstance(engine := ready[0].engine, SimdEngine):
        entries += _on_recorded_steps(task, engine, episodes, settings)
    rounds = [[_turn(entry.contender.work) for entry in entries] for _ in range(settings.rounds)]
    return [
        MujocoRate(
            task=task.label,
            policy=policy,
            contender=name,
            is_peer=is_peer,
            batch=size,
            steps_per_second=statistics.median(rate for rate, _ in turns),
            compile_seconds=compile_seconds,
            live_steps=turns[0][1],
            frame_skip=task.rules().frame_skip,
            step_difference=_high_end(differences),
        )
        for (policy, (name, size, _, differences), is_peer, compile_seconds), *turns in zip(
            entries, *rounds, strict=True
        )
    ]


def _prepare(
    task: MujocoTask, name: EngineName, episodes: Episodes, chunk_size: int
) -> _Ready | None:
    """Compile what the disk cache lacks, or say why the engine cannot play the task."""
    if (choice := choose_engine(task, name, on_gpu=False)).engine != name:
        log.warning("%s has no figure for %s: %s", task.label, name, choice.reason)
        return None
    start = time.perf_counter()
    try:
        engine: Engine
        if name == "cuda":
            engine = cuda_engine_alone(task)
        else:
            is_simd = name == "simd"
            engine = SimdEngine(cached_kernels(task)) if is_simd else uncompiled_engine(task, name)
    except Unsupported as error:
        log.warning("%s has no figure for %s, which does not support %s", task.label, name, error)
        return None
    rollout = RolloutFactory(task, engine, chunk_size).rollout(episodes.policy, records=False)
    play(rollout, episodes.part(0, 0))
    return _Ready(engine, rollout, time.perf_counter() - start)


def _enough(rollout: TaskRollout, episodes: Episodes) -> tuple[Episodes, int]:
    """Return the first chunks of episodes that have enough live steps, and those steps."""
    count = steps = 0
    while count < len(episodes.heads) and steps < _ENOUGH_STEPS:
        steps += play(rollout, episodes.part(count, count + rollout.chunk_size))
        count += rollout.chunk_size
    return episodes.part(0, count), steps


def _on_recorded_steps(
    task: MujocoTask, engine: SimdEngine, episodes: Episodes, settings: BenchSettings
) -> list[_Entry]:
    steps = record_steps(task, engine, episodes)
    if not len(steps.actions):
        return []
    entries = [_Entry(PHYSICS, contenders.kernel_physics(engine, steps), False)]
    if settings.peers:
        entries.append(_Entry(PHYSICS, contenders.c_physics(task, steps), True))
        dynamics = task.dynamics()  # All batch sizes share its trace.
        for batch in dict.fromkeys(settings.mjx_batches):
            start = time.perf_counter()
            contender = contenders.mjx_rollouts(dynamics, episodes, steps, batch)
            entries.append(_Entry(_POLICY, contender, True, time.perf_counter() - start))
    return entries


def _turn(work: Callable[[], int]) -> tuple[float, int]:
    """Repeat the work until it can be timed. Return its steps a second, and one call's steps."""
    start, steps = time.perf_counter(), [work()]
    while (seconds := time.perf_counter() - start) < _TURN_SECONDS:
        steps.append(work())
    return sum(steps) / seconds, steps[0]


def _high_end(differences: Sequence[float]) -> float | None:
    """Return the 99th percentile. An infinite outcome differs by 1, which is the limit."""
    if not differences:
        return None
    return float(np.quantile(np.nan_to_num(differences, nan=1), 0.99))
