"""`reeval` for GPI: each saved policy plays all of its preferences again, on fresh episodes."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.gpi import fronts, scoring
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.iterations import kept_iterations
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.stored_tests import StoredTests, TestResults, tests_in
from refqd_mpi.analysis.study_files import is_of_own_task
from refqd_mpi.analysis.tables import Cell, Table
from refqd_mpi.common import randomness
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.recipes import digest
from refqd_mpi.results.stored import FRONT

_EPISODES = 20
_POLICY = ("trunk", "q_uses_gpi", "weights", "n_steps")
_SHOWN = ("hypervolume", "expected_utility", "mean_utility", "max_utility_loss", "igd")


def workload_of_tests(config: Config) -> TaskWorkload:
    """Return the run's workload, with no memory set aside for a measurement's batch."""
    return dataclasses.replace(config.framework.algorithm(config).workload, batch_size=1)


def finished_tests(run: SavedRun) -> dict[int, Arrays]:
    """Return, by their episodes, the tests of the policy that is the run's result now."""
    paths, names = tests_in(run.path), ("policy", "numerics", "front", *fronts.METRICS)
    tests = {count: run.arrays(path, names, "delete it") for count, path in paths.items()}
    policy = _identity(run.arrays(FRONT, _POLICY)) if tests else None
    return {
        count: test
        for count, test in tests.items()
        if test["policy"] == policy and is_of_own_task(paths[count], test["numerics"])
    }


class FrontTests(StoredTests):
    """Tests GPI's saved policies. Each one's tests go episode by episode, over the preferences."""

    _outcome_names = ("failures", *_SHOWN)

    def __init__(self, runs: Sequence[SavedRun], episodes: int | None) -> None:
        self._episodes = episodes or _EPISODES
        self._sources = {run: [*kept_iterations(run).values(), run.path / FRONT] for run in runs}

    def result_bytes(self, run: SavedRun) -> int:
        weights = run.arrays(FRONT, ["weights"])["weights"]
        return 8 * weights.size * self._episodes * sum(map(len, self._sources.values()))

    def play(
        self, run: SavedRun, evaluator: Evaluator, workload: TaskWorkload, batch_size: int
    ) -> Iterator[None]:
        # All preferences and all of a run's policies share these, as in a measurement.
        starts = randomness.keys(run.config["seed"], "test", 0, self._episodes)
        for tested in (tested for tested in self._results[run] if tested.remaining):
            policy = run.arrays(tested.source, _POLICY)
            if _identity(policy) != tested.arrays["policy"]:  # The run is still training.
                tested.arrays = self._blank(policy, str(tested.arrays["numerics"]))
            trunk, use_gpi, weights = policy["trunk"], bool(policy["q_uses_gpi"]), policy["weights"]
            while tested.remaining:
                upcoming = tested.arrays["played"] + np.arange(min(batch_size, tested.remaining))
                episodes, indices = np.divmod(upcoming, len(weights))
                returns = scoring.play(
                    evaluator, trunk, use_gpi, weights, indices, starts[episodes]
                )
                tested.arrays["returns"][indices, episodes] = returns
                tested.arrays["played"], tested.is_saved = np.array(upcoming[-1] + 1), False
                if not tested.remaining:
                    tested.arrays |= _outcome(run, weights, tested.arrays["returns"])
                yield

    def summary(self) -> str:
        shown = [name for name in _SHOWN if not all(np.isnan(x.arrays[name]) for x in self._all)]
        rows: list[list[Cell]] = []
        for run, of_run in self._results.items():
            names = {file: f"iteration {n}" for n, file in kept_iterations(run).items()}
            result = "kept best" if run.config.get("framework.keep_best") else "last"
            for tested in of_run:
                test, policy = tested.arrays, names.get(tested.source, result)
                scores = [None if np.isnan(test[name]) else float(test[name]) for name in shown]
                which: list[Cell] = [run.name, policy, int(test["n_steps"])]
                rows.append([*which, *scores, int(test["failures"])])
        titles = [f"re-evaluated {name}" for name in shown]
        table = Table(["run", "policy", "training steps", *titles, "failed"], rows)
        return (
            f"over {self._episodes} fresh episodes for each preference\n"
            f"{table.text()}\nin test-{self._episodes}.npz, beside each {FRONT}"
        )

    def _unplayed(self, run: SavedRun, source: Path, numerics: str) -> TestResults:
        path = source.with_name(f"test-{self._episodes}.npz")
        blank = self._blank(run.arrays(source, _POLICY), numerics)
        return TestResults(source, path, len(blank["weights"]) * self._episodes, blank)

    def _blank(self, policy: Arrays, numerics: str) -> dict[str, np.ndarray]:
        n_weights, n_objectives = policy["weights"].shape
        return {
            "returns": np.full((n_weights, self._episodes, n_objectives), np.nan),
            "weights": policy["weights"],
            "n_steps": policy["n_steps"],
            "policy": _identity(policy),
            "numerics": np.array(numerics),
            "played": np.array(0),
        }


def _identity(policy: Arrays) -> np.ndarray:
    """Return what tells a policy from the later one that an extended run saves in its place."""
    return np.array(f"{policy['n_steps']} steps, {digest(policy['trunk']):016x}")


def _outcome(run: SavedRun, weights: np.ndarray, returns: np.ndarray) -> dict[str, np.ndarray]:
    """Return the front and its metrics, by the run's own terms. NaN is a blank."""
    values, _, failures = scoring.averaged(returns)
    terms = run.arrays("reduced.npz", ["true_front", "ref_point"])
    probes = fronts.even_weights(
        weights.shape[1], run.config["framework.num_eval_weights_for_eval"]
    )
    metrics = fronts.measure(weights, values, probes, terms["true_front"], terms["ref_point"])
    return {
        "values": values,
        "front": fronts.pareto_front(values),
        "failures": np.array(failures),
        **{name: np.array(value, float) for name, value in metrics.items()},
    }
