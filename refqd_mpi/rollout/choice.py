"""Which engine plays a task, as far as that can be told before anything is compiled."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from refqd_mpi.common import cache
from refqd_mpi.common.errors import Refusal
from refqd_mpi.rollout.engines import EngineName
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.mujoco import sizing
from refqd_mpi.tasks.mujoco.mjx_physics import BeyondMjx
from refqd_mpi.tasks.mujoco.task import MujocoTask
from refqd_mpi.tasks.numerics import fixed_numerics


class Choice(NamedTuple):
    """An engine. Only a MuJoCo task, where the model decides, has a reason for it."""

    engine: EngineName
    reason: str | None = None


def choose_engine(task: Task, wanted: EngineName | None, on_gpu: bool) -> Choice:
    """Return the engine. It depends on no clock, so every start chooses the same.

    A `wanted` engine is overruled only where it would compute something else or never compile.
    """
    if wanted == "cuda":
        _require_cuda_can(task)
    if not isinstance(task, MujocoTask):
        if wanted == "mujoco":
            raise Refusal(
                "engine=mujoco is MuJoCo in C, for the mj_* robots, an MJCF file or a "
                f"refqd_mpi.MujocoTask, and task={task.name} is none of those; leave out engine"
            )
        return Choice(wanted or ("simd" if task.compilable and not on_gpu else "xla"))
    if wanted == "mujoco":
        return Choice(wanted)
    engine, found = wanted or ("xla" if on_gpu else "simd"), _suitability(task)
    objections = [found.too_large] if engine == "simd" else []
    if not wanted:
        objections += [found.approximated] if on_gpu else [found.slower, found.approximated]
    # The counts come first, since MJX takes seconds to look at a large model.
    if objection := next(filter(None, objections), None) or _beyond_mjx(task):
        return Choice("mujoco", objection)
    if wanted:
        return Choice(wanted, found.approximated and f"you chose it, although {found.approximated}")
    return Choice(engine, f"MJX can take the model, with its {found.size}")


def _require_cuda_can(task: Task) -> None:
    """Nothing stands in for an engine that the user must ask for."""
    if not task.compilable:
        raise Refusal(
            f"engine=cuda steps environments that are written in JAX, and task={task.name} is not "
            "one; leave out engine"
        )
    if isinstance(task, MujocoTask) and (
        objection := _suitability(task).too_large or _beyond_mjx(task)
    ):
        raise Refusal(f"engine=cuda cannot run task={task.name}: {objection}; leave out engine")


def _suitability(task: MujocoTask) -> sizing.Suitability:
    return sizing.Suitability(*_cached("size", task, lambda: sizing.assess(task.model())))


def _beyond_mjx(task: MujocoTask) -> str | None:
    def find() -> str | None:
        try:
            with fixed_numerics():
                task.dynamics()
        except BeyondMjx as error:
            return f"MJX does not support {error.obstacle}"
        return None

    return _cached("mjx", task, find)


def _cached(label: str, task: MujocoTask, make: Callable[[], Any]) -> Any:
    """With a warm cache, neither MJX nor a built-in robot's model is loaded."""
    identity = [
        *task.identity(),
        repr(sizing.LARGEST),
        Path(sizing.__file__).read_text(encoding="utf-8"),
    ]
    return json.loads(
        cache.cached(f"choice/{label}", identity, lambda: json.dumps(make()).encode())
    )
