"""What the run loop needs of an algorithm."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

from pydantic import Field

from refqd_mpi.common.memory import Need
from refqd_mpi.common.settings import Settings
from refqd_mpi.common.spare_cores import Learning
from refqd_mpi.common.trees import Arrays, Storable
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.policies.layers import Layers

State = TypeVar("State")
Row = dict[str, float | int | None]
"""One generation's metrics. Every row of a run has the same keys; None is a blank."""


class Forecast(NamedTuple):
    """The sizes that a run grows to."""

    networks: dict[str, Layers]
    disk_bytes: int
    """Two checkpoints and the results."""
    history_bytes: int
    """The memory that grows with the run's length."""
    context_bytes: int
    """Sent each generation."""


class Algorithm(Protocol[State]):
    """Making one is cheap, and starts neither JAX nor a compiler. Its methods run on rank 0."""

    workload: Workload
    generations: int
    """How many the budget pays for."""
    loop_length: int
    period: int
    """Generations in RefQD's two units, for the settings that count in those."""
    learns: Learning
    result_name: str
    headline: Sequence[str]
    """The metrics that progress lines show."""

    def memory_needs(self) -> list[Need]:
        """Return its needs besides the evaluator's."""

    def forecast(self, generations: int) -> Forecast: ...

    def budget_note(self) -> str | None:
        """Return what the user should know about how the budget became `generations`."""

    def init(self, evaluator: Evaluator) -> tuple[State, Row]:
        """Run generation 0."""

    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        """Run one generation. The old state must not be used afterwards."""

    def save(self, evaluator: Evaluator, state: State) -> Storable:
        """Return all that `restore` needs for the run to go on bit for bit."""

    def restore(self, evaluator: Evaluator, arrays: Arrays) -> State: ...

    def result(self, evaluator: Evaluator, state: State) -> Storable: ...

    def reduced_result(self, state: State) -> Arrays:
        """Return a small record of the run, without weights."""


class Framework(Settings):
    """An algorithm's own settings."""

    analysis: ClassVar[str]
    """The module that knows its saved runs: see `analysis.frameworks`."""

    name: str = Field(frozen=True)

    @abstractmethod
    def algorithm(self, config: Any) -> Algorithm[Any]:
        """Build it from the whole configuration, or raise a `Refusal` if the parts do not fit."""
