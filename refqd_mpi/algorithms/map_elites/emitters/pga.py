"""`emitter=PGA-ME` and `Ref-PGA-ME`: gradient children, the greedy head and genetic children.

Nilsson and Cully, "Policy Gradient Assisted MAP-Elites" (GECCO 2021). RefQD's version differs
in that the learner also trains a trunk which all policies share.
"""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from refqd_mpi.algorithms.map_elites.archive import Archive
from refqd_mpi.algorithms.map_elites.emitters.base import Emitter
from refqd_mpi.algorithms.map_elites.emitters.genetic import GeneticEmitter, GeneticSettings
from refqd_mpi.algorithms.map_elites.emitters.gradient_mutation import gradient_mutation
from refqd_mpi.algorithms.map_elites.operators import from_context
from refqd_mpi.common import randomness
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.settings import Count, Fraction, NonNegative
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Brood, Operator
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.learners.td3 import TD3, TD3State, TrunkSettings
from refqd_mpi.learners.td3_losses import TD3Losses, TD3Settings
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import TaskSpec


class GradientSettings(TD3Settings, GeneticSettings):
    needs_continuous_actions: ClassVar[bool] = True

    proportion_mutation_ga: Fraction = 0.5
    num_pg_training_steps: Count = 100

    @property
    def n_genetic(self) -> int:
        return math.floor(self.proportion_mutation_ga * self.env_batch_size + 1e-9)

    @model_validator(mode="after")
    def _room_for_the_greedy_head(self) -> Self:
        if self.n_genetic == self.env_batch_size:
            raise ValueError(
                "emitter.proportion_mutation_ga must be below 1, to leave room for the greedy "
                "policy; for genetic children only, use emitter=ME"
            )
        return self


class PGASettings(GradientSettings):
    policy_learning_rate: NonNegative = 1e-3

    def build(self, spec: TaskSpec, policy: Policy, seed: int) -> Emitter:
        learner = TD3(TD3Losses(policy, self), trunk=None)
        return PGAEmitter(self, spec, learner, self.policy_learning_rate, seed)


class RefPGASettings(TrunkSettings, GradientSettings):
    shares_trunk: ClassVar[bool] = True

    decision_learning_rate: NonNegative = 1e-3
    save_emitted_representation_params: bool = True

    @property
    def measures_with_newest_trunk(self) -> bool:
        return not self.save_emitted_representation_params

    def build(self, spec: TaskSpec, policy: Policy, seed: int) -> Emitter:
        learner = TD3(TD3Losses(policy, self), trunk=self)
        return PGAEmitter(self, spec, learner, self.decision_learning_rate, seed)


class PGAState(NamedTuple):
    learner: TD3State
    buffer: ReplayBuffer


class PGAEmitter:
    learns = True

    def __init__(
        self,
        settings: GradientSettings,
        spec: TaskSpec,
        learner: TD3,
        mutation_rate: float,
        seed: int,
    ) -> None:
        self._settings, self._learner, self._seed = settings, learner, seed
        self._losses = learner.losses
        self._transition = transition_dtype(spec)
        self._genetic = GeneticEmitter(settings, settings.n_genetic, seed)
        self.operators: Mapping[str, Operator] = {
            "gradient": gradient_mutation(learner.losses, mutation_rate),
            "greedy": from_context("greedy"),
            **self._genetic.operators,
        }

    def memory_needs(self, n_cells: int) -> list[Need]:
        settings, losses = self._settings, self._losses
        buffer = settings.replay_buffer_size * self._transition.itemsize
        rows = settings.num_pg_training_steps * settings.batch_size
        mutation = rows * 3 * sum(losses.policy.trunk.sizes) + 3 * losses.critic.n_weights
        return [
            Need(
                "the replay buffer and its copy while resuming",
                2 * buffer,
                "root",
                "emitter.replay_buffer_size",
            ),
            Need(
                "gradient mutation",
                FLOAT * mutation,
                "rank",
                "emitter.num_pg_training_steps, emitter.batch_size or the layer sizes",
            ),
            *self._learner.memory_needs(n_cells),
        ]

    def init(self, first_child: np.ndarray) -> PGAState:
        learner = self._learner.init(first_child, randomness.generator(self._seed, "learner"))
        return PGAState(learner, ReplayBuffer(self._settings.replay_buffer_size, self._transition))

    def trunk(self, state: PGAState) -> np.ndarray:
        return self._losses.policy.trunk.flatten(state.learner.trunk.params)

    def ask(self, state: PGAState, archive: Archive, generation: int) -> tuple[list[Brood], Arrays]:
        settings, rng = self._settings, randomness.generator(self._seed, "mutation", generation)
        n_gradient = settings.env_batch_size - settings.n_genetic - 1
        broods = [
            Brood("gradient", archive.sample(rng, (n_gradient, 1))),
            Brood.without_parents("greedy", 1),
            self._genetic.brood(archive, generation),
        ]
        minibatches = state.buffer.sample(
            rng, (settings.num_pg_training_steps, settings.batch_size)
        )
        return broods, {
            "greedy": self._losses.policy.head.flatten(state.learner.greedy.params),
            "critic": self._losses.critic.flatten(state.learner.critics.params[0]),
            "mutation_observations": minibatches.observation,
        }

    def remember(self, state: PGAState, episodes: Sequence[np.ndarray]) -> PGAState:
        state.buffer.append(episodes)
        return state

    def train(
        self, state: PGAState, archive: Archive, evaluator: Evaluator, generation: int
    ) -> PGAState:
        if len(state.buffer) == 0:
            return state
        rng = randomness.generator(self._seed, "training", generation)
        learner = self._learner.train(
            *state, evaluator.genotypes, archive.slots[:, 0], rng, evaluator.spare_cores
        )
        return state._replace(learner=learner)

    def save(self, state: PGAState) -> dict[str, np.ndarray]:
        return {**to_arrays("learner", state.learner), **state.buffer.save("buffer")}

    def restore(self, arrays: Arrays) -> PGAState:
        state = self.init(np.zeros(self._losses.policy.head.n_weights, np.float32))
        state.buffer.restore("buffer", arrays)
        return state._replace(learner=from_arrays("learner", state.learner, arrays))
