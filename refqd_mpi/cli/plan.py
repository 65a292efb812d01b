"""Everything that rank 0 checks and decides before anything is compiled or written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from refqd_mpi.cli import config as configuration
from refqd_mpi.cli.catalog import Catalog
from refqd_mpi.cluster.placement import Placement, automatic_device, place
from refqd_mpi.cluster.resources import Resources, check_memory
from refqd_mpi.common.errors import Refusal
from refqd_mpi.run.folder import RunFolder
from refqd_mpi.run.loop import Run

# One AVX-512 register of floats; a GPU wants the paper's whole batch at once.
_CPU_CHUNK, _GPU_CHUNK = 16, 128
_MUST_STAY = ("engine", "chunk_size", "device")
_LIBRARIES = ("refqd_mpi", "jax", "jaxlib", "brax", "mujoco", "llvmlite", "numpy", "optax")


@dataclass(frozen=True)
class Plan:
    tree: configuration.Tree
    run: Run
    placements: list[Placement]
    numerics: dict[str, Any]
    """What the bits depend on, besides the settings that mean the same on every machine."""

    def check_numerics(self) -> None:
        """Refuse to go on with another engine, chunk size or kind of device."""
        old = self.run.checkpoint.numerics if self.run.checkpoint else self.numerics
        pairs = {key: (old[key], self.numerics[key]) for key in _MUST_STAY}
        self.run.folder.refuse_changes({key: p for key, p in pairs.items() if p[0] != p[1]})


def make_plan(
    words: Sequence[str],
    catalog: Catalog,
    nodes: Sequence[Sequence[int]],
    resources: Sequence[Resources],
) -> Plan:
    """Raises a `Refusal` for input that cannot work."""
    tree = configuration.compose(words, catalog)
    config = configuration.validate(tree)
    algorithm = config.framework.algorithm(config)
    folder = RunFolder(folder_of(config), algorithm.result_name)
    checkpoint = folder.inspect(config.model_dump(mode="json"), config.resume)
    run = Run(config, algorithm, folder, checkpoint)

    def wanted(key: str) -> Any:
        """A setting that is automatic, or given as before, means what it meant before."""
        given = getattr(config, key)
        if checkpoint and given in (None, "auto", checkpoint.config[key]):
            return checkpoint.numerics[key]
        return None if given == "auto" else given

    device = wanted("device") or automatic_device(resources)
    # A finished run needs no GPU, even if it had one.
    placements = [] if run.is_finished else place(device, nodes, resources, algorithm.learns)
    engine = wanted("engine") or ("xla" if device == "gpu" else "simd")
    if engine == "simd" and device == "gpu" and not checkpoint:
        raise Refusal("engine=simd runs on CPUs: add device=cpu or device=learner_gpu")
    chunk_size = wanted("chunk_size") or (_GPU_CHUNK if device == "gpu" else _CPU_CHUNK)
    numerics = {
        "engine": engine,
        "chunk_size": chunk_size,
        "device": device,
        "processors": sorted({own.processor for own in resources}),
        "versions": {library: version(library) for library in _LIBRARIES},
    }
    plan = Plan(tree, run, placements, numerics)
    plan.check_numerics()
    if not run.is_finished:
        needs = [*algorithm.workload.memory_needs(chunk_size), *algorithm.memory_needs()]
        check_memory(needs, nodes, resources)
    return plan


def folder_of(config: Any) -> Path:
    if config.out is not None:
        return Path(os.path.expanduser(config.out))
    groups = ("task", "framework", "emitter", "network")
    parts = [getattr(config, group).name for group in groups if hasattr(config, group)]
    return Path("logs", *parts, config.code, config.run, str(config.seed))
