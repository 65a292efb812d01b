"""`bench`'s own settings. All others describe the jobs, as they do for `train`."""

from typing import Annotated

from pydantic import Field

from refqd_mpi.common.settings import Count, LayerSizes, Settings


class BenchSettings(Settings):
    """What to time, and how often. docs/bench.md says what each setting means."""

    rounds: Count = 3
    warmup: Count | None = None
    peers: bool = True
    brax_batches: Annotated[LayerSizes, Field(min_length=1)] = (32, 100, 256)
    mjx_batches: LayerSizes = (64, 256)
    ranks: Annotated[LayerSizes, Field(min_length=1)] | None = None
    predict: bool = True
    whole_episodes: bool = True
