"""`doctor`'s comparison of MJX with MuJoCo in C, on a MuJoCo task."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.job.physics_trial import random_steps, try_physics
from refqd_mpi.job.trial import Engines, Finding, random_genotypes
from refqd_mpi.rollout.choice import choose_engine
from refqd_mpi.rollout.engines import Engine, MujocoEngine
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.tasks.mujoco.reference import errors_against_c
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.speeds import Speedometer

_EPISODES, _STEPS = 32, 2000
_TOLERANCE = 1e-3
"""For the 99th percentile of the errors. Rounding to float32 alone stays well below it."""
_GENOTYPES, _CHUNK, _SECONDS = 128, 16, 1.0
_CLEARLY_FASTER = 1.25


def compare_engines(
    task: MujocoTask, chosen: Engine, engines: Engines, workload: TaskWorkload | None
) -> Iterator[Finding]:
    """Yield whether MJX takes the model, how far it is from C, and which is the faster.

    Args:
        chosen: the engine that a run would have.
        workload: gives the policies for the timing, which is left out without them.
    """
    if (on_xla := choose_engine(task, "xla", on_gpu=False)).engine != "xla":
        yield Finding("note", "task on MJX", str(on_xla.reason))
        return
    yield Finding("ok", "task on MJX", "it takes the model")
    in_c, on_mjx = MujocoEngine(task), chosen
    if chosen.name != "xla":
        if (on_simd := choose_engine(task, "simd", on_gpu=False)).engine != "simd":
            yield Finding("note", "task on simd", str(on_simd.reason))
            return
        if isinstance(engines.simd, str):
            yield Finding("note", "task on simd", f"{engines.simd} is not supported")
            return
        on_mjx = engines.simd
        yield Finding("ok", "task on simd", "it compiles")
    errors = _errors(task, on_mjx)
    if len(errors):
        yield agreement(on_mjx.name, chosen.name, errors)
    if workload:
        rates: dict[str, float] = {
            engine.name: _steps_per_second(workload, engine) for engine in (on_mjx, in_c)
        }
        yield speed(chosen.name, rates)


def second_opinion(task: MujocoTask, speedometer: Speedometer) -> Finding:
    """Return whether a model that blew up on MJX does so in C, which computes in float64."""
    if try_physics(task, MujocoEngine(task), speedometer).verdict != "FAIL":
        return Finding(
            "note", "physics", "on MuJoCo in C it does not blow up, so use engine=mujoco"
        )
    return Finding("note", "physics", "it blows up on MuJoCo in C too, so the model is the cause")


def agreement(name: str, chosen: str, errors: np.ndarray) -> Finding:
    """Judge the (n,) errors of single steps on the engine `name`, against MuJoCo in C."""
    median, high = np.percentile(errors, [50, 99])
    text = (
        f"one step of {name} differs from mujoco's by {median:.1e} at the median and {high:.1e} "
        f"at the 99th percentile, in {len(errors):,} steps"
    )
    if high <= _TOLERANCE:
        return Finding("ok", "agreement", text)
    advice = "train with engine=mujoco, or check the elites with reeval engine=mujoco"
    if chosen == "mujoco":
        advice = "stay with engine=mujoco"
    share = f"{np.mean(errors > _TOLERANCE):.0%} are off by over {_TOLERANCE:g}"
    return Finding("note", "agreement", f"{text}; {share}, so {advice}")


def speed(chosen: str, rates: dict[str, float]) -> Finding:
    """Judge the chosen engine by each engine's steps a second."""
    each = " and ".join(f"{rate:,.0f} on {name}" for name, rate in rates.items())
    text = f"live steps a CPU second, in whole episodes: {each}"
    best = max(rates, key=rates.__getitem__)
    if rates[best] <= _CLEARLY_FASTER * rates[chosen]:
        return Finding("ok", "speed", text)
    gain = f"engine={best} is {rates[best] / rates[chosen]:.1f} times as fast as the chosen one"
    return Finding("note", "speed", f"{text}; {gain}")


def _errors(task: MujocoTask, engine: Engine) -> np.ndarray:
    """Compare a sample of the steps of random episodes. C starts each from the engine's state."""
    played = jax.device_get(list(random_steps(task, engine, _EPISODES)))
    if not played:
        return np.zeros(0)
    steps: Any = jax.tree.map(lambda *arrays: np.concatenate(arrays), *played)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(steps.taken))[:_STEPS]
    before, actions, after, _ = jax.tree.map(lambda array: array[rows], steps)
    return errors_against_c(task.rules(), before, actions, after)


def _steps_per_second(workload: TaskWorkload, engine: Engine) -> float:
    """Time whole episodes of random policies, after one that compiles what is needed."""
    genotypes, context, keys = random_genotypes(workload, _GENOTYPES)
    rollout = RolloutFactory(workload.task, engine, _CHUNK).rollout(workload.policy, records=False)
    rollout.play(genotypes[:1], context, False, keys[:1], None)
    size, steps, start = rollout.chunk_size * rollout.chunks_at_once, 0, time.process_time()
    for first in itertools.cycle(range(0, _GENOTYPES, size)):
        part = slice(first, first + size)
        steps += int(rollout.play(genotypes[part], context, False, keys[part], None).steps.sum())
        if (seconds := time.process_time() - start) >= _SECONDS:
            break
    return steps / seconds
