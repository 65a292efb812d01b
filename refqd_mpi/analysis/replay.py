"""Plays a saved run's policies again in this process, as the run played them."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from refqd_mpi.analysis.other_task import OtherTask
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.agent import Agent
from refqd_mpi.policies.policy import Policy
from refqd_mpi.results.networks import require_same_network
from refqd_mpi.rollout.engines import engine_alone
from refqd_mpi.rollout.factory import RolloutFactory, Shown
from refqd_mpi.rollout.stepper import AgentBatch, Trajectories
from refqd_mpi.tasks.base import Task


class Replay:
    """Uses the engine and the chunk size that the run's `numerics` record.

    Attributes:
        other: given if the task is not the run's own, so that the stored scores do not hold.
    """

    def __init__(
        self,
        task: Task,
        numerics: Mapping[str, Any],
        as_page: bool = False,
        other: OtherTask | None = None,
    ) -> None:
        self._task, self._numerics, self._as_page, self.other = task, numerics, as_page, other

    @cached_property
    def factory(self) -> RolloutFactory:
        """What plays the task. The first use may compile it."""
        compilable = self._task.compilable
        engine = engine_alone(compilable, self._numerics["engine"]) if compilable else None
        # A GPU's chunk would take a CPU hours, and still not give the GPU's bits.
        size = 1 if self._numerics["device"] == "gpu" else self._numerics["chunk_size"]
        return RolloutFactory(self._task, engine, size)

    def score(
        self, policy: Policy, archive: Arrays, cells: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the fitnesses and descriptors of the (n,) cells' elites on the archive's trunk."""
        rollout = self.factory.rollout(policy, records=False)
        size = rollout.chunk_size * rollout.chunks_at_once
        played = [
            rollout.play(
                archive["genotypes"][part], archive, False, archive["start_keys"][part], None
            )
            for part in np.split(cells, range(size, len(cells), size))
        ]
        fitness = np.concatenate([x.fitness for x in played])
        return fitness, np.vstack([x.descriptors for x in played])

    def show_elite(self, policy: Policy, archive: Arrays, cell: int) -> tuple[Evaluations, Shown]:
        """Play and draw the episode from which the cell's elite was scored."""
        require_same_network(archive, policy)
        context = {"trunk": archive["trunk"], "start_key": archive["start_keys"][cell]}
        genotype = np.array(archive["genotypes"][cell])
        return self.factory.show_policy(policy, genotype, context, self._as_page)

    def show_agent(self, agent: Agent, batch: AgentBatch) -> tuple[Trajectories, Shown]:
        """Play and draw a whole episode of a batch of one agent."""
        return self.factory.show_agent(agent, batch, self._as_page)
