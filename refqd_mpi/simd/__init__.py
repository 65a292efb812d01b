"""Compiles a small JAX function to vector machine code, with one call of it in each lane.

A lane is one element of a vector register, and a kernel is a function compiled in this way.
`interpreter` turns the jaxpr into a `graph` of scalars. `guards` finds what a lane can do without,
`schedule` orders the work, and `codegen` writes it as LLVM IR. `machine` makes object code of that,
and `kernel` calls the code from inside `jax.jit`. `network` compiles a step of a network, for which
each lane has weights of its own. `cuda` writes the same graphs for a GPU.
"""

from refqd_mpi.simd.dense import dense
from refqd_mpi.simd.kernel import Kernel, compile_function, compiler_identity
from refqd_mpi.simd.machine import Processor
from refqd_mpi.simd.network import NetworkKernel, compile_network
from refqd_mpi.simd.unsupported import Crash, Unsupported

__all__ = [
    "Crash",
    "Kernel",
    "NetworkKernel",
    "Processor",
    "Unsupported",
    "compile_function",
    "compile_network",
    "compiler_identity",
    "dense",
]
