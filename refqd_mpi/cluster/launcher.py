"""What can be learnt about the launcher (mpirun, srun) without starting MPI."""

import contextlib
import os
import select
import sys
import time
from typing import NoReturn

import psutil

from refqd_mpi.common.errors import Exit

# Not SLURM_NTASKS: it is also set for a plain `python` inside a large allocation.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun")
"""How the names of MPI's own launchers begin."""


def _first_number(variables: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def launched_size() -> int:
    """Return how many processes the launcher says it started."""
    return 1 if _is_typed_into_a_step() else _first_number(_SIZE_VARIABLES) or 1


def launched_rank() -> int:
    """Return the rank that the launcher gave this process, or 0 without a launcher."""
    return (_first_number(_RANK_VARIABLES) or 0) if launched_size() > 1 else 0


def launcher_kind() -> str | None:
    """Return "MPICH" or "Open MPI" under their own launchers, "srun" under that, or None."""
    marks = {
        "MPI_LOCALRANKID": "MPICH",
        "OMPI_COMM_WORLD_SIZE": "Open MPI",
        "SLURM_STEP_ID": "srun",
    }
    return next((kind for variable, kind in marks.items() if variable in os.environ), None)


def has_lost_launcher() -> bool:
    """Return whether the launcher's process on this node, which reads our errors, has died."""
    errors = select.poll()
    errors.register(2, 0)
    is_broken = any(state & (select.POLLERR | select.POLLHUP) for _, state in errors.poll(0))
    return is_broken and (launched_size() > 1 or launcher_kind() in ("MPICH", "Open MPI"))


def leave_interactive_step() -> None:
    """Keep MPI from waiting for the other tasks of `srun --pty bash`, which never start it."""
    if _is_typed_into_a_step():
        for name in list(os.environ):
            if name.startswith(("PMI_", "PMIX_", "SLURM_STEP_", "SLURM_STEPID")):
                del os.environ[name]


def _is_typed_into_a_step() -> bool:
    """Return whether the shell of `srun --pty` started this process, with no launcher between."""
    variables = set(os.environ)
    if "SLURM_PTY_PORT" not in variables or {"MPI_LOCALRANKID", "OMPI_COMM_WORLD_SIZE"} & variables:
        return False
    if _first_number(("SLURM_PROCID",)):  # Only task 0 has the terminal.
        return False
    offers_mpi = bool({"PMI_RANK", "PMIX_RANK"} & variables)
    if (pid := _first_number(("SLURM_TASK_PID",))) is not None:
        with contextlib.suppress(psutil.Error):  # A container may hide it.
            task = psutil.Process(pid)
            if task.terminal() is None:  # It is of a second srun, which inherits the variable.
                return False
            return not offers_mpi or all(word.startswith("-") for word in task.cmdline()[1:])
    return not offers_mpi


def exit_as_worker() -> NoReturn:
    """Exit with 0, once MPI has ended, in such a way that the job's status is rank 0's."""
    if "MPI_LOCALRANKID" in os.environ:
        # MPICH signs off from its own mpirun in an exit handler. Without that, mpirun kills
        # rank 0 and may report 0.
        sys.exit(0)
    # Other launchers kill what remains when rank 0's status is not 0, and may then report
    # that signal instead. So be gone before it.
    os._exit(Exit.FINISHED)


def abort_launcher(status: Exit = Exit.FAILED) -> None:
    """Have MPICH's mpirun end the job with `status`, where MPI itself cannot be called.

    It would notice an exit too, but then report either that status or its own killing of the other
    ranks. Other launchers report the exit.
    """
    if "MPI_LOCALRANKID" in os.environ and (socket := _first_number(("PMI_FD",))) is not None:
        time.sleep(0.2)  # The launcher drops output that it has not yet passed on.
        with contextlib.suppress(OSError):
            os.write(socket, f"cmd=abort exitcode={status}\n".encode())
            time.sleep(1)


def terminal_width() -> int | None:
    """Return the width of the terminal that our output ends on, or None for a file or pipe.

    Under a launcher our own output tells nothing: MPICH always gives a pipe, and Open MPI
    always a pseudo-terminal. So look at where the launcher's output goes.
    """
    try:
        if _first_number(_RANK_VARIABLES[:-1]) is None:
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
        for ancestor in psutil.Process().parents():
            if ancestor.name().startswith(LAUNCHERS):
                return _width_of(os.readlink(f"/proc/{ancestor.pid}/fd/1"))
    except (OSError, ValueError, psutil.Error):
        pass
    return None


def _width_of(path: str) -> int | None:
    if not path.startswith(("/dev/pts/", "/dev/tty")):
        return None
    terminal = os.open(path, os.O_WRONLY | os.O_NOCTTY)
    try:
        return os.get_terminal_size(terminal).columns or 80
    finally:
        os.close(terminal)
