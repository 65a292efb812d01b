"""The settings of `sweep`, apart from the command so that `--help` need not wait for JAX."""

from pydantic import Field

from refqd_mpi.common.settings import Count, Described, Natural
from refqd_mpi.run.retry import DEFAULT_RESTARTS


class SweepSettings(Described):
    """The settings of the sweep itself, as opposed to those of its runs."""

    out: str = Field("logs", min_length=1)
    """The folder that holds the runs."""
    slurm: str | None = None
    """A site's YAML file. The runs are then submitted as a job array, and not run here in turn."""
    ranks: Count | None = None
    """MPI ranks for each run. The default is 1, or the site's."""
    restarts: Natural = DEFAULT_RESTARTS
    """How often each run is started again after losing a rank or a node."""
    dry_run: bool = False
    """Print the script or the commands, and write nothing."""
