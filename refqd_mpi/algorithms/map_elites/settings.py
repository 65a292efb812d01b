"""`framework=ME`."""

from typing import Any, ClassVar, Self

from pydantic import model_validator

from refqd_mpi.algorithms.base import Framework
from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count


class MapElitesSettings(Framework):
    analysis: ClassVar[str] = "refqd_mpi.analysis.quality_diversity"
    has_emitter: ClassVar[bool] = True

    n_centroids: Count = 1000
    n_init_cvt_samples: Count = 50_000

    @model_validator(mode="after")
    def _enough_samples(self) -> Self:
        if self.n_init_cvt_samples < self.n_centroids:
            raise ValueError(
                f"framework.n_init_cvt_samples={self.n_init_cvt_samples} must be at least "
                f"framework.n_centroids={self.n_centroids}, and is best 50 times as many"
            )
        return self

    def algorithm(self, config: Any) -> MapElites:
        task, emitter, network, spec = config.task, config.emitter, config.network, config.task.spec
        task.require_one_objective(f"framework={self.name}")
        task.require_descriptor()
        emitter.check_task(task)
        if network.family != task.family:
            raise Refusal(
                f"network={network.name} does not suit task={task.name}; leave network unset"
            )
        if network.shares_trunk != emitter.shares_trunk:
            needed = "with" if emitter.shares_trunk else "without"
            raise Refusal(
                f"emitter={emitter.name} needs a network {needed} a shared trunk, not "
                f"network={network.name}; leave network unset"
            )
        policy = network.policy(spec.observation_shape, spec.action_size)
        sizes = (self.n_centroids, self.n_init_cvt_samples)
        return MapElites(task, policy, emitter, *sizes, config.seed, config.overlap)
