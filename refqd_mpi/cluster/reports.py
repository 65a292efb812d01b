"""What the user is told when a rank fails. A report's last line can stand alone in `status`."""

import errno
import re
import signal
import socket
import traceback
from collections.abc import Mapping
from pathlib import Path

from refqd_mpi.common.errors import Failure, Refusal
from refqd_mpi.common.user_code import blame, users_line

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_XLA_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|Out of memory allocating")
_MOST_NAMED = 8


def name_of(rank: int, host: str | None = None) -> str:
    """Return how messages call a rank, which is on this host unless another is given."""
    return f"rank {rank} on {host or socket.gethostname()}"


def list_ranks(hosts: Mapping[int, str]) -> str:
    """Return how messages call these ranks, given each one's host."""
    names = ", ".join(name_of(*pair) for pair in list(hosts.items())[:_MOST_NAMED])
    return names + f" and {len(hosts) - _MOST_NAMED} more" * (len(hosts) > _MOST_NAMED)


def is_from_mpi(error: BaseException) -> bool:
    """Return whether MPI raised this error in one of this package's own calls."""
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    callers = [file for file in files if file.endswith(".py")]
    return type(error).__module__ == "mpi4py.MPI" and any(map(_calls_mpi, callers[-1:]))


def crashed_in_mpi(dump: str) -> bool:
    """Return whether the crash that `faulthandler` wrote of was in one of those calls."""
    innermost = _FRAME.search(dump.partition("Current thread")[2].partition("\n\n")[0])
    return innermost is not None and _calls_mpi(innermost[1])


def _calls_mpi(file: str) -> bool:
    return Path(file).parent == Path(__file__).parent


def report_error(error: BaseException, rank: int) -> str:
    """Return the report of an exception, with a traceback only where that helps."""
    where = name_of(rank)
    if isinstance(error, Refusal) and rank == 0:
        return f"error: {error}\n"
    if isinstance(error, Failure | Refusal):
        return f"error: {where}: {error}\n"
    if isinstance(error, SystemExit):
        return f"error: {where}: {blame(error, 'a library')}\n"
    if _is_lack_of_memory(error):
        return (
            f"error: {blame(error, where)}\n{where} ran out of memory. Raise its limit (ulimit -v "
            "or -d, or the scheduler's), or lower the sizes that typ=dry lists\n"
        )
    return f"error: {where} failed:\n{''.join(traceback.format_exception(error))}"


def report_exit(call: str, rank: int) -> str:
    """Return the report of a call that this thread is making, and that ends the process."""
    place = users_line((frame.filename, frame.lineno) for frame in traceback.extract_stack()[::-1])
    what = f"{place}: it called" if place else "a library called"
    return f"error: {name_of(rank)}: {what} {call}, which a task or an emitter must not\n"


def report_crash(number: int, dump: str, rank: int) -> str:
    """Return the report of a fatal signal, given what `faulthandler` wrote."""
    stacks = dump.partition("\nExtension modules:")[0]
    cause = f"{signal.Signals(number).name} ({signal.strsignal(number)})"
    return f"{stacks}error: {name_of(rank)} crashed with {cause}{at_line(dump)}\n"


def at_line(dump: str) -> str:
    """Return " at FILE, line N" for the user's innermost line in a dump, or else for any."""
    before, _, current = dump.partition("Current thread")
    frames = [(file, int(line)) for file, line in _FRAME.findall(f"{current}\n{before}")]
    if not frames:
        return ""
    return f" at {users_line(frames) or ', line '.join(map(str, frames[0]))}"


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, RuntimeError):
        return bool(_XLA_OUT_OF_MEMORY.search(str(error).partition("\n")[0]))
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
