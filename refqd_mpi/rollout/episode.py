"""One episode's bookkeeping, as pure functions that an engine runs for many at once."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.tasks.base import Dynamics, JaxTask, Step
from refqd_mpi.tasks.extras import Extra, packed_size, places
from refqd_mpi.tasks.mujoco.task import MujocoTask


class EpisodeStats(NamedTuple):
    """Where an episode stands. Once it has ended, all but the first two fields stay as they are."""

    observation: Array
    reward: Array
    """A scalar, or (objectives,), like the fitness."""
    descriptor: Array
    fitness: Array
    steps: Array
    """Live steps: those that no earlier step ended. The terminating step is live."""
    running: Array
    finite: Array
    extras: Array
    """The task's extras so far, packed, with a mean as its sum. They need not be finite."""


class Referee:
    """Starts and advances one episode of a task.

    A user's task gets more care than a built-in one, which is known to need none: its `step` may
    loop for ever on a state that no episode reaches, and its state may hold an infinity.
    """

    def __init__(self, task: JaxTask, dynamics: Dynamics | None = None) -> None:
        self.dynamics, self.spec = dynamics or task.dynamics(), task.spec
        self.is_users = task.is_users
        self.skips = task.is_users or isinstance(task, MujocoTask)
        """Whether it takes only steps that are due. In MuJoCo, others would prolong the solver."""

    def start(self, key: Array) -> tuple[EpisodeStats, Any]:
        """Begin an episode from a (2,) uint32 key; return its statistics and the task's state."""
        state, observation = self.dynamics.reset(jax.random.wrap_key_data(key))
        if observation.shape != (size := self.spec.observation_size,):
            raise ValueError(f"the observation is {observation.shape}, not ({size},)")
        finite, zero = (
            self._is_sound(state, observation),
            jnp.zeros(self.spec.reward_shape, jnp.float32),
        )
        descriptor = jnp.zeros(self.spec.descriptor_size)
        extras = jnp.zeros(packed_size(self.spec.extras), jnp.float32)
        return EpisodeStats(
            observation, zero, descriptor, zero, jnp.int32(0), finite, finite, extras
        ), state

    def advance(self, stats: EpisodeStats, state: Any, action: Array) -> tuple[EpisodeStats, Any]:
        """Take one step. Under `vmap` this calls the task's `step` even where none is due."""
        if not self.skips:
            return self.record(stats, action, self.dynamics.step(state, action))
        step = jax.lax.cond(
            step_is_due(stats, action),
            lambda: self.dynamics.step(state, action),
            lambda: no_step(stats, state),
        )
        return self.record(stats, action, step)

    def record(self, stats: EpisodeStats, action: Array, step: Step) -> tuple[EpisodeStats, Any]:
        """Count a step. A value that is not finite ends the episode and marks it."""
        if (shape := step.descriptor.shape) != stats.descriptor.shape:
            raise ValueError(f"the descriptor is {shape}, not {stats.descriptor.shape}")
        if (shape := jnp.shape(step.reward)) != stats.fitness.shape:
            raise ValueError(f"the reward is {shape}, not {stats.fitness.shape}")
        live, fitness = stats.running, stats.fitness + step.reward
        finite = self._is_sound(step.state, action, step.observation, step.descriptor, fitness)
        stats = EpisodeStats(
            observation=step.observation,
            reward=step.reward,
            descriptor=jnp.where(live, step.descriptor, stats.descriptor),
            fitness=jnp.where(live, fitness, stats.fitness),
            steps=stats.steps + live,
            running=live & finite & ~step.done,
            finite=stats.finite & (finite | ~live),
            extras=_with_step(self.spec.extras, stats, step.extras),
        )
        return stats, step.state

    def _is_sound(self, state: Any, *scored: Array) -> Array:
        """The state is checked too: in a robot's kernel 0 * NaN is 0, so NaN need not spread."""
        if not self.is_users:
            return _all(jnp.isfinite, (state, scored))
        return _all(jnp.isfinite, scored) & _all(lambda x: ~jnp.isnan(x), state)


class PlainEpisode:
    """A referee's functions as kernels have them: on the leaves of statistics and state.

    Random keys enter and leave as their words, and narrow integers as a word each.
    """

    def __init__(self, referee: Referee) -> None:
        self._referee, self._start = referee, jax.jit(referee.start)  # To trace it only once.
        self.start_arguments = [jax.ShapeDtypeStruct((2,), jnp.uint32)]
        like = jax.eval_shape(self._start, *self.start_arguments)
        leaves, self._structure = jax.tree.flatten(like)
        self.paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(like)]
        """Where each leaf lies, in the pair of statistics and state."""
        self._dtypes = [leaf.dtype for leaf in leaves]
        action = jax.ShapeDtypeStruct((referee.spec.action_size,), jnp.float32)
        self.advance_arguments = [*jax.eval_shape(self._to_plain, leaves), action]

    def start(self, key: Array) -> list[Array]:
        """Return the first leaves of the episode with this (2,) uint32 key."""
        return self._to_plain(self._start(key))

    def advance(self, *arrays: Array) -> list[Array]:
        """Return the next leaves, given the present ones and then the action."""
        typed = [
            jax.random.wrap_key_data(x) if _is_key(dtype) else x.astype(dtype)
            for x, dtype in zip(arrays[:-1], self._dtypes, strict=True)
        ]
        stats, state = jax.tree.unflatten(self._structure, typed)
        return self._to_plain(self._referee.advance(stats, state, arrays[-1]))

    def _to_plain(self, tree: Any) -> list[Array]:
        pairs = zip(jax.tree.leaves(tree), self._dtypes, strict=True)
        return [
            jax.random.key_data(x) if _is_key(dtype) else _widened(x, dtype) for x, dtype in pairs
        ]


def _is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def _widened(x: Array, dtype: Any) -> Array:
    return x.astype(jnp.int32) if dtype.kind in "iu" and dtype.itemsize < 4 else x


def step_is_due(stats: EpisodeStats, action: Array) -> Array:
    """Return whether to step. Whoever enforces a time limit must clear `running` for it."""
    return stats.running & jnp.isfinite(action).all()


def no_step(stats: EpisodeStats, state: Any) -> Step:
    """Return zeros in place of a step that is not due. Keeping the old values would cost more."""
    extras = stats.extras if stats.extras.size else None
    like = Step(state, stats.observation, stats.reward, stats.running, stats.descriptor, extras)
    return jax.tree.map(jnp.zeros_like, like)


def _with_step(extras: Sequence[Extra], stats: EpisodeStats, values: Array | None) -> Array:
    """Return the packed extras of an episode after a step with these packed values."""
    if values is None:
        return stats.extras
    parts = []
    for extra, place in places(extras):
        old, new = (x.reshape(2, -1)[:, place] for x in (stats.extras, values))
        if extra.reduction in ("sum", "mean"):
            new = old + new
        elif extra.reduction in ("max", "min"):
            a, b = (new, old) if extra.reduction == "max" else (old, new)
            is_beyond = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] > b[1]))
            new = jnp.where(is_beyond | jnp.isnan(new[0]) | (stats.steps == 0), new, old)
        parts.append(new)
    return jnp.where(stats.running, jnp.concatenate(parts, axis=1).ravel(), stats.extras)


def _all(test: Callable[[Array], Array], tree: Any) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(x), jnp.floating)]
    return jnp.array([test(x).all() for x in floats], bool).all()
