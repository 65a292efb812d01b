"""Settles a job's engine, device and chunk size, and tells the user of those choices."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.common.errors import Refusal
from refqd_mpi.job.device_choice import choose_device, gpu_chunk_size
from refqd_mpi.rollout.choice import choose_engine
from refqd_mpi.rollout.engines import note_engine
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)

REASON = "engine_reason"
"""The key under which the numerics of a MuJoCo task say why it has its engine."""
DEVICE_REASON = "device_reason"
"""The key under which they say why `device=auto` did or did not take a GPU that was there."""
_CHUNK, _LARGE_CHUNK = 16, 128  # One AVX-512 register of floats; the paper's whole batch.


def settle_numerics(
    task: Task,
    resources: Sequence[Resources],
    is_new: bool,
    engine: Any,
    chunk_size: int | None,
    device: str | None,
    workload: TaskWorkload | None = None,
    gpu_bytes: int = 0,
) -> dict[str, Any]:
    """Return the engine, the chunk size and the device, choosing those that are None.

    Only with a `workload` is a GPU chosen, or a chunk sized for one. `gpu_bytes` is what the run
    would need of it besides.
    """
    if is_new and engine in ("simd", "mujoco") and device == "gpu":
        raise Refusal(f"engine={engine} runs on CPUs: use engine=xla, or a device other than gpu")
    if is_new and engine == "cuda" and device not in (None, "gpu"):
        raise Refusal("engine=cuda runs on GPUs: use device=gpu, or another engine")
    device, why = device or ("gpu" if engine == "cuda" else None), None
    if not device and workload and any(rank.gpus or rank.driver_error for rank in resources):
        rolls_out = bool(task.compilable) and choose_engine(task, engine, True).engine == "xla"
        device, why = choose_device(workload, resources, engine, rolls_out, gpu_bytes)
    engine, reason = choose_engine(task, engine, device == "gpu")
    if is_new and engine == "mujoco" and device == "gpu":
        raise Refusal(
            f"task={task.name} needs engine=mujoco, which runs on CPUs: {reason}. Use a device "
            "other than gpu"
        )
    if not chunk_size and device == "gpu" and workload and task.compilable:
        chunk_size = gpu_chunk_size(workload, resources)
    chunk_size = chunk_size or (
        _LARGE_CHUNK if device == "gpu" or task.wants_large_chunks else _CHUNK
    )
    numerics = {"engine": engine, "chunk_size": chunk_size, "device": device or "cpu"}
    return numerics | {key: text for key, text in ((REASON, reason), (DEVICE_REASON, why)) if text}


def explain_device(numerics: Mapping[str, Any]) -> None:
    """Tell the user what `device=auto` made of a GPU, and what has not been tried on one."""
    if DEVICE_REASON in numerics:
        choice = (numerics["device"], numerics[DEVICE_REASON])
        log.warning("device=auto chose %s: %s", *choice, extra={"once": True})
    if numerics["engine"] == "cuda":
        note = "engine=cuda is experimental: its authors have compiled it, but not run it on a GPU"
        log.warning(note, extra={"once": True})


def explain_engine(task: Task, numerics: Mapping[str, Any]) -> None:
    """Tell the user why a MuJoCo task has its engine, unless they chose it."""
    if REASON in numerics:
        note_engine(task, numerics["engine"], numerics[REASON])
