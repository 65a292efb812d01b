"""What MuJoCo's viewer would show of a model, as coloured triangles."""

import functools
from typing import Any, NamedTuple

import mujoco
import numpy as np
from mujoco import mjtGeom, mjtObj

from refqd_mpi.tasks.drawing import shapes
from refqd_mpi.tasks.drawing.camera import Camera
from refqd_mpi.tasks.drawing.limbs import colours_of_limbs, limbs_of, robots_bodies

_GROUND, _WALL = (0.97, 0.97, 0.97), (0.34, 0.71, 0.91)
_VALLEY = (0.58, 0.64, 0.52)
_LEAST_SHOWN = 0.4
"""A body's hidden geoms are drawn if its visible ones have less than this share of their size."""
_SHOWN = int(mujoco.mjtCatBit.mjCAT_STATIC) | int(mujoco.mjtCatBit.mjCAT_DYNAMIC)

Colour = tuple[float, ...]


class Surfaces(NamedTuple):
    """Triangles, relative to the camera's focus."""

    vertices: np.ndarray
    """(3, vertices)."""
    faces: np.ndarray
    """(3, faces) indices of vertices."""
    colours: np.ndarray
    """(faces, 4) red, green, blue and opacity, from 0 to 1."""


class Scene:
    """A model's visible geoms, sites and tendons, for pixels whose side is `pixel`.

    Unless it must keep its `own_colours`, a robot whose limbs look alike gets a colour for each.
    """

    def __init__(self, model: Any, data: Any, pixel: float, own_colours: bool = False) -> None:
        self._model, self._pixel = model, pixel
        self._listed = mujoco.MjvScene(model, model.ngeom + model.nsite + 100 * model.nwrap + 1000)
        self._mesh = functools.cache(lambda index: shapes.mesh(model, index, pixel))
        self._tint = functools.cache(lambda material: _mean_of_texture(model, material))
        self._is_fixed = ~np.isin(model.body_rootid, model.body_rootid[model.jnt_bodyid])
        self._limbs = colours_of_limbs(model)
        self._is_shown = np.ones(model.ngeom, bool)
        is_robots = robots_bodies(model)[model.geom_bodyid] & ~self._is_fixed[model.geom_bodyid]
        geoms = (x for x in self._list(data) if x.objtype == mjtObj.mjOBJ_GEOM)
        given = {x.objid: self._given(x) for x in geoms if is_robots[x.objid]}
        self._is_shown = _shown_geoms(model, list(given))
        given = {geom: colour for geom, colour in given.items() if self._is_shown[geom]}
        self._replaced = set() if own_colours else _confusing_colours(model, given)

    def surfaces(self, data: Any, camera: Camera) -> tuple[Surfaces, Surfaces, Surfaces]:
        """Return the scenery, what moves, and what is translucent, for an `MjData`."""
        groups: tuple[list[Any], ...] = ([], [], [])
        for item in self._list(data):
            offset, turn = item.pos - camera.focus, item.mat.reshape(3, 3)
            if shape := self._shape(item, -offset @ turn, camera.reach):
                colour = self._colour(item)
                group = 2 if colour[3] < 1 else int(not self._is_scenery(item))
                colours = np.broadcast_to(colour, (len(shape.faces), 4))
                if item.type == mjtGeom.mjGEOM_HFIELD:
                    colours = self._by_height(item, shape)
                groups[group].append((shape.vertices @ turn.T + offset, shape.faces, colours))
        scenery, moving, translucent = map(_joined, groups)
        return scenery, moving, translucent

    def _list(self, data: Any) -> list[Any]:
        """MuJoCo applies the materials, and makes capsules of tendons."""
        listed, options = self._listed, mujoco.MjvOption()
        listed.ngeom, options.geomgroup = 0, np.ones_like(options.geomgroup)
        mujoco.mjv_addGeoms(self._model, data, options, mujoco.MjvPerturb(), _SHOWN, listed)
        items = (item for item in listed.geoms[: listed.ngeom] if item.rgba[3] > 0)
        return [x for x in items if x.objtype != mjtObj.mjOBJ_GEOM or self._is_shown[x.objid]]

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

    def _given(self, item: Any) -> Colour:
        return tuple(item.rgba[:3] * self._tint(item.matid))

    def _colour(self, item: Any) -> Colour:
        if _is_ground(item):
            return (*_GROUND, 1)
        colour = self._given(item)
        if colour in self._replaced and item.objtype == mjtObj.mjOBJ_GEOM:
            body = self._model.geom_bodyid[item.objid]
            colour = _WALL if self._is_fixed[body] else self._limbs[body]
        return (*colour, item.rgba[3])

    def _by_height(self, item: Any, field: shapes.Shape) -> np.ndarray:
        """Return (faces, 4) colours. The light alone shows too little of gentle hills."""
        peak = self._model.hfield_size[self._model.geom_dataid[item.objid], 2]
        heights = field.vertices[field.faces, 2].mean(axis=1, keepdims=True) / peak
        return np.asarray((1 - heights) * (*_VALLEY, 1) + heights * (*_GROUND, 1))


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


def _shown_geoms(model: Any, of_robot: list[int]) -> np.ndarray:
    """Return (geoms,) flags: the viewer's groups, and more where those leave a body bare.

    A robot whose look is a skin is so drawn by the shapes with which it collides.
    """
    groups = mujoco.MjvOption().geomgroup
    is_shown = groups[model.geom_group.clip(0, len(groups) - 1)] > 0
    collides = (model.geom_contype | model.geom_conaffinity) > 0
    geoms = np.array(of_robot, int)
    for body in np.unique(model.geom_bodyid[geoms]):
        own = geoms[model.geom_bodyid[geoms] == body]
        visible, hidden = own[is_shown[own]], own[~is_shown[own]]
        hidden = hidden[collides[hidden]] if collides[hidden].any() else hidden
        seen, unseen = (model.geom_rbound[some].max(initial=0) for some in (visible, hidden))
        is_shown[hidden] = seen < _LEAST_SHOWN * unseen
    return np.asarray(is_shown)


def _confusing_colours(model: Any, given: dict[int, Colour]) -> set[Colour]:
    """Return the bodies' main colours, unless those of a robot's geoms tell its limbs apart.

    Details such as eyes keep theirs.
    """
    by_size = sorted(given, key=lambda geom: model.geom_rbound[geom])
    main, limbs = {model.geom_bodyid[geom]: given[geom] for geom in by_size}, limbs_of(model)
    uses = {(limbs[body], colour) for body, colour in main.items()}
    is_clear = len(uses) == len(set(main.values())) and len(set(given.values())) > 1
    return set() if is_clear else set(main.values())


def _joined(parts: list[Any]) -> Surfaces:
    if not parts:
        return Surfaces(np.zeros((3, 0)), np.zeros((3, 0), int), np.zeros((0, 4)))
    vertices, faces, colours = zip(*parts, strict=True)
    starts = np.cumsum([0, *map(len, vertices)])
    return Surfaces(
        np.hstack([x.T for x in vertices], dtype=np.float32),
        np.hstack([x.T + start for x, start in zip(faces, starts, strict=False)]),
        np.vstack(colours, dtype=np.float32),
    )
