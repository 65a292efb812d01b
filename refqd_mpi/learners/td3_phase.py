"""Which member of a team makes which call in a phase of TD3.

Member 0 reads the replay buffer and trains the trunk. Members 1 and 2 each train a critic. The
elites' part of the trunk's loss is a sum over heads, which all members compute side by side.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.team import Member, Variant
from refqd_mpi.learners.backpropagation import PARAMS, TARGET
from refqd_mpi.learners.td3_programs import TD3Programs
from refqd_mpi.simd.routine import aligned

CRITICS = (1, 2)


class Inputs(NamedTuple):
    """The tables of a phase's networks, and what they are trained on."""

    critics: list[np.ndarray]
    greedy: np.ndarray
    trunk: np.ndarray
    steps: Iterator[np.ndarray]
    scalars: np.ndarray
    """The (3, steps, 1, 2) `adam_scalars` of the critics, of the greedy head and of the trunk."""
    slots: np.ndarray | None
    """The (actor steps, elites) rows of the store in the trunk's loss."""


class Phase:
    """One member's way through a phase."""

    def __init__(
        self, parts: TD3Programs, member: Member, variant: Variant, inputs: Inputs, store: Any
    ) -> None:
        self._parts, self._member, self._inputs, self._store = parts, member, inputs, store
        self._first, self._trains_trunk, has_elites = variant
        # A small head trains where its critic is in the cache, and a whole policy beside it.
        self._actor = CRITICS[0] if parts.has_trunk else 0
        self._critics = [
            self._move("critic table", inputs.critics[i], 0, CRITICS[i]) for i in (0, 1)
        ]
        self._greedy = self._move("head table", inputs.greedy, 0, self._actor)
        scalars = member.share("scalars", 0, inputs.scalars)
        self._scalars = member.run(member.index, np.array, scalars)
        self._shards = _shards(parts.n_elites, member.size, self._actor) if has_elites else {}
        self._slots = member.share("slots", 0, inputs.slots) if has_elites else None
        self._coming_heads = self._heads_of_shards(0)

    def run(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the critics' and the greedy head's tables on member 0. The trunk's is in place."""
        member, parts = self._member, self._parts
        for index in range(self._scalars.shape[1]):
            step = member.share("step", 0, member.run(0, next, self._inputs.steps))
            futures = self._next_values(step)
            update, place = divmod(index, parts.policy_delay)
            actor_step = self._prepare_actor_step(update, step) if place == self._first else None
            # As published, PGA-ME's actor sees the critic before this step, and RefQD's after it.
            if actor_step and not parts.has_trunk:
                actor_step()
            for who, table in zip(CRITICS, self._critics, strict=True):
                self._call(who, parts.critic_step, table, self._scalars[0, index], step, *futures)
            if actor_step and parts.has_trunk:
                actor_step()
        critics = [self._move("critic table", self._critics[i], CRITICS[i], 0) for i in (0, 1)]
        return critics, self._move("head table", self._greedy, self._actor, 0)

    def _next_values(self, step: Any) -> list[Any]:
        """Return both target critics' values of the target policy's next actions."""
        parts, trunk, head = self._parts, self._inputs.trunk[TARGET], self._greedy[TARGET]
        features = self._shared("next features", 0, parts.next_features, trunk, step)
        actions = self._shared("actions", self._actor, parts.next_actions, head, step, features)
        return [
            self._shared(f"future {who}", who, parts.next_values, table[TARGET], step, actions)
            for who, table in zip(CRITICS, self._critics, strict=True)
        ]

    def _prepare_actor_step(self, update: int, step: Any) -> Callable[[], None]:
        """Do what needs no critic, while the critics train. Return a function for the rest."""
        member, parts, trunk = self._member, self._parts, self._inputs.trunk
        kept = self._call(0, parts.trunk_pass, trunk[PARAMS], step)
        features = member.share("features", 0, kept[-parts.head_widths[0] :])
        if parts.has_trunk and not self._trains_trunk:
            self._call(0, parts.trunk_follows, trunk)
        if heads := self._coming_heads:
            kernels = self._call(0, parts.first_kernels, self._heads(0, update, slice(None)))

        def finish() -> None:
            critic = self._critics[0][PARAMS]
            if heads or self._actor != CRITICS[0]:
                critic = member.share("critic", CRITICS[0], critic)
            given = (critic, step, features)
            gradients = [
                self._shared(f"gradients {who}", who, parts.elites_gradients, own, *given)
                for who, own in heads.items()
            ]
            scalars = self._scalars[:, update]
            behind = self._call(self._actor, parts.greedy_step, self._greedy, scalars[1], *given)
            if self._trains_trunk:
                behind = member.share("behind", self._actor, behind)
                elites = (kernels, member.run(0, self._join, *gradients)) if heads else ()
                self._call(0, parts.trunk_step, trunk, scalars[2], step, kept, behind, *elites)
            self._coming_heads = self._heads_of_shards(update + 1)  # While member 0 is busy.

        return finish

    def _heads_of_shards(self, update: int) -> dict[int, Any]:
        return {who: self._heads(who, update, part) for who, part in self._shards.items()}

    def _heads(self, who: int, update: int, part: slice) -> Any:
        def read(slots: np.ndarray) -> np.ndarray:
            return np.require(self._store[slots[update % len(slots), part]], requirements="W")

        return self._member.run(who, read, self._slots)

    def _join(self, *gradients: np.ndarray) -> np.ndarray:
        """Return the shards' gradients in the elites' order, without any stale rows."""
        counts = (self._parts.head_widths[1] * (s.stop - s.start) for s in self._shards.values())
        return np.concatenate([rows[:count] for rows, count in zip(gradients, counts, strict=True)])

    def _call(self, who: int, program: Any, *arguments: Any) -> Any:
        return self._member.run(who, self._parts.call, program, *arguments)

    def _shared(self, name: str, who: int, program: Any, *arguments: Any) -> Any:
        return self._member.share(name, who, self._call(who, program, *arguments))

    def _move(self, name: str, table: Any, source: int, target: int) -> Any:
        if (source - target) % self._member.size == 0:
            return table
        return self._member.move(name, table, source, target, _copy)


def _shards(n_elites: int, size: int, actor: int) -> dict[int, slice]:
    """Return each member's elites. The `actor` is last, and its greedy head counts as one."""
    ends = [min(n_elites, -(-(n_elites + 1) * i // size)) for i in range(size + 1)]
    parts = {(actor + 1 + i) % size: slice(ends[i], ends[i + 1]) for i in range(size)}
    return {who: part for who, part in parts.items() if part.stop > part.start}


def _copy(table: np.ndarray) -> np.ndarray:
    copy = aligned(table.shape)
    copy[:] = table
    return copy
