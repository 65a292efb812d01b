"""`framework=ME`."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from refqd_mpi.algorithms.config import Config, EmitterConfig, Framework
from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.algorithms.map_elites.recording import Recording
from refqd_mpi.archives.cells import Tessellation
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count, LayerSizes
from refqd_mpi.emitters.recorded import RecordedSettings


class MapElitesSettings(Framework):
    """MAP-Elites, whose own settings say how the descriptor space is divided into cells."""

    analysis: ClassVar[str] = "refqd_mpi.analysis.quality_diversity"
    has_emitter: ClassVar[bool] = True

    n_centroids: Count = 1000
    n_init_cvt_samples: Count = 50_000
    grid_shape: Annotated[LayerSizes, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _counts_fit(self) -> Self:
        if self.grid_shape:
            n_cells = math.prod(self.grid_shape)
            if "n_centroids" in self.model_fields_set and self.n_centroids != n_cells:
                raise ValueError(
                    f"framework.grid_shape has {n_cells} cells, and framework.n_centroids is "
                    f"{self.n_centroids}; set that to {n_cells}"
                )
            return self.model_copy(update={"n_centroids": n_cells})
        if self.n_init_cvt_samples < self.n_centroids:
            raise ValueError(
                f"framework.n_init_cvt_samples={self.n_init_cvt_samples} must be at least "
                f"framework.n_centroids={self.n_centroids}, and is best 50 times as many"
            )
        return self

    def algorithm(self, config: Config, measures: bool = True) -> MapElites:
        assert isinstance(config, EmitterConfig)
        task, emitter, network, spec = config.task, config.emitter, config.network, config.task.spec
        emitter.check_objectives(task)
        task.require_descriptor()
        task.start_key(config.seed)  # It refuses a seed that the task cannot take.
        emitter.check_task(task)
        if not network.suits(task.family):
            raise Refusal(
                f"network={network.name} does not suit task={task.name}; leave network unset"
            )
        if network.shares_trunk != emitter.shares_trunk:
            needed = "with" if emitter.shares_trunk else "without"
            raise Refusal(
                f"emitter={emitter.name} needs a network {needed} a shared trunk, not "
                f"network={network.name}; leave network unset"
            )
        policy = config.policy()
        if self.grid_shape and len(self.grid_shape) != spec.descriptor_size:
            raise Refusal(
                f"framework.grid_shape has {len(self.grid_shape)} sizes, and the descriptor of "
                f"task={task.name} has {spec.descriptor_size}"
            )
        cells = Tessellation(
            self.n_centroids, self.n_init_cvt_samples, self.grid_shape, task.cells_ignore_units
        )
        init = Path(config.init) if config.init else None
        kind = Recording if isinstance(emitter, RecordedSettings) else MapElites
        return kind(task, policy, emitter, cells, config.seed, config.overlap, measures, init)
