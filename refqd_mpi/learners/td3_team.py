"""A phase of TD3 that a team shares, for MLPs on CPUs.

One member trains the policy, and one each of the critics. The elites' part of the trunk's loss is
a sum over heads, which all members compute side by side.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.team import MOST_MEMBERS, Member, Team, Training, Variant
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.backpropagation import PARAMS, TARGET, adam_scalars, as_table, from_table
from refqd_mpi.learners.base import floats, is_worth_sharing
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.learners.td3_losses import TD3Losses, TD3State
from refqd_mpi.learners.td3_programs import TD3Programs, stack_steps
from refqd_mpi.learners.trunk import TrunkTraining
from refqd_mpi.simd.program import Programs, aligned, padded

_PIECE_BYTES = 1 << 18
"""About how much is read from the replay buffer at once."""
_ACTOR, _CRITICS = 0, (1, 2)
"""The members that train these networks. The actor's also reads the replay buffer."""
_SPEEDUPS = {1: 1.0, 2: 1.6, 3: 1.9}
"""Those of all but the elites' part, by the size of the team."""


class _Inputs(NamedTuple):
    """The tables of a phase's networks, and what they are trained on."""

    critics: list[np.ndarray]
    greedy: np.ndarray
    trunk: np.ndarray
    steps: Iterator[np.ndarray]
    scalars: list[np.ndarray]
    """The (steps, 1, 2) `adam_scalars` of the critics, of the greedy head and of the trunk."""
    slots: np.ndarray | None


class TeamTD3(Training):
    """Computes what `TD3.piece` does, but for rounding."""

    def __init__(self, losses: TD3Losses, trunk: TrunkTraining) -> None:
        self._losses, self._settings, self._trunk = losses, losses.settings, trunk
        self._parts, self._call = TD3Programs(losses, trunk.elite_weight), Programs().call

    def train(
        self,
        team: Team,
        state: TD3State,
        buffer: ReplayBuffer,
        rows: np.ndarray,
        noise: np.ndarray,
        trains_trunk: bool,
        slots: np.ndarray | None,
        genotypes: Any,
    ) -> TD3State:
        """Take a step on each of the buffer's (steps, minibatch) `rows`, with its `noise`.

        `slots` are the (actor steps, elites) rows of the `genotypes` in the trunk's loss.
        """
        settings, policy, critic = self._settings, self._losses.policy, self._losses.critic
        first, critics = int(state.steps_to_skip), state.critics.unstack()
        n_updates = len(range(first, len(rows), settings.policy_delay))
        counts = [part.adam.count + np.arange(len(rows))[:, None] for part in state[:3]]
        rates = (
            settings.critic_learning_rate,
            settings.greedy_learning_rate,
            self._trunk.rate(counts[2]),
        )
        length = max(1, _PIECE_BYTES // (4 * rows.shape[1] * sum(self._parts.step_sizes)))
        pieces = (slice(start, start + length) for start in range(0, len(rows), length))
        inputs = _Inputs(
            [as_table(critic, one) for one in critics],
            as_table(policy.head, state.greedy),
            as_table(policy.trunk, state.trunk),
            (step for at in pieces for step in stack_steps(buffer.take(rows[at]), noise[at])),
            list(map(adam_scalars, counts, rates)),
            slots,
        )
        variant = (first, int(trains_trunk), int(slots is not None))
        tables = team.train(self, variant, inputs, genotypes)
        return TD3State(
            Trained.stack([from_table(critic, table, critics[0], len(rows)) for table in tables]),
            from_table(policy.head, inputs.greedy, state.greedy, n_updates),
            from_table(policy.trunk, inputs.trunk, state.trunk, n_updates * trains_trunk),
            state.steps_to_skip,
        )

    def phase(self, member: Member, variant: Variant, inputs: _Inputs, genotypes: Any) -> Any:
        """Return the critics' tables. The policy's are changed in place."""
        first, trains_trunk, has_elites = variant
        parts, share, is_shared = self._parts, member.share, self._trunk.is_shared
        greedy, trunk, delay = inputs.greedy, inputs.trunk, self._settings.policy_delay

        def run(who: int, program: Any, *arguments: Any) -> Any:
            return member.run(who, self._call, program, *arguments)

        def actor_step(update: int, step: Any, features: Any) -> None:
            heads = [member.run(who, _rows, genotypes, slots, update, part) for who, part in shards]
            critic = share("critic", _CRITICS[0], critics[0][PARAMS])
            gradients = []
            for (who, _), own in zip(shards, heads, strict=True):
                found = run(who, parts.elites_gradients, own, critic, step, features)
                gradients.append(share(f"gradients {who}", who, found))
            scalars = inputs.scalars[1][update]
            behind = run(_ACTOR, parts.greedy_step, greedy, scalars, critic, step, features)
            if trains_trunk:
                elites = [kernels, member.run(_ACTOR, join, *gradients)] if has_elites else []
                run(
                    _ACTOR,
                    parts.trunk_step,
                    trunk,
                    inputs.scalars[2][update],
                    step,
                    behind,
                    *elites,
                )
            elif is_shared:
                run(_ACTOR, parts.trunk_follows, trunk)

        critics = [member.move("table", inputs.critics[i], 0, _CRITICS[i], _copy) for i in range(2)]
        schedule = share("scalars", 0, inputs.scalars[0])
        schedules = [member.run(who, np.array, schedule) for who in _CRITICS]
        slots = share("slots", 0, inputs.slots) if has_elites else None
        shards = self._shards(member.size) if has_elites else []
        join = partial(self._join, shards)
        for index in range(self._settings.num_critic_training_steps):
            is_due, update = index % delay == first, index // delay
            step = share("step", _ACTOR, member.run(_ACTOR, next, inputs.steps))
            actions = run(_ACTOR, parts.next_actions, trunk[TARGET], greedy[TARGET], step)
            actions, futures = share("actions", _ACTOR, actions), []
            for who, table in zip(_CRITICS, critics, strict=True):
                future = run(who, parts.next_values, table[TARGET], step, actions)
                futures.append(share(f"future {who}", who, future))
            if is_due:
                features = share(
                    "features", _ACTOR, run(_ACTOR, parts.features, trunk[PARAMS], step)
                )
            if is_due and has_elites:
                everyone = member.run(_ACTOR, _rows, genotypes, slots, update, slice(None))
                kernels = run(_ACTOR, parts.first_kernels, everyone)
            # As published, PGA-ME's actor sees the critic before this step, and RefQD's after it.
            if is_due and not is_shared:
                actor_step(update, step, features)
            for who, table, scalars in zip(_CRITICS, critics, schedules, strict=True):
                run(who, parts.critic_step, table, scalars[index], step, *futures)
            if is_due and is_shared:
                actor_step(update, step, features)
        return [member.move("table", critics[i], _CRITICS[i], 0, _copy) for i in range(2)]

    def shared_shapes(self) -> dict[str, Any]:
        size, head = self._settings.batch_size, self._losses.policy.head
        weights, n_elites = padded(self._losses.critic.n_weights), self._trunk.n_elites
        gradients = floats(-(-(n_elites + 1) // 2) * head.widths[1], size)
        return {
            "table": floats(4, weights),
            "scalars": floats(self._settings.num_critic_training_steps, 1, 2),
            "slots": self._trunk.slots_shape,
            "step": floats(sum(self._parts.step_sizes), size),
            "actions": floats(head.widths[-1], size),
            **{f"future {who}": floats(1, size) for who in _CRITICS},
            "critic": floats(1, weights),
            "features": floats(head.widths[0], size),
            **{f"gradients {who}": gradients for who in range(MOST_MEMBERS)},
        }

    def speedups(self, variant: Variant) -> dict[int, float]:
        if not is_worth_sharing(self._settings.batch_size * self._losses.critic.n_weights):
            return {1: 1.0}
        # In passes through a critic, from one actor step to the next.
        rest, elites = 13 * self._settings.policy_delay + 8, 2 * self._trunk.n_elites * variant[2]
        return {
            size: (rest + elites) / (rest / _SPEEDUPS[min(size, 3)] + elites / size)
            for size in range(1, MOST_MEMBERS + 1)
        }

    def _shards(self, size: int) -> list[tuple[int, slice]]:
        """Return who takes which elites. The actor's member is last, with the greedy head too."""
        n_elites = self._trunk.n_elites
        ends = [min(n_elites, -(-(n_elites + 1) * i // size)) for i in range(size + 1)]
        parts = [((1 + i) % size, slice(ends[i], ends[i + 1])) for i in range(size)]
        return [(who, part) for who, part in parts if part.stop > part.start]

    def _join(self, shards: list[tuple[int, slice]], *gradients: np.ndarray) -> np.ndarray:
        width = self._losses.policy.head.widths[1]
        counts = (width * (part.stop - part.start) for _, part in shards)
        return np.concatenate([rows[:count] for rows, count in zip(gradients, counts, strict=True)])


def _rows(genotypes: Any, slots: np.ndarray, update: int, part: slice) -> np.ndarray:
    return np.asarray(genotypes[slots[update, part]])


def _copy(table: np.ndarray) -> np.ndarray:
    copy = aligned(table.size).reshape(table.shape)
    copy[:] = table
    return copy
