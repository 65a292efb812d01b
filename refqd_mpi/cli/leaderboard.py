"""`leaderboard`: the methods of MAP-Elites at equal CPU time."""

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from traceback import walk_tb

from refqd_mpi.analysis.figures.style import house_style
from refqd_mpi.analysis.names import Names
from refqd_mpi.analysis.reading import places_and_settings, write_output
from refqd_mpi.analysis.tables import format_number
from refqd_mpi.cluster.reports import report_error
from refqd_mpi.cluster.resources import survey
from refqd_mpi.cluster.signals import StopSignals, is_in_a_signal_handler
from refqd_mpi.cluster.world import World
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.files import replace_text
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.text import plural
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.job.console import log
from refqd_mpi.job.ranks import stop_check, validate_on_this_rank
from refqd_mpi.job.start import agree_on_task
from refqd_mpi.leaderboard.board import Board, Entry
from refqd_mpi.leaderboard.figure import draw
from refqd_mpi.leaderboard.methods import common_settings, pairings_of, tree_of
from refqd_mpi.leaderboard.rows import CSV_NAME, read_rows, write_rows
from refqd_mpi.leaderboard.runner import Runner
from refqd_mpi.leaderboard.settings import FigureSettings, Request, read_request
from refqd_mpi.leaderboard.tables import summary
from refqd_mpi.run.folder import RunFolder

_SECONDS_BETWEEN_LOOKS = 1.0


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Do the runs that no other process is doing, and show the board. Given a path, only show."""
    if any(map(_is_path, words)):
        places, looks = places_and_settings(words, FigureSettings, catalog)
        for place in places:
            _show(place / CSV_NAME if place.is_dir() else place, looks)
        return Exit.FINISHED
    signals = StopSignals()
    signals.install()
    request = read_request(words, catalog)
    Names.read(request.settings.names).require_distinct(request.emitters)  # Not after hours.
    process = _Process(request, catalog, World(lambda: signals.received, alone=True))
    process.work()
    path, left = write_rows(process.board), process.unfinished()
    if elsewhere := sum(bool(process.board.folder(entry).lock.holder()) for entry in left):
        print(f"other processes are at {plural(elsewhere, 'run')}; the last to end shows the board")
    else:
        _show(path, request.settings)
    if process.failed:
        print(f"error: these runs failed: {'; '.join(map(str, process.failed))}", file=sys.stderr)
        return Exit.FAILED
    if left and process.should_stop():
        print("stopped and saved; the same command goes on from there")
        return Exit.STOPPED
    return Exit.FINISHED


def _is_path(word: str) -> bool:
    """A path may have = in it, and no setting's name has a slash."""
    return "/" in word.partition("=")[0] or ("=" not in word and os.path.exists(anchored(word)))


def _show(path: Path, looks: FigureSettings) -> None:
    rows = read_rows(path)
    print(f"\n{summary(rows)}\n\n{path}")
    with house_style():
        if figure := draw(rows, Names.read(looks.names), looks.width):
            picture = figure.adjusted(None, looks.titles).to_bytes(looks.format)
            write_output(target := path.with_suffix(f".{looks.format}"), picture)
            print(f"{target}")


class _Process:
    """One process's part. It takes the first run that is ready, and whose lock it can get."""

    def __init__(self, request: Request, catalog: Catalog, world: World) -> None:
        self._request, self._catalog, self._world = request, catalog, world
        settings, here = request.settings, survey()
        self.should_stop: Callable[[], bool] = stop_check(world, settings.max_time)
        self.failed: list[Entry] = []
        self.board = board = Board(anchored(settings.out))
        pairings = pairings_of(request, catalog, here)
        for pairing in (pairing for pairing in pairings if pairing.obstacle):
            names = (pairing.emitter, pairing.task.name)
            log.warning("%s is skipped on %s: %s", *names, pairing.obstacle)
        suited = [pairing for pairing in pairings if not pairing.obstacle]
        self._runner = Runner(world, here, settings.episodes)
        tasks = {pairing.task.name: pairing.task for pairing in suited}
        board.enter(request, pairings, {k: agree_on_task(world, v) for k, v in tasks.items()})
        self._emitters = list(dict.fromkeys(pairing.emitter for pairing in suited))
        self._entries = [entry for name in self._emitters for entry in board.tuning_runs(name)]
        self._entries += [
            Entry(pairing.task.name, pairing.emitter, seed)
            for seed in request.seeds
            for pairing in suited
        ]
        earlier = {row["processor"] for row in read_rows(write_rows(board))}
        if others := earlier - {None, here.processor}:
            note = "this is %s, and earlier runs had %s, so equal CPU time is not equal work"
            log.warning(note, here.processor, " and ".join(sorted(others)))

    def unfinished(self) -> list[Entry]:
        """Return this command's runs that no process has finished, in the order to do them."""
        return [entry for entry in self._entries if not self.board.account(entry)]

    def work(self) -> None:
        """Go on until a stop, or until other processes have all runs that are left."""
        has_run = False  # Every start takes a step, or a short time limit could requeue for ever.
        while not (self.should_stop() if has_run else self._world.watch.stop_requested()):
            for emitter in self._emitters:
                self.board.choose(emitter)
            untunable = {entry.emitter for entry in self.failed if entry.tried}
            left = [e for e in self.unfinished() if e not in self.failed]
            left = [entry for entry in left if entry.emitter not in untunable]
            ready = [entry for entry in left if self.board.candidate(entry)]
            if not any(self._take(entry, len(left)) for entry in ready):
                if ready == left:
                    return
                time.sleep(_SECONDS_BETWEEN_LOOKS)  # Another process is tuning their method.
            has_run = True

    def _take(self, entry: Entry, n_left: int) -> bool:
        """Do a run unless another process has it, and return whether this one got its lock."""
        folder = self.board.folder(entry)
        try:
            folder.path.mkdir(parents=True, exist_ok=True)
            if folder.lock.holder() or not folder.lock.acquire():
                return False
        except OSError as error:
            raise Refusal(f"cannot write to {folder.path}: {error.strerror}") from None
        try:
            if not self.board.account(entry):  # It may have been finished a moment ago.
                print(f"{entry}: running, {plural(n_left, 'run')} left", flush=True)
                self._run(entry, folder)
        except (Exception, SystemExit) as error:  # One method must not cost the others their hours.
            self._world.watch.ending.leave_if_forked(error)
            if isinstance(error, SystemExit) and is_in_a_signal_handler(
                walk_tb(error.__traceback__)
            ):
                raise
            self.failed.append(entry)
            print(report := report_error(error, 0), end="", file=sys.stderr, flush=True)
            with contextlib.suppress(OSError):
                replace_text(folder.error_path, report)
        finally:
            folder.lock.release()
        gc.collect()  # Or the next run would be charged for it.
        write_rows(self.board)
        return True

    def _run(self, entry: Entry, folder: RunFolder) -> None:
        settings, chosen = self._request.settings, self.board.candidate(entry)
        assert chosen
        task, emitter, seed, _ = entry
        tree = tree_of(self._request, self._catalog, task, emitter, chosen[1], seed)
        config = validate_on_this_rank(tree | {"out": str(folder.path)})
        # Tuning may be on the task of an earlier command, with other words than this one's.
        self.board.require_settings(task, common_settings(config))
        budgets = [settings.tuning_budget] if entry.tried else settings.budgets
        fingerprint = self.board.facts["tasks"][task]["fingerprint"]
        if account := self._runner.run(config, folder, budgets, fingerprint, self.should_stop):
            self.board.finish(entry, account)
            score = format_number(account.points[-1]["qd_score"])
            evaluations = f"{account.evaluations:,} evaluations"
            print(f"{entry}: corrected QD score {score} after {evaluations}", flush=True)
