"""A policy is `head(trunk(observation))`: one trunk for all, and a head that is the genotype."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

import numpy as np

from refqd_mpi.common.settings import OpenPart
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import LayeredNetwork, Network, linear

Head = TypeVar("Head", bound=Network, covariant=True)


@dataclass(frozen=True)
class Policy(Generic[Head]):
    """The two networks of a policy, without their weights."""

    trunk: LayeredNetwork
    """The identity where policies share nothing."""
    head: Head

    @staticmethod
    def of(head: Network) -> "Policy":
        """Return the policy that is all `head`, and shares nothing."""
        return Policy(MLP(head.widths[:1], linear, linear), head)

    @property
    def is_perceptron(self) -> bool:
        """Whether both networks are plain MLPs."""
        return type(self.trunk) is type(self.head) is MLP

    def unclipped(self) -> "Policy":
        """Return it for a task that chooses by the highest output, where clipping would tie."""
        return Policy(self.trunk, self.head.unclipped())

    def layout(self) -> dict[str, np.ndarray]:
        """Return the arrays from which a result's reader rebuilds it."""
        return self.trunk.layout("trunk") | self.head.layout("head")


class NetworkSettings(OpenPart):
    """A policy's settings. A file in `configs/network/` makes a subclass a choice of `network=`."""

    family: ClassVar[str] = "QDaxBrax"
    """That of the tasks which it suits: by default JAX's and Gymnasium's."""
    shares_trunk: ClassVar[bool] = False
    default_emitter: ClassVar[str | None] = None
    """The emitter of a run that names this network and no emitter."""

    def suits(self, family: str) -> bool:
        """Return whether it can play the tasks of that family."""
        return family == self.family

    @abstractmethod
    def policy(self, observation_shape: tuple[int, ...], action_size: int) -> Policy:
        """Return the networks for a task with these observations and actions."""
