"""`network=MODULE:NAME`, where that is a user's `Network`."""

from typing import ClassVar

from refqd_mpi.policies.own.network import OwnNetwork
from refqd_mpi.policies.policy import NetworkSettings, Policy


class OwnNetworkSettings(NetworkSettings):
    """Each genotype is a whole network, on any task that has observations."""

    default_emitter: ClassVar[str] = "ME"

    def suits(self, family: str) -> bool:
        return family != "Vector"

    def policy(self, observation_shape: tuple[int, ...], action_size: int) -> Policy:
        return Policy.of(OwnNetwork.of(self.source, observation_shape, action_size))
