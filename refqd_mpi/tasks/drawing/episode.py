"""An episode as a video: the model is posed for each step, and then drawn."""

import functools
from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from refqd_mpi.tasks.base import Video
from refqd_mpi.tasks.drawing.camera import follow
from refqd_mpi.tasks.drawing.picture import draw
from refqd_mpi.tasks.drawing.scene import Scene

_FARTHEST = 1e6


def video_of_joints(model: Any, qpos: np.ndarray, seconds_per_step: float) -> Video:
    """Show an `MjModel` in the (time, nq) positions of its joints."""

    def pose(data: Any, values: np.ndarray) -> None:
        data.qpos = values
        mujoco.mj_kinematics(model, data)

    return _video(model, pose, np.asarray(qpos, float), seconds_per_step)


def video_of_links(
    model: Any, positions: np.ndarray, rotations: np.ndarray, seconds_per_step: float
) -> Video:
    """Show an `MjModel` by its bodies' (time, links, 3) positions and (time, links, 4) rotations.

    The links are all bodies but the world. In Brax their joints give way, so `qpos` is not enough.
    """

    def pose(data: Any, values: np.ndarray) -> None:
        data.xpos[1:], data.xquat[1:] = values[:, :3], values[:, 3:]
        bodies = _matrices(data.xquat)
        for kind in ("geom", "site"):
            owner, place, turn = (getattr(model, f"{kind}_{x}") for x in ("bodyid", "pos", "quat"))
            getattr(data, f"{kind}_xpos")[:] = data.xpos[owner] + np.matvec(bodies[owner], place)
            getattr(data, f"{kind}_xmat")[:] = (bodies[owner] @ _matrices(turn)).reshape(-1, 9)

    links = np.concatenate([positions, rotations], axis=-1, dtype=float)
    return _video(model, pose, links, seconds_per_step)


def _video(
    model: Any, pose: Callable[[Any, np.ndarray], None], steps: np.ndarray, seconds: float
) -> Video:
    data = mujoco.MjData(model)
    mujoco.mj_kinematics(model, data)
    # From where a simulation blew up, the picture stands still.
    is_sane = (np.abs(steps) < _FARTHEST).reshape(len(steps), -1).all(axis=1)
    sane = int(np.logical_and.accumulate(is_sane).sum())

    def posed(step: int) -> Any:
        if sane:
            pose(data, steps[min(step, sane - 1)])
        if model.ntendon:
            mujoco.mj_comPos(model, data)
            mujoco.mj_tendon(model, data)
        return data

    cameras = follow(model, map(posed, range(len(steps))), seconds)
    scene = Scene(model, data, cameras[0].pixel)

    @functools.lru_cache(1)  # A long step fills several of a video's frames.
    def picture(step: int) -> Image.Image:
        return draw(cameras[step], *scene.surfaces(posed(step), cameras[step]))

    return Video(len(steps), seconds, picture)


def _matrices(quaternions: np.ndarray) -> np.ndarray:
    if not len(quaternions):
        return np.zeros((0, 3, 3))
    return Rotation.from_quat(np.array(quaternions), scalar_first=True).as_matrix()
