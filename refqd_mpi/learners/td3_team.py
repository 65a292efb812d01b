"""TD3 as a team trains it, for MLPs on CPUs."""

from typing import Any

import numpy as np

from refqd_mpi.common.team import MOST_MEMBERS, Member, Team, Training, Variant
from refqd_mpi.learners.adam import Trained
from refqd_mpi.learners.backpropagation import adam_scalars, as_table, from_table
from refqd_mpi.learners.base import floats, is_worth_sharing
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.learners.td3_losses import TD3Losses, TD3State
from refqd_mpi.learners.td3_phase import CRITICS, Inputs, Phase
from refqd_mpi.learners.td3_programs import TD3Programs, stack_steps
from refqd_mpi.learners.trunk import TrunkTraining
from refqd_mpi.policies.network import LayeredNetwork
from refqd_mpi.simd.program import padded

_PIECE_BYTES = 1 << 18
"""About how much is read from the replay buffer at once."""
_SPEEDUPS = {1: 1.0, 2: 1.4, 3: 1.6}
"""Those of all but the elites' part, by the size of the team."""


class TeamTD3(Training):
    """Computes what `TD3.piece` does, but for rounding."""

    def __init__(self, losses: TD3Losses, trunk: TrunkTraining) -> None:
        self._losses, self._settings, self._trunk = losses, losses.settings, trunk
        self._parts = TD3Programs(losses, trunk)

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
        head = policy.head
        assert isinstance(head, LayeredNetwork), "only MLPs train in machine code"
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
        inputs = Inputs(
            [as_table(critic, one) for one in critics],
            as_table(head, state.greedy),
            as_table(policy.trunk, state.trunk),
            (step for at in pieces for step in stack_steps(buffer.take(rows[at]), noise[at])),
            np.stack(list(map(adam_scalars, counts, rates))),
            slots,
        )
        variant = (first, int(trains_trunk), int(slots is not None))
        tables, greedy = team.train(self, variant, inputs, genotypes)
        return TD3State(
            Trained.stack([from_table(critic, table, critics[0], len(rows)) for table in tables]),
            from_table(head, greedy, state.greedy, n_updates),
            from_table(policy.trunk, inputs.trunk, state.trunk, n_updates * trains_trunk),
            state.steps_to_skip,
        )

    def phase(self, member: Member, variant: Variant, inputs: Inputs, genotypes: Any) -> Any:
        return Phase(self._parts, member, variant, inputs, genotypes).run()

    def shared_shapes(self) -> dict[str, Any]:
        size, head = self._settings.batch_size, self._losses.policy.head
        weights, n_elites = padded(self._losses.critic.n_weights), self._trunk.n_elites
        gradients = floats(-(-(n_elites + 1) // 2) * head.widths[1], size)
        return {
            "critic table": floats(4, weights),
            "head table": floats(4, padded(head.n_weights)),
            "scalars": floats(3, self._settings.num_critic_training_steps, 1, 2),
            "slots": self._trunk.slots_shape,
            "step": floats(sum(self._parts.step_sizes), size),
            "actions": floats(head.widths[-1], size),
            **{f"future {who}": floats(1, size) for who in CRITICS},
            "critic": floats(1, weights),
            **dict.fromkeys(("features", "next features", "behind"), floats(head.widths[0], size)),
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
