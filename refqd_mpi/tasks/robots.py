"""Brax's robots on its spring physics, with their foot contacts. No physics is rewritten here."""

import contextlib
import importlib.util
import io
import warnings
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

RobotName = Literal["hopper", "walker2d", "halfcheetah", "ant", "humanoid"]


class RobotFacts(NamedTuple):
    """What is known without importing Brax, which takes seconds."""

    file_stem: str
    observation_size: int
    action_size: int
    foot_geoms: tuple[str, ...]
    """Geoms, not links: the ant's lower legs have no names."""


ROBOTS: Mapping[RobotName, RobotFacts] = {
    "hopper": RobotFacts("hopper", 11, 3, ("foot_geom",)),
    "walker2d": RobotFacts("walker2d", 17, 6, ("foot_geom", "foot_left_geom")),
    "halfcheetah": RobotFacts("half_cheetah", 17, 6, ("bfoot", "ffoot")),
    "ant": RobotFacts(
        "ant", 27, 8, ("left_foot_geom", "right_foot_geom", "third_foot_geom", "fourth_foot_geom")
    ),
    "humanoid": RobotFacts("humanoid", 244, 17, ("right_foot", "left_foot")),
}


def robot_identity(name: RobotName) -> list[str]:
    """Return the versions, model and code that a robot's step depends on."""
    spec = importlib.util.find_spec("brax")
    assert spec is not None and spec.origin is not None
    envs, stem = Path(spec.origin).parent / "envs", ROBOTS[name].file_stem
    files = (Path(__file__), envs / f"{stem}.py", envs / "assets" / f"{stem}.xml")
    return [
        name,
        *(f"{package} {version(package)}" for package in ("brax", "mujoco", "mujoco-mjx")),
        *(path.read_text(encoding="utf-8") for path in files),
    ]


def load_environment(name: RobotName, **options: Any) -> Any:
    """Return Brax's environment, without its notices on Warp, maintenance and old attributes."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        import mujoco
        from brax import envs

        # MuJoCo's own handler would print, and leave MUJOCO_LOG.TXT in the working folder.
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda _: None)
        try:
            return envs.get_environment(name, backend="spring", **options)
        finally:
            mujoco.set_mju_user_warning(handler)


class Robot:
    def __init__(self, name: RobotName) -> None:
        self._env = load_environment(name)
        model = self._env.sys.mj_model
        self._floor = model.geom("floor").id
        # MuJoCo counts the world as body 0, and Brax does not count it.
        self._feet = np.array([model.geom(geom).bodyid[0] - 1 for geom in ROBOTS[name].foot_geoms])

    def reset(self, key: Array) -> tuple[Any, Array]:
        """Return the physics state and the observation."""
        state = self._env.reset(key)
        return state.pipeline_state, state.obs

    def step(self, physics: Any, action: Array) -> tuple[Any, Array, Array, Array]:
        """Return the physics state, observation, reward and done flag after one control step."""
        from brax.envs import State

        zero = jnp.zeros(())
        state = self._env.step(State(physics, zero, reward=zero, done=zero), action)
        return state.pipeline_state, state.obs, state.reward, state.done > 0

    def foot_contacts(self, physics: Any) -> Array:
        """Return (feet,) flags: whether each foot's link touches the floor."""
        from brax import contact

        pairs = contact.get(self._env.sys, physics.x)
        feet = self._feet[:, None]
        first_is_foot = (pairs.link_idx[0] == feet) & (pairs.geom2 == self._floor)
        second_is_foot = (pairs.link_idx[1] == feet) & (pairs.geom1 == self._floor)
        return jnp.any((first_is_foot | second_is_foot) & (pairs.dist <= 0), axis=1)
