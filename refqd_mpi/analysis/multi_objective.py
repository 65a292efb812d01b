"""The `Analysis` of GPI-PD and GPI-LS."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.algorithms.gpi.scoring import discounted
from refqd_mpi.analysis.frameworks import Choice, Questions
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.replay import Replay, Shown
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.policies.stored import pick
from refqd_mpi.rollout.stint import Entrants

log = logging.getLogger(__name__)

METRIC = "expected_utility"
CHOICES = ("weight",)
BUDGET = ("n_steps", "environment steps")


def columns(metric: str) -> Mapping[str, str]:
    return {name: name for name in ([metric, "hypervolume"] if metric == METRIC else [metric])}


def study_scores(run: SavedRun, metric: str, studies: Any) -> Mapping[str, float]:
    return {}


def figures(groups: Sequence[Group], studies: Any) -> Iterator[tuple[str, Any]]:
    # Imported late: Matplotlib takes a second, and tables do not need it.
    from refqd_mpi.analysis.figures.fronts import front_figure

    found = {}
    for group in groups:
        runs = group.finished or group.runs
        saved = [run.arrays("front.npz", ["front", "weights", "true_front"]) for run in runs]
        utilities = [
            (own["weights"] @ own["front"].T).max(axis=1, initial=-1e30).mean() for own in saved
        ]
        median = np.argsort(utilities, kind="stable")[(len(runs) - 1) // 2]
        found[f"{group.method}, seed {runs[median].config['seed']}"] = saved[median]["front"]
    yield "front", front_figure(groups[0].task, found, saved[0]["true_front"])


def examination(runs: Sequence[SavedRun], folder: Path, questions: Questions) -> None:
    for run in runs:
        log.warning("%s is left out: its front was measured on fresh episodes already", run.name)


def perform(run: SavedRun, config: Any, choice: Choice, replay: Replay) -> tuple[str, Shown]:
    """Show the first of the episodes that measured the front."""
    result = run.arrays("front.npz")
    policy = pick(result, weight=choice.weight)
    trunk, head = policy.arrays["trunk"], policy.arrays["head"]
    stint, shown = replay.show_agent(
        policy.agent, Entrants(trunk, head[None], result["start_keys"][:1])
    )
    weight, value = (
        ",".join(f"{x:.6g}" for x in row)
        for row in (head, *discounted(stint, float(result["gamma"])))
    )
    print(f"weight [{weight}]: discounted return [{value}], {stint.steps[0]} steps")
    return f"weight {weight}", shown
