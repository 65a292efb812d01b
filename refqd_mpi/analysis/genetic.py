"""The `Analysis` of the GA."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refqd_mpi.analysis import agent_tests
from refqd_mpi.analysis.agent_tests import keys_of_tests, mean_returns, save_points
from refqd_mpi.analysis.frameworks import Choice
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.policies.recurrent import RecurrentAgent
from refqd_mpi.policies.stored import StoredPolicy, fittest, pick
from refqd_mpi.rollout.stint import Entrants

METRIC = "fitnesses_max"
CHOICES = ("generation",)
BUDGET = ("n_evals", "evaluations")
examination, examination_workload = agent_tests.AgentTests, agent_tests.workload_of_tests


def columns(metric: str) -> Mapping[str, str]:
    return {metric: metric, "score": "score"} if metric == METRIC else {metric: metric}


def study_scores(run: SavedRun, metric: str, studies: Any) -> Mapping[str, float]:
    score = tested(run).get(run.generation or 0) if metric == METRIC else None
    return {} if score is None else {"tested": score}


def tested(run: SavedRun) -> dict[int, float]:
    """Return, by generation, the fittest agent's mean return in the most whole episodes."""
    scores = {}
    for generation, file in save_points(run).items():
        counts = [path.stem[5:] for path in (run.path / file).parent.glob("test-*.npz")]
        if most := max(map(int, filter(str.isdecimal, counts)), default=0):
            arrays = run.arrays(f"generations/{generation}/test-{most}.npz", None, "delete it")
            scores[generation] = mean_returns(arrays)["fittest"]
    return {generation: score for generation, score in scores.items() if score is not None}


def figures(groups: Sequence[Group], studies: Any) -> Iterator[tuple[str, Any]]:
    # Imported late: Matplotlib takes a second, and tables do not need it.
    from refqd_mpi.analysis.figures.curves import seed_curves

    curves = {}
    for group in groups:
        scores = [(run, tested(run)) for run in group.finished or group.runs]
        if common := sorted(set.intersection(*(set(own) for _, own in scores))):
            steps = [run.column("total_num_env_steps")[common] for run, _ in scores]
            returns = [[own[generation] for generation in common] for _, own in scores]
            curves[group.method] = (np.median(steps, axis=0), np.array(returns))
    if curves:
        labels = ("environment steps in training", "the fittest agent's test return")
        yield "tests", seed_curves(groups[0].task, curves, *labels)


def chosen_agent(run: SavedRun, choice: Choice) -> tuple[str, StoredPolicy]:
    points = save_points(run)
    if choice.generation not in (None, *points):
        saved = ", ".join(map(str, points)) or "none"
        raise Refusal(f"generation={choice.generation} was not saved; the save points are {saved}")
    population = run.arrays(
        "population.npz" if choice.generation is None else points[choice.generation]
    )
    slot = fittest(population["fitnesses"])
    return f"generation {population['generation']} slot {slot}", pick(population, slot)


def perform(run: SavedRun, config: Any, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    """Show the fittest agent's first test."""
    name, policy = chosen_agent(run, choice)
    agent, key = policy.agent, keys_of_tests(np.zeros(1, int))
    assert isinstance(agent, RecurrentAgent)
    agent = dataclasses.replace(agent, in_lanes=replay.stage.engine_name == "simd")
    trunk, head, memory = (policy.arrays[part] for part in ("trunk", "head", "memory"))
    stint, shown = replay.show_agent(agent, Entrants(trunk, head[None], key, memory[None], key))
    total = ",".join(f"{x:.7g}" for x in stint.rewards[0].sum(axis=0).ravel())
    print(f"{name}: return {total}, {stint.steps[0]} steps")
    return name, shown
