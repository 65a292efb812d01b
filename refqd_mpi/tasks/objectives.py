"""What the five robots share on Brax and on MuJoCo: above all, speed against energy.

The objectives follow Janmohamed, Pierrot and Cully, "Improving the Data Efficiency of
Multi-Objective Quality-Diversity through Gradient Assistance and Crowding Exploration" (2023).
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from refqd_mpi.common.settings import AS_TUPLE
from refqd_mpi.tasks.actuators import actuators_in, names_of, strengths
from refqd_mpi.tasks.base import TaskSpec
from refqd_mpi.tasks.changeable import ChangeableRobot
from refqd_mpi.tasks.descriptors import Anatomy, ready_made, spec_fields

RobotName = Literal["hopper", "walker2d", "halfcheetah", "ant", "humanoid"]
OBJECTIVE_NAMES = ("forward reward", "minus control cost")
_MARGIN = 1.1
"""Keeps the reference point strictly below a policy whose actions are all at their limits."""


class _Worst(NamedTuple):
    """The worst that a robot does in an episode, as a mean over `episode_len` steps."""

    forward_reward: float
    """Physics sets no exact limit. This lies well below what random policies reach."""
    squared_actions: float
    cost_weight: float


_WORST: Mapping[str, _Worst] = {
    "hopper": _Worst(-3.0, 3, 0.001),
    "walker2d": _Worst(-3.0, 6, 0.001),
    "halfcheetah": _Worst(-3.0, 6, 0.1),
    "ant": _Worst(-3.0, 8, 0.5),
    "humanoid": _Worst(-3.0, 17 * 0.4**2, 0.1),  # Its controls reach ±0.4.
}
_ANATOMIES: Mapping[str, Anatomy] = {
    "hopper": Anatomy(["foot"], (), 1.25, 30, "x"),
    "walker2d": Anatomy(["right foot", "left foot"], (), 1.25, 30, "x"),
    "halfcheetah": Anatomy(["back foot", "front foot"], (), 0.7, 100, "x"),
    "ant": Anatomy([f"foot {number}" for number in (1, 2, 3, 4)], (), 0.75, 30),
    "humanoid": Anatomy(["right foot", "left foot"], (), 1.4, 30),
}


def reference_point(robot: str, episode_len: int, cost_weight: float | None) -> tuple[float, ...]:
    """Return a point below a robot's two returns. Without a `cost_weight`, it has its own."""
    worst = _WORST[robot]
    cost = _MARGIN * (cost_weight or worst.cost_weight) * worst.squared_actions
    return worst.forward_reward * episode_len, -round(cost * episode_len, 9)


class StandardRobotTask(ChangeableRobot):
    """A task on one of the five robots, which may set speed against energy."""

    single_objective_reason: ClassVar[str | None] = None
    """Why speed against energy has no meaning on it, if that is so."""

    robot: RobotName = Field(frozen=True)
    offset_per_step: float = Field(frozen=True)
    multi_objective: bool = False
    reference_point: Annotated[tuple[float, ...], AS_TUPLE] = ()
    """If it is empty, the robot's own applies, which grows with `episode_len`."""

    @model_validator(mode="after")
    def _objectives_have_a_meaning(self) -> Self:
        if self.multi_objective and self.single_objective_reason:
            raise ValueError(
                f"task={self.name} {self.single_objective_reason}, so it cannot set speed against "
                "energy, as emitter=MOME and task.multi_objective=true ask. Use one of the plain "
                "*_uni tasks, antnotrap, anttrap or humanoidtrap"
            )
        if self.reference_point and not self.multi_objective:
            raise ValueError("task.reference_point needs emitter=MOME or task.multi_objective=true")
        if len(self.reference_point) not in (0, 2):
            raise ValueError(
                f"task.reference_point has {len(self.reference_point)} values, and "
                f"task={self.name} has 2 objectives: {' and '.join(OBJECTIVE_NAMES)}"
            )
        return self

    @model_validator(mode="after")
    def _actuators_exist(self) -> Self:
        if self.strength:
            strengths(self.strength, actuators_in(self.model_file))
        return self

    @property
    @abstractmethod
    def model_file(self) -> Path:
        """The robot's MJCF file."""

    @property
    @abstractmethod
    def own_spec(self) -> TaskSpec:
        """The spec with the task's own descriptor, and one objective."""

    @property
    def spec(self) -> TaskSpec:
        spec, chosen = self._with_objectives(self.own_spec), self.chosen_descriptor()
        return dataclasses.replace(spec, **spec_fields(chosen)) if chosen else spec

    @property
    def marks(self) -> list[str]:
        return super().marks + ["multi-objective"] * self.multi_objective

    def anatomy(self) -> Anatomy:
        return _ANATOMIES[self.robot]._replace(actuators=names_of(actuators_in(self.model_file)))

    def names_in(self, descriptor: str) -> tuple[str, ...]:
        """Return what figures call the dimensions of a ready-made descriptor."""
        return tuple(ready_made(descriptor, self.anatomy(), self.readers()).names)

    @property
    def cost_weight(self) -> float | None:
        """The weight of the control cost, if it is not the robot's own."""
        return None

    def _with_objectives(self, spec: TaskSpec) -> TaskSpec:
        """Return the spec with speed and energy as its objectives, if the settings ask for them."""
        if not self.multi_objective:
            return spec
        own = reference_point(self.robot, self.episode_len, self.cost_weight)
        return dataclasses.replace(
            spec,
            n_objectives=2,
            reference_point=self.reference_point or own,
            objective_names=OBJECTIVE_NAMES,
        )
