"""Fills triangles into a depth buffer, all at once in NumPy."""

from typing import NamedTuple

import numpy as np

_STEPS_PER_PIXEL = 4096
"""A fragment is one integer: its nearness in these steps, and below that its colour."""
_EMPTY = np.iinfo(np.int64).min


class Layer(NamedTuple):
    """The nearest surface at each pixel of the rectangle that some triangles cover."""

    left: int
    top: int
    nearness: np.ndarray
    """(rows, columns), in pixels. Where there is no surface, it is very far."""
    colours: np.ndarray
    """(rows, columns, 4) uint8, which are zero where there is no surface."""

    @property
    def window(self) -> tuple[slice, slice]:
        """Its rows and columns in the whole picture."""
        rows, columns = self.nearness.shape
        return slice(self.top, self.top + rows), slice(self.left, self.left + columns)


def rasterise(
    corners: np.ndarray, colours: np.ndarray, size: tuple[int, int], whole: bool = False
) -> Layer:
    """Draw triangles into a picture of `size` (width, height), each in one colour.

    Args:
        corners: (3 coordinates, 3 corners, n) columns, rows and nearnesses, in pixels.
        colours: (n, 4) uint8.
        whole: whether the layer must cover all of the picture.
    """
    triangle, row, first, length, nearness, slope = _spans(corners, size)
    left, top, (right, bottom) = 0, 0, size if whole else (1, 1)
    if len(row) and not whole:
        left, top, right, bottom = first.min(), row.min(), (first + length).max(), row.max() + 1
    colour = np.ascontiguousarray(colours).view("<u4")[triangle, 0]
    start, step = (_in_steps(x) << 32 for x in (nearness, slope))
    before, count = np.cumsum(length) - length, np.arange(length.sum())
    # The products may wrap around, and the sums wrap back.
    fragments = np.repeat(step, length)
    fragments *= count
    fragments += np.repeat(start + colour - step * before, length)
    count += np.repeat((row - top) * (right - left) + first - left - before, length)
    nearest = np.full((bottom - top, right - left), _EMPTY, "<i8")
    np.maximum.at(nearest.reshape(-1), count, fragments)
    halves = nearest.view("<i4").reshape(*nearest.shape, 2)
    nearness = np.multiply(halves[..., 1], 1 / _STEPS_PER_PIXEL, dtype=np.float32)
    return Layer(int(left), int(top), nearness, halves[..., :1].copy().view(np.uint8))


def _spans(corners: np.ndarray, size: tuple[int, int]) -> tuple[np.ndarray, ...]:
    """Cut triangles into runs of pixels.

    Returns each run's triangle, row, first column, length, first nearness and step in nearness.
    """
    xs, ys, _ = corners
    top, bottom = (_pixel(y, size[1]) for y in (ys.min(axis=0), ys.max(axis=0)))
    is_wide = _pixel(xs.min(axis=0), size[0]) < _pixel(xs.max(axis=0), size[0])
    kept = np.flatnonzero((top < bottom) & is_wide)  # Most of a fine mesh meets no pixel's centre.
    x, y, z = corners[:, ys[:, kept].argsort(axis=0), kept].astype(float)
    dx, dy, dz = x[1:] - x[0], y[1:] - y[0], z[1:] - z[0]
    area = dx[0] * dy[1] - dx[1] * dy[0]
    across = _ratio(dz[0] * dy[1] - dz[1] * dy[0], area)
    down = _ratio(dx[0] * dz[1] - dx[1] * dz[0], area)
    (upper, long), lower = _ratio(dx, dy), _ratio(x[2] - x[1], y[2] - y[1])

    heights = (bottom - top)[kept]
    of = np.repeat(np.arange(len(kept)), heights)
    row = np.arange(len(of)) + (top[kept] + heights - np.cumsum(heights))[of]
    below_top, below_middle = row + 0.5 - y[0, of], row + 0.5 - y[1, of]
    one = x[0, of] + long[of] * below_top
    other = x[1, of] + np.where(below_middle < 0, upper[of], lower[of]) * below_middle
    first, end = _pixel(np.minimum(one, other), size[0]), _pixel(np.maximum(one, other), size[0])
    nearness = z[0, of] + down[of] * below_top + across[of] * (first + 0.5 - x[0, of])
    return tuple(v[first < end] for v in (kept[of], row, first, end - first, nearness, across[of]))


def _pixel(edge: np.ndarray, size: int) -> np.ndarray:
    """Return the first pixel whose centre is past each edge."""
    return np.clip(np.ceil(edge - 0.5), 0, size).astype(np.int64)


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.zeros_like(above), where=below != 0)


def _in_steps(pixels: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(pixels * _STEPS_PER_PIXEL), -(2**30), 2**30).astype(np.int64)
