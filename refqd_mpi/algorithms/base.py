"""What the run loop needs of an algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.common.memory import Need
from refqd_mpi.common.team import Learning
from refqd_mpi.common.trees import Arrays, Storable
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.policies.network import Network
from refqd_mpi.results.elites import Origin

State = TypeVar("State")
Row = dict[str, float | int | None]
"""One generation's metrics. Every row of a run has the same keys; None is a blank."""


class Forecast(NamedTuple):
    """The sizes that a run grows to."""

    networks: dict[str, Network]
    disk_bytes: int
    """The size of two checkpoints and the results."""
    history_bytes: int
    """The memory that grows with the run's length."""
    context_bytes: int
    """The size of what rank 0 sends to all ranks each generation."""


class Algorithm(ABC, Generic[State]):
    """A search that advances by generations, over a state that it returns and is given back.

    Making one is cheap, and starts neither JAX nor a compiler. Its methods run on rank 0.
    """

    workload: TaskWorkload
    generations: int
    """The number of generations that the budget pays for."""
    loop_length = 1
    period = 1
    """The generations in one of RefQD's loops and periods, in which some settings count."""
    learns: Learning = "never"
    result_name: str
    side_results: Mapping[str, str] = {}
    """A description for the user of each further result file, by the file's name."""
    headline: Sequence[str]
    """The metrics that progress lines show."""
    origin: Origin | None = None
    """The archive that the run starts from, once `check_inputs` or `recall` has been called."""

    @abstractmethod
    def memory_needs(self) -> list[Need]:
        """Return the memory that the algorithm needs, besides the evaluator's."""

    @abstractmethod
    def forecast(self, generations: int) -> Forecast:
        """Return the sizes that a run of so many generations grows to."""

    def budget_note(self) -> str | None:
        """Return what the user should know about how the budget became `generations`."""
        return None

    def check_inputs(self) -> None:
        """Raise a `Refusal` if a file that only `init` reads will not do."""
        return

    def recall(self, origin: Origin) -> None:
        """Take in what a stored run recorded of its start, on which `generations` may depend."""
        self.origin = origin

    def is_save_point(self, generation: int, is_last: bool) -> bool:
        """Return whether this generation's result is to be kept for good."""
        return False

    def save_point(self, evaluator: Evaluator, state: State) -> Storable | None:
        """Return what a save point holds, or None if there is nothing new to keep."""
        return self.result(evaluator, state)

    def prepare(self, report: Callable[[str], None]) -> None:
        """Do ahead of `init` what may be slow, using no other rank.

        Tell `report` what is being done once it is known to be slow. From then on the user sees
        progress, and a signal may end the work with an exception at any line.
        """
        return

    @abstractmethod
    def init(self, evaluator: Evaluator) -> tuple[State, Row]:
        """Run generation 0, and return the first state and its metrics."""

    @abstractmethod
    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        """Return the next generation's state and metrics. The old state must not be used again."""

    @abstractmethod
    def save(self, evaluator: Evaluator, state: State) -> Storable:
        """Return all that `restore` needs for the run to go on bit for bit."""

    @abstractmethod
    def restore(self, evaluator: Evaluator, arrays: Arrays) -> State:
        """Return the state that `save` gave these arrays for, and refill the evaluator's store."""

    @abstractmethod
    def result(self, evaluator: Evaluator, state: State) -> Storable:
        """Return the arrays of the file `result_name`, from which users load their policies."""

    def side_result(self, name: str, evaluator: Evaluator, state: State) -> Storable | None:
        """Return one of the `side_results`, if there is one yet. It may have its own generation."""
        return None

    @abstractmethod
    def reduced_result(self, state: State) -> Arrays:
        """Return a small record of the run, without weights."""
