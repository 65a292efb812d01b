"""An MLP's passes and its Adam steps, as parts of a `simd.program`.

A minibatch is a (values, minibatch) matrix here, so that vectors run along the minibatch and the
weights are read where they lie.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.learners.adam import BETAS, EPSILON, Trained
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Activation, LayeredNetwork, linear
from refqd_mpi.simd.program import ONE, Matrix, Writer, padded
from refqd_mpi.simd.routine import aligned

PARAMS, TARGET = slice(0, 1), slice(1, 2)
"""Rows of a network's table. Adam's two moments follow."""


def as_table(network: LayeredNetwork, trained: Trained) -> np.ndarray:
    """Return a network in training as (4, padded weights), without Adam's count."""
    table = aligned((4, padded(network.n_weights)))
    parts = (trained.params, trained.target, trained.adam.mu, trained.adam.nu)
    table[:, : network.n_weights] = [network.flatten(part) for part in parts]
    return table


def from_table(network: LayeredNetwork, table: np.ndarray, like: Trained, steps: int) -> Trained:
    """Undo `as_table`, for a network that has taken so many `steps` since it was `like`."""
    params, target, mu, nu = map(network.unflatten, table)
    count = np.asarray(like.adam.count + steps, np.int32)
    return Trained(params, target, like.adam._replace(count=count, mu=mu, nu=nu))


def adam_scalars(steps_before: Any, rate: Any) -> np.ndarray:
    """Return the (..., 2) rate and second moment's scale of a step, with their bias corrections."""
    first, second = (1 - np.float64(np.float32(beta)) ** (steps_before + 1) for beta in BETAS)
    return np.stack([rate / first, 1 / second], axis=-1).astype(np.float32)


def descend(code: Writer, table: Matrix, gradient: Matrix, scalars: Matrix, tau: float) -> None:
    """Take an Adam step, given (1, 2) `adam_scalars`, and move the target by a fraction `tau`."""
    code.update(_adam(tau), table, gradient, scalars.part(0, 1, 1), scalars.part(1, 1, 1))


def follow(code: Writer, table: Matrix, tau: float) -> None:
    """Move the target alone."""
    code.update(_polyak(tau), table.rows(1), table.rows(0))


class Pass:
    """A forward pass, which keeps what the backward pass needs."""

    def __init__(
        self,
        code: Writer,
        network: MLP,
        weights: Matrix,
        inputs: Matrix,
        earlier: Matrix | None = None,
        kept: Matrix | None = None,
    ) -> None:
        """`weights` is a row of flat weights.

        Args:
            earlier: if the `inputs` are only the network's last ones, the others' `first_sums`.
            kept: what `keep` gave for the same pass in another program, to compute nothing again.
        """
        self._code, self._network = code, network
        self._layers = layers_of(network, weights)
        self._inputs, self._sums, self.output = list[Matrix](), list[Matrix](), inputs
        for i, (_, bias) in enumerate(self._layers):
            self._inputs.append(self.output)
            if kept:
                start, width = 2 * sum(network.widths[1 : i + 1]), network.widths[i + 1]
                sums, self.output = kept.rows(start, width), kept.rows(start + width, width)
            else:
                initial = earlier if earlier and i == 0 else bias.T
                sums, activation = (
                    code.product(self._kernel(i).T, self.output, initial),
                    self._activation(i),
                )
                self.output = sums if activation is linear else code.map(activation, sums)
            self._sums.append(sums)

    def keep(self) -> Matrix:
        """Return each layer's sums and outputs, one below another. The `output` is last."""
        layers = zip(self._sums, [*self._inputs[1:], self.output], strict=False)
        return self._code.stack([part for layer in layers for part in layer] or [self.output])

    def to_first_sums(self, behind: Matrix, gradient: Matrix | None = None) -> Matrix:
        """Carry the gradient at the output back to the first layer's sums.

        On the way, write that of the weights into the flat `gradient`, if there is one.
        """
        code = self._code
        for i in reversed(range(len(self._layers))):
            if (activation := self._activation(i)) is not linear:
                behind = code.map(_backward(activation), self._sums[i], behind)
            if gradient:
                kernel, bias = layers_of(self._network, gradient)[i]
                by_row = code.with_contiguous_rows(behind.T)
                code.product(self._inputs[i], by_row, out=kernel)
                code.product(ONE.repeated(1, by_row.shape[0]), by_row, out=bias)
            if i:
                behind = code.product(self._kernel(i), behind)
        return behind

    def to_inputs(self, at_first_sums: Matrix) -> Matrix:
        """Carry a gradient on from there to the inputs."""
        return self._code.product(self._kernel(0), at_first_sums)

    def _kernel(self, layer: int) -> Matrix:
        kernel, count = self._layers[layer][0], self._inputs[layer].shape[0]
        return kernel.rows(kernel.shape[0] - count, count)

    def _activation(self, layer: int) -> Activation:
        is_last = layer == len(self._layers) - 1
        return self._network.final_activation if is_last else self._network.activation


def first_sums(code: Writer, network: MLP, weights: Matrix, inputs: Matrix) -> Matrix:
    """Return what the bias and the network's first `inputs` add to its first layer's sums."""
    kernel, bias = layers_of(network, weights)[0]
    return code.product(kernel.rows(0, inputs.shape[0]).T, inputs, bias.T)


def layers_of(network: MLP, weights: Matrix) -> Sequence[tuple[Matrix, Matrix]]:
    """Return each layer's (inputs, outputs) kernel and (1, outputs) bias in a row of weights."""
    layers, start = [], 0
    for n_inputs, n_outputs in network.kernel_shapes().values():
        both = weights.part(start, n_inputs + 1, n_outputs)
        layers.append((both.rows(0, n_inputs), both.rows(n_inputs)))
        start += (n_inputs + 1) * n_outputs
    return layers


@functools.cache
def _backward(activation: Activation) -> Callable[[Array, Array], Array]:
    return lambda sums, behind: jax.vjp(activation, sums)[1](behind)[0]


@functools.cache
def _polyak(tau: float) -> Callable[[Array, Array], Array]:
    return lambda target, weight: tau * weight + (1 - tau) * target


@functools.cache
def _adam(tau: float) -> Callable[..., tuple[Array, ...]]:
    def step(*values: Array) -> tuple[Array, ...]:
        weight, target, mu, nu, gradient, rate, scale = values
        mu = (1 - BETAS[0]) * gradient + BETAS[0] * mu
        nu = (1 - BETAS[1]) * gradient**2 + BETAS[1] * nu
        weight -= rate * mu / (jnp.sqrt(scale * nu) + EPSILON)
        return weight, _polyak(tau)(target, weight), mu, nu

    return step
