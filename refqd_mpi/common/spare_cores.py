"""Lets the learner use idle cores, where that changes no bit."""

import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

Learning = Literal["never", "in turn", "meanwhile"]
"""When rank 0 trains, in relation to the evaluation."""

_WORTHWHILE_SECONDS = 0.05


class SpareCores:
    """Runs long jitted calls on a CPU device with several threads.

    XLA may split a sum by its thread count, which depends on the machine and the number
    of ranks. How it splits depends on shapes and not on values. So each compiled function is
    run once both ways, and moves to the threads only if every bit agrees.
    """

    def __init__(self, device: Any | None = None) -> None:
        """With no `device`, all calls run on JAX's default one."""
        self._device = device
        self._compiled: set[Any] = set()
        self._agrees: dict[Any, bool] = {}

    def call(self, function: Callable[..., Any], *arrays: Any, **static: Any) -> Any:
        """Return `function(*arrays, **static)`, computed."""
        leaves, structure = jax.tree.flatten(arrays)
        signature = (function, structure, *static.items(), *(np.shape(x) for x in leaves))
        if self._agrees.get(signature):
            return self._threaded(function, arrays, static)
        started = time.perf_counter()
        result = jax.block_until_ready(function(*arrays, **static))
        slow = signature in self._compiled and time.perf_counter() - started > _WORTHWHILE_SECONDS
        self._compiled.add(signature)
        untried = self._device is not None and signature not in self._agrees
        # NaNs would agree whatever the order of the sums.
        if slow and untried and all(np.isfinite(x).all() for x in jax.tree.leaves(result)):
            self._agrees[signature] = _bits(result) == _bits(
                self._threaded(function, arrays, static)
            )
        return result

    def _threaded(self, function: Callable[..., Any], arrays: Any, static: dict[str, Any]) -> Any:
        with jax.default_device(self._device):
            return jax.device_get(function(*jax.device_get(arrays), **static))


def _bits(tree: Any) -> list[bytes]:
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree)]
