"""Parameters with their optimiser state and their target copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

BETAS, EPSILON = (0.9, 0.999), 1e-8
_ADAM = optax.scale_by_adam(*BETAS, EPSILON)


def adam_init(params: Any) -> Any:
    """Return Adam's first state, in NumPy. Optax's `init` would compile for every shape."""
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), params)
    return optax.ScaleByAdamState(count=np.zeros((), np.int32), mu=zeros, nu=zeros)


def adam_step(params: Any, moments: Any, gradient: Any, rate: float | Array) -> tuple[Any, Any]:
    """Return the parameters and Adam's moments after one step at the learning rate `rate`."""
    direction, moments = _ADAM.update(gradient, moments)
    return optax.tree.add_scale(params, -rate, direction), moments


class Trained(NamedTuple):
    """A network in training: its parameters, their target copy and Adam's state."""

    params: Any
    target: Any
    adam: Any

    @staticmethod
    def start(params: Any) -> "Trained":
        """Return the state before any training, in which the target equals the parameters."""
        return Trained(params, params, adam_init(params))

    @staticmethod
    def stack(networks: Sequence["Trained"]) -> "Trained":
        """Return networks that have taken equally many steps as one, whose parts are tuples."""
        params, targets, adams = zip(*networks, strict=True)
        counts, mu, nu = zip(*adams, strict=True)
        return Trained(params, targets, optax.ScaleByAdamState(counts[0], mu, nu))

    def unstack(self) -> list["Trained"]:
        """Undo `stack`."""
        count, mu, nu = self.adam
        parts = zip(self.params, self.target, mu, nu, strict=True)
        return [Trained(*part[:2], optax.ScaleByAdamState(count, *part[2:])) for part in parts]

    def descend(self, gradient: Any, rate: float | Array) -> "Trained":
        """Take one Adam step at the learning rate `rate`. The target does not change."""
        params, adam = adam_step(self.params, self.adam, gradient, rate)
        return self._replace(params=params, adam=adam)

    def follow(self, tau: float) -> "Trained":
        """Move the target a fraction `tau` of the way to the parameters."""
        return self._replace(target=optax.incremental_update(self.params, self.target, tau))

    def copy_target(self, due: Array) -> "Trained":
        """Make the target the parameters, if `due`."""
        target = jax.tree.map(lambda new, old: jnp.where(due, new, old), self.params, self.target)
        return self._replace(target=target)
