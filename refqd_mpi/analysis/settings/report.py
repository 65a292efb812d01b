"""The settings of `report`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from refqd_mpi.analysis.settings.comparing import Comparing

_BY_SUFFIX = {".csv": "csv", ".md": "markdown", ".tex": "latex"}


class ReportSettings(Comparing):
    """The settings of `report`, which docs/results.md explains."""

    against: str | None = None
    """The method that the others are tested against, in place of the task's highest median."""
    format: Literal["text", "csv", "markdown", "latex", "booktabs"] | None = None
    """By default it follows the ending of `out`, and is otherwise text."""
    out: str | None = None
    """A file to write, in place of printing."""

    @model_validator(mode="after")
    def _csv_has_every_score(self) -> Self:
        if self.score and self.form == "csv":
            raise ValueError("a CSV has every version of a score; leave out score")
        return self

    @property
    def is_summary(self) -> bool:
        """Whether it asks for a column for each metric, and not for all that is known of one."""
        return self.format == "booktabs" or len(self.metric or ()) > 1 or bool(self.score)

    @property
    def form(self) -> str:
        """The format to write."""
        by_suffix = _BY_SUFFIX.get(Path(self.out or "").suffix.lower(), "text")
        return self.format or (
            "booktabs" if by_suffix == "latex" and self.is_summary else by_suffix
        )
