"""Imagined steps, from a model that is fitted to the real ones.

Sutton, "Dyna, an Integrated Architecture for Learning, Planning, and Reacting" (1991).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.algorithms.gpi.learner import Preferences, Transitions
from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.learners.ensemble import Ensemble, Model, uncertainty
from refqd_mpi.policies.conditioned import ConditionedQ, PreferenceAgent
from refqd_mpi.tasks.terminations import Termination

_BLOCK = 512


class Dyna:
    """A model of the environment, which predicts the reward and the observation's change.

    Without a `termination` it also predicts the done flag, as a last output.
    """

    def __init__(
        self, q: ConditionedQ, termination: Termination | None, settings: GPISettings
    ) -> None:
        self._agent = PreferenceAgent(q, settings.num_nets, use_gpi=True)
        self._termination = termination
        size = q.widths[0] - q.n_objectives
        outputs = q.n_objectives + size + (termination is None)
        self.ensemble = Ensemble(
            (size + q.n_actions, *settings.dynamics_net_arch, outputs),
            settings.dynamics_ensemble_size,
            settings.dynamics_num_elites,
            settings.dynamics_normalize_inputs,
        )
        self._step = jax.jit(self._predicted)

    def fit(self, model: Model, real: Transitions, rng: np.random.Generator) -> tuple[Model, float]:
        """Fit the model to the real steps. Return it and its mean squared error."""
        targets = [real.reward, real.next_observation - real.observation]
        targets += [real.done[:, None]] * (self._termination is None)
        inputs = self._inputs(real.observation, real.action)
        return self.ensemble.fit(model, inputs, np.hstack(targets), rng)

    def expect(
        self, model: Model, observations: np.ndarray, actions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (n, objectives + size) mean and deviation of the reward and the next state."""
        means, deviations = self.ensemble.mixture(model, self._inputs(observations, actions))
        m, size = self._agent.network.n_objectives, observations.shape[1]
        means[:, m : m + size] += observations
        return means[:, : m + size], deviations[:, : m + size]

    def imagine(
        self,
        model: Model,
        nets: Any,
        preferences: Preferences,
        starts: np.ndarray,
        length: int,
        limit: float,
        rng: np.random.Generator,
    ) -> Transitions:
        """Act greedily from (n, size) `starts`; return the steps of uncertainty below `limit`."""
        kept, observations, m = [], starts, self._agent.network.n_objectives
        for _ in range(length):
            count, size = observations.shape
            blocks = np.resize(observations, (-(-count // _BLOCK), _BLOCK, size))
            seeds = rng.integers(2**32, size=len(blocks), dtype=np.uint32)
            parts = [
                self._step(model, nets, preferences, *pair)
                for pair in zip(blocks, seeds, strict=True)
            ]
            actions, outputs, flags, uncertainties = (
                np.concatenate(x)[:count] for x in zip(*parts, strict=True)
            )
            later = observations + outputs[:, m : m + size]
            done = self._termination(observations, later) if self._termination else flags > 0.5
            steps = Transitions(
                observations, actions, outputs[:, :m], later, done.astype(np.float32)
            )
            kept.append(steps.at(uncertainties < limit))
            if not len(observations := later[~done]):
                break
        return Transitions(*map(np.concatenate, zip(*kept, strict=True)))

    def _inputs(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        one_hot = np.eye(self._agent.network.n_actions, dtype=np.float32)[actions]
        return np.hstack([observations, one_hot])

    def _predicted(
        self, model: Model, nets: Any, preferences: Preferences, observations: Array, seed: Array
    ) -> tuple[Array, ...]:
        """Return the actions, a sample of the outputs, the last one's mean, and the uncertainty."""
        utilities = self._agent.utilities(
            nets, preferences.support, preferences.current, observations, seed
        )
        actions = utilities.argmax(axis=1)
        inputs = jnp.hstack([observations, jax.nn.one_hot(actions, utilities.shape[1])])
        means, log_variances = self.ensemble.predict(model, inputs)
        first, second = jax.random.split(jax.random.key(seed))
        chosen = (jax.random.choice(first, model.elites, (_BLOCK,)), jnp.arange(_BLOCK))
        spread = jnp.exp(log_variances[chosen] / 2) * jax.random.normal(second, means.shape[1:])
        mean = means[chosen]
        return actions, mean + spread, mean[:, -1], uncertainty(means, log_variances)
