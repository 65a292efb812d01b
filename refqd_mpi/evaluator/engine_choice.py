"""One engine for all ranks, compiled once per node."""

import logging

from refqd_mpi.cluster.world import World
from refqd_mpi.rollout.engines import Engine, EngineName, SimdEngine, XlaEngine, cached_kernels
from refqd_mpi.simd import Unsupported
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)


def agree_on_engine(world: World, task: Task, wanted: EngineName) -> Engine:
    """Return the wanted engine, or XLA on every rank if any node cannot compile the task."""
    if wanted == "xla":
        return XlaEngine(task)
    kernels, obstacle = b"", None
    if world.node.rank == 0:
        try:
            kernels = cached_kernels(task)
        except Unsupported as error:
            obstacle = str(error)
    obstacle = next(filter(None, world.all_gather_json(obstacle)), None)
    if obstacle is None:
        return SimdEngine(world.node.broadcast(kernels))
    if world.rank == 0:
        log.warning("%s runs on engine=xla: simd does not support %s", task.name, obstacle)
    return XlaEngine(task)
