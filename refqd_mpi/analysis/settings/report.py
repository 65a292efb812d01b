"""The settings of `report`."""

from typing import Literal

from refqd_mpi.common.settings import Settings


class ReportSettings(Settings):
    """The settings of `report`, which docs/results.md explains."""

    metric: str | None = None
    """A column of metrics.csv, in place of the framework's main score."""
    against: str | None = None
    """The method that the others are tested against, in place of the task's highest median."""
    format: Literal["text", "csv", "markdown", "latex"] | None = None
    """By default it follows the ending of `out`, and is otherwise text."""
    out: str | None = None
    """A file to write, in place of printing."""
