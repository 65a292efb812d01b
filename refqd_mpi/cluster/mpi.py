"""Starts MPI, and refuses set-ups in which it would silently do the wrong thing."""

import contextlib
import warnings
from pathlib import Path
from types import ModuleType

from refqd_mpi.cluster.launcher import launched_size
from refqd_mpi.common.errors import Refusal


def start_mpi() -> ModuleType:
    """Return mpi4py's `MPI` module, initialised."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A mismatched launcher is reported below.
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Refusal(
            "no MPI library was found. Load your cluster's MPI module, or install the "
            "'mpich' extra: pip install '.[mpich]' in the project's folder"
        ) from error
    if MPI.COMM_WORLD.size == 1 and launched_size() > 1:
        library = MPI.get_vendor()[0]
        protocol = "pmix" if library == "Open MPI" else "pmi2"
        raise Refusal(
            f"the launcher started {launched_size()} processes, but each is alone in its MPI "
            f"world: it does not match the {library} library. Use the mpirun that came with "
            f"that library, or srun --mpi={protocol}"
        )
    return MPI


def unlink_mpich_segments() -> None:
    """Remove the names of MPICH's shared memory, once every rank has mapped it.

    A killed job would leave them behind, and its requeued self would then crash in MPI_Init.
    """
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if "/dev/shm/mpich_shm_" in line:
                Path(line.split()[5]).unlink(missing_ok=True)
