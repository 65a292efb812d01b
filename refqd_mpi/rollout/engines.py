"""The ways to step many episodes at once: XLA's `vmap`, kernels from `simd`, and MuJoCo in C."""

import json
import logging
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.rollout import episode, kernel_check
from refqd_mpi.rollout.episode import EpisodeStats, PlainEpisode, Referee, no_step, step_is_due
from refqd_mpi.rollout.kernel_cache import cached_outcome, failing_as_unsupported
from refqd_mpi.rollout.loop_guard import guard_loops
from refqd_mpi.simd import Kernel, Processor, Unsupported, compile_function, compiler_identity
from refqd_mpi.tasks.base import Dynamics, JaxTask, Step, Task
from refqd_mpi.tasks.mujoco.c_physics import CPhysics
from refqd_mpi.tasks.mujoco.task import MujocoTask

log = logging.getLogger(__name__)

EngineName = Literal["simd", "xla", "mujoco", "cuda"]

_PHYSICS = (
    *(f"/brax/{backend}/pipeline.py" for backend in ("spring", "positional", "generalized", "mjx")),
    "/refqd_mpi/tasks/mujoco/mjx_physics.py",
)
"""In a user's task too, these are compiled as for a built-in robot, whose speed they decide."""


class Engine(Protocol):
    """`Referee.start` and `Referee.advance` for a batch, to be called inside `jax.jit`.

    Keys, actions and statistics have the batch first. Each engine lays out the state as it likes.
    """

    name: EngineName
    lanes: int
    """Batches should be multiples of this."""
    batch_axis: int
    """That of the state's arrays."""

    def start(self, keys: Array) -> tuple[EpisodeStats, Any]:
        """Begin an episode from each of the (n, 2) uint32 keys."""

    def advance(self, stats: EpisodeStats, state: Any, actions: Array) -> tuple[EpisodeStats, Any]:
        """Take one step of each episode, with (n, action size) actions."""


class XlaEngine(Engine):
    """Steps with `vmap`. It serves accelerators, and is the reference for the SIMD engine."""

    name: EngineName = "xla"
    lanes, batch_axis = 1, 0

    def __init__(self, task: JaxTask, dynamics: Dynamics | None = None) -> None:
        self._referee = Referee(task, dynamics)
        self.dynamics = self._referee.dynamics

    def start(self, keys: Array) -> tuple[EpisodeStats, Any]:
        start = self._referee.start
        return jax.vmap(guard_loops(start) if self._referee.is_users else start)(keys)

    def advance(self, stats: EpisodeStats, state: Any, actions: Array) -> tuple[EpisodeStats, Any]:
        if not self._referee.skips:
            return jax.vmap(self._referee.advance)(stats, state, actions)
        return jax.vmap(self._referee.record)(
            stats, actions, self._due_steps(stats, state, actions)
        )

    def _due_steps(self, stats: EpisodeStats, state: Any, actions: Array) -> Step:
        """`vmap` can leave out no lane, so one with no step due repeats another's call."""
        due, blank = jax.vmap(step_is_due)(stats, actions), jax.vmap(no_step)(stats, state)

        def where_due(value: Array, otherwise: Array) -> Array:
            return jnp.where(due.reshape(-1, *[1] * (value.ndim - 1)), value, otherwise)

        def step() -> Step:
            calls = jax.tree.map(lambda x: where_due(x, x[due.argmax()]), (state, actions))
            steps = jax.vmap(guard_loops(self._referee.dynamics.step))(*calls)
            return jax.tree.map(where_due, steps, blank)

        return jax.lax.cond(due.any(), step, lambda: blank)


class MujocoEngine(XlaEngine):
    """Steps a MuJoCo task's physics in C, on a CPU. XLA computes the rest of the task."""

    name: EngineName = "mujoco"

    def __init__(self, task: JaxTask) -> None:
        assert isinstance(task, MujocoTask)
        super().__init__(task, task.dynamics(CPhysics))


class KernelEngine(Engine):
    """Steps with the kernels from `compile_with`, and needs none of the task's imports."""

    batch_axis, kernel_type = -1, Kernel

    def __init__(self, kernels: bytes) -> None:
        length, rest = kernels.split(b"\n", 1)
        self.start_kernel = self.kernel_type.from_bytes(rest[: int(length)])
        self.advance_kernel = self.kernel_type.from_bytes(rest[int(length) :])
        self.lanes = self.advance_kernel.lanes

    def start(self, keys: Array) -> tuple[EpisodeStats, Any]:
        return self._split(self.start_kernel(keys.T))

    def advance(self, stats: EpisodeStats, state: Any, actions: Array) -> tuple[EpisodeStats, Any]:
        return self._split(self.advance_kernel(*(x.T for x in stats), *state, actions.T))

    @staticmethod
    def _split(arrays: list[Array]) -> tuple[EpisodeStats, Any]:
        fields = len(EpisodeStats._fields)
        return EpisodeStats(*(x.T for x in arrays[:fields])), arrays[fields:]


class SimdEngine(KernelEngine):
    """Steps with the kernels from `compile_kernels`, on a CPU."""

    name: EngineName = "simd"


def compile_with(task: JaxTask, compile: Callable[..., Kernel]) -> bytes:
    """Return the task's kernels from a function like `compile_function`.

    Raises:
        Unsupported: if that cannot compile them, for whatever reason.
    """
    with failing_as_unsupported():
        plain = PlainEpisode(referee := Referee(task))
        build = partial(compile, exact=referee.is_users, except_in=_PHYSICS)
        second = build(plain.advance, plain.advance_arguments).to_bytes()
        first = build(plain.start, plain.start_arguments).to_bytes()
    return b"%d\n" % len(first) + first + second


def compile_kernels(task: JaxTask, processor: Processor | None = None) -> bytes:
    """Compile the task for `SimdEngine`, or raise `Unsupported`."""
    return compile_with(task, partial(compile_function, processor=processor))


def kernels_identity(task: JaxTask) -> tuple[str, list[str]]:
    """Return a name for the task's kernels in the disk cache, and all that they depend on."""
    spec, sources = task.spec, (__file__, episode.__file__, kernel_check.__file__)
    return re.sub(r"\W", "_", task.name), [
        json.dumps(
            [spec.observation_size, spec.action_size, spec.descriptor_size, spec.n_objectives]
        ),
        *task.identity(),
        *compiler_identity(),
        *(Path(path).read_text(encoding="utf-8") for path in sources),
    ]


def check_kernels(task: JaxTask, engine: KernelEngine, device: Any = None) -> None:
    """Raise `Unsupported` unless the kernels give XLA's results. By default they run on a CPU."""
    with failing_as_unsupported():
        kernels, plain = (engine.start_kernel, engine.advance_kernel), PlainEpisode(Referee(task))
        # MuJoCo adds each qpos to its body's place, in metres, and its solver magnifies that.
        scale = float(isinstance(task, MujocoTask))
        kernel_check.check(*kernels, plain, task.episode_len, scale, device)


def cached_kernels(task: JaxTask) -> bytes:
    """`compile_kernels` for this host through the disk cache, with any check against XLA.

    Raises:
        Unsupported: if the task must run on another engine.
    """
    label, identity = kernels_identity(task)
    kernels = cached_outcome(label, identity, partial(compile_kernels, task))

    def check() -> bytes:
        check_kernels(task, SimdEngine(kernels))
        return b""

    if task.needs_kernel_check:
        cached_outcome(f"{label}-checked", [*identity, str(task.episode_len)], check)
    return kernels


def engine_alone(task: JaxTask, wanted: EngineName) -> Engine:
    """Return the wanted engine or its stand-in, for a CPU that need agree with no other."""
    if wanted in ("simd", "cuda"):
        try:
            return SimdEngine(cached_kernels(task))
        except Unsupported as error:
            engine = uncompiled_engine(task, wanted)
            note_engine(task, engine.name, f"simd does not support {error}")
            return engine
    return uncompiled_engine(task, wanted)


def uncompiled_engine(task: JaxTask, wanted: EngineName) -> XlaEngine:
    """Return the wanted engine, or the one that stands in for simd. On MJX, XLA would crawl."""
    return (
        MujocoEngine(task) if isinstance(task, MujocoTask) and wanted != "xla" else XlaEngine(task)
    )


def note_engine(task: Task, name: str, reason: str) -> None:
    """Tell the user why the task has an engine that they did not name."""
    log.warning("%s runs on engine=%s: %s", task.label, name, reason, extra={"once": True})
