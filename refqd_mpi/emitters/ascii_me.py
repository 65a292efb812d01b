"""`emitter=ASCII-ME`: a parent imitates the steps in which another episode did better than its own.

Mitsides, Faldor and Cully, "Scaling Policy Gradient Quality-Diversity with Massive Parallelization
via Behavioral Variations" (GECCO 2025).
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import model_validator

from refqd_mpi.archives.base import Archive
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.settings import Count, Fraction, share_of
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.base import Batch, Emitter, Feedback, Footprint
from refqd_mpi.emitters.genetic import GeneticEmitter, GeneticSettings
from refqd_mpi.emitters.mixture import Mixture, Part
from refqd_mpi.emitters.settings import Actions
from refqd_mpi.evaluator.recipes import Offspring, Operator
from refqd_mpi.learners.imitation import Imitation, ImitationSettings, Target
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import Task, TaskSpec


class AsciiSettings(ImitationSettings, GeneticSettings):
    """ASCII-ME, with the batch size of its published configuration."""

    needs_actions: ClassVar[Actions | None] = "continuous"

    env_batch_size: Count = 256
    proportion_mutation_ga: Fraction = 0.5
    discount: Fraction = 0.99
    min_similarity: Fraction = 0.25

    @property
    def n_genetic(self) -> int:
        """The children of a batch that iso-line variation makes."""
        return share_of(self.env_batch_size, self.proportion_mutation_ga)

    def build(self, spec: TaskSpec, policy: Policy) -> Emitter:
        self.require_gradients(policy)
        imitating = AsciiEmitter(self, spec, policy)
        return Mixture([Part(imitating, "ascii/"), Part(GeneticEmitter(self, self.n_genetic))])

    def check_task(self, task: Task) -> None:
        if task.family == "Vector" or task.spec.makes_choices:
            has = "is a function" if task.family == "Vector" else "has discrete actions"
            raise Refusal(
                f"emitter={self.name} needs episodes of continuous actions, and task={task.name} "
                f"{has}; use emitter=ME"
            )
        super().check_task(task)

    @model_validator(mode="after")
    def _some_children_imitate(self) -> Self:
        if self.n_genetic == self.env_batch_size:
            raise ValueError(
                "emitter.proportion_mutation_ga must be below 1; for genetic children only, use "
                "emitter=ME"
            )
        return self


class Summary(NamedTuple):
    """What the advantages need of an episode's live steps, in float32."""

    directions: np.ndarray
    """(steps, observation size): the observations at unit length, or zero where they are zero."""
    returns: np.ndarray
    """(steps,) rewards-to-go."""

    @staticmethod
    def of(episode: np.ndarray, discount: float) -> "Summary":
        """Return the summary of (steps,) transitions."""
        observations, returns = (episode[name].astype(float) for name in ("observation", "reward"))
        lengths = np.sqrt(np.einsum("ti,ti->t", observations, observations))
        observations /= np.where(lengths > 0, lengths, 1)[:, None]
        for power in range((len(episode) - 1).bit_length()):
            reach = 2**power  # Each sum covers so many rewards, and then twice as many.
            returns[:-reach] += discount**reach * returns[reach:]
        return Summary(observations.astype(np.float32), returns.astype(np.float32))

    def advantages_over(self, parent: "Summary", min_similarity: float) -> np.ndarray:
        """Return this episode's (steps,) advantages. Once the parent's has ended, that earns 0."""
        both = min(len(self.returns), len(parent.returns))
        cosines = np.einsum("ti,ti->t", self.directions[:both], parent.directions[:both])
        advantages = min_similarity * self.returns
        gains = self.returns[:both] - parent.returns[:both]
        advantages[:both] = np.maximum(cosines, min_similarity) * gains
        return advantages


class AsciiState(NamedTuple):
    """The episodes from which parents and targets are compared."""

    kept: Mapping[int, Summary]
    """For each slot in use, the episode that its genotype played as a child."""
    buffer: Sequence[np.ndarray]
    """The transitions of the sound episodes of the last generation that had any."""


class AsciiEmitter(Emitter):
    """Pairs uniform parents with uniform episodes of the buffer.

    Rank 0 computes the advantages, so that the parents' episodes never travel.
    """

    needs_transitions = True

    def __init__(self, settings: AsciiSettings, spec: TaskSpec, policy: Policy) -> None:
        self._settings, self._spec, self._network = settings, spec, policy.head
        self._imitation = Imitation(settings, policy.head, spec.episode_len)
        self.n_children = settings.env_batch_size - settings.n_genetic
        self.operators = {"imitation": Operator(self._build, n_parents=1, costly=True)}

    def init(self, first_child: np.ndarray, streams: Streams) -> AsciiState:
        return AsciiState({}, [])

    def ask(self, state: AsciiState, archive: Archive, streams: Streams) -> Batch:
        rng, settings = streams.generator("pairs"), self._settings
        parents = archive.elite_slots[archive.sample(rng, (self.n_children,))]
        drawn = rng.integers(len(state.buffer), size=self.n_children)
        distinct, targets = np.unique(drawn, return_inverse=True)
        episodes = [state.buffer[i] for i in distinct.tolist()]
        summaries = [Summary.of(episode, settings.discount) for episode in episodes]
        advantages = [
            summaries[target].advantages_over(state.kept[parent], settings.min_similarity)
            for parent, target in zip(parents.tolist(), targets.tolist(), strict=True)
        ]
        # For each child: its target's first step, its first advantage, and how many there are.
        spans = [_starts(episodes)[targets], _starts(advantages), _lengths(advantages)]
        context = {
            "observations": np.concatenate([episode["observation"] for episode in episodes]),
            "actions": np.concatenate([episode["action"] for episode in episodes]),
            "advantages": np.concatenate(advantages),
            "spans": np.column_stack(spans),
        }
        return Batch([Offspring("imitation", parents[:, None])], context)

    def tell(
        self, state: AsciiState, feedback: Feedback, streams: Streams
    ) -> tuple[AsciiState, dict[str, float]]:
        episodes, in_use = feedback.evaluations.transitions, set(feedback.archive.slots.tolist())
        kept = {slot: summary for slot, summary in state.kept.items() if slot in in_use}
        for slot, episode in zip(feedback.entries.slots.tolist(), episodes, strict=True):
            if slot in in_use:
                kept[slot] = Summary.of(episode, self._settings.discount)
        # Copies, since each is a view of an array with room for many whole episodes.
        buffer = [episode.copy() for episode in episodes if len(episode)]
        return AsciiState(kept, buffer or state.buffer), {}

    def save(self, state: AsciiState) -> dict[str, np.ndarray]:
        none = np.zeros(0, transition_dtype(self._spec))
        slots = sorted(state.kept)
        directions, returns = zip(Summary.of(none, 0), *map(state.kept.get, slots), strict=True)
        return {
            "kept/slots": np.array(slots, np.int32),
            "kept/lengths": _lengths(returns[1:]),
            "kept/directions": np.concatenate(directions),
            "kept/returns": np.concatenate(returns),
            "buffer/lengths": _lengths(state.buffer),
            "buffer/rows": np.concatenate([none, *state.buffer]),
        }

    def restore(self, arrays: Arrays) -> AsciiState:
        def episodes(group: str, name: str) -> list[np.ndarray]:
            parts = np.split(arrays[f"{group}/{name}"], arrays[f"{group}/lengths"].cumsum())
            return [np.array(part) for part in parts[:-1]]

        summaries = map(Summary, episodes("kept", "directions"), episodes("kept", "returns"))
        kept = dict(zip(arrays["kept/slots"].tolist(), summaries, strict=True))
        return AsciiState(kept, episodes("buffer", "rows"))

    def memory_needs(self) -> list[Need]:
        sizes, network = self.footprint(), self._network
        working = FLOAT * (8 * network.n_weights + 4 * self._spec.episode_len * sum(network.widths))
        remedy = "emitter.env_batch_size or task.episode_len"
        return [
            Need("the last generation's episodes", 2 * sizes.saved_bytes, "root", remedy),
            Need("the episodes to imitate", working + 3 * sizes.context_bytes, "rank", remedy),
        ]

    def footprint(self) -> Footprint:
        spec = self._spec
        episode = spec.episode_len * transition_dtype(spec).itemsize
        return Footprint(
            networks={},
            saved_bytes=self._settings.env_batch_size * episode,
            context_bytes=self.n_children * episode,
            slot_bytes=FLOAT * spec.episode_len * (spec.observation_size + 1),
        )

    def _build(self, parents: Any, recipes: np.ndarray, context: Arrays) -> Any:
        targets = [
            Target(
                context["observations"][step : step + length],
                context["actions"][step : step + length],
                context["advantages"][first : first + length],
            )
            for step, first, length in context["spans"][recipes["row"]].tolist()
        ]
        return self._imitation.children(parents[:, 0], targets)


def _lengths(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.array([len(array) for array in arrays], np.int64)


def _starts(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return where each of the arrays begins in their concatenation."""
    lengths = _lengths(arrays)
    return lengths.cumsum() - lengths
