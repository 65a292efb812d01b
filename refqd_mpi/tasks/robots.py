"""Brax's robots, with their contacts. No physics is rewritten here."""

import contextlib
import importlib.util
import inspect
import io
import warnings
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.tasks import brax_changes, speeds
from refqd_mpi.tasks.actuators import actuators_in, strengths
from refqd_mpi.tasks.base import Dynamics, Video
from refqd_mpi.tasks.descriptors import Readers
from refqd_mpi.tasks.objectives import RobotName, StandardRobotTask
from refqd_mpi.tasks.walls import Wall, with_walls

Backend = Literal["spring", "positional", "generalized", "mjx"]


class RobotFacts(NamedTuple):
    """What is known of a robot without importing Brax, which takes seconds."""

    file_stem: str
    observation_size: int
    action_size: int
    foot_geoms: tuple[str, ...]
    """The feet are named by geom, since the ant's lower legs have no names."""
    walled_geoms: tuple[str, ...] = ()
    """The geoms that walls stop."""
    objective_terms: tuple[str, str] = ("reward_forward", "reward_ctrl")
    """Brax's names for the forward reward, and for minus the control cost."""


_LEGS = ("left", "right", "third", "fourth")
ROBOTS: Mapping[RobotName, RobotFacts] = {
    "hopper": RobotFacts("hopper", 11, 3, ("foot_geom",)),
    "walker2d": RobotFacts("walker2d", 17, 6, ("foot_geom", "foot_left_geom")),
    "halfcheetah": RobotFacts(
        "half_cheetah", 17, 6, ("bfoot", "ffoot"), (), ("reward_run", "reward_ctrl")
    ),
    "ant": RobotFacts(
        "ant",
        27,
        8,
        tuple(f"{leg}_foot_geom" for leg in _LEGS),
        ("torso_geom", *(f"{leg}_ankle_geom" for leg in _LEGS)),
    ),
    "humanoid": RobotFacts(
        "humanoid",
        244,
        17,
        ("right_foot", "left_foot"),
        ("right_shin1", "left_shin1"),
        ("reward_linvel", "reward_quadctrl"),
    ),
}


class RobotTask(StandardRobotTask):
    """A task on one of Brax's robots."""

    brax_options: ClassVar[Mapping[str, Any]] = {}
    walls: ClassVar[tuple[Wall, ...]] = ()

    backend: Backend = "spring"

    @abstractmethod
    def own_dynamics(self, robot: "Robot") -> Dynamics:
        """Build the task's functions, with its own descriptor."""

    def own_physics(self, state: Any) -> Any:
        """Return the part of their state that is Brax's."""
        return state

    @property
    def model_file(self) -> Path:
        return _brax_files(self.robot)[1]

    @property
    def marks(self) -> list[str]:
        return [self.backend] * (self.backend != "spring") + super().marks

    @property
    def cost_weight(self) -> float | None:
        return self.brax_options.get("ctrl_cost_weight")

    def identity(self) -> list[str]:
        classes = (c for c in type(self).__mro__ if issubclass(c, StandardRobotTask))
        parts: list[type] = [Wall, brax_changes.Described, *classes]
        sources = dict.fromkeys(Path(inspect.getfile(part)) for part in parts)
        return [
            *super().identity(),
            f"{type(self).__name__} {self.robot} {self.backend} {self.multi_objective}",
            *(f"{package} {version(package)}" for package in ("brax", "mujoco", "mujoco-mjx")),
            *(path.read_text(encoding="utf-8") for path in (*sources, *_brax_files(self.robot))),
        ]

    def load_robot(self) -> "Robot":
        """Import Brax, and return the robot with this task's physics and any walls."""
        options = (self.robot, self.backend, self.walls, self.multi_objective)
        self.changed((robot := Robot(*options, **self.brax_options)).env)
        return robot

    def changed(self, env: Any) -> Any:
        """Give Brax's environment the gravity, friction and strengths of the settings."""
        if self.changes_physics:
            factors = strengths(self.strength, actuators_in(self.model_file))
            changes = (self.gravity, self.friction_scale or 1.0, factors)
            env.sys = brax_changes.changed_system(env.sys, *changes)
        return env

    def dynamics(self) -> Dynamics:
        dynamics = self.own_dynamics(robot := self.load_robot())
        if not (chosen := self.chosen_descriptor()):
            return dynamics
        return brax_changes.Described(dynamics, chosen, self.own_physics, robot.foot_contacts)

    def readers(self) -> Readers:
        return brax_changes.readers(len(self.anatomy().axes))

    def trace_descriptor(self) -> Any:
        dynamics, spec = self.dynamics(), self.spec
        assert isinstance(dynamics, brax_changes.Described)
        return dynamics.trace(spec.action_size, spec.reward_shape)

    def physics_of(self, state: Any) -> Any:
        """Return the part of the task's state that is Brax's."""
        return self.own_physics(state.inner if self.descriptor else state)

    @property
    def needs_kernel_check(self) -> bool:
        return self.is_users or self.backend in ("generalized", "mjx")

    def speedometer(self) -> speeds.Speedometer:
        return speeds.of_links(self.load_robot().env, self.physics_of)

    def video(self, states: Any) -> Video:
        return video_of(self.load_robot().env, self.physics_of(states))

    def page(self, states: Any) -> str:
        return page_of(self.load_robot().env, self.physics_of(states))


def _brax_files(name: RobotName) -> tuple[Path, Path]:
    """Return the paths of a robot's code and model."""
    spec = importlib.util.find_spec("brax")
    assert spec is not None and spec.origin is not None
    envs, stem = Path(spec.origin).parent / "envs", ROBOTS[name].file_stem
    return envs / f"{stem}.py", envs / "assets" / f"{stem}.xml"


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """Hide Brax's and MuJoCo's notices on Warp, maintenance and old attributes."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        import mujoco

        # MuJoCo's own handler would print, and leave MUJOCO_LOG.TXT in the working folder.
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)
        try:
            yield
        finally:
            mujoco.set_mju_user_warning(handler)


def load_environment(
    name: RobotName, backend: Backend = "spring", walls: Sequence[Wall] = (), **options: Any
) -> Any:
    """Return Brax's environment. `options` go to its constructor."""
    with without_notices():
        from brax import envs
        from brax.io import mjcf

        env = envs.get_environment(name, backend=backend, **options)
        if walls:
            model = _brax_files(name)[1].read_text(encoding="utf-8")
            walled = mjcf.loads(with_walls(model, walls, ROBOTS[name].walled_geoms))
            # The environment has tuned these two for its back end.
            env.sys = walled.replace(opt=env.sys.opt, actuator=env.sys.actuator)
        return env


class RobotStep(NamedTuple):
    """What one control step of one robot leads to."""

    physics: Any
    observation: Array
    reward: Array
    """Brax's scalar, or the (2,) objectives."""
    done: Array
    terms: Mapping[str, Array]
    """The parts of the reward, and more, under Brax's names."""


class Robot:
    """One of Brax's environments, with its contacts. All methods are pure JAX, for one robot.

    If it is `multi_objective`, a reward is the forward reward and minus the control cost. Neither
    holds the bonus for survival.
    """

    def __init__(
        self,
        name: RobotName,
        backend: Backend,
        walls: Sequence[Wall] = (),
        multi_objective: bool = False,
        **options: Any,
    ) -> None:
        self._objective_terms = ROBOTS[name].objective_terms if multi_objective else ()
        self.env = load_environment(name, backend, walls, **options)
        model = self.env.sys.mj_model
        # The other solvers let a foot sink in. This one puts it back just above the floor.
        self._touching = 1e-3 if backend == "positional" else 0.0
        self._floor = model.geom("floor").id
        # MuJoCo counts the world as body 0, and Brax does not count it.
        self._feet = np.array([model.geom(geom).bodyid[0] - 1 for geom in ROBOTS[name].foot_geoms])

    def reset(self, key: Array) -> tuple[Any, Array]:
        """Return the physics state and the observation."""
        state = self.env.reset(key)
        return state.pipeline_state, state.obs

    def step(self, physics: Any, action: Array) -> RobotStep:
        """Take one control step."""
        from brax.envs import State

        zero = jnp.zeros(())
        state = self.env.step(State(physics, zero, reward=zero, done=zero), action)
        reward, done = state.reward, state.done > 0
        if self._objective_terms:
            reward = jnp.stack([state.metrics[term] for term in self._objective_terms])
        return RobotStep(state.pipeline_state, state.obs, reward, done, state.metrics)

    def foot_contacts(self, physics: Any) -> Array:
        """Return (feet,) flags: whether each foot's link touches the floor."""
        from brax import contact

        pairs = contact.get(self.env.sys, physics.x)
        feet = self._feet[:, None]
        first_is_foot = (pairs.link_idx[0] == feet) & (pairs.geom2 == self._floor)
        second_is_foot = (pairs.link_idx[1] == feet) & (pairs.geom1 == self._floor)
        return jnp.any((first_is_foot | second_is_foot) & (pairs.dist <= self._touching), axis=1)

    def contact_impulses(self, physics: Any) -> Array:
        """Return (2, links, 3): how the contacts change each link's linear and angular velocity.

        No back end keeps these, so for all of them they are the spring model's.
        """
        from brax.spring import collisions, pipeline

        system = self.env.sys
        impulses = collisions.resolve(system, pipeline.init(system, physics.q, physics.qd))
        return jnp.stack([impulses.vel, impulses.ang])


def video_of(env: Any, physics: Any) -> Video:
    """Show a Brax environment's states, whose arrays have the time first."""
    from refqd_mpi.tasks.drawing import video_of_links

    return video_of_links(env.sys.mj_model, physics.x.pos, physics.x.rot, float(env.dt))


def page_of(env: Any, physics: Any) -> str:
    """Return the HTML of Brax's viewer for an environment's states, which have the time first."""
    from brax.io import html

    steps = [jax.tree.map(lambda x, t=t: x[t], physics) for t in range(len(physics.q))]
    system = env.sys.tree_replace({"opt.timestep": env.dt})
    return str(html.render(system, steps, height="100vh", colab=False))
