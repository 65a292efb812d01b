"""Sets up this process as one rank on one core, for the benchmarks that look inside a run."""

import os
from typing import Any

from refqd_mpi.cluster.environment import prepare_environment


def start_on_one_core() -> Any:
    """Return JAX's device. Call it before importing NumPy or JAX."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    prepare_environment()
    from refqd_mpi.cluster.devices import start_jax
    from refqd_mpi.cluster.placement import Placement

    return start_jax(Placement(threads=1, gpus=[], plays_on_gpu=False)).players[0]


def algorithm_of(*words: str) -> Any:
    from refqd_mpi.cli.catalog import Catalog
    from refqd_mpi.cli.config import compose, validate

    config = validate(compose(words, Catalog()))
    return config.framework.algorithm(config)
