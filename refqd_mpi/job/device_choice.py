"""What `device=auto` means, and the size of a GPU's chunks.

The figures here come from counts of kernels and operations, and not from timings on a GPU. No clock
decides, so every start on the same machines chooses the same.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from refqd_mpi.algorithms.base import Algorithm
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.cluster import gpus
from refqd_mpi.cluster.resources import Resources, usable_memory
from refqd_mpi.common.accelerator import Accelerator
from refqd_mpi.common.memory import Need, format_bytes
from refqd_mpi.common.run_settings import DeviceChoice
from refqd_mpi.common.text import plural
from refqd_mpi.evaluator.dealing import count_chunks

_CHILDREN_A_CORE = {"simd": 1024, "xla": 64}
"""With fewer, a core on that engine keeps up with a GPU, on which XLA's step has 500 kernels."""
_CORE_PRODUCTS = 30e9
"""The multiplications a second that gradients reach on one core."""
_BEST_TEAM = 3
"""How many times as fast as one core a learner's team can be."""
_GPU_STEP_SECONDS = 2e-4
"""A gradient step is 20 to 130 small kernels, each of which takes some microseconds to start."""
_CLEAR_GAIN = 1.5
_CHUNK_MULTIPLE, _LARGEST_CHUNK = 128, 32_768
"""A large card runs about that many episodes at once. Further chunks can go to other cards."""


class Choice(NamedTuple):
    """A device, and the reason for it."""

    device: DeviceChoice
    reason: str | None


def choose_device(
    workload: TaskWorkload,
    resources: Sequence[Resources],
    engine: str | None,
    rolls_out: bool,
    gpu_bytes: int,
) -> Choice:
    """Take a GPU for the work that is expected to gain by it, if the GPU can be used.

    Args:
        engine: the one that was asked for, if any.
        rolls_out: whether the task and that engine can play on a GPU at all.
        gpu_bytes: what the run must keep on rank 0's GPU, besides a chunk.
    """
    cores, batch = _count_cores(resources), workload.batch_size
    least = cores * _CHILDREN_A_CORE["xla" if engine == "xla" else "simd"]
    obstacles = [gpus.gpu_obstacle(rank, found) for rank, found in enumerate(resources)]
    if not obstacles[0] and gpu_bytes > (usable := usable_memory(resources[0].gpus[0])) * 3 // 4:
        sizes = map(format_bytes, (gpu_bytes, usable))
        obstacles[0] = "the run needs {} of the GPU and room to work, and JAX has {}".format(*sizes)
    size = f"a batch of {batch:,} on {plural(cores, 'core')}"
    wanted = []
    if rolls_out and batch >= least:
        wanted += [(Choice("gpu", f"{size} is large enough for GPUs to play it"), obstacles)]
    if _gradients_gain(workload, cores):
        reason = "its gradients are large enough for rank 0's GPU, and the CPUs play"
        wanted += [(Choice("learner_gpu", reason), obstacles[:1])]
    if not wanted:
        below = f"GPUs would play from a batch of {least:,}, and this is {size}"
        return Choice("cpu", below if rolls_out else "nothing in this run would gain by a GPU")
    for choice, in_its_way in wanted:
        if not (obstacle := next(filter(None, in_its_way), None)):
            failure = gpus.trial_start(0)
            return Choice("cpu", f"JAX cannot start on the GPU: {failure}") if failure else choice
    return Choice("cpu", obstacle)


def gpu_needs(algorithm: Algorithm[Any]) -> list[Need]:
    """Return what a run must keep on any GPU of rank 0. The rest goes there only if it fits."""
    needs = [*algorithm.workload.memory_needs(1, 1), *algorithm.memory_needs()]
    return [need for need in needs if need.where == "gpu"]


def gpu_chunk_size(workload: TaskWorkload, resources: Sequence[Resources]) -> int:
    """Return the whole batch, or the fewest equal parts of it that every GPU has room for.

    A GPU's step takes about as long for a hundred episodes as for thousands.
    """
    memory = min((usable_memory(gpu) for rank in resources for gpu in rank.gpus), default=0)
    most, child = _LARGEST_CHUNK, workload.gpu_bytes_per_child
    while most > _CHUNK_MULTIPLE and not Accelerator(None, memory).has_room_for(most * child):
        most //= 2
    part = count_chunks(workload.batch_size, count_chunks(workload.batch_size, most))
    return part + -part % _CHUNK_MULTIPLE


def _count_cores(resources: Sequence[Resources]) -> int:
    """Ranks may share their cores, and a scheduler may grant a rank fewer than it is bound to."""
    bound = {(rank.host, core) for rank in resources for core in rank.cores}
    return min(len(bound), sum(rank.core_limit or len(rank.cores) for rank in resources))


def _gradients_gain(workload: TaskWorkload, cores: int) -> bool:
    training, mutations = workload.gradient_work
    products = training.products / min(cores, _BEST_TEAM) + mutations.products / cores
    on_gpu = (training.steps + mutations.steps) * _GPU_STEP_SECONDS
    return products / _CORE_PRODUCTS > _CLEAR_GAIN * on_gpu
