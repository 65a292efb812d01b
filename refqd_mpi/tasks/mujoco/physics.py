"""What a MuJoCo task asks of a simulator, be that MJX or MuJoCo in C."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

AFTER_CONSTRAINTS = ("cacc", "cfrc_int", "cfrc_ext")
"""The fields that only `mj_rnePostConstraint` computes. As in Gymnasium, a reset leaves them 0."""
SUBTREE_VELOCITIES = ("subtree_linvel", "subtree_angmom")
"""The fields that only `mj_subtreeVel` computes."""


class Touch(NamedTuple):
    """Asks whether any of some geoms has an active contact with any of some others, by their ids.

    A contact is active if its `dist` is below its `includemargin`.
    """

    geoms: tuple[int, ...]
    others: tuple[int, ...]


Reading = str | Touch
"""A field of `mjData`, which is float32 and shaped as in MuJoCo's Python bindings, or a flag."""


class Reads(NamedTuple):
    """What a task's functions read, apart from qpos and qvel. Nothing else need be copied."""

    at_reset: tuple[Reading, ...]
    after_step: tuple[Reading, ...]


class Simulation(NamedTuple):
    """The state of one simulation."""

    qpos: Array
    """(nq,) float32. It is NaN once the simulation has blown up, which fails the episode."""
    qvel: Array
    """(nv,) float32."""
    rest: Any
    """Whatever else the next step depends on, as a tree of arrays."""


class Physics(ABC):
    """Pure JAX functions of one simulation, which work under `jit` and `vmap`."""

    def __init__(self, model: Any, frame_skip: int, reads: Reads) -> None:
        """`model` is an `MjModel` that others share, and must not be changed."""
        self.model, self.frame_skip, self.reads = model, frame_skip, reads

    @abstractmethod
    def reset(self, qpos: Array, qvel: Array, act: Array) -> tuple[Simulation, list[Array]]:
        """Start from (nq,), (nv,) and (na,) values, with all else as after `mj_resetData`.

        The list has a value for each of `reads.at_reset`, as `mj_forward` gives it.
        """

    @abstractmethod
    def step(self, simulation: Simulation, ctrl: Array) -> tuple[Simulation, list[Array]]:
        """Hold the (nu,) controls for `frame_skip` calls of `mj_step`.

        The list has a value for each of `reads.after_step`, as the last call leaves it. The
        simulation blows up if any qpos, qvel or qacc is NaN or beyond `mjMAXVAL`.
        """


MakePhysics = Callable[[Any, int, Reads], Physics]
"""A subclass of `Physics`, or a function with the same arguments."""
