"""The policies' part of the machine code that plays episodes: from observations to actions."""

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Network
from refqd_mpi.policies.policy import Policy
from refqd_mpi.simd import NetworkKernel, Processor
from refqd_mpi.simd.network import Lanes
from refqd_mpi.simd.perceptron import Layer, row_length, write_layer
from refqd_mpi.simd.routine import Routine, Value, aligned


class Actor(Protocol):
    """Writes the code by which the episodes in the lanes act."""

    def room(self, trunk: np.ndarray) -> np.ndarray:
        """Return the array that the code works in, for one call with this (weights,) trunk."""

    def write_arrival(self, code: Routine, room: Value, head: Value, lane: Value) -> None:
        """Write what happens when the episode of the head at an address takes a lane."""

    def write_step(
        self, code: Routine, room: Value, lanes: Lanes, head: Callable[[Value], Value]
    ) -> None:
        """Write a step. `head` maps a row of the busy lanes to the address of its weights."""


class Perceptrons(Actor):
    """A trunk and heads that are MLPs. A head's weights are read where they lie."""

    def __init__(self, policy: Policy, processor: Processor) -> None:
        self._layers = [*_layers(policy.trunk, True), *_layers(policy.head, False)]
        widest = max(max(layer.n_inputs, layer.n_outputs) for layer in self._layers)
        self._floats = processor.lanes * row_length(widest, processor)
        """Those of a layer's inputs, or of its outputs. The room holds both, and the trunk."""
        self._trunk_weights = policy.trunk.n_weights

    def room(self, trunk: np.ndarray) -> np.ndarray:
        room = aligned((2 * self._floats + self._trunk_weights,))
        room[2 * self._floats :] = np.reshape(trunk, self._trunk_weights)
        return room

    def write_arrival(self, code: Routine, room: Value, head: Value, lane: Value) -> None:
        pass

    def write_step(
        self, code: Routine, room: Value, lanes: Lanes, head: Callable[[Value], Value]
    ) -> None:
        x, y, trunk = (room + 4 * self._floats * part for part in range(3))
        width, n_observed = code.processor.lanes, self._layers[0].n_inputs
        with code.loop(lanes.n_busy) as row:
            source = lanes.observations + code.load("i64", lanes.busy_lanes + row * 8) * 4
            target = x + row * (4 * row_length(n_observed, code.processor))
            code.move(n_observed, source, width, target, 1)
        for layer in self._layers:
            weights = (lambda _: trunk) if layer.is_shared else head
            write_layer(code, layer, weights, x, y, lanes.n_busy)
            x, y = y, x
        n_actions = self._layers[-1].n_outputs
        with code.loop(lanes.n_busy) as row:
            source = x + row * (4 * row_length(n_actions, code.processor))
            target = lanes.outputs + code.load("i64", lanes.busy_lanes + row * 8) * 4
            code.move(n_actions, source, 1, target, width)


class CompiledNetwork(Actor):
    """Any other network, as a kernel. A head's weights are copied to its lane."""

    def __init__(self, kernel: NetworkKernel) -> None:
        self._kernel = kernel

    def room(self, trunk: np.ndarray) -> np.ndarray:
        return self._kernel.room()

    def write_arrival(self, code: Routine, room: Value, head: Value, lane: Value) -> None:
        self._kernel.write_arrival(code, room, head, lane)

    def write_step(
        self, code: Routine, room: Value, lanes: Lanes, head: Callable[[Value], Value]
    ) -> None:
        self._kernel.write_step(code, room, lanes)


def _layers(network: Network, is_shared: bool) -> Iterator[Layer]:
    assert isinstance(network, MLP)
    shapes, offset = list(network.kernel_shapes().values()), 0
    for number, (n_inputs, n_outputs) in enumerate(shapes, start=1):
        activation = network.final_activation if number == len(shapes) else network.activation
        yield Layer(n_inputs, n_outputs, activation, offset, is_shared)
        offset += (n_inputs + 1) * n_outputs
