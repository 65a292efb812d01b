"""The generations of MAP-Elites."""

import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.algorithms.base import Algorithm, Forecast, Row
from refqd_mpi.algorithms.map_elites.generation import Generation, recipes_of
from refqd_mpi.algorithms.map_elites.history import History
from refqd_mpi.algorithms.map_elites.measured import MEASURED, Measured
from refqd_mpi.algorithms.map_elites.measurement import Measurement
from refqd_mpi.algorithms.map_elites.notes import Notes
from refqd_mpi.algorithms.map_elites.schedule import Schedule
from refqd_mpi.algorithms.map_elites.sizes import Sizes
from refqd_mpi.algorithms.map_elites.slot_extras import SlotExtras
from refqd_mpi.algorithms.map_elites.state import State
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.archives.base import AddInfo, Archive, Entries
from refqd_mpi.archives.cells import Cells, Tessellation, cells_of
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import located
from refqd_mpi.common.extras import stored
from refqd_mpi.common.last_result import LastResult
from refqd_mpi.common.memory import Need
from refqd_mpi.common.randomness import Streams
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.common.trees import Arrays, Rows, Storable
from refqd_mpi.emitters.base import Batch
from refqd_mpi.emitters.operators import random_genotype, within
from refqd_mpi.emitters.settings import EmitterSettings
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.operators import STORED
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.evaluator.rollout import Evaluations
from refqd_mpi.policies.policy import Policy
from refqd_mpi.results.elites import Origin, SavedElites
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)
_PHASES = ("ask_time", "evaluate_time", "commit_time", "refresh_time", "train_time")


class MapElites(Algorithm[State]):
    """Runs any emitter with any archive. Its metrics and results describe the run's cells.

    With `overlap`, training lags by one generation, so that it can run beside the evaluation. The
    lag is the same on one rank as on many. A checkpoint need not record it, because the next step
    always runs the previous generation's training.
    """

    result_name = "archive.npz"

    def __init__(
        self,
        task: Task,
        policy: Policy,
        emitter: EmitterSettings,
        tessellation: Tessellation,
        seed: int,
        overlap: bool,
        measures: bool = True,
        init: Path | None = None,
    ) -> None:
        """Without `measures` the search is the same, but has no measurements and no history.

        With `init`, generation 0 is that run's elites in place of a random batch.
        """
        self._init = init
        self._saved_elites: SavedElites | None = None
        self._task, self._spec, self._policy, self._settings = task, task.spec, policy, emitter
        self._tessellation, self._seed, self._measures = tessellation, seed, measures
        self._start_key = task.start_key(seed)  # Refuses a seed that the task cannot take.
        self._separate_starts = task.separate_starts
        self._cells: Cells | None = None
        n_cells = tessellation.n_cells
        self._emitter = emitter.build(replace(task.spec, episode_len=task.episode_len), policy)
        self._records = self._emitter.learns or self._emitter.needs_transitions
        self._reporting = emitter.reporting(task.spec)
        self.headline = self._reporting.headline
        if self._emitter.learns:
            self.learns = "meanwhile" if overlap else "in turn"
        self._batch_size = emitter.env_batch_size
        self._n_slots = emitter.capacity(n_cells) + self._batch_size
        # A generation mostly begins with the slots that the last one ended with.
        self._is_free = LastResult(functools.partial(_all_but, n_slots=self._n_slots))
        replays = emitter.extraction_cost * emitter.replay_samples
        self.schedule = Schedule(
            batch_size=self._batch_size * emitter.samples + replays + self._emitter.n_extra,
            loop_length=task.log_period,
            loops_per_period=task.reeval_period * emitter.reeval_factor,
            refresh_cost=emitter.refresh_cost(n_cells) * emitter.replay_samples,
            episode_len=task.episode_len,
        )
        self.generations = self.schedule.generations_for(task.total_steps)
        self.loop_length, self.period = self.schedule.loop_length, self.schedule.period
        if emitter.shares_trunk:
            self.side_results = {MEASURED: "the policies that earned the last reeval_* scores"}
        sharing = "" if emitter.shares_trunk else ", or share a trunk with one of the Ref emitters"
        random = random_genotype(policy, self._spec)
        operators = {"random": random, "stored": STORED, **self._emitter.operators}
        if self._spec.genotype_bounds:
            operators = within(*self._spec.genotype_bounds, operators)
        self._operators = OperatorTable(operators)
        self.workload = TaskWorkload(
            task=task,
            policy=policy,
            operators=self._operators,
            n_slots=self._n_slots,
            batch_size=self._batch_size,
            n_extra=self.schedule.batch_size - self._batch_size,
            records_transitions=self._records,
            learner=self._emitter.learner,
            store_on_device=emitter.stores_on_gpu,
            stays_on_device=self._emitter.stays_on_device,
            gradient_work=self._emitter.gradient_work(),
            batch_setting="emitter.env_batch_size",
            store_remedy=f"{emitter.capacity_settings}, emitter.env_batch_size or the network's "
            f"layer sizes{sharing}",
        )
        self._measurement = Measurement(self._emitter, emitter, self._reporting)
        self._sizes = Sizes(policy, self._emitter, emitter, self._reporting, tessellation)

    def memory_needs(self) -> list[Need]:
        return self._sizes.memory_needs()

    def forecast(self, generations: int) -> Forecast:
        return self._sizes.forecast(generations, self.schedule)

    def budget_note(self) -> str | None:
        spent = self.schedule.counts(self.generations)["n_steps"]
        if spent == self._task.total_steps:
            return None
        return (
            f"task.total_steps={self._task.total_steps:,} is not a whole number of periods of "
            f"{self.schedule.period} generations, so the run will take {spent:,} steps"
        )

    def check_inputs(self) -> None:
        settings, task = self._settings, self._task
        for note in filter(None, (settings.baseline_note(task), settings.samples_note(task))):
            log.warning("%s", note, extra={"once": True})
        if self._init:
            with located("init"):
                self._saved_elites = SavedElites.read(self._init, self._seed, task, self._policy)
            self.recall(self._saved_elites.origin)

    def recall(self, origin: Origin) -> None:
        self.origin, evaluations = origin, origin.elites * self._settings.samples
        self.schedule = replace(self.schedule, first_cost=evaluations)
        self.generations = self.schedule.generations_for(self._task.total_steps)

    def prepare(self, report: Callable[[str], None]) -> None:
        self._cells = self._make_cells(report)

    def init(self, evaluator: Evaluator) -> tuple[State, Row]:
        cells, streams = self._cells or self._make_cells(lambda _: None), Streams(self._seed)
        dtype = np.dtype(self._spec.fitness_dtype)
        archive = self._settings.archive(self._spec, cells, dtype)
        saved, self._saved_elites = self._saved_elites, None  # It may be gigabytes.
        if self._init:
            assert saved, "check_inputs comes first"
            emitter = self._emitter.init(saved.fittest(), streams)
            emitter = self._emitter.with_trunk(emitter, saved.trunk)
        else:
            first = recipes_of(self._random_batch(), self._operators, streams, "children")[:1]
            (first_child,) = self._operators.build(first, evaluator.genotypes, {})
            emitter = self._emitter.init(first_child, streams)
        emitter = self._settled(emitter, evaluator)
        starts = np.tile(self._start_key, (self._n_slots, 1))
        trunk, notes = self._emitter.trunk(emitter), self._notes(cells)
        rest = (SlotExtras(self._n_slots), *self._histories(), 0.0, notes)
        state = State(cells, archive, dtype, emitter, trunk, starts, *rest)
        return self._adopt(evaluator, state, saved) if saved else self.step(evaluator, state, 0)

    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        archive, emitter_state, emitter = state.archive, state.emitter, self._emitter
        now = self._generation(evaluator, state, generation)
        timed, streams = now.timed, now.streams
        overlaps = self.learns == "meanwhile" and generation > 0

        with timed("ask_time"):
            batch, rows = self._ask(emitter_state, archive, streams)
            recipes = now.submit(
                batch, "children", keep=True, transitions=self._records, busy=overlaps
            )
        if overlaps:
            with timed("train_time"):
                previous = streams._replace(generation=generation - 1)
                emitter_state = emitter.train(emitter_state, archive, evaluator, previous)
        with timed("evaluate_time"):
            children = now.collect()
        with timed("commit_time"):
            slots = self._free_slots(archive)  # First, so that nothing extracted is overwritten.
            archive, extracted = archive.extract(generation % self.period == 0, streams)
        entries = now.entries(recipes, children, slots)
        archive, entries, added = self._offer(now, archive, entries, "children")
        if len(extracted):
            with timed("refresh_time"):
                replayed, _ = now.replay(extracted, "refresh", archive.shares_of_replays(extracted))
                replayed = now.averaged(replayed, self._settings.replay_samples, "refresh")
                archive, _ = archive.add(replayed)
        with timed("commit_time"):
            feedback = now.feedback(batch, recipes, children, entries, added, rows, archive)
            emitter_state, columns = emitter.tell(emitter_state, feedback, streams)
            children.transitions.clear()
            del batch, feedback  # They hold megabytes, and memory peaks in training.
        if self.learns == "in turn":
            with timed("train_time"):
                emitter_state = emitter.train(emitter_state, archive, evaluator, streams)

        state = state._replace(archive=archive, emitter=emitter_state, trunk=now.trunk)
        return self._record(now, state, children, columns)

    def save(self, evaluator: Evaluator, state: State) -> Storable:
        return {
            "centroids": state.cells.centroids,
            **state.cells.rule(),
            "genotypes": Rows(evaluator.genotypes, state.archive.slots),
            "trunk": np.asarray(state.trunk),
            "start_keys": state.start_keys,
            "total_time": np.array(state.total_time),
            **state.archive.save(),
            **state.extras.save(state.archive.slots),
            **state.history.save(),
            **state.measurements.save(),
            **(state.measured.save() if state.measured else {}),
            **self._emitter.save(state.emitter),
        }

    def restore(self, evaluator: Evaluator, arrays: Arrays) -> State:
        # A run keeps the type of fitness, like the cells, that it began with.
        cells, dtype = cells_of(arrays), arrays[self._reporting.typed_array].dtype
        archive = self._settings.archive(self._spec, cells, dtype).restore(arrays)
        evaluator.load(archive.slots, arrays["genotypes"])
        evaluator.take_traffic()  # It belongs to no generation.
        emitter = self._settled(self._emitter.restore(arrays), evaluator)
        trunk, total_time = np.array(arrays["trunk"]), float(arrays["total_time"])
        history, measurements = (empty.restore(arrays) for empty in self._histories())
        starts = np.array(arrays["start_keys"])
        extras = SlotExtras.restore(self._n_slots, archive.slots, arrays)
        rest = (history, measurements, total_time, self._notes(cells), Measured.restore(arrays))
        return State(cells, archive, dtype, emitter, trunk, starts, extras, *rest)

    def result(self, evaluator: Evaluator, state: State) -> Storable:
        scores, slots = self._scores(state)
        return {
            **scores,
            "genotypes": Rows(evaluator.genotypes, slots),
            "start_keys": Rows(state.start_keys, slots),
            "trunk": np.asarray(state.trunk),
            **state.archive.result(),
            **self._emitter.result(state.emitter),
            **self._policy.layout(),
            **self._task.layout(),
        }

    def side_result(self, name: str, evaluator: Evaluator, state: State) -> Storable | None:
        if state.measured is None:
            return None
        result = dict(self.result(evaluator, state))
        for name in stored(state.extras.rows):  # A measurement of an empty archive has none.
            del result[name]
        return {**result, **state.measured.result()}

    def reduced_result(self, state: State) -> Arrays:
        return self._scores(state)[0] | state.history.save() | state.measurements.save()

    def _settled(self, emitter_state: Any, evaluator: Evaluator) -> Any:
        """Return a new or restored state of the emitter, with the store and any GPU."""
        emitter_state = self._emitter.with_store(emitter_state, evaluator.genotypes)
        gpu = evaluator.accelerator
        return self._emitter.on_device(emitter_state, gpu) if gpu else emitter_state

    def _scores(self, state: State) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return what the result files share, and the slots of the genotypes that are scored."""
        cells, names = state.cells, self._spec.descriptor_names
        scores, slots = self._reporting.result(self._reporting.table(state.archive, cells))
        return {
            "task": np.array(self._task.label),
            **scores,
            **stored(state.extras.of(slots)),
            "centroids": cells.centroids,
            **cells.rule(),
            "descriptor_bounds": np.array(
                [self._spec.descriptor_low, self._spec.descriptor_high], float
            ),
            **({"descriptor_names": np.array(names)} if names else {}),
        }, slots

    def _histories(self) -> tuple[History, History]:
        columns = self._reporting.history_columns
        return History("history", columns), History("reeval_history", columns)

    def _make_cells(self, report: Callable[[str], None]) -> Cells:
        spec, rng = self._spec, randomness.generator(self._seed, "cells")
        return self._tessellation.cells(spec.descriptor_low, spec.descriptor_high, rng, report)

    def _notes(self, cells: Cells) -> Notes:
        notes = Notes(self._task, self._reporting)
        notes.on_cells(cells, self._tessellation)
        notes.on_network(self._policy.head)
        return notes

    def _generation(self, evaluator: Evaluator, state: State, number: int) -> Generation:
        return Generation(
            evaluator,
            self._separate_starts,
            self._operators,
            Streams(self._seed, number),
            self._emitter.trunk(state.emitter),
            self._start_key,
            state.start_keys,
            state.extras,
            state.fitness_dtype,
            Stopwatch(_PHASES),
            not self._emitter.stays_on_device,
        )

    def _adopt(self, evaluator: Evaluator, state: State, saved: SavedElites) -> tuple[State, Row]:
        """Run generation 0 on another run's elites, as many at a time as there are free slots."""
        now = self._generation(evaluator, state, 0)
        archive, emitter_state = state.archive, state.emitter
        for start in range(0, len(saved.rows), self._batch_size):
            with now.timed("ask_time"):
                genotypes = saved.genotypes(saved.rows[start : start + self._batch_size])
                slots, purpose = self._free_slots(archive)[: len(genotypes)], f"init {start}"
                evaluator.load(slots, genotypes)
                batch = Batch([Offspring("stored", slots[:, None])], {})
                recipes = now.submit(batch, purpose, keep=True, transitions=self._records)
            with now.timed("evaluate_time"):
                children = now.collect()
            entries = now.entries(recipes, children, slots)
            archive, entries, added = self._offer(now, archive, entries, purpose)
            with now.timed("commit_time"):
                state.notes.on_adopted(genotypes)
                told = now.feedback(batch, recipes, children, entries, added, slice(0, 0), archive)
                emitter_state, columns = self._emitter.tell(emitter_state, told, now.streams)
        if self.learns == "in turn":
            with now.timed("train_time"):
                emitter_state = self._emitter.train(emitter_state, archive, evaluator, now.streams)
        state = state._replace(archive=archive, emitter=emitter_state)
        return self._record(now, state, children, columns)

    def _random_batch(self) -> Batch:
        return Batch([Offspring.without_parents("random", self._batch_size)], {})

    def _ask(self, emitter_state: Any, archive: Archive, streams: Streams) -> tuple[Batch, slice]:
        """Return the children, and which of them are the emitter's."""
        if self._emitter.needs_parents and not len(archive.elite_slots):
            return self._random_batch(), slice(0, 0)
        return self._emitter.ask(emitter_state, archive, streams), slice(0, self._batch_size)

    def _offer(
        self, now: Generation, archive: Archive, children: Entries, purpose: str
    ) -> tuple[Archive, Entries, AddInfo]:
        """Offer the archive the children's mean scores, and store the genotypes that it keeps."""
        slots, samples = children.slots, self._settings.samples
        if samples > 1:  # All are stored first, so that none has to be built for each episode.
            with now.timed("commit_time"):
                now.evaluator.commit(np.arange(len(slots)), slots)
            with now.timed("evaluate_time"):
                children = now.averaged(children, samples, purpose)
        with now.timed("commit_time"):
            archive, added = archive.add(children)
            if samples == 1:
                kept = (~self._is_free(archive.slots).take(slots)).nonzero()[0]
                now.evaluator.commit(kept, slots[kept])
        return archive, children, added

    def _free_slots(self, archive: Archive) -> np.ndarray:
        return self._is_free(archive.slots).nonzero()[0][: self._batch_size].astype(np.int32)

    def _record(
        self, now: Generation, state: State, children: Evaluations, columns: dict[str, float]
    ) -> tuple[State, Row]:
        """Extend the history, measure if a period has ended, and return the generation's row."""
        number, reporting = now.streams.generation, self._reporting
        table = reporting.table(state.archive, state.cells)
        state.notes.on_generation(number, children, now.nonfinite, table)
        seconds = sum(now.timed.seconds.values())
        state = state._replace(total_time=state.total_time + seconds if number else 0.0)
        # The first snapshot is always kept, since it tells `restore` the type of the fitnesses.
        if number == 0 or (self._measures and number % self.loop_length == 0):
            state.history.append(number, reporting.snapshot(table))
        if self._measures and number % self.period == 0:
            state, measurement = self._measurement.take(now, state)
        else:
            measurement = self._measurement.blanks
        return state, {
            "seed": self._seed,
            **self.schedule.counts(number),
            **reporting.metrics(table),
            "total_time": state.total_time,
            **measurement,
            **columns,
            "live_steps": now.live_steps,
            "nonfinite": now.nonfinite,
            **now.timed.seconds,
            **vars(now.evaluator.take_traffic()),
        }


def _all_but(slots: np.ndarray, n_slots: int) -> np.ndarray:
    mask = np.ones(n_slots, bool)
    mask[slots] = False
    return mask
