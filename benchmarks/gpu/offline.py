"""Compiles for an H100 that is not there, and reads what XLA and `ptxas` made of a program."""

import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from refqd_mpi.simd.cuda.libdevice import find_libdevice

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  l2_cache_size: 52428800  memory_bandwidth: 3352320000000  device_memory_size: 84942979072
}
"""
_FREE = frozenset(
    [
        "parameter",
        "constant",
        "tuple",
        "get-tuple-element",
        "bitcast",
        "after-all",
        "add-dependency",
        "opt-barrier",
    ]
)
"""Instructions that start no kernel. Any that is not known to be free counts as one."""
_INSTRUCTION = re.compile(r"^\s+(?:ROOT )?\S+ = (?:\(.*?\)|\S+) ([\w-]+)\((.*)$", re.MULTILINE)


class Compiled(NamedTuple):
    """What one call of a program takes."""

    kernels: int
    """Launches and copies, with each loop's as often as it is known to go round, or else once."""
    step_kernels: int
    """Those of one iteration of its longest outer loop, or 0."""
    memory: int
    """The bytes of its arguments, results and temporaries."""


class Assembled(NamedTuple):
    """What each thread of a kernel takes."""

    registers: int
    stack_bytes: int


def h100() -> Any:
    """Return a device that can only be compiled for."""
    jax.devices()  # This finds the plugin.
    found = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    return found.devices[0]


def compile_for(device: Any, jitted: Any, args: Any, kwargs: Any) -> Compiled:
    """Compile a call whose arrays are given as shapes."""
    sharding = jax.sharding.SingleDeviceSharding(device)

    def placed(x: Any) -> Any:
        return x.update(sharding=sharding) if isinstance(x, jax.ShapeDtypeStruct) else x

    args, kwargs = jax.tree.map(placed, (args, kwargs))
    compiled = jitted.lower(*args, **kwargs).compile()
    sizes, (kernels, step) = compiled.memory_analysis(), count_kernels(compiled.as_text())
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return Compiled(kernels, step, held + sizes.temp_size_in_bytes)


def count_kernels(hlo: str) -> tuple[int, int]:
    """Return a `Compiled`'s first two counts, from the text of an optimised module."""
    found = re.findall(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    bodies = {name: body for _, name, body in found}

    def parts(name: str) -> Iterator[tuple[int, int]]:
        """Yield each instruction's kernels and, for a loop, those of one iteration."""
        for opcode, rest in _INSTRUCTION.findall(bodies[name]):
            if opcode == "while":
                body, test = (total(_named(key, rest)[0]) for key in ("body", "condition"))
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                yield (int(trips[1]) * body, body) if trips else (body + test, body + test)
            elif opcode == "conditional":
                yield max(map(total, _named(r"\w+_computations?", rest))), 0
            elif opcode == "call":
                yield from parts(_named("to_apply", rest)[0])
            else:
                yield opcode not in _FREE, 0

    def total(name: str) -> int:
        return sum(kernels for kernels, _ in parts(name))

    entry = next(name for is_entry, name, _ in found if is_entry)
    return total(entry), max((step for _, step in parts(entry)), default=0)


def assemble(ptx: bytes) -> Assembled:
    """Compile a kernel of the project's own compiler, as an H100's driver would."""
    libdevice = find_libdevice()
    assert libdevice, "NVIDIA's packages are missing"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        command = [str(libdevice.parents[2] / "bin/ptxas"), "-v", "-arch=sm_90", "kernel.ptx"]
        told = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True, timeout=1800)
    if told.returncode:
        raise RuntimeError(f"ptxas refuses a kernel: {told.stderr}")
    numbers = (re.findall(x, told.stderr) for x in (r"(\d+) registers", r"(\d+) bytes stack"))
    return Assembled(*(max(map(int, found)) for found in numbers))


def _named(key: str, attributes: str) -> list[str]:
    lists = re.findall(rf"\b{key}=(\{{.*?\}}|\S+)", attributes)
    return re.findall(r"%([\w.-]+)", " ".join(lists))
