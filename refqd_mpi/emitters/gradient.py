"""The emitter of gradient mutations and a learner's greedy policy, mixed with genetic children.

Nilsson and Cully, "Policy Gradient Assisted MAP-Elites" (GECCO 2021). RefQD's versions differ
in that the learner also trains a trunk which all policies share.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np
from jax import Array
from pydantic import model_validator

from refqd_mpi.archives.base import Archive
from refqd_mpi.common.accelerator import MOST_BYTES_A_CALL, Accelerator, Work
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.settings import Fraction, NonNegative, share_of
from refqd_mpi.common.trees import Arrays, from_arrays, to_arrays
from refqd_mpi.emitters.base import Batch, Emitter, Feedback, Footprint
from refqd_mpi.emitters.genetic import GeneticEmitter, GeneticSettings
from refqd_mpi.emitters.mixture import Mixture, Part
from refqd_mpi.emitters.operators import from_context
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Offspring, Operator
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.base import Learner, LearnerSettings, flat_weights
from refqd_mpi.learners.device_replay import DeviceReplayBuffer
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.learners.trunk import Elites, TrunkSettings
from refqd_mpi.policies.network import Trainable
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import TaskSpec

_COPIES = 5
"""Of a network in training: its weights, their target and gradient, and Adam's two moments."""


class GradientSettings(LearnerSettings, GeneticSettings):
    """What the PGA, DQN and DCRL presets share."""

    proportion_mutation_ga: Fraction = 0.5

    @property
    def n_genetic(self) -> int:
        """The children of a batch that iso-line variation makes."""
        return share_of(self.env_batch_size, self.proportion_mutation_ga)

    @property
    def has_greedy_child(self) -> bool:
        """Whether one child of each batch is the learner's own policy."""
        return True

    def trainable(self, policy: Policy) -> Policy[Trainable]:
        """Return the policy, or raise a `Refusal` if a learner cannot train it."""
        if policy.head.memory_size or not isinstance(policy.head, Trainable):
            raise Refusal(
                f"emitter={self.name} learns from single transitions, so it needs a network that "
                "has no memory; use emitter=ME or, for gradients through an episode, ASCII-ME"
            )
        self.require_gradients(policy)
        return policy

    def with_genetic_children(self, emitter: "GradientEmitter") -> Mixture:
        """Return the preset's whole emitter, given the part that uses gradients."""
        return Mixture([Part(emitter), Part(GeneticEmitter(self, self.n_genetic))])

    @model_validator(mode="after")
    def _room_for_the_greedy_head(self) -> Self:
        if self.has_greedy_child and self.n_genetic == self.env_batch_size:
            raise ValueError(
                "emitter.proportion_mutation_ga must be below 1, to leave room for the greedy "
                "policy; for genetic children only, use emitter=ME"
            )
        return self


class SharingSettings(TrunkSettings, GradientSettings):
    """What RefQD's presets add: the learner also trains a trunk that all policies share."""

    shares_trunk: ClassVar[bool] = True
    network_kind: ClassVar[str] = "Share"

    decision_learning_rate: NonNegative = 1e-3
    save_emitted_representation_params: bool = True

    @property
    def measures_with_newest_trunk(self) -> bool:
        return not self.save_emitted_representation_params


class Mutation(Protocol):
    """Adam steps on a head alone, from a fresh state, with the same minibatches for all."""

    operator: Operator
    memory_need: Need
    context_bytes: int
    work: Work
    """For one child."""

    def context(self, learner: Any, buffer: ReplayBuffer, rng: np.random.Generator) -> Arrays:
        """Return what the operator reads, given the learner's state."""


def mutate_together(child: Callable[..., Array], parents: Array, *each: Array) -> Array:
    """`vmap` a mutation over (n, weights) parents, as many at a time as suits a GPU's memory."""
    size = max(1, MOST_BYTES_A_CALL // (_COPIES * FLOAT * parents.shape[1]))
    if len(parents) <= size:
        return jax.vmap(child)(parents, *each)
    return jax.lax.map(lambda row: child(*row), (parents, *each), batch_size=size)


class GradientState(NamedTuple):
    """The learner's networks, and the replay buffer, which is changed in place."""

    learner: Any
    buffer: ReplayBuffer


class GradientEmitter(Emitter):
    """Makes gradient mutations of elites, and one child that is the learner's own `policy`.

    Without a `learner`, that child is a gradient mutation too.
    """

    learns = stays_on_device = True

    def __init__(
        self,
        settings: GradientSettings,
        spec: TaskSpec,
        policy: Policy[Trainable],
        learner: Learner[Any] | None,
        mutation: Mutation,
    ) -> None:
        self._settings, self._policy = settings, policy
        self._learner, self._mutation = learner, mutation
        self.learner = learner.training if learner else None
        self._transition = transition_dtype(spec)
        self.n_children = settings.env_batch_size - settings.n_genetic
        self.operators = {"gradient": mutation.operator, "greedy": from_context("greedy")}

    def memory_needs(self) -> list[Need]:
        learning = self._learner.memory_needs() if self._learner else []
        children = self.n_children * FLOAT * self._policy.head.n_weights
        working = min(_COPIES * children, MOST_BYTES_A_CALL) + self._mutation.memory_need.size
        on_gpu = 2 * children + working + sum(need.size for need in learning)
        return [
            Need("the replay buffer", self._buffer_bytes(), "root", "emitter.replay_buffer_size"),
            self._mutation.memory_need,
            *learning,
            Need("the gradients", on_gpu, "gpu", "emitter.env_batch_size or the layer sizes"),
        ]

    def gradient_work(self) -> tuple[Work, Work]:
        steps, products = self._mutation.work
        training = self._learner.work() if self._learner else Work()
        return training, Work(steps, products * self.n_children)

    def footprint(self) -> Footprint:
        networks = self._learner.networks() if self._learner else {}
        trained = 4 * FLOAT * sum(network.n_weights for network in networks.values())
        greedy = FLOAT * self._policy.head.n_weights if self._learner else 0
        context = greedy + FLOAT * self._policy.trunk.n_weights + self._mutation.context_bytes
        return Footprint(networks, trained + self._buffer_bytes(), context)

    def init(self, first_child: np.ndarray, streams: Streams) -> GradientState:
        rng = streams.generator("learner")
        buffer = ReplayBuffer(self._settings.replay_buffer_size, self._transition)
        return GradientState(self._learner and self._learner.init(first_child, rng), buffer)

    def with_trunk(self, state: GradientState, trunk: np.ndarray) -> GradientState:
        if not len(trunk):
            return state
        trained = Trained.start(self._policy.trunk.unflatten(trunk))
        return state._replace(learner=state.learner._replace(trunk=trained))

    def on_device(self, state: GradientState, accelerator: Accelerator) -> GradientState:
        buffer = state.buffer
        if accelerator.has_room_for(self._buffer_bytes()):
            buffer = DeviceReplayBuffer(buffer.capacity, self._transition, accelerator.device)
            buffer.restore("buffer", state.buffer.save("buffer"))
        return GradientState(jax.device_put(state.learner, accelerator.device), buffer)

    def trunk(self, state: GradientState) -> np.ndarray:
        return flat_weights(self._policy.trunk, state.learner.trunk.params if self._learner else {})

    def ask(self, state: GradientState, archive: Archive, streams: Streams) -> Batch:
        rng, n_greedy = streams.generator("mutation"), 1 if self._learner else 0
        parents = archive.sample(rng, (self.n_children - n_greedy, 1))
        groups = [
            Offspring("gradient", archive.elite_slots[parents]),
            Offspring.without_parents("greedy", n_greedy),
        ]
        context = dict(self._mutation.context(*state, rng))
        if self._learner:
            context["greedy"] = flat_weights(self._policy.head, state.learner.greedy.params)
        return Batch(groups, context)

    def tell(
        self, state: GradientState, feedback: Feedback, streams: Streams
    ) -> tuple[GradientState, dict[str, float]]:
        state.buffer.append(feedback.evaluations.transitions)
        return state, {}

    def train(
        self, state: GradientState, archive: Archive, evaluator: Evaluator, streams: Streams
    ) -> GradientState:
        if self._learner is None or len(state.buffer) == 0:
            return state
        rng = streams.generator("training")
        elites = Elites(evaluator.learners_genotypes, archive.elite_slots)
        with evaluator.learning() as team:
            return state._replace(learner=self._learner.train(*state, elites, rng, team))

    def save(self, state: GradientState) -> dict[str, np.ndarray]:
        return {**to_arrays("learner", state.learner), **state.buffer.save("buffer")}

    def restore(self, arrays: Arrays) -> GradientState:
        state = self.init(np.zeros(self._policy.head.n_weights, np.float32), Streams(0))
        state.buffer.restore("buffer", arrays)
        return state._replace(learner=from_arrays("learner", state.learner, arrays))

    def _buffer_bytes(self) -> int:
        return self._settings.replay_buffer_size * self._transition.itemsize
