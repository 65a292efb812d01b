"""The `Analysis` of MAP-Elites with a Pareto front in each cell."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.analysis import quality_diversity
from refqd_mpi.analysis.archive_study import FrontStudy, study_workload
from refqd_mpi.analysis.frameworks import CORRECTED, MEASURED, RAW, Curve, StudyScore
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.other_task import OtherTask
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.render import Choice
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.archives.front_table import reference_note
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.policy import Policy
from refqd_mpi.results.fronts import front_rows, member_row
from refqd_mpi.results.stored import ARCHIVE, Result

log = logging.getLogger(__name__)

METRIC = "moqd_score"
METRICS = (METRIC, "coverage", "global_hypervolume")
CELLS = "hypervolume"
CHOICES = ("cell", "descriptor", "member", "weight")
BUDGET, TASK_SETTINGS = quality_diversity.BUDGET, quality_diversity.TASK_SETTINGS
TASK_ARRAYS = ("reference_point", "descriptor_bounds", "descriptor_scale")
FIGURE_CHOICES = ("cell", "descriptor")
reevaluation, reevaluation_workload = FrontStudy, study_workload


def curves(run: SavedRun, metric: str) -> Mapping[str, Curve]:
    """Return the metric's raw curve, and its re-evaluated one if it has that."""
    if metric != "nonfinite" and f"reeval_{metric}" in run.metrics and metric in run.metrics:
        raw, again = run.metrics[metric], run.metrics[f"reeval_{metric}"]
        return {RAW: Curve(raw), MEASURED: Curve(again)}
    return {metric: Curve(run.metrics[metric])} if metric in run.metrics else {}


def study_scores(run: SavedRun, metric: str, studies: Studies) -> Iterator[StudyScore]:
    """Yield the expected and the corrected scores of each study of the run's archive."""
    for study, trials in studies.of(run):
        kind, corrected = (study.repetitions, study.label), trials.corrected()
        if metric == METRIC:
            for title, value in trials.expected().items():
                yield StudyScore(title, value, *kind, is_headline=False)
        if metric in corrected:
            yield StudyScore(CORRECTED, corrected[metric], *kind)


def remark(groups: Sequence[Group], metric: str) -> None:
    """Log a warning if the reference point leaves members out of the MOQD score."""
    for run in (run for group in groups for run in group.runs if METRIC in metric):
        saved = run.arrays("reduced.npz", ["objectives", "reference_point", "objective_names"])
        point, names = (saved[name].tolist() for name in ("reference_point", "objective_names"))
        if note := reference_note(saved["objectives"], point, names):
            log.warning("%s: %s", groups[0].task, note)
            return


def cell_scores(saved: Arrays) -> Mapping[str, np.ndarray]:
    """Return the hypervolume of each cell's front, as stored and as last measured."""
    sizes, volumes = (saved[f"reeval_history_{x}"][-1] for x in ("front_sizes", "hypervolumes"))
    return {
        RAW: np.where(saved["front_sizes"], saved["hypervolumes"], -np.inf),
        MEASURED: np.where(sizes, volumes, -np.inf),
    }


def figures(
    groups: Sequence[Group], cell: int | None = None, descriptor: Sequence[float] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yield the front of one cell of each method's median seed.

    That is the given cell, the nearest to the descriptor, or the one of the largest hypervolume.
    """
    # Imported late: Matplotlib takes a second, and tables do not need it.
    from refqd_mpi.analysis.figures.cell_fronts import cell_front

    for group in groups:
        run, title = group.median(METRIC), f"{group.method} on {group.task}"
        saved = run.arrays("reduced.npz")
        if not len(saved["cells"]):
            log.warning("%s has no member, and so no front to draw", run.name)
            continue
        try:
            shown = _cell(saved, cell, descriptor)
        except Refusal as refusal:
            raise Refusal(f"{run.name}: {refusal}") from None
        name = f"front-{group.method}" + f"-cell-{shown}" * (shown is not None)
        if shown is None:
            shown = int(saved["cells"][saved["hypervolumes"][saved["cells"]].argmax()])
        yield name, cell_front(saved, shown, f"{title}, seed {run.config['seed']}")


def perform(run: SavedRun, config: Config, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    """Play the chosen member and print its objectives. Return its name and its drawn episode."""
    archive = run.arrays(ARCHIVE)
    if not len(archive["cells"]):
        raise Refusal(f"{run.path / ARCHIVE} has no member")
    assert isinstance(config, EmitterConfig)
    policy, own = config.policy(), archive["objectives"]
    if other := replay.other:
        archive = _scored_again(other, archive, policy, replay)
    chosen = _cell(archive, choice.cell, choice.descriptor)
    row = member_row(archive, chosen, choice.member, choice.weight)
    rows = front_rows(archive, cell := int(archive["cells"][row]))
    print(f"{ARCHIVE}, generation {archive['generation']}")
    stored, (played, shown) = own[row], replay.show_elite(policy, archive, row)
    earned, digits = played.fitness[0].astype(stored.dtype), 7 if stored.itemsize == 4 else 15

    def named(values: np.ndarray) -> str:
        pairs = zip(archive["objective_names"], values, strict=True)
        return ", ".join(f"{name} {value:.{digits}g}" for name, value in pairs)

    name = f"cell {cell} member {row - rows[0]}"
    place = ",".join(f"{x:.4g}" for x in played.descriptors[0])
    scores = f"{named(earned)}, descriptor [{place}], {played.steps[0]} steps"
    print(f"{name} (of 0 to {len(rows) - 1}): {scores}")
    if other:
        print(f"on the run's own task it had the objectives {stored.tolist()}")
    elif (earned != stored).any():
        cause = quality_diversity.why_scores_differ(config)
        log.warning("its stored objectives are %s: %s", named(stored), cause)
    return name, shown


def _scored_again(
    other: OtherTask, archive: Arrays, policy: Policy, replay: Replay
) -> dict[str, np.ndarray]:
    """Return the members in their places, with what they earn on another task."""
    archive, rows = other.recast(archive), np.arange(len(archive["cells"]))
    print(f"scoring {len(rows)} members on {other.label}", flush=True)
    objectives, descriptors = replay.score(policy, archive, rows)
    failed = ~np.isfinite(objectives).all(axis=1, keepdims=True)
    lowest = np.finfo(np.float32).min  # A weight of 0 would turn -inf into NaN.
    return {
        **archive,
        "objectives": np.where(failed, lowest, objectives),
        "descriptors": np.where(failed, np.inf, descriptors),
        "objective_names": np.array(other.config.task.spec.objective_names),
    }


def _cell(
    saved: Mapping[str, np.ndarray], cell: int | None, descriptor: Sequence[float] | None
) -> int | None:
    """Return the filled cell that either names, if one is given."""
    if descriptor is not None:
        return Result(saved).nearest(descriptor)
    if cell is not None:
        front_rows(saved, cell)  # It refuses an empty one.
    return cell
