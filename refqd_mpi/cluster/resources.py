"""What each rank finds on its machine: cores, GPUs and memory."""

import contextlib
import os
import platform
import re
import resource
import shutil
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import psutil

from refqd_mpi.common.cuda_driver import DriverError, Gpu, visible_gpus
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.memory import Need, format_bytes

_JAX_SHARE_OF_GPU = 0.75


@dataclass(frozen=True)
class Resources:
    """What one rank may use. Sizes are in bytes, and are its whole node's."""

    host: str
    processor: str
    cores: list[int]
    core_limit: int | None
    """The scheduler's grant, which may be fewer cores than the rank is bound to."""
    gpus: list[Gpu]
    cuda_version: int
    """The major version that JAX's CUDA plugin is built for, or 0 if there is none."""
    memory: int
    shared_memory: int | None
    process_limits: dict[str, int] = field(default_factory=dict)
    """What this rank alone may take, by the option of `ulimit` that limits it."""
    driver_error: str | None = None
    """Why NVIDIA's driver did not list the GPUs."""

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Resources":
        """Return the resources that `asdict` gave these fields for."""
        return replace(Resources(**fields), gpus=[Gpu(*gpu) for gpu in fields["gpus"]])


def survey(is_root: bool = True) -> Resources:
    """Return what this rank may use of its machine, without starting JAX.

    Where JAX cannot use GPUs only rank 0 looks for them, in order to say so.
    """
    granted, cuda_version = os.environ.get("SLURM_CPUS_PER_TASK", ""), _cuda_version()
    try:
        gpus, driver_error = visible_gpus() if cuda_version or is_root else [], None
    except DriverError as error:
        gpus, driver_error = [], str(error) if cuda_version else None
    return Resources(
        host=socket.gethostname(),
        processor=_processor_name(),
        cores=_cores(),
        core_limit=int(granted) if granted.isdecimal() else None,
        gpus=gpus,
        cuda_version=cuda_version,
        memory=min([psutil.virtual_memory().total, *_control_group_limits()]),
        shared_memory=shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None,
        process_limits=_process_limits(),
        driver_error=driver_error,
    )


def needs_on_node(needs: Sequence[Need], ranks: Sequence[int]) -> list[Need]:
    """Return what the needs come to in the main memory of the node that has these ranks."""
    copies = {"root": int(0 in ranks), "node": 1, "rank": len(ranks), "gpu": 0}
    return [need._replace(size=need.size * copies[need.where]) for need in needs]


def usable_memory(gpu: Gpu) -> int:
    """Return the bytes of a GPU that JAX takes at most."""
    names = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
    share = next(filter(None, map(os.environ.get, names)), _JAX_SHARE_OF_GPU)
    return int(float(share) * gpu.memory)


def check_gpu_memory(needs: Sequence[Need], gpu: Gpu) -> None:
    """Refuse needs that a GPU cannot meet."""
    on_gpu = [need for need in needs if need.where == "gpu"]
    _check_fit(on_gpu, usable_memory(gpu), f"JAX's share of gpu {gpu.number}", "")


def check_memory(
    needs: Sequence[Need], nodes: Sequence[Sequence[int]], resources: Sequence[Resources]
) -> None:
    """Refuse needs that some node cannot meet, naming the largest and what to lower."""
    for ranks in nodes:
        node = resources[ranks[0]]
        here = needs_on_node(needs, ranks)
        _check_fit(here, node.memory, f"memory on {node.host}", "")
        if len(ranks) > 1 and node.shared_memory is not None:
            shared = [need for need in here if need.where == "node"]
            place = f"shared memory (/dev/shm) on {node.host}"
            _check_fit(shared, node.shared_memory, place, ", or enlarge /dev/shm")
        for rank in ranks:
            for option, limit in resources[rank].process_limits.items():
                # Every rank maps the shared memory, which is address space but not data.
                counts_shared = option == "-v" or len(ranks) == 1
                in_rank = needs_on_node(needs, [rank])
                counted = [need for need in in_rank if counts_shared or need.where != "node"]
                place = f"memory in rank {rank} under ulimit {option}"
                _check_fit(counted, limit, place, f", or raise ulimit {option}")


def _check_fit(needs: Sequence[Need], available: int, place: str, other_remedy: str) -> None:
    total = sum(need.size for need in needs)
    if total > available:
        largest = max(needs, key=lambda need: need.size)
        advice = f"lower {largest.remedy}{other_remedy}"
        raise Refusal(
            f"this run needs about {format_bytes(total)} of {place}, which has "
            f"{format_bytes(available)}. The largest part is {format_bytes(largest.size)} for "
            f"{largest.what}: {advice if largest.remedy != 'nothing' else 'allow it more'}"
        )


def _process_limits() -> dict[str, int]:
    """Return each `ulimit`, less the memory that libraries have reserved and never touch."""
    now = psutil.Process().memory_info()
    kinds = {
        "-v": (resource.RLIMIT_AS, now.vms),
        "-d": (resource.RLIMIT_DATA, getattr(now, "data", 0)),
    }
    return {
        option: limit - max(reserved - now.rss, 0)
        for option, (kind, reserved) in kinds.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    }


def _cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _processor_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _cuda_version() -> int:
    names = " ".join(plugin.name for plugin in entry_points(group="jax_plugins"))
    return max(map(int, re.findall(r"cuda(\d+)", names)), default=0)


def _control_group_limits(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield the memory limits that a scheduler or a container has set on this node's job."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            innermost = Path(group.lstrip("/"))
            for folder in (innermost, *innermost.parents):
                if not folder.name.startswith("task_"):  # SLURM's limit for one rank alone.
                    with contextlib.suppress(OSError, ValueError):  # No limit reads "max".
                        yield int((root / controllers / folder / name).read_text())
