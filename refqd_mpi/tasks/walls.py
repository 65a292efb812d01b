"""Adds fixed walls to a robot's model."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple
from xml.etree import ElementTree

_RADIUS = 0.5
_WALL_BIT = 2  # In MuJoCo's collision masks. The models use 1, for the feet and the floor.


class Wall(NamedTuple):
    """A capsule that lies on the floor."""

    x: float
    y: float
    along: Literal["x", "y"]
    length: float
    """From tip to tip."""


def with_walls(model: str, walls: Sequence[Wall], stopped_geoms: Collection[str]) -> str:
    """Return the MJCF text `model` with walls, which stop these geoms and no others."""
    root = ElementTree.fromstring(model)
    geoms = {geom.get("name"): geom for geom in root.iter("geom")}
    for name in stopped_geoms:
        geoms[name].set("contype", str(int(geoms[name].get("contype", 0)) | _WALL_BIT))
    (world,) = root.findall("worldbody")
    for number, (x, y, along, length) in enumerate(walls):
        reach = length / 2 - _RADIUS
        dx, dy = (reach, 0) if along == "x" else (0, reach)
        ElementTree.SubElement(
            world,
            "geom",
            name=f"wall{number}",
            type="capsule",
            size=str(_RADIUS),
            fromto=f"{x - dx} {y - dy} {_RADIUS} {x + dx} {y + dy} {_RADIUS}",
            contype="0",
            conaffinity=str(_WALL_BIT),
        )
    return ElementTree.tostring(root, encoding="unicode")
