"""`emitter=DCRL-ME` and `DCG-ME`: the critics and the actor are told a descriptor to aim at.

Faldor, Chalumeau, Flageat and Cully, "MAP-Elites with Descriptor-Conditioned Gradients and
Archive Distillation into a Single Policy" (GECCO 2023), and "Synergizing Quality-Diversity with
Descriptor-Conditioned Reinforcement Learning" (ACM TELO 2025).

The learner is plain TD3. An episode's aim and the similarity of its outcome are the same at all
its steps, so they enter the buffer as the observation's last entries and as a factor of the reward.
"""

import dataclasses
import math
from typing import Self

import numpy as np
from pydantic import model_validator

from refqd_mpi.archives.base import Archive
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.settings import Fraction, Positive, share_of
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.actor import Actor
from refqd_mpi.emitters.base import Batch, Emitter, Evaluate, Feedback, Footprint
from refqd_mpi.emitters.gradient import GradientEmitter, GradientState
from refqd_mpi.emitters.pga import CriticAscent, FaldorPGASettings
from refqd_mpi.evaluator.recipes import Offspring
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.learners.td3 import TD3
from refqd_mpi.learners.td3_losses import TD3Losses
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import Task, TaskSpec
from refqd_mpi.tasks.dcrl import VARIANTS

_COLUMNS = {"random": "init", "gradient": "qpg", "injected": "ai", "iso_line": "ga"}
"""How the columns that count each operator's new elites begin, as in the published code."""


class DCRLSettings(FaldorPGASettings):
    """DCRL-ME, and with other shares DCG-ME."""

    lengthscale: Positive = 0.1
    proportion_injection: Fraction = 0.25
    proportion_actor_rollouts: Fraction = 0.0

    @property
    def n_injected(self) -> int:
        """The children of a batch that are the actor itself, aimed at an elite's descriptor."""
        return share_of(self.env_batch_size, self.proportion_injection)

    @model_validator(mode="after")
    def _shares_fit(self) -> Self:
        if self.proportion_mutation_ga + self.proportion_injection > 1 + 1e-9:
            raise ValueError(
                "emitter.proportion_mutation_ga and emitter.proportion_injection add up to more "
                "than 1"
            )
        return self

    @property
    def has_greedy_child(self) -> bool:
        return False

    def check_task(self, task: Task) -> None:
        super().check_task(task)
        if task.spec.rewards_can_be_negative:
            variants = [VARIANTS[task.name]] if task.name in VARIANTS else VARIANTS.values()
            remedy = "use " + " or ".join(f"task={name}" for name in variants)
            if "clip_rewards" in type(task).model_fields:
                remedy = "set task.clip_rewards=true, for its baselines too"
            raise Refusal(
                f"emitter={self.name} scales rewards by how near an episode came to its aim, so "
                f"task={task.name}'s negative rewards would pay for missing it; {remedy}"
            )

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        if not self.trainable(policy).is_perceptron:
            raise Refusal(
                f"emitter={self.name} folds a descriptor into the first layer of an MLP, so it "
                "needs one; use emitter=ME, or leave network unset"
            )
        return self.with_genetic_children(DCRLEmitter(self, spec, policy))


def similarity(achieved: np.ndarray, aimed: np.ndarray, lengthscale: float) -> np.ndarray:
    """Return the (n,) similarities of (n, size) normalised descriptors, from 0 to 1."""
    return np.exp(-np.linalg.norm(achieved - aimed, axis=-1) / lengthscale)


class DCRLEmitter(GradientEmitter):
    """The context's `aims` are normalised descriptors, one for each of this emitter's children."""

    measured_columns = ("qd_score_repertoire", "dem_repertoire", "qd_score_actor", "dem_actor")
    stays_on_device = False  # It rewrites the transitions on the host.
    _settings: DCRLSettings

    def __init__(self, settings: DCRLSettings, spec: TaskSpec, policy: Policy) -> None:
        self._actor, self._offset = Actor(policy, spec), spec.qd_offset
        losses = TD3Losses(self._actor.policy, settings, self._actor.activation)
        steps, rate = settings.num_pg_training_steps, settings.policy_learning_rate
        mutation = CriticAscent(losses, steps, rate, children=policy)
        aimed = dataclasses.replace(spec, observation_shape=(losses.policy.head.widths[0],))
        super().__init__(settings, aimed, self._actor.policy, TD3(losses, None), mutation)
        self.operators = {**self.operators, "injected": self._actor.injection}
        self.n_extra = share_of(settings.env_batch_size, settings.proportion_actor_rollouts)

    def footprint(self) -> Footprint:
        footprint = super().footprint()
        names = {"genotype": "actor"}
        return footprint._replace(
            networks={names.get(name, name): net for name, net in footprint.networks.items()}
        )

    def init(self, first_child: np.ndarray, streams: Streams) -> GradientState:
        return super().init(self._policy.head.init(streams.generator("actor")), streams)

    def ask(self, state: GradientState, archive: Archive, streams: Streams) -> Batch:
        rng, n_injected = streams.generator("mutation"), self._settings.n_injected
        parents = archive.elites.take(archive.sample(rng, (self.n_children,)))
        groups = [
            Offspring("gradient", parents.slots[: self.n_children - n_injected, None]),
            Offspring.without_parents("injected", n_injected),
        ]
        aiming = self._aiming(state, parents.descriptors)
        return Batch(groups, {**self._mutation.context(*state, rng), **aiming})

    def tell(
        self, state: GradientState, feedback: Feedback, streams: Streams
    ) -> tuple[GradientState, dict[str, float]]:
        archive, added = feedback.archive, feedback.added
        self._store(state.buffer, feedback.evaluations, feedback.batch, feedback.rows)
        if self.n_extra and streams.generation and len(archive.elite_slots):
            chosen = archive.sample(streams.generator("actor rollouts"), (self.n_extra,))
            batch = self._actor_batch(state, archive.elites.descriptors[chosen])
            rollouts = feedback.evaluate(batch, "extra", transitions=True)
            self._store(state.buffer, rollouts, batch, slice(None))
        columns: dict[str, float] = {}
        for operator, name in _COLUMNS.items():
            gains = added.improvement[added.is_elite & feedback.batch.made_by(operator)]
            columns[f"{name}_offspring_added"] = len(gains)
            columns[f"{name}_improvement"] = math.fsum(gains)
        return state, columns

    def measure(
        self, state: GradientState, archive: Archive, elites: Evaluations, evaluate: Evaluate
    ) -> list[float | None]:
        stored, figures = archive.elites.descriptors, list[float | None]()
        for episodes in (elites, evaluate(self._actor_batch(state, stored), "measurement")):
            sound = np.isfinite(episodes.fitness)
            distances = np.linalg.norm(episodes.descriptors - stored, axis=1)[sound]
            figures.append(float((episodes.fitness[sound].astype(float) + self._offset).sum()))
            figures.append(float(distances.mean()) if sound.any() else None)
        return figures

    def result(self, state: GradientState) -> dict[str, np.ndarray]:
        actor = self._policy.head
        return {"actor": actor.flatten(state.learner.greedy.params), **actor.layout("actor")}

    def _store(self, buffer: ReplayBuffer, played: Evaluations, batch: Batch, aimed: slice) -> None:
        """Append a batch's transitions. The children outside `aimed` count as on target."""
        achieved = self._actor.normalise(played.descriptors)
        aims = achieved.copy()
        if "aims" in batch.context:
            aims[aimed] = batch.context["aims"]
        factors = similarity(achieved, aims, self._settings.lengthscale)
        episodes = []
        for steps, aim, factor in zip(played.transitions, aims, factors, strict=True):
            rows = np.zeros(len(steps), self._transition)
            for name in ("action", "done", "truncated"):
                rows[name] = steps[name]
            rows["observation"][:, : -len(aim)] = steps["observation"]
            rows["observation"][:, -len(aim) :], rows["reward"] = aim, factor * steps["reward"]
            episodes.append(rows)
        buffer.append(episodes)

    def _aiming(self, state: GradientState, descriptors: np.ndarray) -> Arrays:
        return {"actor": self.result(state)["actor"], "aims": self._actor.normalise(descriptors)}

    def _actor_batch(self, state: GradientState, descriptors: np.ndarray) -> Batch:
        groups = [Offspring.without_parents("injected", len(descriptors))]
        return Batch(groups, self._aiming(state, descriptors))
