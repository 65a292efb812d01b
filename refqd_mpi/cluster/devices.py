"""Starts JAX on one rank's share of its node."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.backend
from jax._src.xla_bridge import backends_are_initialized
from jaxlib import xla_client

from refqd_mpi.cluster.environment import XLA_THREADS, missing_gpu_flags, prepare_gpus
from refqd_mpi.cluster.gpus import trial_start
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.programs import keep_programs
from refqd_mpi.common.accelerator import Accelerator
from refqd_mpi.common.errors import Failure
from refqd_mpi.common.text import plural

log = logging.getLogger(__name__)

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
    accelerator: Accelerator | None
    """The first GPU, if the rank has any."""
    team: Sequence[int] = (0,)
    team_is_fixed: bool = False
    """As in its `Placement`."""


def start_jax(placement: Placement) -> Devices:
    """Start JAX with the settings that make its results repeatable, and return the devices.

    The default device is a CPU even beside a GPU, so that every rank tries a task alike.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Fixed here, so that no variable in one node's environment can change a result.
    jax.config.update("jax_num_cpu_devices", 1)
    for name, value in _NUMERICS.items():
        jax.config.update(name, value)
    try:
        gpus = _start_backends(placement.gpus)
        cpu = jax.local_devices(backend="cpu")[0]
    except (RuntimeError, AssertionError) as error:
        raise Failure(f"JAX cannot start on {placement.describe()}: {error}") from error
    if len(gpus) != len(placement.gpus):
        raise Failure(f"JAX found {plural(len(gpus), 'GPU')} for {placement.describe()}")
    return _share(placement, gpus, cpu, keep_programs)


def _start_backends(numbers: Sequence[int]) -> list[Any]:
    """Return the GPUs with these numbers. JAX leaves all others alone."""
    # CUDA_VISIBLE_DEVICES would come too late, since MPI may have started the driver.
    wanted = {"jax_platforms": "cpu,cuda" if numbers else "cpu"}
    wanted |= {"jax_cuda_visible_devices": ",".join(map(str, numbers))} if numbers else {}
    if any(jax.config.values[name] != value for name, value in wanted.items()):
        if numbers and backends_are_initialized() and (error := trial_start(numbers[0])):
            raise RuntimeError(error)  # A user's module has started JAX, without those checks.
        for name, value in wanted.items():
            jax.config.update(name, value)
        jax.extend.backend.clear_backends()
    if not numbers:
        return []
    # JAX would log a plugin's error with its traceback, and raise one that lacks the cause.
    (logger := logging.getLogger("jax._src.xla_bridge")).disabled = True
    try:
        return jax.local_devices(backend="cuda")
    except RuntimeError as error:
        raise RuntimeError(trial_start(numbers[0]) or error) from error
    finally:
        logger.disabled = False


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
        gpus, cpu = programs_gpus(placement.gpus) if placement.gpus else [], cpu_device()
        jax.config.update("jax_default_device", cpu)
        in_this_thread.enter_context(jax.default_device(cpu))
        return _share(placement, gpus, cpu, lambda _: None)

    try:
        with contextlib.ExitStack() as in_this_thread:
            yield start
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def prepare_programs_gpus() -> None:
    """Set up GPUs as the command line does, unless the user's program has already started JAX."""
    if not backends_are_initialized():
        prepare_gpus()


def programs_gpus(numbers: Sequence[int]) -> list[Any]:
    """Return the GPUs with these numbers from the JAX of a user's program."""
    try:
        found = jax.local_devices(backend="gpu")
    except RuntimeError as error:
        raise Failure(f"this program's JAX lacks its GPUs ({error}); use device=cpu") from error
    if flags := missing_gpu_flags():
        note = (
            "this program started JAX first, so for bits that repeat on a GPU, and for ranks that "
            "share one, run it with XLA_FLAGS='%s' XLA_PYTHON_CLIENT_PREALLOCATE=false"
        )
        log.warning(note, " ".join(flags))
    # The program may have dealt the GPUs out already, as `jax.distributed` does.
    numbered = {gpu.local_hardware_id: gpu for gpu in found}
    return list(dict.fromkeys(numbered.get(n) or found[n % len(found)] for n in numbers))


def _share(
    placement: Placement, gpus: Sequence[Any], cpu: Any, on_all: Callable[[list[Any]], None]
) -> Devices:
    """Return a rank's devices, given its first CPU device. `on_all` is shown all of them."""
    accelerator, cpus = Accelerator(gpus[0], placement.gpu_memory) if gpus else None, [cpu]
    if not placement.evaluates_on_gpu:
        cpus += [cpu_device() for _ in range(1, max(placement.threads, placement.learner_threads))]
    on_all([*cpus, *gpus])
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
