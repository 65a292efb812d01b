"""Spares a thread from repeating what it computed last."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import jax


class LastResult:
    """Wraps a pure function of arrays that are replaced, never changed, like a worker's context."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._own = function, threading.local()

    def __call__(self, *arrays: Any) -> Any:
        inputs = (jax.default_device.value, *arrays)  # A result stays on its device.
        last = getattr(self._own, "inputs", None)
        if last is None or any(map(operator.is_not, inputs, last)):
            self._own.result, self._own.inputs = self._function(*arrays), inputs
        return self._own.result
