"""Starts a job again after it has lost a rank or a node, and after nothing else."""

import contextlib
import hashlib
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pydantic

from refqd_mpi.cluster.events import Event, Events, Reports
from refqd_mpi.cluster.hosts import Hosts
from refqd_mpi.cluster.launch import Launch, probe
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.cluster.verdict import all_signed_in, ended_with_its_node, judge
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored, start_folder
from refqd_mpi.common.settings import Described, Duration, Natural
from refqd_mpi.common.text import plural
from refqd_mpi.run.lock import LOCK_NAME, WriterLock
from refqd_mpi.run.restarts import Loss, record_losses

DEFAULT_RESTARTS = 3
_TIME_FOR_A_SIGNAL = 1.0
"""A scheduler that cancels a job may reach its ranks sooner than this process."""


class RetrySettings(Described):
    """The settings of `retry`."""

    restarts: Natural = DEFAULT_RESTARTS
    """The most restarts. One more loss gives status 1."""
    patience: Duration = 120.0
    """How long to wait for a launcher to end, for a host to answer, and for the run's lock."""
    scratch: str = pydantic.Field(".", min_length=1)
    """A folder that all nodes can write to. The ranks report there how they ended."""


class Retry:
    """One launch command, run until it ends for another reason than a loss.

    Each launch has a numbered folder for its ranks' events, in one temporary folder. That outlasts
    a SLURM job that loses its node, so that the requeued job goes on counting.
    """

    def __init__(
        self, command: Sequence[str], settings: RetrySettings, signals: StopSignals
    ) -> None:
        self._command, self._settings, self._signals = list(command), settings, signals
        self._began = time.monotonic()
        self._launch: Launch | None = None
        self._launches = 0
        self._ranks: Counter[str] = Counter()  # By host, in the last launch that began whole.
        self._hosts: Hosts | None = None
        self._remaining: list[str] | None = None  # The hosts to use, once some are left out.
        self._unrecorded: list[Loss] = []  # Those that came before any run folder did.
        self._folder: Path

    def was_signalled(self) -> bool:
        """Return whether a signal has asked this process to stop."""
        return self._signals.received

    def run(self) -> Exit:
        """Run the command, and return the job's exit status."""
        # The job has a session of its own, so a closing terminal would leave it running.
        hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
        self._signals.install(*[signal.SIGHUP] * hangs_up)
        self._folder, is_kept = self._find_folder(), False
        self._signals.before_exit = self._abandon
        try:
            status = self._after_a_requeue()
            while status is None:
                status = Exit.STOPPED if self.was_signalled() else self._launch_once()
            if status == Exit.STOPPED and "SLURM_JOB_ID" in os.environ and self._launch:
                is_kept = ended_with_its_node(self._launch.events.read())
            self._record()
            return status
        except BaseException:
            if self._launch:
                self._launch.end()
            raise
        finally:
            if not is_kept:
                shutil.rmtree(self._folder, ignore_errors=True)

    def _find_folder(self) -> Path:
        """Return a new temporary folder, or the one that this SLURM job has left behind."""
        scratch = anchored(self._settings.scratch)
        job = repr([os.environ.get("SLURM_JOB_ID"), *self._command])
        prefix = f".retry-{hashlib.sha256(job.encode()).hexdigest()[:8]}-"
        try:
            left = scratch.glob(f"{prefix}*") if "SLURM_RESTART_COUNT" in os.environ else ()
            return Path(next(iter(left), None) or tempfile.mkdtemp(prefix=prefix, dir=scratch))
        except OSError as error:
            raise Refusal(
                f"cannot write to {scratch}: {error.strerror}. Name a folder that all nodes "
                "share with scratch="
            ) from None

    def _after_a_requeue(self) -> Exit | None:
        """Count the loss for which SLURM has requeued this job, if it has."""
        earlier = list(self._folder.iterdir())
        reports = Events(self._folder / str(len(earlier))).read()
        if not ended_with_its_node(reports):
            for folder in earlier:
                shutil.rmtree(folder)
            return None
        self._launches = len(earlier)
        ranks = _size(reports)
        whole = _size(Events(self._folder / "1").read()) or ranks  # The job has new nodes.
        return self._recover("the job lost a node, and SLURM requeued it", ranks, whole)

    def _launch_once(self) -> Exit | None:
        """Return the job's status, or None if it is to be started again."""
        self._launches += 1
        (folder := self._folder / str(self._launches)).mkdir()
        command = self._command
        if self._hosts and self._remaining:
            command = self._hosts.command(self._remaining, self._ranks.total(), folder)
        self._launch = launch = Launch(command, folder, time.monotonic() - self._began)
        reports, status = launch.wait(self.was_signalled, self._settings.patience)
        verdict = judge(reports, status)
        if not (verdict.loss or verdict.may_be_a_lost_host):
            return verdict.status
        launch.end()
        self._learn_hosts(reports)
        ranks = self._ranks.total() or _size(reports)
        time.sleep(_TIME_FOR_A_SIGNAL if ranks else 0)
        gone = self._leave_out_lost_hosts(folder)
        if self.was_signalled():
            return Exit.STOPPED
        if gone:
            cause = f"no answer from {', '.join(gone)}"
            return self._recover(cause, ranks, self._ranks.total(), gone)
        if verdict.loss:
            return self._recover(verdict.loss, ranks, ranks)
        if verdict.status == Exit.FAILED and not all_signed_in(reports):
            _say(
                f"note: not every rank reported to {self._folder.parent}, so a loss cannot be told "
                "from an error. If they did start, give scratch= a folder that all nodes share"
            )
        return verdict.status

    def _learn_hosts(self, reports: Reports) -> None:
        if all_signed_in(reports):
            started = [report.facts for _, report in sorted(reports[Event.STARTED].items())]
            self._ranks = Counter(facts["host"] for facts in started)
            self._hosts = self._hosts or Hosts(
                self._command, started[0]["launcher"], self._ranks, start_folder()
            )

    def _leave_out_lost_hosts(self, folder: Path) -> list[str]:
        """Return the hosts that no longer answer. If none does, the probes are at fault."""
        here = {os.uname().nodename, os.environ.get("SLURMD_NODENAME")}
        if self._hosts is None or here.issuperset(self._ranks):
            return []
        names = self._remaining or self._hosts.names
        answers = probe(self._hosts, names, folder, self.was_signalled, self._settings.patience)
        if not answers or len(answers) == len(names):
            return []
        ranks = Counter({host: self._ranks[host] for host in answers.values()})
        self._ranks = +ranks or Counter(answers.values())  # Only spare hosts may be left.
        self._remaining = [name for name in names if name in answers]
        return [name for name in names if name not in answers]

    def _recover(self, cause: str, ranks: int, left: int, gone: Sequence[str] = ()) -> Exit | None:
        """Record a loss. Return None if the job can be started again, and its status if not."""
        most, obstacle = self._settings.restarts, None
        if self._launches > most:
            obstacle = f"restarts={most} allows no {'more' if most else 'restart'}"
        elif holder := self._wait_for_the_lock():
            obstacle = f"{holder} still holds the run's lock"
        goes_on = not (obstacle or self.was_signalled())
        after = left if goes_on else None
        now = time.strftime("%Y-%m-%dT%H:%M:%S%z")
        self._unrecorded.append(Loss(now, cause, ranks, list(gone), after))
        self._record()
        if after:
            _say(f"note: {cause}; restart {self._launches} of {most}, on {plural(after, 'rank')}")
            return None
        if self.was_signalled():
            return Exit.STOPPED
        _say(f"error: {cause}, and {obstacle}. The same command goes on from the last checkpoint")
        return Exit.FAILED

    def _run_folder(self) -> Path | None:
        """Return the run folder that the job has claimed last."""
        launches = (Events(self._folder / str(n)) for n in range(self._launches, 0, -1))
        return next((Path(claims[-1]) for each in launches if (claims := each.claims())), None)

    def _wait_for_the_lock(self) -> str | None:
        """Return who still holds it. A file server frees a dead node's locks only after a while.

        The lock is never broken, since its holder may be only out of reach, and go on writing.
        """
        if (folder := self._run_folder()) is None:
            return None
        lock, deadline = WriterLock(folder / LOCK_NAME), time.monotonic() + self._settings.patience
        while (holder := lock.holder()) and time.monotonic() < deadline:
            if self.was_signalled():
                break
            time.sleep(0.2)
        return holder

    def _record(self) -> None:
        if self._unrecorded and (folder := self._run_folder()):
            try:
                record_losses(folder, self._unrecorded)
                self._unrecorded = []
            except OSError as error:
                _say(f"note: cannot record the loss in {folder}: {error.strerror}")

    def _abandon(self) -> None:
        """End the job without saving, as a second Ctrl-C asks."""
        if self._launch:
            self._launch.end()
        shutil.rmtree(self._folder, ignore_errors=True)


def _size(reports: Reports) -> int:
    return max((report.facts["size"] for report in reports[Event.STARTED].values()), default=0)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have closed.
        print(line, file=sys.stderr, flush=True)
