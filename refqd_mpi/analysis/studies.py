"""Finds the studies of a run's archives, for tables and figures."""

import dataclasses
import logging
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from refqd_mpi.analysis.archives import FILES
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.study import SCORES, FrontTrials, Study, Trials, fingerprint, front_rule
from refqd_mpi.analysis.study_files import is_of_own_task, mark_of
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays

log = logging.getLogger(__name__)


class Studies:
    """The finished studies of the runs in a folder that began from random starts."""

    def __init__(self, root: Path) -> None:
        paths = (
            Path(parent, name)
            for parent, _, names in os.walk(root)
            for name in names
            if name.startswith("study-") and name.endswith(".npz")
        )
        self._found: dict[tuple[str, str], list[tuple[Path, Study, Trials]]] = defaultdict(list)
        studies = [*_above(root), *((path, Study.read(path)) for path in sorted(paths))]
        whole = [
            (path, study, trials)
            for path, study in studies
            for trials in study.trials
            if study.starts == "random" and trials.remaining == 0
            if study.task or is_of_own_task(path, trials.numerics)
        ]
        versions = defaultdict(set)
        for _, study, trials in whole:
            versions[study.task, trials.task].add(mark_of(trials.numerics))
        for path, study, trials in whole:
            if len(versions[study.task, trials.task]) > 1:  # It was edited between two studies.
                task = f"{study.task}, version {mark_of(trials.numerics)[:8]}"
                study = dataclasses.replace(study, task=task)
            self._found[study.archive, trials.fingerprint].append((path, study, trials))

    @property
    def tasks(self) -> list[str]:
        """The labels of the studies that were played on other tasks."""
        return sorted({s.label for found in self._found.values() for _, s, _ in found if s.task})

    def of(self, run: SavedRun) -> Iterator[tuple[Study, Trials]]:
        """Yield one study of each kind and size, of the run's archives as they are now."""
        for which, file in (FILES | {"stored": "reduced.npz"}).items():
            if not (self._found and (run.path / file).exists()):
                continue
            saved = run.arrays(
                file, ["generation"], optional=[*SCORES, "qd_offset", "reference_point"]
            )
            # Runs that differ in what has not yet changed their scores, such as the offset, have
            # one fingerprint. A study that names this very run then goes first. On another task,
            # a twin's does not count at all.
            kinds: dict[tuple[str, int], tuple[bool, Study, Trials]] = {}
            for path, study, trials in self._found.get((which, fingerprint(saved)), []):
                kind, named = (study.label, study.repetitions), path.parent / trials.name
                if run.path in (path.parent, named):
                    kinds[kind] = (True, study, trials)
                elif not (kinds.get(kind, [False])[0] or (study.task and named.is_dir())):
                    kinds[kind] = (False, study, trials)
            for _, study, trials in sorted(kinds.values(), key=lambda hit: hit[1].task):
                yield study, trials if study.task else _on_the_scale_of(run, saved, trials)


def _above(root: Path) -> Iterator[tuple[Path, Study]]:
    """Yield what the studies in the folders above hold of these runs. Those may be anybody's."""
    for path in (path for parent in root.parents for path in sorted(parent.glob("study-*.npz"))):
        try:
            study = Study.read(path)
        except Refusal as reason:
            log.warning("%s", reason)
            continue
        study.trials = [x for x in study.trials if (path.parent / x.name).is_relative_to(root)]
        yield path, study


def _on_the_scale_of(run: SavedRun, saved: Arrays, trials: Trials) -> Trials:
    """Return the trials as this run scores them, which its twin in the study may not."""
    if isinstance(trials, FrontTrials):
        return dataclasses.replace(trials, front_rule=front_rule(run, saved))
    return dataclasses.replace(trials, qd_offset=float(saved["qd_offset"]))
