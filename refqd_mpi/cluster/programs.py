"""Keeps the programs that XLA compiles in the disk cache.

JAX's own store would not do. A job that is killed in mid-write leaves an entry that is never
mended, and it would also keep programs for several threads, among which XLA splits its sums.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import compilation_cache

from refqd_mpi.common import cache
from refqd_mpi.common.processor import host_name_and_features

_WORTH_KEEPING_SECONDS = 0.02


class _Store:
    def __init__(self, device: Any) -> None:
        self._identity = [*host_name_and_features(), device.platform, device.device_kind]

    def get(self, key: str) -> bytes | None:
        return cache.read("xla/program", [key, *self._identity])

    def put(self, key: str, program: bytes) -> None:
        cache.write("xla/program", [key, *self._identity], program)


def keep_programs(devices: Sequence[Any]) -> None:
    """From now on, cache what is compiled for these GPUs and one-thread CPUs, and no others."""
    stores = {device.client: _Store(device) for device in devices}
    # JAX has no public way to replace the store. A release without this name just compiles anew.
    if hasattr(compilation_cache, "_get_cache"):
        compilation_cache._get_cache = stores.get  # type: ignore[assignment]
        jax.config.update("jax_compilation_cache_dir", str(cache.cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_SECONDS)
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
