"""Which devices and how many threads each rank gets."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from refqd_mpi.cluster.resources import Resources
from refqd_mpi.common.errors import Failure, Refusal

DeviceChoice = Literal["auto", "cpu", "gpu", "learner_gpu"]

# Without these, two processes may pick different GPU algorithms and so get different bits.
_REPEATABLE_GPU_FLAGS = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"


@dataclass(frozen=True)
class Placement:
    """One rank's share of its node."""

    threads: int
    gpus: list[str]
    plays_on_gpu: bool
    """Whether rollouts use the GPUs. If not, a GPU is the learner's alone."""

    def describe(self) -> str:
        cpu = f"cpu, {self.threads} thread{'s' * (self.threads > 1)}"
        gpus = f"gpu {','.join(self.gpus)}"
        return gpus if self.plays_on_gpu else f"{cpu}; learner on {gpus}" if self.gpus else cpu


def place(
    choice: DeviceChoice, nodes: Sequence[Sequence[int]], resources: Sequence[Resources]
) -> list[Placement]:
    """Return every rank's placement.

    Ranks of a node that were granted the same GPUs deal them out in turn: a rank gets
    several if there are more GPUs than ranks, and shares one if there are fewer.
    """
    if choice == "auto":
        choice = "gpu" if all(own.gpus and own.has_cuda for own in resources) else "cpu"
    placements = {}
    for ranks in nodes:
        users = Counter(core for rank in ranks for core in resources[rank].cores)
        for rank in ranks:
            own, gpus = resources[rank], []
            if choice == "gpu" or (choice == "learner_gpu" and rank == 0):
                _require_gpu(choice, rank, own)
                peers = [peer for peer in ranks if resources[peer].gpus == own.gpus]
                turn = peers.index(rank) % len(own.gpus)
                gpus = own.gpus[turn :: len(peers)] if choice == "gpu" else own.gpus[:1]
            share = int(sum(1 / users[core] for core in own.cores) + 1e-9)
            threads = max(1, min(share, own.core_limit or share))
            placements[rank] = Placement(threads, gpus, plays_on_gpu=choice == "gpu")
    return [placements[rank] for rank in sorted(placements)]


def _require_gpu(choice: DeviceChoice, rank: int, own: Resources) -> None:
    if not own.gpus:
        raise Refusal(
            f"device={choice}, but rank {rank} on {own.host} sees no GPU. Ask the scheduler "
            "for one, check CUDA_VISIBLE_DEVICES, or use device=cpu"
        )
    if not own.has_cuda:
        raise Refusal(
            f"device={choice}, but JAX on {own.host} has no CUDA support. Install the 'cuda' "
            "extra: pip install '.[cuda]' in the project's folder"
        )


def start_jax(placement: Placement) -> list[Any]:
    """Start JAX on this rank's devices, and return one device for each thread that plays."""
    if placement.gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Ranks may share a GPU.
        os.environ["XLA_FLAGS"] = f"{_REPEATABLE_GPU_FLAGS} {os.environ.get('XLA_FLAGS', '')}"
    import jax

    jax.config.update("jax_platforms", "cuda,cpu" if placement.gpus else "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # Fixed here, so that no variable in one node's environment can change a result.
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
    if placement.plays_on_gpu:
        return list(found)
    return [jax.local_devices(backend="cpu")[0]] * placement.threads
