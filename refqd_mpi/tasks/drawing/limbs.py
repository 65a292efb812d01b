"""Which of a model's bodies are the robot, and the colours that tell its limbs apart."""

from typing import Any

import mujoco
import numpy as np

# Okabe and Ito's palette for the colour-blind. The first two differ in a grey print too.
_HUES = np.array(
    [(0, 114, 178), (240, 170, 0), (0, 158, 115), (204, 121, 167), (213, 94, 0), (86, 180, 233)]
)
_TRUNK = (140, 140, 148)
_PALENESS = 0.3


def robots_bodies(model: Any) -> np.ndarray:
    """Return (bodies,) flags for the trees with driven joints, or else the one with most joints.

    This leaves out loose things, such as a ball that rolls away, unless a tendon holds them.
    """
    roots = model.body_rootid[model.jnt_bodyid]
    kinds = [int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)]
    driven = roots[model.actuator_trnid[np.isin(model.actuator_trntype, kinds), 0]]
    chosen = set(driven) or {np.bincount(roots, minlength=1).argmax()}
    for first, count in zip(model.tendon_adr, model.tendon_num, strict=True):
        path = slice(first, first + count)
        sites = model.wrap_objid[path][model.wrap_type[path] == int(mujoco.mjtWrap.mjWRAP_SITE)]
        if chosen & (tied := set(model.body_rootid[model.site_bodyid[sites]]) & set(roots)):
            chosen |= tied
    return np.isin(model.body_rootid, list(chosen))


def limbs_of(model: Any) -> np.ndarray:
    """Return, for each body, the first body of its limb.

    Limbs begin where a tree forks, though not at toes. In a tree with no fork, each link is one.
    """
    parents, roots, is_jointed = model.body_parentid, model.body_rootid, model.body_jntnum > 0
    links = is_jointed.astype(int)  # On the longest way from each body outwards.
    for body in range(model.nbody - 1, 0, -1):
        links[parents[body]] = max(links[parents[body]], links[body] + is_jointed[parents[body]])
    limbs = np.arange(model.nbody)
    for body in np.flatnonzero(parents).tolist():
        parent = parents[body]
        is_long = (parents == parent) & (links >= (1 if limbs[parent] == roots[body] else 2))
        if not (is_long[body] and is_long.sum() > 1):
            limbs[body] = limbs[parent]
    forked = roots[limbs != roots]
    for body in np.flatnonzero((parents > 0) & ~np.isin(roots, forked)).tolist():
        limbs[body] = body if is_jointed[body] else limbs[parents[body]]
    return limbs


def colours_of_limbs(model: Any) -> np.ndarray:
    """Return (bodies, 3). A trunk is grey, and a limb has a hue, in which every other link is pale.

    The robot's outermost limbs get the hues first, so that legs differ most.
    """
    limbs, parents, is_robots = limbs_of(model), model.body_parentid, robots_bodies(model)
    firsts = np.unique(limbs[1:])
    carriers = limbs[parents[firsts]]
    is_trunk = np.isin(firsts, carriers) & (parents[firsts] == 0)
    forks = np.bincount(carriers, minlength=model.nbody) > 1
    coloured = sorted(firsts[~is_trunk], key=lambda first: (not is_robots[first], forks[first]))
    colours = np.tile(_TRUNK, (model.nbody, 1))
    colours[coloured] = _HUES[np.arange(len(coloured)) % len(_HUES)]
    is_pale = np.zeros(model.nbody, bool)
    for body in np.flatnonzero(limbs != np.arange(model.nbody)):
        is_pale[body] = is_pale[parents[body]] != bool(model.body_jntnum[body])
    shades = colours[limbs] / 255
    return np.asarray(shades + _PALENESS * (1 - shades) * is_pale[:, None])
