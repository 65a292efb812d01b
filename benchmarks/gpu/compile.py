"""Compiles the GPU's programs of some jobs for an H100, and fails if one is over its cap.

`.ci/gpu-compile` installs what this needs. Arguments pick jobs from `caps.yaml` by name.
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from refqd_mpi.cluster.environment import prepare_environment

prepare_environment()

import yaml  # noqa: E402

from benchmarks.gpu.dry_run import DryGpu  # noqa: E402

Figures = Mapping[str, int]


def figures_of(gpu: DryGpu, device: Any) -> Iterator[tuple[str, Figures]]:
    """Yield each program of the last job. One that has several shapes counts with the largest."""
    from benchmarks.gpu.offline import assemble, compile_for
    from refqd_mpi.rollout.cuda_engine import CudaEngine

    for name in dict.fromkeys(call.name for call in gpu.calls.values()):
        calls = (call for call in gpu.calls.values() if call.name == name)
        shapes = [compile_for(device, *call[1:]) for call in calls]
        kernels, step, memory = map(max, zip(*shapes, strict=True))
        yield name, {"kernels": kernels, "step": step, "MB": -(-memory // 10**6)}
    if gpu.kernels:
        engine = CudaEngine(gpu.kernels)
        for name, kernel in (("reset", engine.start_kernel), ("step", engine.advance_kernel)):
            registers, stack = assemble(kernel.code)
            yield f"the {name}'s kernel", {"registers": registers, "stack": stack}


def faults_of(found: Mapping[str, Figures], caps: Mapping[str, Figures]) -> Iterator[str]:
    """Yield what is over its cap, has none, or has one and is gone."""
    yield from (f"{name} has no cap" for name in found if name not in caps)
    yield from (f"{name} was not compiled" for name in caps if name not in found)
    for name in found.keys() & caps.keys():
        for key, cap in caps[name].items():
            if found[name][key] > cap:
                yield f"{name} has {key} {found[name][key]:,}, and a cap of {cap:,}"


def main(wanted: list[str]) -> int:
    gpu = DryGpu()
    from benchmarks.gpu.offline import h100
    from refqd_mpi.cluster.world import World

    logging.disable(logging.WARNING)  # The jobs' notes.
    jobs = yaml.safe_load(Path(__file__).with_name("caps.yaml").read_bytes())
    jobs = {name: job for name, job in jobs.items() if name in (wanted or jobs)}
    faults = [f"caps.yaml has no job {name}" for name in wanted if name not in jobs]
    world, device = World(), h100()
    for name, job in jobs.items():
        print(f"\n{name}: {job['words']}", flush=True)
        gpu.train(world, job["words"].split())
        found = {}
        for program, figures in figures_of(gpu, device):
            found[program] = figures
            listing = "".join(f"{key:>11} {value:<7,}" for key, value in figures.items())
            print(f"  {program:<38}{listing}".rstrip(), flush=True)
        faults += [f"{name}: {fault}" for fault in faults_of(found, job["caps"])]
    print("", *faults or ["every program is within its caps"], sep="\n")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
