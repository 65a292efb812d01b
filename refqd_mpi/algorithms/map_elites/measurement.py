"""RefQD's measurement: every entry is scored afresh, into an archive that the run never uses."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np

from refqd_mpi.algorithms.base import Row
from refqd_mpi.algorithms.map_elites.generation import Generation
from refqd_mpi.algorithms.map_elites.measured import Measured
from refqd_mpi.algorithms.map_elites.state import State
from refqd_mpi.archives.reporting import Reporting
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.settings import EmitterSettings

_NONE = np.zeros(0, int)


@dataclasses.dataclass(frozen=True)
class Measurement:
    """Gives the `reeval_*` columns, and the emitter's measured ones."""

    emitter: Emitter
    settings: EmitterSettings
    reporting: Reporting[Any]

    @cached_property
    def blanks(self) -> Row:
        """Its columns for a generation that has no measurement."""
        columns = self._columns(dict.fromkeys(self.reporting.columns), 0, 0.0)
        return dict.fromkeys([*columns, *self.emitter.measured_columns])

    def take(self, generation: Generation, state: State) -> tuple[State, Row]:
        """Measure after that generation. Return the state that remembers it, and its columns."""
        archive, number = state.archive.reported, generation.streams.generation
        newest = self.settings.measures_with_newest_trunk
        trunk = self.emitter.trunk(state.emitter) if newest else state.trunk
        # It leaves the run's own start keys, extras, counts and times as they are.
        timed, starts = Stopwatch(["time", "evaluate_time"]), state.start_keys.copy()
        apart = dataclasses.replace(
            generation, trunk=trunk, start_keys=starts, extras=state.extras.blank(), timed=timed
        )
        fresh, nonfinite = self.reporting.table_of(archive.elites.take(_NONE), state.cells), 0
        figures: Row = dict.fromkeys(self.emitter.measured_columns)
        if len(archive.slots):
            with timed("time"):
                entries, found = apart.replay(archive.slots, "measurement")
                fresh = self.reporting.table_of(entries, state.cells)
                nonfinite = int(np.count_nonzero(~entries.finite))
                elites = found.first(len(archive.elite_slots))
                values = self.emitter.measure(state.emitter, archive, elites, apart.evaluate)
                figures = dict(zip(figures, values, strict=True))
        state.measurements.append(number, self.reporting.snapshot(fresh))
        if self.settings.shares_trunk:
            store = generation.evaluator.genotypes
            measured = Measured.of(number, fresh, store, starts, trunk, apart.extras)
            state = state._replace(measured=measured)
        seconds = sum(timed.seconds.values())
        return state, self._columns(self.reporting.metrics(fresh), nonfinite, seconds) | figures

    def _columns(self, metrics: Row, nonfinite: int, seconds: float) -> Row:
        columns = {**metrics, "nonfinite": nonfinite, "time": seconds}
        return {f"reeval_{name}": value for name, value in columns.items()}
