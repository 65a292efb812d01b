"""Starts JAX on one rank's share of its node."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.backend
from jaxlib import xla_client

from refqd_mpi.cluster.environment import XLA_THREADS
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.programs import keep_programs
from refqd_mpi.common.errors import Failure

# Without these, two processes may pick different GPU algorithms and so get different bits.
_REPEATABLE_GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


class Devices(NamedTuple):
    """The JAX devices of one rank."""

    for_rollouts: list[Any]
    """One device for each thread that runs rollouts."""
    spare: list[Any] | None
    """A CPU device for each of the learner's threads but the first."""
    accelerator: Any | None
    """The first GPU, if the rank has any."""
    team: Sequence[int] = (0,)
    team_is_fixed: bool = False
    """As in its `Placement`."""


def start_jax(placement: Placement) -> Devices:
    """Start JAX with the settings that make its results repeatable, and return the devices."""
    if placement.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Ranks may share a GPU.
        os.environ["XLA_FLAGS"] = f"{_REPEATABLE_GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
        jax.extend.backend.clear_backends()  # In case a user's module has started the CPU's.
    jax.config.update("jax_platforms", "cuda,cpu" if placement.gpus else "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Fixed here, so that no variable in one node's environment can change a result.
    jax.config.update("jax_num_cpu_devices", 1)
    jax.config.update("jax_enable_x64", False)
    jax.config.update("jax_default_prng_impl", "threefry2x32")
    jax.config.update("jax_threefry_partitionable", True)
    jax.config.update("jax_default_matmul_precision", "float32")
    try:
        found = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        raise Failure(f"JAX cannot start on {placement.describe()}: {error}") from error
    if placement.gpus and found[0].platform != "gpu":
        raise Failure(f"JAX found no GPU behind CUDA_VISIBLE_DEVICES={','.join(placement.gpus)}")
    accelerator = found[0] if placement.gpus else None
    cpus = jax.local_devices(backend="cpu")[:1]
    if not placement.evaluates_on_gpu:
        cpus += [cpu_device() for _ in range(1, max(placement.threads, placement.learner_threads))]
    keep_programs(cpus)
    playing = list(found) if placement.evaluates_on_gpu else cpus[: placement.threads]
    spare = cpus[1 : placement.learner_threads]
    return Devices(playing, spare, accelerator, placement.team, placement.team_is_fixed)


def cpu_device() -> Any:
    """Return a CPU device with one thread of its own. JAX's own CPU devices all share one."""
    before = os.environ.get(XLA_THREADS)
    os.environ[XLA_THREADS] = "1"
    try:
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        return client.local_devices()[0]
    finally:
        del os.environ[XLA_THREADS]
        os.environ.update({XLA_THREADS: before} if before else {})
