"""Preferences as a population for the evaluator, scored by their discounted vector returns."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.operators import from_table
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.evaluator.rollout import Evaluations, Rollout, declare_fields
from refqd_mpi.policies.conditioned import PreferenceAgent
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions, Trajectories

OPERATORS = OperatorTable({"preference": from_table("preferences")})


def discounted(trajectories: Trajectories, gamma: float) -> np.ndarray:
    """Return (n, objectives), with NaN for an episode that failed."""
    returns = (
        trajectories.rewards * gamma ** np.arange(trajectories.rewards.shape[1])[:, None]
    ).sum(axis=1)
    return np.where(trajectories.finite[:, None], returns, np.nan)


class PreferenceRollout(Rollout):
    """Plays the agent with each genotype as its preference. The fitness is the vector return."""

    chunks_at_once = 1

    def __init__(self, agent: PreferenceAgent, gamma: float, factory: RolloutFactory) -> None:
        self.chunk_size, self._gamma = factory.chunk_size, gamma
        self._n_objectives = factory.task.spec.n_objectives
        options = StepOptions(factory.task.episode_len)
        self._steppers = {
            use_gpi: factory.stepper(dataclasses.replace(agent, use_gpi=use_gpi), options)
            for use_gpi in (False, True)
        }

    @property
    def fields(self) -> np.dtype[Any]:
        return declare_fields((np.float64, (self._n_objectives,)))

    def play(
        self,
        genotypes: np.ndarray,
        context: Arrays,
        transitions: bool,
        start_keys: np.ndarray | None,
        rows: np.ndarray | None,
    ) -> Evaluations:
        assert start_keys is not None
        stepper = self._steppers[bool(context["use_gpi"])]
        trajectories = stepper.play(AgentBatch(context["trunk"], genotypes, start_keys))
        returns = discounted(trajectories, self._gamma)
        return Evaluations(returns, np.zeros((len(returns), 0)), trajectories.steps, [])


class Scores(NamedTuple):
    """The vector returns of some preferences, and how many episodes were played and failed."""

    values: np.ndarray
    """(weights, objectives) means over the episodes that did not fail; NaN if all did."""
    episodes: int
    failures: int


def play(
    evaluator: Evaluator,
    trunk: np.ndarray,
    use_gpi: bool,
    weights: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """Return the (n, objectives) returns of `weights[rows]`, each from its row of `starts`."""
    recipes = OPERATORS.recipes([Offspring.without_parents("preference", len(rows))], starts)
    recipes["row"] = rows
    context = {"trunk": trunk, "use_gpi": np.array(use_gpi), "preferences": weights}
    return evaluator.evaluate(recipes, context, separate_starts=True).fitness


def averaged(returns: np.ndarray) -> Scores:
    """Take the means of (weights, episodes, objectives) returns."""
    sound = np.asarray(np.isfinite(returns).all(axis=2, keepdims=True))
    counts = np.where(sound.any(axis=1), sound.sum(axis=1), np.nan)
    return Scores(returns.sum(axis=1, where=sound) / counts, sound.size, int((~sound).sum()))
