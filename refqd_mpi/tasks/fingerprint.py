"""A digest of what a JAX function computes, wherever its code and constants came from."""

import hashlib
import re
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal


def fingerprint(jaxpr: Any) -> str:
    """The text of a jaxpr rounds and leaves out constants, so those count by their bytes."""
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(jaxpr)).encode())
    for constant in _constants(jaxpr):
        if jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key):
            constant = jax.random.key_data(constant)
        digest.update(np.asarray(constant).tobytes())
    return digest.hexdigest()


def _constants(part: Any) -> Iterator[Any]:
    if isinstance(part, Literal):
        yield part.val
    elif isinstance(part, np.ndarray | jax.Array):
        yield part
    elif isinstance(part, tuple | list):
        for item in part:
            yield from _constants(item)
    elif hasattr(part, "eqns"):
        yield from getattr(part, "consts", ())
        jaxpr = getattr(part, "jaxpr", part)
        for equation in jaxpr.eqns:
            yield from _constants([*equation.invars, *equation.params.values()])
        yield from _constants(jaxpr.outvars)
