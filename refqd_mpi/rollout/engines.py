"""The two ways to step many episodes at once: XLA's `vmap`, and kernels from `simd`."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any, Literal, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from refqd_mpi.common.cache import cached
from refqd_mpi.rollout import episode
from refqd_mpi.rollout.episode import Tally
from refqd_mpi.simd import Kernel, Processor, compile_function, compiler_identity
from refqd_mpi.tasks.base import JaxTask

EngineName = Literal["simd", "xla"]


class Engine(Protocol):
    """`episode.start` and `episode.advance` for a batch, to be called inside `jax.jit`.

    Keys, actions and tallies have the batch first. The state is the engine's own affair.
    """

    name: EngineName
    lanes: int
    """Batches should be multiples of this."""
    batch_axis: int
    """That of the state's arrays."""

    def start(self, keys: Array) -> tuple[Tally, Any]: ...

    def advance(self, tally: Tally, state: Any, actions: Array) -> tuple[Tally, Any]: ...

    def first_lane(self, state: Any) -> list[Array]:
        """Return the leaves of the first episode's state."""


class XlaEngine:
    """For accelerators, and the reference for the other."""

    name: EngineName = "xla"
    lanes, batch_axis = 1, 0

    def __init__(self, task: JaxTask) -> None:
        dynamics = task.dynamics()
        self._start = jax.vmap(partial(episode.start, dynamics, task.spec))
        self._advance = jax.vmap(partial(episode.advance, dynamics))

    def start(self, keys: Array) -> tuple[Tally, Any]:
        return self._start(keys)

    def advance(self, tally: Tally, state: Any, actions: Array) -> tuple[Tally, Any]:
        return self._advance(tally, state, actions)

    def first_lane(self, state: Any) -> list[Array]:
        return [leaf[0] for leaf in jax.tree.leaves(state)]


class SimdEngine:
    """Needs only the bytes from `compile_kernels`, not the task's code or its imports."""

    name: EngineName = "simd"
    batch_axis = -1

    def __init__(self, kernels: bytes) -> None:
        length, rest = kernels.split(b"\n", 1)
        self.start_kernel = Kernel.from_bytes(rest[: int(length)])
        self.advance_kernel = Kernel.from_bytes(rest[int(length) :])
        self.lanes = self.advance_kernel.lanes

    def start(self, keys: Array) -> tuple[Tally, Any]:
        return self._split(self.start_kernel(keys.T))

    def advance(self, tally: Tally, state: Any, actions: Array) -> tuple[Tally, Any]:
        return self._split(self.advance_kernel(*(x.T for x in tally), *state, actions.T))

    def first_lane(self, state: Any) -> list[Array]:
        return [leaf[..., 0] for leaf in state]

    @staticmethod
    def _split(arrays: list[Array]) -> tuple[Tally, Any]:
        fields = len(Tally._fields)
        return Tally(*(x.T for x in arrays[:fields])), arrays[fields:]


def compile_kernels(task: JaxTask, processor: Processor | None = None) -> bytes:
    """Compile the task for `SimdEngine`.

    Raises:
        Unsupported: if `simd` cannot.
    """
    dynamics, key = task.dynamics(), jax.ShapeDtypeStruct((2,), jnp.uint32)
    start = jax.jit(partial(episode.start, dynamics, task.spec))  # Jitted to be traced only once.
    leaves, structure = jax.tree.flatten(jax.eval_shape(start, key))

    keys = [jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) for leaf in leaves]

    def to_plain(tree: Any) -> list[Array]:
        """Random keys in a task's state enter and leave a kernel as their words."""
        pairs = zip(jax.tree.leaves(tree), keys, strict=True)
        return [jax.random.key_data(x) if is_key else x for x, is_key in pairs]

    def advance(*arrays: Array) -> list[Array]:
        pairs = zip(arrays[:-1], keys, strict=True)
        typed = [jax.random.wrap_key_data(x) if is_key else x for x, is_key in pairs]
        tally, state = jax.tree.unflatten(structure, typed)
        return to_plain(episode.advance(dynamics, tally, state, arrays[-1]))

    action = jax.ShapeDtypeStruct((task.spec.action_size,), jnp.float32)
    examples = [*jax.eval_shape(to_plain, leaves), action]
    second = compile_function(advance, examples, processor).to_bytes()
    first = compile_function(lambda key: to_plain(start(key)), [key], processor).to_bytes()
    return b"%d\n" % len(first) + first + second


def cached_kernels(task: JaxTask) -> bytes:
    """`compile_kernels` for this host, through the disk cache."""
    spec = task.spec
    identity = [
        json.dumps([spec.observation_size, spec.action_size, spec.descriptor_size]),
        *task.identity(),
        *compiler_identity(),
        *(Path(path).read_text(encoding="utf-8") for path in (__file__, episode.__file__)),
    ]
    return cached(re.sub(r"\W", "_", task.name), identity, partial(compile_kernels, task))
