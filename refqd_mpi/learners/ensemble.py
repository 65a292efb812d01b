"""An ensemble of networks that each predict a Gaussian.

Chua, Calandra, McAllister and Levine, "Deep Reinforcement Learning in a Handful of Trials using
Probabilistic Dynamics Models" (NeurIPS 2018).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.learners.adam import adam_init, adam_step
from refqd_mpi.policies.mlp import MLP
from refqd_mpi.policies.network import linear, orthogonal

_RATE, _BATCH, _BATCHES_A_CALL = 1e-3, 256, 8
_DECAYS = (2.5e-5, 5e-5, 7.5e-5, 7.5e-5, 1e-4)
_PATIENCE, _MOST_EPOCHS, _MOST_HELD_OUT = 5, 200, 5000
_BLOCK = 512


class Model(NamedTuple):
    """An ensemble's weights, how it standardises inputs, and the indices of its best members."""

    params: Any
    """`layers`, with the members first, and the log-variance's `upper` and `lower` bounds."""
    shift: Any
    scale: Any
    elites: Any


def bounded(log_variance: Array, upper: Array, lower: Array) -> Array:
    """Clip a log-variance softly between two learned bounds."""
    return lower + jax.nn.softplus(upper - jax.nn.softplus(upper - log_variance) - lower)


def uncertainty(means: Array, log_variances: Array) -> Array:
    """Map (members, batch, outputs) to the summed deviations of the members' mixture."""
    return jnp.sqrt(means.var(axis=0) + jnp.exp(log_variances).mean(axis=0) + 1e-12).sum(axis=-1)


def is_held_out(count: int) -> np.ndarray:
    """Return a (count,) mask of a tenth of the rows, the same ones in every fit.

    The golden ratio keeps the mask from falling in step with any episode length.
    """
    return np.arange(1, count + 1) * (math.sqrt(5) - 1) / 2 % 1 < 0.1


class Ensemble:
    """Fits several networks to resamples of the same data. The best ones are called elites."""

    def __init__(
        self, sizes: tuple[int, ...], n_members: int, n_elites: int, normalises: bool
    ) -> None:
        """`sizes` are the input's, the hidden layers' and the output's."""
        self.network = MLP((*sizes[:-1], 2 * sizes[-1]), jax.nn.relu, linear)
        self._n_members, self._n_elites, self._normalises = n_members, n_elites, normalises
        self._descend, self._predict = jax.jit(self._some_batches), jax.jit(self.predict)

    def init(self, rng: np.random.Generator) -> Model:
        """Return an untrained model, with orthogonal weights of its own for each member."""
        weights = np.zeros((self._n_members, self.network.n_weights), np.float32)
        for member in weights:
            for layer in self.network.unflatten(member).values():
                layer["kernel"][:] = math.sqrt(2) * orthogonal(layer["kernel"].shape, rng)
        inputs, outputs = (np.ones(self.network.sizes[i], np.float32) for i in (0, -1))
        bounds = {"upper": 0.5 * outputs[::2], "lower": -10 * outputs[::2]}
        params = {"layers": self.network.unflatten(weights), **bounds}
        return Model(params, 0 * inputs, inputs, np.arange(self._n_elites, dtype=np.int32))

    def predict(self, model: Model, inputs: Array) -> tuple[Array, Array]:
        """Return (members, batch, outputs) means and log-variances.

        `inputs` is (batch, inputs), or (members, batch, inputs) for a batch for each member.
        """
        params, inputs = model.params, (inputs - model.shift) / model.scale
        apply = jax.vmap(self.network.apply, (0, 0 if inputs.ndim == 3 else None))
        means, raw = jnp.split(apply(params["layers"], inputs), 2, axis=-1)
        return means, bounded(raw, params["upper"], params["lower"])

    def loss(self, model: Model, inputs: Array, targets: Array, used: Array) -> Array:
        """Return the negative log-likelihood of each member's batch, over the `used` rows."""
        means, log_variances = self.predict(model, inputs)
        variances = jnp.maximum(jnp.exp(log_variances), 1e-6)
        each = (jnp.log(variances) + jnp.square(means - targets) / variances) / 2
        bounds = 0.01 * (model.params["upper"].sum() - model.params["lower"].sum())
        return (each.mean(axis=(0, 2)) * used).sum() / used.sum() + bounds

    def fit(
        self, model: Model, inputs: np.ndarray, targets: np.ndarray, rng: np.random.Generator
    ) -> tuple[Model, float]:
        """Train until no member improves. Return the model and its elites' mean squared error."""
        if self._normalises:
            deviation = inputs.std(axis=0)
            model = model._replace(
                shift=inputs.mean(axis=0),
                scale=np.where(deviation < 1e-12, np.float32(1), deviation),
            )
        held_out = is_held_out(len(inputs))
        rows = np.flatnonzero(~held_out)
        checks = np.flatnonzero(held_out)[-_MOST_HELD_OUT:] if held_out.any() else rows
        resamples = rng.choice(rows, (self._n_members, len(rows)))
        adam, best_errors, stale = adam_init(model.params), np.full(self._n_members, np.inf), 0
        for _ in range(_MOST_EPOCHS):
            order, size = rng.permuted(resamples, axis=1), _BATCH * _BATCHES_A_CALL
            for start in range(0, len(rows), size):
                taken = order[:, np.arange(start, start + size).clip(max=len(rows) - 1)]
                count = np.int32(min(size, len(rows) - start))
                model, adam = self._descend(model, adam, inputs[taken], targets[taken], count)
            predicted, _ = self._in_blocks(model, inputs[checks])
            errors = np.square(predicted - targets[checks]).mean(axis=(1, 2))
            improved = errors < 0.99 * best_errors
            best_errors[improved] = errors[improved]
            stale = 0 if improved.any() else stale + 1
            if stale == _PATIENCE:
                break
        elites = np.argsort(errors, kind="stable")[: self._n_elites].astype(np.int32)
        return model._replace(elites=elites), float(errors[elites].mean())

    def mixture(self, model: Model, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (batch, outputs) mean and deviation of a draw from a random elite."""
        means, log_variances = (x[np.asarray(model.elites)] for x in self._in_blocks(model, inputs))
        return means.mean(axis=0), np.sqrt(means.var(axis=0) + np.exp(log_variances).mean(axis=0))

    def _in_blocks(self, model: Model, inputs: np.ndarray) -> list[np.ndarray]:
        """Like `predict`, with one compilation for any number of rows."""
        padded = np.pad(inputs, ((0, -len(inputs) % _BLOCK), (0, 0)))
        blocks = padded.reshape(-1, _BLOCK, inputs.shape[1])
        parts = zip(*(self._predict(model, block) for block in blocks), strict=True)
        return [np.concatenate(part, axis=1)[:, : len(inputs)] for part in parts]

    def _some_batches(
        self, model: Model, adam: Any, inputs: Array, targets: Array, count: Array
    ) -> tuple[Model, Any]:
        def step(number: Array, carry: Any) -> Any:
            (params, adam), start = carry, number * _BATCH
            batch = [jax.lax.dynamic_slice_in_dim(x, start, _BATCH, 1) for x in (inputs, targets)]
            used = start + jnp.arange(_BATCH) < count
            gradient = jax.grad(
                lambda p: self.loss(model._replace(params=p), batch[0], batch[1], used)
            )(params)
            for depth, name in enumerate(self.network.kernel_shapes()):
                decay, layer = _DECAYS[min(depth, len(_DECAYS) - 1)], gradient["layers"][name]
                layer |= {
                    part: layer[part] + decay * params["layers"][name][part] for part in layer
                }
            return adam_step(params, adam, gradient, _RATE)

        params, adam = jax.lax.fori_loop(0, -(-count // _BATCH), step, (model.params, adam))
        return model._replace(params=params), adam
