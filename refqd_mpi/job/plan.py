"""Everything that rank 0 checks and decides before anything is compiled or written."""

import contextlib
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from refqd_mpi.algorithms.config import Config
from refqd_mpi.cluster.gpus import gpu_numerics
from refqd_mpi.cluster.resources import Resources, check_gpu_memory, check_memory
from refqd_mpi.common.errors import Refusal, missing_extra
from refqd_mpi.common.memory import Need
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.version import __version__
from refqd_mpi.config.edits import check_edits, user_versions
from refqd_mpi.evaluator.dealing import count_chunks
from refqd_mpi.job.device_choice import gpu_needs
from refqd_mpi.job.numerics import DEVICE_REASON, REASON, settle_numerics
from refqd_mpi.results.elites import Origin
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.network_kernels import NETWORK_ENGINE
from refqd_mpi.run.checkpoints import Checkpoint
from refqd_mpi.run.folder import RunFolder
from refqd_mpi.run.loop import Run
from refqd_mpi.tasks.mujoco.task import MujocoTask

log = logging.getLogger(__name__)

LIBRARIES = (
    "jax",
    "jaxlib",
    "brax",
    "mujoco",
    "llvmlite",
    "numpy",
    "optax",
    "scipy",
    "scikit-learn",
)
_MUST_STAY = ("engine", "chunk_size", "device")


@dataclass(frozen=True)
class Plan:
    """A run, with everything settled that its settings left automatic."""

    run: Run
    numerics: dict[str, Any]
    """What the bits depend on, besides the settings that mean the same on every machine."""

    def settle_engine(self, factory: RolloutFactory) -> None:
        """Record the engine that compiling has left, unless the run began on another."""
        task, name = factory.task, factory.engine_name
        may_change = task.is_users or isinstance(task, MujocoTask)
        fell_back = self.numerics["engine"] != name and may_change
        self.numerics["engine"] = name
        self.numerics.update(factory.network_numerics(self.run.algorithm.workload.policy))
        if factory.obstacle and isinstance(task, MujocoTask):
            self.numerics[REASON] = factory.obstacle
        self.check_numerics(fell_back)

    def check_numerics(self, fell_back: bool = False) -> None:
        """Refuse to go on with another engine, chunk size or kind of device.

        A user's task that `fell_back` from simd goes on, since no setting could bring that back.
        """
        old = self.run.checkpoint.numerics if self.run.checkpoint else self.numerics
        pairs = {key: (old[key], self.numerics[key]) for key in _MUST_STAY}
        if fell_back and pairs.pop("engine")[0] == "simd" and self.run.checkpoint:
            log.warning(
                "%s began on engine=simd and goes on with engine=%s; the scores that it holds "
                "are simd's",
                self.run.folder.path,
                self.numerics["engine"],
            )
        self.run.folder.refuse_changes({key: p for key, p in pairs.items() if p[0] != p[1]})

    def memory_needs(self, n_ranks: int) -> list[Need]:
        """Return what the evaluator and the algorithm will need on that many ranks."""
        algorithm, chunk_size = self.run.algorithm, self.numerics["chunk_size"]
        if self.numerics["device"] == "gpu":  # Most ranks may get none of its few large chunks.
            chunk_size = min(chunk_size, count_chunks(algorithm.workload.batch_size, n_ranks))
        needs = algorithm.workload.memory_needs(chunk_size, n_ranks)
        return [*needs, *algorithm.memory_needs()]

    def check_memory(self, nodes: Sequence[Sequence[int]], resources: Sequence[Resources]) -> None:
        """Raise a `Refusal` if a node or rank 0's GPU has too little memory for the run."""
        check_memory(self.memory_needs(len(resources)), nodes, resources)
        if self.numerics["device"] != "cpu" and resources[0].gpus:
            check_gpu_memory(self.gpu_needs(), resources[0].gpus[0])

    def gpu_needs(self) -> list[Need]:
        """Return what must be on a GPU, if the run has one."""
        needs = gpu_needs(self.run.algorithm)
        if self.numerics["device"] == "gpu":
            size = self.numerics["chunk_size"] * self.run.algorithm.workload.gpu_bytes_per_child
            needs.append(Need("the chunk being played", size, "gpu", "chunk_size"))
        return needs


def run_of(config: Config) -> Run:
    """Return the run that validated settings describe. Its folder is not examined yet."""
    algorithm = config.framework.algorithm(config)
    typed = Path(config.out or default_folder(config))
    path = anchored(typed)
    # Version 0.1.0 put a run wherever the user's module had gone as it was imported.
    if not os.path.exists(path) and os.path.exists(typed / "cfg.yaml"):
        path = typed.absolute()
    folder = RunFolder(path, algorithm.result_name)
    with contextlib.suppress(Refusal, OSError):  # Those come up again when it is.
        begun = config.init and folder.checkpoints.load(whole=False)
        if begun and "init" in begun.numerics:  # Its elites took a part of the budget.
            algorithm.recall(Origin(**begun.numerics["init"]))
    return Run(config, algorithm, folder, checkpoint=None)


def default_folder(config: Config, root: Path = Path("logs")) -> Path:
    """Return the run's folder if `out` is not set. It is named after the parts and the seed."""
    names = (part.folder_name for part in config.parts.values())
    return root.joinpath(*names, config.code, config.run, str(config.seed))


def plan_run(run: Run, resources: Sequence[Resources]) -> Plan:
    """Settle what was left automatic, given the run's checkpoint, or raise a `Refusal`."""
    checkpoint = run.checkpoint

    def wanted(key: str) -> Any:
        """Return a setting. If it is automatic or as before, it keeps its stored meaning."""
        given = getattr(run.settings, key)
        if checkpoint and given in (None, "auto", checkpoint.config[key]):
            return checkpoint.numerics[key]
        return None if given == "auto" else given

    if run.settings.wandb and not getattr(find_spec("wandb"), "origin", None):
        raise Refusal(missing_extra("Runs with wandb=true", "wandb"))
    task = (workload := run.algorithm.workload).task
    if not checkpoint:
        run.algorithm.check_inputs()
        task.check_new_run()
    elif run.settings.init:
        _recall_origin(run, checkpoint)
    asked = {key: wanted(key) for key in _MUST_STAY}
    asked |= {"workload": workload, "gpu_bytes": sum(x.size for x in gpu_needs(run.algorithm))}
    settled = settle_numerics(task, resources, not checkpoint, **asked)
    numerics = {
        **settled,
        **gpu_numerics(settled["device"], resources),
        "processors": sorted({rank.processor for rank in resources}),
        "versions": {"refqd_mpi": __version__}
        | {name: version(name) for name in (*LIBRARIES, *task.libraries)}
        | user_versions(run.settings),
    }
    if origin := run.algorithm.origin:
        numerics["init"] = origin._asdict()
    plan = Plan(run, numerics)
    plan.check_numerics()
    if checkpoint:
        kept = (REASON, DEVICE_REASON, NETWORK_ENGINE)
        numerics |= {key: text for key, text in checkpoint.numerics.items() if key in kept}
        is_forced = run.settings.resume.startswith("force")
        check_edits(run.settings, checkpoint.numerics["versions"], run.folder.path, is_forced)
        # So that cfg.yaml still reruns the run if this start left them out.
        run.settings = run.settings.model_copy(update={k: checkpoint.config[k] for k in _MUST_STAY})
    return plan


def _recall_origin(run: Run, checkpoint: Checkpoint) -> None:
    """The same path means the same start, whatever is there now. Another must hold the same."""
    origin, paths = (
        Origin(**checkpoint.numerics["init"]),
        (checkpoint.config["init"], run.settings.init),
    )
    if paths[0] != paths[1]:
        elsewhere = run.settings.framework.algorithm(run.settings)
        with contextlib.suppress(Refusal):
            elsewhere.check_inputs()
        if not elsewhere.origin or elsewhere.origin.digest != origin.digest:
            run.folder.refuse_changes({"init": paths})
    run.algorithm.recall(origin)
