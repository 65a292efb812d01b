"""Reads what a run has stored. Every problem is a `Refusal` that names the file."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.storage import Damaged, check_version, read_arrays
from refqd_mpi.run.folder import RunFolder, numbers_first, run_folders
from refqd_mpi.run.metrics_table import Columns, difference, read_columns
from refqd_mpi.run.settings import flatten

log = logging.getLogger(__name__)
_REMAKE = "delete it and start the run again, which remakes it from a checkpoint"


@dataclass(frozen=True)
class SavedRun:
    """A run's folder, whose files are read when first needed."""

    path: Path
    """Absolute, so that `arrays` also takes the paths that are made from it."""
    name: str
    """Its path below the folder that holds all runs in question."""

    @cached_property
    def config(self) -> dict[str, Any]:
        """The settings by their dotted names."""
        config = flatten(self._folder.read_config(advice=_REMAKE))
        if not {"seed", "task.name", "framework.name"} <= set(config):
            raise Refusal(
                f"{self._folder.config_path} lacks the seed, task or framework; {_REMAKE}"
            )
        return config

    @cached_property
    def runtime(self) -> dict[str, Any]:
        """What the run recorded of its engine, its libraries' versions and its length."""
        path = self._folder.runtime_path
        try:
            runtime = json.loads(path.read_bytes())
            check_version(path, runtime["format_version"])
            if not {"numerics", "target_generations"} <= set(runtime):
                raise ValueError("entries are missing")
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise Refusal(f"{path} is damaged or missing ({error}); {_REMAKE}") from None
        return dict(runtime)

    @cached_property
    def generation(self) -> int | None:
        """That of its saved result, if it has one."""
        if not (self._folder.reduced_path.exists() or self._folder.checkpoints.paths()):
            return None
        return int(self.arrays("reduced.npz", ["generation"])["generation"])

    @property
    def is_finished(self) -> bool:
        """Whether its saved result is of its last generation."""
        reached = self.generation
        return reached is not None and reached >= self.runtime["target_generations"]

    @cached_property
    def metrics(self) -> Columns:
        """The columns up to the saved result, with NaN for a blank."""
        path, n_rows = self._folder.metrics_path, (self.generation or 0) + 1
        try:
            columns = read_columns(data := path.read_bytes())
            if "n_iters" not in columns:
                raise Damaged("it has no column n_iters")
            if len(columns["n_iters"]) < n_rows:
                raise Damaged(f"it has no row for generation {len(columns['n_iters'])}")
        except (OSError, Damaged) as error:
            raise Refusal(f"{path} is damaged or missing ({error}); {_REMAKE}") from None
        columns = {name: values[:n_rows] for name, values in columns.items()}
        written = self._metrics_as_written()
        if not data.startswith(written) and (change := difference(columns, read_columns(written))):
            log.warning("%s was changed after the run wrote it: %s; %s", path, change, _REMAKE)
        return columns

    def column(self, name: str) -> np.ndarray:
        """Return one (generations + 1,) column of the `metrics`."""
        if name not in self.metrics:
            known = ", ".join(self.metrics)
            raise Refusal(f"{self._folder.metrics_path} has no column {name!r}, only {known}")
        return self.metrics[name]

    def arrays(
        self,
        file: str | Path,
        names: Iterable[str] | None = None,
        advice: str = _REMAKE,
        optional: Sequence[str] = (),
    ) -> dict[str, np.ndarray]:
        """Read the named arrays of one of its files, or all. `advice` ends any refusal."""
        try:
            return read_arrays(self.path / file, names, optional)
        except Damaged as error:
            raise Refusal(f"{self.path / file} is damaged or missing ({error}); {advice}") from None

    def save_points(self, name: str) -> dict[int, Path]:
        """Return the result files of that name that are kept for good, by generation."""
        return RunFolder(self.path, name).save_points()

    def _metrics_as_written(self) -> bytes:
        """Return the checkpoint's copy of metrics.csv, or nothing if there is none to read."""
        try:
            checkpoint = self._folder.checkpoints.load(whole=False)
        except Refusal:
            return b""
        return checkpoint.metrics.encode() if checkpoint else b""

    @property
    def _folder(self) -> RunFolder:
        return RunFolder(self.path, "archive.npz")


def find_runs(places: Sequence[Path]) -> tuple[Path, list[SavedRun]]:
    """Return the folder that holds all `places`, and the runs in or below those, sorted."""
    found: dict[Path, None] = {}
    for place in places:
        if not place.is_dir():
            raise Refusal(f"{place} is not a folder; name a run's folder, or one that holds runs")
        if not (folders := list(run_folders(place.resolve()))):
            raise Refusal(f"there is no run under {place}: no folder has a cfg.yaml")
        found.update(dict.fromkeys(folders))
    root = Path(os.path.commonpath([place.resolve() for place in places]))
    ordered = sorted(found, key=lambda path: list(map(numbers_first, path.parts)))
    return root, [
        SavedRun(path, path.name if path == root else str(path.relative_to(root)))
        for path in ordered
    ]
