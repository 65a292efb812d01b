"""The `Analysis` of GPI-PD and GPI-LS."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.gpi import fronts
from refqd_mpi.algorithms.gpi.scoring import discounted
from refqd_mpi.analysis.frameworks import Curve, StudyScore
from refqd_mpi.analysis.front_tests import FrontTests, finished_tests, workload_of_tests
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.iterations import policy_file
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.samples import shared_episodes
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.reeval import ReevalSettings
from refqd_mpi.analysis.settings.render import Choice
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.text import plural
from refqd_mpi.results.stored import FRONT, Result
from refqd_mpi.rollout.stepper import AgentBatch

log = logging.getLogger(__name__)

METRIC = "expected_utility"
METRICS = (METRIC,)
CELLS = ""
CHOICES = ("weight", "iteration")
FIGURE_CHOICES = ()
BUDGET = ("n_steps", "environment steps")
TASK_SETTINGS = (
    "framework.gamma",
    "framework.ref_point",
    "framework.num_eval_weights_for_front",
    "framework.num_eval_episodes_for_front",
    "framework.num_eval_weights_for_eval",
)
TASK_ARRAYS = ("true_front",)
reevaluation_workload = workload_of_tests


def curves(run: SavedRun, metric: str) -> Mapping[str, Curve]:
    """Return the metric's curves, also for the kept best policy if the run keeps one."""
    found = {name: Curve(run.metrics[name]) for name in _names(metric) if name in run.metrics}
    if run.config.get("framework.keep_best"):
        rows = _kept_rows(run)
        for name in [name for name in found if name in fronts.METRICS]:
            kept = np.where(rows < 0, np.nan, run.metrics[name][rows])
            found[f"{name} (kept best)"] = Curve(kept)
    return found


def study_scores(run: SavedRun, metric: str, studies: Any) -> Iterator[StudyScore]:
    """Yield the metrics of the front from each finished re-evaluation."""
    for episodes, tested in finished_tests(run).items():
        for name in _names(metric):
            if name in fronts.METRICS and not np.isnan(tested[name]):
                yield StudyScore(f"re-evaluated {name}", float(tested[name]), episodes)


def remark(groups: Sequence[Group], metric: str) -> None:
    """Its scores need no warning."""


def figures(groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
    """Yield the median seeds' fronts, and their models' predictions."""
    # Imported late: Matplotlib takes a second, and tables do not need it.
    from refqd_mpi.analysis.figures.fronts import front_figure
    from refqd_mpi.analysis.figures.predictions import prediction_figure

    task, measured, tested = groups[0].task, {}, {}
    tests = {run: finished_tests(run) for group in groups for run in group.runs}
    episodes = shared_episodes(groups, {run: set(tests[run]) for run in tests}, "study")
    for group in groups:
        run = _median_run(group.runs)
        saved, name = run.arrays(FRONT), f"{group.method}, seed {run.config['seed']}"
        which = "kept best" if run.config.get("framework.keep_best") else "last"
        measured[f"{name}, {which} (step {int(saved['n_steps']):,})"] = saved["front"]
        if count := episodes.get(group.method):
            tested[f"{name}, {plural(count, 'episode')}"] = tests[run][count]["front"]
        if "model_real" in saved:
            yield f"model-{group.method}", prediction_figure(f"{task}, {name}", saved)
        elif run.config["framework.dyna"]:
            log.warning(
                "%s has saved no predictions of its model yet; extend it for those", run.name
            )
    title = f"{task}: the median seed's front"
    yield "front", front_figure(title, measured, saved["true_front"])
    if tested:
        yield "front-reeval", front_figure(f"{title},\nre-evaluated", tested, saved["true_front"])


def reevaluation(
    runs: Sequence[SavedRun], folder: Path, asked: ReevalSettings
) -> FrontTests | None:
    """A question for another framework's runs in the same folder leaves these out."""
    try:
        asked.require_only(("episodes",), runs[0])
    except Refusal as reason:
        log.warning("%s, so those are left out", reason)
        return None
    return FrontTests(runs, asked.episodes)


def perform(run: SavedRun, config: Config, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    """Show the first of the episodes that measured the front."""
    result = run.arrays(policy_file(run, choice.iteration))
    policy = Result(result).policy(weight=choice.weight)
    trunk, head = policy.arrays["trunk"], policy.arrays["head"]
    trajectories, shown = replay.show_agent(
        policy.agent, AgentBatch(trunk, head[None], result["start_keys"][:1])
    )
    weight, value = (
        ",".join(f"{x:.6g}" for x in row)
        for row in (head, *discounted(trajectories, float(result["gamma"])))
    )
    kept = f"iteration {choice.iteration} " if choice.iteration else ""
    print(f"{kept}weight [{weight}]: discounted return [{value}], {trajectories.steps[0]} steps")
    return f"{kept}weight {weight}", shown


def _names(metric: str) -> list[str]:
    return [metric, "hypervolume"] if metric == METRIC else [metric]


def _kept_rows(run: SavedRun) -> np.ndarray:
    """Return, for each measurement's row, that of the best one so far; -1 for the other rows."""
    scores = run.column("hypervolume" if run.config["framework.ref_point"] else METRIC)
    is_record = scores >= np.fmax.accumulate(scores)  # Of equals, training keeps the later.
    if (run.path / FRONT).exists():  # The table's ten digits can make two scores equal.
        is_record &= run.column("n_steps") <= run.arrays(FRONT, ["n_steps"])["n_steps"]
    rows = np.maximum.accumulate(np.where(is_record, np.arange(len(scores)), -1))
    return np.where(np.isnan(scores), -1, rows)


def _median_run(runs: Sequence[SavedRun]) -> SavedRun:
    """By the saved policy's `METRIC`, as `report` gives it. A run without one ranks lowest."""

    def score(run: SavedRun) -> float:
        found = curves(run, METRIC)
        values = found.get(f"{METRIC} (kept best)", found[METRIC]).values
        return float([-np.inf, *values[~np.isnan(values)]][-1])

    return sorted(runs, key=score)[(len(runs) - 1) // 2]
