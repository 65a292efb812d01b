"""`bench`'s own settings. All others describe the jobs, as they do for `train`."""

from typing import Annotated

from pydantic import Field

from refqd_mpi.common.settings import Count, LayerSizes, Settings


class BenchSettings(Settings):
    rounds: Count = 3
    warmup: Count = 5
    peers: bool = True
    brax_batches: Annotated[LayerSizes, Field(min_length=1)] = (32, 100, 256)
