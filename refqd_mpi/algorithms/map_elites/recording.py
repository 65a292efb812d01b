"""MAP-Elites whose children an outside loop has made and scored. It keeps and measures them."""

from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from refqd_mpi.algorithms.base import Row
from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.algorithms.map_elites.state import State
from refqd_mpi.archives.base import Entries
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator, Traffic
from refqd_mpi.evaluator.rollout import Evaluations


class Offer(NamedTuple):
    """One generation of the outside loop."""

    genotypes: np.ndarray
    """(n, weights)"""
    scores: Evaluations
    start_keys: np.ndarray
    """(n, 2)"""
    n_evals: int
    """Its episodes."""
    seconds: dict[str, float]
    """The time that it took outside, by phase."""


class Store:
    """Stands in for the evaluator, as far as a `Recording` uses one. Only rank 0 has the genotypes.

    Attributes:
        keeps_extras: whether the run has extras. A loop may leave out those of its task.
    """

    accelerator = None

    def __init__(
        self,
        shape: tuple[int, int],
        start_key: np.ndarray,
        play: Callable[[np.ndarray, np.ndarray], Evaluations],
    ) -> None:
        """`play` scores (n, weights) genotypes from (n, 2) keys: random ones, or `start_key`."""
        self.genotypes, self._start_key, self._play = np.zeros(shape, np.float32), start_key, play
        self.keeps_extras = True

    def load(self, slots: np.ndarray, genotypes: np.ndarray) -> None:
        """Put (n, weights) genotypes into (n,) slots."""
        self.genotypes[slots] = genotypes

    def submit(self, recipes: np.ndarray, _: Arrays, separate_starts: bool) -> None:
        """Play the stored genotypes that the recipes name."""
        keys = recipes["seed"] if separate_starts else np.tile(self._start_key, (len(recipes), 1))
        self._found = self._play(self.genotypes[recipes["parents"][:, 0]], keys)

    def collect(self) -> Evaluations:
        """Return their scores."""
        return self._found if self.keeps_extras else self._found._replace(extras={})

    def take_traffic(self) -> Traffic:
        """Return none, since the run itself sends nothing."""
        return Traffic()


class Recording(MapElites):
    """Its `evaluator` is a `Store`. `init` gives an empty state, and `take` stands for `step`."""

    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        return state, {}

    def take(
        self, store: Store, state: State, generation: int, offer: Offer, n_evals: int
    ) -> tuple[State, Row, BaseException | None]:
        """Insert a batch, after which `n_evals` have been spent, and measure if a period has ended.

        Returns:
            The state, its row, and any error that left the row without its measurement.
        """
        now, archive = self._generation(cast(Evaluator, store), state, generation), state.archive
        with np.errstate(over="ignore"):
            found = offer.scores._replace(fitness=offer.scores.fitness.astype(state.fitness_dtype))
        with now.timed("commit_time"):
            for first in range(0, len(found.steps), self._batch_size):
                part = found.part(rows := slice(first, first + self._batch_size))
                slots = self._free_slots(archive)[: len(part.steps)]
                state.extras.record(slots, part)
                state.start_keys[slots] = offer.start_keys[rows]
                store.load(slots, offer.genotypes[rows])
                archive, _ = archive.add(Entries(part.fitness, part.descriptors, slots))
        now.live_steps, now.nonfinite = int(found.steps.sum()), int(np.count_nonzero(~found.sound))
        now.timed.seconds |= offer.seconds
        state, error = state._replace(archive=archive), None
        store.keeps_extras = bool(state.extras.rows)
        try:
            state, row = self._record(now, state, found, {})
        except BaseException as failure:
            if generation == 0:
                raise
            error, self._measures = failure, False
            state, row = self._record(now, state, found, {})
            self._measures = True
        blanks = dict.fromkeys(vars(Traffic()))
        spent = {"n_evals": n_evals, "n_steps": n_evals * self._task.episode_len}
        return state, row | spent | blanks, error
