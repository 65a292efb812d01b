"""`emitter=MODULE:NAME`, where that is a user's `Emitter` or `StatefulEmitter`."""

from refqd_mpi import emitter_definitions as definitions
from refqd_mpi.emitters.base import Emitter
from refqd_mpi.emitters.mixture import Mixture, Part
from refqd_mpi.emitters.settings import CellSettings
from refqd_mpi.emitters.user import UserEmitter
from refqd_mpi.emitters.user_stateful import StatefulUserEmitter
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import TaskSpec

PREFIX = "emitter/"
"""It keeps the names that users choose apart from a run's own columns and arrays."""


class UserEmitterSettings(CellSettings):
    """A user's emitter. Its only settings of its own are its `kwargs`."""

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        definition = self.source.find(definitions.Emitter, definitions.StatefulEmitter)
        emitter = emitter_of(self.name, definition, self.env_batch_size, spec, policy)
        is_plain = isinstance(definition, definitions.Emitter)
        return emitter if is_plain else Mixture([Part(emitter, PREFIX)])

    def build_users_parts(self, spec: TaskSpec, policy: Policy) -> Emitter | None:
        """Return as much of the emitter as the user has written, for `doctor` to try."""
        return self.build(spec, policy)


def emitter_of(
    name: str,
    definition: definitions.Emitter | definitions.StatefulEmitter,
    n_children: int,
    spec: TaskSpec,
    policy: Policy,
) -> Emitter:
    """Return the emitter that runs a definition, which messages call `name`."""
    if isinstance(definition, definitions.Emitter):
        return UserEmitter(definition, n_children)
    return StatefulUserEmitter(name, definition, n_children, spec, policy)
