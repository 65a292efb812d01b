"""What users define a policy's network with.

Put a definition in a module of your own, and choose it on the command line by its import path, as
in `network=my_nets:gru`. docs/own-policy.md has examples.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Network:
    """A policy's network: a Flax module, or `init` and `apply` in pure JAX.

    It maps one float32 observation to one value for each action. Continuous actions are clipped to
    [-1, 1], and of discrete ones the highest is taken. A genotype is all of its parameters, which
    must be float32, in the order of `jax.flatten_util.ravel_pytree`.

    To fit any task, a function that is given as `module`, `init` or `memory` may have arguments
    named `observation_size`, `observation_shape` and `action_size`.

    Args:
        module: a Flax Linen module, or a function or class that makes one. One that makes an NNX
            module also takes `rngs`. The module maps an observation to the actions. If it has
            `initialize_carry`, or `memory` is given, it maps (carry, observation) to (carry,
            actions), as Flax's recurrent cells do.
        init: maps a JAX key to random parameters, which are any tree of arrays.
        apply: maps (params, memory, observation) to (memory, actions).
        memory: the memory with which each episode begins: a tree of arrays, or a function that
            returns one. That may also take `params`, for a first memory that is evolved.
    """

    module: Any = None
    _: KW_ONLY
    init: Callable[..., Any] | None = None
    apply: Callable[[Any, Any, Any], tuple[Any, Any]] | None = None
    memory: Any = None

    def __post_init__(self) -> None:
        if self.module is None and callable(self.init) and callable(self.apply):
            return
        if not callable(self.module) or self.init is not None or self.apply is not None:
            raise ValueError("a Network takes a Flax module, or else the functions init and apply")


def as_network(given: Any) -> Network:
    """Return a definition as it is, or make one of a Flax module or of what makes such a module."""
    return given if isinstance(given, Network) else Network(given)
