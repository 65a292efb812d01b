"""The public `load`."""

import logging
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np

from refqd_mpi.analysis.archives import FILES, archive_file, point_to_the_other
from refqd_mpi.analysis.iterations import policy_file
from refqd_mpi.analysis.saved import SavedRun, find_runs
from refqd_mpi.common.errors import Refusal
from refqd_mpi.library.policy import Policy
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.results.fronts import by_cell, has_fronts
from refqd_mpi.results.stored import ARCHIVE, Result, result_name

log = logging.getLogger(__name__)


def load(
    path: str | os.PathLike[str], *, archive: Literal["stored", "measured"] | None = None
) -> "Run":
    """Open a run's folder. It starts no MPI, and imports none of the user's own modules.

    Args:
        archive: for a run with a shared trunk. `stored` is archive.npz, and is the default.
            `measured` is measured.npz, whose policies earned the last `reeval_*` scores. If you
            choose neither, a note on first use says which you have.

    Raises:
        ValueError: if it is no run, is damaged, has saved nothing yet or lacks that archive.
    """
    if archive not in (None, *FILES):
        raise ValueError(f"archive should be 'stored' or 'measured', and is {archive!r}")
    with as_value_errors():
        run, *others = find_runs([Path(path).expanduser()])[1]
        if others:
            raise Refusal(f"{path} holds {len(others) + 1} runs; name one, such as {run.path}")
        if run.config and run.generation is None:
            raise Refusal(f"{run.path} has saved nothing yet")
        return Run(run, archive)


class Run:
    """A saved run, from `load`.

    Attributes:
        path: its folder.
        config: its settings, by their dotted names.
        metrics: the columns of metrics.csv, with NaN for a blank.
        file: the name of archive.npz, measured.npz, population.npz or front.npz.
        result: that file's arrays.
    """

    def __init__(self, saved: SavedRun, archive: str | None = None) -> None:
        name = result_name(saved.path) or ARCHIVE
        self._saved, self._was_chosen = saved, archive is not None
        self.path: Path = saved.path
        self.config: dict[str, Any] = saved.config
        self.metrics: dict[str, np.ndarray] = saved.metrics
        self.file: str = archive_file(saved, archive) if archive == "measured" else name
        self.result: dict[str, np.ndarray] = saved.arrays(self.file)

    def __repr__(self) -> str:
        return f"<Run: {self.path / self.file}, generation {self.result['generation']}>"

    @cached_property
    def archive(self) -> dict[str, np.ndarray]:
        """The `result` of MAP-Elites."""
        if Result(self.result).kind != "archive":
            raise ValueError(
                f"framework={self.config['framework.name']} has no archive; use result"
            )
        if not self._was_chosen:
            point_to_the_other(self._saved, "stored", "load(..., archive={!r})")
        return self.result

    def policy(
        self,
        *,
        cell: int | None = None,
        descriptor: Sequence[float] | None = None,
        member: int | None = None,
        weight: Sequence[float] | None = None,
        generation: int | None = None,
        iteration: int | None = None,
        network: Any = None,
    ) -> Policy:
        """Return the fittest policy, or the one for equal weights, unless these say which.

        Args:
            cell: that cell's elite, or the agent in that slot of a GA's population.
            descriptor: the elite whose descriptor is nearest; for MOME, that elite's cell.
            member: for MOME, the place in that cell's front, by ascending first objective.
            weight: GPI's policy for this preference, or MOME's with the highest weighted sum.
            generation: a GA's kept population, in place of its newest.
            iteration: GPI's kept policy of that iteration, in place of its result.
            network: the run's own network, as a definition, a Flax module or an import path, if it
                is not to be imported by the name that the run had for it.
        """
        result = Result(self.result)
        if result.kind == "archive":
            result = Result(self.archive)  # Using it gives the note on the other archive.
        if generation is not None and iteration is not None:
            raise ValueError("give a generation or an iteration, but not both")
        if not result.has_policies:
            raise ValueError("its task is a function, whose arguments are archive['genotypes']")
        if descriptor is not None:
            if cell is not None:
                raise ValueError("give a cell or a descriptor, but not both")
            with as_value_errors():
                cell = self._nearest(np.asarray(descriptor, float))
        with as_value_errors():
            if generation is not None:
                kept = self.path / "generations" / str(generation)
                if not kept.exists():
                    raise Refusal(f"{self.path} has not kept generation {generation}")
                result = Result.open(kept)
            if iteration is not None:
                result = Result(self._saved.arrays(policy_file(self._saved, iteration)))
            if network is not None and result.kind != "archive":
                raise Refusal(f"framework={self.config['framework.name']} takes no network")
            stored = result.policy(cell, weight, member)._replace(network=network)
            return Policy(stored, result.row(cell, weight, member))

    def to_qdax(self) -> Any:
        """Return the archive as QDax's `MapElitesRepertoire` or `MOMERepertoire`.

        The genotypes are flat.
        """
        import jax.numpy as jnp

        try:
            from qdax.core.containers.mapelites_repertoire import MapElitesRepertoire
            from qdax.core.containers.mome_repertoire import MOMERepertoire
        except ModuleNotFoundError as error:
            raise ImportError("to_qdax needs QDax: pip install 'refqd_mpi[qdax]'") from error
        kind: Any = MapElitesRepertoire
        saved = {k: self.archive[k] for k in ("genotypes", "descriptors", "centroids")}
        if has_fronts(self.archive):
            kind, length = MOMERepertoire, self.config["emitter.pareto_front_max_length"]
            saved |= by_cell(self.archive, length)
        else:
            saved["fitnesses"] = self.archive["fitnesses"][:, None]
        arrays = {name: jnp.asarray(array) for name, array in saved.items()}
        if (np.asarray(arrays["fitnesses"]) != saved["fitnesses"]).any():
            log.warning("QDax rounds this run's float64 fitnesses, unless jax_enable_x64 is set")
        if "descriptor_scale" in self.archive:
            log.warning(
                "this run measures each descriptor in units of its range, and QDax does not: it "
                "may put new entries into other cells than the run would"
            )
        return kind(**arrays, extra_scores={}, keys_extra_scores=())

    def _nearest(self, descriptor: np.ndarray) -> int:
        theirs = self.archive["descriptors"]
        if descriptor.shape != theirs.shape[1:] or not np.isfinite(descriptor).all():
            raise ValueError(f"descriptor should be {theirs.shape[1]} finite values")
        return Result(self.archive).nearest(descriptor)
