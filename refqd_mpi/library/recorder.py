"""The public `Recorder`."""

import atexit
import contextlib
import platform
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self, cast

import jax
import numpy as np

from refqd_mpi.algorithms.map_elites.recording import Offer, Recording, Store
from refqd_mpi.algorithms.map_elites.state import State
from refqd_mpi.cluster.resources import survey
from refqd_mpi.cluster.signals import StopSignals
from refqd_mpi.common import global_generators
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.extras import require_alike, shapes_of
from refqd_mpi.common.paths import starting_here
from refqd_mpi.config.catalog import Catalog, recorded_name
from refqd_mpi.config.composition import Tree, compose_runs, validate
from refqd_mpi.config.edits import check_fingerprint
from refqd_mpi.config.words import split_words
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.job.network_check import record_network
from refqd_mpi.job.plan import plan_run, run_of
from refqd_mpi.library.evaluator import Evaluator, Insides
from refqd_mpi.library.parts import Settings, as_words, held_parts, holding, name_parts, versions_of
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.library.scores import Scores
from refqd_mpi.library.subjects import TaskSubject
from refqd_mpi.run.loop import Writer
from refqd_mpi.run.metrics_table import read_columns
from refqd_mpi.run.save_schedule import SaveSchedule
from refqd_mpi.tasks.numerics import fixed_numerics

_SETTINGS = (
    *("out", "seed", "generations", "resume", "run", "code", "checkpoint_", "framework."),
    *("emitter.reeval_factor", "emitter.pareto_front_max_length", "emitter.crowding"),
)


class Recorder:
    """Writes a run folder for a loop of your own. Call it with each batch and its scores.

    It keeps the best genotype of each cell, or with several objectives a front, and measures them
    as any run does. Closing it finishes the run, unless an error ends its `with` block.

    Args:
        evaluator: an Evaluator of a task. The run has its task, its network and by default its
            seed.
        method: what tables and figures call the loop. They add "(recorded)".
        settings: `key=value` words or a dict, for `framework.*`, `emitter.reeval_factor` and the
            settings of MOME's fronts.
        keywords: `out`, `seed`, `run`, `code`, `checkpoint_*` and `resume`, which is "never" by
            default. With `generations`, the run is not finished before that one.

    Attributes:
        path: the run's folder.
        generation: that of the last batch, counted from 0. Before the first it is -1.
    """

    generation: int
    _n_evals: int
    _state: State

    def __init__(
        self, evaluator: Evaluator, method: str, *, settings: Settings = (), **keywords: Any
    ) -> None:
        self._evaluator = Insides(evaluator)
        subject, words = self._evaluator.subject, [*as_words(settings), *as_words(keywords)]
        names = name_parts(subject.setup.all_parts)
        self._held = held_parts(subject.setup.all_parts, names)
        with contextlib.ExitStack() as cleanup:
            self._versions = cleanup.enter_context(versions_of(self._held))
            with starting_here(), self._as_in_a_run():
                tree = _compose(subject, method, words, self._evaluator.episodes)
                tree |= {g: tree[g] | {"name": n} for g, n in names.items() if n in self._held}
                run = self._run = run_of(validate(tree))
                cleanup.callback(run.folder.lock.release)
                self._begin(subject)
            self._open = cleanup.pop_all()
        self.path: Path = run.folder.path.absolute()
        self._schedule = SaveSchedule(run.settings, time.monotonic(), run.algorithm.loop_length)
        self._is_open = self._is_whole = True
        self._note_the_time()
        atexit.register(self._end, False)
        self._open.callback(atexit.unregister, self._end)

    def __call__(self, genotypes: Any, scores: Any) -> None:
        """Record a generation.

        Args:
            genotypes: as the Evaluator takes them.
            scores: their `Scores`, or their (n,) fitnesses and (n, size) descriptors.
        """
        if not self._is_open:
            raise RuntimeError("this Recorder is closed")
        with as_value_errors():
            offer = self._offer(genotypes, scores)
        with _undisturbed(), jax.default_device(self._evaluator.device):
            generation, n_evals, self._is_whole = self.generation + 1, self._n_evals, False
            self._state, row, error = self._algorithm.take(
                self._store, self._state, generation, offer, n_evals + offer.n_evals
            )
            self._written().append(generation, self._state, row)
            self.generation, self._n_evals = generation, n_evals + offer.n_evals
            self._is_whole = True
            if generation and self._schedule.is_due(generation, now := time.monotonic()):
                self._save(is_last=False)
                self._schedule.note_save(now, time.monotonic())
            self._note_the_time()
        if error:
            raise error

    def save(self) -> None:
        """Write a checkpoint and the results now. Do so whenever your loop saves its own state."""
        if not self._is_open:
            raise RuntimeError("this Recorder is closed")
        jax.effects_barrier()  # Compiled calls may still be under way.
        self._save(is_last=False)

    def close(self) -> None:
        """Save the run as finished. One that is left open is saved as unfinished at the exit."""
        self._end(is_last=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._end(is_last=error is None)

    def _begin(self, subject: TaskSubject) -> None:
        """Make the checks of any run's start, and claim the folder."""
        run, resources = self._run, [survey()]
        checkpoint = run.checkpoint = run.folder.inspect(run.settings)
        plan, is_forced = plan_run(run, resources), run.settings.resume.startswith("force")
        earlier, workload = checkpoint.numerics if checkpoint else {}, run.algorithm.workload
        plan.numerics.update(subject.numerics, start_key=subject.start_key.tolist())
        plan.numerics.update(record_network(workload.policy, earlier, run.folder.path, is_forced))
        plan.check_numerics()
        if checkpoint:
            then, now = (numerics.get("fingerprint") for numerics in (earlier, plan.numerics))
            check_fingerprint(workload.task, then, now, run.folder.path, is_forced)
            if earlier["start_key"] != plan.numerics["start_key"]:
                raise Refusal(f"{run.folder.path} was recorded with an Evaluator of another seed")
        self._algorithm, self._planned = cast(Recording, run.algorithm), run.settings.generations
        shape = workload.n_slots, workload.policy.head.n_weights
        self._store = Store(shape, subject.start_key, self._evaluator.play_aside)
        store: Any = self._store
        self.generation, self._n_evals = -1, 0
        if checkpoint:
            self._state = self._algorithm.restore(store, checkpoint.state)
            checkpoint.state.clear()  # It has been copied, and maps a file that will go.
            self.generation = checkpoint.generation
            self._n_evals = int(read_columns(checkpoint.metrics.encode())["n_evals"][-1])
        else:
            self._state, _ = self._algorithm.init(store)
        run.folder.claim()
        self._runtime = {
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "target_generations": self._target(is_last=False),
            "ranks": self._evaluator.ranks,
            "python": platform.python_version(),
            "numerics": plan.numerics,
        }
        self._writer: Writer | None = None

    def _written(self) -> Writer:
        """Nothing is written before the first batch, so a loop that fails at once can try again."""
        if self._writer is None:
            with self._as_in_a_run():
                self._writer = Writer(self._run, cast(Any, self._store), self._runtime)
                self._writer.aim_at(self._target(is_last=False))
        return self._writer

    def _offer(self, genotypes: Any, scores: Any) -> Offer:
        """Return a batch as a run holds it, or refuse it before anything has changed."""
        waited, evaluating = time.perf_counter() - self._since, self._evaluator.seconds - self._used
        subject = self._evaluator.subject
        rows, _ = subject.encode(genotypes)
        if not (isinstance(scores, tuple | list) and len(scores) >= 2):
            raise TypeError(
                "scores should be the Evaluator's, or a pair of fitness and descriptors"
            )
        n, (fitness, descriptors) = len(rows), (np.array(x, float) for x in scores[:2])
        shapes = (n, *subject.fitness_shape), (n, subject.descriptor_size)
        if (fitness.shape, descriptors.shape) != shapes:
            raise Refusal(
                f"the fitness and the descriptors of these genotypes should be {shapes[0]} and "
                f"{shapes[1]}, and are {fitness.shape} and {descriptors.shape}"
            )
        ours = scores if isinstance(scores, Scores) else Scores(fitness, descriptors, np.zeros(n))
        found = Evaluations(fitness, descriptors.astype(np.float32), ours.steps, [], ours.extras)
        if found.sound.any() and len(self._state.archive.slots):
            then, cure = shapes_of(self._state.extras.rows), "Always give it the whole Scores"
            require_alike(then, shapes_of(found.extras), "in the run so far", "now", cure)
        keys = np.tile(subject.start_key, (n, 1)) if ours.start_keys is None else ours.start_keys
        episodes = ours.episodes.steps.shape[1] if ours.episodes else self._evaluator.episodes
        seconds = {"ask_time": max(0.0, waited - evaluating), "evaluate_time": evaluating}
        return Offer(rows, found, keys, n * episodes, seconds)

    def _note_the_time(self) -> None:
        self._since, self._used = time.perf_counter(), self._evaluator.seconds

    def _target(self, is_last: bool) -> int:
        """Until it is closed, the run is always short of its end."""
        return max(self._planned or 0, self.generation + (not is_last), 0)

    def _save(self, is_last: bool) -> None:
        """After an error halfway through a batch, only the last checkpoint can be trusted."""
        if self._is_whole and self.generation >= 0:
            with _undisturbed(), self._as_in_a_run():
                writer = self._written()
                writer.aim_at(self._target(is_last))  # First, so that a kill finishes nothing.
                writer.save(self.generation, self._state)

    def _end(self, is_last: bool) -> None:
        if not self._is_open:
            return
        with self._open:
            try:
                jax.effects_barrier()
            except Exception:
                is_last = False
                raise
            finally:
                self._is_open = False
                self._save(is_last)

    @contextlib.contextmanager
    def _as_in_a_run(self) -> Iterator[None]:
        # On the Evaluator's device, since JAX's own may be waiting for this very call.
        with (
            as_value_errors(),
            fixed_numerics(),
            global_generators.kept(),
            jax.default_device(self._evaluator.device),
            holding(self._held, self._versions),
        ):
            yield


def _compose(subject: TaskSubject, method: str, words: list[str], episodes: int) -> Tree:
    """Return the settings of a run with the subject's task and network."""
    typed, has_fronts, theirs = (
        split_words(words, Catalog()),
        bool(subject.fitness_shape),
        subject.tree,
    )
    for key in (key for key in typed if not key.startswith(_SETTINGS)):
        raise Refusal(f"a Recorder takes the settings {', '.join(_SETTINGS)}, and not {key}")
    if len(subject.setup.trunk):
        raise Refusal("a recorded run has no shared trunk; use run.evaluator(whole=True)")
    emitter = [f"emitter={recorded_name(method, has_fronts)}", f"emitter.samples={episodes}"]
    tree, *others = compose_runs([*emitter, *words], Catalog(), {"resume": "never"})
    if others:
        raise Refusal("a Recorder records one seed")
    tree = {key: theirs[key] for key in ("seed", "engine") if key in theirs} | tree
    tree |= {key: subject.numerics[key] for key in ("chunk_size", "device")}
    has_cells = has_fronts and not subject.setup.origin
    if not (has_cells or any(key.startswith("framework.") for key in typed)):
        tree["framework"] = theirs["framework"]  # A task may have cells of its own.
    return tree | {"task": theirs["task"], "network": theirs["network"]}


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Put off any signal until the block ends. A second Ctrl-C does not wait."""
    signals = StopSignals.of_a_program()
    try:
        with signals.installed():
            yield
    finally:
        for number in signals.numbers:
            signal.raise_signal(number)
