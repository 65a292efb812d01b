"""Plain pictures, for tasks that have no robot to draw."""

from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from refqd_mpi.common.errors import Refusal

_WIDTH, _HEIGHT, _MARGIN = 640, 400, 40
_INK, _FAINT, _ACCENT = "#222222", "#bdbdbd", "#e69f00"
_GREY, _PALE = "#707070", "#eeeeee"
_MOST_LABELLED = 10


def as_picture(drawn: Any) -> Image.Image:
    """Return what a user's `draw` gave, with the even sides that video needs."""
    if not isinstance(drawn, Image.Image):
        pixels = np.asarray(drawn)
        if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
            raise Refusal(
                "draw should give a Pillow image or (height, width, 3) uint8, and gave "
                f"{pixels.shape} {pixels.dtype}"
            )
        drawn = Image.fromarray(pixels)
    return drawn.convert("RGB").crop((0, 0, *(side + side % 2 for side in drawn.size)))


def draw_values(values: np.ndarray, low: float, high: float) -> Image.Image:
    """Draw a bar for each of (n,) values, on an axis from `low` to `high`."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen, edges = ImageDraw.Draw(image), np.linspace(2 * _MARGIN, _WIDTH - _MARGIN, len(values) + 1)

    def row(value: float) -> float:
        return float(np.interp(value, (low, high), (_HEIGHT - _MARGIN, _MARGIN)))

    for value, left, right in zip(np.nan_to_num(values), edges, edges[1:], strict=False):
        top, bottom = sorted((row(0), row(value)))
        pen.rectangle((left, top, left + 0.8 * (right - left), bottom), _ACCENT)
    for value in (low, high):
        pen.line((edges[0], row(value), edges[-1], row(value)), _FAINT)
        pen.text((edges[0] - 8, row(value)), f"{value:.3g}", _INK, anchor="rm", font_size=14)
    return image


def draw_ranges(values: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> Image.Image:
    """Draw a bar for each of (n,) values, on an axis of its own. A few get their numbers too."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    pen, edges = ImageDraw.Draw(image), np.linspace(_MARGIN, _WIDTH - _MARGIN, len(values) + 1)
    top, bottom, half = _MARGIN + 12, _HEIGHT - _MARGIN, 0.4 * (edges[1] - edges[0])
    for value, low, high, x in zip(values, lows, highs, (edges[1:] + edges[:-1]) / 2, strict=True):
        row = float(np.interp(np.nan_to_num(value), (low, high), (bottom, top)))
        pen.rectangle((x - half, top, x + half, bottom), _PALE)
        pen.rectangle((x - half, row, x + half, bottom), _ACCENT)
        if len(values) <= _MOST_LABELLED:
            pen.text((x, top - 26), f"{high:.4g}", _GREY, anchor="mm", font_size=12)
            pen.text((x, bottom + 14), f"{low:.4g}", _GREY, anchor="mm", font_size=12)
            pen.text((x, row - 9), f"{value:.4g}", _INK, anchor="mm", font_size=12)
    return image


def draw_path(points: np.ndarray) -> Image.Image:
    """Draw a line through (n, 2) points of the unit square."""
    image, side = Image.new("RGB", (2 * _HEIGHT,) * 2, "white"), 2 * (_HEIGHT - _MARGIN)
    pen, pixels = ImageDraw.Draw(image), _MARGIN + side * (points * [1, -1] + [0, 1])
    pen.rectangle((_MARGIN, _MARGIN, _MARGIN + side, _MARGIN + side), outline=_FAINT, width=2)
    pen.line(pixels.ravel().tolist(), _INK, 4)
    pen.circle(pixels[0].tolist(), 8, _INK)
    pen.circle(pixels[-1].tolist(), 10, _ACCENT)
    return image.reduce(2)
