"""What an algorithm asks of the evaluator."""

from dataclasses import dataclass

from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.evaluator.recipes import OperatorTable
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import Task

_PROCESS_BYTES = 250_000_000


@dataclass(frozen=True)
class Workload:
    """Every rank builds the same one from the settings."""

    task: Task
    policy: Policy
    operators: OperatorTable
    n_slots: int
    """The genotype store's capacity."""
    batch_size: int
    """Children in a generation."""
    records_transitions: bool
    slots_setting: str
    batch_setting: str
    """The settings that users change those two sizes with, for messages."""

    def memory_needs(self, chunk_size: int) -> list[Need]:
        genotype = FLOAT * self.policy.head.n_weights
        step = transition_dtype(self.task.spec).itemsize if self.records_transitions else 0
        episode = step * self.task.episode_len
        networks = "the network's layer sizes"
        return [
            Need("Python and JAX on each rank", _PROCESS_BYTES, "rank", "the ranks per node"),
            Need(
                f"the store of {self.n_slots:,} genotypes",
                self.n_slots * genotype,
                "node",
                f"{self.slots_setting}, {self.batch_setting} or {networks}",
            ),
            Need(
                "a generation's children and transitions",
                self.batch_size * (genotype + 4 * episode),
                "root",
                f"{self.batch_setting} or task.episode_len",
            ),
            Need(
                "the chunks being played",
                chunk_size * (3 * genotype + 2 * episode + 20_000)
                + 3 * FLOAT * self.policy.trunk.n_weights,
                "rank",
                f"chunk_size, task.episode_len or {networks}",
            ),
        ]
