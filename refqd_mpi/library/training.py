"""The public `train`."""

import contextlib
import functools
import importlib
import signal
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.cluster.borrowed_comm import BorrowedComm
from refqd_mpi.cluster.devices import borrowing_jax, prepare_programs_gpus
from refqd_mpi.cluster.environment import anchor_cache
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.cluster.world import World
from refqd_mpi.common import global_generators
from refqd_mpi.common.errors import Exit
from refqd_mpi.common.paths import starting_here
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.composition import Tree, compose_runs, validate
from refqd_mpi.config.edits import check_fingerprint
from refqd_mpi.job.network_check import record_network
from refqd_mpi.job.plan import run_of
from refqd_mpi.job.stored_length import with_stored_length
from refqd_mpi.job.training import Process, train_runs
from refqd_mpi.library.parts import (
    Settings,
    as_words,
    given_parts,
    held_parts,
    holding,
    name_parts,
    versions_of,
)
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.library.run import Run
from refqd_mpi.tasks.identity import fingerprint_of
from refqd_mpi.tasks.loaded import forget_definitions
from refqd_mpi.tasks.numerics import fixed_numerics


def train(
    task: Any = None,
    *,
    emitter: Any = None,
    network: Any = None,
    settings: Settings = (),
    comm: Any = None,
    **keywords: Any,
) -> Any:
    """Start a run or go on with it, as the command line would, and return its `Run`.

    Under MPI every rank calls this, and every rank returns. An interrupt saves the run before it
    raises `KeyboardInterrupt`. TERM and USR1 save it too, and then exit with 75.

    Args:
        task, emitter, network: each a name, a definition, or a function that returns a definition.
            A network may also be a Flax module.
        settings: `key=value` words, or a dict of values by their dotted keys.
        comm: an mpi4py communicator; by default all ranks.
        keywords: the settings without a dot, such as `generations=100` or `out="runs/first"`.

    Returns:
        The `Run`, or a list of them for a list of seeds. With `typ="dry"` it is None.

    Raises:
        ValueError: where the command would refuse its input.
    """
    parts = given_parts(task=task, emitter=emitter, network=network)
    words, signals = [*as_words(settings), *as_words(keywords)], StopSignals.of_a_program()
    stop_check = functools.partial(_stop_check, time.monotonic())
    anchor_cache()
    if "device=cpu" not in words:  # A task's module may start JAX before the device is chosen.
        prepare_programs_gpus()
    importlib.import_module("scipy.linalg")  # Only a BLAS that is loaded can be limited.
    with as_value_errors(), starting_here(), signals.installed(), contextlib.ExitStack() as stack:
        borrowed = BorrowedComm(comm, DEFAULT_TIMEOUT, lambda: signals.received)
        world, start_jax = borrowed.world, stack.enter_context(borrowing_jax())
        for context in (fixed_numerics(), global_generators.kept(), threadpool_limits(1)):
            stack.enter_context(context)
        with borrowed.failing_together():
            forget_definitions()
            names = world.decide(lambda: name_parts(parts))
            held, words = held_parts(parts, names), [*map("=".join, names.items()), *words]
            stack.enter_context(holding(held, stack.enter_context(versions_of(held))))
            world.decide(lambda: _check_finished(words))
            _, trees = train_runs(world, words, Catalog(), Process(start_jax, stop_check, True))
            paths = world.decide(lambda: list(map(_folder, trees)))
            heard = world.all_gather_json(list(signals.numbers))
            borrowed.give_back(ranks_stay=True)
    if signal.SIGINT in (numbers := signals.numbers.union(*heard)):
        raise KeyboardInterrupt
    if numbers:
        raise SystemExit(int(Exit.STOPPED))
    own = {group: part for group, part in parts.items() if names[group] in held}
    own.pop("emitter", None)
    with as_value_errors():
        saved = (SavedRun(path, path.name) for path in map(Path, paths))
        runs = [Run(run, definitions=own) for run in saved if run.generation is not None]
    lists_seeds = len(paths) > 1 or any(word.startswith("seed=[") for word in words)
    return runs if paths and lists_seeds else next(iter(runs), None)


def _stop_check(began: float, world: World, max_time: float | None) -> Callable[[], bool]:
    deadline = began + (max_time or float("inf"))
    return lambda: world.watch.stop_requested() or time.monotonic() >= deadline


def _folder(tree: Tree) -> str:
    return str(run_of(validate(tree)).folder.path.resolve())


def _check_finished(words: Sequence[str]) -> None:
    """A program can change a part without editing a file, and must not get the old part's run.

    A run that goes on is checked as it starts. A finished one does not start.
    """
    for tree in map(with_stored_length, compose_runs(words, Catalog())):
        run = run_of(config := validate(tree))
        saved = config.typ != "dry" and run.folder.inspect(config, whole=False)
        if saved and saved.generation >= run.target:
            then, path = saved.numerics, run.folder.path
            is_forced, task = config.resume.startswith("force"), config.task
            record_network(run.algorithm.workload.policy, then, path, is_forced)
            if "fingerprint" in then:
                check_fingerprint(task, then["fingerprint"], fingerprint_of(task), path, is_forced)
