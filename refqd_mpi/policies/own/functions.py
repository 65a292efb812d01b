"""Any definition of a network as the same three functions, for one task's sizes."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi import network_definitions as definitions
from refqd_mpi.common.errors import Refusal


class Functions(NamedTuple):
    """A network in pure JAX. Its parameters and its memory are trees of arrays."""

    init: Callable[[Array], Any]
    """Maps a key to parameters."""
    first_memory: Callable[[Any], Any]
    """Maps the parameters to the memory with which an episode begins."""
    apply: Callable[[Any, Any, Array], Any]
    """Maps (params, memory, observation) to (memory, outputs)."""


class Unfit(Refusal):
    """A definition that cannot be played. Its name is put before the message."""


def functions_of(
    definition: definitions.Network, observation_shape: tuple[int, ...], action_size: int
) -> Functions:
    """Return the functions of a definition. The user's code runs only when they are called."""
    sizes = {
        "observation_size": math.prod(observation_shape),
        "observation_shape": observation_shape,
        "action_size": action_size,
    }

    def first_memory(params: Any) -> Any:
        memory = definition.memory
        return _call("memory", memory, **sizes, params=params) if callable(memory) else memory

    if definition.module is not None:
        given = None if definition.memory is None else first_memory
        return _of_flax(definition.module, given, sizes)
    assert definition.init and definition.apply
    if not _takes(definition.apply, 3):
        raise Unfit("apply should be a function of (params, memory, observation)")
    return Functions(
        partial(_call, "init", definition.init, **sizes), first_memory, definition.apply
    )


def _of_flax(
    module: Any, first_memory: Callable[[Any], Any] | None, sizes: Mapping[str, Any]
) -> Functions:
    from flax import linen, nnx  # Imported late: only those who give a module need it.

    if isinstance(module, nnx.Module):
        raise Unfit(
            "an NNX module has its weights already, so give a function or class that makes it from "
            "`rngs`"
        )
    shape = sizes["observation_shape"]
    if isinstance(module, linen.Module):
        return _of_linen(module, first_memory, shape)

    def make(key: Array) -> Any:
        return _call("module", module, **sizes, rngs=nnx.Rngs(key))

    made = []
    jax.eval_shape(lambda: made.append(make(jax.random.key(0))))  # Without drawing any weights.
    if isinstance(made[0], linen.Module):
        return _of_linen(made[0], first_memory, shape)
    if isinstance(made[0], nnx.Module):
        return _of_nnx(make, made[0], first_memory, shape)
    raise Unfit(f"module should make a Flax module, and made a {type(made[0]).__name__}")


def _of_linen(
    module: Any, first_memory: Callable[[Any], Any] | None, shape: tuple[int, ...]
) -> Functions:
    import flax

    is_recurrent = _is_recurrent(module, first_memory)

    def initialize_carry(_: Any) -> Any:
        key = jax.random.key(0)
        return module.apply({}, method=lambda bound: bound.initialize_carry(key, shape))

    first = first_memory or (initialize_carry if is_recurrent else lambda _: None)

    def init(key: Array) -> Any:
        carry = [_without_params(first)] if is_recurrent else []
        variables = module.init(key, *carry, jnp.zeros(shape))
        _refuse_state([f"the collection {name!r}" for name in variables if name != "params"])
        return flax.core.meta.unbox(variables)

    def apply(params: Any, memory: Any, observation: Array) -> Any:
        try:
            if is_recurrent:
                return module.apply(params, memory, observation)
            return None, module.apply(params, observation)
        except flax.errors.InvalidRngError:
            raise Unfit(
                "the module draws random numbers, as dropout does, and an episode gives it no key; "
                "set deterministic=True"
            ) from None

    return Functions(init, first, apply)


def _of_nnx(
    make: Callable[[Array], Any],
    like: Any,
    first_memory: Callable[[Any], Any] | None,
    shape: tuple[int, ...],
) -> Functions:
    from flax import nnx

    is_recurrent = _is_recurrent(like, first_memory)
    parts: Any = nnx.split(like, nnx.Param, ...)
    graph, _, others = parts
    _refuse_state(["the variable " + "/".join(map(str, p)) for p, _ in nnx.to_flat_state(others)])

    def init(key: Array) -> Any:
        return nnx.to_pure_dict(nnx.state(make(key), nnx.Param))

    def initialize_carry(params: Any) -> Any:
        return nnx.merge(graph, params).initialize_carry(shape, nnx.Rngs(0))

    def apply(params: Any, memory: Any, observation: Array) -> Any:
        module = nnx.merge(graph, params)
        before = jax.tree.leaves(nnx.state(module))
        result = module(memory, observation) if is_recurrent else (None, module(observation))
        if list(map(id, before)) != list(map(id, jax.tree.leaves(nnx.state(module)))):
            raise Unfit("the module changes its own variables; keep what changes in a carry")
        return result

    first = first_memory or (initialize_carry if is_recurrent else lambda _: None)
    return Functions(init, first, apply)


def _is_recurrent(module: Any, first_memory: Any) -> bool:
    has_carry = first_memory is not None or hasattr(module, "initialize_carry")
    if not _takes(module.__call__, 1 + has_carry):
        wanted = "(carry, observation), since it has a carry"
        if not has_carry:
            wanted = (
                "an observation alone. For (carry, observation), give it initialize_carry, or give "
                "the Network a memory"
            )
        raise Unfit(f"{type(module).__name__}.__call__ should take {wanted}")
    return has_carry


def _without_params(first_memory: Callable[[Any], Any]) -> Any:
    """Linen needs a carry to make the parameters, so that cannot depend on them."""
    try:
        return first_memory(None)
    except TypeError as error:
        if "NoneType" not in str(error):
            raise
        raise Unfit("a Linen module's memory cannot take params; give init and apply") from None


def _refuse_state(names: list[str]) -> None:
    if names:
        raise Unfit(
            f"the module has {names[0]} besides its parameters, and a genotype holds only those. "
            "Use LayerNorm for BatchNorm, leave out dropout, and keep what changes in a carry. For "
            "constants, give init and apply"
        )


def _takes(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


def _call(what: str, function: Callable[..., Any], /, *given: Any, **offered: Any) -> Any:
    """Call a user's function with the `given` arguments, and those `offered` that it names."""
    # An NNX class would show the signature of its metaclass.
    made: Any = function
    signature = inspect.signature(
        partial(made.__init__, None) if inspect.isclass(function) else made
    )
    named = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(*given, **named)
    except TypeError as error:
        takes = "a key, and then " * len(given) + f"any of {', '.join(offered)}, by name"
        raise Unfit(f"{what} may take {takes}; but it is {error}") from None
    return function(*given, **named)
