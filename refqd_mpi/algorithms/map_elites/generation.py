"""The evaluations of one generation of MAP-Elites: how its batches become recipes and scores."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refqd_mpi.algorithms.map_elites.slot_extras import SlotExtras
from refqd_mpi.archives.base import AddInfo, Archive, Entries
from refqd_mpi.common import randomness
from refqd_mpi.common.finite import finite_rows
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.base import Batch, Feedback
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.evaluator.rollout import Evaluations

_MOST_REPLAYS = 2**14
"""The episodes of several samples that are played together, so that all ranks have work."""


@dataclass
class Generation:
    """Evaluates batches on one trunk, and counts what they took.

    Attributes:
        separate_starts: whether each evaluation starts from its recipe's seed.
        start_key: (2,), where all episodes begin otherwise.
        start_keys: (slots, 2), where each entry's last episode began. It is changed in place.
        extras: the entries' own, which follow their scores.
        fitness_dtype: the archive's. Fitnesses get it at once, so that a child can tie an elite.
        shows_store: whether the emitter reads the store, which may take a download from a GPU.
    """

    evaluator: Evaluator
    separate_starts: bool
    operators: OperatorTable
    streams: Streams
    trunk: np.ndarray
    start_key: np.ndarray
    start_keys: np.ndarray
    extras: SlotExtras
    fitness_dtype: np.dtype
    timed: Stopwatch
    shows_store: bool
    live_steps: int = field(default=0, init=False)
    nonfinite: int = field(default=0, init=False)

    def submit(self, batch: Batch, purpose: str, **options: Any) -> np.ndarray:
        """Set the ranks going, with `Evaluator.submit`'s options, and return the recipes."""
        recipes = recipes_of(batch, self.operators, self.streams, purpose)
        self.evaluator.submit(
            recipes, self.context_of(batch), separate_starts=self.separate_starts, **options
        )
        return recipes

    def collect(self) -> Evaluations:
        """Wait for the submitted batch's evaluations."""
        found = self.evaluator.collect()
        with np.errstate(over="ignore"):
            found = found._replace(fitness=found.fitness.astype(self.fitness_dtype))
        self.live_steps += int(found.steps.sum())
        self.nonfinite += int(np.count_nonzero(~finite_rows(found.fitness)))
        return found

    def evaluate(self, batch: Batch, purpose: str, transitions: bool = False) -> Evaluations:
        """Score a batch that is not to be kept."""
        with self.timed("evaluate_time"):
            self.submit(batch, purpose, transitions=transitions)
            return self.collect()

    def replay(
        self, slots: np.ndarray, purpose: str, shares: np.ndarray | float = 1
    ) -> tuple[Entries, Evaluations]:
        """Score the stored genotypes of (n,) different slots again. `entries` has the `shares`."""
        recipes, found = self._play_stored(slots, purpose)
        return self.entries(recipes, found, slots, shares), found

    def averaged(self, entries: Entries, samples: int, purpose: str) -> Entries:
        """Play stored entries until each has that many episodes, and return their mean scores.

        One episode that fails makes its entry a failure.
        """
        slots, n, done = entries.slots, len(entries.slots), 1
        while done < samples:
            rounds = min(samples - done, max(1, _MOST_REPLAYS // n))
            recipes, found = self._play_stored(np.tile(slots, rounds), f"{purpose} sample {done}")
            for rows in (slice(start, start + n) for start in range(0, rounds * n, n)):
                done += 1
                shares = np.full(n, 1 / done)
                replays = self.entries(recipes[rows], found.part(rows), slots, shares)
                entries = entries.pooled(replays, shares)
        return entries

    def entries(
        self,
        recipes: np.ndarray,
        found: Evaluations,
        slots: np.ndarray,
        shares: np.ndarray | float = 1,
    ) -> Entries:
        """Return evaluations as the entries of (n,) slots, and record their starts and extras.

        Args:
            shares: their (n,) weights in the entries' scores, where those will be means.
        """
        self.extras.record(slots, found, shares)
        if self.separate_starts:
            self.start_keys[slots] = recipes["seed"]
        return Entries(found.fitness, found.descriptors, slots)

    def build(self, batch: Batch, purpose: str) -> np.ndarray:
        """Return the (n, weights) vectors of a batch that all ranks build, and none plays."""
        with self.timed("evaluate_time"):
            recipes = recipes_of(batch, self.operators, self.streams, purpose)
            return self.evaluator.build(recipes, self.context_of(batch))

    def feedback(
        self,
        batch: Batch,
        recipes: np.ndarray,
        found: Evaluations,
        entries: Entries,
        added: AddInfo,
        rows: slice,
        archive: Archive,
    ) -> Feedback:
        """Return what the emitter is told of the last batch that was kept."""
        return Feedback(
            batch=batch,
            seeds=recipes["seed"],
            evaluations=found,
            entries=entries,
            added=added,
            rows=rows,
            archive=archive,
            fetch=self.evaluator.fetch,
            store=self.evaluator.genotypes if self.shows_store else np.zeros((0, 0), np.float32),
            evaluate=self.evaluate,
            build=self.build,
            extras=self.extras.rows,
        )

    def context_of(self, batch: Batch) -> Arrays:
        """Return all that the batch's operators and the rollout read."""
        return {**batch.context, "trunk": self.trunk, "start_key": self.start_key}

    def _play_stored(self, slots: np.ndarray, purpose: str) -> tuple[np.ndarray, Evaluations]:
        recipes = self.submit(Batch([Offspring("stored", slots[:, None])], {}), purpose)
        return recipes, self.collect()


def recipes_of(
    batch: Batch, operators: OperatorTable, streams: Streams, purpose: str
) -> np.ndarray:
    """Return the batch's (children,) recipes. A child's seed depends on its place in the batch."""
    count = sum(len(group.parents) for group in batch.groups)
    seeds = randomness.keys(streams.seed, purpose, streams.generation, count)
    return operators.recipes(batch.groups, seeds)
