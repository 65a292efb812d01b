"""Finds the studies of a run's archives, for tables and figures."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from refqd_mpi.analysis.archives import FILES
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.study import SCORES, FrontTrials, Study, Trials, fingerprint, front_rule
from refqd_mpi.analysis.study_files import is_of_own_task
from refqd_mpi.common.trees import Arrays


class Studies:
    """The finished studies in and below a folder that began from random starts."""

    def __init__(self, root: Path) -> None:
        paths = (
            Path(parent, name)
            for parent, _, names in os.walk(root)
            for name in names
            if name.startswith("study-") and name.endswith(".npz")
        )
        self._found: dict[tuple[str, str], list[tuple[Path, Study, Trials]]] = defaultdict(list)
        for path in sorted(paths):
            study = Study.read(path)
            for trials in study.trials:
                is_whole = study.starts == "random" and trials.remaining == 0
                if is_whole and is_of_own_task(path, trials.numerics):
                    self._found[study.archive, trials.fingerprint].append((path, study, trials))

    def of(self, run: SavedRun) -> Iterator[tuple[Study, Trials]]:
        """Yield one study of each kind and size, of the run's archives as they are now."""
        for which, file in (FILES | {"stored": "reduced.npz"}).items():
            if not (self._found and (run.path / file).exists()):
                continue
            saved = run.arrays(
                file, ["generation"], optional=[*SCORES, "qd_offset", "reference_point"]
            )
            # Runs that differ in what has not yet changed their scores, such as the offset, have
            # one fingerprint. A study that names this very run then goes first.
            found = sorted(
                self._found.get((which, fingerprint(saved)), []),
                key=lambda hit: run.path in (hit[0].parent, hit[0].parent / hit[2].name),
            )
            kinds = {
                (study.label, study.repetitions): (study, trials) for _, study, trials in found
            }
            for study, trials in kinds.values():
                yield study, _on_the_scale_of(run, saved, trials)


def _on_the_scale_of(run: SavedRun, saved: Arrays, trials: Trials) -> Trials:
    """Return the trials as this run scores them, which its twin in the study may not."""
    if isinstance(trials, FrontTrials):
        return dataclasses.replace(trials, front_rule=front_rule(run, saved))
    return dataclasses.replace(trials, qd_offset=float(saved["qd_offset"]))
