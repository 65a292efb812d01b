"""The public `load`."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.common.errors import Refusal
from refqd_mpi.library.policy import Policy
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.policies.stored import RESULTS, fittest, pick, read_result


def load(path: str | os.PathLike[str]) -> "Run":
    """Open a run's folder. It starts no MPI, and imports none of the user's own modules.

    Raises:
        ValueError: if it is no run, is damaged, or has saved nothing yet.
    """
    with as_value_errors():
        run, *others = find_runs([Path(path).expanduser()])[1]
        if others:
            raise Refusal(f"{path} holds {len(others) + 1} runs; name one, such as {run.path}")
        if run.config and run.generation is None:
            raise Refusal(f"{run.path} has saved nothing yet")
        return Run(run)


class Run:
    """A saved run, from `load`.

    Attributes:
        path: its folder.
        config: its settings, by their dotted names.
        metrics: the columns of metrics.csv, with NaN for a blank.
        result: the arrays of archive.npz, population.npz or front.npz.
    """

    def __init__(self, saved: SavedRun) -> None:
        name = next((name for name in RESULTS if (saved.path / name).exists()), RESULTS[0])
        self.path: Path = saved.path
        self.config: dict[str, Any] = saved.config
        self.metrics: dict[str, np.ndarray] = saved.metrics
        self.result: dict[str, np.ndarray] = saved.arrays(name)

    @cached_property
    def archive(self) -> dict[str, np.ndarray]:
        """The `result` of MAP-Elites."""
        if "centroids" not in self.result:
            raise ValueError(
                f"framework={self.config['framework.name']} has no archive; use result"
            )
        return self.result

    def policy(
        self,
        *,
        cell: int | None = None,
        descriptor: Sequence[float] | None = None,
        weight: Sequence[float] | None = None,
        generation: int | None = None,
    ) -> Policy:
        """Return the fittest policy, or GPI's for equal weights, unless one of these says which.

        Args:
            cell: that cell's elite, or the agent in that slot of a GA's population.
            descriptor: the elite whose own is nearest.
            weight: GPI's policy for this preference.
            generation: a GA's kept population, in place of its newest.
        """
        result = self.result
        if not result["observation_shape"].all():
            raise ValueError("its task is a function, whose arguments are archive['genotypes']")
        if descriptor is not None:
            if cell is not None:
                raise ValueError("give a cell or a descriptor, but not both")
            cell = self._nearest(np.asarray(descriptor, float))
        with as_value_errors():
            if generation is not None:
                kept = self.path / "generations" / str(generation)
                if not kept.exists():
                    raise Refusal(f"{self.path} has not kept generation {generation}")
                result = read_result(kept)
            if cell is None and "fitnesses" in result:
                cell = fittest(result["fitnesses"])
            return Policy(pick(result, cell, weight), cell)

    def to_qdax(self) -> Any:
        """Return the archive as QDax's `MapElitesRepertoire`, with flat genotypes."""
        import jax.numpy as jnp

        try:
            from qdax.core.containers.mapelites_repertoire import MapElitesRepertoire
        except ModuleNotFoundError as error:
            raise ImportError("to_qdax needs QDax: pip install 'refqd_mpi[qdax]'") from error
        arrays = {
            k: jnp.asarray(self.archive[k]) for k in ("genotypes", "descriptors", "centroids")
        }
        fitnesses = jnp.asarray(self.archive["fitnesses"])[:, None]
        return MapElitesRepertoire(
            **arrays, fitnesses=fitnesses, extra_scores={}, keys_extra_scores=()
        )

    def _nearest(self, descriptor: np.ndarray) -> int:
        theirs = self.archive["descriptors"]
        if descriptor.shape != theirs.shape[1:] or not np.isfinite(descriptor).all():
            raise ValueError(f"descriptor should be {theirs.shape[1]} finite values")
        distances = np.linalg.norm(theirs - descriptor, axis=1)
        return int(np.where(np.isfinite(self.archive["fitnesses"]), distances, np.inf).argmin())
