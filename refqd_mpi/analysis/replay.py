"""Plays a saved run's policies again in this process, as the run played them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.common.trees import Arrays
from refqd_mpi.policies.policy import Policy
from refqd_mpi.rollout.base import Episodes
from refqd_mpi.rollout.engines import SimdEngine, XlaEngine, cached_kernels
from refqd_mpi.rollout.host import HostRollout
from refqd_mpi.rollout.rollout import Rollout
from refqd_mpi.tasks.base import Film, HostTask, JaxTask, Task


class Shown(NamedTuple):
    fitness: float
    descriptor: np.ndarray
    steps: int
    picture: Film | str | None
    """A film or a page; None if the task cannot make that."""


class Replay:
    def __init__(self, task: Task, policy: Policy, numerics: Mapping[str, Any]) -> None:
        self._task, self._chunk_size = task, numerics["chunk_size"]
        self._player: HostRollout | Rollout
        if isinstance(task, HostTask):
            self._player = HostRollout(task, policy, self._chunk_size, on_gpu=False)
            return
        assert isinstance(task, JaxTask)
        simd = numerics["engine"] == "simd"
        engine = SimdEngine(cached_kernels(task)) if simd else XlaEngine(task)
        self._player = Rollout(task, policy, engine, self._chunk_size, records=False)

    def score(self, archive: Arrays, cells: np.ndarray) -> Episodes:
        """Play the cells' elites on the archive's trunk, each from its own start."""
        chunks = np.split(cells, range(self._chunk_size, len(cells), self._chunk_size))
        played = [
            self._player.play(
                archive["genotypes"][chunk], archive, False, archive["start_keys"][chunk]
            )
            for chunk in chunks
        ]
        fitness, descriptors, steps, _ = zip(*played, strict=True)
        return Episodes(
            np.concatenate(fitness), np.concatenate(descriptors), np.concatenate(steps), []
        )

    def show(
        self, genotype: np.ndarray, trunk: np.ndarray, start: np.ndarray, as_page: bool
    ) -> Shown:
        task, context = self._task, {"trunk": trunk, "start_key": start}
        if isinstance(task, HostTask):
            (fitness,), (descriptor,), (steps,), (rows,) = self._player.play(
                genotype[None], context, True
            )
            film = None if as_page else task.film(start, rows["action"])
            return Shown(float(fitness), descriptor, int(steps), film)
        assert isinstance(task, JaxTask) and isinstance(self._player, Rollout)
        tally, leaves = self._player.trace(genotype, context)
        like, _ = jax.eval_shape(task.dynamics().reset, jax.random.key(0))
        states = jax.tree.unflatten(jax.tree.structure(like), leaves)
        picture = task.page(states) if as_page else task.film(states)
        return Shown(float(tally.fitness), np.asarray(tally.descriptor), int(tally.steps), picture)
