"""Tells a launch that lost a rank from one that finished, was stopped or met an error."""

import signal
from collections.abc import Iterable
from typing import NamedTuple

from refqd_mpi.cluster.events import Event, Reports
from refqd_mpi.cluster.reports import list_ranks
from refqd_mpi.common.errors import Exit

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Verdict(NamedTuple):
    """How a launch has ended."""

    status: Exit
    """The exit status, unless the job is started again."""
    loss: str | None = None
    """What was lost, if the reports show it."""
    may_be_a_lost_host: bool = False
    """Whether it is a loss after all, should one of its hosts no longer answer."""


def judge(reports: Reports, launchers_status: int) -> Verdict:
    """Return the verdict on a launch. An error or a request to stop outweighs any loss."""
    if reports[Event.FAILED]:
        return Verdict(Exit.FAILED)
    if reports[Event.REFUSED]:
        return Verdict(Exit.REFUSED)
    if reports[Event.FINISHED]:
        return Verdict(Exit.FINISHED if launchers_status == 0 else Exit.FAILED)
    if reports[Event.STOPPED] or reports[Event.ASKED_TO_STOP] or _all_were_signalled(reports):
        return Verdict(Exit.STOPPED)
    if -launchers_status in _STOP_SIGNALS:
        return Verdict(Exit.STOPPED)
    if killed := reports[Event.KILLED]:
        return _lost(reports, killed, "killed")
    if not all_signed_in(reports):  # Those that cannot report may have met an error.
        passes_on = not reports[Event.STARTED] and launchers_status in tuple(Exit)
        return Verdict(Exit(launchers_status) if passes_on else Exit.FAILED, None, True)
    if reports[Event.TIMED_OUT] or reports[Event.CUT_OFF]:
        return _judge_silence(reports)
    if launchers_status == -signal.SIGKILL and len(reports[Event.STARTED]) > 1:
        return Verdict(Exit.FAILED, "the launcher was killed")
    return Verdict(Exit.FAILED, "a rank or the launcher's daemon vanished")


def all_signed_in(reports: Reports) -> bool:
    """Return whether every rank of a launch has reported its start."""
    started = reports[Event.STARTED]
    return {report.facts["size"] for report in started.values()} == {len(started)}


def ended_with_its_node(reports: Reports) -> bool:
    """Return whether a launch that the scheduler ended had lost a node.

    A scheduler that only cancels or preempts a job signals every rank.
    """
    settled = (Event.FAILED, Event.REFUSED, Event.FINISHED, Event.STOPPED)
    is_settled = any(reports[event] for event in settled)
    return all_signed_in(reports) and not (is_settled or _all_were_signalled(reports))


def _all_were_signalled(reports: Reports) -> bool:
    signalled = reports[Event.SIGNALLED].keys() | reports[Event.ASKED_TO_STOP].keys()
    return all_signed_in(reports) and signalled >= reports[Event.STARTED].keys()


def _judge_silence(reports: Reports) -> Verdict:
    """A rank that does not answer is lost, unless its supervisor saw it at work all along."""
    timeouts = reports[Event.TIMED_OUT]
    noticed = min(report.time for report in (timeouts | reports[Event.CUT_OFF]).values())

    def at_the_time(event: Event) -> list[int]:
        return [rank for rank, (time, lasts) in reports[event].items() if time + lasts > noticed]

    if frozen := at_the_time(Event.FROZEN):
        return _lost(reports, frozen, "frozen")
    # Only rank 0 calls the roll. The others can but blame it.
    blamed = timeouts[min(timeouts)].facts if timeouts else []
    silent = [rank for rank in blamed if rank not in reports[Event.CUT_OFF]]
    if silent and not at_the_time(Event.BUSY):
        return _lost(reports, silent, "unreachable")
    return Verdict(Exit.FAILED, None, may_be_a_lost_host=True)


def _lost(reports: Reports, ranks: Iterable[int], how: str) -> Verdict:
    hosts = {rank: report.facts["host"] for rank, report in reports[Event.STARTED].items()}
    lost = {rank: hosts.get(rank, "an unknown host") for rank in sorted(ranks)}
    return Verdict(Exit.FAILED, f"{list_ranks(lost)} {'was' if len(lost) == 1 else 'were'} {how}")
