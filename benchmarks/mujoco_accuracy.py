"""How far one step of the SIMD engine lies from MJX under XLA, and from MuJoCo in C.

The states are those that random policies reach in Gymnasium's environments, rounded to float32.
A step's error is the largest |a - b| / (1 + |b|) over qpos and qvel. That of the forces is the
largest difference in cfrc_ext, over 1 + its largest value. A substep is one mj_step, and a control
step is the 4 or 5 for which an action is held.

Where a capsule is steeper than 60 degrees, MJX lays the friction pyramid of its contact with a
plane along the world's axes, and C along the capsule. "C, MJX's tangents" is C with that changed.
"""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import mujoco
import numpy as np

from benchmarks.alone import config_of, start_on_one_core
from refqd_mpi.simd import compile_function
from refqd_mpi.tasks.mujoco.gymnasium_robots import ROBOTS, Robot
from refqd_mpi.tasks.mujoco.mjx_physics import MjxPhysics
from refqd_mpi.tasks.mujoco.model import touch_of
from refqd_mpi.tasks.mujoco.physics import Reads

EPISODE_LEN, TARGET = 250, 1e-4


class States(NamedTuple):
    """Each array has one row for each state."""

    qpos: Any
    qvel: Any
    qacc_warmstart: Any
    ctrl: Any


class Outcomes(NamedTuple):
    motion: np.ndarray
    """qpos, and then qvel."""
    forces: np.ndarray
    feet: np.ndarray


def visited(robot: Robot, count: int) -> States:
    """Return the states before the actions of noisy random policies, which are new each episode."""
    env: Any = gymnasium.make(robot.env_id, max_episode_steps=EPISODE_LEN)
    rng, data, rows = np.random.default_rng(0), env.unwrapped.data, list[Any]()
    while len(rows) < count:
        (observation, _), is_over = env.reset(seed=len(rows)), False
        weights = rng.normal(0, len(observation) ** -0.5, (robot.action_size, len(observation)))
        while not is_over:
            noise = rng.normal(0, 0.3, robot.action_size)
            ctrl = robot.control_limit * np.tanh(weights @ observation.clip(-3, 3) + noise)
            rows.append([data.qpos.copy(), data.qvel.copy(), data.qacc_warmstart.copy(), ctrl])
            observation, _, terminated, truncated, _ = env.step(ctrl)
            is_over = terminated or truncated
    return States(*map(np.array, zip(*rows[:count], strict=True)))


def in_c(model: Any, robot: Robot, states: States, substeps: int) -> Outcomes:
    data, rows = mujoco.MjData(model), []
    pairs = [{model.geom("floor").id, model.geom(foot).id} for foot in robot.feet]
    for state in zip(*states, strict=True):
        mujoco.mj_resetData(model, data)
        data.qpos, data.qvel, data.qacc_warmstart, data.ctrl = state
        mujoco.mj_step(model, data, substeps)
        mujoco.mj_rnePostConstraint(model, data)
        active = [set(contact.geom) for contact in data.contact if contact.efc_address >= 0]
        feet = [pair in active for pair in pairs]
        rows.append([np.append(data.qpos, data.qvel), data.cfrc_ext.flatten(), feet])
    return Outcomes(*map(np.array, zip(*rows, strict=True)))


def take_mjxs_tangents(model: Any, data: Any) -> None:
    """As a control callback, this runs before each solve, also in the stages of RK4."""
    kinds = mujoco.mjtGeom
    for contact in data.contact:
        if model.geom_type[contact.geom].tolist() == [kinds.mjGEOM_PLANE, kinds.mjGEOM_CAPSULE]:
            axis = data.geom_xmat[contact.geom2, 2::3]
            if np.hypot(axis[0], axis[1]) < 0.5:
                contact.frame[3:] = (0, 1, 0, -1, 0, 0)  # These floors are level.
    mujoco.mj_makeConstraint(model, data)
    mujoco.mj_island(model, data)
    mujoco.mj_projectConstraint(model, data)
    mujoco.mj_referenceConstraint(model, data)


def in_c_with_mjxs_tangents(model: Any, robot: Robot, states: States, substeps: int) -> Outcomes:
    mujoco.set_mjcb_control(take_mjxs_tangents)
    try:
        return in_c(model, robot, states, substeps)
    finally:
        mujoco.set_mjcb_control(None)


def substeps_on_mjx(model: Any, robot: Robot, like: States) -> dict[str, Callable[..., Any]]:
    """Return one substep of a batch, which is the last axis, on each of the two engines."""
    touches = [touch_of(model, foot, None) for foot in robot.feet]
    physics = MjxPhysics(model, 1, Reads((), ("cfrc_ext", *touches)))

    @jax.jit  # To trace it only once.
    def substep(qpos: Any, qvel: Any, warmstart: Any, ctrl: Any) -> list[Any]:
        before, _ = physics.reset(qpos, qvel, jax.numpy.zeros(0))
        before = before._replace(rest=before.rest | {"qacc_warmstart": warmstart})
        after, (forces, *feet) = physics.step(before, ctrl)
        readings = [forces.ravel(), jax.numpy.stack(feet)]
        return [after.qpos, after.qvel, after.rest["qacc_warmstart"], *readings]

    kernel = compile_function(substep, [array[0] for array in like])
    return {"kernel": jax.jit(kernel), "MJX": jax.jit(jax.vmap(substep, -1, -1))}


def on_mjx(substep: Callable[..., Any], states: States, substeps: int) -> Outcomes:
    *state, ctrl = (array.T for array in states)
    for _ in range(substeps):
        *state, forces, feet = substep(*state, ctrl)
    return Outcomes(np.concatenate(state[:2]).T, np.asarray(forces).T, np.asarray(feet).T)


def cells(ours: Outcomes, theirs: Outcomes) -> list[str]:
    errors = (np.abs(ours.motion - theirs.motion) / (1 + np.abs(theirs.motion))).max(axis=1)
    forces = np.abs(ours.forces - theirs.forces).max(axis=1)
    forces = forces / (1 + np.abs(theirs.forces).max(axis=1))
    return [
        *(f"{x:.1e}" for x in np.percentile(errors, [50, 99])),
        f"{np.mean(~(errors <= TARGET)):.2%}",
        *(f"{x:.1e}" for x in np.percentile(forces, [50, 99])),
        f"{np.any(ours.feet != theirs.feet, axis=1).mean():.2%}",
    ]


def measure(name: Any, settings: Sequence[str], count: int, with_xla: bool) -> None:
    task = config_of(f"task=mj_{name}_uni", *settings).task
    model, robot = task.model(), ROBOTS[name]
    exact = visited(robot, count)
    states = States(*(array.astype(np.float32) for array in exact))
    engines = substeps_on_mjx(model, robot, states)
    if not with_xla:
        del engines["MJX"]
    for step, substeps in (("substep", 1), ("control step", robot.frame_skip)):
        found = {engine: on_mjx(substep, states, substeps) for engine, substep in engines.items()}
        found["C"] = in_c(model, robot, states, substeps)
        found["C, MJX's tangents"] = in_c_with_mjxs_tangents(model, robot, states, substeps)
        found["C, state not rounded"] = in_c(model, robot, exact, substeps)
        for ours, theirs in (
            ("kernel", "MJX"),
            ("kernel", "C"),
            ("MJX", "C"),
            ("kernel", "C, MJX's tangents"),
            ("C", "C, state not rounded"),
        ):
            if ours in found and theirs in found:
                print_row([name, step, ours, theirs, *cells(found[ours], found[theirs])])


def print_row(row: Sequence[str]) -> None:
    print(f"| {' | '.join(row)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"of {', '.join(ROBOTS)}; and task.KEY=VALUE")
    parser.add_argument("--states", type=int, default=2000)
    parser.add_argument("--without-xla", action="store_true", help="which is slow to compile")
    options = parser.parse_intermixed_args()
    settings = [word for word in options.words if "=" in word]
    start_on_one_core()
    titles = ["Robot", "Step", "Of", "Against", "Median", "99th percentile", f"Over {TARGET:.0e}"]
    titles += ["Forces, median", "Forces, 99th", "Feet differ"]
    print_row(titles)
    print_row(["---"] * len(titles))
    for name in [word for word in options.words if word not in settings] or ROBOTS:
        measure(name, settings, options.states, not options.without_xla)


if __name__ == "__main__":
    main()
