"""Digests of what a task computes, wherever its code and constants came from."""

import hashlib
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from refqd_mpi.common import cache
from refqd_mpi.common.errors import Refusal

IMPURE = (
    "computes something else each time that JAX traces it. A random number from NumPy or Python, "
    "or a variable that it changes, becomes a constant once it is compiled: draw from a JAX key, "
    "and keep what changes in the state"
)


def digest_of(arrays: Iterable[Any]) -> str:
    """Return a digest of results. They are rounded to float32, so that a last bit seldom counts."""
    digest = hashlib.sha256()
    for array in arrays:
        with np.errstate(over="ignore"):
            digest.update(np.asarray(array, np.float32).tobytes())
    return digest.hexdigest()[:16]


def with_extras(digest: str, extras: Any) -> str:
    """Return a digest that also covers any extras' names and shapes, given as plain data.

    A trial leaves out their values, since one such as a time need not repeat.
    """
    covered = hashlib.sha256(repr((digest, extras)).encode()).hexdigest()[: len(digest)]
    return covered if extras else digest


def fingerprint(jaxpr: Any) -> str:
    """Return a digest of a jaxpr's operations and of the bytes of its constants."""
    return _describe(jaxpr, {})


def traces_alike(traced: str, trace: Callable[[], Any]) -> bool:
    """Return whether `trace` gives once more the jaxpr whose fingerprint is `traced`."""
    # Under another setting, which changes no operation, jitted functions are traced anew too.
    with warnings.catch_warnings(action="ignore"), jax.numpy_rank_promotion("warn"):
        return fingerprint(trace()) == traced


def require_pure(name: str, traced: str, trace: Callable[[], Any]) -> None:
    """Raise a `Refusal` unless `traces_alike` holds. That takes seconds, so a pass is cached."""
    if cache.read("traces/alike", [traced]) is not None:
        return
    if not traces_alike(traced, trace):
        raise Refusal(f"{name} {IMPURE}")
    cache.write("traces/alike", [traced], b"")


def _describe(part: Any, known: dict[int, str]) -> str:
    """`known` holds the digests of the jaxprs met so far, which others may call many times."""
    if isinstance(part, np.ndarray | jax.Array):
        if jax.dtypes.issubdtype(part.dtype, jax.dtypes.prng_key):
            part = jax.random.key_data(part)
        return f"{part.dtype}{part.shape}{hashlib.sha256(np.asarray(part).tobytes()).hexdigest()}"
    if isinstance(part, tuple | list):
        return f"({','.join(_describe(item, known) for item in part)})"
    if isinstance(part, set | frozenset):
        return str(sorted(_describe(item, known) for item in part))
    if not hasattr(part, "eqns"):
        return re.sub(r" at 0x[0-9a-f]+", "", str(part))
    if id(part) not in known:
        known[id(part)] = _describe_jaxpr(part, known)
    return known[id(part)]


def _describe_jaxpr(closed: Any, known: dict[int, str]) -> str:
    """A value is named by what it is computed from, so the order of unrelated steps is ignored."""
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = enumerate((*jaxpr.invars, *jaxpr.constvars))
    names = {variable: f"{variable.aval}#{number}" for number, variable in inputs}
    for variable, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False):
        names[variable] = _describe(
            value if hasattr(value, "sharding") else np.asarray(value), known
        )

    def digest(text: str, variables: Iterable[Any]) -> str:
        values = (
            f"{v.aval}={np.asarray(v.val).tobytes().hex()}" if isinstance(v, Literal) else names[v]
            for v in variables
        )
        return hashlib.sha256(" ".join([text, *values]).encode()).hexdigest()

    effects = ""
    for equation in jaxpr.eqns:
        options = _describe(sorted(equation.params.items()), known)
        made = digest(f"{equation.primitive}{options}", equation.invars)
        names.update({v: f"{v.aval}{made}#{number}" for number, v in enumerate(equation.outvars)})
        effects += made * bool(equation.effects)
    return digest(effects, (*jaxpr.invars, *jaxpr.outvars))
