"""The settings of `render`."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from refqd_mpi.analysis.settings.values import ArchiveName, Inches, Point
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.settings import AS_TUPLE, Count, Described, Natural

STRIPS = (".png", ".pdf")
_SUFFIXES = (".html", ".gif", ".mp4", *STRIPS)


class Choice(Described):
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
    """A page (.html), a video (.gif, .mp4) or a filmstrip (.png, .pdf). By default it goes into the
    run's figures/."""
    steps: Annotated[tuple[Natural, ...], AS_TUPLE] | None = None
    """The first and the last step to show, such as [100,140] for one stride."""
    frames: Annotated[Count, Field(le=100)] | None = None
    """The pictures of a filmstrip, at equal intervals. By default there are 8."""
    width: Inches | None = None
    """A filmstrip's width in inches. By default it is 7."""
    colours: Literal["limbs", "model"] = "limbs"
    """Whether a robot whose limbs look alike gets a colour for each, or keeps its model's."""

    @model_validator(mode="after")
    def _known_ending_and_steps(self) -> Self:
        if self.out is not None and not self.out.lower().endswith(_SUFFIXES):
            raise ValueError(f"out={self.out} should end in {', '.join(_SUFFIXES)}")
        if self.steps is not None and (len(self.steps) != 2 or self.steps[0] > self.steps[1]):
            raise ValueError(f"steps={list(self.steps)} should be [first,last]")
        return self

    def ending(self, task: str, has_page: bool) -> str:
        """Return the file's ending, or refuse settings that mean nothing to such a file."""
        of_strip = [name for name in ("frames", "width") if getattr(self, name)]
        of_pictures = ["steps"] * bool(self.steps) + ["colours"] * (self.colours != "limbs")
        default = ".png" if of_strip else ".html" if has_page and not of_pictures else ".gif"
        ending = f".{self.out.rpartition('.')[2].lower()}" if self.out else default
        if ending == ".html" and not has_page:
            raise Refusal(f"{task} has no interactive page; let out end in .gif, .mp4 or .png")
        if of_strip and ending not in STRIPS:
            raise Refusal(f"{of_strip[0]} is for a filmstrip; let out end in .png or .pdf")
        if of_pictures and ending == ".html":
            raise Refusal(f"{of_pictures[0]} is not for a page; let out end in .gif, .mp4 or .png")
        return ending
