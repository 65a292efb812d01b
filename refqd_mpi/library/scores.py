"""What the public `Evaluator` returns, and how that is made from the ranks' results."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from refqd_mpi.evaluator.rollout import Evaluations


class Trajectories(NamedTuple):
    """The steps of n episodes. Each array is (n, episode length, ...), and 0 after an episode ends.

    A step's next observation is that of the step after it. The one after the last is not recorded.
    """

    observations: np.ndarray
    """What the policy saw before each step, flat."""
    actions: np.ndarray
    """Values in [-1, 1], or the number of a discrete action, counted from 0."""
    rewards: np.ndarray
    dones: np.ndarray
    """Whether the episode ended with this step."""
    truncations: np.ndarray
    """Whether it was the time limit that ended it, and not the task."""
    live: np.ndarray
    """Whether the step was taken. An episode that failed has no such step."""


class _Triple(NamedTuple):
    fitness: np.ndarray
    descriptors: np.ndarray
    steps: np.ndarray


class Scores(_Triple):
    """The results of a batch of n genotypes. It unpacks into its first three attributes.

    Attributes:
        fitness: (n,) or (n, objectives) float64, the mean over each genotype's episodes.
        descriptors: (n, descriptor size) float64, likewise.
        steps: (n,) int64, the sum over its episodes.
        extras: the task's (n, ...) float64 extras by name, likewise means.
        start_keys: (n, 2) uint32, from which its last episode's start was drawn.
        trajectories: its `Trajectories`, if they were asked for. With several episodes their arrays
            are (n, episodes, episode length, ...).
        episodes: the `Scores` of each episode, whose arrays are (n, episodes, ...).
    """

    extras: Mapping[str, np.ndarray] = MappingProxyType({})
    start_keys: np.ndarray | None = None
    trajectories: Trajectories | None = None
    episodes: "Scores | None" = None

    def _replace(self, /, **changes: Any) -> Self:
        three = {name: changes.pop(name, getattr(self, name)) for name in self._fields}
        if unknown := changes.keys() - Scores.__annotations__.keys():
            raise ValueError(f"Scores have no {', '.join(sorted(unknown))}")
        changed = type(self)(**three)
        vars(changed).update(vars(self), **changes)
        return changed


def scores_of(rounds: Sequence[Evaluations], keys: np.ndarray, steps: np.ndarray | None) -> Scores:
    """Return the scores of n genotypes, from evaluations that go episode by episode.

    Args:
        keys: the (episodes, n, 2) keys of their starts.
        steps: (episodes, n, episode length) blank transitions to fill in, if they were recorded.
    """

    def by_genotype(parts: Sequence[np.ndarray], dtype: Any = float) -> np.ndarray:
        rows = np.concatenate(parts).astype(dtype, copy=False)
        return rows.reshape(*keys.shape[:2], *rows.shape[1:]).swapaxes(0, 1)

    each = Scores(
        by_genotype([found.fitness for found in rounds]),
        by_genotype([found.descriptors for found in rounds]),
        by_genotype([found.steps for found in rounds], np.int64),
    )
    each.extras = {name: by_genotype(parts) for name, parts in _extras_of(rounds).items()}
    each.start_keys = keys.swapaxes(0, 1)
    if steps is not None:
        each.trajectories = _trajectories(steps, [x for found in rounds for x in found.transitions])
    return _pooled(each)


def _extras_of(rounds: Sequence[Evaluations]) -> dict[str, list[np.ndarray]]:
    """Extras are unknown until an evaluation succeeds, so the first rounds may lack them."""
    shapes = {name: rows.shape[1:] for found in rounds for name, rows in found.extras.items()}
    return {
        name: [x.extras.get(name, np.full((len(x.steps), *shape), np.nan)) for x in rounds]
        for name, shape in shapes.items()
    }


def _trajectories(steps: np.ndarray, episodes: Sequence[np.ndarray]) -> Trajectories:
    live = np.zeros(steps.shape, bool)
    for place, episode in zip(np.ndindex(steps.shape[:2]), episodes, strict=True):
        steps[place][: len(episode)], live[place][: len(episode)] = episode, True
    fields = (steps[name] for name in ("observation", "action", "reward", "done", "truncated"))
    return Trajectories(*(np.ascontiguousarray(x.swapaxes(0, 1)) for x in (*fields, live)))


def _pooled(each: Scores) -> Scores:
    is_single = each.steps.shape[1] == 1

    def mean(rows: np.ndarray) -> np.ndarray:
        if is_single:
            return rows[:, 0]
        with np.errstate(invalid="ignore"):
            return rows.mean(axis=1)

    assert each.start_keys is not None
    scores = Scores(mean(each.fitness), mean(each.descriptors), each.steps.sum(axis=1))
    scores.extras = {name: mean(rows) for name, rows in each.extras.items()}
    scores.start_keys, scores.episodes = each.start_keys[:, -1], each
    if found := each.trajectories:
        scores.trajectories = Trajectories(*(x[:, 0] for x in found)) if is_single else found
    return scores
