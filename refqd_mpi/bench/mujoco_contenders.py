"""What is timed on a MuJoCo task: this project's engines, MuJoCo in C, Gymnasium and MJX."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.bench.live_steps import Episodes, LiveSteps
from refqd_mpi.rollout.base import TaskRollout
from refqd_mpi.rollout.engines import SimdEngine
from refqd_mpi.tasks.mujoco.built_in import BuiltIn
from refqd_mpi.tasks.mujoco.dynamics import MujocoDynamics, MujocoState
from refqd_mpi.tasks.mujoco.peers import PlainSteps, bare_environment
from refqd_mpi.tasks.mujoco.task import MujocoTask

_MJX_STEPS = 4
"""A call's steps in each lane. Whole episodes of a large batch would take XLA many minutes."""


class Contender(NamedTuple):
    """Something to time, which is compiled already."""

    name: str
    batch: int
    work: Callable[[], int]
    """Returns the number of live steps that it took."""
    differences: Sequence[float] = ()
    """How far its steps are from the kernel's, where both begin in the same states."""


def play(rollout: TaskRollout, episodes: Episodes) -> int:
    """Play as many episodes at a time as in training, and return the number of live steps."""
    size, context = rollout.chunks_at_once * rollout.chunk_size, {"trunk": np.zeros(0, np.float32)}
    parts = (episodes.part(i, i + size) for i in range(0, len(episodes.heads) or 1, size))
    return sum(int(rollout.play(x.heads, context, False, x.keys, None).steps.sum()) for x in parts)


def gymnasium_rollouts(task: BuiltIn, episodes: Episodes) -> list[Contender]:
    """Return a loop over Gymnasium's environment, and another if the task has replaced its PGS."""
    envs = {"Gymnasium": (env := bare_environment(task))}
    if env.model.opt.solver != task.model().opt.solver:
        envs["Gymnasium, Newton"] = bare_environment(task.model_copy(update={"solver": "Newton"}))
    return [_in_numpy(name, env, episodes, task.episode_len) for name, env in envs.items()]


def _in_numpy(name: str, env: Any, episodes: Episodes, episode_len: int) -> Contender:
    head = episodes.policy.head
    layers = (head.unflatten(weights).values() for weights in episodes.heads)
    policies = [[(layer["kernel"], layer["bias"]) for layer in policy] for policy in layers]
    limit = env.action_space.high  # Every robot's range is symmetric.

    def episode(policy: list[tuple[np.ndarray, np.ndarray]], seed: int | None) -> int:
        observation, _ = env.reset(seed=seed)
        for step in range(episode_len):
            x = observation.astype(np.float32)
            for kernel, bias in policy:
                x = np.tanh(x.dot(kernel) + bias)
            observation, _, terminated, _, _ = env.step(x * limit)
            if terminated:
                return step + 1
        return episode_len

    seeds = [0] + [None] * (len(policies) - 1)  # Seeding is slow, and once is enough to repeat.
    return Contender(name, len(policies), lambda: sum(map(episode, policies, seeds)))


def mjx_rollouts(
    dynamics: MujocoDynamics, episodes: Episodes, steps: LiveSteps, batch: int
) -> Contender:
    """Return a scan of MJX's step and the policies under `jit(vmap)`, in which no lane idles.

    In each call every lane takes up an episode at another of its steps, well before its end.
    """
    head: Any = episodes.policy.head
    length = min(_MJX_STEPS, int(steps.left.max()))
    starts = np.random.default_rng(0).permutation(np.flatnonzero(steps.left >= length))
    calls, differences = itertools.count(), list[float]()

    def go_on(weights: Array, state: MujocoState, observation: Array) -> Any:
        params = head.unflatten(weights)

        def step(now: Any, _: None) -> tuple[Any, Any]:
            after = dynamics.step(now[0], head.apply(params, now[1]))
            outcome = jnp.concatenate([after.state.qpos, after.state.simulation.qvel])
            return (after.state, after.observation), (outcome, after.reward, after.done)

        return jax.lax.scan(step, (state, observation), length=length)[1]

    def take(call: int) -> tuple[LiveSteps, Any]:
        rows = steps.rows(starts.take(call * batch + np.arange(batch), mode="wrap"))
        return rows, (episodes.heads[rows.episodes], rows.state, rows.stats.observation)

    program = jax.jit(jax.vmap(go_on)).lower(*take(0)[1]).compile()

    def work() -> int:
        rows, arguments = take(next(calls))
        differences.extend(rows.differences(np.asarray(program(*arguments)[0])[:, 0]))
        return batch * length

    return Contender("MJX", batch, work, differences)


def kernel_physics(engine: SimdEngine, steps: LiveSteps) -> Contender:
    """Return one call of the task's kernel on all the steps."""
    n, rows = len(steps.actions), steps.in_lanes(engine.lanes)
    leaves = jax.tree.leaves((rows.stats, rows.state, rows.actions))
    arrays = [jnp.array(np.moveaxis(leaf, 0, -1)) for leaf in leaves]
    program = jax.jit(lambda *x: engine.advance_kernel(*x)).lower(*arrays).compile()

    def work() -> int:
        jax.block_until_ready(program(*arrays))
        return n

    return Contender("simd", n, work)


def c_physics(task: MujocoTask, steps: LiveSteps) -> Contender:
    """Return one call of `mujoco.rollout` on all the steps."""
    low, high = task.control_range()
    plain = PlainSteps(task, steps.state.simulation, low + (high - low) * (steps.actions + 1) / 2)
    n = len(steps.actions)

    def work() -> int:
        plain.run()
        return n

    return Contender("mujoco.rollout", n, work, steps.differences(plain.outcomes()).tolist())
