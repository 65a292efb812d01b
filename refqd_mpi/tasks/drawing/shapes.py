"""MuJoCo's shapes as triangles, each in its geom's own frame."""

import functools
from typing import Any, NamedTuple

import numpy as np

_SIDES = 36


class Shape(NamedTuple):
    """A surface whose faces go anticlockwise when seen from outside."""

    vertices: np.ndarray
    """(n, 3)."""
    faces: np.ndarray
    """(faces, 3) indices of vertices."""


def ellipsoid(radii: np.ndarray, half_length: float = 0.0) -> Shape:
    """Return an ellipsoid of (3,) radii. With its halves apart along z, a sphere is a capsule."""
    angles = np.linspace(0, np.pi / 2, _SIDES // 4 + 1)
    widths, heights = np.cos(angles), radii[2] * np.sin(angles) + half_length
    return _turned(np.r_[widths[::-1], widths], np.r_[-heights[::-1], heights], radii[:2])


def cylinder(size: np.ndarray) -> Shape:
    """Return a cylinder, given (3,) half sizes."""
    return _turned(np.array([0, 1, 1, 0]), size[2] * np.array([-1, -1, 1, 1]), size[:2])


def box(size: np.ndarray) -> Shape:
    """Return a box, given (3,) half sizes."""
    heights = size[2] * np.array([-1, -1, 1, 1])
    return _turned(np.array([0, 1, 1, 0]), heights, np.sqrt(2) * size[:2], sides=4)


def rectangle(centre: np.ndarray, half_sides: np.ndarray) -> Shape:
    """Return a part of the plane z = 0, given its (2,) centre and half sides."""
    xs, ys = (centre + np.outer([-1, 1], half_sides)).T
    return _terrain(xs, ys, np.zeros((2, 2)))


def height_field(model: Any, index: int, centre: np.ndarray, reach: float, detail: float) -> Shape:
    """Return what lies within `reach` of the (2,) `centre`, in cells of about `detail` or more."""
    field = model.hfield(index)
    lines = []
    for half, count, middle in zip(field.size, field.data.shape[::-1], centre, strict=False):
        places, cell = np.linspace(-half, half, count), 2 * half / max(count - 1, 1)
        stride = max(1, int(detail / cell))
        kept = np.union1d(np.arange(0, count, stride), count - 1)
        kept = kept[np.abs(places[kept] - middle) <= reach + stride * cell]
        lines.append((places[kept], kept))
    (xs, columns), (ys, rows) = lines
    return _terrain(xs, ys, field.size[2] * field.data[np.ix_(rows, columns)])


def mesh(model: Any, index: int, detail: float) -> Shape:
    """Return a mesh in which vertices closer than about `detail` have become one.

    This is the clustering of Rossignac and Borrel, "Multi-resolution 3D approximations for
    rendering complex scenes" (1993).
    """
    vertices = model.mesh_vert[model.mesh_vertadr[index] :][: model.mesh_vertnum[index]]
    faces = model.mesh_face[model.mesh_faceadr[index] :][: model.mesh_facenum[index]]
    cells = np.floor((vertices - vertices.min(axis=0)) / detail).astype(np.int64).clip(0, 2**20)
    _, cluster = np.unique(cells @ [1, 2**21, 2**42], return_inverse=True)
    sums = np.column_stack([np.bincount(cluster, values) for values in vertices.T])
    faces = cluster[faces]
    is_whole = (faces != np.roll(faces, 1, axis=1)).all(axis=1)
    return Shape(sums / np.bincount(cluster)[:, None], faces[is_whole])


def _turned(
    widths: np.ndarray, heights: np.ndarray, radii: np.ndarray, sides: int = _SIDES
) -> Shape:
    """Turn a profile about z."""
    angles = 2 * np.pi * (np.arange(sides + 1) + 0.5) / sides
    x, y = np.outer(widths, radii[0] * np.cos(angles)), np.outer(widths, radii[1] * np.sin(angles))
    vertices = np.stack(np.broadcast_arrays(x, y, heights[:, None]), axis=-1)
    return Shape(vertices.reshape(-1, 3), _grid(*x.shape))


def _terrain(xs: np.ndarray, ys: np.ndarray, heights: np.ndarray) -> Shape:
    vertices = np.stack([*np.meshgrid(xs, ys), heights], axis=-1)
    return Shape(vertices.reshape(-1, 3), _grid(*heights.shape))


@functools.lru_cache(16)
def _grid(rows: int, columns: int) -> np.ndarray:
    """Return the faces between vertices that lie row after row."""
    first = np.arange(rows * columns).reshape(rows, columns)[:-1, :-1].reshape(-1, 1, 1)
    return (first + np.array([[0, 1, columns + 1], [0, columns + 1, columns]])).reshape(-1, 3)
