"""A Gymnasium environment with a user's descriptor. The task's name is its import path."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from refqd_mpi.common.errors import Failure
from refqd_mpi.definitions import GymTask
from refqd_mpi.tasks.base import TaskSpec, descriptor_fields
from refqd_mpi.tasks.gym import Gym
from refqd_mpi.tasks.numerics import float64_is_on, narrow_bounds, precision


class UserGym(Gym):
    """A user's `GymTask`, whose descriptor is a function of a whole episode."""

    describes_observations: ClassVar[bool] = True

    @property
    def spec(self) -> TaskSpec:
        fields = descriptor_fields(self.source.find(GymTask))
        return dataclasses.replace(super().spec, fitness_dtype=np.float64, **fields)

    def notes(self) -> list[str]:
        bounds = self.source.find(GymTask).descriptor_bounds
        return [*super().notes(), *narrow_bounds(self.name, "descriptors", bounds)]

    def describe(
        self, observations: np.ndarray, actions: np.ndarray, infos: Sequence[Any] = ()
    ) -> np.ndarray:
        definition, spaces = self.source.find(GymTask), self.factory.spaces
        if definition.descriptor is None:
            return super().describe(observations, actions)
        if self.describes_in_float64:
            observations = observations.astype(float, copy=False)
        episode = spaces.episode(observations, actions)  # Copies, since it may alter them.
        with precision(float64_is_on(self.name)):
            given = definition.descriptor(*episode, *[infos] * definition.describes_infos)
        descriptor, size = np.asarray(given, np.float32).ravel(), len(definition.descriptor_bounds)
        if len(descriptor) != size:
            raise Failure(
                f"task={self.name}: the descriptor has {len(descriptor)} values, not {size}"
            )
        return descriptor
