"""Sets up this process as one rank on one core, for the benchmarks that look inside a run."""

import os
from collections.abc import Callable
from typing import Any

from refqd_mpi.cluster.environment import prepare_environment


def start_on_one_core() -> Any:
    """Return JAX's device. Call it before importing NumPy or JAX."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    prepare_environment()
    from refqd_mpi.cluster.devices import start_jax
    from refqd_mpi.cluster.placement import Placement

    return start_jax(Placement(threads=1, gpus=[], evaluates_on_gpu=False)).for_rollouts[0]


def config_of(*words: str) -> Any:
    from refqd_mpi.config.catalog import Catalog
    from refqd_mpi.config.composition import compose, validate

    return validate(compose(words, Catalog()))


def algorithm_of(*words: str) -> Any:
    config = config_of(*words)
    return config.framework.algorithm(config)


def evaluators_of(algorithm: Any, device: Any) -> Callable[[], Any]:
    """Return what starts an evaluator, each time with an empty store."""
    from refqd_mpi.cluster.devices import Devices
    from refqd_mpi.cluster.placement import Placement
    from refqd_mpi.cluster.world import World
    from refqd_mpi.job.numerics import settle_numerics
    from refqd_mpi.job.start import agree_on_engine, start_evaluator

    world, workload = World(), algorithm.workload
    engine: Any = "simd" if workload.task.compilable else "xla"
    chunk_size = settle_numerics(workload.task, (), True, engine, None, "cpu")["chunk_size"]
    factory = agree_on_engine(world, workload.task, engine, chunk_size, Placement(1, [], False))
    rollout = workload.make_rollout(factory)
    return lambda: start_evaluator(world, workload, rollout, Devices([device], None, None))
