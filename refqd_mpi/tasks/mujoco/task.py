"""What the built-in MuJoCo tasks and those of users share."""

import copy
import functools
from abc import abstractmethod
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np

from refqd_mpi import definitions
from refqd_mpi.common.settings import Count, NonNegative, Positive
from refqd_mpi.tasks import speeds
from refqd_mpi.tasks.actuators import strengths
from refqd_mpi.tasks.base import Video
from refqd_mpi.tasks.changeable import ChangeableRobot
from refqd_mpi.tasks.mujoco import changes, defaults
from refqd_mpi.tasks.mujoco.dynamics import MujocoDynamics
from refqd_mpi.tasks.mujoco.mjx_physics import MjxPhysics
from refqd_mpi.tasks.mujoco.model import control_range, id_of, load_model, set_options
from refqd_mpi.tasks.mujoco.physics import MakePhysics
from refqd_mpi.tasks.mujoco.rules import Rules
from refqd_mpi.tasks.numerics import fixed_numerics

_OPTIONS = ("integrator", "solver", "iterations", "ls_iterations", "tolerance", "timestep")
_SOURCES = (
    *("changes", "data", "defaults", "dynamics", "mjx_physics"),
    *("model", "physics", "rules", "task"),
)


class MujocoTask(ChangeableRobot):
    """A task on a MuJoCo model. Each setting that is None leaves the model's own value."""

    integrator: Literal["Euler", "RK4", "implicit", "implicitfast"] | None = None
    solver: Literal["Newton", "CG", "PGS"] | None = None
    """Unless PGS is asked for here, Newton replaces it on every engine, because MJX lacks it."""
    iterations: Count | None = None
    ls_iterations: Count | None = None
    tolerance: NonNegative | None = None
    timestep: Positive | None = None
    frame_skip: Count | None = None

    @abstractmethod
    def definition(self) -> definitions.MujocoTask:
        """Return its functions, and the absolute path of its model."""

    @property
    def options(self) -> dict[str, Any]:
        """Those of the model's options that the settings override."""
        return {name: value for name in _OPTIONS if (value := getattr(self, name)) is not None}

    def rules(self) -> Rules:
        """Load the model and trace the task's own functions, once in each process."""
        return _rules(self)

    def model(self) -> Any:
        """Return the `MjModel` as it is played. All callers share it, and must not change it."""
        return self.rules().model

    def dynamics(self, physics: MakePhysics = MjxPhysics) -> MujocoDynamics:
        """Build the task's functions on MJX, or raise `BeyondMjx`; or else on other `physics`."""
        return MujocoDynamics(self.rules(), physics)

    def identity(self) -> list[str]:
        return [
            *super().identity(),
            repr((self.options, self.frame_skip)),
            *(f"{package} {version(package)}" for package in ("mujoco", "mujoco-mjx")),
            Path(speeds.__file__).read_text(encoding="utf-8"),
            *(Path(__file__).with_stem(name).read_text(encoding="utf-8") for name in _SOURCES),
        ]

    def trace_descriptor(self) -> Any:
        return self.rules().trace()

    def change_physics(self, model: Any) -> None:
        """Give an `MjModel` the gravity, friction and strengths of the settings, in place."""
        factors = strengths(self.strength, changes.actuators_of(model))
        changes.change_model(model, self.gravity, self.friction_scale or 1.0, factors)

    def control_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (nu,) controls that the actions -1 and 1 stand for. This loads the model."""
        return control_range(self.model())

    def layout(self) -> dict[str, np.ndarray]:
        low, high = np.array(self.control_range(), np.float32)
        return super().layout() | {"action_low": low, "action_high": high}

    def speedometer(self) -> speeds.Speedometer:
        return speeds.of_joints(self.model())

    def video(self, states: Any) -> Video:
        from refqd_mpi.tasks.drawing import video_of_joints

        return video_of_joints(self.model(), states.qpos, self.rules().dt)

    def load(self) -> Rules:
        """Do what `rules` does, afresh."""
        import mujoco

        definition = self.definition()
        model = copy.copy(load_model(Path(definition.model)))
        if chosen := self.chosen_descriptor():
            definition = changes.described(definition, chosen)
        self.change_physics(model)
        options = self.options
        if model.opt.solver == mujoco.mjtSolver.mjSOL_PGS:
            options.setdefault("solver", "Newton")
        set_options(model, options)
        # MJX ignores sleep, and in C it would keep a state that cannot be saved.
        model.opt.enableflags &= ~int(mujoco.mjtEnableBit.mjENBL_SLEEP)
        if definition.keyframe is not None:
            _place_mocap_bodies(model, id_of(model, "keyframe", definition.keyframe))
        frame_skip = self.frame_skip or definition.frame_skip or defaults.frame_skip(model)
        with fixed_numerics():
            return Rules(definition, model, frame_skip)


@functools.lru_cache(maxsize=8)
def _rules(task: MujocoTask) -> Rules:
    return task.load()


def _place_mocap_bodies(model: Any, keyframe: int) -> None:
    """Nothing moves them later, so their pose in the keyframe can be part of the model."""
    bodies = model.body_mocapid >= 0
    model.body_pos[bodies] = model.key_mpos[keyframe].reshape(-1, 3)
    model.body_quat[bodies] = model.key_mquat[keyframe].reshape(-1, 4)
