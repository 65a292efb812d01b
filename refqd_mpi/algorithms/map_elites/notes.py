"""What a run tells the user when its scores or cells may not mean what they seem to."""

import logging
from functools import partial
from typing import Any

import numpy as np

from refqd_mpi.algorithms.precision import precision_note
from refqd_mpi.archives.cells import Cells, Tessellation
from refqd_mpi.archives.reporting import Reporting
from refqd_mpi.common.finite import finite_rows
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.network import Network
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.numerics import narrow_bounds

log = logging.getLogger(__name__)
_VALUES_PER_CELL = 10


class Notes:
    """Gives each note at most once after a start."""

    def __init__(self, task: Task, reporting: Reporting[Any]) -> None:
        self._name, self._spec, self._is_users = task.name, task.spec, task.is_users
        floors = {"qd_offset", "reference_point"} if self._spec.reference_point else {"qd_offset"}
        self._floor_is_chosen = self._is_users or not floors.isdisjoint(type(task).model_fields)
        self._reporting = reporting
        self._bounds = np.array([self._spec.descriptor_low, self._spec.descriptor_high])
        self._said: set[str] = set()

    def on_cells(self, cells: Cells, tessellation: Tessellation) -> None:
        """Warn if scale or rounding distorts the cells of a user's task."""
        if not self._is_users:
            return
        widths = np.ptp(self._bounds, axis=0)
        # A grid's cells are the same under any scale, until one dimension rounds another away.
        uneven = widths / cells.scale
        if uneven.max() > (1e6 if tessellation.grid_shape else 1.25) * uneven.min():
            self._say(
                "units",
                "this run's cells go by unscaled distance, as they did when it began, so the "
                f"widest of the descriptors of {self._name} counts {uneven.max() / uneven.min():g} "
                "times as much as the narrowest; a new run weighs them alike",
            )
        shape = tessellation.grid_shape or [len(cells) ** (1 / len(widths))] * len(widths)
        for bounds, across in zip(self._bounds.T.tolist(), shape, strict=True):
            narrow = partial(narrow_bounds, self._name, "descriptors", [bounds])
            if not narrow():  # The task's own note covers bounds that are too narrow for any cells.
                self._say("bounds", "".join(narrow(fewest=round(_VALUES_PER_CELL * across))))

    def on_network(self, network: Network) -> None:
        """Warn if a user's network gives continuous actions that may be clipped."""
        if not self._spec.makes_choices:
            self._say("clipping", network.clipping_note())

    def on_adopted(self, genotypes: np.ndarray) -> None:
        """Warn if another run's (n, size) genotypes lie outside this task's bounds."""
        if bounds := self._spec.genotype_bounds:
            low, high = (np.asarray(bound, np.float32) for bound in bounds)
            if ((genotypes < low) | (genotypes > high)).any():
                self._say("bounds of init", "some elites of init are clipped to this task's bounds")

    def on_generation(
        self, generation: int, children: Evaluations, nonfinite: int, table: Any
    ) -> None:
        """Warn of failed episodes, a high floor of the score, rounding and stray values."""
        if nonfinite:
            self._say(
                "nonfinite",
                f"generation {generation}: {nonfinite} episodes had values that are not finite "
                "and were left out; the nonfinite column counts these from here on",
            )
        if self._floor_is_chosen and "floor" not in self._said:
            self._say("floor", self._reporting.note(table))
        if not self._is_users:
            return
        for name, values in children.extras.items():
            if "extras" not in self._said and not finite_rows(values)[children.sound].all():
                self._say(
                    "extras",
                    f"generation {generation}: the extra {name} was not finite in an evaluation "
                    "that did not fail. Such extras are stored as they are",
                )
        objectives = children.fitness.reshape(-1, self._spec.n_objectives).T
        for fitness in objectives:
            self._say("precision", precision_note(fitness))
        low, high = self._bounds.astype(np.float32)
        seen = children.descriptors.compress(np.isfinite(objectives).all(axis=0), axis=0)
        if ((seen < low) | (seen > high)).any():
            self._say(
                "outside",
                f"some descriptors of {self._name} lie outside its bounds, and crowd into the "
                "edge's cells",
            )

    def _say(self, subject: str, note: str | None) -> None:
        if note and subject not in self._said:
            self._said.add(subject)
            log.warning("%s", note, extra={"once": subject != "nonfinite"})
