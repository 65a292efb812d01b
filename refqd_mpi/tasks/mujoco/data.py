"""MuJoCo's data as a task's functions see it, with the ready-made parts of a task."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.tasks.mujoco.model import id_of, main_body, touch_of
from refqd_mpi.tasks.mujoco.physics import AFTER_CONSTRAINTS, SUBTREE_VELOCITIES, Reading

_OF_BODIES = (
    *("xpos", "xquat", "xmat", "xipos", "ximat", "subtree_com", "cinert", "cvel"),
    *AFTER_CONSTRAINTS,
    *SUBTREE_VELOCITIES,
)
_OF_DOFS = ("qvel", "qacc", "qfrc_actuator", "qfrc_bias", "qfrc_constraint", "qfrc_passive")
FIELDS = (
    *("time", "qpos", "act", "ctrl", "action", "sensordata", "xanchor", "xaxis"),
    *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "ten_length", "ten_velocity"),
    *("actuator_force", "actuator_length", "actuator_velocity"),
    *_OF_BODIES,
    *_OF_DOFS,
)
"""The fields of `mjData` that mean the same on MJX and in C, and the `action` behind `ctrl`."""

Body = str | int | None
"""A body's name or id. None is the robot's main body, such as its torso."""


class Data:
    """One simulation after a step or a reset. Each of `FIELDS` is an attribute, and a JAX array.

    As after `mj_step`, qpos, qvel and act are the newest, and what derives from them is one
    substep older.
    """

    def __init__(
        self,
        model: Any,
        home: Any,
        dt: float,
        read: Callable[[Reading], Array],
        before: "Data | None" = None,
    ) -> None:
        """`home` is the `MjData` of the pose that episodes start from, without noise."""
        self.model, self.dt = model, dt
        self._home, self._read, self._before = home, read, before

    def __getattr__(self, name: str) -> Array:
        if name not in FIELDS:
            raise _no_field("data", name, FIELDS)
        return self._read(name)

    @property
    def before(self) -> "Data":
        """The data one step earlier. After a reset, it holds the same values."""
        if self._before is None:
            raise Refusal("data.before goes back by one step only")
        return self._before

    def body(self, name: Body = None) -> "_Named":
        """Return one body's rows, as in `data.body("torso").xpos`."""
        number = self._body_id(name)
        return _Named(self, "body", {field: (field, number) for field in _OF_BODIES})

    def geom(self, name: str | int) -> "_Named":
        """Return one geom's (3,) `xpos` and (9,) `xmat`."""
        number = id_of(self.model, "geom", name)
        return _Named(self, "geom", {x: (f"geom_{x}", number) for x in ("xpos", "xmat")})

    def site(self, name: str | int) -> "_Named":
        """Return one site's (3,) `xpos` and (9,) `xmat`."""
        number = id_of(self.model, "site", name)
        return _Named(self, "site", {x: (f"site_{x}", number) for x in ("xpos", "xmat")})

    def joint(self, name: str | int) -> "_Named":
        """Return one joint's values, such as its `qpos` and `qvel`, which are (1,) for a hinge."""
        model, number = self.model, id_of(self.model, "joint", name)
        qpos = slice(*np.append(model.jnt_qposadr, model.nq)[number : number + 2])
        dofs = slice(*np.append(model.jnt_dofadr, model.nv)[number : number + 2])
        rows = {"qpos": qpos, "xanchor": number, "xaxis": number} | dict.fromkeys(_OF_DOFS, dofs)
        return _Named(self, "joint", {field: (field, row) for field, row in rows.items()})

    def actuator(self, name: str | int) -> "_Named":
        """Return one actuator's `ctrl`, `force`, `length` and `velocity`, which are mostly (1,)."""
        model, number = self.model, id_of(self.model, "actuator", name)
        inputs = _span(model.actuator_ctrladr[number], model.actuator_ctrlnum[number])
        outputs = _span(model.actuator_outadr[number], model.actuator_outnum[number])
        rows = {x: (f"actuator_{x}", outputs) for x in ("force", "length", "velocity")}
        return _Named(self, "actuator", {"ctrl": ("ctrl", inputs), **rows})

    def tendon(self, name: str | int) -> "_Named":
        """Return one tendon's (1,) `length` and `velocity`."""
        row = _span(id_of(self.model, "tendon", name), 1)
        return _Named(self, "tendon", {x: (f"ten_{x}", row) for x in ("length", "velocity")})

    def sensor(self, name: str | int) -> "_Named":
        """Return one sensor, whose values are its `data`."""
        model, number = self.model, id_of(self.model, "sensor", name)
        row = _span(model.sensor_adr[number], model.sensor_dim[number])
        return _Named(self, "sensor", {"data": ("sensordata", row)})

    def touching(self, *names: str, other: str | None = None) -> Array:
        """Return (names,) flags: whether each geom or body touches the ground, or else `other`.

        The ground is every geom that is fixed to the world.
        """
        if not names or not all(isinstance(name, str) for name in names):
            raise Refusal('data.touching takes names, as in data.touching("left", "right")')
        return jnp.stack([self._read(touch_of(self.model, name, other)) for name in names])

    def displacement(self, body: Body = None) -> Array:
        """Return the (3,) way from the body's place in the starting pose to where it is."""
        return self.body(body).xpos - np.float32(self._home.xpos[self._body_id(body)])

    def velocity(self, body: Body = None) -> Array:
        """Return the body's (3,) mean velocity over the last step, in the world's frame."""
        return (self.body(body).xpos - self.before.body(body).xpos) / self.dt

    def forward_speed(self, body: Body = None) -> Array:
        """Return the body's mean speed along x over the last step."""
        return self.velocity(body)[0]

    def control_cost(self) -> Array:
        """Return the sum of the squared actions, each of which lies in [-1, 1]."""
        return jnp.sum(self.action**2)

    def power(self) -> Array:
        """Return the actuators' mechanical power in watts, with braking counted as spent too."""
        return jnp.sum(jnp.abs(self.actuator_force * self.actuator_velocity))

    def has_fallen(
        self, body: Body = None, *, min_height: float | None = None, max_tilt: float | None = None
    ) -> Array:
        """Return whether the body is below `min_height`, or leans more than `max_tilt` degrees.

        It is upright in the starting pose, and turning about the vertical is no leaning.
        """
        if min_height is None and max_tilt is None:
            raise Refusal("data.has_fallen needs a min_height, a max_tilt or both")
        fallen = jnp.array(False)
        if min_height is not None:
            fallen |= self.body(body).xpos[2] < min_height
        if max_tilt is not None:
            up = np.float32(self._home.xmat[self._body_id(body), 6:])  # In the body's own frame.
            fallen |= jnp.sum(self.body(body).xmat[6:] * up) < jnp.cos(jnp.radians(max_tilt))
        return fallen

    def _body_id(self, body: Body) -> int:
        return main_body(self.model) if body is None else id_of(self.model, "body", body)


class _Named:
    """One object's part of the data. `rows` has the field and the index behind each attribute."""

    def __init__(self, data: Data, kind: str, rows: Mapping[str, tuple[str, Any]]) -> None:
        self._data, self._kind, self._rows = data, kind, rows

    def __getattr__(self, name: str) -> Array:
        if name not in (rows := vars(self).get("_rows", {})):
            raise _no_field(f"data.{vars(self).get('_kind')}(...)", name, rows)
        field, index = rows[name]
        return getattr(self._data, field)[index]


def _span(first: int, length: int) -> slice:
    return slice(int(first), int(first + length))


def _no_field(owner: str, name: str, known: Any) -> AttributeError:
    hint = f" Did you mean {guess}?" if (guess := nearest(name, known)) else ""
    return AttributeError(f"{owner} has no {name}.{hint} It has {', '.join(sorted(known))}")
