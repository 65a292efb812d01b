"""Tasks whose genotype is the argument of a function."""

from typing import Any, ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from refqd_mpi import definitions
from refqd_mpi.common.own_code import find
from refqd_mpi.common.settings import Count, Integer
from refqd_mpi.tasks.base import Film, Task, TaskSpec, descriptor_fields


class VectorTask(Task):
    """The task's name is the import path of a `FunctionTask`, unless a subclass has its own."""

    family: ClassVar[str] = "Vector"
    default_emitter: ClassVar[str] = "ME"

    episode_len: Count = Field(1, le=1)
    total_steps: Integer = Field(1_000_000, ge=1)

    @model_validator(mode="after")
    def _with_a_seed_for_each_child(self) -> Self:
        if "random_starts" in self.model_fields_set:
            return self
        return self.model_copy(update={"random_starts": self.definition.stochastic})

    @property
    def definition(self) -> definitions.FunctionTask:
        return find(self.name, definitions.FunctionTask)

    @property
    def holds_interpreter(self) -> bool:
        return not self.definition.jit

    @property
    def spec(self) -> TaskSpec:
        own = self.definition
        low, high = map(float, own.bounds)
        return TaskSpec((0,), int(own.size), genotype_bounds=(low, high), **descriptor_fields(own))

    def film(self, genotype: np.ndarray) -> Film:
        from refqd_mpi.tasks.pictures import as_picture, draw_values

        def draw(_: int) -> Any:
            own = self.definition
            return (
                as_picture(own.draw(genotype)) if own.draw else draw_values(genotype, *own.bounds)
            )

        return Film(1, 1.0, draw)
