"""`emitter=ME`: iso-line variation alone, with no state."""

from collections.abc import Sequence
from typing import ClassVar

from refqd_mpi.archives.base import Archive
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.settings import Count, NonNegative, Settings
from refqd_mpi.emitters.base import Batch, Emitter
from refqd_mpi.emitters.operators import iso_line
from refqd_mpi.emitters.settings import CellSettings
from refqd_mpi.evaluator.recipes import Offspring
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec


class IsoLineSettings(Settings):
    """The deviations of the noise on each weight, and of the step towards the second parent."""

    iso_sigma: NonNegative = 0.005
    line_sigma: NonNegative = 0.05


class GeneticSettings(IsoLineSettings, CellSettings):
    """Plain MAP-Elites."""

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        return GeneticEmitter(self, self.env_batch_size, spec.genotype_scales)


class FaldorGeneticSettings(GeneticSettings):
    """MAP-Elites as DCRL's paper has it: Faldor, Chalumeau, Flageat and Cully (2025)."""

    network_kind: ClassVar[str] = "DCRL"

    env_batch_size: Count = 256
    reeval_factor: Count = 1


class GeneticEmitter(Emitter):
    """Each child varies one elite towards another."""

    stays_on_device = True

    def __init__(
        self, settings: IsoLineSettings, n_children: int, scales: Sequence[float] | None = None
    ) -> None:
        self.operators = {"iso_line": iso_line(settings.iso_sigma, settings.line_sigma, scales)}
        self.n_children = n_children

    def ask(self, state: None, archive: Archive, streams: Streams) -> Batch:
        chosen = archive.sample(streams.generator("genetic parents"), (self.n_children, 2))
        return Batch([Offspring("iso_line", archive.elite_slots[chosen])], {})
