"""What users may change of any robot: gravity, friction, its actuators and its descriptor."""

import functools
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from refqd_mpi.common.errors import nearest
from refqd_mpi.common.kwargs import Kwargs
from refqd_mpi.common.settings import AS_TUPLE, Factors, Positive
from refqd_mpi.common.user_code import blaming, is_import_path
from refqd_mpi.definitions import Descriptor
from refqd_mpi.tasks import actuators, descriptors
from refqd_mpi.tasks.base import JaxTask
from refqd_mpi.tasks.descriptors import READY_MADE, Anatomy, Readers
from refqd_mpi.tasks.fingerprint import fingerprint, require_pure
from refqd_mpi.tasks.numerics import fixed_numerics


def _names(value: Any) -> Any:
    """Read `[a,b]` or `a` as text, so that a name such as `1` or `arm/tip` stays what it is."""
    if isinstance(value, str):
        listed = value.strip().removeprefix("[").removesuffix("]")
        value = [name.strip().strip("'\"") for name in listed.split(",")] if listed.strip() else []
    if isinstance(value, list | tuple) and len(set(value)) < len(value):
        raise ValueError("has a name twice")
    return tuple(value) if isinstance(value, list) else value


def _known_descriptors(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in (name for name in names if name not in READY_MADE and not is_import_path(name)):
        hint = f"; did you mean {guess}?" if (guess := nearest(name, READY_MADE)) else ""
        raise ValueError(
            f"takes {', '.join(READY_MADE)}, or a refqd_mpi.Descriptor as my_file:name{hint}"
        )
    return names


def _as_vector(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool) and value >= 0:
        return (0.0, 0.0, 0.0 - value)
    if value is not None and not (isinstance(value, list | tuple) and len(value) == 3):
        raise ValueError("should be the pull downwards in m/s², such as 3.7, or a vector [x,y,z]")
    return value and tuple(value)


def _as_bounds(value: Any) -> Any:
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    if not (is_pair and all(isinstance(x, int | float) for x in value) and value[0] < value[1]):
        raise ValueError("takes [lowest,highest] for each dimension, as in [[0,1],[-5,5]]")
    return tuple(value)


Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
_Bounds = Annotated[tuple[float, float], BeforeValidator(_as_bounds)]


class ChangeableRobot(JaxTask):
    """A task on a robot, on Brax or on MuJoCo. By default each setting leaves it as it is."""

    gravity: Annotated[tuple[float, float, float] | None, BeforeValidator(_as_vector)] = None
    friction_scale: Positive | None = None
    strength: Factors = Kwargs()
    descriptor: Annotated[Names, AfterValidator(_known_descriptors)] = ()
    descriptor_bounds: Annotated[tuple[_Bounds, ...], AS_TUPLE] = ()

    @model_validator(mode="after")
    def _bounds_have_a_descriptor(self) -> Self:
        if self.descriptor_bounds and not self.descriptor:
            raise ValueError(
                "task.descriptor_bounds needs task.descriptor, such as feet or final_position"
            )
        return self

    @abstractmethod
    def anatomy(self) -> Anatomy:
        """Return what the ready-made descriptors need to know. For a built-in it loads nothing."""

    @abstractmethod
    def readers(self) -> Readers:
        """Return the functions of the ready-made descriptors."""

    @abstractmethod
    def trace_descriptor(self) -> Any:
        """Return a jaxpr that holds all that the chosen descriptor computes."""

    @property
    def marks(self) -> list[str]:
        """The words for whatever makes it another task than its namesakes."""
        described = [f"descriptor={'+'.join(self.descriptor)}"] if self.descriptor else []
        return self._physics_marks + described

    @property
    def label(self) -> str:
        return f"{self.name} ({', '.join(self.marks)})" if self.marks else self.name

    @property
    def changes_physics(self) -> bool:
        """Whether its gravity, friction or any strength is set."""
        return bool(self._physics_marks)

    @property
    def user_descriptors(self) -> list[str]:
        return list(filter(is_import_path, self.descriptor))

    @property
    def is_users(self) -> bool:
        return bool(self.user_descriptors)

    @property
    def cells_ignore_units(self) -> bool:
        return self.is_users or bool(self.descriptor)

    def chosen_descriptor(self) -> Descriptor | None:
        """Return what `task.descriptor` names as one, or None if the task keeps its own."""
        if not self.descriptor:
            return None
        return descriptors.joined(
            self.descriptor, self.descriptor_bounds, self.anatomy(), self.readers()
        )

    def identity(self) -> list[str]:
        """A subclass adds all that its model and its functions depend on."""
        changes = (self.gravity, self.friction_scale, self.strength)
        sources = (__file__, actuators.__file__, descriptors.__file__)
        return [
            repr((changes, self.descriptor, self.user_descriptors and self.fingerprint())),
            *(Path(source).read_text(encoding="utf-8") for source in sources),
        ]

    def fingerprint(self) -> str | None:
        if not (self.user_descriptors and (chosen := self.chosen_descriptor())):
            return None
        return f"{_traced(self)}{''.join(f'{flag:d}' for flag in chosen.averaged)}"

    def check_new_run(self) -> None:
        if self.user_descriptors:
            name = f"task.descriptor={','.join(self.user_descriptors)}"
            with blaming(name), fixed_numerics():
                require_pure(name, _traced(self), self.trace_descriptor)

    @property
    def _physics_marks(self) -> list[str]:
        marks = [f"gravity=[{','.join(f'{x:g}' for x in self.gravity)}]"] if self.gravity else []
        marks += [f"friction_scale={self.friction_scale:g}"] if self.friction_scale else []
        return marks + [f"strength.{name}={factor:g}" for name, factor in self.strength.items()]


@functools.lru_cache(maxsize=8)
def _traced(task: ChangeableRobot) -> str:
    with blaming(f"task.descriptor={','.join(task.user_descriptors)}"), fixed_numerics():
        return fingerprint(task.trace_descriptor())
