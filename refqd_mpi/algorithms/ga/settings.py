"""The settings of `framework=GA`."""

import logging
from typing import Annotated, Self

from pydantic import Field, model_validator

from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.common.settings import AS_TUPLE, Count, Natural, NonNegative, Part
from refqd_mpi.common.spaces import describe_spaces
from refqd_mpi.results.stored import Result, StoredPolicy
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)


class GASettings(Part):
    """The settings of the genetic algorithm, which docs/ga.md explains."""

    population_size: Count = 128
    total_num_gens: Natural = 10
    hidden_size: Count = 50
    mutation_std: NonNegative = 0.01
    eval_num_steps: Natural = Field(0, le=1_000_000)
    env_transfer: bool = False
    fit_transfer: bool = False
    mem_transfer: bool = False
    save_interval: Natural = 0
    save_first_gen: bool = False
    target: Annotated[str, Field(min_length=1)] | None = None
    """A saved run to imitate. With one there is a second population, of discriminators."""
    target_cell: Natural | None = None
    target_weight: Annotated[tuple[float, ...], AS_TUPLE] | None = None
    pop_merge: bool = False

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.population_size % 2:
            raise ValueError(
                f"framework.population_size={self.population_size} is odd, and selection pairs "
                "each agent of the worse half with one of the better"
            )
        if self.env_transfer and not self.eval_num_steps:
            raise ValueError(
                "framework.env_transfer goes on from episode to episode, so it needs a length: "
                "set framework.eval_num_steps"
            )
        for name in ("pop_merge", "target_cell", "target_weight"):
            if self.target is None and str(getattr(self, name)) not in ("False", "None"):
                raise ValueError(
                    f"framework.{name} needs two populations: set framework.target to a run to "
                    "imitate"
                )
        return self

    def read_target(self, task: Task) -> StoredPolicy:
        """Return the policy to imitate, or raise a `Refusal` if it cannot play the task."""
        assert self.target is not None
        try:
            policy = Result.open(anchored(self.target)).policy(self.target_cell, self.target_weight)
            assert policy.agent  # It refuses a user's network that is gone or has changed.
        except Refusal as refusal:
            raise Refusal(f"framework.target={self.target}: {refusal}") from None
        theirs, ours = describe_spaces(policy.arrays), describe_spaces(task.spec.layout())
        if theirs != ours:
            raise Refusal(
                f"framework.target={self.target} is a policy for {policy.arrays['task']}, with "
                f"{theirs}, and task={task.name} has {ours}"
            )
        if policy.arrays.get("q_objectives", 1) != task.spec.n_objectives:
            raise Refusal(
                f"framework.target={self.target} has other objectives than task={task.name}"
            )
        if policy.arrays["task"] != task.label:
            note = "the target was trained on %s, and is to play %s"
            log.warning(note, policy.arrays["task"], task.label, extra={"once": True})
        return policy
