"""An emitter of several evolution strategies, each of which climbs the archive's improvement.

Fontaine, Togelius, Nikolaidis and Hoover, "Covariance Matrix Adaptation for the Rapid Illumination
of Behavior Space" (GECCO 2020).
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive
from refqd_mpi.common.memory import Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays
from refqd_mpi.emitters.base import Batch, Emitter, Feedback, Footprint
from refqd_mpi.emitters.draws import draw
from refqd_mpi.evaluator.recipes import Offspring, Operator

_FLAT = 1e-12
"""Improvements closer than this give no direction. For those below 1, it is a share of them."""
_REMEDY = "emitter.n_emitters or the genotype's size"


class Strategy(ABC):
    """An evolution strategy, as functions of a state that is a tree of NumPy arrays."""

    array_names: Sequence[str]
    """The names of the arrays in its `distribution`."""
    size: int
    """The length of a sample."""
    n_children: int
    state_bytes: int
    distribution_bytes: int
    sent_bytes: int
    """The part of its distribution that changes in a generation, on average."""

    @abstractmethod
    def start(self, mean: np.ndarray) -> Any:
        """Return the state of a new search around the (size,) float64 `mean`."""

    @abstractmethod
    def distribution(self, state: Any) -> Arrays:
        """Return the arrays that `sample` reads. Only those that have changed are sent again."""

    @abstractmethod
    def sample(self, distribution: Arrays, normals: np.ndarray) -> np.ndarray:
        """Return an (n, size) sample for each row of standard normals.

        A sample's bits must be the same on every processor, and beside any other rows.
        """

    @abstractmethod
    def update(self, state: Any, parents: np.ndarray) -> Any:
        """Return the next state, given the (parents, size) float64 best samples, best first."""

    @abstractmethod
    def has_converged(self, state: Any) -> bool:
        """Return whether the search has collapsed or overflowed, and so must start again."""


class StrategyEmitter(Emitter):
    """Its state is the tuple of its strategies' states. A recipe's `row` is its strategy's number.

    A strategy starts, and restarts, at a uniformly drawn elite. It learns from the children as they
    were evaluated, so its mean stays within any bounds that they were clipped to.
    """

    def __init__(self, strategies: Sequence[Strategy], unit: float) -> None:
        """The strategies see genotypes divided by `unit`, since their rules depend on the scale."""
        self._strategies, self._unit = strategies, unit
        sizes = [strategy.n_children for strategy in strategies]
        self._owners = np.repeat(np.arange(len(sizes)), sizes)
        self.n_children = len(self._owners)
        self.operators = {"strategy": Operator(self._build, n_parents=0, vectorised=True)}

    def select(self, added: AddInfo) -> np.ndarray:
        """Return the indices of one strategy's parents, best first, or none to restart it.

        These are the better half by improvement. Failures come last, and ties go to the earlier.
        """
        ranking = np.argsort(-added.improvement, kind="stable")
        best, worst = added.improvement[ranking[[0, -1]]]
        is_flat = best <= worst + _FLAT * min(1, abs(best))
        return ranking[: 0 if is_flat else len(ranking) // 2]

    def init(self, first_child: np.ndarray, streams: Streams) -> tuple[Any, ...]:
        return tuple(strategy.start(self._scaled(first_child)) for strategy in self._strategies)

    def ask(self, state: Any, archive: Archive, streams: Streams) -> Batch:
        context = {
            f"strategy/{number}/{name}": array
            for number, strategy in enumerate(self._strategies)
            for name, array in strategy.distribution(state[number]).items()
        }
        children = Offspring.without_parents("strategy", self.n_children)
        return Batch([children._replace(rows=self._owners)], context)

    def tell(
        self, state: Any, feedback: Feedback, streams: Streams
    ) -> tuple[Any, dict[str, float]]:
        archive, states = feedback.archive, list(state)
        if not len(archive.elites.slots):
            return state, {}
        starts = archive.elites.slots[archive.sample(streams.generator("restarts"), (len(state),))]
        for number, parents in enumerate(self._parents(feedback)):
            strategy = self._strategies[number]
            if len(parents):
                states[number] = strategy.update(state[number], parents)
            if not len(parents) or strategy.has_converged(states[number]):
                states[number] = strategy.start(self._scaled(feedback.store[starts[number]]))
        return tuple(states), {}

    def save(self, state: Any) -> dict[str, np.ndarray]:
        return to_arrays("strategies", state)

    def restore(self, arrays: Arrays) -> tuple[Any, ...]:
        like = tuple(strategy.start(np.zeros(strategy.size)) for strategy in self._strategies)
        return from_arrays("strategies", like, arrays)

    def memory_needs(self) -> list[Need]:
        states = [strategy.state_bytes for strategy in self._strategies]
        sent = sum(strategy.distribution_bytes for strategy in self._strategies)
        # The old states outlive the making of the new, and one update has its scratch arrays.
        on_root = 2 * sum(states) + 2 * max(states) + 2 * sent
        return [
            Need("the evolution strategies", on_root, "root", _REMEDY),
            Need("the strategies' distributions", 3 * sent, "rank", _REMEDY),
        ]

    def footprint(self) -> Footprint:
        saved = sum(strategy.state_bytes for strategy in self._strategies)
        return Footprint({}, saved, sum(strategy.sent_bytes for strategy in self._strategies))

    def _build(self, _parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        children, _ = draw(recipes["seed"], self._strategies[0].size)
        for number in np.unique(recipes["row"]).tolist():
            strategy, own = self._strategies[number], recipes["row"] == number
            arrays = {name: context[f"strategy/{number}/{name}"] for name in strategy.array_names}
            children[own] = self._unit * strategy.sample(arrays, children[own])
        return children

    def _parents(self, feedback: Feedback) -> list[np.ndarray]:
        """Return each strategy's (parents, size) best samples. A random batch has none."""
        if feedback.rows.start == feedback.rows.stop:
            return [np.zeros(0)] * len(self._strategies)
        sizes = (strategy.n_children for strategy in self._strategies)
        selected = [
            start + self.select(AddInfo(*(field[start:end] for field in feedback.added)))
            for start, end in pairwise(accumulate(sizes, initial=feedback.rows.start))
        ]
        samples = self._scaled(feedback.rebuild(np.concatenate(selected)))
        return np.split(samples, np.cumsum(list(map(len, selected)))[:-1])

    def _scaled(self, genotypes: np.ndarray) -> np.ndarray:
        return genotypes.astype(np.float64) / self._unit
