"""The public `table` and `plot`, which read all the runs under some folders."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pydantic

from refqd_mpi.analysis.frameworks import Analysis, qualified
from refqd_mpi.analysis.reading import groups_by_framework, write_output
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.plot import PlotSettings
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.settings import explain
from refqd_mpi.common.text import plural
from refqd_mpi.config.catalog import Catalog
from refqd_mpi.library.refusals import as_value_errors, optional
from refqd_mpi.library.run import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Place = str | os.PathLike[str] | Run | Sequence["Place"]
_NOT_SETTINGS = ("seed", "out")  # The first has a column of its own, and the second the path.


def table(*places: Place, rows: Literal["runs", "generations", "elites"] = "runs") -> Any:
    """Return a pandas `DataFrame` over the runs in and below some folders.

    Each row has its run's `task` and `method`, as `report` tells them apart, then its `seed`, its
    `path`, whether it has `finished`, and each setting in which the runs differ.

    Args:
        places: folders, `Run`s, or lists of those.
        rows: with `runs`, a row has the last value of each metric, and the scores of any studies.
            With `generations` it is a row of metrics.csv, and with `elites` one of `to_pandas`.
    """
    if rows not in ("runs", "generations", "elites"):
        raise ValueError(f"rows should be 'runs', 'generations' or 'elites', and is {rows!r}")
    pandas, frames = optional("pandas", "pandas", "table"), []
    with as_value_errors():
        root, frameworks = groups_by_framework(_folders(places), Catalog())
        found = [
            (a, group, run) for a, groups in frameworks for group in groups for run in group.runs
        ]
        varied = _varied_settings([run for *_, run in found])
        studies = Studies(root) if rows == "runs" else None
        for analysis, group, run in found:
            facts = {"task": group.task, "method": group.method, "seed": run.config["seed"]}
            facts |= {"path": str(run.path), "finished": run.is_finished}
            facts |= {key: _hashable(run.config.get(key)) for key in varied}
            if rows == "elites":
                own = Run(run).to_pandas().reset_index(drop=True)
            else:
                columns = _summary(run, analysis, studies) if studies else run.metrics
                own = pandas.DataFrame(columns).drop(columns="seed", errors="ignore")
            own = own.rename(columns={name: f"{rows}/{name}" for name in facts})
            repeated = {key: [value] * len(own) for key, value in facts.items()}
            frames.append(pandas.DataFrame(repeated).join(own))
    joined = pandas.concat(frames, ignore_index=True)
    return joined.infer_objects()


def plot(*places: Place, **settings: Any) -> dict[str, "Figure"]:
    """Return the Matplotlib figures of the command `plot`, by the names of its files.

    Args:
        places: folders, `Run`s, or lists of those.
        settings: those of the command. Nothing is written unless `out` names a folder.
    """
    from refqd_mpi.analysis.plots import figures_of_runs  # Imported late: Matplotlib is slow.

    if unknown := [name for name in settings if name not in PlotSettings.model_fields]:
        known = ", ".join(PlotSettings.model_fields)
        raise TypeError(f"plot has no setting {unknown[0]!r}, only {known}")
    plain = {k: os.fspath(x) if isinstance(x, os.PathLike) else x for k, x in settings.items()}
    try:
        chosen = PlotSettings.model_validate(plain)
    except pydantic.ValidationError as error:
        raise ValueError(explain(error)[1]) from None
    with as_value_errors():
        _, figures = figures_of_runs(_folders(places), chosen, Catalog())
        for stem, figure in figures.items() if chosen.out else ():
            picture = figure.to_bytes(chosen.format)
            write_output(anchored(chosen.out or "") / f"{stem}.{chosen.format}", picture)
    return dict(figures)


def _folders(places: Sequence[Place]) -> list[Path]:
    def paths(place: Place) -> Iterator[Path]:
        if isinstance(place, str | os.PathLike | Run):
            yield place.path if isinstance(place, Run) else Path(place).expanduser()
        else:
            yield from (path for part in place for path in paths(part))

    if not (folders := list(paths(places))):
        raise Refusal("name a run's folder, or one that holds runs, such as 'logs'")
    return folders


def _varied_settings(runs: Sequence[SavedRun]) -> list[str]:
    """One that some runs lack, such as another emitter's, counts only by the values that it has."""
    values: dict[str, set[str]] = {}
    for key, value in (pair for run in runs for pair in run.config.items()):
        values.setdefault(key, set()).add(json.dumps(value))
    return [key for key in values if len(values[key]) > 1 and key not in _NOT_SETTINGS]


def _hashable(value: Any) -> Any:
    """pandas cannot group by a list."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def _summary(run: SavedRun, analysis: Analysis, studies: Studies) -> dict[str, list[float]]:
    """Return the one value of each column. A measurement may be older than the last generation."""
    row = {}
    for name, values in run.metrics.items():
        measured = np.flatnonzero(~np.isnan(values))
        row[name] = values[measured[-1]] if len(measured) else np.nan
        if name == "reeval_coverage" and len(measured):
            row["reeval_n_iters"] = measured[-1]
    for metric in dict.fromkeys([analysis.METRIC, "coverage", "max_fitness"]):
        for score in analysis.study_scores(run, metric, studies):
            title = f"corrected {metric}" if score.title == "corrected" else score.title
            terms = ", ".join(filter(None, [score.study, plural(score.episodes, "episode")]))
            row[qualified(title, terms)] = np.nan if score.value is None else score.value
    return {name: [value] for name, value in row.items()}
