"""What MuJoCo's viewer would show of a model, as coloured triangles."""

import functools
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco import mjtGeom, mjtObj

from refqd_mpi.tasks.drawing import shapes
from refqd_mpi.tasks.drawing.camera import Camera

_GROUND, _WALL = (0.97, 0.97, 0.97), (0.34, 0.71, 0.91)
# After Okabe and Ito's palette for the colour-blind.
_LIMBS = np.array(
    [(230, 159, 0), (0, 114, 178), (0, 158, 115), (213, 94, 0), (204, 121, 167), (240, 228, 66)]
)
_SHOWN = int(mujoco.mjtCatBit.mjCAT_STATIC) | int(mujoco.mjtCatBit.mjCAT_DYNAMIC)


class Surfaces(NamedTuple):
    """Triangles, relative to the camera's focus."""

    vertices: np.ndarray
    """(3, vertices)."""
    faces: np.ndarray
    """(3, faces) indices of vertices."""
    colours: np.ndarray
    """(faces, 4) red, green, blue and opacity, from 0 to 1."""


class Scene:
    """A model's visible geoms, sites and tendons, for pixels whose side is `pixel`."""

    def __init__(self, model: Any, data: Any, pixel: float) -> None:
        self._model, self._pixel = model, pixel
        self._listed = mujoco.MjvScene(model, model.ngeom + model.nsite + 100 * model.nwrap + 1000)
        self._mesh = functools.cache(lambda index: shapes.mesh(model, index, pixel))
        self._tint = functools.cache(lambda material: _mean_of_texture(model, material))
        self._is_fixed = ~np.isin(model.body_rootid, model.body_rootid[model.jnt_bodyid])
        self._limbs = _colours_of_limbs(model)
        geoms = [x for x in self._list(data) if x.objtype == mjtObj.mjOBJ_GEOM]
        given = {self._given(x) for x in geoms if not self._is_scenery(x)}
        self._plain = given.pop() if len(given) == 1 else None
        """The one colour of all that moves, if the model tells no limbs apart."""

    def surfaces(self, data: Any, camera: Camera) -> tuple[Surfaces, Surfaces, Surfaces]:
        """Return the scenery, what moves, and what is translucent, for an `MjData`."""
        groups: tuple[list[Any], ...] = ([], [], [])
        for item in self._list(data):
            offset, turn = item.pos - camera.focus, item.mat.reshape(3, 3)
            if shape := self._shape(item, -offset @ turn, camera.reach):
                colour = self._colour(item)
                group = 2 if colour[3] < 1 else int(not self._is_scenery(item))
                groups[group].append((shape.vertices @ turn.T + offset, shape.faces, colour))
        scenery, moving, translucent = map(_joined, groups)
        return scenery, moving, translucent

    def _list(self, data: Any) -> list[Any]:
        """MuJoCo applies the viewer's groups and the materials, and makes capsules of tendons."""
        listed, options = self._listed, mujoco.MjvOption()
        listed.ngeom = 0
        mujoco.mjv_addGeoms(self._model, data, options, mujoco.MjvPerturb(), _SHOWN, listed)
        return [item for item in listed.geoms[: listed.ngeom] if item.rgba[3] > 0]

    def _is_scenery(self, item: Any) -> bool:
        if item.objtype == mjtObj.mjOBJ_SITE:
            return bool(self._is_fixed[self._model.site_bodyid[item.objid]])
        is_geom = item.objtype == mjtObj.mjOBJ_GEOM
        return is_geom and bool(self._is_fixed[self._model.geom_bodyid[item.objid]])

    def _shape(self, item: Any, focus: np.ndarray, reach: float) -> shapes.Shape | None:
        """The (3,) `focus` is in the item's frame."""
        model, size = self._model, np.maximum(item.size, self._pixel / 2)
        match mjtGeom(item.type):
            case mjtGeom.mjGEOM_SPHERE | mjtGeom.mjGEOM_ELLIPSOID:
                return shapes.ellipsoid(size)
            case mjtGeom.mjGEOM_CAPSULE:
                return shapes.ellipsoid(size[[0, 0, 0]], size[2])
            case mjtGeom.mjGEOM_CYLINDER:
                return shapes.cylinder(size)
            case mjtGeom.mjGEOM_BOX:
                return shapes.box(size)
            case mjtGeom.mjGEOM_MESH | mjtGeom.mjGEOM_SDF if item.objtype == mjtObj.mjOBJ_GEOM:
                return self._mesh(int(model.geom_dataid[item.objid]))
            case mjtGeom.mjGEOM_HFIELD:
                index = int(model.geom_dataid[item.objid])
                return shapes.height_field(model, index, focus[:2], reach, 6 * self._pixel)
            case mjtGeom.mjGEOM_PLANE:
                # A robot can walk past a floor's drawn edge, since a plane collides everywhere.
                endless = (item.size[:2] == 0) | _is_ground(item)
                return shapes.rectangle(focus[:2] * endless, np.where(endless, 4 * reach, size[:2]))
        return None

    def _given(self, item: Any) -> tuple[float, ...]:
        return tuple(item.rgba[:3] * self._tint(item.matid))

    def _colour(self, item: Any) -> tuple[float, ...]:
        if _is_ground(item):
            return (*_GROUND, 1)
        colour = self._given(item)
        if colour == self._plain and item.objtype == mjtObj.mjOBJ_GEOM:
            body = self._model.geom_bodyid[item.objid]
            colour = _WALL if self._is_fixed[body] else self._limbs[body]
        return (*colour, item.rgba[3])


def _is_ground(item: Any) -> bool:
    faces_up = item.type == mjtGeom.mjGEOM_PLANE and item.mat.flat[8] > 0.8
    return bool(faces_up or item.type == mjtGeom.mjGEOM_HFIELD)


def _mean_of_texture(model: Any, material: int) -> np.ndarray:
    role = int(mujoco.mjtTextureRole.mjTEXROLE_RGB)
    if material < 0 or (index := model.mat_texid[material, role]) < 0:
        return np.ones(3)
    count, channels = model.tex_height[index] * model.tex_width[index], model.tex_nchannel[index]
    texels = model.tex_data[model.tex_adr[index] :][: count * channels].reshape(count, channels)
    return np.resize(texels[:: 1 + count // 10_000].mean(axis=0), 3) / 255


def _colours_of_limbs(model: Any) -> np.ndarray:
    """Return (bodies, 3). Each branch of the tree has a hue, in which every other link is pale."""
    parents, hues, is_pale = model.body_parentid, [-1], [False]
    children = np.bincount(parents[1:], minlength=model.nbody)
    for body, parent in enumerate(parents[1:], start=1):
        branches = parent == 0 or children[parent] > 1
        hues.append(max(hues) + 1 if branches else hues[parent])
        is_pale.append(not branches and is_pale[parent] != bool(model.body_jntnum[body]))
    colours = _LIMBS[np.array(hues) % len(_LIMBS)] / 255
    return colours + 0.45 * (1 - colours) * np.array(is_pale)[:, None]


def _joined(parts: list[Any]) -> Surfaces:
    if not parts:
        return Surfaces(np.zeros((3, 0)), np.zeros((3, 0), int), np.zeros((0, 4)))
    vertices, faces, colours = zip(*parts, strict=True)
    starts = np.cumsum([0, *map(len, vertices)])
    return Surfaces(
        np.hstack([x.T for x in vertices], dtype=np.float32),
        np.hstack([x.T + start for x, start in zip(faces, starts, strict=False)]),
        np.repeat(np.array(colours, np.float32), list(map(len, faces)), axis=0),
    )
