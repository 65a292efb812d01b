"""The `Analysis` of the GA."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.ga.settings import GASettings
from refqd_mpi.analysis import agent_tests
from refqd_mpi.analysis.agent_tests import keys_of_tests, mean_returns
from refqd_mpi.analysis.frameworks import Curve, StudyScore
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.samples import shared_episodes
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.render import Choice
from refqd_mpi.analysis.stored_tests import tests_in
from refqd_mpi.analysis.study_files import IN_C, IN_C_ENDING, is_of_own_task
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.text import plural
from refqd_mpi.policies.recurrent import RecurrentAgent
from refqd_mpi.results.stored import POPULATION, Result
from refqd_mpi.rollout.stepper import AgentBatch

METRIC = "fitnesses_max"
METRICS = (METRIC, "fitnesses_mean")
CELLS = ""
CHOICES = ("generation",)
FIGURE_CHOICES = ()
BUDGET = ("n_evals", "evaluations")
TASK_SETTINGS = TASK_ARRAYS = ()
reevaluation, reevaluation_workload = agent_tests.AgentTests, agent_tests.workload_of_tests
# These change what training's scores mean. Tests play the plain task whatever they are.
_BEHIND_SCORE = ("eval_num_steps", "env_transfer")
_BEHIND_FITNESS = (
    *_BEHIND_SCORE,
    *("fit_transfer", "target", "target_cell", "target_weight", "pop_merge"),
)


def curves(run: SavedRun, metric: str) -> Mapping[str, Curve]:
    """Return the metric's curve. The headline metric brings the plain score with it."""
    names = [metric, "score"] if metric == METRIC else [metric]
    return {
        name: Curve(run.metrics[name], _terms(run, name)) for name in names if name in run.metrics
    }


def _terms(run: SavedRun, column: str) -> str:
    is_fitness = column.startswith("fitnesses") or column == "score_target"
    names = _BEHIND_FITNESS if is_fitness else _BEHIND_SCORE if column == "score" else ()
    values = {name: run.config[f"framework.{name}"] for name in names}
    return ", ".join(
        f"{name}={json.dumps(value)}"
        for name, value in values.items()
        if value != GASettings.model_fields[name].default
    )


def study_scores(run: SavedRun, metric: str, studies: Any) -> Iterator[StudyScore]:
    """Yield the fittest agent's mean return in each test of the last generation."""
    if metric != METRIC:
        return
    for study, ending in (("", ""), (IN_C, IN_C_ENDING)):
        for episodes, scores in tested(run, ending).items():
            if run.generation in scores:
                yield StudyScore("tested", scores[run.generation], episodes, study)


def remark(groups: Sequence[Group], metric: str) -> None:
    """Its scores need no warning."""


def tested(run: SavedRun, ending: str = "") -> dict[int, dict[int, float]]:
    """Return the fittest agent's mean return in whole episodes, by their number and generation."""
    scores: dict[int, dict[int, float]] = {}
    for generation, population in run.save_points(POPULATION).items():
        for count, path in tests_in(population.parent, ending).items():
            arrays = run.arrays(path, None, "delete it")
            score = mean_returns(arrays)["fittest"]
            if score is not None and is_of_own_task(path, arrays["numerics"]):
                scores.setdefault(count, {})[generation] = score
    return scores


def figures(groups: Sequence[Group]) -> Iterator[tuple[str, Any]]:
    """Yield the curve of the tested returns, if any save point was tested."""
    # Imported late: Matplotlib takes a second, and tables do not need it.
    from refqd_mpi.analysis.figures.curves import seed_curves

    scores = {run: tested(run) for group in groups for run in group.runs}
    counts = {}
    for run, by_count in scores.items():
        # As in `report`, unless the run has gone on since it was tested.
        current = {count for count in by_count if run.generation in by_count[count]}
        counts[run] = current or set(by_count)
    chosen, found = shared_episodes(groups, counts, "study"), {}
    for group in (group for group in groups if group.method in chosen):
        by_seed = [scores[run][chosen[group.method]] for run in group.runs]
        if common := sorted(set.intersection(*map(set, by_seed))):
            steps = [run.column("total_num_env_steps")[common] for run in group.runs]
            returns = [[seed[generation] for generation in common] for seed in by_seed]
            name = f"{group.method}, {plural(chosen[group.method], 'episode')}"
            found[name] = (np.median(steps, axis=0), np.array(returns))
    if found:
        labels = ("environment steps in training", "tested: the fittest agent's mean return")
        yield "tests", seed_curves(groups[0].task, found, *labels)


def perform(run: SavedRun, config: Config, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    """Show the first test of the chosen generation's fittest agent."""
    points = run.save_points(POPULATION)
    if choice.generation not in (None, *points):
        saved = ", ".join(map(str, points)) or "none"
        raise Refusal(f"generation={choice.generation} was not saved; the save points are {saved}")
    file = POPULATION if choice.generation is None else points[choice.generation]
    population = Result(run.arrays(file))
    name = f"generation {population.arrays['generation']} slot {population.fittest()}"
    policy = population.policy()
    agent, key = policy.agent, keys_of_tests(np.zeros(1, int))
    assert isinstance(agent, RecurrentAgent)
    agent = dataclasses.replace(agent, in_lanes=replay.factory.engine_name == "simd")
    trunk, head, memory = (policy.arrays[part] for part in ("trunk", "head", "memory"))
    trajectories, shown = replay.show_agent(
        agent, AgentBatch(trunk, head[None], key, memory[None], key)
    )
    total = ",".join(f"{x:.7g}" for x in trajectories.rewards[0].sum(axis=0).ravel())
    print(f"{name}: return {total}, {trajectories.steps[0]} steps")
    return name, shown
