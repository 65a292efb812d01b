"""An episode as a video: the model is posed for each step, and then drawn."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import mujoco
import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from refqd_mpi.tasks.base import Video
from refqd_mpi.tasks.drawing.camera import Camera, close_in, follow
from refqd_mpi.tasks.drawing.picture import draw, square_for, with_caption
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
    model: Any,
    pose: Callable[[Any, np.ndarray], None],
    steps: np.ndarray,
    seconds: float,
    own_colours: bool = False,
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
    scene, square = Scene(model, data, cameras[0].pixel, own_colours), square_for(cameras[0])
    digits = max(0, 1 - math.floor(math.log10(square)))

    def seen(step: int, camera: Camera) -> Image.Image:
        return draw(camera, square, *scene.surfaces(posed(step), camera))

    def facts(step: int) -> list[str]:
        x, y = (f"{value:z.{digits}f}" for value in cameras[step].focus[:2])
        return [f"{step * seconds:.2f} s", f"x = {x} m", f"y = {y} m"]

    @functools.lru_cache(1)  # A long step fills several of a video's frames.
    def picture(step: int) -> Image.Image:
        caption = f"{', '.join(facts(step))}; squares of {square:g} m"
        return with_caption(seen(step, cameras[step]), caption)

    def stills(chosen: Sequence[int]) -> list[tuple[Image.Image, str]]:
        near = close_in(model, map(posed, chosen), [cameras[step] for step in chosen])
        moves = np.ptp([cameras[step].focus[:2] for step in chosen], axis=0) > square / 4
        labels = ("\n".join(itertools.compress(facts(step), [True, *moves])) for step in chosen)
        return list(zip(map(seen, chosen, near), labels, strict=True))

    unchanged = functools.partial(_video, model, pose, steps, seconds, own_colours=True)
    return Video(len(steps), seconds, picture, stills, unchanged)


def _matrices(quaternions: np.ndarray) -> np.ndarray:
    if not len(quaternions):
        return np.zeros((0, 3, 3))
    return Rotation.from_quat(np.array(quaternions), scalar_first=True).as_matrix()
