"""The task's extras of each entry. They are kept by slot, so that no archive need know of them."""

import numpy as np

from refqd_mpi.common.extras import (
    Shapes,
    blank_extras,
    extras_in,
    require_alike,
    shapes_of,
    stored,
)
from refqd_mpi.common.trees import Arrays, Rows
from refqd_mpi.evaluator.rollout import Evaluations

_IN_CHECKPOINT = "archive/"


class SlotExtras:
    """Changed in place, as the entries' scores change: an entry's are of the same evaluations.

    Attributes:
        rows: (slots, ...) arrays by name. There are none until an evaluation has not failed.
    """

    def __init__(self, n_slots: int, shapes: Shapes | None = None) -> None:
        self._n_slots, self._shapes = n_slots, shapes
        self.rows = blank_extras(shapes or {}, n_slots)

    def blank(self) -> "SlotExtras":
        """Return others with the same names and shapes, and no values."""
        return SlotExtras(self._n_slots, self._shapes)

    def record(self, slots: np.ndarray, found: Evaluations, shares: np.ndarray | float = 1) -> None:
        """Take in an evaluation of each of (n,) different slots.

        Args:
            shares: the weight of each in its entry's mean. With 1 it replaces what was there.
        """
        if self._shapes == {} and not found.extras:
            return
        shows = found.sound.any()
        if shows:
            self._adopt(shapes_of(found.extras))
        for name, rows in self.rows.items():
            rows[slots] = _pooled(rows[slots], found.extras[name], shares) if shows else np.nan

    def of(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        """Return copies of those of (n,) slots, with NaN where a slot is negative."""
        return {name: _at(rows, slots) for name, rows in self.rows.items()}

    def save(self, slots: np.ndarray) -> dict[str, Rows]:
        """Return those of the (n,) slots that are in use, for a checkpoint."""
        return stored({name: Rows(rows, slots) for name, rows in self.rows.items()}, _IN_CHECKPOINT)

    @staticmethod
    def restore(n_slots: int, slots: np.ndarray, arrays: Arrays) -> "SlotExtras":
        """Return what `save` stored of these slots."""
        saved = extras_in(arrays, _IN_CHECKPOINT)
        extras = SlotExtras(n_slots, shapes_of(saved) if saved or len(slots) else None)
        for name, rows in saved.items():
            extras.rows[name][slots] = rows
        return extras

    def _adopt(self, shapes: Shapes) -> None:
        """The evaluator compares the batches of one start, so only a resumed run differs here."""
        if self._shapes is None:
            self._shapes, self.rows = shapes, blank_extras(shapes, self._n_slots)
        cure = "Undo that, or start a new run with another out"
        require_alike(self._shapes, shapes, "in the run's checkpoint", "now", cure)


def _at(rows: np.ndarray, slots: np.ndarray) -> np.ndarray:
    chosen = rows[slots]
    chosen[slots < 0] = np.nan
    return chosen


@np.errstate(invalid="ignore", over="ignore")
def _pooled(old: np.ndarray, new: np.ndarray, shares: np.ndarray | float) -> np.ndarray:
    """Equal values stay exactly as they are, and an infinity or NaN counts as it does in a sum."""
    old, new = old.T, new.T
    means = np.where(np.isfinite(old) & np.isfinite(new), old + shares * (new - old), old + new)
    return np.where(shares == 1, new, means).T
