"""The launcher for jobs on this machine."""

import os
import shutil
import sys

from refqd_mpi.common.errors import Refusal


def local_launcher(ranks: int) -> list[str]:
    """Return the words that start a command on so many ranks here. One rank needs none."""
    if ranks == 1:
        return []
    # A wheel's launcher lies beside Python, and matches the library that mpi4py loads.
    for path in (os.path.dirname(sys.executable), None):
        if found := shutil.which("mpirun", path=path) or shutil.which("mpiexec", path=path):
            # Intel's mpirun is a shell script that dies of USR1, and leaves its ranks running.
            return [shutil.which("mpiexec", path=os.path.dirname(found)) or found, "-n", str(ranks)]
    raise Refusal(f"ranks={ranks} needs mpiexec: load an MPI or install the 'mpich' extra")
