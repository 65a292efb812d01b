"""Traces a user's network once, and checks it. From then on, none of their Python runs."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from refqd_mpi import network_definitions as definitions
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.user_code import blame, blaming
from refqd_mpi.policies.own.functions import Functions, Unfit, functions_of
from refqd_mpi.tasks.fingerprint import fingerprint, traces_alike
from refqd_mpi.tasks.numerics import fixed_numerics

_IMPURE = (
    "it computes something else each time that JAX traces it. A random number from NumPy or "
    "Python, or a variable that it changes, becomes a constant once it is compiled: draw from a "
    "JAX key, and keep what changes in the memory"
)


class Program:
    """A function of lists of arrays, as it was when it was traced."""

    def __init__(self, function: Callable[..., Any], *like: Any) -> None:
        traced, self.results = jax.make_jaxpr(function, return_shape=True)(*like)
        if re.search(r"\b(pure|io)_callback\[", str(traced)):
            raise Unfit("it calls back into Python, which may keep state; write it in pure JAX")
        self.jaxpr = ClosedJaxpr(traced.jaxpr, list(map(_own_copy, traced.consts)))

    def __call__(self, *arguments: Any) -> list[Array]:
        results = jaxpr_as_fun(self.jaxpr)(*jax.tree.leaves(arguments))
        # A constant comes back as a Python number.
        pairs = zip(results, self.jaxpr.out_avals, strict=True)
        return [x if isinstance(x, Array) else jnp.asarray(x, like.dtype) for x, like in pairs]


@dataclass(frozen=True)
class Traced:
    """A network's `Functions`, on the leaves of its parameters and of its memory."""

    init: Program
    """Takes a key's (2,) words. Its `results` are the tree of the parameters' shapes."""
    first_memory: Program
    apply: Program
    """Returns the memory's leaves, and then the (action size,) outputs."""

    @property
    def jaxprs(self) -> tuple[ClosedJaxpr, ...]:
        """Those of the three programs."""
        return self.init.jaxpr, self.first_memory.jaxpr, self.apply.jaxpr

    def digest(self) -> str:
        """Return a digest of what it computes, wherever its code and constants came from."""
        return hashlib.sha256(fingerprint(self.jaxprs).encode()).hexdigest()[:16]


def trace(
    name: str, definition: definitions.Network, observation_shape: tuple[int, ...], action_size: int
) -> Traced:
    """Return a definition's programs for a task, or raise a `Refusal` that begins with `name`."""

    def once() -> Traced:
        try:
            functions = functions_of(definition, observation_shape, action_size)
            return _trace(functions, observation_shape, action_size)
        except (Refusal, SystemExit):
            raise
        except Exception as error:  # Most often, a size that the task does not have.
            sizes = f"observations of shape {list(observation_shape)} and {action_size} actions"
            raise Unfit(f"for a task with {sizes}, {blame(error, 'it fails')}") from None

    try:
        with blaming(name), fixed_numerics():
            traced = once()
            if not _repeats(traced, once):
                raise Unfit(_IMPURE)
    except Unfit as problem:
        raise Refusal(f"{name}: {problem}") from None
    return traced


def _repeats(traced: Traced, once: Callable[[], Traced]) -> bool:
    try:
        return traces_alike(fingerprint(traced.jaxprs), lambda: once().jaxprs)
    except Unfit:  # It has kept one of JAX's tracers from the first time.
        return False


def _trace(functions: Functions, observation_shape: tuple[int, ...], action_size: int) -> Traced:
    def draw(words: Array) -> Any:
        return _as_arrays(functions.init(jax.random.wrap_key_data(words)))

    init = Program(draw, jax.ShapeDtypeStruct((2,), jnp.uint32))
    _check_params(params := init.results)
    first_memory = Program(lambda params: _as_arrays(functions.first_memory(params)), params)

    def step(params: Any, memory: Any, observation: Array) -> tuple[Any, Array]:
        result = functions.apply(params, memory, observation)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise Unfit("it should return a pair: its memory or carry, and then the actions")
        _check_memory(first_memory.results, memory := _as_arrays(result[0]))
        return memory, _outputs(result[1], action_size)

    observation = jax.ShapeDtypeStruct(observation_shape, jnp.float32)
    return Traced(init, first_memory, Program(step, params, first_memory.results, observation))


def _as_arrays(tree: Any) -> Any:
    """A Python number gets a fixed type, or it could change from step to step."""
    arrays = jax.tree.map(jnp.asarray, tree)
    return jax.tree.map(lambda x: x.astype(x.dtype) if x.aval.weak_type else x, arrays)


def _check_params(params: Any) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if leaf.dtype != np.float32:
            raise Unfit(
                f"a genotype is float32, and params{jax.tree_util.keystr(path)} is {leaf.dtype}. "
                "Make it float32, or take it out of the parameters if it is not to be evolved"
            )
    if not sum(leaf.size for leaf in jax.tree.leaves(params)):
        raise Unfit("it has no parameters, so there is nothing to evolve")


def _check_memory(first: Any, later: Any) -> None:
    old, new = (
        {
            f"the memory{jax.tree_util.keystr(path)}": f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (first, later)
    )
    for path in (path for path in old | new if old.get(path) != new.get(path)):
        raise Unfit(
            f"{path} is {old.get(path, 'missing')} at first and {new.get(path, 'missing')} after a "
            "step; they must agree"
        )


def _outputs(outputs: Any, action_size: int) -> Array:
    if not hasattr(outputs, "shape") or jnp.iscomplexobj(outputs):
        kind = getattr(outputs, "dtype", type(outputs).__name__)
        raise Unfit(f"its actions should be one array of real numbers, and are of type {kind}")
    if outputs.size != action_size:
        raise Unfit(
            f"it gives an array of shape {list(outputs.shape)}, and the task needs {action_size} "
            "values, one for each action. To fit any task, make it from an argument action_size"
        )
    return jnp.asarray(outputs, jnp.float32).ravel()


def _own_copy(constant: Any) -> Any:
    """The user's array may change later, and a JAX array belongs to one device."""
    is_key = jax.dtypes.issubdtype(getattr(constant, "dtype", float), jax.dtypes.prng_key)
    return constant if is_key else np.array(constant)
