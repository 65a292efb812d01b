"""A run's folder: who may write to it, and whether a run in it may go on."""

import errno
import fcntl
import json
import logging
import os
import socket
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import yaml

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import PARTIAL_SUFFIX, replace_text
from refqd_mpi.common.trees import Arrays
from refqd_mpi.run.checkpoints import Checkpoint, Checkpoints
from refqd_mpi.run.settings import FREE_TO_CHANGE, flatten
from refqd_mpi.run.storage import FORMAT_VERSION, Damaged, check_version, read_arrays, write_arrays

log = logging.getLogger(__name__)
_ELSEWHERE = "choose another out, or another name with run="


class RunFolder:
    def __init__(self, path: Path, result_name: str) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics_path = path / "metrics.csv"
        self.result_path = path / result_name
        self._config_path = path / "cfg.yaml"
        self._lock_path = path / ".lock"
        self._lock: TextIO | None = None

    def inspect(self, config: dict[str, Any], resume: str) -> Checkpoint | None:
        """Return where to go on from, or None for a new start. Writes nothing.

        Raises:
            Refusal: if running `config` here would lose or mix results.
        """
        try:
            if self._lock_path.exists():
                self._take_lock()
            return self._inspect(config, resume)
        except OSError as error:
            raise Refusal(f"cannot use the run folder {self.path}: {error.strerror}") from error

    def claim(self) -> None:
        """Become the folder's only writer, creating it if need be."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._take_lock()
            assert self._lock is not None
            self._lock.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", file=self._lock, flush=True)
            for pattern in (f".*{PARTIAL_SUFFIX}", f"checkpoints/.*{PARTIAL_SUFFIX}"):
                for leftover in self.path.glob(pattern):
                    leftover.unlink()
        except OSError as error:
            raise Refusal(
                f"cannot write to the run folder {self.path}: {error.strerror}"
            ) from error

    def release(self) -> None:
        if self._lock is not None:
            self._lock.close()
            self._lock = None

    def describe_run(self, config: dict[str, Any], runtime: dict[str, Any]) -> None:
        version = {"format_version": FORMAT_VERSION}
        text = yaml.safe_dump(version | config, sort_keys=False, allow_unicode=True)
        replace_text(self._config_path, text)
        replace_text(self.path / "runtime_env.json", json.dumps(version | runtime, indent=2) + "\n")

    def write_result(self, generation: int, arrays: Arrays) -> None:
        write_arrays(self.result_path, {"generation": np.array(generation), **arrays})

    def matches(self, checkpoint: Checkpoint) -> bool:
        """Return whether the other files are there, whole, and of that very generation."""
        try:
            metrics = self.metrics_path.read_bytes()
            generation = int(read_arrays(self.result_path)["generation"])
        except (OSError, KeyError, Damaged):
            return False
        current = generation == checkpoint.generation and metrics == checkpoint.metrics.encode()
        return current and self._config_path.exists()

    def _inspect(self, config: dict[str, Any], resume: str) -> Checkpoint | None:
        if resume == "never" and (self._config_path.exists() or self.checkpoints.paths()):
            raise Refusal(f"resume=never, but {self.path} already holds a run; {_ELSEWHERE}")
        if checkpoint := self.checkpoints.load():
            self._require_same(checkpoint.config, config)
            return checkpoint
        if resume == "must":
            raise Refusal(f"resume=must, but {self.path} has no checkpoint")
        if self.result_path.exists():
            raise Refusal(
                f"{self.result_path} has no checkpoint to go on from, and a new run would "
                f"overwrite it; {_ELSEWHERE}"
            )
        if self._config_path.exists():  # A run that was killed before its first checkpoint.
            self._require_same(self._read_config(), config)
        elif self.metrics_path.exists():
            raise Refusal(f"{self.metrics_path} belongs to something else; {_ELSEWHERE}")
        return None

    def _read_config(self) -> dict[str, Any]:
        try:
            stored = yaml.safe_load(self._config_path.read_bytes())
        except yaml.YAMLError:
            stored = None
        if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
            raise Refusal(f"{self._config_path} is damaged or not from refqd_mpi; {_ELSEWHERE}")
        check_version(self._config_path, stored.pop("format_version"))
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
        """Hold a lock that the system itself releases when this process dies."""
        if self._lock is not None:
            return
        self._lock = self._lock_path.open("a+", encoding="utf-8", errors="replace")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                log.warning(
                    "%s has no file locks, so a second writer would go unnoticed", self.path
                )
                return
            self._lock.seek(0)
            holder = self._lock.read().strip() or "another process"
            self.release()
            raise Refusal(
                f"{self.path} is in use by {holder}; wait for it, or {_ELSEWHERE}"
            ) from None
