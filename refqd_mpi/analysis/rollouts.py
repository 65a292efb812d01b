"""Plays a saved archive's elites, or its actor, again and again."""

import time
from collections.abc import Iterator

import numpy as np

from refqd_mpi.algorithms.map_elites.actor import Actor
from refqd_mpi.algorithms.map_elites.operators import STORED
from refqd_mpi.analysis.study import Trials
from refqd_mpi.common import randomness
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Brood, OperatorTable
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import Task


def study_workload(task: Task, policy: Policy, mode: str, n_filled: int) -> Workload:
    operator = Actor(policy, task.spec).injection if mode == "actor" else STORED
    return Workload(
        task=task,
        policy=policy,
        operators=OperatorTable({"policy": operator}),
        n_slots=1 if mode == "actor" else n_filled,
        batch_size=1,
        records_transitions=False,
        store_on_device=False,
        batch_setting="chunk_size",
        store_remedy="nothing: use a node with more memory",
    )


def play_batches(
    evaluator: Evaluator,
    workload: Workload,
    archive: Arrays,
    trials: Trials,
    mode: str,
    seed: int | None,
    batch_size: int,
) -> Iterator[None]:
    """Fill in `trials`, yielding after each batch.

    An episode's start depends on (`seed`, repetition, cell) alone. Without a `seed` it is the one
    that the cell's elite was scored from.
    """
    filled, context = trials.filled, {"trunk": archive["trunk"]}
    if mode == "actor":
        aims = Actor(workload.policy, workload.task.spec).normalise(archive["centroids"][filled])
        context |= {"actor": archive["actor"], "aims": aims}
    else:
        for slot, cell in enumerate(filled):  # One at a time: together they may be gigabytes.
            evaluator.load(np.array([slot]), archive["genotypes"][cell][None])

    def starts(repetition: int) -> np.ndarray:
        if seed is None:
            return archive["start_keys"][filled]
        return randomness.keys(seed, "study", repetition, len(trials.centroids))[filled]

    while trials.remaining:
        started = time.perf_counter()
        repetitions, places = trials.upcoming(batch_size)
        keys = [starts(n)[places[repetitions == n]] for n in np.unique(repetitions).tolist()]
        brood = Brood("policy", places[:, None][:, : mode != "actor"])
        recipes = workload.operators.recipes([brood], np.concatenate(keys))
        recipes["aim"] = places
        trials.record(evaluator.evaluate(recipes, context, own_starts=True))
        trials.seconds += time.perf_counter() - started
        yield
