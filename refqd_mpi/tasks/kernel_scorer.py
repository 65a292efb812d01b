"""Scores genotypes with a kernel of the SIMD compiler, where a call of XLA would cost more."""

import ctypes
import inspect
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.common.cache import cached
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.simd import Kernel, compile_function, compiler_identity, machine
from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.routine import address_of
from refqd_mpi.tasks.numerics import fixed_numerics
from refqd_mpi.tasks.scorer import Scorer

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)
"""A kernel takes the addresses of its inputs and outputs, and the batch's size."""


class KernelScorer(Scorer):
    """Has one genotype in each lane, so that no score depends on its neighbours or on a chunk.

    The `function` maps (size,) values to a fitness and a descriptor, in JAX. Its kernel is cached
    under the text of its file, so it must use no code of another.
    """

    may_alter_genotypes = False

    def __init__(self, function: Callable[..., Any], size: int) -> None:
        super().__init__(function, 1, jit=False)

        def compiled() -> bytes:
            with fixed_numerics():
                return compile_function(function, [np.zeros(size, np.float32)]).to_bytes()

        source = Path(inspect.getfile(function)).read_text(encoding="utf-8")
        identity = [function.__name__, str(size), source, *compiler_identity()]
        self._kernel = Kernel.from_bytes(
            cached(f"{function.__name__}-function", identity, compiled)
        )
        self._call = _SIGNATURE(machine.load(self._kernel.code, ENTRY))

    def __call__(
        self, genotypes: Any, keys: np.ndarray, ends: np.ndarray | None = None
    ) -> Evaluations:
        kernel, n = self._kernel, len(keys)
        batch = n + -n % kernel.lanes
        arrays = [
            np.empty((*shape, batch), dtype) for shape, dtype in kernel.inputs + kernel.outputs
        ]
        values, fitness, descriptors = arrays
        values[:, :n], values[:, n:] = genotypes.T, 0
        self._call(struct.pack("3q", *map(address_of, arrays)), batch)
        return Evaluations(fitness[:n], np.column_stack(tuple(descriptors[:, :n])), np.ones(n), [])
