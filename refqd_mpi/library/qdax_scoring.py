"""Scores in the form that QDax's algorithms take, also inside `jit` and `scan`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import io_callback

from refqd_mpi.library.refusals import optional
from refqd_mpi.library.scores import Scores, Trajectories
from refqd_mpi.tasks.base import TaskSpec

_OURS = ("steps", "transitions")


class Sizes(NamedTuple):
    """A task's sizes, under the names by which QDax's emitters ask an environment for them."""

    observation_size: int
    action_size: int
    episode_length: int
    """The transitions of each genotype, over all its episodes."""
    descriptor_length: int
    state_descriptor_length: int
    descriptor_limits: tuple[np.ndarray, np.ndarray]
    """The lowest and the highest descriptor."""

    @staticmethod
    def of(spec: TaskSpec, episode_len: int) -> "Sizes":
        """Return those of a task."""
        size, limits = spec.descriptor_size, (spec.descriptor_low, spec.descriptor_high)
        low, high = map(np.array, limits)
        return Sizes(spec.observation_size, spec.action_size, episode_len, size, size, (low, high))


def score_for_qdax(
    score: Callable[[Any, int], Scores],
    empty: Callable[[Any], Scores],
    genotypes: Any,
    key: Any,
    transition: Any,
) -> tuple[Any, Any, dict[str, Any]]:
    """Return the fitnesses, the descriptors and the extra scores.

    Args:
        score: maps genotypes and a seed to their scores.
        empty: maps traced genotypes to the scores of none, for their shapes.
        transition: QDax's class for any trajectories, if not `QDTransition`.
    """
    kinds = {kind: jax.dtypes.canonicalize_dtype(t) for kind, t in (("f", float), ("i", int))}

    def typed(array: np.ndarray) -> np.ndarray:
        return array.astype(kinds[array.dtype.kind]) if array.itemsize == 8 else array

    def arrays(genotypes: Any, words: Any) -> Any:
        scores = score(genotypes, int.from_bytes(np.asarray(words).tobytes(), "little"))
        return jax.tree.map(typed, _as_qdax(scores))

    inputs = (genotypes, jax.random.key_data(key))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
        n, none = len(jax.tree.leaves(genotypes)[0]), _as_qdax(empty(genotypes))
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *x.shape[1:]), typed(x).dtype), none)
        found = io_callback(lambda *x: _with_extras_of(like, *arrays(*x)), like, *inputs)
    else:
        found = jax.tree.map(jax.numpy.asarray, arrays(*inputs))
    fitness, descriptors, extras = found
    if "transitions" in extras:
        extras["transitions"] = _as_transition(extras["transitions"], descriptors, transition)
    return fitness, descriptors, extras


def qdax_name(extra: str) -> str:
    """Return the key of one of a task's extras among QDax's extra scores."""
    return "extras/" * (extra in _OURS) + extra


def _as_qdax(scores: Scores) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    extras: dict[str, Any] = {qdax_name(name): rows for name, rows in scores.extras.items()}
    if scores.trajectories and scores.episodes and scores.episodes.trajectories:
        extras["transitions"] = _auto_reset(scores.episodes.trajectories)
    return scores.fitness, scores.descriptors, extras | {"steps": scores.steps}


def _with_extras_of(like: Any, fitness: Any, descriptors: Any, extras: dict[str, Any]) -> Any:
    """Compiled code gets the extras that were known when it was traced."""
    return fitness, descriptors, {name: extras[name] for name in like[2]}


def _auto_reset(played: Trajectories) -> dict[str, np.ndarray]:
    """Return (n, episodes, length, ...) trajectories as (n, episodes * length, ...) transitions.

    QDax's replay buffer takes all rows as data. So an episode that ends early begins again, as it
    does under Brax's `AutoResetWrapper`. A failed one's rows are truncated, which the critic skips.
    """
    n, episodes, length = played.live.shape
    counts = played.live.sum(axis=2, keepdims=True)
    now = np.arange(length) % np.maximum(counts, 1)
    places = np.ix_(range(n), range(episodes), [0])[:2]

    def at(steps: np.ndarray, rows: np.ndarray) -> np.ndarray:
        taken = rows[(*places, steps)]
        return taken.reshape(n, episodes * length, *rows.shape[3:]).astype(np.float32)

    return {
        "obs": at(now, played.observations),
        "next_obs": at((now + 1) % np.maximum(counts, 1), played.observations),
        "actions": np.atleast_3d(at(now, played.actions)),
        "rewards": at(now, played.rewards),
        "dones": at(now, played.dones | ~played.live),
        "truncations": at(now, played.truncations | ~played.live),
    }


def _as_transition(fields: dict[str, Any], descriptors: Any, kind: Any) -> Any:
    """Its other fields are NaN: they are descriptors of single steps, which are not recorded."""
    buffers = "qdax.core.neuroevolution.buffers.buffer"
    kind = kind or optional(buffers, "qdax", "scoring_function").QDTransition
    shape = (*fields["dones"].shape, descriptors.shape[1])
    nothing = jax.numpy.full(shape, np.nan, np.float32)
    return kind(**dict.fromkeys(kind.__dataclass_fields__, nothing) | fields)
