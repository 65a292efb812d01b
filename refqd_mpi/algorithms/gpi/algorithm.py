"""GPI's outer loop. A generation is a few hundred steps, whatever the length of an iteration."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial

import jax
import numpy as np

from refqd_mpi.algorithms.base import Algorithm, Forecast, Row
from refqd_mpi.algorithms.gpi import fronts, scoring, sizes
from refqd_mpi.algorithms.gpi.given_front import note_edit, true_front_of
from refqd_mpi.algorithms.gpi.linear_support import CoverageSet, distinct, queue
from refqd_mpi.algorithms.gpi.model_check import ModelCheck
from refqd_mpi.algorithms.gpi.settings import GPISettings
from refqd_mpi.algorithms.gpi.training import Trainer, TrainerState
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Failure
from refqd_mpi.common.memory import Need
from refqd_mpi.common.timing import Stopwatch
from refqd_mpi.common.trees import Arrays, Storable, to_arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.policies.conditioned import ConditionedQ, PreferenceAgent
from refqd_mpi.policies.network import Vector
from refqd_mpi.policies.policy import Policy
from refqd_mpi.tasks.base import HostTask

log = logging.getLogger(__name__)
_PHASES = ("act_time", "train_time", "model_time", "support_time")
_LOOK_AHEAD = 4
_SAVED = ("true_front", "history", "history_steps", "total_time", "evaluations", "is_exhausted")


@dataclass
class State:
    """What GPI keeps from one generation to the next. It is changed in place."""

    training: TrainerState
    known: CoverageSet
    true_front: np.ndarray
    """(points, objectives); empty if none is given and the task knows none."""
    history: np.ndarray
    """(measurements, weights, objectives): the values of the evenly spread weights."""
    history_steps: np.ndarray
    total_time: float = 0.0
    evaluations: int = 0
    """Episodes that were played to choose and to add weights."""
    is_exhausted: bool = False
    """Whether OLS has no weight left to train."""
    best: Arrays = field(default_factory=dict)
    """With `keep_best`, the best policy measured so far, and its `score`."""


class GPI(Algorithm[State]):
    """Trains on one preference after another, and measures the front on all ranks."""

    result_name = "front.npz"
    headline: Sequence[str] = ("hypervolume", "cardinality", "n_steps")

    def __init__(self, settings: GPISettings, task: HostTask, seed: int) -> None:
        self._settings, self._task, self._seed, spec = settings, task, seed, task.spec
        network = ConditionedQ(
            spec.observation_shape,
            spec.sees_images,
            spec.action_space.n_combinations if spec.action_space else spec.action_size,
            spec.n_objectives,
            settings.net_arch,
            settings.layer_norm,
            settings.drop_rate,
            settings.one_hot_levels * (not spec.sees_images),
        )
        self._agent = PreferenceAgent(
            network, settings.num_nets, settings.use_gpi, spec.action_space
        )
        self._trainer = Trainer(settings, task, self._agent, seed)
        dyna = self._trainer.dyna
        self._model_check = ModelCheck(task, self._agent, dyna, seed) if dyna else None
        length, between = settings.steps_per_generation, settings.eval_mo_freq
        self.period = -(-between // length)
        self.generations = math.ceil(math.ceil(task.total_steps / between) * between / length)
        self.workload = TaskWorkload(
            task=task,
            policy=Policy(network, Vector(spec.n_objectives)),
            operators=scoring.OPERATORS,
            n_slots=1,
            batch_size=settings.num_eval_weights_for_front * settings.num_eval_episodes_for_front,
            batch_setting="framework.num_eval_weights_for_front",
            store_remedy="nothing",
            batch_noun="episodes a measurement",
            custom_rollout=partial(scoring.PreferenceRollout, self._agent, settings.gamma),
            extra_bytes=8 * spec.n_objectives,
        )

    def memory_needs(self) -> list[Need]:
        return sizes.memory_needs(self._settings, self._agent.network)

    def forecast(self, generations: int) -> Forecast:
        network, dyna = self._agent.network, self._trainer.dyna
        return sizes.forecast(self._settings, network, dyna, generations, self.period)

    def budget_note(self) -> str | None:
        spent = self.generations * self._settings.steps_per_generation
        if spent == self._task.total_steps:
            return None
        return f"the run will take {spent:,} steps, so as to end with a measurement of its front"

    def check_inputs(self) -> None:
        if self._settings.true_front:
            true_front_of(self._settings, self._task)

    def is_save_point(self, generation: int, is_last: bool) -> bool:
        apart = self._settings.generations_per_save
        return generation > 0 and apart > 0 and generation % apart == 0

    def init(self, evaluator: Evaluator) -> tuple[State, Row]:
        if not self._settings.ref_point:
            log.warning("hypervolume stays blank without a framework.ref_point, such as [0,-25]")
        weights, true_front = self._weights(), true_front_of(self._settings, self._task)
        history = (np.zeros((0, *weights.shape)), np.zeros(0, np.int64))
        known = CoverageSet.empty(self._task.spec.n_objectives)
        state = State(self._trainer.init(), known, true_front, *history)
        return state, self._row(evaluator, state, 0, Stopwatch(_PHASES))

    def step(self, evaluator: Evaluator, state: State, generation: int) -> tuple[State, Row]:
        settings, training, timed = self._settings, state.training, Stopwatch(_PHASES)
        rng = randomness.generator(self._seed, "steps", generation)
        for _ in range(settings.steps_per_generation):
            if training.steps % settings.timesteps_per_iter == 0 and not state.is_exhausted:
                with timed("support_time"):
                    self._begin_iteration(evaluator, state, rng)
            if state.is_exhausted:
                break
            self._trainer.step(training, rng, timed)
            if training.steps % settings.timesteps_per_iter == 0:
                with timed("support_time"):
                    self._end_iteration(evaluator, state)
        if not all(np.isfinite(x).all() for x in jax.tree.leaves(training.learnt.nets.params)):
            raise Failure(
                f"the Q-networks are no longer finite at step {training.steps:,}; start a new run "
                "with a lower framework.learning_rate, or with framework.max_grad_norm"
            )
        state.total_time += sum(timed.seconds.values())
        return state, self._row(evaluator, state, generation, timed)

    def save(self, evaluator: Evaluator, state: State) -> Storable:
        rest = {name: np.asarray(getattr(state, name)) for name in _SAVED}
        best = {f"best/{name}": array for name, array in state.best.items()}
        return self._trainer.save(state.training) | to_arrays("known", state.known) | rest | best

    def restore(self, evaluator: Evaluator, arrays: Arrays) -> State:
        known = CoverageSet(*(np.array(arrays[f"known/{name}"]) for name in CoverageSet._fields))
        rest = {k: np.array(arrays[k]) if arrays[k].ndim else arrays[k].item() for k in _SAVED}
        best = {k[5:]: np.array(array) for k, array in arrays.items() if k.startswith("best/")}
        note_edit(self._settings.true_front, arrays["true_front"])
        return State(self._trainer.restore(arrays), known, best=best, **rest)  # type: ignore[arg-type]

    def result(self, evaluator: Evaluator, state: State) -> Storable:
        """Return the policy with its front, which is measured now if need be."""
        best = {name: array for name, array in state.best.items() if name != "score"}
        return self._with_the_rest(state, best or self._newest(evaluator, state))

    def save_point(self, evaluator: Evaluator, state: State) -> Storable | None:
        """Return the policy as the iteration left it, whatever `keep_best` says."""
        if state.is_exhausted:
            return None
        iteration = np.array(state.training.steps // self._settings.timesteps_per_iter)
        return self._with_the_rest(state, self._newest(evaluator, state) | {"iteration": iteration})

    def reduced_result(self, state: State) -> Arrays:
        return {
            "task": np.array(self._task.label),
            "weights": self._weights(),
            "history_values": state.history,
            "history_steps": state.history_steps,
            "true_front": state.true_front,
            "ref_point": np.array(self._settings.ref_point, float),
            "gamma": np.array(self._settings.gamma),
        }

    def _with_the_rest(self, state: State, policy: Arrays) -> Storable:
        self._trainer.release_env(state.training)
        check = self._model_check.play(state.training) if self._model_check else {}
        layout = self._agent.layout() | self._task.layout()
        return {**self.reduced_result(state), **policy, **check, **layout}

    def _newest(self, evaluator: Evaluator, state: State) -> dict[str, np.ndarray]:
        training = state.training
        if training.steps in state.history_steps[-1:]:
            return self._measured(training, state.history[-1])
        values = self._score(evaluator, training, self._weights(), "front").values
        evaluator.take_traffic()  # It belongs to no generation.
        return self._measured(training, values)

    def _measured(self, training: TrainerState, values: np.ndarray) -> dict[str, np.ndarray]:
        """Return the policy as it is now, with the values that it got."""
        return {
            "values": values,
            "front": fronts.pareto_front(values),
            "n_steps": np.array(training.steps),
            "start_keys": self._starts(training, "front"),
            "support": training.support,
            "trunk": self._agent.trunk(training.learnt.nets.params, training.support),
        }

    def _begin_iteration(
        self, evaluator: Evaluator, state: State, rng: np.random.Generator
    ) -> None:
        training, known = state.training, state.known
        by_gpi = self._settings.weight_selection_algo == "gpi-ls"

        def evaluate(corners: np.ndarray) -> np.ndarray:
            scores = self._score(evaluator, training, corners, "corners", known.weights)
            state.evaluations += scores.episodes
            return scores.values

        waiting = queue(known, evaluate if by_gpi else None, rng)
        if not len(waiting):
            log.warning(
                "OLS has no weight left after %d steps, so training ends there", training.steps
            )
            state.is_exhausted = True
            return
        ahead = waiting[1 : 1 + _LOOK_AHEAD * by_gpi]
        self._trainer.begin(
            training, distinct(np.vstack([known.weights, ahead, waiting[0]])), waiting[0], rng
        )

    def _end_iteration(self, evaluator: Evaluator, state: State) -> None:
        training = state.training
        by_gpi = self._settings.weight_selection_algo == "gpi-ls"
        weights = training.support if by_gpi else training.weight[None]
        scores = self._score(evaluator, training, weights, "support")
        state.evaluations += scores.episodes
        for value, weight in zip(scores.values, weights, strict=True):
            state.known = state.known.add(value, weight)

    def _score(
        self,
        evaluator: Evaluator,
        training: TrainerState,
        weights: np.ndarray,
        purpose: str,
        gpi_support: np.ndarray | None = None,
    ) -> scoring.Scores:
        """Play each weight from each start, as the agent is or with GPI over a given support."""
        support = training.support if gpi_support is None else gpi_support
        trunk = self._agent.trunk(training.learnt.nets.params, support)
        use_gpi = self._settings.use_gpi or gpi_support is not None
        self._trainer.release_env(training)
        starts = self._starts(training, purpose)
        rows, episodes = np.divmod(np.arange(len(weights) * len(starts)), len(starts))
        returns = scoring.play(evaluator, trunk, use_gpi, weights, rows, starts[episodes])
        return scoring.averaged(returns.reshape(len(weights), len(starts), -1))

    def _starts(self, training: TrainerState, purpose: str) -> np.ndarray:
        count = self._settings.num_eval_episodes_for_front
        return randomness.keys(self._seed, purpose, training.steps, count)

    def _weights(self) -> np.ndarray:
        count = self._settings.num_eval_weights_for_front
        return fronts.even_weights(self._task.spec.n_objectives, count)

    def _row(self, evaluator: Evaluator, state: State, generation: int, timed: Stopwatch) -> Row:
        settings, training, apart = self._settings, state.training, Stopwatch(["front_time"])
        length, between = settings.steps_per_generation, settings.eval_mo_freq
        metrics, failures = dict[str, float | None].fromkeys(fronts.METRICS), 0
        if generation and generation * length // between > (generation - 1) * length // between:
            with apart("front_time"):
                values, _, failures = self._score(evaluator, training, self._weights(), "front")
                probes = fronts.even_weights(values.shape[1], settings.num_eval_weights_for_eval)
                reference = np.array(settings.ref_point, float)
                metrics = fronts.measure(
                    self._weights(), values, probes, state.true_front, reference
                )
            state.history = np.concatenate([state.history, values[None]])
            state.history_steps = np.append(state.history_steps, training.steps)
            score = metrics["hypervolume" if settings.ref_point else "expected_utility"]
            if settings.keep_best and score is not None and score >= state.best.get("score", score):
                state.best = self._measured(training, values) | {"score": np.array(score)}
        failures, training.failures = failures + training.failures, 0
        return {
            "seed": self._seed,
            "n_iters": generation,
            "n_loops": generation,
            "n_steps": training.steps,
            "n_evals": training.episodes + state.evaluations,
            "iteration": -(-training.steps // settings.timesteps_per_iter),
            **metrics,
            "support_size": len(training.support),
            "epsilon": settings.epsilon(training.steps),
            "loss": None if np.isnan(training.loss) else training.loss,
            "model_error": None if np.isnan(training.model_error) else training.model_error,
            "imagined_steps": training.n_imagined,
            "nonfinite": failures,
            "total_time": state.total_time,
            **timed.seconds,
            **apart.seconds,
            **asdict(evaluator.take_traffic()),
        }
