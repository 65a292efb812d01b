"""The one run loop."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from refqd_mpi.algorithms.base import Algorithm, Row
from refqd_mpi.algorithms.config import Config
from refqd_mpi.common.errors import Failure
from refqd_mpi.common.files import replace_text
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.run.checkpoints import Checkpoint
from refqd_mpi.run.folder import RunFolder, write_config
from refqd_mpi.run.loop_time import loop_time_line
from refqd_mpi.run.metrics import MetricsFile
from refqd_mpi.run.preparation import prepare
from refqd_mpi.run.profile import Profile
from refqd_mpi.run.progress import Progress
from refqd_mpi.run.save_schedule import SaveSchedule
from refqd_mpi.run.wandb_sync import synced_to_wandb


@dataclass
class Run:
    """A run that is about to start or go on, as rank 0 sees it."""

    settings: Config
    algorithm: Algorithm[Any]
    folder: RunFolder
    checkpoint: Checkpoint | None

    @property
    def target(self) -> int:
        """The generation at which the run is finished."""
        if self.settings.typ == "time":
            return 2 * self.algorithm.period
        chosen = self.settings.generations
        return self.algorithm.generations if chosen is None else chosen

    @cached_property
    def is_finished(self) -> bool:
        """Whether it had reached its target, with all files in place, before this start."""
        checkpoint = self.checkpoint
        return (
            checkpoint is not None
            and checkpoint.generation >= self.target
            and self.folder.matches(checkpoint)
            and not self._lacks_loop_time(checkpoint.generation)
        )

    def is_timed_at(self, generation: int) -> bool:
        """Return whether this generation ends a `typ=time` run, which then writes tm.csv."""
        return self.settings.typ == "time" and generation == self.target

    def describe_side_results(self) -> list[str]:
        """Return a line for each further result file that is there."""
        paths = {
            self.folder.path / name: what for name, what in self.algorithm.side_results.items()
        }
        return [f"{what}: {path}" for path, what in paths.items() if path.exists()]

    def _lacks_loop_time(self, generation: int) -> bool:
        """Check only the form of tm.csv, since another seed may have written it."""
        if not self.is_timed_at(generation):
            return False
        path = self.folder.loop_time_path(self.settings.seed)
        return not (path.exists() and re.fullmatch(rb"\d+,\d+,[\d.e+-]+\n", path.read_bytes()))


class Writer:
    """Writes a run's rows, checkpoints and results. Making one begins the files of this start.

    Attributes:
        saved: the generation of the newest checkpoint, if there is one.
    """

    def __init__(self, run: Run, evaluator: Evaluator, runtime: dict[str, Any]) -> None:
        self._run, self._evaluator, self._numerics = run, evaluator, runtime["numerics"]
        self._runtime = runtime
        self.saved = run.checkpoint.generation if run.checkpoint else None
        text, self._all_digits = "", run.algorithm.workload.task.spec.fitness_dtype is np.float64
        if run.checkpoint:
            text, self._all_digits = run.checkpoint.metrics, run.checkpoint.all_digits
        with _writing(run.folder):
            run.folder.write_runtime(runtime)
            self._metrics = MetricsFile(run.folder.metrics_path, text, self._all_digits)

    def aim_at(self, target: int) -> None:
        """Record another last generation, for a run whose length is not known in advance."""
        run = self._run
        run.settings = run.settings.model_copy(update={"generations": target})
        with _writing(run.folder):
            write_config(run.folder.config_path, run.settings.model_dump(mode="json"))
            run.folder.write_runtime(self._runtime | {"target_generations": target})

    def append(self, generation: int, state: Any, row: Row) -> None:
        """Write a generation's row, and its result if that is to be kept for good."""
        with _writing(self._run.folder):
            self._metrics.append(row)
            if self._run.algorithm.is_save_point(generation, generation == self._run.target):
                self._keep_save_point(generation, state)

    def save(self, generation: int, state: Any) -> None:
        """Write this generation's checkpoint, unless it has one, and then the results."""
        run, evaluator, metrics = self._run, self._evaluator, self._metrics.text
        algorithm, folder = run.algorithm, run.folder
        sides = {n: algorithm.side_result(n, evaluator, state) for n in algorithm.side_results}
        with _writing(folder):
            if self.saved != generation:
                arrays = dict(algorithm.save(evaluator, state))
                stamps = {
                    name: int(np.asarray(side.get("generation", generation)))
                    for name, side in sides.items()
                    if side is not None
                }
                facts = generation, run.settings.model_dump(mode="json"), self._numerics, metrics
                checkpoint = Checkpoint(*facts, arrays, stamps, self._all_digits)
                folder.checkpoints.save(checkpoint, previous=self.saved)
            elif folder.lacks_save_point(generation):
                self._keep_save_point(generation, state)
            if run.is_timed_at(generation):
                replace_text(folder.loop_time_path(run.settings.seed), loop_time_line(metrics))
            reduced = algorithm.reduced_result(state)
            folder.write_results(generation, algorithm.result(evaluator, state), reduced, sides)
        self.saved = generation

    def _keep_save_point(self, generation: int, state: Any) -> None:
        if kept := self._run.algorithm.save_point(self._evaluator, state):
            self._run.folder.write_save_point(generation, kept)


def drive(
    run: Run,
    evaluator: Evaluator,
    runtime: dict[str, Any],
    should_stop: Callable[[], bool],
    terminal_width: int | None,
    signalled: Callable[[], bool] = lambda: False,
    shows_progress: bool = True,
) -> int:
    """Step until the target or a stop, save, close the evaluator, and return the generation.

    `runtime` describes this start, and holds the `numerics` that checkpoints record. A slow
    preparation stops only if `signalled`, and the result is then -1. It ignores `should_stop`,
    because the next start would get no further within the same time limit.
    """
    algorithm, settings, folder = run.algorithm, run.settings, run.folder
    with _writing(folder):
        write_config(folder.config_path, config := settings.model_dump(mode="json"))
    if not run.checkpoint and not prepare(algorithm, signalled):
        evaluator.close()
        return -1
    writer = Writer(run, evaluator, runtime)
    generation = writer.saved or 0
    progress = Progress(generation, run.target, algorithm.headline, terminal_width)
    profile = Profile(folder.profile_path, settings.n_profile, algorithm.loop_length)
    with synced_to_wandb(folder, config), contextlib.closing(progress), contextlib.closing(profile):
        if run.checkpoint:
            state, row = algorithm.restore(evaluator, run.checkpoint.state), None
            run.checkpoint.state.clear()  # It has been copied, and maps a file that will go.
        else:
            profile.before(0)
            state, row = algorithm.init(evaluator)
        schedule = SaveSchedule(settings, time.monotonic(), algorithm.loop_length)
        while True:
            if row is not None:
                writer.append(generation, state, row)
                if shows_progress:
                    progress.update(generation, row)
            # Every start takes at least one step, or a short time limit could requeue for ever.
            if generation >= run.target or (row is not None and should_stop()):
                break
            now = time.monotonic()
            is_due = generation > (writer.saved or 0) and schedule.is_due(generation, now)
            if is_due or (writer.saved is None and algorithm.origin):  # That run may change, or go.
                writer.save(generation, state)
                schedule.note_save(now, time.monotonic())
            generation += 1
            profile.before(generation)
            state, row = algorithm.step(evaluator, state, generation)
        writer.save(generation, state)
        evaluator.close()  # Before any wait for wandb.
    return generation


@contextlib.contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Failure(
            f"cannot write to {folder.path}: {error.strerror or error}. Earlier checkpoints are "
            "intact; once this is put right, the same command goes on from the newest"
        ) from error
