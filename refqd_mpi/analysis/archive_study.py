"""Plays a saved archive's elites, or its actor, again and again."""

import glob
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.archives import FILES, archive_file, point_to_the_other
from refqd_mpi.analysis.frameworks import Reevaluation, qualified
from refqd_mpi.analysis.other_task import OtherTask
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.reeval import ReevalSettings
from refqd_mpi.analysis.study import FrontTrials, Study, Trials, fingerprint
from refqd_mpi.analysis.study_files import IN_C_ENDING, require_same_task, save_played, unfinished
from refqd_mpi.analysis.tables import Cell, Table
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import PARTIAL_SUFFIX
from refqd_mpi.common.memory import FLOAT
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.text import plural
from refqd_mpi.common.trees import Arrays
from refqd_mpi.emitters.actor import Actor
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.operators import STORED
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.results.networks import require_same_network
from refqd_mpi.run.lock import WriterLock

log = logging.getLogger(__name__)
_EPISODES = 512


def study_workload(config: Config, mode: str, n_filled: int) -> TaskWorkload:
    """Return the workload that stores `n_filled` elites, or builds policies from the actor."""
    assert isinstance(config, EmitterConfig)
    task, policy = config.task, config.policy()
    operator = Actor(policy, task.spec).injection if mode == "actor" else STORED
    return TaskWorkload(
        task=task,
        policy=policy,
        operators=OperatorTable({"policy": operator}),
        n_slots=1 if mode == "actor" else n_filled,
        batch_size=1,
        batch_setting="chunk_size",
        store_remedy="nothing: use a node with more memory",
    )


def play_trials(
    trials: Trials,
    archive: Arrays,
    evaluator: Evaluator,
    workload: TaskWorkload,
    seed: int,
    batch_size: int,
    mode: str = "archive",
    kind_of_start: str = "random",
) -> Iterator[None]:
    """Play the remaining episodes of a result file's arrays, and yield after each batch."""
    filled, context = trials.filled, {"trunk": archive["trunk"]}
    if mode == "actor":
        goals = Actor(workload.policy, workload.task.spec).normalise(trials.centroids[filled])
        context |= {"actor": archive["actor"], "aims": goals}
    else:
        for slot, cell in enumerate(filled):  # One at a time: together they may be gigabytes.
            evaluator.load(np.array([slot]), archive["genotypes"][cell][None])

    def starts(repetition: int) -> np.ndarray:
        """A random start depends on the run's seed, the repetition and the policy's row alone."""
        if kind_of_start == "scored":
            return archive["start_keys"][filled]
        return randomness.keys(seed, "study", repetition, len(trials.failures))[filled]

    while trials.remaining:
        started = time.perf_counter()
        repetitions, positions = trials.upcoming(batch_size)
        keys = [starts(n)[positions[repetitions == n]] for n in np.unique(repetitions).tolist()]
        offspring = Offspring("policy", positions[:, None][:, : mode != "actor"])
        recipes = workload.operators.recipes([offspring], np.concatenate(keys))
        recipes["row"] = positions
        trials.record(evaluator.evaluate(recipes, context, separate_starts=True))
        trials.seconds += time.perf_counter() - started
        yield


class ArchiveStudy(Reevaluation):
    """Plays each elite, or the actor for each elite, many times, and keeps one study file."""

    _kind: type[Trials] = Trials
    _scores_name = "fitnesses"
    _titles: ClassVar[Mapping[str, str]] = {"qd_score": "QD score", "coverage": "coverage"}

    def __init__(
        self,
        runs: Sequence[SavedRun],
        folder: Path,
        asked: ReevalSettings,
        others: Mapping[SavedRun, OtherTask] | None = None,
    ) -> None:
        """With `others`, each run is played on that task."""
        self._others = others or {}
        mode, starts, which = asked.mode, asked.starts, asked.archive
        asked.require_only(("episodes", "mode", "archive", "starts", "out"), runs[0])
        if mode == "actor" and starts == "scored":
            raise Refusal("starts=scored is for mode=archive: the actor was never scored")
        for run in runs:
            file = archive_file(run, which)
            if "actor" not in run.arrays(file) and mode == "actor":  # Finds damage too.
                raise Refusal(
                    f"mode=actor, but {run.path / file} has no actor: only DCRL-ME and DCG-ME "
                    "train one"
                )
            if mode == "actor" and others and not others[run].keeps_descriptor:
                raise Refusal(
                    f"the actor of {run.path} aims at the run's own descriptors, and "
                    f"{others[run].label} has others; leave out mode=actor"
                )
            point_to_the_other(run, which)
        self._runs, self._archive = runs, FILES[which]
        self._study = Study(mode, starts, asked.episodes or _EPISODES, [], which, asked.in_c)
        marks = "-measured" * (which == "measured") + "-scored" * (starts == "scored")
        marks += IN_C_ENDING * asked.in_c
        if others:
            self._study.task, marks = others[runs[0]].label, marks + others[runs[0]].ending
        name = f"study-{self._subject}-{self._study.repetitions}{marks}.npz"
        self._path = anchored(asked.out) if asked.out else folder / name
        self._lock = WriterLock(self._path.with_name(f".{self._path.name}.lock"))

    def options(self, run: SavedRun) -> dict[str, Any]:
        filled = np.unique(np.isfinite(self._scores(run)).nonzero()[0])
        return {"mode": self._study.mode, "n_filled": len(filled)}

    def result_bytes(self, run: SavedRun) -> int:
        scores = self._scores(run)  # With a distance for each, and a copy of both to write.
        return 2 * (scores.nbytes + FLOAT * len(scores)) * len(self._runs) * self._study.repetitions

    def begin(self, numerics: Mapping[SavedRun, str]) -> None:
        path, repetitions = self._path, self._study.repetitions
        self._study.trials = [
            self._kind.empty(run, self._archive, repetitions, numerics[run]) for run in self._runs
        ]
        for run, trials in zip(self._runs, self._study.trials, strict=True):
            if other := self._others.get(run):
                trials.move_to(other.config.task, None if other.keeps_descriptor else other.cells())
        try:
            for earlier in filter(Path.exists, (path, unfinished(path))):
                self._reuse(earlier)
            path.parent.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise Refusal(f"{path} is in use by {self._lock.holder() or 'another process'}")
            self._lock.sign()
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*{PARTIAL_SUFFIX}"):
                leftover.unlink()
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}; choose another out") from None

    @property
    def played(self) -> int:
        return sum(trials.played for trials in self._study.trials)

    def remaining(self, run: SavedRun) -> int:
        return self._study.trials[self._runs.index(run)].remaining

    def play(
        self, run: SavedRun, evaluator: Evaluator, workload: TaskWorkload, batch_size: int
    ) -> Iterator[None]:
        trials, archive = self._study.trials[self._runs.index(run)], run.arrays(self._archive)
        if fingerprint(archive) != trials.fingerprint:
            raise Refusal(f"{run.path} has changed during the study; start it again")
        require_same_network(archive, workload.policy)
        if other := self._others.get(run):
            archive = other.recast(archive)
        seed, study = run.config["seed"], self._study
        yield from play_trials(
            trials, archive, evaluator, workload, seed, batch_size, study.mode, study.starts
        )

    def save(self) -> None:
        is_finished = not any(trials.remaining for trials in self._study.trials)
        save_played(self._path, self._study.arrays(), is_finished)

    def summary(self) -> str:
        study, rows = self._study, []
        has_offset = any(trials.qd_offset for trials in study.trials)
        label = "" if study.task else study.label  # Too long to repeat, so it heads the table.
        saved = "raw" if study.archive == "stored" else "re-evaluated"
        for trials in study.trials:
            expected, corrected = trials.expected(has_offset), trials.corrected()
            raw = None if study.task else trials.raw()  # Those are of the run's own task.
            row: dict[str, Cell] = {"run": trials.name}
            row |= {qualified(title, label): value for title, value in expected.items()}
            row |= trials.recovery() if study.task else {}
            for name, title in self._titles.items():
                if raw:
                    row[f"{saved} {title}"] = raw[name]
                row[qualified(f"corrected {title}", label)] = corrected[name]
            rows.append(row | {"failed": int(trials.failures.sum())})
        titles = max(([*row] for row in rows), key=len)  # Some may lack the distance.
        table = Table(titles, [list(map(row.get, titles)) for row in rows])
        played = "the actor, for each elite" if study.mode == "actor" else "each elite"
        on = f", on {study.label}" * bool(study.task)
        return (
            f"{plural(study.repetitions, 'episode')} of {played} in {self._archive}, from "
            f"{study.starts} starts{on}\n{table.text()}\n{self._path}"
        )

    def close(self) -> None:
        self._lock.release()

    @property
    def _subject(self) -> str:
        return self._study.mode

    def _scores(self, run: SavedRun) -> np.ndarray:
        return run.arrays(self._archive, [self._scores_name])[self._scores_name]

    def _reuse(self, path: Path) -> None:
        """Take up the trials in an earlier start's file, or refuse to overwrite it."""
        old, study = Study.read(path), self._study
        row_of = {run.name: row for row, run in enumerate(self._runs)}
        if (old.label, old.repetitions) != (study.label, study.repetitions):
            engine = "engine=mujoco" if old.in_c else "the runs' own engines"
            engine += f" and {old.task or 'tasks'}" * (old.task != study.task)
            raise Refusal(
                f"{path} holds a study with mode={old.mode} archive={old.archive} "
                f"starts={old.starts} episodes={old.repetitions} on {engine}; choose another out"
            )
        for trials in old.trials:
            if trials.name not in row_of:
                raise Refusal(
                    f"{path} also holds {trials.name}, which would be lost; choose another out"
                )
            new = study.trials[row_of[trials.name]]
            if (trials.fingerprint, trials.scale) != (new.fingerprint, new.scale):
                log.warning(
                    "%s has changed, so its study starts again", new.name, extra={"once": True}
                )
                continue
            require_same_task(path, trials.numerics, new.numerics, "choose another out")
            if trials.remaining and trials.played and trials.numerics != new.numerics:
                raise Refusal(
                    f"{path} began {new.name} with {trials.numerics}, not {new.numerics}; use "
                    "those, or choose another out"
                )
            if trials.played > new.played:
                study.trials[row_of[trials.name]] = trials


class FrontStudy(ArchiveStudy):
    """Plays every member of every cell's front."""

    _kind, _scores_name = FrontTrials, "objectives"
    _titles: ClassVar[Mapping[str, str]] = {"moqd_score": "MOQD score", "coverage": "coverage"}

    @property
    def _subject(self) -> str:
        return "fronts"
