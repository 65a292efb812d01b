"""Lights a scene's triangles, and puts them together with shadows, outlines and a caption."""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from refqd_mpi.tasks.drawing.camera import HEIGHT, Camera
from refqd_mpi.tasks.drawing.raster import Layer, rasterise
from refqd_mpi.tasks.drawing.scene import Surfaces

_FINE = 2
"""What moves is drawn this much larger and then reduced, which smooths its edges."""
_LIGHT = np.array([-0.3, -0.5, 0.81])
_FROM_ABOVE = np.diag([1.0, -1.0, 1.0])
_SKY, _INK = (226, 235, 244), (34, 34, 34)
_CHEQUERS, _SHADOW, _HIDDEN = 0.1, 0.3, 0.45
"""The opacities of the dark squares, of shadows, and of what moves behind scenery."""
_CLIFF = 10
"""The step in nearness from one pixel to the next that gets an outline."""


def draw(
    camera: Camera, square: float, scenery: Surfaces, moving: Surfaces, translucent: Surfaces
) -> Image.Image:
    """Return the camera's picture of the surfaces, with squares of that side on the scenery."""
    back = _layer(scenery, camera, 1, whole=True)
    image = Image.new("RGB", camera.size, _SKY)
    _paste(image, back, 1)
    shade = _shade(camera, back, _layer(moving, _from_above(camera), 1), square)
    image.paste(_INK, mask=Image.fromarray((255 * shade).astype(np.uint8)))

    image = image.resize((_FINE * image.width, _FINE * image.height), Image.Resampling.NEAREST)
    nearest = (_FINE * back.nearness).repeat(_FINE, axis=0).repeat(_FINE, axis=1)
    for surfaces, hidden in ((moving, _HIDDEN), (translucent, 0)):
        layer = _layer(surfaces, camera, _FINE)
        behind = nearest[layer.window]
        if surfaces is moving:
            _outline(layer)
        _paste(image, layer, np.where(layer.nearness + 2 * _FINE < behind, hidden, 1))
        np.maximum(behind, layer.nearness, out=behind)
    return image.reduce(_FINE)


def square_for(camera: Camera) -> float:
    """Return a side for the squares: 1, 2 or 5 times a power of ten."""
    length = camera.pixel * HEIGHT / 4
    unit = 10.0 ** math.floor(math.log10(length))
    return min((unit * n for n in (1, 2, 5, 10)), key=lambda near: abs(math.log(near / length)))


def with_caption(image: Image.Image, caption: str) -> Image.Image:
    """Write on the picture, and return it."""
    halo: Any = {"stroke_width": 2, "stroke_fill": "white"}  # The scenery may be dark.
    ImageDraw.Draw(image).text((12, 8), caption, _INK, font_size=15, **halo)
    return image


def _from_above(camera: Camera) -> Camera:
    return camera._replace(axes=_FROM_ABOVE, size=(max(camera.size),) * 2)


def _layer(surfaces: Surfaces, camera: Camera, scale: int, whole: bool = False) -> Layer:
    """Draw the faces that look towards the camera."""
    _, pixel, axes, (width, height) = camera
    size = scale * width, scale * height
    points = (scale / pixel * axes).astype(np.float32) @ surfaces.vertices
    points += np.array([*size, 0], np.float32)[:, None] / 2
    corners = points.take(surfaces.faces, axis=1)
    (ax, bx), (ay, by), (az, bz) = corners[:, 1:] - corners[:, :1]
    normals = np.array([az * by - ay * bz, ax * bz - az * bx, ay * bx - ax * by])  # Left-handed.
    front = np.flatnonzero(normals[2] > 0)
    normals = normals.take(front, axis=1).astype(float)
    lit = (axes @ _LIGHT) @ normals / np.linalg.norm(normals, axis=0)
    colours = surfaces.colours.take(front, axis=0).clip(0, 1)
    colours[:, :3] = 0.08 + 0.92 * colours[:, :3]  # Black would show no form.
    colours[:, :3] *= 0.5 + 0.5 * np.clip(1.1 * lit + 0.05, -0.2, 1)[:, None]
    return rasterise(corners.take(front, axis=2), (255 * colours).astype(np.uint8), size, whole)


def _shade(camera: Camera, back: Layer, above: Layer, square: float) -> np.ndarray:
    """Return the (rows, columns) darkness of the scenery: its squares, and shadows from above."""
    columns, rows = (np.arange(0.5 - n / 2, n / 2, dtype=np.float32) for n in camera.size)
    rows, axes, middle = rows[:, None], camera.axes, _from_above(camera).size[0] / 2
    is_solid = back.colours[..., 3] > 0
    x, y, z = (a * columns + b * rows + c * back.nearness for a, b, c in axes.T.tolist())
    u, v = x + (middle - above.left + 1), (middle - above.top + 1) - y
    heights = np.pad(above.nearness, 1, constant_values=-np.inf)
    v, u = (w.clip(0, n - 1).astype(int) for w, n in zip((v, u), heights.shape, strict=True))
    in_shadow = is_solid & (heights[v, u] > z)
    # The sky has squares too, which show the motion of a robot that has no floor.
    side, origin = float(square / camera.pixel), camera.focus / camera.pixel
    starts = np.array([origin[:2], axes[:2] @ origin]).T % (2 * side)
    first, second = (
        np.sin(np.pi / side * np.where(is_solid, on_solid + here, in_sky + there))
        for on_solid, in_sky, (here, there) in zip(
            (x, y), (columns, rows), starts.tolist(), strict=True
        )
    )
    # A ramp of about a pixel smooths the edges.
    dark = (side / np.pi * first).clip(-1, 1) * (side / np.pi / 2 * second).clip(-1, 1)
    squares = _CHEQUERS / 2 * (1 + dark)
    return np.where(in_shadow, _SHADOW + squares / 3, squares)


def _outline(layer: Layer) -> None:
    """Darken the pixels that stand well before a neighbour."""
    around = np.pad(layer.nearness, 1, constant_values=-np.inf)
    farthest = np.minimum(
        np.minimum(around[:-2, 1:-1], around[2:, 1:-1]),
        np.minimum(around[1:-1, :-2], around[1:-1, 2:]),
    )
    rows, columns = np.nonzero((layer.nearness - farthest > _CLIFF) & (layer.colours[..., 3] > 0))
    layer.colours[rows, columns, :3] //= 4


def _paste(image: Image.Image, layer: Layer, opacity: float | np.ndarray) -> None:
    mask = Image.fromarray((layer.colours[..., 3] * opacity).astype(np.uint8))
    image.paste(Image.fromarray(layer.colours), (layer.left, layer.top), mask)
