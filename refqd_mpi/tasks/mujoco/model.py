"""Loads an MJCF file, and looks things up in the model by name."""

import codecs
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.tasks.mujoco.physics import Touch
from refqd_mpi.tasks.robots import without_notices

_COUNTS = {
    "actuator": "nactuator",
    "body": "nbody",
    "geom": "ngeom",
    "joint": "njnt",
    "keyframe": "nkey",
    "sensor": "nsensor",
    "site": "nsite",
    "tendon": "ntendon",
}
_MOST_NAMES = 100
_UTF_16 = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def load_model(path: Path) -> Any:
    """Return the shared `MjModel` of an MJCF file, or raise a `Refusal` that says what is wrong."""
    return _load(path)[0]


def warnings_on(path: Path) -> list[str]:
    """Return what MuJoCo said as it loaded the file, each in one line."""
    return list(dict.fromkeys(map(_one_line, _load(path)[1])))


@functools.lru_cache(maxsize=8)
def _load(path: Path) -> tuple[Any, list[str]]:
    warnings: list[str] = []
    if not path.is_file():
        raise Refusal(f"there is no file {path}")
    with without_notices():
        import mujoco

        mujoco.set_mju_user_warning(warnings.append)
        mujoco.mj_clearCache(mujoco.mj_getCache())  # Its time stamps can miss an edit.
        try:
            model = mujoco.MjModel.from_xml_path(str(path))
            model.names.decode()
        except (ValueError, mujoco.FatalError) as error:
            if isinstance(error, UnicodeError) or path.read_bytes().startswith(_UTF_16):
                raise Refusal(f"MuJoCo reads UTF-8, so save {path} as that") from None
            raise Refusal(f"MuJoCo cannot load {path}: {_one_line(str(error))}") from None
    if not model.nu:
        raise Refusal(f"{path} has no actuators, so a policy could not move it; add an <actuator>")
    if not 0 < model.opt.timestep < np.inf:
        raise Refusal(f"{path} has the timestep {model.opt.timestep}, which must be above 0")
    return model, warnings


def _one_line(text: str) -> str:
    lines = (line.strip().removeprefix("Error: ").rstrip(":") for line in text.splitlines())
    return "; ".join(filter(None, lines))


def set_options(model: Any, options: Mapping[str, Any]) -> None:
    """Set fields of `model.opt`. The integrator and the solver are named as in MJCF."""
    import mujoco

    named = {"integrator": (mujoco.mjtIntegrator, "mjINT"), "solver": (mujoco.mjtSolver, "mjSOL")}
    for name, value in options.items():
        if name in named:
            kinds, prefix = named[name]
            value = getattr(kinds, f"{prefix}_{value.upper()}")
        setattr(model.opt, name, value)


def home_of(model: Any, keyframe: str | None) -> Any:
    """Return the `MjData` of the pose that episodes start from: the keyframe's, or `qpos0`."""
    import mujoco

    home = mujoco.MjData(model)
    if keyframe is not None:
        mujoco.mj_resetDataKeyframe(model, home, id_of(model, "keyframe", keyframe))
    mujoco.mj_kinematics(model, home)
    return home


def control_range(model: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the (nu,) controls that the actions -1 and 1 stand for: `ctrlrange`, or else ±1."""
    low, high = model.actuator_ctrlrange.T
    return np.where(low < high, low, -1.0), np.where(low < high, high, 1.0)


def names_of(model: Any, kind: str) -> list[str]:
    """Return the name of each body, geom or the like by its id, which is empty if it has none."""
    return [getattr(model, kind)(number).name for number in range(getattr(model, _COUNTS[kind]))]


def id_of(model: Any, kind: str, name: str | int) -> int:
    """Return the id of a body, a geom or the like, or raise a `Refusal` that lists the names."""
    names = names_of(model, kind)
    if isinstance(name, str) and name and name in names:
        return names.index(name)
    if isinstance(name, int | np.integer) and 0 <= name < len(names):
        return int(name)
    raise _unknown(model, name, [kind])


def listing(model: Any, kinds: Sequence[str]) -> str:
    """Return sentences that list the names of the model's bodies, geoms or the like."""

    def sentence(kind: str) -> str:
        names = list(filter(None, names_of(model, kind)))
        plural, more = "bodies" if kind == "body" else f"{kind}s", len(names) - _MOST_NAMES
        shown = ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
        return f"Its {plural} are {shown}" if names else f"It names no {plural}"

    return ". ".join(map(sentence, kinds))


def touch_of(model: Any, name: str, other: str | None) -> Touch:
    """Return what asks whether a geom or body touches another, or else anything that is fixed."""
    geoms = _geoms_of(model, name)
    is_fixed = model.body_weldid[model.geom_bodyid] == 0
    others = np.flatnonzero(is_fixed) if other is None else _geoms_of(model, other)
    kinds, affinities = model.geom_contype, model.geom_conaffinity
    may_collide = (kinds[geoms, None] & affinities[others]) | (
        affinities[geoms, None] & kinds[others]
    )
    welds = model.body_weldid[model.geom_bodyid]
    pairs = np.stack([model.pair_geom1, model.pair_geom2])
    is_paired = np.isin(pairs, geoms) & np.isin(pairs[::-1], others)
    if not (may_collide[welds[geoms, None] != welds[others]].any() or is_paired.any()):
        what = (
            "a geom that is fixed to the world, such as a floor" if other is None else repr(other)
        )
        raise Refusal(
            f"{name!r} can never touch {what}. Both need geoms that move against each other, with "
            "a contype and a conaffinity that match"
        )
    return Touch(tuple(geoms.tolist()), tuple(others.tolist()))


def main_body(model: Any) -> int:
    """Return the id of the first body that moves, in the tree with the most degrees of freedom."""
    return int(model.dof_bodyid[model.tree_dofadr[model.tree_dofnum.argmax()]])


def _geoms_of(model: Any, name: str) -> np.ndarray:
    """A geom and a body may share a name. A body has the geoms of its jointless children too."""
    is_geom, is_body = (
        np.array([bool(name) and own == name for own in names_of(model, kind)], bool)
        for kind in ("geom", "body")
    )
    if not (is_geom.any() or is_body.any()):
        raise _unknown(model, name, ["geom", "body"])
    for body in np.flatnonzero(model.body_jntnum == 0):  # Parents come before their children.
        is_body[body] |= is_body[model.body_parentid[body]]
    return np.flatnonzero(is_geom | is_body[model.geom_bodyid])


def _unknown(model: Any, name: Any, kinds: Sequence[str]) -> Refusal:
    guess = nearest(str(name), [own for kind in kinds for own in names_of(model, kind) if own])
    hint = f" Did you mean {guess}?" if guess else ""
    return Refusal(f"the model has no {' or '.join(kinds)} {name!r}.{hint} {listing(model, kinds)}")
