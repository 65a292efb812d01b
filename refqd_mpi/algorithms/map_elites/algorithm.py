"""The generations of MAP-Elites."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.algorithms.base import Forecast, Row
from refqd_mpi.algorithms.map_elites.archive import Archive, Entries
from refqd_mpi.algorithms.map_elites.cells import Cells, cvt_centroids
from refqd_mpi.algorithms.map_elites.emitters.base import EmitterSettings
from refqd_mpi.algorithms.map_elites.history import History
from refqd_mpi.algorithms.map_elites.operators import STORED, random_genotype
from refqd_mpi.algorithms.map_elites.schedule import Schedule
from refqd_mpi.common import randomness
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.spare_cores import Learning
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.common.trees import Arrays, Rows, Storable, from_arrays, to_arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import Brood, OperatorTable
from refqd_mpi.evaluator.workload import Workload
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.base import Episodes
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)
_PHASES = ("ask_time", "evaluate_time", "commit_time", "refresh_time", "train_time")
_ROW_BYTES = 200


class State(NamedTuple):
    cells: Cells
    archive: Archive
    emitter: Any
    trunk: np.ndarray
    """The trunk of the last evaluation. The emitter's own has been trained since."""
    history: History
    """The archive at each loop's end."""
    measurements: History
    total_time: float
    nonfinite: int = 0
    """Failed episodes since this start, so that the first can be mentioned."""


class MapElites:
    """With `overlap`, each generation's training runs beside the next one's evaluation.

    That lag is part of the algorithm, and is the same on one rank as on many. The training
    still owed at a checkpoint needs no record: it is always the last generation's.
    """

    result_name = "archive.npz"
    headline: Sequence[str] = ("qd_score", "coverage", "max_fitness")

    def __init__(
        self,
        task: Task,
        policy: Policy,
        emitter: EmitterSettings,
        n_cells: int,
        n_cvt_samples: int,
        seed: int,
        overlap: bool,
    ) -> None:
        self._task, self._spec, self._policy, self._settings = task, task.spec, policy, emitter
        self._n_cells, self._n_cvt_samples, self._seed = n_cells, n_cvt_samples, seed
        self._emitter = emitter.build(task.spec, policy, seed)
        self.learns: Learning = "never"
        if self._emitter.learns:
            self.learns = "meanwhile" if overlap else "in turn"
        self._depth, self._batch_size = emitter.repertoire_kwargs.depth, emitter.env_batch_size
        self._start_key = task.start_key(seed)
        self.schedule = Schedule(
            batch_size=self._batch_size,
            loop_length=task.log_period,
            loops_per_period=task.reeval_period * emitter.reeval_factor,
            refresh_cost=n_cells * emitter.refreshed_per_cell,
            episode_len=task.episode_len,
        )
        self.generations = self.schedule.generations_for(task.total_steps)
        self.loop_length, self.period = self.schedule.loop_length, self.schedule.period
        sharing = "" if emitter.shares_trunk else ", or share a trunk with one of the Ref emitters"
        operators = {"random": random_genotype(policy), "stored": STORED, **self._emitter.operators}
        self.workload = Workload(
            task=task,
            policy=policy,
            operators=OperatorTable(operators),
            n_slots=n_cells * self._depth + self._batch_size,
            batch_size=self._batch_size,
            records_transitions=self._emitter.learns,
            store_on_device=emitter.repertoire_type.startswith("GPU"),
            batch_setting="emitter.env_batch_size",
            store_remedy="framework.n_centroids, emitter.repertoire_kwargs.depth, "
            f"emitter.env_batch_size or the network's layer sizes{sharing}",
        )

    def memory_needs(self) -> list[Need]:
        samples = self._n_cvt_samples * 8 * (3 * self._spec.descriptor_size + 30)
        return [
            Need("the tessellation", samples, "root", "framework.n_init_cvt_samples"),
            *self._emitter.memory_needs(),
        ]

    def forecast(self, generations: int) -> Forecast:
        emitter, policy = self._emitter.footprint(), self._policy
        layer = FLOAT * self._n_cells * (policy.head.n_weights + 2 * self._spec.descriptor_size + 2)
        trunk, metrics = FLOAT * policy.trunk.n_weights, _ROW_BYTES * generations
        entries = 2 + generations // self.loop_length + generations // self.period
        history = entries * History.bytes_per_entry(self._n_cells, self._spec.descriptor_size)
        checkpoint = self._depth * layer + trunk + emitter.saved_bytes + history + metrics
        # Most cells stay as they are from one loop to the next, so the history compresses well.
        results = layer + trunk + metrics + history // 4
        networks = {"genotype": policy.head} | emitter.networks
        return Forecast(networks, 2 * checkpoint + results, 2 * history, emitter.context_bytes)

    def budget_note(self) -> str | None:
        spent = self.schedule.counts(self.generations)["n_steps"]
        if spent == self._task.total_steps:
            return None
        return (
            f"task.total_steps={self._task.total_steps:,} is not a whole number of periods of "
            f"{self.schedule.period} generations, so the run will take {spent:,} steps"
        )

    def init(self, evaluator: Evaluator) -> tuple[State, Row]:
        spec, rng = self._spec, randomness.generator(self._seed, "cells")
        bounds = (spec.descriptor_low, spec.descriptor_high)
        cells = Cells(cvt_centroids(self._n_cells, self._n_cvt_samples, *bounds, rng))
        archive = Archive.empty(self._n_cells, self._depth, spec.descriptor_size)
        recipes, context = self._ask(archive, None, 0)
        (first_child,) = self.workload.operators.build(recipes[:1], evaluator.genotypes, context)
        emitter = self._emitter.init(first_child)
        state = State(cells, archive, emitter, self._emitter.trunk(emitter), *_histories(), 0.0)
        return self.step(evaluator, state, 0)

    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        cells, archive, emitter = state.cells, state.archive, state.emitter
        timed = Stopwatch(_PHASES)
        ends_period = generation % self.schedule.period == 0
        trains_meanwhile = self.learns == "meanwhile" and generation > 0

        with timed("ask_time"):
            trunk = self._emitter.trunk(emitter)
            recipes, context = self._ask(archive, emitter, generation)
            evaluator.submit(
                recipes,
                {**context, **self._rollout_context(trunk)},
                keep=True,
                transitions=self._emitter.learns,
                busy=trains_meanwhile,
            )
        if trains_meanwhile:
            with timed("train_time"):
                emitter = self._emitter.train(emitter, archive, evaluator, generation - 1)
        with timed("evaluate_time"):
            played = [evaluator.collect()]

        with timed("commit_time"):
            # Chosen before anything leaves the archive, so that no parent and no entry
            # under refresh can be overwritten.
            slots = self._free_slots(archive)
            n_refreshed = self._settings.refreshed_per_cell if ends_period else 0
            stale = archive.top_slots(n_refreshed)
            archive = _admit(archive.without_top(n_refreshed), cells, played[0], slots)
            accepted = np.flatnonzero(np.isin(slots, archive.slots))
            evaluator.commit(accepted, slots[accepted])
            emitter = self._emitter.remember(emitter, played[0].transitions)
            played[0].transitions.clear()
        if len(stale):
            with timed("refresh_time"):
                played.append(self._evaluate_again(evaluator, stale, trunk))
                archive = _admit(archive, cells, played[1], stale)
        if self.learns == "in turn":
            with timed("train_time"):
                emitter = self._emitter.train(emitter, archive, evaluator, generation)

        nonfinite = sum(map(_count_nonfinite, played))
        if nonfinite and not state.nonfinite:
            log.warning(
                "generation %d: %d episodes had values that are not finite and were left out; "
                "the nonfinite column counts these from here on",
                generation,
                nonfinite,
            )
        total_time = state.total_time + sum(timed.seconds.values()) if generation else 0.0
        state = state._replace(archive=archive, emitter=emitter, trunk=trunk, total_time=total_time)
        state = state._replace(nonfinite=state.nonfinite + nonfinite)
        if generation % self.loop_length == 0:
            state.history.append(generation, archive)
        return state, {
            "seed": self._seed,
            **self.schedule.counts(generation),
            **archive.metrics(self._spec.qd_offset),
            "total_time": total_time,
            **self._measure(evaluator, state, generation),
            "live_steps": sum(int(episodes.steps.sum()) for episodes in played),
            "nonfinite": nonfinite,
            **timed.seconds,
            **asdict(evaluator.take_traffic()),
        }

    def save(self, evaluator: Evaluator, state: State) -> Storable:
        return {
            "centroids": state.cells.centroids,
            "genotypes": Rows(evaluator.genotypes, state.archive.top_slots(self._depth)),
            "trunk": state.trunk,
            "total_time": np.array(state.total_time),
            **to_arrays("archive", state.archive),
            **state.history.save(),
            **state.measurements.save(),
            **self._emitter.save(state.emitter),
        }

    def restore(self, evaluator: Evaluator, arrays: Arrays) -> State:
        empty = Archive.empty(self._n_cells, self._depth, self._spec.descriptor_size)
        archive = from_arrays("archive", empty, arrays)
        evaluator.load(archive.top_slots(self._depth), arrays["genotypes"])
        evaluator.take_traffic()  # It belongs to no generation.
        cells, emitter = Cells(arrays["centroids"]), self._emitter.restore(arrays)
        trunk, total_time = np.array(arrays["trunk"]), float(arrays["total_time"])
        history, measurements = (empty.restore(arrays) for empty in _histories())
        return State(cells, archive, emitter, trunk, history, measurements, total_time)

    def result(self, evaluator: Evaluator, state: State) -> Storable:
        return {
            **self._scores(state),
            "genotypes": Rows(evaluator.genotypes, state.archive.slots[:, 0]),
            **self._rollout_context(state.trunk),
            **self._policy.layout(),
        }

    def reduced_result(self, state: State) -> Arrays:
        return self._scores(state) | state.history.save() | state.measurements.save()

    def _scores(self, state: State) -> dict[str, np.ndarray]:
        return {
            "task": np.array(self._task.label),
            "fitnesses": state.archive.fitness[:, 0],
            "descriptors": state.archive.descriptors[:, 0],
            "centroids": state.cells.centroids,
            "qd_offset": np.array(self._spec.qd_offset),
        }

    def _ask(self, archive: Archive, emitter: Any, generation: int) -> tuple[np.ndarray, Arrays]:
        """Return the recipes and their context. Without a parent to be had, children are random."""
        context: Arrays = {}
        broods = [Brood.without_parents("random", self._batch_size)]
        if len(archive.top_slots(1)):
            broods, context = self._emitter.ask(emitter, archive, generation)
        seeds = randomness.keys(self._seed, "children", generation, self._batch_size)
        return self.workload.operators.recipes(broods, seeds), context

    def _rollout_context(self, trunk: np.ndarray) -> dict[str, np.ndarray]:
        return {"trunk": trunk, "start_key": self._start_key}

    def _free_slots(self, archive: Archive) -> np.ndarray:
        free = np.setdiff1d(np.arange(self.workload.n_slots, dtype=np.int32), archive.slots)
        return free[: self._batch_size]

    def _evaluate_again(
        self, evaluator: Evaluator, slots: np.ndarray, trunk: np.ndarray
    ) -> Episodes:
        no_seeds = np.zeros((len(slots), 2), np.uint32)
        recipes = self.workload.operators.recipes([Brood("stored", slots[:, None])], no_seeds)
        return evaluator.evaluate(recipes, self._rollout_context(trunk))

    def _measure(self, evaluator: Evaluator, state: State, generation: int) -> Row:
        """At a period's end, score every entry afresh into an archive that the run never uses."""
        timed, nonfinite, due = Stopwatch(["time"]), 0, generation % self.period == 0
        fresh = Archive.empty(self._n_cells, 1, self._spec.descriptor_size)
        slots = state.archive.top_slots(self._depth)
        if due and len(slots):
            with timed("time"):
                newest = self._settings.measures_with_newest_trunk
                trunk = self._emitter.trunk(state.emitter) if newest else state.trunk
                episodes = self._evaluate_again(evaluator, slots, trunk)
                fresh = _admit(fresh, state.cells, episodes, slots)
                nonfinite = _count_nonfinite(episodes)
        if due:
            state.measurements.append(generation, fresh)
        columns = {**fresh.metrics(self._spec.qd_offset), "nonfinite": nonfinite, **timed.seconds}
        return {f"reeval_{name}": value if due else None for name, value in columns.items()}


def _histories() -> tuple[History, History]:
    return History("history"), History("reeval_history")


def _admit(archive: Archive, cells: Cells, episodes: Episodes, slots: np.ndarray) -> Archive:
    return archive.insert(cells, Entries(episodes.fitness, episodes.descriptors, slots))


def _count_nonfinite(episodes: Episodes) -> int:
    return int(np.count_nonzero(~np.isfinite(episodes.fitness)))
