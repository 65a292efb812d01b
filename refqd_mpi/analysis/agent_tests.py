"""The GA's test mode: the better half of each save point plays whole episodes, unmutated."""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.ga.algorithm import GeneticAlgorithm
from refqd_mpi.algorithms.ga.matches import TARGET, MatchRollout
from refqd_mpi.algorithms.ga.selection import ranking
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.settings.reeval import ReevalSettings
from refqd_mpi.analysis.stored_tests import StoredTests, TestResults
from refqd_mpi.analysis.study_files import IN_C, IN_C_ENDING
from refqd_mpi.analysis.tables import Cell, Table
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.trees import Arrays
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.operators import STORED
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.results.stored import POPULATION

_EPISODES = 2


def keys_of_tests(tests: np.ndarray) -> np.ndarray:
    """Return the (n, 2) keys of (n,) tests. In every run, test j has the seed 2**31 - 1 - j."""
    return np.stack([np.zeros_like(tests), 2**31 - 1 - tests], axis=1).astype(np.uint32)


def mean_returns(tested: Arrays) -> dict[str, float | None]:
    """Return the mean test return of the fittest agent, of the best one and of all.

    The fittest goes by training. The best goes by these very tests, and so flatters a little.
    """
    scores, known = tested["scores"], np.isfinite(tested["scores"])
    means = np.sum(scores, axis=1, where=known) / np.where(known.any(axis=1), known.sum(1), np.nan)
    sound = means[np.isfinite(means)]
    fittest = means[tested["slots"] == tested["fittest"]][0]
    return {
        "fittest": float(fittest) if np.isfinite(fittest) else None,
        "best": float(sound.max()) if len(sound) else None,
        "mean": float(sound.mean()) if len(sound) else None,
    }


def workload_of_tests(config: Config, n_steps: int) -> TaskWorkload:
    """Return the workload that plays stored agents. A generator is tested on the plain task."""
    algorithm = config.framework.algorithm(config)
    assert isinstance(algorithm, GeneticAlgorithm)
    plain: dict[str, Any] = {"env_transfer": False, "imitates": False, "merged": False}
    options = dataclasses.replace(algorithm.options, n_steps=n_steps, separate_starts=True, **plain)
    return dataclasses.replace(
        algorithm.workload,
        operators=OperatorTable({"agent": STORED}),
        n_slots=algorithm.workload.batch_size // 2,
        batch_size=1,
        custom_rollout=partial(MatchRollout, options),
        match_size=1,
    )


class AgentTests(StoredTests):
    """Tests the GA's save points. Each one's episodes go test by test, over the agents."""

    def __init__(self, runs: Sequence[SavedRun], folder: Path, asked: ReevalSettings) -> None:
        asked.require_only(("episodes", "test_num_steps"), runs[0])
        self._n_steps, self._episodes = asked.test_num_steps, asked.episodes or _EPISODES
        self._in_c = asked.in_c
        self._sources = {run: list(run.save_points(POPULATION).values()) for run in runs}
        if not any(self._sources.values()):
            raise Refusal(
                f"{runs[0].path} has no save point yet; let it finish, or set "
                "framework.save_interval"
            )

    def options(self, run: SavedRun) -> dict[str, Any]:
        return {"n_steps": self._n_steps}

    def result_bytes(self, run: SavedRun) -> int:
        agents = run.config["framework.population_size"] // 2
        return 8 * agents * self._episodes * sum(map(len, self._sources.values()))

    def play(
        self, run: SavedRun, evaluator: Evaluator, workload: TaskWorkload, batch_size: int
    ) -> Iterator[None]:
        for tested in (tested for tested in self._results[run] if tested.remaining):
            population, slots = run.arrays(tested.source), tested.arrays["slots"]
            evaluator.load(np.arange(len(slots)), population["genotypes"][slots])
            first = 0 if run.config["framework.mem_transfer"] else population["recurrent_sizes"][1]
            context = {"inherited": population["memories"][slots, first:].copy().view(np.uint8)}
            if "target_weight" in population:
                context[f"{TARGET}head"] = population["target_weight"]
            while tested.remaining:
                upcoming = tested.arrays["played"] + np.arange(min(batch_size, tested.remaining))
                tests, agents = np.divmod(upcoming, len(slots))
                offspring = Offspring("agent", agents[:, None])
                recipes = workload.operators.recipes([offspring], keys_of_tests(tests))
                recipes["row"] = agents
                found = evaluator.evaluate(recipes, context, separate_starts=True)
                tested.arrays["scores"][agents, tests] = found.extras["score"]
                tested.arrays["played"], tested.is_saved = np.array(upcoming[-1] + 1), False
                yield

    def summary(self) -> str:
        rows: list[list[Cell]] = [
            [
                run.name,
                int(tested.arrays["generation"]),
                int(tested.arrays["total_num_env_steps"]),
                *mean_returns(tested.arrays).values(),
                int(np.isnan(tested.arrays["scores"]).sum()),
            ]
            for run, of_run in self._results.items()
            for tested in of_run
        ]
        titles = ["run", "generation", "training steps", "tested", "best", "mean", "failed"]
        name, where = self._all[0].path.name, f" on {IN_C}" * self._in_c
        return (
            f"mean return over {self._episodes} tests{where}: of the agent that was fittest in "
            "training (tested), and the best and the mean of the better half\n"
            f"{Table(titles, rows).text()}\nin each run's generations/*/{name}"
        )

    def _unplayed(self, run: SavedRun, source: Path, numerics: str) -> TestResults:
        cap = f"-{self._n_steps}steps" if self._n_steps else ""
        path = source.with_name(f"test-{self._episodes}{cap}{IN_C_ENDING * self._in_c}.npz")
        arrays = run.arrays(source, ["generation", "total_num_env_steps", "fitnesses"])
        order = ranking(arrays.pop("fitnesses")[:, 0])
        slots = np.sort(order[len(order) // 2 :])
        arrays |= {"slots": slots, "fittest": order[-1], "numerics": np.array(numerics)}
        arrays |= {"scores": np.full((len(slots), self._episodes), np.nan), "played": np.array(0)}
        return TestResults(source, path, arrays["scores"].size, arrays)
