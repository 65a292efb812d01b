"""Tests that keep a file beside each saved policy or population, as the GA's and GPI's do."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from refqd_mpi.analysis.frameworks import Reevaluation
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.study_files import require_same_task, save_played, unfinished


def tests_in(folder: Path, ending: str = "") -> dict[int, Path]:
    """Return a folder's finished tests of whole episodes, by the number of those."""
    found = folder.glob(f"test-*{ending}.npz")
    paths = {path.stem.removeprefix("test-").removesuffix(ending): path for path in found}
    return dict(sorted((int(count), path) for count, path in paths.items() if count.isdecimal()))


@dataclass
class TestResults:
    """The tests of the file `source`, which are kept in `path`. `arrays` counts those `played`."""

    source: Path
    path: Path
    n_episodes: int
    arrays: dict[str, np.ndarray]
    is_saved: bool = True

    @property
    def remaining(self) -> int:
        """The number of episodes that are still to be played."""
        return self.n_episodes - int(self.arrays["played"])


class StoredTests(Reevaluation):
    """Tests each saved file of some runs. Two at once would write the same, so it needs no lock."""

    _sources: dict[SavedRun, list[Path]]
    _outcome_names: Sequence[str] = ()
    """The arrays that only finished tests have."""

    def begin(self, numerics: Mapping[SavedRun, str]) -> None:
        self._results = {
            run: [self._so_far(run, source, numerics[run]) for source in sources]
            for run, sources in self._sources.items()
        }
        self._all = [tested for of_run in self._results.values() for tested in of_run]

    @property
    def played(self) -> int:
        return sum(int(tested.arrays["played"]) for tested in self._all)

    def remaining(self, run: SavedRun) -> int:
        return sum(tested.remaining for tested in self._results[run])

    def save(self) -> None:
        for tested in (tested for tested in self._all if not tested.is_saved):
            save_played(tested.path, tested.arrays, is_finished=not tested.remaining)
            tested.is_saved = True

    def close(self) -> None:
        pass

    def _so_far(self, run: SavedRun, source: Path, numerics: str) -> TestResults:
        """Return a file's results, which are blank unless an earlier start stored some."""
        tested = self._unplayed(run, source, numerics)
        path, blank = tested.path, tested.arrays
        for earlier in filter(Path.exists, (unfinished(path), path)):
            names = [*blank, *(self._outcome_names if earlier == path else ())]
            old = run.arrays(earlier, names, "delete it")
            fits = earlier == path or old["numerics"] == numerics
            # Where a later policy can take the source's place, the tests say which was theirs.
            if fits and old.get("policy") == blank.get("policy"):
                require_same_task(path, old["numerics"], numerics, "move it away")
                tested.arrays = {name: np.array(array) for name, array in old.items()}
        return tested

    @abstractmethod
    def _unplayed(self, run: SavedRun, source: Path, numerics: str) -> TestResults:
        """Return a file's blank results."""
