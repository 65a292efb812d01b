"""An orthographic camera, and where it must be to keep a robot in view."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import mujoco
import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

WIDTH, HEIGHT = 640, 400
_TILT, _TURN = 22, 20
AXES = Rotation.from_euler("xz", [90 - _TILT, _TURN], degrees=True).as_matrix().T * [[1], [-1], [1]]
"""The picture's rightwards, downwards and nearer, as rows. The world's x goes to the right."""
_MARGIN = 1.4


class Camera(NamedTuple):
    """What a picture shows."""

    focus: np.ndarray
    """The (3,) point in its middle."""
    pixel: float
    """The side of a pixel, in the model's units."""

    @property
    def reach(self) -> float:
        """How far from the focus a visible point of a floor near the robot can be."""
        return self.pixel * (WIDTH / 2 + HEIGHT / np.sin(np.radians(_TILT)))


def follow(model: Any, poses: Iterable[Any], seconds_per_step: float) -> list[Camera]:
    """Return a camera for each `MjData` of an episode. All have one scale, which fits the robot."""
    bodies = _robots_bodies(model)
    geoms = np.flatnonzero(bodies[model.geom_bodyid] & (model.geom_rbound > 0))
    middles, halves = model.geom_aabb[geoms, :3], model.geom_aabb[geoms, 3:]
    if not len(geoms):
        return [Camera(model.stat.center, 2 * model.stat.extent / HEIGHT) for _ in poses]
    centres, extents = [], []
    for data in poses:
        turns = data.geom_xmat[geoms].reshape(-1, 3, 3)
        centres.append(data.geom_xpos[geoms] + np.matvec(turns, middles))
        extents.append(np.matvec(np.abs(AXES[:2] @ turns), halves))
    places, weights = np.array(centres), np.linalg.norm(halves, axis=1)
    foci = np.average(places, axis=1, weights=weights)
    outermost = np.abs((places - foci[:, None]) @ AXES[:2].T) + extents
    radii = (outermost * [0.8, 1]).max(axis=(1, 2))  # The picture is wider than high.
    radius = min(radii.max(), 3 * radii[0])  # A robot may fly apart.
    # The camera rises slowly, so that a jump shows as one.
    steady = gaussian_filter1d(foci[:, 2], min(1 / seconds_per_step, len(foci)))
    foci[:, 2] += np.clip(steady - foci[:, 2], -0.3 * radius, 0.3 * radius)
    return [Camera(focus, 2 * _MARGIN * radius / HEIGHT) for focus in foci]


def _robots_bodies(model: Any) -> np.ndarray:
    """Return (bodies,) flags for the trees with driven joints, or else the one with most joints.

    This leaves out loose things, such as a ball that rolls away.
    """
    roots = model.body_rootid[model.jnt_bodyid]
    kinds = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
    driven = roots[model.actuator_trnid[np.isin(model.actuator_trntype, kinds), 0]]
    chosen = driven if len(driven) else np.bincount(roots, minlength=1).argmax()
    return np.isin(model.body_rootid, chosen)
