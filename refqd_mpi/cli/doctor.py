"""`doctor`: checks that the launcher, the library and the machines can run a job."""

import os
import platform
import statistics
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import distributions, version
from typing import Any

import jax
import numpy as np

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.gpus import gpu_obstacle
from refqd_mpi.cluster.group import SharedArray
from refqd_mpi.cluster.placement import Placement, place
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.cluster.world import World
from refqd_mpi.common.cache import cache_folder
from refqd_mpi.common.errors import Exit, Failure, Refusal
from refqd_mpi.common.memory import format_bytes
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT
from refqd_mpi.common.text import format_table, plural
from refqd_mpi.common.user_code import blaming
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree, compose, validate
from refqd_mpi.job.engine_trial import compare_engines, second_opinion
from refqd_mpi.job.numerics import DEVICE_REASON
from refqd_mpi.job.physics_trial import try_physics
from refqd_mpi.job.plan import LIBRARIES, Plan, plan_run, run_of
from refqd_mpi.job.ranks import survey_all, validate_on_this_rank
from refqd_mpi.job.start import agree_on_engine
from refqd_mpi.job.trial import Engines, Finding, try_out
from refqd_mpi.simd import Processor, Unsupported, compile_function
from refqd_mpi.tasks.base import Task
from refqd_mpi.tasks.mujoco.task import MujocoTask

_TIMEOUT = 120.0
_TRIED = ("task=", "emitter=", "network=", "config=")


def run(world: World, words: Sequence[str], catalog: Catalog) -> Exit:
    """Check for the run that the words describe. A mismatched launcher never gets here."""
    world.watch.timeout = _TIMEOUT
    resources = survey_all(world)
    config = validate_on_this_rank(world.decide(lambda: _compose(words, catalog)))
    if objection := world.decide(lambda: _objection_to(config.task)):
        return _conclude(world, [Finding("FAIL", "task", objection)])
    numerics = world.decide(lambda: plan_run(run_of(config), resources).numerics)
    launcher = f"{plural(world.size, 'rank')} in one world of {world.library}"
    findings = [Finding("ok", "launcher", launcher), *_hosts(world, resources)]
    plan = Plan(run_of(config), numerics)
    findings += [
        *_devices(world, plan, resources),
        *_cores(world, resources),
        *_memory(world, plan, resources),
        *_cache(world, resources),
        *_extras(resources[0]),
        _round_trip(world),
    ]
    if any(word.startswith(_TRIED) for word in words):
        world.watch.timeout = DEFAULT_TIMEOUT
        engines = Engines(config, on_gpu=numerics["device"] == "gpu")
        findings += _trial(world, config, resources, engines)
        if not any(found[:2] == ("FAIL", "shapes") for found in findings):
            findings += map(Finding._make, world.decide(lambda: list(_robot(config, engines))))
    return _conclude(world, findings)


def _objection_to(task: Task) -> str | None:
    try:
        task.check_new_run()
    except Refusal as refusal:
        return str(refusal)
    return None


def _conclude(world: World, findings: Sequence[Finding]) -> Exit:
    if world.rank == 0:
        print(format_table(findings))
    return Exit.FAILED if any(found.verdict == "FAIL" for found in findings) else Exit.FINISHED


def _compose(words: Sequence[str], catalog: Catalog) -> Tree:
    run_of(validate(tree := compose(words, catalog)))  # Refuses parts that do not fit.
    return tree


def _trial(
    world: World, config: Config, resources: Sequence[Resources], engines: Engines
) -> list[Finding]:
    if not isinstance(config, EmitterConfig):
        return [Finding("note", "task", "its scores are tried only with framework=ME")]
    if world.rank == 0:  # First, so that the others find its kernels in the cache.
        of_root = list(try_out(config, engines))
    world.barrier()
    own = of_root if world.rank == 0 else list(try_out(config, engines))
    first, *others = world.all_gather_json(own)
    findings = list(map(Finding._make, first))
    if len({each.processor for each in resources}) == 1 and any(found != first for found in others):
        advice = "draw no unseeded numbers as the module is imported"
        findings.append(Finding("FAIL", "ranks agree", f"they found other scores; {advice}"))
    return findings


def _robot(config: Config, engines: Engines) -> Iterator[Finding]:
    """Yield whether a robot's physics is stable, and how the engines compare on a MuJoCo model."""
    task = config.task.compilable
    if not task or not (speedometer := task.speedometer()):
        return
    with blaming(task.name):
        (engine, why), workload = engines.chosen, None
        assert engine
        if isinstance(config, EmitterConfig):
            workload = config.framework.algorithm(config).workload
        else:
            yield why  # Otherwise the trial of the scores has told it.
        yield (physics := try_physics(task, engine, speedometer))
        if isinstance(task, MujocoTask) and config.engine != "mujoco":
            if physics.verdict != "FAIL":
                yield from compare_engines(task, engine, engines, workload)
            elif engine.name != "mujoco":
                yield second_opinion(task, speedometer)


def _first_problem(world: World, resources: Sequence[Resources], problem: Any) -> str | None:
    """Return the lowest rank's problem, with its place, on every rank."""
    problems = enumerate(world.all_gather_json(str(problem) if problem else None))
    return next((f"rank {r} on {resources[r].host}: {text}" for r, text in problems if text), None)


def _hosts(world: World, resources: Sequence[Resources]) -> Iterator[Finding]:
    hosts = [f"{resources[ranks[0]].host} ({plural(len(ranks), 'rank')})" for ranks in world.nodes]
    yield Finding("ok", "hosts", ", ".join(hosts[:8]) + (", ..." if len(hosts) > 8 else ""))
    versions = [
        f"Python {platform.python_version()}",
        *(f"{name} {version(name)}" for name in LIBRARIES),
    ]
    first = world.decide(lambda: versions)
    different = ", ".join(name for name in versions if name not in first)
    if problem := _first_problem(world, resources, different):
        yield Finding("FAIL", "versions", f"{problem}, unlike rank 0; use one environment for all")
    else:
        yield Finding("ok", "versions", ", ".join(versions[:3]) + "; the same on every rank")
    if len(processors := sorted({rank.processor for rank in resources})) > 1:
        advice = "for the same bits on any ranks, ask for one kind (sbatch --constraint)"
        yield Finding("note", "processors", f"{' and '.join(processors)}; {advice}")


def _devices(world: World, plan: Plan, resources: Sequence[Resources]) -> Iterator[Finding]:
    placements = [Placement(1, [], False)] * world.size
    try:
        placements = place(plan.numerics["device"], world.nodes, resources)
    except Refusal as refusal:
        yield Finding("FAIL", "devices", str(refusal))
    if reason := plan.numerics.get(DEVICE_REASON):
        yield Finding("ok", "devices", f"auto chooses {plan.numerics['device']}: {reason}")
    failure = obstacle = gpu = None
    try:
        gpu = start_jax(placements[world.rank]).accelerator
        _try_a_kernel()
    except Failure as error:
        failure = error
    except Unsupported as error:
        obstacle = error
    if problem := _first_problem(world, resources, failure):
        yield Finding("FAIL", "devices", f"{problem}; check the driver, or use device=cpu")
    else:
        kinds = dict.fromkeys(placement.describe() for placement in placements)
        yield Finding("ok", "devices", "JAX runs on " + " | ".join(kinds))
    if problem := _first_problem(world, resources, obstacle):
        advice = "runs will use the slower engine=xla; install the locked versions"
        yield Finding("FAIL", "simd", f"{problem} is not supported, so {advice}")
    elif not failure:
        host = Processor.host()
        yield Finding("ok", "simd", f"a kernel compiles and runs: {host.name}, {host.lanes} lanes")
    if plan.numerics["engine"] == "cuda" and all(world.all_gather_json(bool(gpu))) and gpu:
        yield _cuda(world, plan, placements[world.rank], gpu.device)


def _cuda(world: World, plan: Plan, placement: Placement, gpu: Any) -> Finding:
    world.watch.timeout = DEFAULT_TIMEOUT
    try:
        agree_on_engine(world, plan.run.settings.task, "cuda", 1, placement, gpu=gpu)
    except Refusal as refusal:
        return Finding("FAIL", "cuda", str(refusal))
    return Finding("ok", "cuda", "on the GPU, the task's kernels give XLA's results")


def _try_a_kernel() -> None:
    numbers = np.arange(20, dtype=np.float32)
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        (squares,) = compile_function(lambda x: x * x, [numbers[0]])(jax.numpy.asarray(numbers))
    if not np.array_equal(squares, numbers**2):
        raise Unsupported("this processor, on which a test kernel gave wrong values,")


def _cores(world: World, resources: Sequence[Resources]) -> Iterator[Finding]:
    total = 0
    for ranks in world.nodes:
        cores = len({core for rank in ranks for core in resources[rank].cores})
        total += cores
        if len(ranks) > cores:
            crowd = (
                f"{len(ranks)} ranks share {plural(cores, 'core')} on {resources[ranks[0]].host}"
            )
            yield Finding("note", "cores", f"{crowd}; ask for more cores or start fewer ranks")
            return
    yield Finding("ok", "cores", f"{total} for {plural(world.size, 'rank')}")


def _memory(world: World, plan: Plan, resources: Sequence[Resources]) -> Iterator[Finding]:
    try:
        plan.check_memory(world.nodes, resources)
        least = format_bytes(min(rank.memory for rank in resources))
        yield Finding("ok", "memory", f"at least {least} a node, which is enough for this run")
    except Refusal as refusal:
        yield Finding("FAIL", "memory", str(refusal))
    shared = SharedArray(world.node, (world.node.size, 1))
    shared.array[world.node.rank] = world.node.rank + 1
    shared.synchronise()
    sees_all = shared.array[:, 0].tolist() == list(range(1, world.node.size + 1))
    shared.free()
    if problem := _first_problem(world, resources, not sees_all and "others' writes are not seen"):
        yield Finding("FAIL", "shared memory", f"{problem}; use one rank a node, or another MPI")
    else:
        yield Finding("ok", "shared memory", "the ranks of each node see one another's writes")


def _cache(world: World, resources: Sequence[Resources]) -> Iterator[Finding]:
    folder = cache_folder().absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    writable = existing.is_dir() and os.access(existing, os.W_OK)
    if problem := _first_problem(world, resources, not writable and f"cannot write to {folder}"):
        yield Finding("note", "cache", f"{problem}; set REFQD_MPI_CACHE, or every start compiles")
    else:
        yield Finding("ok", "cache", str(folder))


def _extras(root: Resources) -> Iterator[Finding]:
    present = {name: any(distributions(name=name)) for name in ("mpich", "wandb")}
    present["atari"] = any(distributions(name="envpool"))
    present["morl"] = any(distributions(name="mo-gymnasium"))
    present["cuda"] = bool(root.cuda_version)
    listing = (f"{name} {'installed' if found else 'absent'}" for name, found in present.items())
    yield Finding("ok", "extras", ", ".join(listing))
    if (root.gpus or root.driver_error) and (obstacle := gpu_obstacle(0, root)):
        yield Finding("note", "gpu", obstacle)


def _round_trip(world: World) -> Finding:
    """Time what a generation does: a broadcast from rank 0, and a gather from all."""

    def median_milliseconds(size: int, repeats: int) -> float:
        times, payload = [], bytes(size)
        for _ in range(repeats):
            start = time.perf_counter()
            world.gather(np.array([len(world.broadcast(payload))]))
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    small, large = median_milliseconds(1000, 21), median_milliseconds(1_000_000, 7)
    text = f"{small:.2f} ms with 1 kB, {large:.1f} ms with 1 MB"
    if large > 200:
        return Finding("note", "round trip", f"{text}: slow; check that MPI uses the fast network")
    return Finding("ok", "round trip", text)
