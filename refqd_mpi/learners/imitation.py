"""ASCII-ME's Adam steps, which move a policy towards better actions and away from worse ones.

`Imitation.loss` is the method in JAX, for a GPU or any network. MLPs on CPUs use machine code.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.settings import Count, Fraction, NonNegative, Positive, Settings
from refqd_mpi.learners.adam import adam_init, adam_step
from refqd_mpi.learners.backpropagation import adam_scalars, descend, layers_of
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import Activation, Network
from refqd_mpi.simd.program import ONE, ZERO, Matrix, Programs, Writer, padded
from refqd_mpi.simd.routine import aligned

_BLOCK = 36
"""The steps that go through the network together, so that their activations stay in the cache.

A product's tiles have 6 or 12 rows, and 7 blocks hold the robots' 250 steps with little to spare.
"""


class ImitationSettings(Settings):
    """The paper's experiments' values. Its emitter's own defaults differ."""

    num_pg_training_steps: Count = 32
    policy_learning_rate: NonNegative = 3e-3
    action_sigma: Positive = 2.0
    min_kernel: Fraction = 0.8


class Target(NamedTuple):
    """An episode's live steps, and how much better each did than one parent's."""

    observations: Any
    """(steps, observation size)."""
    actions: Any
    """(steps, action size)."""
    advantages: Any
    """(steps,)."""

    def padded_to(self, length: int) -> "Target":
        """Return it in float32, with further steps whose advantage is 0 and so add no gradient."""
        longer = Target(*(np.zeros((length, *x.shape[1:]), np.float32) for x in self))
        for room, values in zip(longer, self, strict=True):
            room[: len(values)] = values
        return longer


class Imitation:
    """Trains copies of a network, each from a fresh Adam state and on a target of its own."""

    def __init__(self, settings: ImitationSettings, network: Network, episode_len: int) -> None:
        self._settings, self._network, self._episode_len = settings, network, episode_len
        self._together, self._call = jax.jit(self._descend_together), Programs().call
        self._has_machine_code = isinstance(network, MLP) and all(
            activation in _BACKWARD for activation in (network.activation, network.final_activation)
        )

    def children(self, parents: Any, targets: Sequence[Target]) -> Any:
        """Return the (n, weights) children of (n, weights) parents, on the default device."""
        if self._has_machine_code and jax.device_put(0).device.platform == "cpu":
            return np.stack(list(map(self._descend_in_place, np.asarray(parents), targets)))
        return self.children_in_jax(parents, targets)

    def children_in_jax(self, parents: Any, targets: Sequence[Target]) -> Array:
        """Return the same by XLA. All targets get the full length, so that it compiles once."""
        whole = (target.padded_to(self._episode_len) for target in targets)
        return self._together(parents, Target(*map(np.stack, zip(*whole, strict=True))))

    def loss(self, weights: Array, target: Target) -> Array:
        """Return what a child with these flat `weights` minimises."""
        network = self._network
        step = functools.partial(network.step, network.unflatten(weights))
        memory = jnp.zeros(network.memory_size)
        if network.memory_size:
            _, actions = jax.lax.scan(step, memory, target.observations)
        else:
            _, actions = jax.vmap(step, (None, 0))(memory, target.observations)
        kernel = self._kernel(jnp.square(actions - target.actions).sum(axis=1))
        floor = jnp.where(target.advantages < 0, self._settings.min_kernel, 0)
        clipped = jnp.where(kernel > floor, kernel, floor)
        return -(clipped * target.advantages).sum() / self._episode_len

    def _kernel(self, squared_distance: Array) -> Array:
        return jnp.exp(squared_distance * (-0.5 / self._settings.action_sigma**2))

    def _descend_together(self, parents: Array, targets: Target) -> Array:
        settings = self._settings

        def child(parent: Array, target: Target) -> Array:
            def step(_: Array, state: Any) -> Any:
                weights, moments = state
                gradient = jax.grad(self.loss)(weights, target)
                return adam_step(weights, moments, gradient, settings.policy_learning_rate)

            first = (parent, adam_init(parent))
            return jax.lax.fori_loop(0, settings.num_pg_training_steps, step, first)[0]

        return jax.vmap(child)(parents, targets)

    def _descend_in_place(self, parent: np.ndarray, target: Target) -> np.ndarray:
        table = aligned((4, padded(len(parent))))
        table[0, : len(parent)] = parent
        observations, actions, advantages = target.padded_to(self._rows(len(target.advantages)))
        given = (observations, actions, advantages[:, None])
        steps, rate = self._settings.num_pg_training_steps, self._settings.policy_learning_rate
        for scalars in adam_scalars(np.arange(steps), rate)[:, None]:
            self._call(self._write_step, table, scalars, *given)
        return table[0, : len(parent)]

    def _rows(self, steps: int) -> int:
        """Round up to whole blocks. Each count has a table of calls, so long ones share theirs."""
        blocks, most = -(-steps // _BLOCK), -(-self._episode_len // _BLOCK)
        unit = 1 << max(0, blocks.bit_length() - 4)
        return _BLOCK * min(blocks + -blocks % unit, most)

    def _write_step(self, code: Writer, table: Matrix, scalars: Matrix, *target: Matrix) -> None:
        """Record one Adam step on the whole episode.

        Unlike in a `backpropagation.Pass`, vectors run along a layer's units. With this many rows,
        it is cheaper to transpose the kernels once than the gradients in every block.
        """
        network, gradient = self._network, code.copy(ZERO, code.empty(1, table.shape[1]))
        assert isinstance(network, MLP)
        layers, sums = layers_of(network, table.rows(0)), layers_of(network, gradient)
        activations = [*[network.activation] * (len(layers) - 1), network.final_activation]
        transposed = [code.with_contiguous_rows(kernel.T) for kernel, _ in layers[1:]]
        ones = code.copy(ONE, code.empty(network.widths[-1], 1))
        for start in range(0, target[0].shape[0], _BLOCK):
            observations, actions, advantages = (x.rows(start, _BLOCK) for x in target)
            with code.temporaries():
                values = [observations]
                for (kernel, bias), activation in zip(layers, activations, strict=True):
                    values.append(code.map(activation, code.product(values[-1], kernel, bias)))
                errors = code.map(jnp.subtract, values[-1], actions)
                distances = code.product(code.map(jnp.square, errors), ones)
                pulls = code.map(self._pull, distances, advantages)
                behind = code.map(jnp.multiply, errors, pulls.repeated(*errors.shape))
                for i, (kernel, bias) in reversed(list(enumerate(sums))):
                    behind = code.map(_BACKWARD[activations[i]], values[i + 1], behind)
                    code.product(values[i].T, behind, kernel, out=kernel)
                    code.product(ONE.repeated(1, _BLOCK), behind, bias, out=bias)
                    if i:
                        behind = code.product(behind, transposed[i - 1])
        descend(code, table, gradient, scalars, tau=0)

    def _pull(self, squared_distance: Array, advantage: Array) -> Array:
        """Return the factor that turns an action's error into the loss's gradient there."""
        settings, kernel = self._settings, self._kernel(squared_distance)
        pull = kernel * advantage * (1 / (settings.action_sigma**2 * self._episode_len))
        return jnp.where((advantage < 0) & (kernel <= settings.min_kernel), 0, pull)


_BACKWARD: Mapping[Activation, Callable[[Array, Array], Array]] = {
    jnp.tanh: lambda output, behind: behind * (1 - output * output),
    jax.nn.relu: lambda output, behind: jnp.where(output > 0, behind, 0),
}
"""Each carries a gradient back through an activation, without computing that again."""
