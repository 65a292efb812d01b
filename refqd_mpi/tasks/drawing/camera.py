"""An orthographic camera, and where it must be to keep a robot in view."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.transform import Rotation

from refqd_mpi.tasks.drawing.limbs import robots_bodies

WIDTH, HEIGHT = 640, 400
_TURN, _TILT, _STEEP_TILT = 20, 22, 42
_MARGIN, _CLOSE_MARGIN, _CLOSE_PIXELS = 1.4, 0.09, 640
_MOST_ASPECT = 2.2


def _axes(tilt: float) -> np.ndarray:
    turn = Rotation.from_euler("xz", [90 - tilt, _TURN], degrees=True)
    return turn.as_matrix().T * [[1], [-1], [1]]


AXES = _axes(_TILT)


class Camera(NamedTuple):
    """What a picture shows."""

    focus: np.ndarray
    """The (3,) point in its middle."""
    pixel: float
    """The side of a pixel, in the model's units."""
    axes: np.ndarray = AXES
    """The picture's rightwards, downwards and nearer, as rows. The world's x goes to the right."""
    size: tuple[int, int] = (WIDTH, HEIGHT)

    @property
    def reach(self) -> float:
        """How far from the focus a visible point of a floor near the robot can be."""
        return float(self.pixel * (self.size[0] / 2 + self.size[1] / self.axes[2, 2]))


class _Boxes(NamedTuple):
    """The bounding boxes of a robot's geoms, in several poses."""

    centres: np.ndarray
    """(poses, geoms, 3)."""
    turns: np.ndarray
    """(poses, geoms, 3, 3)."""
    halves: np.ndarray
    """(geoms, 3)."""

    @staticmethod
    def of(model: Any, poses: Iterable[Any]) -> "_Boxes":
        geoms = np.flatnonzero(robots_bodies(model)[model.geom_bodyid] & (model.geom_rbound > 0))
        frames = [(x.geom_xpos[geoms], x.geom_xmat[geoms].reshape(-1, 3, 3)) for x in poses]
        places, turns = map(np.array, zip(*frames, strict=True))
        middles, halves = model.geom_aabb[geoms, :3], model.geom_aabb[geoms, 3:]
        return _Boxes(places + np.matvec(turns, middles), turns, halves)

    def span(self, axes: np.ndarray, foci: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (poses, axes) lowest and highest coordinates, from the (poses, 3) foci."""
        centres = (self.centres - foci[:, None]) @ axes.T
        extents = np.matvec(np.abs(axes @ self.turns), self.halves)
        return (centres - extents).min(axis=1), (centres + extents).max(axis=1)


def follow(model: Any, poses: Iterable[Any], seconds_per_step: float) -> list[Camera]:
    """Return a camera for each `MjData` of an episode. All have one scale, which fits the robot."""
    boxes = _Boxes.of(model, poses)
    if not len(boxes.halves):
        return [Camera(model.stat.center, 2 * model.stat.extent / HEIGHT)] * len(boxes.centres)
    foci = np.average(boxes.centres, axis=1, weights=np.linalg.norm(boxes.halves, axis=1))
    low, high = boxes.span(np.eye(3), foci)
    _, depth, height = high[0] - low[0]
    axes = _axes(_STEEP_TILT) if depth > 1.2 * height else AXES  # Its body would hide a far leg.
    outermost = np.abs(boxes.span(axes[:2], foci)).max(axis=0)
    radii = (outermost * [0.8, 1]).max(axis=1)  # The picture is wider than high.
    radius = min(radii.max(), 3 * radii[0])  # A robot may fly apart.
    # The camera rises slowly, so that a jump shows as one.
    steady = gaussian_filter1d(foci[:, 2], min(1 / seconds_per_step, len(foci)))
    foci[:, 2] += np.clip(steady - foci[:, 2], -0.3 * radius, 0.3 * radius)
    return [Camera(focus, 2 * _MARGIN * radius / HEIGHT, axes) for focus in foci]


def close_in(model: Any, poses: Iterable[Any], cameras: Sequence[Camera]) -> list[Camera]:
    """Narrow some of those cameras, all alike, to what the robot fills in their poses."""
    boxes, (_, pixel, axes, size) = _Boxes.of(model, poses), cameras[0]
    if not len(boxes.halves):
        return list(cameras)
    low, high = boxes.span(axes[:2], np.array([camera.focus for camera in cameras]))
    edge = pixel * np.array(size) / 2
    low, high = low.min(axis=0).clip(-edge, 0), high.max(axis=0).clip(0, edge)
    sides = high - low + 2 * _CLOSE_MARGIN * (high - low).max()
    sides = np.maximum(sides, sides.max() / _MOST_ASPECT)
    pixel, shift = sides.max() / _CLOSE_PIXELS, (low + high) / 2 @ axes[:2]
    width, height = np.rint(sides / pixel).astype(int).tolist()
    return [Camera(camera.focus + shift, pixel, axes, (width, height)) for camera in cameras]
