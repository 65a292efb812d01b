"""An emitter of several evolution strategies, each of which climbs the archive's improvement.

Fontaine, Togelius, Nikolaidis and Hoover, "Covariance Matrix Adaptation for the Rapid Illumination
of Behavior Space" (GECCO 2020).
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.archives.base import AddInfo, Archive, Entries
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays
from refqd_mpi.emitters.base import Batch, Emitter, Feedback, Footprint
from refqd_mpi.emitters.cma_rules import Rules
from refqd_mpi.emitters.draws import draw, normal_table
from refqd_mpi.evaluator.recipes import Offspring, Operator

DOUBLE = 8
_REMEDY = "emitter.env_batch_size, emitter.n_emitters or the genotype's size"


class Parents(NamedTuple):
    """A strategy's best children, best first. There may be none."""

    samples: np.ndarray
    """(parents, size) float64, as they were evaluated."""
    normals: Callable[[], np.ndarray]
    """Returns the (parents, size) standard normals that they were made from."""


@functools.cache
def parents_weights(n_parents: int) -> tuple[np.ndarray, float]:
    """Return the (n_parents,) weights, which sum to 1, and the parents' effective number."""
    weights = math.log(n_parents + 0.5) - np.log(np.arange(1, n_parents + 1))
    weights /= weights.sum()
    weights.flags.writeable = False
    return weights, float(1 / np.square(weights).sum())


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
    def sample(self, distribution: Arrays, rows: np.ndarray) -> None:
        """Turn (n, size) float32 rows of standard normals into samples, in place.

        A sample's bits must be the same beside any other rows, and must not depend on BLAS.
        """

    @abstractmethod
    def update(self, state: Any, parents: Parents) -> Any:
        """Return the next state. Without parents, the search only grows older."""

    @abstractmethod
    def has_converged(self, state: Any) -> bool:
        """Return whether the search has collapsed or overflowed, and so must start again."""


class Searches(NamedTuple):
    """The state of a `StrategyEmitter`."""

    states: tuple[Any, ...]
    """One for each strategy."""
    directions: np.ndarray
    """(strategies, descriptor size), for the `rd` rankers. A restart draws a new one."""
    generations: np.ndarray
    """Those in which it had children."""
    any_passed: np.ndarray
    """Whether the archive has ever taken a child."""


class StrategyEmitter(Emitter):
    """A recipe's `row` is its strategy's number.

    A strategy restarts at a uniformly drawn elite. It learns from the children as they were
    evaluated, so its mean stays within any bounds that they were clipped to.
    """

    def __init__(
        self,
        strategies: Sequence[Strategy],
        rules: Rules,
        descriptor_widths: np.ndarray,
        unit: float | np.ndarray = 1.0,
        start: np.ndarray | None = None,
    ) -> None:
        """The strategies see genotypes divided by `unit`, since their rules depend on the scale.

        That is one number, or one for each value.

        They begin at the (size,) `start`, and return there until the archive has taken a child.
        Without one they begin at elites of a random generation.
        """
        self._strategies, self._rules, self._widths = strategies, rules, descriptor_widths
        self._unit, self._start, self._size = unit, start, strategies[0].size
        self._is_scaled = bool(np.any(unit != 1))
        self._sizes = np.array([strategy.n_children for strategy in strategies])
        self._owners = np.arange(len(strategies)).repeat(self._sizes)
        self.n_children, self.needs_parents = len(self._owners), start is None
        self.operators = {"strategy": Operator(self._build, n_parents=0, vectorised=True)}

    def init(self, first_child: np.ndarray, streams: Streams) -> Searches:
        mean = self._scaled(first_child if self._start is None else self._start)
        states = tuple(strategy.start(mean) for strategy in self._strategies)
        directions = self._directions(streams.generator("directions"), len(states))
        return Searches(states, directions, np.array(0), np.array(False))

    def ask(self, state: Searches, archive: Archive, streams: Streams) -> Batch:
        with np.errstate(over="ignore"):  # Children that overflow fail, which restarts a strategy.
            context = {
                f"strategy/{number}/{name}": array
                for number, strategy in enumerate(self._strategies)
                for name, array in strategy.distribution(state.states[number]).items()
            }
        children = Offspring.without_parents("strategy", self.n_children)
        return Batch([children._replace(rows=self._owners)], context)

    def tell(
        self, state: Searches, feedback: Feedback, streams: Streams
    ) -> tuple[Searches, dict[str, float]]:
        state = state._replace(any_passed=state.any_passed | feedback.added.status.any())
        if feedback.rows.start == feedback.rows.stop:  # The batch was random.
            finished = list(range(len(self._strategies))) if self._start is None else []
        else:
            state, finished = self._updated(state, feedback)
        return self._restarted(state, finished, feedback, streams) if finished else state, {}

    def save(self, state: Searches) -> dict[str, np.ndarray]:
        return to_arrays("strategies", state)

    def restore(self, arrays: Arrays) -> Searches:
        return from_arrays("strategies", self.init(np.zeros(self._size), Streams(0)), arrays)

    def memory_needs(self) -> list[Need]:
        states = [strategy.state_bytes for strategy in self._strategies]
        sent = sum(strategy.distribution_bytes for strategy in self._strategies)
        parents = self._size * (FLOAT * self.n_children + 3 * DOUBLE * int(self._sizes.max()))
        # The old states outlive the making of the new, and one update has its scratch arrays.
        on_root = 2 * sum(states) + 2 * max(states) + 2 * sent + parents
        return [
            Need("the evolution strategies", on_root, "root", _REMEDY),
            Need("the strategies' distributions", 3 * sent, "rank", _REMEDY),
        ]

    def footprint(self) -> Footprint:
        saved = sum(strategy.state_bytes for strategy in self._strategies)
        return Footprint({}, saved, sum(strategy.sent_bytes for strategy in self._strategies))

    @np.errstate(over="ignore", invalid="ignore")
    def _build(self, _parents: np.ndarray, recipes: np.ndarray, context: Arrays) -> np.ndarray:
        children, numbers = self._normals(recipes["seed"]), recipes["row"]
        changes = (np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()
        for first, end in pairwise([0, *changes, len(numbers)]):
            strategy = self._strategies[number := int(numbers[first])]
            arrays = {name: context[f"strategy/{number}/{name}"] for name in strategy.array_names}
            strategy.sample(arrays, children[first:end])
        if self._is_scaled:
            children *= self._unit
        return children

    @np.errstate(over="ignore", invalid="ignore", divide="ignore")  # `has_converged` reports these.
    def _updated(self, state: Searches, feedback: Feedback) -> tuple[Searches, list[int]]:
        """Return the next state, and the numbers of the strategies that must restart."""
        state = state._replace(generations=state.generations + 1)
        states, finished = list(state.states), set(range(len(state.states)))
        if self._rules.restart_period and state.generations % self._rules.restart_period == 0:
            return state, sorted(finished)
        for number, parents in self._parents(state, feedback):
            strategy = self._strategies[number]
            states[number] = strategy.update(states[number], parents)
            if not strategy.has_converged(states[number]):
                finished.remove(number)
        return state._replace(states=tuple(states)), sorted(finished)

    def _parents(self, state: Searches, feedback: Feedback) -> Iterator[tuple[int, Parents]]:
        """Yield the number and the parents of each strategy that the rules let go on."""
        rows = feedback.rows
        children = Entries(*(field[rows] for field in feedback.entries))
        added = AddInfo(*(field[rows] for field in feedback.added))
        selected = self._rules.select(children, added, self._sizes, state.directions)
        chosen = {n: rows.start + best for n, best in enumerate(selected) if best is not None}
        everyone = np.concatenate([np.zeros(0, np.intp), *chosen.values()])
        samples = feedback.fetch(everyone) if len(everyone) else np.zeros((0, self._size))
        for number, best in chosen.items():
            own, samples = samples[: len(best)], samples[len(best) :]
            normals = functools.partial(self._normals, feedback.seeds[best])
            yield number, Parents(self._scaled(own), normals)

    def _restarted(
        self, state: Searches, numbers: list[int], feedback: Feedback, streams: Streams
    ) -> Searches:
        archive, rng = feedback.archive, streams.generator("restarts")
        if self._start is not None and not state.any_passed:
            means = np.broadcast_to(self._start, (len(numbers), self._size))
        elif len(archive.elite_slots):
            means = feedback.store[archive.elite_slots[archive.sample(rng, (len(numbers),))]]
        else:  # The next batch is random again.
            return state
        states, directions = list(state.states), state.directions.copy()
        for number, mean in zip(numbers, means, strict=True):
            states[number] = self._strategies[number].start(self._scaled(mean))
        directions[numbers] = self._directions(rng, len(numbers))
        return state._replace(states=tuple(states), directions=directions)

    def _directions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        return rng.standard_normal((count, len(self._widths))) * self._widths

    def _normals(self, seeds: np.ndarray) -> np.ndarray:
        return draw(seeds, 0, self._size, normal_table(1.0))[1]

    def _scaled(self, genotypes: np.ndarray) -> np.ndarray:
        scaled = genotypes.astype(np.float64)
        if self._is_scaled:
            scaled /= self._unit
        return scaled
