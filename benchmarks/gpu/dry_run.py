"""Finds the programs that a job gives its GPU, by running the job on one that computes nothing.

Import this before the package, whose calls of `jax.jit` it must see.
"""

import contextlib
import functools
import importlib
import io
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from refqd_mpi.common.cuda_driver import Gpu, LoadedKernel

_CARD = Gpu(0, "", "H100", 80 << 30, 9.0, 13.0)
_NOWHERE = LoadedKernel(0, 0, 0)


class Call(NamedTuple):
    """A jitted function, and its arguments with shapes in place of arrays."""

    name: str
    jitted: Any
    args: Any
    kwargs: Any


class DryGpu:
    """Notes each call that is meant for it, and returns ones. That keeps a run going.

    Attributes:
        calls: the different calls of the last job.
        kernels: those of its `CudaEngine`, if it had one.
    """

    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}
        self.kernels = b""
        self._device: Any = None
        jax.jit = functools.partial(self._jit, jax.jit)

    def train(self, world: Any, words: Sequence[str]) -> None:
        """Run a job's random generation, and one of the emitter's own."""
        command = importlib.import_module("refqd_mpi.cli.train")
        catalog = importlib.import_module("refqd_mpi.config.catalog").Catalog()
        self._device = importlib.import_module("refqd_mpi.cluster.devices").cpu_device()
        self.calls, self.kernels = {}, b""
        with self._in_place_of_a_card(), tempfile.TemporaryDirectory() as folder:
            command.run(world, [*words, "generations=1", f"out={folder}"], catalog)

    @contextlib.contextmanager
    def _in_place_of_a_card(self) -> Iterator[None]:
        def unchecked(_task: Any, kernels: bytes, _gpu: Any) -> bytes:
            self.kernels = kernels
            return kernels

        with (
            mock.patch("refqd_mpi.cluster.resources.visible_gpus", lambda: [_CARD]),
            mock.patch("refqd_mpi.cluster.devices._start_backends", lambda _: [self._device]),
            mock.patch("refqd_mpi.job.start.check_on_gpu", unchecked),
            mock.patch("refqd_mpi.common.cuda_driver.load_kernel", lambda *_: _NOWHERE),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield

    def _jit(self, jit: Callable[..., Any], function: Any, **options: Any) -> Any:
        jitted, named = jit(function, **options), getattr(function, "func", function)
        if not getattr(named, "__module__", "").startswith("refqd_mpi"):
            return jitted
        name = f"{named.__module__.removeprefix('refqd_mpi.')}.{named.__name__.lstrip('_')}"

        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._is_for_the_gpu(jax.tree.leaves((args, kwargs))):
                return jitted(*args, **kwargs)
            args, kwargs = jax.tree.map(_shape_of, (args, kwargs))
            self.calls[f"{name} {args} {kwargs}"] = Call(name, jitted, args, kwargs)
            results = jitted.eval_shape(*args, **kwargs)
            return jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype, device=self._device), results)

        return call

    def _is_for_the_gpu(self, leaves: list[Any]) -> bool:
        if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in leaves):
            return False
        placed = [x.device for x in leaves if isinstance(x, jax.Array) and x.committed]
        return self._device is (placed or [jax.default_device.value])[0]


def _shape_of(x: Any) -> Any:
    is_array = isinstance(x, np.ndarray | np.generic | jax.Array)
    return jax.ShapeDtypeStruct(x.shape, x.dtype) if is_array else x
