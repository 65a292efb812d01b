"""The public `Evaluator`."""

import atexit
import dataclasses
import numbers
import os
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any, Literal, Self

import jax
import numpy as np

from refqd_mpi.cluster.borrowed_comm import BorrowedComm
from refqd_mpi.cluster.devices import Devices, cpu_device, prepare_programs_gpus, programs_gpus
from refqd_mpi.cluster.environment import anchor_cache
from refqd_mpi.cluster.placement import place
from refqd_mpi.cluster.world import World
from refqd_mpi.common import global_generators
from refqd_mpi.common.run_settings import DEFAULT_TIMEOUT
from refqd_mpi.definitions import BraxTask, FunctionTask, GymTask, JaxTask, MujocoTask
from refqd_mpi.evaluator.evaluator import RolloutFailed
from refqd_mpi.evaluator.operators import STORED
from refqd_mpi.evaluator.recipes import RECIPE, OperatorTable
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.job.ranks import survey_all
from refqd_mpi.job.start import start_evaluator
from refqd_mpi.library.parts import Settings, as_words, given_parts
from refqd_mpi.library.qdax_scoring import Sizes, score_for_qdax
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.library.scores import Scores, scores_of
from refqd_mpi.library.setup import Setup
from refqd_mpi.library.subjects import FunctionSubject, TaskSubject
from refqd_mpi.tasks.scorer import Scorer

_FOR_EVER = 1e8  # Seconds. The user's optimiser may think for as long as it likes.
_WORKLOAD = Workload(  # Genotypes come with each call, so nothing is built or stored.
    genotype_size=1, n_slots=1, operators=OperatorTable({"given": STORED}), survives_errors=True
)
_TASKS = (str, os.PathLike, Setup, FunctionTask, JaxTask, BraxTask, GymTask, MujocoTask)
_BYTES_AT_ONCE = 1 << 26  # Of the genotypes' copies for several episodes.


class Evaluator:
    """Scores batches of genotypes on all ranks, with the same result on any number of them.

    Every rank makes one. On rank 0 that returns, and the others work for it until it closes.

    Args:
        subject: a task's name or its definition. Or a function from a genotype to its fitness, or
            to a tuple of fitness, descriptor, perhaps steps, and perhaps a dict of extras.
        network: for a task, the policy's name, its definition or a Flax module.
        settings: for a task, `key=value` words or a dict, for `task.*`, `network.*`, `seed` and
            `engine`.
        episodes: how often each genotype is evaluated. Its scores are the means.
        trajectories: whether a task's scores hold every step.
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
        subject: Any,
        /,
        *,
        network: Any = None,
        settings: Settings = (),
        episodes: int = 1,
        trajectories: bool = False,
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
        is_task = isinstance(subject, _TASKS)
        if chunk_size is None:
            chunk_size = 16 if is_task or jit or batched else 1
        _check_counts(n_objectives=n_objectives, episodes=episodes, chunk_size=chunk_size)
        for_tasks = bool(words := as_words(settings)) or network is not None or trajectories
        for_functions = jit or batched or stochastic or n_objectives > 1
        _check(subject, for_functions if is_task else for_tasks, device, timeout)
        setup = subject
        if is_task and not isinstance(subject, Setup):
            setup = Setup(given_parts(task=subject, network=network), words)
        anchor_cache()
        if device == "gpu":
            prepare_programs_gpus()
        with as_value_errors():
            self._borrowed = BorrowedComm(comm, min(timeout, _FOR_EVER))
        world, self._exit_workers = self._borrowed.world, exit_workers
        self.is_root: bool = world.rank == 0
        self._subject: FunctionSubject | TaskSubject
        with as_value_errors(), self._borrowed.failing_together(), global_generators.kept():
            # A client of its own has one thread, and can be called from inside the user's jit.
            gpu = _own_gpu(world) if device == "gpu" else None
            chosen = gpu or cpu_device()
            if is_task:
                self._subject = TaskSubject(world, setup, chunk_size, gpu, trajectories)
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
        self._lock, self._calls, self._episodes = threading.Lock(), 0, episodes
        self._device, self._seconds = chosen, 0.0
        self._none: Evaluations | None = None  # Of no genotypes, in the latest results' shapes.
        if self.is_root:
            atexit.register(self.close)
            return
        self._subject.close()
        self._borrowed.give_back(ranks_stay=not exit_workers)
        if exit_workers:
            sys.exit(0)

    def __call__(
        self,
        genotypes: Any,
        seed: int | None = None,
        *,
        episodes: int | None = None,
        start_keys: Any = None,
    ) -> Scores:
        """Score an array, or a tree of arrays, with the batch first.

        An error or a `sys.exit` in the function, on any rank, is a `RuntimeError`.

        Args:
            seed: any chance derives from this and from a genotype's place in the batch. By default
                it is the number of earlier calls. But unless `task.random_starts`, all genotypes of
                all calls have the same start for each episode, which the setting `seed` picks.
            episodes: in place of the Evaluator's own number.
            start_keys: (n, 2), to play one episode of each genotype again. Scores and a run's
                archive hold such keys.
        """
        if episodes is None:
            episodes = self._episodes if start_keys is None else 1
        _check_counts(episodes=episodes)
        with self._lock:
            self._require_open()
            began, (rows, context) = time.perf_counter(), self._subject.encode(genotypes)
            if (n := len(rows)) == 0:
                return self._no_scores(episodes)
            if start_keys is None:
                keys = self._subject.start_keys(self._calls if seed is None else seed, episodes, n)
            else:
                keys = _given_keys(start_keys, episodes, n)
            self._calls += 1
            steps, at_once = self._subject.blank_steps(episodes, n), _episodes_at_once(rows)
            with self._borrowed.failing_together(RolloutFailed), global_generators.kept():
                rounds = [
                    self._play(rows, context, keys[first : first + at_once], steps is not None)
                    for first in range(0, episodes, at_once)
                ]
            self._none = rounds[-1].first(0)
            self._seconds += time.perf_counter() - began
            return scores_of(rounds, keys, steps)

    def scoring_function(
        self,
        genotypes: Any,
        key: Any,
        *,
        transition: Any = None,
        then: Callable[[Any, Scores], Any] | None = None,
    ) -> tuple[Any, Any, dict[str, Any]]:
        """Score in QDax's form, also inside `jit` and `scan`.

        The extra scores hold `steps`, the task's extras and, with `trajectories`, `transitions`. An
        extra of one of those two names is under `extras/NAME`. If the very first call is compiled,
        one genotype is tried first, for the shapes: zeros for a function, and else a random one.

        Args:
            key: the JAX key from which any chance derives.
            transition: the class of the `transitions`, if not QDax's `QDTransition`.
            then: is called with the genotypes and their `Scores`, outside any compiled code.
        """

        def score(genotypes: Any, seed: int) -> Scores:
            scores = self(genotypes, seed)
            if then:
                then(genotypes, scores)
            return scores

        return score_for_qdax(score, self._shapes_for, genotypes, key, transition)

    @property
    def env(self) -> Sizes:
        """A task's sizes and descriptor limits. QDax's emitters take this as their `env`."""
        task = _task_subject(self, "has sizes").task
        return Sizes.of(task.spec, task.episode_len * self._episodes)

    def random_genotypes(self, n: int, seed: int = 0) -> np.ndarray:
        """Return (n, weights) genotypes for a task, such as a run would start with."""
        draw = _task_subject(self, "has random genotypes").random_genotype
        rng = np.random.default_rng(seed)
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
                self._subject.close()
                self._borrowed.give_back(ranks_stay=not self._exit_workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if self._ranks is None:
            raise RuntimeError("this Evaluator is closed" if self.is_root else "not rank 0")

    def _play(self, rows: np.ndarray, context: Any, keys: np.ndarray, records: bool) -> Evaluations:
        """Evaluate n genotypes from each of their (episodes, n, 2) keys."""
        assert self._ranks
        recipes = np.zeros(len(keys) * len(rows), RECIPE)
        recipes["seed"] = keys.reshape(-1, 2)
        given = np.tile(rows, (len(keys), 1)) if len(keys) > 1 else rows
        return self._ranks.evaluate(
            recipes, context, transitions=records, separate_starts=True, given=given
        )

    def _no_scores(self, episodes: int) -> Scores:
        subject = self._subject
        shapes = (subject.fitness_shape, (subject.descriptor_size or 0,))
        fitness, descriptors = (np.zeros((0, *shape)) for shape in shapes)
        none = self._none or Evaluations(fitness, descriptors, np.zeros(0, int), [])
        keys = np.zeros((episodes, 0, 2), np.uint32)
        return scores_of([none], keys, subject.blank_steps(episodes, 0))

    def _shapes_for(self, traced: Any) -> Scores:
        """Return the scores of no genotypes. Only an evaluation tells all of their shapes."""
        if self._none is None:
            with jax.core.eval_context():
                if isinstance(self._subject, TaskSubject):
                    self(self.random_genotypes(1), episodes=1)
                    self._calls -= 1
                else:
                    zeros = jax.tree.map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), traced)
                    self(zeros, episodes=1)
        return self._no_scores(self._episodes)


class Insides:
    """What a `Recorder` needs of an open Evaluator of a task, and users do not."""

    def __init__(self, evaluator: Evaluator) -> None:
        if not isinstance(evaluator, Evaluator):
            raise TypeError(f"it needs an Evaluator, and not a {type(evaluator).__name__}")
        evaluator._require_open()
        self._evaluator, self.subject = evaluator, _task_subject(evaluator, "can be recorded")
        self.device, self.episodes = evaluator._device, evaluator._episodes
        self.ranks = evaluator._borrowed.world.size

    @property
    def seconds(self) -> float:
        """The time that the user's calls have taken."""
        return self._evaluator._seconds

    def play_aside(self, genotypes: np.ndarray, keys: np.ndarray) -> Evaluations:
        """Score (n, weights) genotypes from (n, 2) keys, and change no later call's chance."""
        evaluator, (rows, context) = self._evaluator, self.subject.encode(genotypes)
        with evaluator._lock:
            evaluator._require_open()
            with evaluator._borrowed.failing_together(RolloutFailed), global_generators.kept():
                return evaluator._play(rows, context, keys[None], records=False)


def _own_gpu(world: World) -> Any:
    resources = survey_all(world)
    if not resources[0].cuda_version and entry_points(group="jax_plugins"):  # Not NVIDIA's.
        return programs_gpus([world.node.rank])[0]
    numbers = world.decide(lambda: [own.gpus[0] for own in place("gpu", world.nodes, resources)])
    return programs_gpus([numbers[world.rank]])[0]


def _task_subject(evaluator: Evaluator, what: str) -> TaskSubject:
    if not isinstance(evaluator._subject, TaskSubject):
        raise TypeError(f"only a task {what}; refqd_mpi.FunctionTask makes one of a function")
    return evaluator._subject


def _episodes_at_once(rows: np.ndarray) -> int:
    return max(1, _BYTES_AT_ONCE // max(1, rows.nbytes))


def _given_keys(start_keys: Any, episodes: int, n: int) -> np.ndarray:
    keys = np.array(start_keys)
    if episodes != 1:
        raise ValueError(f"start_keys are for one episode of each genotype, and not {episodes}")
    if (keys.shape, keys.dtype) != ((n, 2), np.uint32):
        raise ValueError(f"start_keys should be ({n}, 2) uint32, and are {keys.shape} {keys.dtype}")
    return keys[None]


def _check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not (isinstance(count, int | numbers.Integral) and int(count) > 0):
            raise ValueError(f"{name} should be a whole number above 0; got {count!r}")


def _check(subject: Any, has_the_others_options: bool, device: str, timeout: float) -> None:
    if not (isinstance(subject, _TASKS) or callable(subject)):
        raise TypeError(
            "an Evaluator takes a function, a task's name or its definition; this is of type "
            f"{type(subject).__name__}"
        )
    if has_the_others_options:
        raise ValueError(
            "network, settings and trajectories are for a task; jit, batched, stochastic and "
            "n_objectives are for a function"
        )
    if not timeout > 0:
        raise ValueError(f"timeout should be above 0; got {timeout!r}")
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device should be 'cpu' or 'gpu'; got {device!r}")
