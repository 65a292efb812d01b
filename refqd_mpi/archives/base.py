"""What MAP-Elites needs of an archive. Nothing here assumes that it has cells."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np

from refqd_mpi.common.finite import finite_rows
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.trees import Arrays


class Entries(NamedTuple):
    """Solutions, as (n,) `fitness`, (n, descriptor size) `descriptors` and (n,) `slots`.

    A slot is the row of the evaluator's store that holds the solution's genotype. Where the task
    has several objectives, `fitness` is (n, objectives).
    """

    fitness: np.ndarray
    descriptors: np.ndarray
    slots: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        """The (n,) mask of those whose evaluation did not fail."""
        return finite_rows(self.fitness) & finite_rows(self.descriptors)

    def sound(self) -> tuple["Entries", np.ndarray]:
        """Return those whose evaluation did not fail, and their (n,) mask."""
        finite = self.finite
        return self if finite.all() else self.take(finite), finite

    def take(self, which: np.ndarray) -> "Entries":
        """Return those that a mask or an array of indices selects."""
        rows = which.nonzero()[0] if which.dtype == bool else which
        return Entries(*(field.take(rows, axis=0) for field in self))

    @np.errstate(invalid="ignore", over="ignore")
    def pooled(self, others: "Entries", shares: np.ndarray) -> "Entries":
        """Return the means with `others` of the same slots, which have (n,) `shares` of the weight.

        Equal scores stay exactly as they are, and a failure on either side is a failure.
        """
        means = (
            (old + (shares * (new.astype(float) - old).T).T).astype(old.dtype)
            for old, new in zip(self[:2], others[:2], strict=True)
        )
        fitness, descriptors = means
        return Entries(np.where(np.isfinite(fitness), fitness, -np.inf), descriptors, self.slots)


class Status(IntEnum):
    """How a candidate compares with the archive as it was before its batch. As in pyribs."""

    NOT_ADDED = 0
    IMPROVED = 1
    NEW = 2


class AddInfo(NamedTuple):
    """What became of each of n candidates."""

    status: np.ndarray
    """(n,) values of `Status`. Several may improve on an elite, though only one replaces it."""
    improvement: np.ndarray
    """(n,) float64, by the archive's own measure. It is -inf for a failed evaluation."""
    is_elite: np.ndarray
    """(n,): whether it is among the `elites` after the batch."""

    def among(self, finite: np.ndarray) -> "AddInfo":
        """Return it for a whole batch, given the (batch,) mask of the n that did not fail."""
        n = len(finite)
        if n == len(self.status):
            return self
        whole = AddInfo(np.zeros(n, np.int8), np.full(n, -np.inf), np.zeros(n, bool))
        for field, values in zip(whole, self, strict=True):
            field[finite] = values
        return whole


def status_of(passes: np.ndarray, is_new: np.ndarray) -> np.ndarray:
    """Return the (n,) int8 `Status`, given who passes and whose cell was empty."""
    return passes.astype(np.int8) + (passes & is_new)


class Archive(ABC):
    """Decides which solutions are kept. It holds their scores and slots, and never their weights.

    An archive is immutable: `add` and `extract` return a new one.
    """

    @property
    @abstractmethod
    def elites(self) -> Entries:
        """The entries that may be parents, in a fixed order."""

    @property
    def elite_slots(self) -> np.ndarray:
        """The (elites,) slots of the `elites`, which may cost less than their scores."""
        return self.elites.slots

    @property
    def slots(self) -> np.ndarray:
        """All (entries,) slots that are in use, each once, beginning with those of the `elites`."""
        return self.elite_slots

    @property
    def reported(self) -> "Archive":
        """The archive whose elites the metrics and the result files describe."""
        return self

    @abstractmethod
    def add(self, candidates: Entries) -> tuple[Self, AddInfo]:
        """Offer it a batch, whose slots are not in use. Failed evaluations must be left out."""

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        """Return that many indices into `elites`, drawn uniformly with replacement."""
        return rng.integers(len(self.elite_slots), size=shape)

    def extract(self, ends_period: bool, streams: Streams) -> tuple[Self, np.ndarray]:
        """Take out the entries that this generation scores and adds again; return their slots."""
        return self, np.zeros(0, np.int32)

    def shares_of_replays(self, slots: np.ndarray) -> np.ndarray:
        """Return the (n,) weights of extracted entries' next scores in those that `add` keeps."""
        return np.ones(len(slots))

    def result(self) -> dict[str, np.ndarray]:
        """Return what it adds to archive.npz."""
        return {}

    @abstractmethod
    def save(self) -> dict[str, np.ndarray]:
        """Return its part of a checkpoint. The arrays' names begin with `archive/`."""

    @abstractmethod
    def restore(self, arrays: Arrays) -> Self:
        """Return the archive that saved `arrays`. This one is empty, and has the same settings."""
