"""What the command line asks of a leaderboard."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from refqd_mpi.analysis.settings.comparing import NameTable
from refqd_mpi.analysis.settings.values import Inches
from refqd_mpi.common.errors import Refusal, nearest
from refqd_mpi.common.run_settings import RunSettings
from refqd_mpi.common.settings import Count, Described, Duration, LayerSizes, Natural
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.config.words import alternatives, command_settings, split_words

_LISTS = {
    "task": "walker2d_uni",
    "emitter": "ME,PGA-ME,Ref-PGA-ME,ASCII-ME,sep-CMA-MAE,MEMES,Extract-ME",
    "seed": "1,2,3",
}
_LONGEST_LIST = 100
_PASSED_ON = ("engine", "chunk_size", "overlap")
_TUNING_SHARE = 6


class FigureSettings(Described):
    """The settings of a leaderboard's figure."""

    format: Literal["png", "pdf", "svg"] = "png"
    """The figure's kind of file."""
    names: NameTable | None = None
    """The figure's names for methods and tasks: '{ME: MAP-Elites}', or a YAML file of such."""
    titles: bool = True
    """Whether the figure has a title above it."""
    width: Inches | None = None
    """The figure's width in inches."""


class LeaderboardSettings(FigureSettings):
    """The leaderboard's own settings, which docs/leaderboard.md explains."""

    out: str = Field("leaderboard", min_length=1)
    """The folder."""
    cpu_time: Duration = 120.0
    """The budget of a run, such as 90 or 2m."""
    points: Annotated[Count, Field(le=12)] = 4
    """How often a run is corrected: at the whole budget, at half of it, and so on."""
    episodes: Count = 8
    """The fresh episodes of each elite in a correction."""
    layers: Annotated[LayerSizes, Field(min_length=1)] = (64, 64)
    """The hidden layers of every method's policy."""
    tuning: bool = True
    """Whether each method first tries its candidates."""
    tuning_time: Duration | None = None
    """The budget of each candidate, by default a sixth of `cpu_time`."""
    tuning_seed: Natural = 0
    """The candidates' seed."""
    candidates: str | None = None
    """The file of the settings to try, in place of configs/leaderboard.yaml."""
    max_time: Duration | None = None
    """Save and exit 75 after this long, by the wall clock."""
    checkpoint_time: Duration = 60.0
    """The seconds between a run's saves."""

    @property
    def budgets(self) -> list[float]:
        """The CPU seconds at which a run is corrected. Each is twice the one before."""
        return [self.cpu_time / 2**halvings for halvings in reversed(range(self.points))]

    @property
    def tuning_budget(self) -> float:
        """The CPU seconds of each candidate."""
        return self.tuning_time or self.cpu_time / _TUNING_SHARE


class Request(NamedTuple):
    """One command's tasks, emitters and seeds as typed, and the settings that its runs share."""

    settings: LeaderboardSettings
    tasks: list[str]
    emitters: list[str]
    seeds: list[int]
    shared: dict[str, str]

    @property
    def terms(self) -> dict[str, Any]:
        """What must be the same for all results in a folder, apart from the runs' own settings."""
        own = {"cpu_time", "points", "episodes", "layers", "tuning", "tuning_seed"}
        terms = self.settings.model_dump(mode="json", include=own)
        return terms | {"tuning_time": self.settings.tuning_budget}


def read_request(words: Sequence[str], catalog: Catalog) -> Request:
    """Return what the words ask for, or raise a `Refusal`."""
    texts = _LISTS | split_words(words, catalog)
    settings = command_settings(texts, LeaderboardSettings)
    tasks, emitters, typed_seeds = (_listed(key, texts[key]) for key in _LISTS)
    seeds = [command_settings({"seed": text}, RunSettings).seed for text in typed_seeds]
    if settings.tuning and settings.tuning_seed in seeds:
        raise Refusal(
            f"seed {settings.tuning_seed} is the one that methods are tuned on, so it would "
            "flatter them; leave it out, or choose another tuning_seed"
        )
    own = [*_LISTS, *LeaderboardSettings.model_fields]
    shared = {key: text for key, text in texts.items() if key not in own}
    for key in shared:
        if key == "network" or (key.startswith("network.") and key.endswith("_layer_sizes")):
            raise Refusal(f"all methods get one kind of policy; give layers=[64,64], not {key}")
        if "." not in key and key not in _PASSED_ON:
            guess = nearest(key, [*own, *_PASSED_ON])
            hint = f"Did you mean {guess}?" if guess else "docs/leaderboard.md lists those it has"
            raise Refusal(f"leaderboard has no setting {key!r}. {hint}")
    return Request(settings, tasks, emitters, list(dict.fromkeys(seeds)), shared)


def _listed(key: str, text: str) -> list[str]:
    values = alternatives(text.removeprefix("[").removesuffix("]"), _LONGEST_LIST)
    if not 0 < len(values) <= _LONGEST_LIST:
        raise Refusal(f"{key} takes from 1 to {_LONGEST_LIST} values")
    return values
