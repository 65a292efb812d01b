"""A user's own MuJoCo model, with the functions of a `refqd_mpi.MujocoTask`."""

import dataclasses
import functools
import hashlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import model_validator

from refqd_mpi import definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import start_folder
from refqd_mpi.common.source import Source
from refqd_mpi.common.user_code import blaming, import_module_of
from refqd_mpi.tasks.actuators import names_of
from refqd_mpi.tasks.base import TaskSpec, descriptor_fields
from refqd_mpi.tasks.descriptors import Anatomy, Readers
from refqd_mpi.tasks.fingerprint import fingerprint, require_pure, with_extras
from refqd_mpi.tasks.mujoco import changes
from refqd_mpi.tasks.mujoco.digests import digest_of_files, digest_of_model
from refqd_mpi.tasks.mujoco.model import home_of, id_of, load_model, main_body, warnings_on
from refqd_mpi.tasks.mujoco.rules import Rules
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.numerics import fixed_numerics, float64_is_on, narrow_bounds

_REACH = 10.0
"""The metres within which a robot is taken to end, unless its settings say."""


class _Loaded(NamedTuple):
    rules: Rules
    files: str
    traced: str
    """The fingerprint of the task's own functions."""
    fingerprint: str
    """That, with the model and all else that decides a score."""


class OwnModel(MujocoTask):
    """A task on a user's model, which is loaded and traced once in each process."""

    @property
    def is_users(self) -> bool:
        return True

    @property
    def spec(self) -> TaskSpec:
        rules = self.rules()
        return TaskSpec(
            (rules.observation_size,),
            rules.model.nu,
            extras=rules.extras,
            observation_space=rules.observation_space,
            **descriptor_fields(rules.definition),
        )

    def rules(self) -> Rules:
        return _load(self).rules

    def anatomy(self) -> Anatomy:
        return self.anatomy_of(self.definition(), None)

    @staticmethod
    def anatomy_of(task: definitions.MujocoTask, body: str | None) -> Anatomy:
        """Return that of a definition's robot, by that body or the main one, without feet."""
        model = load_model(Path(task.model))
        number = main_body(model) if body is None else id_of(model, "body", body)
        height = round(float(home_of(model, task.keyframe).xpos[number, 2]), 6)
        controls = np.repeat(names_of(changes.actuators_of(model)), model.actuator_ctrlnum)
        return Anatomy((), controls.tolist(), height, _REACH)

    def readers(self) -> Readers:
        return changes.readers(None, ())

    def identity(self) -> list[str]:
        return [*super().identity(), self.fingerprint()]

    def fingerprint(self) -> str:
        return _load(self).fingerprint

    def digest_of_files(self) -> str:
        return _load(self).files

    def notes(self) -> list[str]:
        model, definition = self.model(), self.rules().definition
        notes = narrow_bounds(self.name, "descriptors", definition.descriptor_bounds)
        notes += (f"MuJoCo, on {self.name}: {x}" for x in warnings_on(Path(definition.model)))
        if not self.solver and load_model(Path(definition.model)).opt.solver != model.opt.solver:
            notes.append(
                f"{self.name} is solved with Newton's method, because MJX lacks the model's PGS; "
                "task.solver=PGS keeps that, on engine=mujoco"
            )
        if load_model(Path(definition.model)).opt.enableflags != model.opt.enableflags:
            notes.append(f"no body of {self.name} sleeps, so that episodes repeat exactly")
        if count := np.count_nonzero(np.diff(model.actuator_ctrlrange) <= 0):
            notes.append(
                f"{count} of the {model.nu} controls of {self.name} have no ctrlrange, so they "
                "range from -1 to 1"
            )
        return notes


@functools.lru_cache(maxsize=8)
def _load(task: OwnModel) -> _Loaded:
    try:
        with blaming(task.name), fixed_numerics():
            rules = task.load()
            traced = fingerprint(rules.trace())
    except Refusal as refusal:
        raise Refusal(f"task={task.name}: {refusal}") from None
    reads = (rules.at_reset, rules.after_step, rules.kept)
    parts = (traced, digest_of_model(rules.model), reads, rules.frame_skip, rules.averaged)
    whole = with_extras(hashlib.sha256(repr(parts).encode()).hexdigest(), rules.extras)
    return _Loaded(rules, digest_of_files(Path(rules.definition.model)), traced, whole)


class UserMujoco(OwnModel):
    """A user's `MujocoTask`. The task's name is its import path."""

    @model_validator(mode="before")
    @classmethod
    def _with_its_own_length(cls, values: dict[str, Any]) -> dict[str, Any]:
        definition = Source.of(values).find(definitions.MujocoTask)
        float64_is_on(values["name"])  # A run is about to turn that off.
        return {"episode_len": definition.episode_len, **values}

    def definition(self) -> definitions.MujocoTask:
        definition = self.source.find(definitions.MujocoTask)
        file = getattr(import_module_of(self.name), "__file__", None)  # A notebook has none.
        folder = (start_folder() / file).parent if file else start_folder()
        return dataclasses.replace(definition, model=folder / Path(definition.model).expanduser())

    def check_new_run(self) -> None:
        with blaming(self.name), fixed_numerics():
            require_pure(f"task={self.name}", _load(self).traced, self.rules().trace)

    def notes(self) -> list[str]:
        float32 = f"JAX's float64 is turned on, but the functions of {self.name} get float32"
        return super().notes() + [float32] * float64_is_on(self.name)

    def require_descriptor(self) -> None:
        if not self.spec.descriptor_size:
            raise Refusal(
                f"task={self.name} has no descriptor, which MAP-Elites needs; give its MujocoTask "
                "one, or use framework=GA"
            )
