"""Counts the work that MJX would do on a model, without importing it or tracing anything.

MJX computes every contact that could occur, and C only those that do.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.simd.graph import MAX_NODES


class Suitability(NamedTuple):
    """A MuJoCo model's size in words, and what speaks against MJX for it. None if nothing does."""

    size: str
    too_large: str | None
    slower: str | None
    """These two concern the SIMD engine only."""
    approximated: str | None


class Size(NamedTuple):
    """What the length of MJX's step grows with."""

    dofs: int
    bodies: int
    rows: int
    """Of the constraints, with every possible contact."""
    collision_operations: int
    """An estimate of the compiler's scalar operations that test the pairs of geoms."""
    operations: int
    """An estimate of all of them."""


LARGEST = {"dofs": 48, "bodies": 64, "operations": MAX_NODES}
"""Nothing larger is traced for the SIMD engine, which bounds the time and memory of that."""
FASTER_UP_TO = {"dofs": 32, "collision_operations": 150_000}
"""A kernel skips the rows of inactive contacts, but tests every pair and factorises densely."""
_NOUNS = {
    "dofs": "degrees of freedom",
    "bodies": "bodies",
    "collision_operations": "estimated operations to find contacts",
    "operations": "estimated operations in a step",
}
_PAIR_OPERATIONS = (130, 3500, 11_000)
"""As counted in kernels, for a pair with no box, one box or two. A mesh counts as four boxes."""
_MOST_VERTICES = 32
"""Of a convex hull. MJX tests all its faces and edges, and thins out faces with many corners."""
_KINDS = ("plane", "hfield", "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", "sdf")
_CONTACTS = {
    ("plane", "capsule"): 2,
    ("plane", "cylinder"): 3,
    ("capsule", "box"): 2,
    ("capsule", "mesh"): 2,
    ("capsule", "cylinder"): 2,
    ("cylinder", "cylinder"): 4,
    **{(a, b): 4 for a in ("plane", "box", "mesh") for b in ("box", "mesh")},
    **{("hfield", b): 4 for b in _KINDS},
}
"""How many MJX makes for a pair of geoms, if not 1."""


def assess(model: Any) -> Suitability:
    """Return what speaks against MJX for this `MjModel`, as far as counts tell."""
    pairs = _possible_pairs(model)
    size = size_of(model, pairs)

    def beyond(limits: dict[str, int], consequence: str) -> str | None:
        for name, most in limits.items():
            if (count := getattr(size, name)) > most:
                return f"the model has {count:,} {_NOUNS[name]}, and {consequence} {most:,}"
        return None

    return Suitability(
        f"{size.dofs} degrees of freedom and {size.rows:,} constraint rows",
        too_large=beyond(LARGEST, "simd compiles at most"),
        slower=beyond(FASTER_UP_TO, "C is expected to be faster beyond"),
        approximated=_approximation(model, pairs),
    )


def size_of(model: Any, pairs: np.ndarray | None = None) -> Size:
    """Return the model's counts, given its `_possible_pairs` if those are known."""
    import mujoco

    pairs = _possible_pairs(model) if pairs is None else pairs
    groups = Counter(
        map(tuple, np.column_stack([model.geom_type[pairs[:, :2]], pairs[:, 2]]).tolist())
    )
    contacts, collisions = Counter[int](), 0
    for (*kinds, condim), count in groups.items():
        first, second = (_KINDS[kind] for kind in sorted(kinds))
        if first not in ("plane", "hfield"):
            count = int(min(count, _cap(model, "max_geom_pairs")))
        contacts[condim] += count * _CONTACTS.get((first, second), 1)
        boxes, meshes = map((first, second).count, ("box", "mesh"))
        each = _PAIR_OPERATIONS[0] if first == "plane" else _PAIR_OPERATIONS[boxes + meshes]
        collisions += count * each * 4**meshes
    is_elliptic, kinds = model.opt.cone == mujoco.mjtCone.mjCONE_ELLIPTIC, mujoco.mjtEq
    rows = sum(
        min(count, _cap(model, "max_contact_points"))
        * (condim if is_elliptic else max(1, 2 * condim - 2))
        for condim, count in contacts.items()
    )
    widths = {int(kinds.mjEQ_CONNECT): 3, int(kinds.mjEQ_WELD): 6}
    rows += sum(widths.get(kind, 1) for kind in model.eq_type.tolist())
    single = (
        model.jnt_limited,
        model.tendon_limited,
        model.dof_frictionloss,
        model.tendon_frictionloss,
    )
    rows += sum(map(np.count_nonzero, single))
    rows *= not _is_off(model, "CONSTRAINT")
    # The factors fit the kernels of Gymnasium's robots. RK4 holds the forward dynamics twice.
    operations = 40 * model.nv * rows + 2 * model.nv**3 + collisions
    operations *= 2 if model.opt.integrator == mujoco.mjtIntegrator.mjINT_RK4 else 1
    return Size(model.nv, model.nbody - 1, int(rows), int(collisions), int(operations))


def _possible_pairs(model: Any) -> np.ndarray:
    """Return (pairs, 3): two geoms that pass MuJoCo's filters, and their contact's dimension."""
    found = [np.column_stack([model.pair_geom1, model.pair_geom2, model.pair_dim])]
    if _is_off(model, "CONTACT") or _is_off(model, "CONSTRAINT"):
        return found[0][:0]
    kinds, affinities, bodies = model.geom_contype, model.geom_conaffinity, model.geom_bodyid
    welds = model.body_weldid[bodies]
    parents = model.body_weldid[model.body_parentid[welds]]
    listed = np.sort(found[0][:, :2], axis=1)
    # Each pair has a geom that moves, so a vast scenery costs no more than its size.
    for geom in np.flatnonzero((welds > 0) & ((kinds | affinities) != 0)):
        may = ((kinds[geom] & affinities) | (affinities[geom] & kinds)) != 0
        may &= (welds != welds[geom]) & ((np.arange(model.ngeom) < geom) | (welds == 0))
        if not _is_off(model, "FILTERPARENT"):
            may &= (welds == 0) | ((welds != parents[geom]) & (parents != welds[geom]))
        low, high = np.minimum(bodies, bodies[geom]), np.maximum(bodies, bodies[geom])
        may &= ~np.isin((low << 16) + high, model.exclude_signature)
        may[listed[:, ::-1][listed == geom]] = False
        others = np.flatnonzero(may)
        rank = np.sign(model.geom_priority[others] - model.geom_priority[geom])
        own, theirs = model.geom_condim[geom], model.geom_condim[others]
        condim = np.select([rank < 0, rank > 0], [own, theirs], np.maximum(own, theirs))
        found.append(np.column_stack([others, np.full_like(others, geom), condim]))
    return np.concatenate(found)


def _approximation(model: Any, pairs: np.ndarray) -> str | None:
    """Say which of the model's contacts MJX finds by a rougher method than C's."""
    for kinds in np.unique(np.sort(model.geom_type[pairs[:, :2]]), axis=0):
        first, second = (_KINDS[kind] for kind in kinds)
        is_rounded = not {first, second}.isdisjoint(("ellipsoid", "cylinder"))
        if first == "hfield" or (is_rounded and first != "plane"):
            return f"MJX has no exact contacts between the geom types {first} and {second}"
    for geom in np.unique(pairs[:, :2]):
        if _KINDS[model.geom_type[geom]] == "mesh":
            mesh = model.mesh(model.geom_dataid[geom])
            hull = mesh.graphadr[0]
            vertices = mesh.vertnum[0] if hull < 0 else model.mesh_graph[hull]
            if vertices > _MOST_VERTICES:
                return (
                    f"the mesh {mesh.name!r} collides with {vertices:,} vertices, and MJX is slow "
                    f"and rough beyond {_MOST_VERTICES}"
                )
    return None


def _cap(model: Any, name: str) -> float:
    """Return the `<numeric>` by which a model limits MJX's contacts."""
    try:
        cap = int(model.numeric(name).data[0])
    except KeyError:
        return np.inf
    return cap if cap >= 0 else np.inf


def _is_off(model: Any, flag: str) -> bool:
    import mujoco

    return bool(model.opt.disableflags & int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag}")))
