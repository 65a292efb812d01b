"""Whether a rank's GPUs can run JAX, and which of them each rank of a node gets."""

import functools
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from refqd_mpi.cluster.resources import Resources
from refqd_mpi.common.cuda_driver import Gpu

_OLDEST_CARDS = {12: 5.2, 13: 7.5}
"""The least compute capability for each of JAX's builds, from its installation guide."""
_PATIENCE = 120
_TRIAL = "import jax; jax.config.update('jax_cuda_visible_devices', '{}'); jax.devices('cuda')"


def gpu_obstacle(rank: int, found: Resources) -> str | None:
    """Return why a rank cannot use a GPU, with what to do about it, or None if it can."""
    host, wanted = found.host, found.cuda_version
    if found.driver_error:
        return f"NVIDIA's driver on {host} does not work: {found.driver_error}"
    if not found.gpus:
        return (
            f"rank {rank} on {host} sees no GPU. Ask the scheduler for one, or check "
            "CUDA_VISIBLE_DEVICES"
        )
    fitting = [v for v in sorted(_OLDEST_CARDS) if not any(_misfit(gpu, v) for gpu in found.gpus)]
    extra = {12: "cuda12", 13: "cuda"}[fitting[-1]] if fitting else None
    remedy = f"pip install '.[{extra}]'" if extra else "No build of JAX fits"
    if not wanted:
        return f"JAX on {host} has no CUDA support. {'Install it: ' * bool(extra)}{remedy}"
    if misfit := next(filter(None, (_misfit(gpu, wanted) for gpu in found.gpus)), None):
        other = "Install the other build in its place: " * bool(extra)
        return f"JAX on {host} is built for CUDA {wanted}, and {misfit}. {other}{remedy}"
    return None


def _misfit(gpu: Gpu, version: int) -> str | None:
    if gpu.driver < version:
        return f"the driver there runs only CUDA {gpu.driver}"
    if gpu.capability < (least := _OLDEST_CARDS.get(version, 0)):
        return f"the {gpu.model} there has compute capability {gpu.capability}, not {least} or more"
    return None


@functools.cache
def trial_start(number: int) -> str | None:
    """Start JAX on one of this rank's GPUs in another process, and return its error if it fails.

    JAX checks NVIDIA's libraries only the first time that a process starts it.
    """
    program = [sys.executable, "-P", "-c", _TRIAL.format(number)]
    env = os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        trial = subprocess.run(program, env=env, capture_output=True, text=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return f"it gave no answer in {_PATIENCE} s"
    errors = [line for line in trial.stderr.splitlines() if "Error: " in line]
    return next(iter(errors), f"status {trial.returncode}") if trial.returncode else None


def deal_gpus(node: Sequence[int], resources: Sequence[Resources]) -> dict[int, list[Gpu]]:
    """Return the GPUs of each of a node's ranks. Those that see the same cards take them in turn.

    Cards are told apart by their UUIDs, since a scheduler may number each rank's own from 0.
    """
    cards = {rank: {gpu.uuid: gpu for gpu in resources[rank].gpus} for rank in node}
    dealt = {}
    for rank, own in cards.items():
        peers = [peer for peer in node if cards[peer].keys() == own.keys()]
        in_turn = list(cards[peers[0]])[peers.index(rank) % len(own) :: len(peers)]
        dealt[rank] = [own[uuid] for uuid in in_turn]
    return dealt


def gpu_numerics(device: str, resources: Sequence[Resources]) -> dict[str, Any]:
    """Return what a run on that `device` records of its GPUs, on which its bits depend."""
    if device == "cpu":
        return {}
    gpus = [gpu for rank in resources for gpu in rank.gpus]
    gpus = gpus if device == "gpu" else resources[0].gpus[:1]
    return {"gpus": sorted({f"{gpu.model}, driver for CUDA {gpu.driver}" for gpu in gpus})}
