"""A compiled function: how to make one, store it, and call it inside `jax.jit`."""

import functools
import hashlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp

from refqd_mpi.simd import machine
from refqd_mpi.simd.codegen import write_kernel
from refqd_mpi.simd.graph import Graph, Ids
from refqd_mpi.simd.handler import HANDLER, Header, read_header, register, write_handler
from refqd_mpi.simd.interpreter import Interpreter, Rule, is_key
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.rules import RULES
from refqd_mpi.simd.scalars import LANE_TYPES
from refqd_mpi.simd.unsupported import Unsupported

Signature = tuple[tuple[tuple[int, ...], str], ...]
"""The shape and type name of each array of one call."""

_REGISTERING = threading.Lock()


@dataclass(frozen=True)
class Kernel:
    """Compiled code that acts like `jax.vmap(function, in_axes=-1, out_axes=-1)`.

    The outputs come as a flat list. A call's result depends neither on its place in the batch nor
    on the other calls.
    """

    code: bytes
    lanes: int
    inputs: Signature
    outputs: Signature
    n_shared: int = 0
    """How many of the last inputs are the same for all calls, and have no batch axis."""

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        batch, n_batched = arrays[0].shape[-1], len(self.inputs) - self.n_shared
        given = [(x.shape, x.dtype.name) for x in arrays]
        wanted = [((*shape, batch), dtype) for shape, dtype in self.inputs[:n_batched]]
        if batch == 0 or given != [*wanted, *self.inputs[n_batched:]]:
            raise ValueError(f"the kernel takes {self.inputs} and a batch axis, not {given}")
        spare = -batch % self.lanes
        padded = [*(_widen(x, spare) for x in arrays[:n_batched]), *arrays[n_batched:]]
        results = [jax.ShapeDtypeStruct((*s, batch + spare), dtype) for s, dtype in self.outputs]
        with _REGISTERING:  # Threads may trace at once, and XLA refuses a second handler.
            target = self._target()
        call = jax.ffi.ffi_call(target, results, input_output_aliases=self._reused_buffers())
        return [x[..., :batch] for x in call(*padded)]

    def to_bytes(self) -> bytes:
        """Return the kernel as it is cached: a line of JSON, and then the object code."""
        return (
            json.dumps([self.lanes, self.n_shared, self.inputs, self.outputs]).encode()
            + b"\n"
            + self.code
        )

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Return the kernel that `to_bytes` wrote."""
        description, code = data.split(b"\n", 1)
        lanes, n_shared, *signatures = json.loads(description)
        inputs, outputs = (tuple((tuple(s), dtype) for s, dtype in rows) for rows in signatures)
        return cls(code, lanes, inputs, outputs, n_shared)

    def _target(self) -> str:
        return _register(self.code)

    def _reused_buffers(self) -> dict[int, int]:
        """Return the output that may overwrite each of some inputs."""
        return {}


def compile_function(
    function: Callable[..., Any],
    examples: Sequence[Any],
    processor: Processor | None = None,
    exact: bool = False,
    except_in: tuple[str, ...] = (),
    rules: Mapping[str, Rule] = RULES,
) -> Kernel:
    """Compile a function of one or more arrays shaped like `examples`, by default for this host.

    Args:
        exact: whether zeros keep XLA's signs, and 0 * inf gives NaN. Otherwise products with a
            constant 0 cost nothing.
        except_in: the endings of source files whose code, with all that it calls, is never exact.

    Raises:
        Unsupported: naming the function, type or size that stands in the way.
    """
    processor = processor or Processor.host()
    graph, results, inputs, outputs = trace(function, examples, exact, except_in, rules)
    handler = write_handler(Header(read_header()), len(examples), len(results))
    body = write_kernel(graph, len(examples), results, processor.lanes)
    code = machine.assemble(f"{body}\n{handler}", processor)
    return Kernel(code, processor.lanes, inputs, outputs)


def trace(
    function: Callable[..., Any],
    examples: Sequence[Any],
    exact: bool,
    except_in: tuple[str, ...],
    rules: Mapping[str, Rule] = RULES,
) -> tuple[Graph, list[Ids], Signature, Signature]:
    """Return a function's graph, its outputs' nodes, and the signatures of inputs and outputs."""
    jaxpr = jax.make_jaxpr(function)(*examples)
    for aval in (*jaxpr.in_avals, *jaxpr.out_avals):
        if is_key(aval.dtype) or aval.dtype not in LANE_TYPES:
            raise Unsupported(f"values of type {aval.dtype}")
    interpreter = Interpreter(rules, exact, except_in)
    inputs = [interpreter.graph.inputs(k, x.shape, x.dtype) for k, x in enumerate(jaxpr.in_avals)]
    with jax.default_device(jax.devices("cpu")[0]):
        outputs = interpreter.run(jaxpr, *inputs)
    return interpreter.graph, outputs, _signature(jaxpr.in_avals), _signature(jaxpr.out_avals)


def compiler_identity() -> list[str]:
    """Return all that a kernel depends on besides its function, to key a cache with."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return [
        hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest(),
        *(f"{package} {version(package)}" for package in ("jax", "jaxlib", "llvmlite")),
        repr(Processor.host()),
        read_header(),
    ]


def _widen(x: jax.Array, spare: int) -> jax.Array:
    """Fill spare lanes with a real call, so that they cannot keep a `while` going."""
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, spare)], mode="edge") if spare else x


def _signature(avals: Sequence[Any]) -> Signature:
    return tuple((tuple(aval.shape), aval.dtype.name) for aval in avals)


@functools.cache
def _register(code: bytes) -> str:
    return register(code, machine.load(code, HANDLER), "cpu")
