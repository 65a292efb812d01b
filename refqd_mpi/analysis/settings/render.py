"""The settings of `render`."""

from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from refqd_mpi.analysis.settings.values import ArchiveName, Point
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import Count, Natural, Settings

_SUFFIXES = (".html", ".gif", ".mp4")


class Choice(Settings):
    """Which of a run's policies is meant. A framework knows only its `CHOICES`."""

    cell: Natural | None = None
    """This cell's elite, or the agent in this slot of a GA's population, in place of the best."""
    descriptor: Point | None = None
    """The elite that is nearest to this point, such as [0.2,0.8]."""
    member: Natural | None = None
    """For MOME: this place in the cell's front, from 0 at the lowest first objective."""
    generation: Natural | None = None
    """For the GA: this kept population, in place of the newest."""
    iteration: Count | None = None
    """For GPI: the kept policy of this iteration, in place of the result."""
    weight: Point | None = None
    """For GPI and MOME: the weights of the objectives, which are otherwise equal."""
    archive: ArchiveName | None = None
    """With a shared trunk: archive.npz, as by default, or measured.npz."""

    def require_among(self, choices: Sequence[str], framework: str) -> None:
        """Raise a `Refusal` for two choices that conflict, or for one that `choices` lacks."""
        given = [name for name in Choice.model_fields if getattr(self, name) is not None]
        for pair in ({"cell", "descriptor"}, {"generation", "iteration"}):
            if pair <= set(given):
                raise Refusal(f"give {' or '.join(sorted(pair))}, but not both")
        for name in given:
            if name not in choices:
                raise Refusal(f"a {framework} run takes {' or '.join(choices)}, not {name}")


class RenderSettings(Choice):
    """Which policy to show, and the file to write."""

    out: str | None = None
    """A file that ends in .html, .gif or .mp4. By default it goes into the run's figures/."""

    @model_validator(mode="after")
    def _known_ending(self) -> Self:
        if self.out is not None and not self.out.lower().endswith(_SUFFIXES):
            raise ValueError(f"out={self.out} should end in {', '.join(_SUFFIXES)}")
        return self
