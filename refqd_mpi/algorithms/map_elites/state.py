"""What MAP-Elites keeps from one generation to the next."""

from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.algorithms.map_elites.history import History
from refqd_mpi.algorithms.map_elites.measured import Measured
from refqd_mpi.algorithms.map_elites.notes import Notes
from refqd_mpi.algorithms.map_elites.slot_extras import SlotExtras
from refqd_mpi.archives.base import Archive
from refqd_mpi.archives.cells import Cells


class State(NamedTuple):
    """The state between two generations. Its histories, start keys and extras change in place."""

    cells: Cells
    """Those on which the run is reported, whether or not its archive uses them."""
    archive: Archive
    fitness_dtype: np.dtype
    """The archive's, which a run keeps from its beginning."""
    emitter: Any
    trunk: np.ndarray
    """The trunk of the last evaluation. The emitter's own has been trained since."""
    start_keys: np.ndarray
    """(slots, 2): where each entry's last episode began."""
    extras: SlotExtras
    history: History
    """The archive at each loop's end."""
    measurements: History
    total_time: float
    notes: Notes
    measured: Measured | None = None
    """Only with a shared trunk. Without one, a measurement plays the archive's own policies."""
