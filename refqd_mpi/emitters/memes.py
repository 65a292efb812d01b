"""`emitter=MEMES`: many evolution strategies climb fitness or novelty, and offer their means.

Flageat, Lim and Cully, "Enhancing MAP-Elites with Multiple Parallel Evolution Strategies"
(GECCO 2024).
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from refqd_mpi.archives.base import Archive, Entries
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.settings import Count, Fraction, Natural, NonNegative, Positive, share_of
from refqd_mpi.common.trees import Arrays, to_arrays
from refqd_mpi.emitters.base import Batch, Emitter, Feedback, Footprint
from refqd_mpi.emitters.mirrored_sampling import MirroredSampling
from refqd_mpi.emitters.settings import CellSettings
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.learners.adam import BETAS, EPSILON
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

_REMEDY = "emitter.env_batch_size, emitter.n_pairs or the genotype's size"


class MEMESSettings(CellSettings):
    """Each child is one strategy's mean. The settings that are None follow from the task."""

    env_batch_size: Count = 16
    n_pairs: Count = 32
    sample_sigma: Positive | None = None
    learning_rate: Positive | None = None
    l2_coefficient: NonNegative = 0.0
    proportion_explore: Fraction = 0.5
    n_neighbors: Annotated[Count, Field(le=1000)] = 10
    novelty_archive_size: Count = 50_000
    max_rejections: Natural = 32

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        return MEMES(self, spec, policy.head.n_weights)


class State(NamedTuple):
    """Each field but the last has a row for each strategy."""

    means: np.ndarray
    """(strategies, size) float32, exactly as they are played."""
    moments: np.ndarray
    """(strategies, 2, size) float64: Adam's averages of the gradient and of its square."""
    steps: np.ndarray
    """Adam's steps since the strategy's start."""
    rejections: np.ndarray
    """How many of its means in a row the archive has turned down."""
    visited: np.ndarray
    """(n, descriptor size): the descriptors of the latest means, oldest first."""


class MEMES(Emitter):
    """`ask` offers the means. `tell` plays samples around them, and moves each by one step.

    The last strategies explore: they rank their samples by novelty, and the others by fitness.
    """

    def __init__(self, settings: MEMESSettings, spec: TaskSpec, size: int) -> None:
        self._settings, self._size, self.n_children = settings, size, settings.env_batch_size
        self._clip, scales = spec.clip, spec.genotype_scales
        width = 1.0 if scales else float(np.ptp(spec.genotype_bounds or (0.0, 1.0)))
        self._unit = width if math.isfinite(width) else 1.0
        self._scales = np.array(scales or 1.0)  # With those, the settings are shares of them.
        self._rate = (settings.learning_rate or 0.01 * self._unit) * self._scales
        sigma = settings.sample_sigma or 0.02 * self._unit
        self._sampling = MirroredSampling(self.n_children, settings.n_pairs, size, sigma, scales)
        self.operators, self.n_extra = self._sampling.operators, self._sampling.n_samples
        self._n_explorers = share_of(self.n_children, settings.proportion_explore)
        self._widths = np.subtract(spec.descriptor_high, spec.descriptor_low)

    def init(self, first_child: np.ndarray, streams: Streams) -> State:
        n, visited = self.n_children, np.zeros((0, len(self._widths)), np.float32)
        means, moments = np.tile(first_child, (n, 1)), np.zeros((n, 2, self._size))
        return State(means, moments, np.zeros(n, np.int64), np.zeros(n, np.int64), visited)

    def ask(self, state: State, archive: Archive, streams: Streams) -> Batch:
        return self._sampling.means(state.means)

    def tell(
        self, state: State, feedback: Feedback, streams: Streams
    ) -> tuple[State, dict[str, float]]:
        rows = feedback.rows
        if rows.start == rows.stop:  # A random batch. Generation 0 is free, so it has no samples.
            return _restarted(state, np.ones(self.n_children, bool), feedback, streams), {}
        descriptors = feedback.entries.descriptors[rows][feedback.entries.finite[rows]]
        visited = np.concatenate([state.visited, descriptors], dtype=np.float32)
        state = state._replace(
            rejections=np.where(feedback.added.is_elite[rows], 0, state.rejections + 1),
            visited=visited[-self._settings.novelty_archive_size :],
        )
        is_stuck = state.rejections > self._settings.max_rejections
        state = _restarted(state, is_stuck, feedback, streams)
        seeds = self._sampling.seeds(streams.generator("samples"))
        samples = feedback.evaluate(self._sampling.samples(state.means, seeds), "samples")
        scores = self._scores(samples, state.visited)
        return self._ascended(state, self._sampling.gradients(seeds, scores, feedback.build)), {}

    def save(self, state: State) -> dict[str, np.ndarray]:
        return to_arrays("memes", state)

    def restore(self, arrays: Arrays) -> State:
        return State(*(np.array(arrays[f"memes/{name}"]) for name in State._fields))

    def memory_needs(self) -> list[Need]:
        means, visited = self._saved_bytes()
        neighbors = 16 * self._settings.n_neighbors * self._n_explorers * 2 * self._settings.n_pairs
        remedy = "emitter.novelty_archive_size, emitter.n_neighbors or emitter.n_pairs"
        return [  # A step has the old state, the new one and its scratch arrays.
            Need("the evolution strategies", 4 * means, "root", _REMEDY),
            Need("the search for novelty", 8 * visited + neighbors, "root", remedy),
            *self._sampling.memory_needs(len(self._widths), _REMEDY),
        ]

    def footprint(self) -> Footprint:
        return Footprint({}, sum(self._saved_bytes()), self._sampling.traffic())

    def _saved_bytes(self) -> tuple[int, int]:
        visited = FLOAT * len(self._widths) * self._settings.novelty_archive_size
        return self.n_children * ((FLOAT + 16) * self._size + 16), visited

    def _scores(self, samples: Evaluations, visited: np.ndarray) -> np.ndarray:
        """Return the samples' (strategies, 2 * pairs) scores, which are -inf for failures."""
        finite = Entries(samples.fitness, samples.descriptors, samples.steps).finite
        scores = np.where(finite, samples.fitness.astype(float), -np.inf)
        first = (self.n_children - self._n_explorers) * 2 * self._settings.n_pairs
        if len(explorers := first + np.flatnonzero(finite[first:])):
            places = samples.descriptors[explorers] / self._widths
            scores[explorers] = novelty(places, visited / self._widths, self._settings.n_neighbors)
        return scores.reshape(self.n_children, -1)

    def _ascended(self, state: State, gradients: np.ndarray) -> State:
        """Take a step of Adam, in units of the bounds' width so that its epsilon stays small."""
        means, steps, betas = state.means.astype(float), state.steps + 1, np.array(BETAS)[:, None]
        decay = self._settings.l2_coefficient / (self._unit * self._scales)
        gradients = gradients * self._unit - decay * means
        latest = np.stack([gradients, gradients**2], axis=1)
        moments = betas * state.moments + (1 - betas) * latest
        first, second = (moments / (1 - betas ** steps[:, None, None])).swapaxes(0, 1)
        means += self._rate * first / (np.sqrt(second) + EPSILON)
        means = self._clip(means).astype(np.float32)
        return state._replace(means=means, moments=moments, steps=steps)


def novelty(descriptors: np.ndarray, visited: np.ndarray, n_neighbors: int) -> np.ndarray:
    """Return the (n,) mean distances of (n, size) descriptors to the nearest of the `visited`.

    With fewer than `n_neighbors` of those it averages over all, and with none it is 0.
    """
    from scipy.spatial import KDTree  # Imported late: only rank 0 needs it.

    if not len(visited):
        return np.zeros(len(descriptors))
    tree = KDTree(visited, balanced_tree=False, compact_nodes=False)  # It serves only one query.
    distances, _ = tree.query(descriptors, min(n_neighbors, len(visited)))
    return distances.reshape(len(descriptors), -1).mean(axis=1)


def _restarted(state: State, which: np.ndarray, feedback: Feedback, streams: Streams) -> State:
    """Start the strategies of a mask afresh, each at a uniformly drawn elite, if there is one."""
    archive = feedback.archive
    if not (which.any() and len(archive.elite_slots)):
        return state
    chosen = archive.sample(streams.generator("restarts"), (int(which.sum()),))
    state = State(*(field.copy() for field in state))
    state.means[which] = feedback.store[archive.elite_slots[chosen]]
    state.moments[which] = state.steps[which] = state.rejections[which] = 0
    return state
