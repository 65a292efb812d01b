"""A Gymnasium environment with a user's descriptor. The task's name is its import path."""

import dataclasses
from typing import ClassVar

import numpy as np

from refqd_mpi.common.errors import Failure
from refqd_mpi.common.own_code import find
from refqd_mpi.definitions import GymTask
from refqd_mpi.tasks.base import TaskSpec, descriptor_fields
from refqd_mpi.tasks.gym import Gym


class OwnGym(Gym):
    describes_observations: ClassVar[bool] = True

    @property
    def spec(self) -> TaskSpec:
        return dataclasses.replace(super().spec, **descriptor_fields(find(self.name, GymTask)))

    def describe(self, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        own, spaces = find(self.name, GymTask), self._spaces()
        given = own.descriptor(spaces.as_given(observations), np.asarray(spaces.taken(actions)))
        descriptor, size = np.asarray(given, np.float32).ravel(), len(own.descriptor_bounds)
        if len(descriptor) != size:
            raise Failure(
                f"task={self.name}: the descriptor has {len(descriptor)} values, not {size}"
            )
        return descriptor
