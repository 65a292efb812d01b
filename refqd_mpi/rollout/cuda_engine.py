"""The engine whose step and reset are one kernel each on a GPU, with one episode in each thread."""

import hashlib
from functools import partial
from typing import Any

import jax
import numpy as np

from refqd_mpi.common import cache, cuda_driver
from refqd_mpi.rollout.engines import (
    EngineName,
    KernelEngine,
    check_kernels,
    compile_with,
    kernels_identity,
)
from refqd_mpi.rollout.kernel_cache import cached_outcome, failing_as_unsupported
from refqd_mpi.simd import Unsupported
from refqd_mpi.simd.cuda import CudaKernel, compile_for_cuda
from refqd_mpi.tasks.base import JaxTask

_COPIES, _KEYS = 25, 7
"""Their product fills several blocks of threads, and a part of one more."""


class CudaEngine(KernelEngine):
    """Steps with the kernels from `cached_ptx`. XLA keeps the policy."""

    name: EngineName = "cuda"
    kernel_type = CudaKernel


def cached_ptx(task: JaxTask) -> bytes:
    """Compile the task for `CudaEngine` through the disk cache, or raise `Unsupported`."""
    label, identity = kernels_identity(task)
    return cached_outcome(f"{label}-ptx", identity, partial(compile_with, task, compile_for_cuda))


def check_on_gpu(task: JaxTask, kernels: bytes, gpu: Any) -> bytes:
    """Return the kernels, or raise `Unsupported` unless on this GPU they give XLA's results.

    A pass is cached for the model of card and its driver. A failure is not, since a card may be
    at fault.
    """

    def check() -> bytes:
        with failing_as_unsupported():
            engine = CudaEngine(kernels)
            _check_threads(engine, gpu)
            check_kernels(task, engine, gpu)
        return b""

    label, identity = kernels_identity(task)
    with failing_as_unsupported():
        card = [gpu.device_kind, gpu.client.platform_version, str(cuda_driver.version())]
    checked = [hashlib.sha256(kernels).hexdigest(), str(task.episode_len), *card]
    cache.cached(f"{label}-ptx-checked", [*identity, *checked], check)
    return kernels


def cuda_engine_alone(task: JaxTask) -> CudaEngine:
    """Return the checked engine for JAX's default device, or raise `Unsupported`."""
    return CudaEngine(check_on_gpu(task, cached_ptx(task), jax.default_device.value))


def _check_threads(engine: CudaEngine, gpu: Any) -> None:
    """The comparison with XLA has so few episodes that one block of threads may hold them all."""
    rng, (shape, dtype) = np.random.default_rng(0), engine.advance_kernel.inputs[-1]
    keys = np.tile(rng.integers(0, 2**32, (_KEYS, 2), np.uint32), (_COPIES, 1))
    actions = np.tile(rng.uniform(-1, 1, (_KEYS, *shape)).astype(dtype), (_COPIES, 1))

    def one_step(keys: Any, actions: Any) -> Any:
        stats, state = engine.advance(*engine.start(keys), actions)
        return [*stats, *(jax.numpy.moveaxis(x, -1, 0) for x in state)]

    for rows in map(np.asarray, jax.jit(one_step)(*jax.device_put((keys, actions), gpu))):
        if rows.tobytes() != rows[:_KEYS].tobytes() * _COPIES:
            raise Unsupported("this GPU, on which equal episodes in different threads differ")
