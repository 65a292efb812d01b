"""Starts an evaluator. Every function here is collective: all ranks call it together."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from refqd_mpi.cluster.devices import Devices
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.rank_team import RankTeam
from refqd_mpi.cluster.thread_team import ThreadTeam
from refqd_mpi.cluster.world import SharedRefusal, World
from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.common.team import Team, Training
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.rollout import Rollout
from refqd_mpi.evaluator.worker import Worker
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.cuda_engine import CudaEngine, cached_ptx, check_on_gpu
from refqd_mpi.rollout.engines import (
    Engine,
    EngineName,
    SimdEngine,
    cached_kernels,
    note_engine,
    uncompiled_engine,
)
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.network_kernels import cached_network_kernel, note_network
from refqd_mpi.simd import NetworkKernel, Unsupported
from refqd_mpi.tasks.base import JaxTask, Task
from refqd_mpi.tasks.identity import Fingerprint, differ, fingerprint_of

log = logging.getLogger(__name__)


def start_evaluator(
    world: World,
    workload: Workload,
    rollout: Rollout,
    devices: Devices,
    timeout: float | None = None,
) -> Evaluator | None:
    """Return the evaluator on rank 0. The other ranks work for it until it closes, and get None.

    Args:
        timeout: the seconds for which this rank waits for others, once all have started.
    """
    worker = Worker(world, workload, rollout, devices.for_rollouts, devices.accelerator)
    if workload.learner:
        worker.team = _start_team(world, workload.learner, worker.store.array, devices)
    world.watch.timeout = timeout or world.watch.timeout
    if world.rank == 0:
        return Evaluator(world, worker)
    worker.serve()
    return None


def agree_on_task(world: World, task: Task) -> Fingerprint | None:
    """Try the task on all ranks at once, give its notes on rank 0, and return its fingerprint.

    Raises:
        Refusal: on every rank, if the task breaks its rules or is another one on some rank.
    """
    fingerprint, notes, problem = None, [], None
    try:
        fingerprint, notes = fingerprint_of(task), task.notes()
    except (Failure, Refusal) as failure:
        problem = str(failure)
    problems, fingerprints = zip(*world.all_gather_json([problem, fingerprint]), strict=True)
    if problem := next(filter(None, problems), None):
        raise SharedRefusal(problem)
    for rank, theirs in enumerate(fingerprints):
        if differ(fingerprints[0], theirs):
            raise SharedRefusal(
                f"task={task.name} computes something else on rank {rank} than on rank 0. Give all "
                "nodes the same files, draw no unseeded numbers as the task is imported or made, "
                "and sort any set that it goes through, or set PYTHONHASHSEED=0"
            )
    for note in notes if world.rank == 0 else ():
        log.warning("%s", note, extra={"once": True})
    return fingerprints[0]


def agree_on_engine(
    world: World,
    task: Task,
    wanted: EngineName,
    chunk_size: int,
    placement: Placement,
    network_engine: str | None = None,
    gpu: Any = None,
) -> RolloutFactory:
    """Return a factory for the wanted engine, or another if any node cannot compile the task.

    Args:
        gpu: a device on which this rank will play, for engine=cuda to check itself on.
    """
    engine: Engine | None = None
    obstacle: str | None = "games that run outside JAX, or functions of a vector"
    if (steps := task.compilable) and wanted == "cuda":
        engine = _cuda_engine(world, steps, gpu)
    elif steps:
        kernels, obstacle = b"", None
        if wanted == "simd":
            kernels, obstacle = _compile_on_each_node(world, lambda: cached_kernels(steps))
        engine = SimdEngine(kernels) if kernels else uncompiled_engine(steps, wanted)
    obstacle = f"simd does not support {obstacle}" if obstacle and wanted == "simd" else None
    if obstacle and world.rank == 0:
        note_engine(task, engine.name if engine else "xla", obstacle)
    # On a CPU, each of a rank's cores plays a separate chunk.
    threads = max(1, placement.threads // len(placement.gpus)) if placement.evaluates_on_gpu else 1
    on_gpu = placement.evaluates_on_gpu
    return RolloutFactory(task, engine, chunk_size, on_gpu, threads, obstacle, network_engine)


def agree_on_network(world: World, factory: RolloutFactory, policy: Policy | None) -> None:
    """Give the factory the kernel that a policy needs, unless some node cannot compile it."""
    if not policy or not factory.needs_kernel(policy) or policy in factory.networks:
        return
    kernel, obstacle = b"", None
    if factory.network_engine != "xla":
        kernel, obstacle = _compile_on_each_node(world, lambda: cached_network_kernel(policy))
    if obstacle and world.rank == 0:
        note_network(obstacle)
    factory.networks[policy] = NetworkKernel.from_bytes(kernel) if kernel else None


def _cuda_engine(world: World, task: JaxTask, gpu: Any) -> CudaEngine:
    """One rank of each node checks first, so that those with a like card find its verdict."""
    kernels, obstacle = _compile_on_each_node(
        world, lambda: check_on_gpu(task, cached_ptx(task), gpu)
    )
    if not obstacle:
        _, obstacle = _tried_together(world, partial(check_on_gpu, task, kernels, gpu))
    if obstacle:
        raise SharedRefusal(f"engine=cuda does not support {obstacle}; use engine=xla")
    return CudaEngine(kernels)


def _start_team(world: World, learner: Training, store: np.ndarray, devices: Devices) -> Team:
    """Return this rank's part in the learner's team."""
    if not devices.team[1:]:
        return ThreadTeam(devices.spare) if devices.spare else Team()
    if all(world.node.all_gather_json(RankTeam.fits(learner, store))):
        return RankTeam(world, devices.team, learner, store, devices.team_is_fixed)
    if world.rank == 0:
        log.warning("rank 0 trains alone, since /dev/shm is too small for ranks to share a learner")
    return Team()


def _compile_on_each_node(world: World, compile: Callable[[], bytes]) -> tuple[bytes, str | None]:
    """Return the node's kernels, or no bytes and what some node could not compile."""
    kernels, obstacle = _tried_together(world, compile if world.node.rank == 0 else bytes)
    return (b"", obstacle) if obstacle else (world.node.broadcast(kernels), None)


def _tried_together(world: World, make: Callable[[], bytes]) -> tuple[bytes, str | None]:
    """Return what this rank made, and the first thing that any rank found unsupported."""
    made, obstacle = b"", None
    try:
        made = make()
    except Unsupported as error:
        obstacle = str(error)
    return made, next(filter(None, world.all_gather_json(obstacle)), None)
