"""`bench`'s own settings. All others describe the jobs, as they do for `train`."""

from typing import Annotated

from pydantic import Field

from refqd_mpi.common.settings import Count, Described, LayerSizes


class BenchSettings(Described):
    """What to time, and how often."""

    rounds: Count = 3
    """How often each timing is repeated. The median is reported."""
    warmup: Count | None = None
    """Generations before a job's timing starts: by default 5, and 2 in `scaling`."""
    peers: bool = True
    """Whether to time Brax and QDax, or MuJoCo, Gymnasium and MJX, for comparison."""
    brax_batches: Annotated[LayerSizes, Field(min_length=1)] = (32, 100, 256)
    """Batch sizes to try for Brax with a shared trunk. The fastest is reported."""
    mjx_batches: LayerSizes = (16, 64)
    """Batch sizes at which to time MJX under XLA. [] leaves it out."""
    ranks: Annotated[LayerSizes, Field(min_length=1)] | None = None
    """The rank counts of `scaling`, by default 1, 2, 4 and so on."""
    predict: bool = True
    """Whether `scaling` also times other batch sizes, and fits the cost model."""
    whole_episodes: bool = True
    """Whether `scaling` simulates every step of a JAX task's episodes, also after a fall."""
