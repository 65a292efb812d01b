"""A job to time, at its own batch size or at another."""

from typing import Any, NamedTuple

from refqd_mpi.algorithms.base import Algorithm
from refqd_mpi.algorithms.config import Config, EmitterConfig
from refqd_mpi.algorithms.ga.framework import GAFramework
from refqd_mpi.common.errors import Refusal


class Job(NamedTuple):
    """The settings of one job, and the engine, chunk size and device settled for it."""

    config: Config
    numerics: dict[str, Any]
    shows_batch: bool = False
    """Whether its name must tell it from the same job at another batch size."""

    @property
    def name(self) -> str:
        """What the tables call it: its emitter or framework, its task and whether it overlaps."""
        config = self.config
        method = config.emitter if isinstance(config, EmitterConfig) else config.framework
        batch = f", batch {self.batch:,}" if self.shows_batch else ""
        return f"{method.name} on {config.task.label}{', overlapped' * config.overlap}{batch}"

    @property
    def batch(self) -> int:
        """The children in a generation, or the GA's population size."""
        return self.algorithm().workload.batch_size

    def algorithm(self) -> Algorithm[Any]:
        """Return a new algorithm with the job's settings."""
        return self.config.framework.algorithm(self.config)

    def with_batch(self, batch: int) -> "Job":
        """Return the job with another batch size, which for the GA is rounded up to even."""
        config = self.config
        if isinstance(config, EmitterConfig):
            change: Any = {"emitter": config.emitter.model_copy(update={"env_batch_size": batch})}
        else:
            size = {"population_size": batch + batch % 2}
            change = {"framework": config.framework.model_copy(update=size)}
        return self._replace(config=config.model_copy(update=change))

    def takes_batch(self, batch: int) -> bool:
        """Return whether the job can run with that batch size."""
        try:
            self.with_batch(batch).algorithm()
        except Refusal:
            return False
        return True


def check_timeable(config: Config) -> None:
    """Raise a `Refusal` unless each of the framework's generations evaluates one batch."""
    if not (isinstance(config, EmitterConfig) or isinstance(config.framework, GAFramework)):
        raise Refusal(
            f"bench times framework=ME and framework=GA. The generations of "
            f"{config.framework.name} are steps of one learner, so see its metrics.csv"
        )
