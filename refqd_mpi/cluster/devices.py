"""Starts JAX on one rank's share of its node."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.backend
from jaxlib import xla_client

from refqd_mpi.cluster.environment import XLA_THREADS
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.programs import keep_programs
from refqd_mpi.cluster.resources import survey
from refqd_mpi.common.errors import Failure

log = logging.getLogger(__name__)

# Without these, two processes may pick different GPU algorithms and so get different bits.
_REPEATABLE_GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
_NUMERICS = {
    "jax_enable_x64": False,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_default_matmul_precision": "float32",
}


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
    for name, value in _NUMERICS.items():
        jax.config.update(name, value)
    try:
        found = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        raise Failure(f"JAX cannot start on {placement.describe()}: {error}") from error
    if placement.gpus and found[0].platform != "gpu":
        raise Failure(f"JAX found no GPU behind CUDA_VISIBLE_DEVICES={','.join(placement.gpus)}")
    return _share(placement, found, jax.local_devices(backend="cpu")[0], keep_programs)


@contextlib.contextmanager
def borrowing_jax() -> Iterator[Callable[[Placement], Devices]]:
    """Yield what stands for `start_jax` in a user's program, and restore JAX's options afterwards.

    That program's own CPU device may have many threads, so all work goes to new ones.
    """
    names = (*_NUMERICS, "jax_default_device")
    before = {name: getattr(jax, name.removeprefix("jax_")).get_global() for name in names}

    def start(placement: Placement) -> Devices:
        for name, value in _NUMERICS.items():
            jax.config.update(name, value)
        gpus, cpu = _started_gpus(placement.gpus) if placement.gpus else [], cpu_device()
        jax.config.update("jax_default_device", first := next(iter(gpus), cpu))
        in_this_thread.enter_context(jax.default_device(first))
        return _share(placement, gpus, cpu, lambda _: None)

    try:
        with contextlib.ExitStack() as in_this_thread:
            yield start
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def _started_gpus(names: Sequence[str]) -> list[Any]:
    try:
        found = dict(zip(survey().gpus, jax.local_devices(backend="gpu"), strict=True))
    except (RuntimeError, ValueError) as error:
        raise Failure(f"this program's JAX lacks its GPUs ({error}); use device=cpu") from error
    if not all(flag in os.environ.get("XLA_FLAGS", "") for flag in _REPEATABLE_GPU_FLAGS.split()):
        note = "for bits that repeat on a GPU, start this program with XLA_FLAGS='%s'"
        log.warning(note, _REPEATABLE_GPU_FLAGS)
    return [found[name] for name in names]


def _share(
    placement: Placement, gpus: Sequence[Any], cpu: Any, on_cpus: Callable[[list[Any]], None]
) -> Devices:
    """Return a rank's devices, given its first CPU device. `on_cpus` is shown all of those."""
    accelerator, cpus = gpus[0] if placement.gpus else None, [cpu]
    if not placement.evaluates_on_gpu:
        cpus += [cpu_device() for _ in range(1, max(placement.threads, placement.learner_threads))]
    on_cpus(cpus)
    playing = list(gpus) if placement.evaluates_on_gpu else cpus[: placement.threads]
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
