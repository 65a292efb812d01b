"""Starts MPI, and refuses set-ups in which it would crash or silently do the wrong thing."""

import atexit
import contextlib
import os
import warnings
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType

from refqd_mpi.cluster import without_mpi
from refqd_mpi.cluster.launcher import launched_size, leave_interactive_step
from refqd_mpi.cluster.watch import exit_if_stuck
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT


def load_mpi() -> ModuleType:
    """Return mpi4py's `MPI` module, without initialising it."""
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # A mismatched launcher gets a message of our own.
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise Refusal(
            "no MPI library was found. Load your cluster's MPI module, or install the "
            "'mpich' extra: pip install 'refqd_mpi[mpich]'"
        ) from error
    return MPI


def start_mpi(for_library: bool = False) -> ModuleType:
    """Return mpi4py's `MPI` module, initialised. `for_library` allows calls from any thread."""
    mpi = load_mpi()
    if not mpi.Is_initialized():
        leave_interactive_step()
        if _cannot_meet_the_launcher(mpi):
            raise _mismatch(mpi)
        with exit_if_stuck(DEFAULT_TIMEOUT):  # It waits for ranks that may never come.
            mpi.Init_thread(mpi.THREAD_SERIALIZED if for_library else mpi.THREAD_FUNNELED)
        if for_library or mpi.COMM_WORLD.size == 1:
            atexit.register(lambda: mpi.Is_finalized() or mpi.Finalize())
    if mpi.COMM_WORLD.size == 1 and launched_size() > 1:
        raise _mismatch(mpi)
    return mpi


def start_any_mpi() -> ModuleType:
    """As `start_mpi`, but a lone process that finds no library gets what one rank needs of it."""
    if launched_size() == 1:
        try:
            load_mpi()
        except Refusal:
            return without_mpi
    return start_mpi()


def srun_protocol() -> str:
    """Return the value of `srun --mpi=` that suits the library."""
    return "pmix" if load_mpi().get_vendor()[0] == "Open MPI" else "pmi2"


def _cannot_meet_the_launcher(mpi: ModuleType) -> bool:
    """Return whether library and launcher differ in a way that is fatal inside MPI_Init."""
    library, version = mpi.get_vendor()
    offers_pmix = "PMIX_RANK" in os.environ
    if library == "Open MPI":
        return bool(version >= (5,) and launched_size() > 1 and not offers_pmix)
    only_pmix = offers_pmix and not {"PMI_FD", "PMI_PORT"} & set(os.environ)
    # A site's own MPICH may speak PMIx. The wheel does not.
    return only_pmix and library == "MPICH" and any(distributions(name="mpich"))


def _mismatch(mpi: ModuleType) -> Refusal:
    return Refusal(
        f"the launcher does not match the {mpi.get_vendor()[0]} library, so each of its "
        f"{launched_size()} processes would be alone in its MPI world. Use the mpirun that came "
        f"with that library, or srun --mpi={srun_protocol()}"
    )


def unlink_mpich_segments() -> None:
    """Remove the names of MPICH's shared memory, once every rank has mapped it.

    A killed job would leave them behind, and its requeued self would then crash in MPI_Init.
    """
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            if "/dev/shm/mpich_shm_" in line:
                Path(line.split()[5]).unlink(missing_ok=True)
