"""What an algorithm asks of the evaluator."""

from collections.abc import Callable
from dataclasses import dataclass, field

from refqd_mpi.common.accelerator import Work
from refqd_mpi.common.memory import FLOAT, Need, format_bytes
from refqd_mpi.evaluator.dealing import count_chunks
from refqd_mpi.evaluator.recipes import RECIPE
from refqd_mpi.evaluator.rollout import Rollout
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.transitions import transition_dtype
from refqd_mpi.tasks.base import Task

_HEADER_BYTES = 400
_FIRST_PROCESS_BYTES = 260_000_000
"""The libraries' code, which a node's ranks share, and what only rank 0 loads."""


@dataclass(frozen=True, kw_only=True)
class TaskWorkload(Workload):
    """A workload whose genotypes are policies for a task. It forecasts its memory and traffic."""

    task: Task
    policy: Policy
    genotype_size: int = field(init=False)
    holds_interpreter: bool = field(init=False)
    is_uneven: bool = field(init=False)
    batch_size: int
    """The children in a generation."""
    batch_setting: str
    store_remedy: str
    """For messages: the setting that is the batch size, and what makes the store smaller."""
    batch_noun: str = "children a generation"
    n_extra: int = 0
    """A generation's evaluations besides one of each child: samples, replays and the like."""
    records_transitions: bool = False
    custom_rollout: Callable[[RolloutFactory], Rollout] | None = None
    """Makes the rollout, if that is not one plain episode of each policy."""
    extra_bytes: int = 0
    """About how much that rollout returns for each child, besides the plain fields."""
    gradient_work: tuple[Work, Work] = (Work(), Work())
    """What a GPU could take over of a generation's training, and of its mutations."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "genotype_size", self.policy.head.n_weights)
        object.__setattr__(self, "holds_interpreter", self.task.holds_interpreter)
        object.__setattr__(self, "is_uneven", not self.task.compilable)

    @property
    def plain_policy(self) -> Policy | None:
        """The policy, if the rollout is one plain episode of it."""
        return None if self.custom_rollout else self.policy

    def make_rollout(self, factory: RolloutFactory) -> Rollout:
        """Return this rank's rollout, on the engine that the ranks have agreed on."""
        if self.custom_rollout:
            return self.custom_rollout(factory)
        return factory.rollout(self.policy, self.records_transitions)

    def memory_needs(self, chunk_size: int, n_ranks: int) -> list[Need]:
        """Return what the processes, the store and the children being evaluated will take."""
        genotype, episode = FLOAT * self.genotype_size, self._episode_bytes()
        match = self.match_size * genotype
        store = Need(
            f"the store of {self.n_slots:,} genotypes of {format_bytes(genotype)}",
            self.n_slots * genotype,
            "node",
            self.store_remedy,
        )
        on_gpu = store._replace(
            where="gpu", remedy=f"{store.remedy}, or set emitter.repertoire_type=CPU"
        )
        gathered = self.batch_size * (n_ranks - 1) // n_ranks  # These exist twice for a moment.
        return [
            Need("Python and its libraries", self.task.process_bytes, "rank", "the ranks per node"),
            Need("the libraries' shared code", _FIRST_PROCESS_BYTES, "root", "nothing"),
            store,
            *[on_gpu] * self.store_on_device,
            Need(
                "a generation's children and transitions",
                self.batch_size * (match + episode) + gathered * episode,
                "root",
                f"{self.batch_setting} or task.episode_len",
            ),
            Need(
                "the chunks being played",
                chunk_size * (2 * match + 20_000 + episode * bool(self.task.compilable))
                + 3 * FLOAT * self.policy.trunk.n_weights,
                "rank",
                "chunk_size, task.episode_len or the network's layer sizes",
            ),
        ]

    @property
    def gpu_bytes_per_child(self) -> int:
        """About what a chunk takes on a GPU: for parents, noise, weights, state and transitions."""
        steps = self._episode_bytes() if self.task.compilable else 0
        return self.match_size * (4 * FLOAT * self.genotype_size + 20_000 + 2 * steps)

    def traffic(self, chunk_size: int, n_ranks: int, root_is_busy: bool) -> int:
        """Return a generation's bytes of recipes and results, if no episode ends early."""
        n_players = max(1, n_ranks - root_is_busy)
        longest = count_chunks(self.batch_size, n_players) + count_chunks(self.n_extra, n_players)
        remote = self.batch_size if root_is_busy else self.batch_size - self.batch_size // n_ranks
        scores = (n_ranks - 1) * longest * (20 + FLOAT * self.task.spec.descriptor_size)
        recipes = (self.batch_size + self.n_extra) * (RECIPE.itemsize + 1) + _HEADER_BYTES
        return self.match_size * (recipes + scores + remote * self._episode_bytes())

    def _episode_bytes(self) -> int:
        step = transition_dtype(self.task.spec).itemsize if self.records_transitions else 0
        return step * self.task.episode_len + self.extra_bytes
