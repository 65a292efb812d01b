"""A policy is `head(trunk(observation))`: one trunk for all, and a head that is the genotype."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from pydantic import Field

from refqd_mpi.common.settings import LayerSizes, Settings
from refqd_mpi.policies.mlp import MLP


@dataclass(frozen=True)
class Policy:
    trunk: MLP
    """The identity where policies share nothing."""
    head: MLP

    def layout(self) -> dict[str, np.ndarray]:
        """Return what it takes to read stored weights."""
        return {
            "trunk_sizes": np.array(self.trunk.sizes, np.int64),
            "head_sizes": np.array(self.head.sizes, np.int64),
        }


class Network(Settings):
    """Each genotype is a whole network."""

    shares_trunk: ClassVar[bool] = False

    name: str = Field(frozen=True)
    mlp_hidden_layer_sizes: LayerSizes = (256, 256)

    def policy(self, observation_size: int, action_size: int) -> Policy:
        trunk = (observation_size, *self._trunk_layers())
        head = (trunk[-1], *self.mlp_hidden_layer_sizes, action_size)
        return Policy(MLP(trunk, jnp.tanh, jnp.tanh), MLP(head, jnp.tanh, jnp.tanh))

    def _trunk_layers(self) -> tuple[int, ...]:
        return ()


class SharedNetwork(Network):
    """Genotypes are the decision layers on top of one shared representation."""

    shares_trunk: ClassVar[bool] = True

    representation_mlp_hidden_layer_sizes: LayerSizes = Field((256, 256), min_length=1)
    mlp_hidden_layer_sizes: LayerSizes = ()

    def _trunk_layers(self) -> tuple[int, ...]:
        return self.representation_mlp_hidden_layer_sizes
