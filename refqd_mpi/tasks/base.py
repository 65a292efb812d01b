"""What every task provides."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

from jax import Array
from pydantic import Field

from refqd_mpi.common.settings import Count, Integer, Settings


@dataclass(frozen=True)
class TaskSpec:
    observation_size: int
    action_size: int
    descriptor_low: tuple[float, ...]
    descriptor_high: tuple[float, ...]
    qd_offset: float
    """Added to the fitness of each filled cell in the QD score."""
    discrete_actions: bool = False

    @property
    def descriptor_size(self) -> int:
        return len(self.descriptor_low)


class Step(NamedTuple):
    """What one action leads to, for one environment."""

    state: Any
    observation: Array
    reward: Array
    done: Array
    """A boolean: whether the task itself ends the episode. The time limit is not its concern."""
    descriptor: Array
    """The episode's descriptor, if this step is its last."""


class Dynamics(Protocol):
    """Pure JAX functions of one environment."""

    def reset(self, key: Array) -> tuple[Any, Array]:
        """Return a first state, which may be any tree of arrays, and its observation."""

    def step(self, state: Any, action: Array) -> Step: ...


class Task(Settings):
    """A task's settings, which also know how to build it."""

    family: ClassVar[str]
    """The first half of the name of the networks that suit it."""

    name: str = Field(frozen=True)
    episode_len: Count = 250
    total_steps: Integer = Field(150_000_000, ge=1)
    log_period: Count = 10
    reeval_period: Count = 1

    @property
    @abstractmethod
    def spec(self) -> TaskSpec:
        """Must be cheap: it is read to validate a run before anything is loaded."""

    @abstractmethod
    def dynamics(self) -> Dynamics: ...

    @abstractmethod
    def identity(self) -> list[str]:
        """Return all that `dynamics` depends on, without building it, to key a kernel with."""
