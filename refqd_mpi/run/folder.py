"""A run's folder: who may write to it, and whether a run in it may go on."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from refqd_mpi.cluster.events import Events
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import PARTIAL_SUFFIX, replace_text
from refqd_mpi.common.run_settings import RunSettings
from refqd_mpi.common.storage import (
    FORMAT_VERSION,
    Damaged,
    check_version,
    read_arrays,
    write_arrays,
)
from refqd_mpi.common.trees import Arrays, Storable
from refqd_mpi.run.checkpoints import Checkpoint, Checkpoints
from refqd_mpi.run.lock import LOCK_NAME, WriterLock
from refqd_mpi.run.settings import (
    FREE_TO_CHANGE,
    UNSET,
    can_be_forced,
    changed_parameters,
    defaults_of,
    flatten,
    is_parameter,
)

log = logging.getLogger(__name__)
_VERSION = {"format_version": FORMAT_VERSION}
_ELSEWHERE = "choose another out, or another name with run="

Changes = dict[str, tuple[Any, Any]]
"""Old and new values by setting."""


def write_config(path: Path, config: dict[str, Any]) -> None:
    """Write settings as a YAML file that `config=` can read, with the format's version."""
    replace_text(path, yaml.safe_dump(_VERSION | config, sort_keys=False, allow_unicode=True))


def run_folders(root: Path) -> Iterator[Path]:
    """Yield the runs' folders in and below `root`."""
    for parent, folders, files in os.walk(root):
        folders.sort(key=numbers_first)
        if "cfg.yaml" in files:
            folders[:] = [name for name in folders if name not in ("checkpoints", "wandb")]
            yield Path(parent)


def numbers_first(name: str) -> tuple[bool, str]:
    """Return a key that sorts seed 2 before seed 10, and both before any word."""
    return (False, name.zfill(20)) if name.isdecimal() else (True, name)


class RunFolder:
    """The paths of one run's files, and the checks that keep those files from being lost."""

    def __init__(self, path: Path, result_name: str) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics_path = path / "metrics.csv"
        self.result_path = path / result_name
        self.reduced_path = path / "reduced.npz"
        self.profile_path = path / "tensorboard"
        self.config_path = path / "cfg.yaml"
        self.runtime_path = path / "runtime_env.json"
        self.error_path = path / "error.txt"
        self.job_path = path / "job.json"
        self.log_path = path / "job.log"
        self.lock = WriterLock(path / LOCK_NAME)

    def inspect(self, settings: RunSettings, whole: bool = True) -> Checkpoint | None:
        """Return where to go on from, or None for a new start. Writes nothing.

        Unless `whole`, it only looks: it takes no lock and leaves out the checkpoint's state.

        Raises:
            Refusal: if running `settings` here would lose or mix results.
        """
        try:
            if whole and self.lock.path.exists():
                self._take_lock()
            return self._inspect(settings, whole)
        except OSError as error:
            raise Refusal(f"cannot use the run folder {self.path}: {error.strerror}") from error

    def claim(self) -> None:
        """Become the folder's only writer, creating it if need be."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            self.lock.sign()
            Events.of_this_launch().report_claim(self.path)
            self.error_path.unlink(missing_ok=True)
            for start in (".", "checkpoints/.", f"generations/*/.{self.result_path.name}"):
                for leftover in self.path.glob(f"{start}*{PARTIAL_SUFFIX}"):
                    leftover.unlink()
        except OSError as error:
            raise Refusal(
                f"cannot write to the run folder {self.path}: {error.strerror}"
            ) from error

    def write_runtime(self, runtime: dict[str, Any]) -> None:
        """Write runtime_env.json, which describes this start of the run."""
        replace_text(self.runtime_path, json.dumps(_VERSION | runtime, indent=2) + "\n")

    def write_results(
        self,
        generation: int,
        result: Storable,
        reduced: Arrays,
        side_results: Mapping[str, Storable | None],
    ) -> None:
        """Write the result files, the main one last, since it shows that a run has finished."""
        stamp = {"generation": np.array(generation)}
        write_arrays(self.reduced_path, {**stamp, **reduced}, compress=True)
        for name, arrays in side_results.items():
            if arrays is None:  # Any file is from beyond the checkpoint that the run went back to.
                (self.path / name).unlink(missing_ok=True)
            else:
                write_arrays(self.path / name, {**stamp, **arrays})
        write_arrays(self.result_path, {**stamp, **result})

    def write_save_point(self, generation: int, result: Storable) -> None:
        """Keep this generation's result for good, under generations/."""
        path = self._save_point_path(generation)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_arrays(path, {"generation": np.array(generation), **result})

    def lacks_save_point(self, generation: int) -> bool:
        """Return whether a save point's folder exists without a whole result in it."""
        path = self._save_point_path(generation)
        return path.parent.is_dir() and _generation_of(path, whole=True) is None

    def save_points(self) -> dict[int, Path]:
        """Return the results that are kept for good, oldest first."""
        paths = self.path.glob(f"generations/*/{self.result_path.name}")
        return dict(sorted((int(p.parent.name), p) for p in paths if p.parent.name.isdecimal()))

    def loop_time_path(self, seed: int) -> Path:
        """Return the path of tm.csv: beside a folder named after the seed, and in any other."""
        return (self.path.parent if self.path.name == str(seed) else self.path) / "tm.csv"

    def result_generation(self) -> int | None:
        """Return the generation of the result file, or None if that cannot be read."""
        return _generation_of(self.result_path, whole=False)

    def matches(self, checkpoint: Checkpoint) -> bool:
        """Return whether the other files are there, whole, and of that very generation."""
        results = dict.fromkeys((self.reduced_path, self.result_path), checkpoint.generation)
        results |= {self.path / name: at for name, at in checkpoint.side_results.items()}
        try:
            return (
                self._config_matches(checkpoint)
                and self._runtime_matches(checkpoint)
                and not self.lacks_save_point(checkpoint.generation)
                and self.metrics_path.read_bytes() == checkpoint.metrics.encode()
                and all(_generation_of(path, whole=True) == at for path, at in results.items())
            )
        except FileNotFoundError:
            return False

    def _config_matches(self, checkpoint: Checkpoint) -> bool:
        """Ignore settings that may change, since a start that took no step rewrites cfg.yaml."""
        try:
            stored = flatten(self.read_config())
        except Refusal:
            return False
        return all(
            key in stored and (stored[key] == value or key in (*FREE_TO_CHANGE, "typ", "init"))
            for key, value in flatten(checkpoint.config).items()
        )

    def _runtime_matches(self, checkpoint: Checkpoint) -> bool:
        try:
            stored = json.loads(self.runtime_path.read_bytes())
            return (
                stored["format_version"] == FORMAT_VERSION
                and isinstance(stored["target_generations"], int)
                and stored["numerics"].keys() >= checkpoint.numerics.keys()
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    def _save_point_path(self, generation: int) -> Path:
        return self.path / "generations" / str(generation) / self.result_path.name

    def _inspect(self, settings: RunSettings, whole: bool) -> Checkpoint | None:
        resume, holds_a_run = settings.resume, self.config_path.exists() or self.checkpoints.paths()
        must_be_new = resume in ("never", "overwrite")
        # After a restart, the run that is here is the very one that this command began.
        if must_be_new and holds_a_run and not Events.of_this_launch().continues(self.path):
            raise Refusal(
                f"resume={resume}, but {self.path} already holds a run; delete it, or {_ELSEWHERE}"
            )
        if checkpoint := self.checkpoints.load(whole):
            self._require_same(checkpoint.config, settings)
            return checkpoint
        if resume.endswith("must"):
            raise Refusal(f"resume={resume}, but {self.path} has no checkpoint")
        if self.result_path.exists():
            raise Refusal(
                f"{self.result_path} has no checkpoint to go on from, and a new run would "
                f"overwrite it; {_ELSEWHERE}"
            )
        if self.config_path.exists():
            stored = self.read_config()
            if self.runtime_path.exists():  # It began, and was killed before its first checkpoint.
                self._require_same(stored, settings)
        elif self.metrics_path.exists():
            raise Refusal(f"{self.metrics_path} belongs to something else; {_ELSEWHERE}")
        return None

    def read_config(self, advice: str = _ELSEWHERE) -> dict[str, Any]:
        """Return the settings in cfg.yaml, or raise a `Refusal` that ends with `advice`."""
        try:
            stored = yaml.safe_load(self.config_path.read_bytes())
        except (yaml.YAMLError, ValueError):
            stored = None
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            raise Refusal(f"{self.config_path} is damaged or not from refqd_mpi; {advice}")
        check_version(self.config_path, stored.pop("format_version"))
        return stored

    def _require_same(self, stored: dict[str, Any], settings: RunSettings) -> None:
        # The engine, chunk size and device may be spelt "auto", so they are compared once known.
        # So is `init`, which may have moved.
        # A timing may grow into a main run, but an existing run is no timing of this job.
        ignored = {*FREE_TO_CHANGE, "engine", "chunk_size", "device"}
        ignored |= {"init"} if stored.get("init") and settings.init else set()
        ignored |= {"typ"} if settings.typ == "main" else set()
        # A setting that is newer than the stored run has the default that keeps the old behaviour.
        old = flatten(defaults_of(settings)) | flatten(stored)
        new = flatten(settings.model_dump(mode="json"))
        changed = [key for key in new | old if key not in ignored and old.get(key) != new.get(key)]
        changes = {key: (old.get(key), new.get(key)) for key in changed if not is_parameter(key)}
        # Another emitter differs in dozens of keys, and its name says it all.
        parts = {key: pair for key, pair in changes.items() if key.endswith(".name")}
        changes = parts or changes | changed_parameters(stored, settings)
        if not (changes and settings.resume.startswith("force")):
            self.refuse_changes(changes)
            return
        self.refuse_changes(
            {key: pair for key, pair in changes.items() if not can_be_forced(key, pair[1])},
            "other settings, which not even force can change",
        )
        log.warning(
            "%s goes on although %s; its cfg.yaml will no longer repeat it",
            self.path,
            _listing(changes),
            extra={"once": True},
        )

    def refuse_changes(self, changes: Changes, what: str = "other settings") -> None:
        """Raise a `Refusal` that lists the changed settings, if there are any."""
        # A parameter's old value on the command line would lead to another default folder.
        how = f", as config={self.config_path} does" * any(map(is_parameter, changes))
        if changes:
            raise Refusal(
                f"{self.path} holds a run with {what}: {_listing(changes)}. Use those to resume "
                f"it{how}, or {_ELSEWHERE}"
            )

    def _take_lock(self) -> None:
        if not self.lock.acquire():
            holder = self.lock.holder() or "another process"
            raise Refusal(f"{self.path} is in use by {holder}; wait for it, or {_ELSEWHERE}")


def _listing(changes: Changes) -> str:
    def shown(value: Any) -> str:
        return "unset" if value is UNSET else json.dumps(value)

    return "; ".join(
        f"{key if is_parameter(key) else key.removesuffix('.name')} was {shown(old)} and is now "
        f"{shown(new)}"
        for key, (old, new) in changes.items()
    )


def _generation_of(path: Path, whole: bool) -> int | None:
    """Return a result's generation, or None if it is unreadable. `whole` checks every array."""
    try:
        return int(read_arrays(path, None if whole else ["generation"])["generation"])
    except (KeyError, Damaged):
        return None
