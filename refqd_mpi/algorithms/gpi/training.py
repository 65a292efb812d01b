"""Rank 0's steps in the environment, and all that it learns from them."""

import logging
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from refqd_mpi.algorithms.gpi.dyna import Dyna
from refqd_mpi.algorithms.gpi.learner import GPILearner, GPILearnerState, Preferences, Transitions
from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.common import randomness
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays
from refqd_mpi.learners.ensemble import Model
from refqd_mpi.policies.conditioned import PreferenceAgent, padded_support
from refqd_mpi.tasks.base import Environments, HostTask

log = logging.getLogger(__name__)
_ONLY_ENV = np.zeros(1, int)
_COUNTS = ("steps", "n_real", "n_imagined", "episodes", "failures", "loss", "model_error")


@dataclass
class TrainerState:
    """All that training has reached. It changes in place, as its buffers are too large to copy."""

    learnt: GPILearnerState
    real: Transitions
    imagined: Transitions
    model: Model | None
    support: np.ndarray
    weight: np.ndarray
    """The preference that it acts for."""
    steps: int = 0
    n_real: int = 0
    n_imagined: int = 0
    """These two count all steps that were ever stored, also those since overwritten."""
    episodes: int = 0
    failures: int = 0
    loss: float = np.nan
    model_error: float = np.nan
    actions: list[int] = field(default_factory=list)
    """The episode's actions so far. Not every environment can be saved, but they restore it."""
    env: Environments | None = None
    observation: Any = None


class Trainer:
    """Acts in one environment, and trains the Q-networks and the model on its steps."""

    def __init__(
        self, settings: GPISettings, task: HostTask, agent: PreferenceAgent, seed: int
    ) -> None:
        self._settings, self._task, self._agent, self._seed = settings, task, agent, seed
        self._learner = GPILearner(agent.network, settings)
        self._utilities = jax.jit(agent.utilities)
        self.dyna = Dyna(agent.network, task.termination(), settings) if settings.dyna else None

    def init(self) -> TrainerState:
        """Return random networks and empty buffers, with the first objective as the preference."""
        settings, q = self._settings, self._agent.network
        rng, units = randomness.generator(self._seed, "networks"), np.eye(q.n_objectives)
        nets = [q.unflatten(q.init(rng)) for _ in range(settings.num_nets)]
        return TrainerState(
            learnt=self._learner.start(nets, settings.buffer_size),
            real=_on_device(Transitions.blank(settings.buffer_size, q)),
            imagined=_on_device(
                Transitions.blank(settings.dynamics_buffer_size * settings.dyna, q)
            ),
            model=self.dyna.ensemble.init(rng) if self.dyna else None,
            support=units,
            weight=units[0],
        )

    def begin(
        self, state: TrainerState, support: np.ndarray, weight: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Turn to an (objectives,) preference and its (n, objectives) support, in a new episode."""
        state.support, state.weight = support, weight
        if self._settings.per and (count := min(state.n_real, self._settings.buffer_size)):
            state.learnt = self._learner.reprioritise(
                state.learnt, state.real, count, _preferences_of(state), rng
            )
        self._next_episode(state)

    def step(self, state: TrainerState, rng: np.random.Generator, timed: Stopwatch) -> None:
        """Take one step in the environment, and then do the training that is due."""
        settings, preferences = self._settings, _preferences_of(state)
        state.steps += 1
        with timed("act_time"):
            if state.env is None:
                self._reopen(state)
            ended = self._act(state, preferences, rng)
        if state.steps >= settings.learning_starts and state.n_real:
            if self.dyna:
                with timed("model_time"):
                    self._plan(self.dyna, state, preferences, rng)
            with timed("train_time"):
                n_imagined = min(state.n_imagined, settings.dynamics_buffer_size)
                state.learnt, loss = self._learner.train(
                    state.learnt,
                    state.real,
                    state.imagined if n_imagined else None,
                    np.int32(n_imagined),
                    preferences,
                    np.int32(
                        settings.gradient_updates if state.steps >= settings.warmup_steps else 1
                    ),
                    state.steps % settings.target_net_update_freq == 0,
                    np.float32(settings.rate(state.steps)),
                    _seed_from(rng),
                )
                state.loss = float(loss)
        if ended:
            with timed("act_time"):
                self._next_episode(state)
            if settings.weight_selection_algo == "gpi-ls":
                state.weight = rng.choice(state.support)

    def save(self, state: TrainerState) -> dict[str, np.ndarray]:
        """Return the state's arrays, with only the filled part of each buffer."""
        return {
            **to_arrays("learnt", state.learnt),
            **to_arrays("model", state.model),
            **to_arrays("real", jax.device_get(state.real).at(slice(state.n_real))),
            **to_arrays("imagined", jax.device_get(state.imagined).at(slice(state.n_imagined))),
            **{name: np.array(getattr(state, name)) for name in (*_COUNTS, "support", "weight")},
            "actions": np.array(state.actions, np.int32),
            "observation": np.array(() if state.observation is None else state.observation),
        }

    def restore(self, arrays: Arrays) -> TrainerState:
        """Return the state that `save` stored, replaying the episode that was under way."""
        state = self.init()
        state.learnt = _on_device(from_arrays("learnt", state.learnt, arrays))
        state.model = from_arrays("model", state.model, arrays)
        for name in ("real", "imagined"):
            rows = Transitions.blank(len(getattr(state, name).done), self._agent.network)
            for part, array in rows._asdict().items():
                array[: len(arrays[f"{name}/{part}"])] = arrays[f"{name}/{part}"]
            setattr(state, name, _on_device(rows))
        for name in _COUNTS:
            setattr(state, name, arrays[name].item())
        state.support, state.weight = np.array(arrays["support"]), np.array(arrays["weight"])
        if state.episodes:
            state.actions, state.observation = arrays["actions"].tolist(), arrays["observation"]
            self._reopen(state)
        return state

    def release_env(self, state: TrainerState) -> None:
        """Close the environment until the next step, if no other can be open beside it."""
        if state.env and not self._task.side_by_side:
            state.env.close()
            state.env = None

    def _reopen(self, state: TrainerState) -> None:
        expected = state.observation
        self._replay(state, state.actions)
        if not np.array_equal(state.observation, expected, equal_nan=True):
            log.warning(
                "%s does not repeat itself from a seed, so from here the bits differ from an "
                "unbroken run's",
                self._task.name,
                extra={"once": True},
            )
            self._next_episode(state)

    def _next_episode(self, state: TrainerState) -> None:
        state.episodes += 1
        self._replay(state, [])

    def _replay(self, state: TrainerState, actions: list[int]) -> None:
        if state.env:
            state.env.close()
        state.env = self._task.environments(
            randomness.key(self._seed, "episode", state.episodes)[None], 1
        )
        (state.observation,), state.actions = state.env.reset(), actions
        for action in actions:
            (state.observation,), *_ = state.env.step(_ONLY_ENV, self._agent.as_played([action]))

    def _act(self, state: TrainerState, preferences: Preferences, rng: np.random.Generator) -> bool:
        """Take and store one step; return whether the episode is over."""
        assert state.env is not None
        settings, learnt, before = self._settings, state.learnt, state.observation
        if state.steps < settings.learning_starts or rng.random() < settings.epsilon(state.steps):
            action = rng.integers(self._agent.network.n_actions)
        else:
            inputs = (preferences.support, preferences.current, before[None], _seed_from(rng))
            action = np.asarray(self._utilities(learnt.nets.params, *inputs)).argmax()
        state.actions.append(int(action))
        (state.observation,), (reward,), (done,), (cut,) = state.env.step(
            _ONLY_ENV, self._agent.as_played([action])
        )
        if not all(np.isfinite(x).all() for x in (before, state.observation, reward)):
            state.failures += 1
            return True
        step = Transitions(
            before, np.int32(action), reward.astype("f4"), state.observation, np.float32(done)
        )
        position, state.n_real = np.int32(state.n_real % settings.buffer_size), state.n_real + 1
        state.real, tree = self._learner.store(
            state.real, learnt.tree, learnt.highest_priority, position, step
        )
        state.learnt = learnt._replace(tree=tree)
        return bool(done or cut or len(state.actions) >= self._task.episode_len)

    def _plan(
        self, dyna: Dyna, state: TrainerState, preferences: Preferences, rng: np.random.Generator
    ) -> None:
        settings = self._settings
        assert state.model is not None
        if state.steps % settings.dynamics_train_freq == 0:
            real = jax.device_get(state.real).at(slice(state.n_real))
            state.model, state.model_error = dyna.fit(state.model, real, rng)
        is_due = state.steps % settings.dynamics_rollout_freq == 0
        is_early = state.steps < settings.dynamics_rollout_starts or np.isnan(state.model_error)
        if is_early or not is_due:
            return
        count, capacity = settings.dynamics_rollout_batch_size, settings.dynamics_buffer_size
        starts = np.asarray(self._learner.sample(state.learnt.tree, _seed_from(rng), count))
        new = dyna.imagine(
            state.model,
            state.learnt.nets.params,
            preferences,
            np.asarray(state.real.observation)[starts],
            settings.dynamics_rollout_len,
            settings.dynamics_uncertainty_threshold,
            rng,
        ).at(slice(-capacity, None))
        rows = Transitions(*map(np.array, state.imagined))
        positions = state.n_imagined + np.arange(len(new.done))
        for old, fresh in zip(rows, new, strict=True):
            old[positions % capacity] = fresh
        state.imagined, state.n_imagined = _on_device(rows), state.n_imagined + len(positions)


def _preferences_of(state: TrainerState) -> Preferences:
    weight, support = state.weight.astype("f4"), state.support
    arrays: Any = (weight, padded_support(support), np.int32(len(support)))
    return Preferences(*arrays)


def _seed_from(rng: np.random.Generator) -> Any:
    return rng.integers(2**32, dtype=np.uint32)


def _on_device(tree: Any) -> Any:
    """Copy arrays to the device. Memory that JAX shares with NumPy cannot be reused in place."""
    return jax.tree.map(lambda x: jax.device_put(x, may_alias=False), tree)
