"""A run's folder: who may write to it, and whether a run in it may go on."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import PARTIAL_SUFFIX, replace_text
from refqd_mpi.common.trees import Arrays
from refqd_mpi.run.checkpoints import Checkpoint, Checkpoints
from refqd_mpi.run.lock import WriterLock
from refqd_mpi.run.settings import FREE_TO_CHANGE, flatten
from refqd_mpi.run.storage import FORMAT_VERSION, Damaged, check_version, read_arrays, write_arrays

_VERSION = {"format_version": FORMAT_VERSION}
_ELSEWHERE = "choose another out, or another name with run="


def write_config(path: Path, config: dict[str, Any]) -> None:
    replace_text(path, yaml.safe_dump(_VERSION | config, sort_keys=False, allow_unicode=True))


class RunFolder:
    def __init__(self, path: Path, result_name: str) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics_path = path / "metrics.csv"
        self.result_path = path / result_name
        self.config_path = path / "cfg.yaml"
        self.runtime_path = path / "runtime_env.json"
        self.error_path = path / "error.txt"
        self.job_path = path / "job.json"
        self.log_path = path / "job.log"
        self.lock = WriterLock(path / ".lock")

    def inspect(self, config: dict[str, Any], resume: str, whole: bool = True) -> Checkpoint | None:
        """Return where to go on from, or None for a new start. Writes nothing.

        Unless `whole`, it only looks: it takes no lock and leaves out the checkpoint's state.

        Raises:
            Refusal: if running `config` here would lose or mix results.
        """
        try:
            if whole and self.lock.path.exists():
                self._take_lock()
            return self._inspect(config, resume, whole)
        except OSError as error:
            raise Refusal(f"cannot use the run folder {self.path}: {error.strerror}") from error

    def claim(self) -> None:
        """Become the folder's only writer, creating it if need be."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            self.lock.sign()
            self.error_path.unlink(missing_ok=True)
            for pattern in (f".*{PARTIAL_SUFFIX}", f"checkpoints/.*{PARTIAL_SUFFIX}"):
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
        except OSError as error:
            raise Refusal(
                f"cannot write to the run folder {self.path}: {error.strerror}"
            ) from error

    def write_runtime(self, runtime: dict[str, Any]) -> None:
        replace_text(self.runtime_path, json.dumps(_VERSION | runtime, indent=2) + "\n")

    def write_error(self, report: str) -> None:
        replace_text(self.error_path, report)

    def write_result(self, generation: int, arrays: Arrays) -> None:
        write_arrays(self.result_path, {"generation": np.array(generation), **arrays})

    def result_generation(self, whole: bool = False) -> int | None:
        """Return the result's generation if it can be read; all of it, if `whole`."""
        try:
            return int(
                read_arrays(self.result_path, None if whole else ["generation"])["generation"]
            )
        except (KeyError, Damaged):
            return None

    def matches(self, checkpoint: Checkpoint) -> bool:
        """Return whether the other files are there, whole, and of that very generation."""
        return (
            all(path.exists() for path in (self.config_path, self.runtime_path, self.metrics_path))
            and self.metrics_path.read_bytes() == checkpoint.metrics.encode()
            and self.result_generation(whole=True) == checkpoint.generation
        )

    def _inspect(self, config: dict[str, Any], resume: str, whole: bool) -> Checkpoint | None:
        if resume == "never" and (self.config_path.exists() or self.checkpoints.paths()):
            raise Refusal(f"resume=never, but {self.path} already holds a run; {_ELSEWHERE}")
        if checkpoint := self.checkpoints.load(whole):
            self._require_same(checkpoint.config, config)
            return checkpoint
        if resume == "must":
            raise Refusal(f"resume=must, but {self.path} has no checkpoint")
        if self.result_path.exists():
            raise Refusal(
                f"{self.result_path} has no checkpoint to go on from, and a new run would "
                f"overwrite it; {_ELSEWHERE}"
            )
        if self.config_path.exists():
            stored = self.read_config()
            if self.runtime_path.exists():  # It began, and was killed before its first checkpoint.
                self._require_same(stored, config)
        elif self.metrics_path.exists():
            raise Refusal(f"{self.metrics_path} belongs to something else; {_ELSEWHERE}")
        return None

    def read_config(self) -> dict[str, Any]:
        try:
            stored = yaml.safe_load(self.config_path.read_bytes())
        except yaml.YAMLError:
            stored = None
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            raise Refusal(f"{self.config_path} is damaged or not from refqd_mpi; {_ELSEWHERE}")
        check_version(self.config_path, stored.pop("format_version"))
        return stored

    def _require_same(self, stored: dict[str, Any], config: dict[str, Any]) -> None:
        # The engine, chunk size and device may be spelt "auto", so they are compared once known.
        ignored = FREE_TO_CHANGE | {"engine", "chunk_size", "device"}
        old, new = flatten(stored), flatten(config)
        changed = [key for key in new | old if key not in ignored and old.get(key) != new.get(key)]
        if parts := [key for key in changed if key.endswith(".name")]:
            changed = parts  # Another emitter differs in dozens of keys, and its name says it all.
        self.refuse_changes({key: (old.get(key), new.get(key)) for key in changed})

    def refuse_changes(self, changes: dict[str, tuple[Any, Any]]) -> None:
        """Raise a `Refusal` if there are any changes: (old, new) values by setting."""
        if changes:
            listing = "; ".join(
                f"{key.removesuffix('.name')} was {json.dumps(old)} and is now {json.dumps(new)}"
                for key, (old, new) in changes.items()
            )
            raise Refusal(
                f"{self.path} holds a run with other settings: {listing}. Use those to resume "
                f"it, or {_ELSEWHERE}"
            )

    def _take_lock(self) -> None:
        if not self.lock.acquire():
            holder = self.lock.holder() or "another process"
            raise Refusal(f"{self.path} is in use by {holder}; wait for it, or {_ELSEWHERE}")
