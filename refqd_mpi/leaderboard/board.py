"""A leaderboard's folder: what it compares, on which terms, and what has been finished."""

import contextlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import replace_text
from refqd_mpi.common.storage import FORMAT_VERSION, check_version
from refqd_mpi.leaderboard.methods import Pairing
from refqd_mpi.leaderboard.settings import Request
from refqd_mpi.leaderboard.timed import Account
from refqd_mpi.run.folder import RunFolder
from refqd_mpi.run.lock import LOCK_NAME, WriterLock
from refqd_mpi.tasks.identity import Fingerprint, differ

log = logging.getLogger(__name__)
_POINTS = "points.json"
_STAGES = ("runs", "tuning")


class Entry(NamedTuple):
    """One run of a leaderboard."""

    task: str
    emitter: str
    seed: int
    tried: int | None = None
    """In a tuning run, the number of its candidate, from 1."""

    def __str__(self) -> str:
        which = f"tuning candidate {self.tried}" if self.tried else f"seed {self.seed}"
        return f"{self.emitter} on {self.task}, {which}"


class Board:
    """Reads and extends board.json. Several processes may have the same folder open.

    Attributes:
        facts: the file's contents, as last read. docs/leaderboard.md describes them.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.facts_path = path, path / "board.json"
        self.facts: dict[str, Any] = {}

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Enclose a brief change to the newest `facts`, and keep other processes out."""
        lock = WriterLock(self.path / LOCK_NAME)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            while not lock.acquire():
                log.warning("waiting for another process in %s", self.path, extra={"once": True})
            self.read()
            yield
        except OSError as error:
            raise Refusal(f"cannot write to {self.path}: {error.strerror or error}") from None
        finally:
            lock.release()

    def read(self) -> None:
        """Bring the `facts` up to date."""
        self.facts = _read(self.facts_path, ("terms", "seeds", "tasks", "methods")) or {}
        if not self.facts and any(any(self.path.glob(f"{s}/**/{_POINTS}")) for s in _STAGES):
            raise Refusal(f"{self.path} has results but no board.json; choose another out")

    def enter(
        self,
        request: Request,
        pairings: Sequence[Pairing],
        fingerprints: Mapping[str, Fingerprint | None],
    ) -> None:
        """Add a command's tasks, methods and seeds, or refuse those that would not compare."""
        with self.locked():
            new: dict[str, Any] = {"terms": request.terms, "seeds": [], "tasks": {}, "methods": {}}
            facts = self.facts = self.facts or new
            self._require_same(facts["terms"], request.terms, "")
            facts["seeds"] = list(dict.fromkeys([*facts["seeds"], *request.seeds]))
            for pairing in pairings:
                self._enter(pairing, fingerprints.get(pairing.task.name))
            _write(self.facts_path, facts)

    def require_settings(self, task: str, common: Mapping[str, Any]) -> None:
        """Refuse a run on a task that was entered with other settings."""
        self._require_same(self.facts["tasks"][task]["settings"], common, f" for {task}")

    def tuning_runs(self, emitter: str) -> list[Entry]:
        """Return the runs in which a method's candidates are tried. One candidate needs none."""
        method, seed = self.facts["methods"][emitter], self.facts["terms"]["tuning_seed"]
        count = len(method["candidates"]) if method["tuned_on"] else 0
        return [Entry(method["tuned_on"], emitter, seed, n + 1) for n in range(count * (count > 1))]

    def candidate(self, entry: Entry) -> tuple[int, str] | None:
        """Return the number and the words of a run's candidate, or None until tuning has chosen."""
        method = self.facts["methods"][entry.emitter]
        number = entry.tried or method["chosen"]
        return number and (number, method["candidates"][number - 1])

    def choose(self, emitter: str) -> None:
        """Once all of a method's candidates have been tried, settle for good on the best."""
        if self.facts["methods"][emitter]["chosen"]:
            return
        accounts = [self.account(entry) for entry in self.tuning_runs(emitter)]
        points = [account.points[-1] for account in accounts if account]
        # One that ended no generation scores 0, which would beat negative scores.
        scores = [(point["generation"] is not None, point["qd_score"]) for point in points]
        if len(scores) == len(accounts):
            with self.locked():
                method = self.facts["methods"][emitter]
                best = scores.index(max(scores)) if scores else 0
                method["chosen"] = method["chosen"] or best + 1
                _write(self.facts_path, self.facts)

    def folder(self, entry: Entry) -> RunFolder:
        """Return a run's folder."""
        parts = ("runs", entry.task, entry.emitter, str(entry.seed))
        if entry.tried:
            parts = ("tuning", entry.task, entry.emitter, str(entry.tried))
        return RunFolder(self.path.joinpath(*parts), MapElites.result_name)

    def account(self, entry: Entry) -> Account | None:
        """Return what a run has reached, or None if it has not finished."""
        stored = _read(self.folder(entry).path / _POINTS, Account._fields)
        return Account(*(stored[name] for name in Account._fields)) if stored else None

    def finish(self, entry: Entry, account: Account) -> None:
        """Store a run's account, then delete the large files, which are of earlier generations."""
        folder = self.folder(entry)
        _write(folder.path / _POINTS, account._asdict())
        folder.result_path.unlink(missing_ok=True)
        folder.reduced_path.unlink(missing_ok=True)
        shutil.rmtree(folder.path / "checkpoints", ignore_errors=True)

    def _enter(self, pairing: Pairing, fingerprint: Fingerprint | None) -> None:
        name, emitter = pairing.task.name, pairing.emitter
        blank: dict[str, Any] = {"settings": {}, "fingerprint": None, "methods": {}, "skipped": {}}
        task = self.facts["tasks"].setdefault(name, blank)
        method = self.facts["methods"].setdefault(
            emitter, {"candidates": pairing.candidates, "tuned_on": None, "chosen": None}
        )
        if pairing.obstacle:
            task["skipped"][emitter] = pairing.obstacle
            return
        task["skipped"].pop(emitter, None)
        if differ(task["fingerprint"], fingerprint):
            raise Refusal(
                f"{name} computes something else than it did for the results in {self.path}; "
                "choose another out"
            )
        task["fingerprint"] = task["fingerprint"] or fingerprint
        own = task["methods"].setdefault(emitter, {})
        self._require_same(task["settings"], pairing.common, f" for {emitter} on {name}")
        self._require_same(own, pairing.own, f" for {emitter} on {name}")
        self._require_same(method, {"candidates": pairing.candidates}, f" for {emitter}")
        method["tuned_on"] = method["tuned_on"] or name

    def _require_same(self, old: dict[str, Any], new: Mapping[str, Any], where: str) -> None:
        """Refuse a changed value. `old` gains what it lacks, such as a later release's settings."""
        changes = [
            f"{key} was {json.dumps(old[key])} and is now {json.dumps(value)}"
            for key, value in new.items()
            if old.setdefault(key, value) != value
        ]
        if changes:
            raise Refusal(
                f"{self.path} holds a leaderboard with other settings{where}: "
                f"{'; '.join(changes)}. Use those, or choose another out"
            )


def _write(path: Path, contents: Mapping[str, Any]) -> None:
    replace_text(path, json.dumps({"format_version": FORMAT_VERSION, **contents}, indent=1) + "\n")


def _read(path: Path, needed: Sequence[str]) -> dict[str, Any] | None:
    try:
        stored = json.loads(path.read_bytes())
        check_version(path, stored["format_version"])
        return {name: stored[name] for name in needed}
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Refusal(f"cannot read {path} ({error!r}); restore or delete it") from None
