"""Takes one process through the leaderboard's runs, each on one rank and one thread."""

import contextlib
import functools
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from refqd_mpi.algorithms.config import Config
from refqd_mpi.algorithms.map_elites.settings import MapElitesSettings
from refqd_mpi.algorithms.workload import TaskWorkload
from refqd_mpi.analysis.archive_study import play_trials, study_workload
from refqd_mpi.analysis.study import Trials
from refqd_mpi.cluster.devices import start_jax
from refqd_mpi.cluster.placement import Placement
from refqd_mpi.cluster.resources import Resources
from refqd_mpi.cluster.world import World
from refqd_mpi.common.trees import Rows, Storable
from refqd_mpi.evaluator.evaluator import Evaluator
from refqd_mpi.evaluator.rollout import Evaluations, Rollout
from refqd_mpi.job.plan import plan_run
from refqd_mpi.job.start import agree_on_engine, agree_on_network, start_evaluator
from refqd_mpi.leaderboard.timed import Account, BudgetSpent, Point, Timed
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.network_kernels import NETWORK_ENGINE
from refqd_mpi.run.folder import RunFolder, write_config
from refqd_mpi.run.loop import Run, drive
from refqd_mpi.tasks.identity import Fingerprint

_ONE_THREAD = Placement(threads=1, gpus=[], evaluates_on_gpu=False)
_CORRECTED_AT_ONCE = 512


class _Counted:
    """A rollout that counts its episodes, so that no method's own arithmetic is trusted."""

    def __init__(self, rollout: Rollout) -> None:
        self._rollout, self.episodes = rollout, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rollout, name)

    def play(self, genotypes: np.ndarray, *others: Any) -> Evaluations:
        self.episodes += len(genotypes)
        return self._rollout.play(genotypes, *others)


class Runner:
    """Keeps the engines and rollouts that it has compiled, for the runs that follow."""

    def __init__(self, world: World, here: Resources, episodes: int) -> None:
        self._world, self._here, self._episodes = world, here, episodes
        self._devices = start_jax(_ONE_THREAD)
        self._factory_of = functools.cache(
            functools.partial(agree_on_engine, world, placement=_ONE_THREAD)
        )
        self._rollouts: dict[Any, Rollout] = {}

    def run(
        self,
        config: Config,
        folder: RunFolder,
        budgets: Sequence[float],
        fingerprint: Fingerprint | None,
        should_stop: Callable[[], bool],
    ) -> Account | None:
        """Start or go on with a run. Return its account, or None if it was stopped and saved.

        The cfg.yaml that a finished run leaves makes `train` end with its last point's archive.
        """
        assert isinstance(config.framework, MapElitesSettings)
        search = config.framework.algorithm(config, measures=False)
        run = Run(config, search, folder, folder.inspect(config))
        plan = plan_run(run, [self._here])
        folder.claim()
        numerics, workload = plan.numerics, search.workload
        factory = self._factory_of(
            workload.task,
            numerics["engine"],
            numerics["chunk_size"],
            network_engine=numerics.get(NETWORK_ENGINE),
        )
        agree_on_network(self._world, factory, workload.plain_policy)
        plan.settle_engine(factory)
        numerics |= {"fingerprint": fingerprint} if fingerprint else {}
        runtime = {
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "target_generations": run.target,
            "ranks": 1,
            "hosts": [self._here.host],
            "python": platform.python_version(),
            "numerics": numerics,
        }
        counted = _Counted(self._rollout(workload, factory))
        correct = functools.partial(self._correct, config, factory)
        run.algorithm = Timed(
            search, budgets, correct, lambda: counted.episodes, self._here.processor
        )
        evaluator = self._evaluator(workload, cast(Rollout, counted))
        try:
            signalled = self._world.watch.stop_requested
            drive(run, evaluator, runtime, should_stop, None, signalled, shows_progress=False)
        except BudgetSpent as spent:
            evaluator.close()
            last = spent.account.points[-1]["generation"] or 0
            write_config(folder.config_path, config.model_dump(mode="json") | {"generations": last})
            folder.write_runtime(runtime | {"target_generations": last})
            return spent.account
        return None

    def _correct(self, config: Config, factory: RolloutFactory, result: Storable) -> Point:
        """Return what `reeval` would find for a result file with these arrays."""
        archive = {
            name: array.table[array.indices] if isinstance(array, Rows) else array
            for name, array in result.items()
        }
        trials = Trials.of("", archive, self._episodes, "")
        workload = study_workload(config, "archive", max(1, len(trials.filled)))
        evaluator = self._evaluator(workload, self._rollout(workload, factory))
        with contextlib.closing(evaluator):
            list(play_trials(trials, archive, evaluator, workload, config.seed, _CORRECTED_AT_ONCE))
        corrected, raw = trials.corrected(), trials.raw()
        return {
            **{name: corrected[name] for name in ("qd_score", "coverage", "max_fitness")},
            **{f"raw_{name}": raw[name] for name in ("qd_score", "coverage")},
        }

    def _rollout(self, workload: TaskWorkload, factory: RolloutFactory) -> Rollout:
        if workload.custom_rollout:  # It may depend on more than the task and the policy.
            return workload.make_rollout(factory)
        kind = (factory, workload.policy, workload.records_transitions)
        if kind not in self._rollouts:
            self._rollouts[kind] = workload.make_rollout(factory)
        return self._rollouts[kind]

    def _evaluator(self, workload: TaskWorkload, rollout: Rollout) -> Evaluator:
        evaluator = start_evaluator(self._world, workload, rollout, self._devices)
        assert evaluator
        return evaluator
