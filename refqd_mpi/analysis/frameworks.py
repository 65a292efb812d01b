"""What `report` and `plot` need to know of a framework.

A framework's settings class names a module in `analysis`, which has these attributes. So a new
framework gets its tables and figures with no change to either command.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.saved import SavedRun


class Analysis(Protocol):
    METRIC: str
    """The column of metrics.csv that sums up a run."""

    def columns(self, metric: str) -> Mapping[str, str]:
        """Return the columns that report a metric, by their titles."""

    def study_scores(self, run: SavedRun, metric: str, studies: Any) -> Mapping[str, float]:
        """Return further versions of the metric, by their titles."""

    def figures(self, groups: Sequence[Group], studies: Any) -> Iterator[tuple[str, Any]]:
        """Yield its own Matplotlib figures of one task's groups, each with a name."""
