"""`task=robot.xml`: a task that its settings put together from the ready-made parts."""

import dataclasses
from typing import Annotated, Any, Self

import numpy as np
from jax import Array
from pydantic import AfterValidator, Field, model_validator

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.settings import AS_TUPLE, NonNegative, Positive
from refqd_mpi.tasks import objectives
from refqd_mpi.tasks.base import TaskSpec
from refqd_mpi.tasks.changeable import Names
from refqd_mpi.tasks.descriptors import Anatomy, Readers, joined
from refqd_mpi.tasks.mujoco import changes
from refqd_mpi.tasks.mujoco.data import Data
from refqd_mpi.tasks.mujoco.defaults import FREE, SLIDE
from refqd_mpi.tasks.mujoco.model import id_of, listing, main_body
from refqd_mpi.tasks.mujoco.user import OwnModel

_SLOWEST, _MARGIN = -3.0, 1.1
"""For the default reference point: a mean speed in m/s, and a factor on the greatest cost."""


class ModelFile(OwnModel):
    """Its name is the end of the path that was typed. docs/mujoco.md explains the settings."""

    file: Annotated[str, Field(min_length=1), AfterValidator(lambda path: str(anchored(path)))]
    body: str | None = None
    feet: Names = ()
    final_position: Positive | None = None
    forward_weight: float | None = None
    control_weight: NonNegative = 0.001
    power_weight: NonNegative = 0.0
    alive_bonus: float | None = None
    min_height: float | None = None
    max_tilt: Annotated[float, Field(gt=0, lt=180)] | None = None
    keyframe: str | None = None
    start_noise: NonNegative = definitions.MujocoTask.start_noise
    qd_offset: float | None = None
    multi_objective: bool = False
    reference_point: Annotated[tuple[float, ...], AS_TUPLE] = ()

    @model_validator(mode="after")
    def _objectives_have_a_meaning(self) -> Self:
        if self.reference_point and not self.multi_objective:
            raise ValueError("task.reference_point needs emitter=MOME or task.multi_objective=true")
        if not self.multi_objective:
            return self
        if not (self._forward_weight and (self.control_weight or self.power_weight)):
            raise ValueError(
                "emitter=MOME and task.multi_objective=true set speed against energy, so they need "
                "task.forward_weight, and task.control_weight or task.power_weight, other than 0"
            )
        if len(self.reference_point) != 2 and (self.reference_point or self.power_weight):
            raise ValueError(
                f"task.reference_point has {len(self.reference_point)} values, and needs 2: the "
                "lowest forward reward of interest, and minus the highest cost"
            )
        return self

    @property
    def marks(self) -> list[str]:
        return super().marks + ["multi-objective"] * self.multi_objective

    @property
    def spec(self) -> TaskSpec:
        spec = super().spec
        most_cost = self.control_weight * spec.action_size * self.episode_len
        offset = most_cost if self.qd_offset is None else self.qd_offset
        if not self.multi_objective:
            return dataclasses.replace(spec, qd_offset=offset)
        slowest = _SLOWEST * abs(self._forward_weight) * self.episode_len
        point = self.reference_point or (slowest, -round(_MARGIN * most_cost, 9))
        return dataclasses.replace(spec, qd_offset=offset, reference_point=point)

    def anatomy(self) -> Anatomy:
        anatomy = self.anatomy_of(self._without_descriptor(), self.body)
        return anatomy._replace(feet=self.feet, reach=self.final_position or anatomy.reach)

    def readers(self) -> Readers:
        return changes.readers(self.body, self.feet)

    def definition(self) -> definitions.MujocoTask:
        names = [name for name in ("feet", "final_position") if getattr(self, name)]
        task = self._without_descriptor()
        if not names:
            return task
        return changes.described(task, joined(names, (), self.anatomy(), self.readers()))

    def _without_descriptor(self) -> definitions.MujocoTask:
        if not anchored(self.file).is_file():
            several = " For one run per file, use the command sweep." * ("," in self.file)
            raise Refusal(
                f"there is no file {self.file}.{several} If a stored run's model has moved, "
                "correct task.file in its cfg.yaml"
            )
        return definitions.MujocoTask(
            model=self.file,
            reward=self._reward,
            done=self._has_fallen if self._can_fall else None,
            keyframe=self.keyframe,
            start_noise=self.start_noise,
            reference_point=(0.0, 0.0) * self.multi_objective,  # The spec has the real one.
            objective_names=objectives.OBJECTIVE_NAMES * self.multi_objective,
        )

    def check_new_run(self) -> None:
        super().check_new_run()
        height = self.rules().home.xpos[self._body_id(), 2]
        if self.min_height is not None and height < self.min_height:
            raise Refusal(
                f"task={self.name}: {self._body_name()} starts at a height of {height:.4g}, below "
                f"task.min_height={self.min_height:g}, so every episode would end at once"
            )

    def notes(self) -> list[str]:
        model = self.model()
        joints = model.jnt_type[model.jnt_bodyid == self._body_id()]
        is_followed = self._forward_weight or self.final_position
        if self.body is not None or not is_followed or np.isin(joints, (FREE, SLIDE)).any():
            return super().notes()
        pinned = (
            f"{self.name} is scored by where {self._body_name()} goes, which only turns on its "
            "joint; task.body names another body"
        )
        return [*super().notes(), pinned]

    def require_descriptor(self) -> None:
        if not self.spec.descriptor_size:
            raise Refusal(
                f"task={self.name} has no descriptor, which MAP-Elites needs. Name geoms or bodies "
                "in task.feet=[a,b], give task.final_position=METRES, choose a "
                "task.descriptor, or use framework=GA. " + listing(self.model(), ["geom", "body"])
            )

    @property
    def _forward_weight(self) -> float:
        """A robot that is described by where it ends should be free to go anywhere."""
        given = self.forward_weight
        return float(self.final_position is None) if given is None else given

    @property
    def _can_fall(self) -> bool:
        return self.min_height is not None or self.max_tilt is not None

    def _body_id(self) -> int:
        model = self.model()
        return main_body(model) if self.body is None else id_of(model, "body", self.body)

    def _body_name(self) -> str:
        number = self._body_id()
        return self.model().body(number).name or f"body {number}"

    def _reward(self, data: Data) -> Any:
        data.body(self.body)  # A wrong name is refused even if nothing else uses it.
        forward = self._forward_weight and self._forward_weight * data.forward_speed(self.body)
        cost = self.control_weight * data.control_cost()
        if self.power_weight:
            cost += self.power_weight * data.power()
        if self.multi_objective:
            return [forward, -cost]
        bonus = float(self._can_fall) if self.alive_bonus is None else self.alive_bonus
        return forward - cost + (bonus * ~self._has_fallen(data) if self._can_fall else bonus)

    def _has_fallen(self, data: Data) -> Array:
        return data.has_fallen(self.body, min_height=self.min_height, max_tilt=self.max_tilt)
