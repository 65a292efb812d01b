"""`emitter=ME`: iso-line variation alone, with no state."""

from collections.abc import Mapping, Sequence

import numpy as np

from refqd_mpi.algorithms.map_elites.archive import Archive
from refqd_mpi.algorithms.map_elites.emitters.base import Emitter, EmitterSettings, Footprint
from refqd_mpi.algorithms.map_elites.operators import iso_line
from refqd_mpi.common import randomness
from refqd_mpi.common.memory import Need
from refqd_mpi.common.settings import NonNegative
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Brood, Operator
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec


class GeneticSettings(EmitterSettings):
    iso_sigma: NonNegative = 0.005
    line_sigma: NonNegative = 0.05

    def build(self, spec: TaskSpec, policy: Policy, seed: int) -> Emitter:
        return GeneticEmitter(self, self.env_batch_size, seed)


class GeneticEmitter:
    learns = False

    def __init__(self, settings: GeneticSettings, n_children: int, seed: int) -> None:
        self.operators: Mapping[str, Operator] = {
            "iso_line": iso_line(settings.iso_sigma, settings.line_sigma)
        }
        self._n_children, self._seed = n_children, seed

    def brood(self, archive: Archive, generation: int) -> Brood:
        rng = randomness.generator(self._seed, "genetic parents", generation)
        return Brood("iso_line", archive.sample(rng, (self._n_children, 2)))

    def ask(self, state: None, archive: Archive, generation: int) -> tuple[list[Brood], Arrays]:
        return [self.brood(archive, generation)], {}

    def memory_needs(self) -> list[Need]:
        return []

    def footprint(self) -> Footprint:
        return Footprint({}, saved_bytes=0, context_bytes=0)

    def init(self, first_child: np.ndarray) -> None:
        return None

    def trunk(self, state: None) -> np.ndarray:
        return np.zeros(0, np.float32)

    def remember(self, state: None, episodes: Sequence[np.ndarray]) -> None:
        return None

    def train(self, state: None, archive: Archive, evaluator: Evaluator, generation: int) -> None:
        return None

    def save(self, state: None) -> dict[str, np.ndarray]:
        return {}

    def restore(self, arrays: Arrays) -> None:
        return None
