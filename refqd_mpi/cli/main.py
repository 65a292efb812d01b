"""The entry point. It imports little, so that `--help` is quick and no signal is missed."""

import gc
import importlib
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from refqd_mpi.cli.commands import COMMANDS
from refqd_mpi.cli.help import command_help, help_text
from refqd_mpi.cluster.environment import prepare_environment
from refqd_mpi.cluster.events import Event, Events
from refqd_mpi.cluster.launcher import exit_as_worker, launched_rank
from refqd_mpi.cluster.leftovers import end_leftovers
from refqd_mpi.cluster.reports import report_error
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.cluster.supervisor import Supervisor
from refqd_mpi.common.errors import Exit, Failure, Refusal
from refqd_mpi.common.paths import starting_here
from refqd_mpi.common.version import __version__
from refqd_mpi.config.catalog import Catalog

_HEAD_START = 2.0
"""Seconds for rank 0 to print a refusal before another's exit makes the launcher kill it."""


def main(argv: Sequence[str] | None = None, config_folder: Path | None = None) -> int:
    """Run a command, and return its exit status. Without `argv`, supervise the process too."""
    words = list(sys.argv[1:] if argv is None else argv)
    catalog = Catalog(config_folder, COMMANDS)
    if {"-h", "--help", "--version"} & set(words) or words[:1] == ["help"]:
        if launched_rank() == 0:
            print(f"refqd_mpi {__version__}" if "--version" in words else _help(words, catalog))
        return Exit.FINISHED
    command = words.pop(0) if words and words[0] in COMMANDS else "train"
    events = Events.of_this_launch()
    if events.folder and events.is_probe:
        end_leftovers(Events(events.folder.parent))
        events.sign_in()
        return Exit.FINISHED
    prepare_environment()
    supervisor = Supervisor()
    if argv is None:  # The process is the program's own.
        supervisor.start(events if COMMANDS[command].on_all_ranks else Events())
    with supervisor.ending.forbidding_exits():
        status = _status_of(command, words, catalog, supervisor)
    supervisor.ending.settle(status)
    return status


def _help(words: Sequence[str], catalog: Catalog) -> str:
    named = [word for word in words[:2] if word in COMMANDS and word != "train"]
    return command_help(named[0]) if named else help_text(catalog)


def _status_of(command: str, words: list[str], catalog: Catalog, supervisor: Supervisor) -> Exit:
    try:
        with starting_here():
            if COMMANDS[command].on_all_ranks:
                return _on_all_ranks(command, words, catalog, supervisor)
            status = Exit(_load(command).run(words, catalog))
            sys.stdout.flush()
            return status
    except BaseException as error:
        supervisor.ending.leave_if_forked(error)
        if supervisor.ending.status is not None or isinstance(error, KeyboardInterrupt):
            raise
        if isinstance(error, Refusal):
            supervisor.ending.settle(Exit.REFUSED)
            if launched_rank() != 0:
                time.sleep(_HEAD_START)
            return _refuse(error, launched_rank())
        supervisor.ending.outwait(error)
        is_plain = isinstance(error, OSError | Failure)
        supervisor.ending.fail(
            f"error: {error}\n" if is_plain else report_error(error, launched_rank())
        )
        return Exit.FAILED


def _load(command: str) -> ModuleType:
    gc.disable()  # What imports make stays for good, so searching it for garbage is wasted time.
    try:
        if COMMANDS[command].needs_jax:
            importlib.import_module("refqd_mpi.job.console").show_notes()
        return importlib.import_module(f"refqd_mpi.cli.{command}")
    finally:
        gc.freeze()
        gc.enable()


def _on_all_ranks(
    command: str, words: Sequence[str], catalog: Catalog, supervisor: Supervisor
) -> Exit:
    """Run a command under MPI. An error on one rank ends all, since they would wait for it."""
    signals = StopSignals()
    signals.install()
    from refqd_mpi.cluster.world import SharedRefusal, World

    needs_mpi = COMMANDS[command].needs_mpi
    supervisor.ending.record.is_inside_mpi = True  # It waits for ranks that may be gone.
    world = World(lambda: signals.received, ending=supervisor.ending, needs_mpi=needs_mpi)
    supervisor.ending.record.is_inside_mpi = False
    supervisor.catch_crashes()
    try:
        try:
            status = _load(command).run(world, words, catalog)
        except SharedRefusal as refusal:
            status = _refuse(refusal, world.rank)
        sys.stdout.flush()
        if world.rank == 0 and status == Exit.STOPPED:  # Under a cancelled srun, MPI may not end.
            supervisor.ending.events.report(Event.STOPPED)
        world.leave()
    except BaseException as error:
        if supervisor.ending.status is not None:  # It has been reported.
            raise
        world.watch.fail(error)
    if world.rank != 0:
        supervisor.ending.settle(Exit.FINISHED)
        exit_as_worker()
    return Exit(status)


def _refuse(refusal: Refusal, rank: int) -> Exit:
    if rank == 0:
        print(f"error: {refusal}", file=sys.stderr, flush=True)
    return Exit.REFUSED
