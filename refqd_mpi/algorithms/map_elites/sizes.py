"""The memory and the disk that a run of MAP-Elites takes."""

from dataclasses import dataclass
from typing import Any

from refqd_mpi.algorithms.base import Forecast
from refqd_mpi.algorithms.map_elites.schedule import Schedule
from refqd_mpi.archives.cells import Tessellation
from refqd_mpi.archives.reporting import Reporting
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.policies.policy import Policy

_ROW_BYTES = 200


@dataclass(frozen=True)
class Sizes:
    """Those of a full archive."""

    policy: Policy
    emitter: Emitter
    settings: EmitterSettings
    reporting: Reporting[Any]
    tessellation: Tessellation

    def memory_needs(self) -> list[Need]:
        """Return what the algorithm needs besides the evaluator."""
        samples = self.tessellation.n_samples * 8 * (3 * self.reporting.spec.descriptor_size + 30)
        remedy = "framework.n_centroids or the network's layer sizes"
        winners = Need("two measurements' winners", 2 * self._measured_bytes(), "root", remedy)
        remedy = f"{self.settings.capacity_settings} or task.episode_len"
        kept = Need("the elites' episodes", 2 * self._kept_bytes(), "root", remedy)
        return [
            Need("the tessellation", samples, "root", "framework.n_init_cvt_samples"),
            *[winners] * self.settings.shares_trunk,
            *[kept] * bool(kept.size),
            *self.emitter.memory_needs(),
        ]

    def forecast(self, generations: int, schedule: Schedule) -> Forecast:
        """Return the sizes that a run of so many generations grows to."""
        emitter, policy, n_cells = self.emitter.footprint(), self.policy, self.tessellation.n_cells
        layer, measured = self._layer_bytes(), self._measured_bytes()
        trunk, metrics = FLOAT * policy.trunk.n_weights, _ROW_BYTES * generations
        entries = 2 + generations // schedule.loop_length + generations // schedule.period
        history = entries * n_cells * self.reporting.snapshot_bytes
        in_each = trunk + measured + metrics
        entries_bytes = layer * self.settings.capacity(n_cells) // n_cells
        checkpoint = entries_bytes + self._kept_bytes() + emitter.saved_bytes + history + in_each
        # Most cells stay as they are from one loop to the next, so the history compresses well.
        results = layer * self.reporting.rows_per_cell + history // 4 + in_each
        networks = {"genotype": policy.head} | emitter.networks
        return Forecast(networks, 2 * checkpoint + results, 2 * history, emitter.context_bytes)

    def _layer_bytes(self) -> int:
        values = self.policy.head.n_weights + 2 * self.reporting.spec.descriptor_size + 2
        return FLOAT * self.tessellation.n_cells * values

    def _kept_bytes(self) -> int:
        n_slots = self.settings.capacity(self.tessellation.n_cells)
        return n_slots * self.emitter.footprint().slot_bytes

    def _measured_bytes(self) -> int:
        trunk = FLOAT * self.policy.trunk.n_weights
        return self._layer_bytes() + trunk if self.settings.shares_trunk else 0
