"""Policies for continuous control. They end in tanh, so actions lie in [-1, 1]."""

import math
from typing import ClassVar

import jax.numpy as jnp
from pydantic import Field

from refqd_mpi.common.settings import LayerSizes
from refqd_mpi.policies.mlp import ACTIVATIONS, MLP, ActivationName
from refqd_mpi.policies.policy import NetworkSettings, Policy


class MLPSettings(NetworkSettings):
    """Each genotype is a whole network."""

    mlp_hidden_layer_sizes: LayerSizes = (256, 256)
    activation: ActivationName = "tanh"
    """That of every layer but the last."""

    def policy(self, observation_shape: tuple[int, ...], action_size: int) -> Policy:
        trunk = (math.prod(observation_shape), *self._trunk_layers())
        head = (trunk[-1], *self.mlp_hidden_layer_sizes, action_size)
        hidden = ACTIVATIONS[self.activation]
        # A trunk's last layer is a hidden one. An empty trunk is stored as ending in tanh.
        last = hidden if self._trunk_layers() else jnp.tanh
        return Policy(MLP(trunk, hidden, last), MLP(head, hidden, jnp.tanh))

    def _trunk_layers(self) -> tuple[int, ...]:
        return ()


class ReluMLPSettings(MLPSettings):
    """DCRL's network, which is narrower and has tanh only at the output."""

    mlp_hidden_layer_sizes: LayerSizes = (128, 128)
    activation: ActivationName = "relu"


class SharedMLPSettings(MLPSettings):
    """Genotypes are the decision layers on top of one shared representation."""

    shares_trunk: ClassVar[bool] = True

    representation_mlp_hidden_layer_sizes: LayerSizes = Field(default=(256, 256), min_length=1)
    mlp_hidden_layer_sizes: LayerSizes = ()

    def _trunk_layers(self) -> tuple[int, ...]:
        return self.representation_mlp_hidden_layer_sizes
