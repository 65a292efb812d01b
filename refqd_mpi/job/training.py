"""Starts runs or goes on with them, for the command `train` and for the library's."""

import contextlib
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import jax

from refqd_mpi.algorithms.config import Config
from refqd_mpi.cluster.devices import Devices
from refqd_mpi.cluster.launcher import terminal_width
from refqd_mpi.cluster.placement import Placement, place
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree, compose_runs, validate
from refqd_mpi.config.edits import check_fingerprint
from refqd_mpi.config.refqd_habits import resume_from_environment
from refqd_mpi.emitters.recorded import RecordedSettings
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.job import console
from refqd_mpi.job.forecast import print_forecast
from refqd_mpi.job.network_check import record_network, require_one_network
from refqd_mpi.job.numerics import explain_device
from refqd_mpi.job.plan import Plan, plan_run, run_of
from refqd_mpi.job.ranks import survey_all, validate_on_this_rank
from refqd_mpi.job.start import agree_on_engine, agree_on_network, agree_on_task, start_evaluator
from refqd_mpi.job.stored_length import with_stored_length
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.network_kernels import NETWORK_ENGINE
from refqd_mpi.run import wandb_sync
from refqd_mpi.run.loop import drive
from refqd_mpi.tasks.identity import Fingerprint


class Process(NamedTuple):
    """What depends on whether the process is the command's own, or that of a user's program."""

    start_jax: Callable[[Placement], Devices]
    stop_check: Callable[[World, float | None], Callable[[], bool]]
    """Given `max_time`, it returns what tells rank 0 to save and stop."""
    outlives_errors: bool = False
    """If so, an error must not leave the evaluator's threads behind."""


def train_runs(
    world: World, words: Sequence[str], catalog: Catalog, process: Process
) -> tuple[Exit, list[Tree]]:
    """Train the runs that the words describe, one seed after another. Return their settings too."""
    resources = survey_all(world)
    trees = world.decide(lambda: _runs_to_start(words, catalog, world.nodes, resources))
    for tree in trees:
        with contextlib.ExitStack() as cleanup:
            status = _train(world, _Root(world, resources, process, cleanup), tree, process)
        if status != Exit.FINISHED:
            return status, trees
        world.watch.timeout = DEFAULT_TIMEOUT
        world.watch.ending.keep_reports_in(None)
    return Exit.FINISHED, trees


def _runs_to_start(
    words: Sequence[str], catalog: Catalog, nodes: list[list[int]], resources: list[Resources]
) -> list[Tree]:
    """Return each seed's settings, refusing at once what a later seed would refuse hours later."""
    trees = list(map(with_stored_length, compose_runs(words, catalog, resume_from_environment())))
    runs = [run_of(validate(tree)) for tree in trees]
    if isinstance(emitter := runs[0].settings.parts.get("emitter"), RecordedSettings):
        raise emitter.refusal
    if runs[0].settings.typ == "dry":
        plan = plan_run(runs[0], resources)
        place(plan.numerics["device"], nodes, resources)
        explain_device(plan.numerics)
        print_forecast(plan, nodes)
        plan.check_memory(nodes, resources)
        return []
    if len(runs) > 1:
        for run in runs:
            run.checkpoint = run.folder.inspect(run.settings, whole=False)
        # Each is let go once it is planned, since it then holds the elites of its `init`.
        if len({plan_run(runs.pop(0), resources).numerics["device"] for _ in trees}) > 1:
            raise Refusal("these seeds began on different kinds of device; resume each by itself")
    return trees


def _train(world: World, root: "_Root", tree: Tree, process: Process) -> Exit:
    """Take this rank through one run. Only rank 0 calls the methods of `root`."""
    config = validate_on_this_rank(tree)
    decided = world.decide(lambda: root.prepare(config))
    if decided is None:
        return Exit.FINISHED

    world.watch.ending.keep_reports_in(decided["error_path"])
    placement = Placement(**decided["placements"][world.rank])
    devices = process.start_jax(placement)
    world.watch.timeout = max(DEFAULT_TIMEOUT, config.timeout)
    fingerprint = agree_on_task(world, config.task)
    world.decide(lambda: root.settle_task(fingerprint))
    workload = config.framework.algorithm(config).workload
    require_one_network(world, workload.policy)
    world.decide(root.settle_network)
    engine, chunk_size = decided["engine"], decided["chunk_size"]
    options = (engine, chunk_size, placement, decided.get(NETWORK_ENGINE), devices.for_rollouts[0])
    factory = agree_on_engine(world, workload.task, *options)
    agree_on_network(world, factory, workload.plain_policy)
    rollout = workload.make_rollout(factory)
    world.decide(lambda: root.settle_engine(factory))
    evaluator = start_evaluator(world, workload, rollout, devices, config.timeout)
    if evaluator is None:
        world.watch.timeout += wandb_sync.PATIENCE
    return Exit(world.decide(lambda: evaluator and root.lead(evaluator)))


class _Root:
    """Rank 0's part, in the order in which it is called."""

    def __init__(
        self,
        world: World,
        resources: list[Resources],
        process: Process,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._world, self._resources, self._cleanup = world, resources, cleanup
        self._process = process
        self._plan: Plan
        self._placements: list[Placement]

    def prepare(self, config: Config) -> dict[str, Any] | None:
        """Return what the other ranks need to know, or None if there is nothing to do."""
        run, nodes = run_of(config), self._world.nodes
        self._cleanup.callback(run.folder.lock.release)
        run.checkpoint = run.folder.inspect(run.settings)
        plan = self._plan = plan_run(run, self._resources)
        if run.checkpoint and run.is_finished:
            at = f"at generation {run.checkpoint.generation}"
            timing = "for a new timing, choose another run="
            advice = timing if run.settings.typ == "time" else "raise generations to extend it"
            print(f"{run.folder.path} has finished, {at}; {advice}")
            for line in run.describe_side_results():
                print(line)
            return None
        self._placements = place(
            plan.numerics["device"],
            nodes,
            self._resources,
            run.algorithm.learns if run.algorithm.workload.learner else "never",
            run.settings.learner_ranks,
        )
        plan.check_memory(nodes, self._resources)
        run.folder.claim()
        taken = sum(need.size for need in plan.gpu_needs())
        placements = [
            asdict(replace(own, gpu_memory=max(0, own.gpu_memory - taken)))
            for own in self._placements
        ]
        return {"placements": placements, "error_path": str(run.folder.error_path), **plan.numerics}

    def settle_task(self, fingerprint: Fingerprint | None) -> None:
        run = self._plan.run
        if run.checkpoint:
            task, then = run.algorithm.workload.task, run.checkpoint.numerics.get("fingerprint")
            is_forced = run.settings.resume.startswith("force")
            check_fingerprint(task, then, fingerprint, run.folder.path, is_forced)
        if fingerprint:
            self._plan.numerics["fingerprint"] = fingerprint

    def settle_network(self) -> None:
        run = self._plan.run
        earlier = run.checkpoint.numerics if run.checkpoint else {}
        is_forced, policy = run.settings.resume.startswith("force"), run.algorithm.workload.policy
        self._plan.numerics.update(record_network(policy, earlier, run.folder.path, is_forced))

    def settle_engine(self, factory: RolloutFactory) -> None:
        self._plan.settle_engine(factory)

    def lead(self, evaluator: Evaluator) -> Exit:
        plan, run = self._plan, self._plan.run
        console.introduce(plan, self._placements, self._resources, evaluator.deals_chunks)
        should_stop = self._process.stop_check(self._world, run.settings.max_time)
        if self._process.outlives_errors:
            self._cleanup.push(lambda failed, *_: evaluator.close() if failed else None)
        gpu = evaluator.accelerator  # GPI's learner trains on the default device.
        on_gpu = jax.default_device(gpu.device) if gpu else contextlib.nullcontext()
        with self._world.busy_workers(), on_gpu:
            reached = drive(
                run,
                evaluator,
                self._runtime(),
                should_stop,
                terminal_width(),
                signalled=self._world.watch.stop_requested,
            )
        if reached < 0:
            print(
                "stopped before generation 0, with nothing to save; the same command starts again"
            )
            return Exit.STOPPED
        if reached < run.target:
            print(f"stopped and saved at generation {reached}; the same command goes on from there")
            return Exit.STOPPED
        if run.settings.typ == "time":
            path = run.folder.loop_time_path(run.settings.seed)
            print(f"loops, evaluations and seconds a loop, in {path}: {path.read_text().strip()}")
        print(
            f"finished: {run.folder.result_path}",
            *run.describe_side_results(),
            sep="\n",
            flush=True,
        )
        return Exit.FINISHED

    def _runtime(self) -> dict[str, Any]:
        return {
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "target_generations": self._plan.run.target,
            "ranks": self._world.size,
            "nodes": self._world.nodes,
            "hosts": [rank.host for rank in self._resources],
            "devices": [placement.describe() for placement in self._placements],
            "mpi": self._world.library,
            "python": platform.python_version(),
            "numerics": self._plan.numerics,
        }
