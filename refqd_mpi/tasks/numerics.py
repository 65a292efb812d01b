"""The precision in which tasks compute: float32, unless a user's code has turned on float64."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

import jax
import numpy as np

_FEWEST_VALUES = 1000


@contextlib.contextmanager
def fixed_numerics() -> Iterator[None]:
    """Set JAX as it is in a run, whatever the user has set it to and whether or not it started."""
    with (
        jax.enable_x64(False),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
        jax.default_matmul_precision("float32"),
    ):
        yield


def float64_is_on(name: str) -> bool:
    """Return whether JAX's float64 was on once the module of the task `module:name` had loaded.

    A run turns it off again, so this is first asked as the task's settings are validated.
    """
    module = sys.modules.get(name.partition(":")[0]) if ":" in name else None
    return module is not None and _was_on(module)


@functools.cache
def _was_on(module: ModuleType) -> bool:
    # A module may set the variable, although JAX has been imported and no longer reads it.
    by_variable = os.environ.get("JAX_ENABLE_X64", "").lower() in ("1", "true")
    return by_variable or bool(jax.enable_x64.get_global())


def precision(float64: bool) -> contextlib.AbstractContextManager[None]:
    """Enclose a call of a user's code, which gets JAX's float64 if it had turned that on."""
    return _in_float64() if float64 else contextlib.nullcontext()


@contextlib.contextmanager
def _in_float64() -> Iterator[None]:
    outside = jax.enable_x64.get_global()
    try:
        with jax.enable_x64(True):
            yield
    finally:
        jax.config.update("jax_enable_x64", outside)  # The code may turn it on at every call.


def narrow_bounds(
    name: str, what: str, bounds: Sequence[Sequence[float]], fewest: int = _FEWEST_VALUES
) -> list[str]:
    """Return a note for each (lowest, highest) pair between which float32 has few values."""
    return [
        f"{name}: {what} are float32, which has fewer than {fewest:,} values from "
        f"{low:.12g} to {high:.12g}; subtract their constant part"
        for low, high in bounds
        if high - low < fewest * np.spacing(np.float32(max(abs(low), abs(high))))
    ]
