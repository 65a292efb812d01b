"""How RefQD trains the shared trunk: for many elites' heads at once, at a decaying rate."""

from typing import Any, NamedTuple

import jax
import numpy as np
from pydantic import Field

from refqd_mpi.common.settings import Natural, NonNegative, Settings


class Elites(NamedTuple):
    """The archive's heads, whose losses also train the trunk."""

    genotypes: Any
    """The (slots, weights) store, on the host or on the learner's device."""
    slots: np.ndarray
    """The (elites,) rows of the store that hold the elites."""


class TrunkSettings(Settings):
    """The settings of the trunk's training. RefQD calls the trunk the representation."""

    representation_learning_rate: NonNegative = 3e-4
    representation_lr_decay_rate: float = Field(default=1.0, gt=0, le=1)
    representation_lr_floor: NonNegative = 1e-9
    num_decision_updating_representation: Natural = 50
    decision_factor: NonNegative = 1.0


class TrunkTraining:
    """The schedule of the trunk's updates: their learning rates, and the elites in each."""

    def __init__(self, settings: TrunkSettings | None, updates_per_phase: int) -> None:
        """`settings` is None where policies share nothing."""
        self.is_shared = settings is not None
        self._settings, self._per_phase = settings or TrunkSettings(), updates_per_phase
        self.n_elites = self._settings.num_decision_updating_representation * self.is_shared
        self.elite_weight = self._settings.decision_factor
        self.slots_shape = jax.ShapeDtypeStruct((updates_per_phase, self.n_elites), np.int32)

    def rate(self, updates: Any) -> Any:
        """Return the learning rate after so many updates of the trunk."""
        decay = self._settings.representation_lr_decay_rate ** (updates / self._per_phase)
        return self._settings.representation_learning_rate * decay

    def is_training(self, updates: Any) -> bool:
        """Return whether a shared trunk's learning rate is still at or above the floor.

        Below it an update moves nothing that matters, yet is most of a phase's cost.
        """
        return self.is_shared and self.rate(int(updates)) >= self._settings.representation_lr_floor

    def draw(self, elites: Elites, rng: np.random.Generator) -> np.ndarray | None:
        """Return a phase's (updates, elites) slots, or None if it has no elites."""
        if self.n_elites == 0 or len(elites.slots) == 0:
            return None
        return rng.choice(elites.slots, self.slots_shape.shape).astype(np.int32)
