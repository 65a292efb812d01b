"""The settings of `plot`."""

from collections.abc import Sequence
from typing import Any, Literal

from refqd_mpi.analysis.settings.comparing import Comparing
from refqd_mpi.analysis.settings.values import Inches, Point
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Natural


class PlotSettings(Comparing):
    """The settings of `plot`, which docs/results.md explains."""

    x: Literal["n_evals", "n_steps", "total_num_env_steps", "n_iters", "total_time"] | None = None
    """The column that the curves run along, in place of the framework's budget."""
    titles: bool = True
    """Whether each figure has a title above it."""
    width: Inches | None = None
    """The figures' width in inches. Their type stays at 8 points."""
    format: Literal["png", "pdf", "svg"] = "png"
    """The kind of file."""
    out: str | None = None
    """The folder for the figures. By default it is figures/, in the folder that holds the runs."""
    cell: Natural | None = None
    """For MOME: the cell whose front is drawn, in place of that of the largest hypervolume."""
    descriptor: Point | None = None
    """For MOME: draw the front of the member that is nearest to this point."""

    def choice(self, analyses: Sequence[Any]) -> dict[str, Any]:
        """Return the settings that choose a front, or refuse them if no analysis has one."""
        choice = self.model_dump(include={"cell", "descriptor"}, exclude_none=True)
        if len(choice) > 1:
            raise Refusal("give cell or descriptor, but not both")
        for name in choice:
            if not any(name in analysis.FIGURE_CHOICES for analysis in analyses):
                raise Refusal(
                    f"{name} chooses the front to draw, and no run here has fronts in cells"
                )
        return choice
