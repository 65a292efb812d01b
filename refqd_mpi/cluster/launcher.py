"""What can be learnt about the launcher (mpirun, srun) without starting MPI."""

import os
import sys
from typing import NoReturn

import psutil

# Not SLURM_NTASKS: it is also set for a plain `python` inside a large allocation.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "SLURM_PROCID")
_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun")


def _first_number(variables: tuple[str, ...]) -> int | None:
    values = (os.environ.get(name, "") for name in variables)
    return next((int(value) for value in values if value.isdecimal()), None)


def launched_size() -> int:
    """Return how many processes the launcher says it started."""
    return _first_number(_SIZE_VARIABLES) or 1


def launched_rank() -> int:
    return (_first_number(_RANK_VARIABLES) or 0) if launched_size() > 1 else 0


def exit_as_worker() -> NoReturn:
    """Exit with 0, once MPI has ended, in such a way that the job's status is rank 0's."""
    if "MPI_LOCALRANKID" in os.environ:
        # MPICH signs off from its own mpirun in an exit handler. Without that, mpirun kills
        # rank 0 and may report 0.
        sys.exit(0)
    # Other launchers kill what remains when rank 0's status is not 0, and may then report
    # that signal instead. So be gone before it.
    os._exit(0)


def terminal_width() -> int | None:
    """Return the width of the terminal that our output ends on, or None for a file or pipe.

    Under a launcher our own output tells nothing: MPICH always gives a pipe, and Open MPI
    always a pseudo-terminal. So look at where the launcher's output goes.
    """
    try:
        if _first_number(_RANK_VARIABLES[:-1]) is None:
            return os.get_terminal_size(sys.stdout.fileno()).columns or 80
        for ancestor in psutil.Process().parents():
            if ancestor.name().startswith(_LAUNCHERS):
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
