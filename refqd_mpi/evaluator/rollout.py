"""What the evaluator needs of a rollout, and what it returns."""

from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np

from refqd_mpi.common.extras import stored
from refqd_mpi.common.finite import finite_rows
from refqd_mpi.common.trees import Arrays

CHUNK_ENDS = "chunk_ends"
"""The entry of a rollout's context that says where each chunk of its genotypes ends."""


class Evaluations(NamedTuple):
    """The results of n genotypes, each evaluated once."""

    fitness: np.ndarray
    """(n,), or (n, objectives). It is not finite where the evaluation failed."""
    descriptors: np.ndarray
    """(n, descriptor size)."""
    steps: np.ndarray
    """(n,) live steps."""
    transitions: list[np.ndarray]
    """Each episode's live steps, if they were asked for. An episode that failed has none."""
    extras: Arrays = MappingProxyType({})
    """The rollout's further fields, such as a task's extras, by name. Each is (n, ...)."""

    @property
    def sound(self) -> np.ndarray:
        """The (n,) mask of the evaluations that did not fail."""
        return finite_rows(self.fitness) & finite_rows(self.descriptors)

    @property
    def shows_extras(self) -> bool:
        """Whether it tells which extras the task has. Evaluations that fail need give none."""
        return bool(self.extras or self.sound.any())

    @property
    def columns(self) -> Arrays:
        """All of the (n, ...) fields, by name."""
        scores = {"fitness": self.fitness, "descriptors": self.descriptors, "steps": self.steps}
        return scores | stored(self.extras)

    def first(self, n: int) -> "Evaluations":
        """Return the results of the first n genotypes."""
        return self.part(slice(n))

    def part(self, rows: slice) -> "Evaluations":
        """Return the results of a run of genotypes."""
        scores = (self.fitness[rows], self.descriptors[rows], self.steps[rows])
        extras = {name: values[rows] for name, values in self.extras.items()}
        return Evaluations(*scores, self.transitions[rows], extras)


def declare_fields(fitness: Any, descriptor_size: int = 0, **extras: Any) -> np.dtype[Any]:
    """Return a rollout's `fields`. Each type is a dtype or, for an array, a (dtype, shape) pair."""
    scores = {
        "fitness": fitness,
        "descriptors": (np.float32, (descriptor_size,)),
        "steps": np.int32,
    }
    return np.dtype([*scores.items(), *stored(extras).items()])


class Rollout(Protocol):
    """Scores genotypes on one rank. Several threads may call `play` at once."""

    chunk_size: int
    chunks_at_once: int
    """The most chunks in one call. Unless it `is_separable`, it parts them at `CHUNK_ENDS`."""
    is_separable: bool = False
    """Whether no genotype's bits depend on those that it is played with, nor on their number."""
    device_width: int = 0
    """If not 0, `play` also takes a chunk that is on its device and padded to so many genotypes.

    Then `rows` tells their number, the context may be on the device too, and the transitions may
    be anything of which `np.asarray` makes them.
    """

    @property
    def fields(self) -> np.dtype[Any] | None:
        """The type of one genotype's results, from `declare_fields`.

        If it is None, the evaluator learns it from the first results, and again when they change.
        Where it has no extras, any that the results have are learnt in that way.
        """

    @property
    def transition_dtype(self) -> np.dtype[Any]:
        """The type of one live step. Only a rollout that records transitions overrides this."""
        return np.dtype(np.uint8)

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool,
        start_keys: np.ndarray | None,
        rows: np.ndarray | None,
        /,
    ) -> Evaluations:
        """Evaluate (n, weights) genotypes.

        Args:
            context: the arrays that all genotypes share, such as a `trunk`.
            transitions: whether to return the live steps.
            start_keys: (n, 2), a key for each episode. If None, all use `context["start_key"]`.
            rows: the (n,) rows of the context's tables that their recipes name.
        """
