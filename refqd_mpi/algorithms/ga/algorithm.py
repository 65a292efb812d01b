"""The generations of the GA. Weights stay in the store: a child is a parent's slot and a seed."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import NamedTuple

import numpy as np

from refqd_mpi.algorithms.base import Algorithm, Forecast, Row
from refqd_mpi.algorithms.ga.matches import TARGET, MatchOptions, MatchRollout
from refqd_mpi.algorithms.ga.selection import merge, select
from refqd_mpi.algorithms.ga.settings import GASettings
from refqd_mpi.algorithms.precision import precision_note
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.common import randomness
from refqd_mpi.common.memory import FLOAT, Need
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.common.trees import Arrays, Rows, Storable
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.operators import seeded
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.policies.policy import Policy
from refqd_mpi.policies.recurrent import Recurrent
from refqd_mpi.tasks.base import Task

log = logging.getLogger(__name__)
_PHASES = ("ask_time", "evaluate_time", "commit_time")
_SUFFIXES = ("", "_discriminator")
_ROW_BYTES = 170
_STORED_AS = {"inherited": "heritage"}
"""The fields of `State` that have another name in a checkpoint."""


class State(NamedTuple):
    """The agents as they were evaluated, before selection. Arrays are (slots, populations)."""

    slots: np.ndarray
    """Where the store holds their weights; -1 before the first generation."""
    fitness: np.ndarray
    """What selection goes by: inherited and merged. NaN where the evaluation failed."""
    lineage_fitness: np.ndarray
    lineage_steps: np.ndarray
    """These two sum up an agent and all of its ancestors."""
    steps: np.ndarray
    inherited: np.ndarray
    """(slots, populations, bytes): what children inherit, as `MatchRollout` packs it."""
    total_steps: int
    total_time: float
    target: Arrays


class GeneticAlgorithm(Algorithm[State]):
    """Evolves one population of agents or, in imitation, generators and discriminators."""

    result_name = "population.npz"
    headline: Sequence[str] = ("fitnesses_max", "fitnesses_mean", "score")

    def __init__(self, settings: GASettings, task: Task, seed: int) -> None:
        self._settings, self._task, self._seed, spec = settings, task, seed, task.spec
        imitates, size = settings.target is not None, settings.population_size
        self._shape = (size, 1 + imitates)
        self._n_stored = size * (1 + (imitates and not settings.pop_merge))  # Twins share weights.
        network = Recurrent(
            spec.observation_size, settings.hidden_size, spec.action_size + imitates
        )
        self.options = MatchOptions(
            network,
            settings.eval_num_steps,
            settings.env_transfer,
            settings.mem_transfer,
            imitates,
            settings.pop_merge,
        )
        self.generations = settings.total_num_gens
        self._watches_precision = task.is_users and not imitates

        def mutant(parents: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            noise = settings.mutation_std * rng.standard_normal(network.n_weights, np.float32)
            return parents.sum(axis=0) + noise  # The first generation's parent is all zeros.

        inherited = self.options.inherited
        self._memory_bytes = FLOAT * (inherited.stop - inherited.start)
        self.workload = TaskWorkload(
            task=task,
            policy=Policy.of(network),
            operators=OperatorTable({"first": seeded(mutant, 0), "mutant": seeded(mutant, 1)}),
            n_slots=2 * self._n_stored,
            batch_size=size,
            batch_setting="framework.population_size",
            store_remedy="framework.population_size or framework.hidden_size",
            custom_rollout=partial(MatchRollout, self.options),
            match_size=self._shape[1],
            extra_bytes=16 + self._memory_bytes,
        )

    def memory_needs(self) -> list[Need]:
        spec, length = self._task.spec, self.options.step_options(self._task.episode_len).n_steps
        watched = 3 * np.dtype(spec.observation_dtype).itemsize * spec.observation_size
        size = 16 * length * (20 + watched * self.options.imitates)
        remedy = "chunk_size, task.episode_len or framework.eval_num_steps"
        return [Need("a chunk's steps", size, "rank", remedy)]

    def forecast(self, generations: int) -> Forecast:
        network, interval = self.options.network, self._settings.save_interval
        agents = self._n_stored * FLOAT * (network.n_weights + network.hidden + 2 * network.inputs)
        files = 4 + self._settings.save_first_gen + (generations // interval if interval else 0)
        disk, children = files * agents + 3 * _ROW_BYTES * generations, np.prod(self._shape)
        sent = children * self._memory_bytes // 2 + 16 * self._n_stored
        return Forecast({"agent": network}, disk, 0, int(sent))

    def budget_note(self) -> str | None:
        if "total_num_gens" in self._settings.model_fields_set:
            return None
        return (
            f"the default of {self.generations} generations is too few to learn much; raise "
            "framework.total_num_gens, and try framework.mutation_std=0.1"
        )

    def check_inputs(self) -> None:
        self._target()

    def is_save_point(self, generation: int, is_last: bool) -> bool:
        interval, first = self._settings.save_interval, self._settings.save_first_gen
        is_due = is_last or (first and generation == 1) or (interval and generation % interval == 0)
        return generation > 0 and bool(is_due)

    def init(self, evaluator: Evaluator) -> tuple[State, Row]:
        zeros, blank = np.zeros(self._shape, np.int64), np.full(self._shape, np.nan)
        inherited = np.zeros((*self._shape, 0), np.uint8)
        state = State(
            zeros - 1, blank, zeros * 1.0, zeros, zeros, inherited, 0, 0.0, self._target()
        )
        return state, self._row(evaluator, state, 0, blank, Stopwatch(_PHASES))

    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        settings, timed = self._settings, Stopwatch(_PHASES)
        with timed("ask_time"):
            parents, recipes, inherited = self._breed(state, generation)
            start_key = randomness.key(self._seed, "start", generation)
            context = {"inherited": inherited, "start_key": start_key, **state.target}
            evaluator.submit(recipes, context, keep=True, separate_starts=True)
        with timed("evaluate_time"):
            played = evaluator.collect()
        with timed("commit_time"):
            slots = self._slots(generation)
            kept, children = np.unique(slots, return_index=True)
            evaluator.commit(children, kept)

        earned, scores, steps = (
            x.reshape(self._shape) for x in (played.fitness, played.extras["score"], played.steps)
        )
        # A failure is not inherited, because it could then end all selection.
        earlier = state.lineage_fitness.ravel()[parents]
        fitness = earned + earlier * settings.fit_transfer
        state = state._replace(
            slots=slots,
            fitness=merge(fitness) if settings.pop_merge else fitness,
            lineage_fitness=earlier + np.nan_to_num(earned, posinf=0, neginf=0),
            lineage_steps=state.lineage_steps.ravel()[parents] + steps,
            steps=steps.astype(np.int64),
            inherited=played.extras["inherited"].reshape(*self._shape, -1),
            total_steps=state.total_steps + int(steps.sum(dtype=np.int64)),
            total_time=state.total_time + sum(timed.seconds.values()),
        )
        if np.isnan(state.fitness).any():
            note = "some evaluations had values that are not finite and ranked last; see nonfinite"
            log.warning(note, extra={"once": True})
        if self._watches_precision and (rounded := precision_note(earned[:, 0])):
            self._watches_precision = False
            log.warning("%s", rounded, extra={"once": True})
        return state, self._row(evaluator, state, generation, scores, timed)

    def save(self, evaluator: Evaluator, state: State) -> Storable:
        arrays = {_STORED_AS.get(k, k): np.asarray(getattr(state, k)) for k in State._fields[:-1]}
        genotypes = Rows(evaluator.genotypes, _used(state.slots))
        return {**arrays, "genotypes": genotypes, **state.target}

    def restore(self, evaluator: Evaluator, arrays: Arrays) -> State:
        evaluator.load(_used(arrays["slots"]), arrays["genotypes"])
        evaluator.take_traffic()  # It belongs to no generation.
        fields = (np.array(arrays[_STORED_AS.get(name, name)]) for name in State._fields[:-1])
        target = {name: np.array(x) for name, x in arrays.items() if name.startswith(TARGET)}
        return State._make([*(x if x.ndim else x.item() for x in fields), target])

    def result(self, evaluator: Evaluator, state: State) -> Storable:
        inherited = self.options.inherited
        memories = np.zeros((*self._shape, inherited.stop), np.float32)
        if state.inherited.size:
            memories[..., inherited] = state.inherited[..., : self._memory_bytes].copy().view("<f4")
        result = {**self.options.network.layout("head"), **self._task.layout()}
        if self._task.spec.n_objectives > 1:
            result["target_weight"] = state.target[f"{TARGET}head"]
        agents: dict[str, np.ndarray | Rows] = {}
        for number, suffix in enumerate(_SUFFIXES[: self._shape[1]]):
            agents[f"genotypes{suffix}"] = Rows(evaluator.genotypes, state.slots[:, number])
            agents[f"memories{suffix}"] = memories[:, number]
        return {**self.reduced_result(state), **result, **agents}

    def reduced_result(self, state: State) -> Arrays:
        return {
            "task": np.array(self._task.label),
            "fitnesses": state.fitness,
            "steps": state.steps,
            "total_num_env_steps": np.array(state.total_steps),
        }

    def _target(self) -> Arrays:
        if not self.options.imitates:
            return {}
        return {TARGET + k: v for k, v in self._settings.read_target(self._task).arrays.items()}

    def _breed(self, state: State, generation: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the parents as flat indices, the recipes, and the survivors' inherited states."""
        (size, n_populations), merged = self._shape, self._settings.pop_merge
        columns = np.arange(n_populations)
        # Before the first evaluation all tie, so a slot's rank is its number.
        parents, ranks = select(state.fitness, merged)
        seeds = randomness.keys(self._seed, "mutation", generation, 2 * size).reshape(2, size, 2)
        parents = parents * n_populations + columns
        survivors, rows = np.unique(parents.ravel(), return_inverse=True)
        offspring = Offspring("mutant", state.slots.ravel()[parents].reshape(-1, 1))
        if generation == 1:
            offspring = Offspring.without_parents("first", parents.size)
        child_seeds = seeds[columns * (not merged), ranks].reshape(-1, 2)
        recipes = self.workload.operators.recipes([offspring], child_seeds)
        recipes["row"] = rows
        return parents, recipes, state.inherited.reshape(parents.size, -1)[survivors]

    def _slots(self, generation: int) -> np.ndarray:
        """Return the children's slots. The store's halves alternate, which spares the parents."""
        slots = generation % 2 * self._n_stored + np.arange(self._n_stored)
        if self._settings.pop_merge:
            return np.stack([slots, slots[::-1]], axis=1)
        return slots.reshape(self._shape)

    def _row(
        self,
        evaluator: Evaluator,
        state: State,
        generation: int,
        scores: np.ndarray,
        timed: Stopwatch,
    ) -> Row:
        row: Row = {"seed": self._seed, "gen": generation, "n_iters": generation}
        row |= {"n_loops": generation, "n_evals": generation * state.fitness.size}
        row["total_num_env_steps"] = state.total_steps
        for number, suffix in enumerate(_SUFFIXES[: self._shape[1]]):
            fitness, score = (
                x[np.isfinite(x)] for x in (state.fitness[:, number], scores[:, number])
            )
            row |= {
                f"fitnesses_mean{suffix}": float(fitness.mean()) if len(fitness) else None,
                f"fitnesses_max{suffix}": float(fitness.max()) if len(fitness) else None,
                f"score{'_target' * number}": float(score.mean()) if len(score) else None,
                f"num_steps{suffix}": float(state.lineage_steps[:, number].mean()),
            }
        return row | {
            "nonfinite": int(np.isnan(state.fitness).sum()) if generation else 0,
            "elapsed_time": sum(timed.seconds.values()),
            "total_time": state.total_time,
            **timed.seconds,
            **asdict(evaluator.take_traffic()),
        }


def _used(slots: np.ndarray) -> np.ndarray:
    return np.unique(slots[slots >= 0])
