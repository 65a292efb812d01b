"""The public `Evaluator`."""

import atexit
import dataclasses
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np
from jax.experimental import io_callback

from refqd_mpi.cluster.borrowed_comm import BorrowedComm
from refqd_mpi.cluster.devices import Devices, cpu_device
from refqd_mpi.cluster.environment import anchor_cache
from refqd_mpi.common import global_generators, randomness
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT
from refqd_mpi.evaluator.evaluator import RolloutFailed
from refqd_mpi.evaluator.operators import STORED
from refqd_mpi.evaluator.recipes import RECIPE, OperatorTable
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.job.start import start_evaluator
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.library.subjects import FunctionSubject, TaskSubject
from refqd_mpi.tasks.scorer import Scorer

_FOR_EVER = 1e8  # Seconds. The user's optimiser may think for as long as it likes.
_WORKLOAD = Workload(  # Genotypes come with each call, so nothing is built or stored.
    genotype_size=1, n_slots=1, operators=OperatorTable({"given": STORED}), survives_errors=True
)


class Scores(NamedTuple):
    """The results of a batch of n genotypes."""

    fitness: np.ndarray
    """(n,) or (n, objectives) float64."""
    descriptors: np.ndarray
    """(n, descriptor size) float64."""
    steps: np.ndarray
    """(n,) int64."""


class Evaluator:
    """Scores batches of genotypes on all ranks, with the same result on any number of them.

    Every rank makes one. On rank 0 that returns, and the others work for it until it closes.

    Args:
        subject: a task's name, or a function from a genotype to its fitness, or to a tuple of
            fitness, descriptor and perhaps steps.
        settings: for a task, `key=value` words for `task.*`, `network`, `seed` and `engine`.
        jit: whether the function is pure JAX, to be compiled.
        batched: whether it takes and gives a whole chunk.
        stochastic: whether it also takes a JAX key, or without `jit` a NumPy generator.
        n_objectives: the values in the function's fitness. A task knows its own.
        chunk_size: genotypes in one call of a compiled or batched function; by default 16.
        device: where compiled code runs. The ranks of a node take its GPUs in turn.
        comm: an mpi4py communicator; by default all ranks.
        timeout: the seconds for which rank 0 waits for the others.
        exit_workers: whether the other ranks exit once rank 0 closes. If not, they then return.

    Attributes:
        is_root: whether this is rank 0.
    """

    def __init__(
        self,
        subject: str | Callable[..., Any],
        /,
        *,
        settings: Sequence[str] = (),
        jit: bool = False,
        batched: bool = False,
        stochastic: bool = False,
        n_objectives: int = 1,
        chunk_size: int | None = None,
        device: Literal["cpu", "gpu"] = "cpu",
        comm: Any = None,
        timeout: float = DEFAULT_TIMEOUT,
        exit_workers: bool = True,
    ) -> None:
        if chunk_size is None:
            chunk_size = 16 if isinstance(subject, str) or jit or batched else 1
        if not isinstance(n_objectives, int) or n_objectives < 1:
            raise ValueError(f"n_objectives should be a whole number above 0; got {n_objectives!r}")
        has_options = jit or batched or stochastic or n_objectives > 1
        _check(subject, settings, has_options, chunk_size, device, timeout)
        anchor_cache()
        with as_value_errors():
            self._borrowed = BorrowedComm(comm, min(timeout, _FOR_EVER))
        world, self._exit_workers = self._borrowed.world, exit_workers
        self.is_root: bool = world.rank == 0
        self._subject: FunctionSubject | TaskSubject
        with as_value_errors(), self._borrowed.failing_together(), global_generators.kept():
            # A client of its own has one thread, and can be called from inside the user's jit.
            gpus = jax.local_devices(backend="gpu") if device == "gpu" else []
            chosen = gpus[world.node.rank % len(gpus)] if gpus else cpu_device()
            if isinstance(subject, str):
                self._subject = TaskSubject(world, subject, settings, chunk_size, bool(gpus))
            else:
                scorer = Scorer(
                    subject,
                    chunk_size,
                    jit,
                    batched,
                    stochastic,
                    n_objectives=n_objectives,
                    declared_by="n_objectives",
                )
                self._subject = FunctionSubject(scorer, chunk_size, not (jit or batched))
            devices, patience = Devices([chosen], None, None), None if self.is_root else _FOR_EVER
            workload = dataclasses.replace(_WORKLOAD, is_uneven=self._subject.is_uneven)
            self._ranks = start_evaluator(world, workload, self._subject, devices, patience)
        self._lock, self._calls = threading.Lock(), 0
        self._descriptor_size: int | None = self._subject.descriptor_size
        if self.is_root:
            atexit.register(self.close)
            return
        self._borrowed.give_back(ranks_stay=not exit_workers)
        if exit_workers:
            sys.exit(0)

    def __call__(self, genotypes: Any, seed: int | None = None) -> Scores:
        """Score an array, or a tree of arrays, with the batch first.

        Any chance derives from `seed`, by default the number of earlier calls, and a genotype's
        place in the batch. But unless `task.random_starts`, a task has one start, which the setting
        `seed` picks. An error or a `sys.exit` in the function, on any rank, is a `RuntimeError`.
        """
        with self._lock:
            if self._ranks is None:
                raise RuntimeError("this Evaluator is closed" if self.is_root else "not rank 0")
            rows, context = self._subject.encode(genotypes)
            if len(rows) == 0:
                empty = np.zeros((0, self._descriptor_size or 0))
                fitness = np.zeros((0, *self._subject.fitness_shape))
                return Scores(fitness, empty, np.zeros(0, np.int64))
            recipes, number = np.zeros(len(rows), RECIPE), self._calls if seed is None else seed
            recipes["seed"] = randomness.keys(number, "evaluator", 0, len(rows))
            self._calls += 1
            with self._borrowed.failing_together(RolloutFailed), global_generators.kept():
                separate_starts = self._subject.separate_starts
                found = self._ranks.evaluate(
                    recipes, context, separate_starts=separate_starts, given=rows
                )
            fitness, descriptors, steps, *_ = found
            self._descriptor_size = descriptors.shape[1]
            return Scores(fitness.astype(float), descriptors.astype(float), steps.astype(np.int64))

    def scoring_function(self, genotypes: Any, key: Any) -> tuple[Any, Any, dict[str, Any]]:
        """Score in QDax's form, also inside `jit` and `scan`. The extra scores hold `steps`.

        If the very first call is compiled, a function is first tried on a genotype of zeros, for
        the length of its descriptor.
        """
        kinds = [jax.dtypes.canonicalize_dtype(kind) for kind in (float, float, int)]

        def score(genotypes: Any, words: Any) -> list[np.ndarray]:
            scores = self(genotypes, int.from_bytes(np.asarray(words).tobytes(), "little"))
            return [x.astype(kind) for x, kind in zip(scores, kinds, strict=True)]

        inputs = (genotypes, jax.random.key_data(key))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs)):
            n, size = len(jax.tree.leaves(genotypes)[0]), self._size_for(genotypes)
            sizes = [(n, *self._subject.fitness_shape), (n, size), (n,)]
            shapes = list(map(jax.ShapeDtypeStruct, sizes, kinds))
            fitness, descriptors, steps = io_callback(score, shapes, *inputs)
        else:
            fitness, descriptors, steps = map(jax.numpy.asarray, score(*inputs))
        return fitness, descriptors, {"steps": steps}

    def random_genotypes(self, n: int, seed: int = 0) -> np.ndarray:
        """Return (n, weights) genotypes for a task, such as a run would start with."""
        if not isinstance(self._subject, TaskSubject):
            raise TypeError("only a task has random genotypes")
        draw, rng = self._subject.random_genotype, np.random.default_rng(seed)
        return np.array([draw(rng) for _ in range(n)], np.float32)

    def close(self) -> None:
        """Release the other ranks. This also happens when rank 0 exits."""
        if self._ranks is None:
            return
        jax.effects_barrier()  # Compiled calls may still be under way.
        with self._lock:
            ranks, self._ranks = self._ranks, None
            atexit.unregister(self.close)
            with self._borrowed.failing_together():
                ranks.close()
                self._borrowed.give_back(ranks_stay=not self._exit_workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _size_for(self, traced: Any) -> int:
        if self._descriptor_size is None:
            zeros = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), traced)
            with jax.core.eval_context():
                return int(self(zeros).descriptors.shape[1])
        return self._descriptor_size


def _check(
    subject: Any, settings: Any, has_options: bool, chunk_size: Any, device: str, timeout: float
) -> None:
    is_task = isinstance(subject, str)
    if not (is_task or callable(subject)):
        raise TypeError(
            "an Evaluator takes a function or a task's name; that of a definition in this script "
            "is '__main__:name'"
        )
    if not isinstance(settings, list | tuple):
        raise TypeError("settings should be a list of words, such as ['task.episode_len=100']")
    if has_options if is_task else settings:
        raise ValueError(
            "settings are for a task; jit, batched, stochastic and n_objectives are for a function"
        )
    if not isinstance(chunk_size, int) or chunk_size < 1 or not timeout > 0:
        raise ValueError("chunk_size should be a whole number, and it and timeout above 0")
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device should be 'cpu' or 'gpu'; got {device!r}")
