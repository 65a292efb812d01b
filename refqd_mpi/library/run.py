"""The public `load`."""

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
from refqd_mpi.common.in_memory import is_in_memory, path_of
from refqd_mpi.library.evaluator import Evaluator
from refqd_mpi.library.exports import Export
from refqd_mpi.library.parts import Parts, Settings, as_words, given_parts
from refqd_mpi.library.policy import Policy
from refqd_mpi.library.refusals import as_value_errors
from refqd_mpi.library.setup import Origin, Setup
from refqd_mpi.results.stored import ARCHIVE, Result, result_name


def load(
    path: str | os.PathLike[str],
    *,
    archive: Literal["stored", "measured"] | None = None,
    task: Any = None,
    network: Any = None,
) -> "Run":
    """Open a run's folder. It starts no MPI, and imports none of the user's own modules.

    Args:
        archive: for a run with a shared trunk. `stored` is archive.npz, and is the default.
            `measured` is measured.npz, whose policies earned the last `reeval_*` scores. If you
            choose neither, a note on first use says which you have.
        task, network: the run's own definitions, if they were made in a script or a notebook.
            Only `evaluator` needs the task, and only playing needs the network.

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
        definitions = given_parts(task=task, network=network)
        for group, part in definitions.items():
            name = run.config.get(f"{group}.name")
            if isinstance(part, str) or not (
                is_in_memory(str(name)) or name == path_of(part, group)
            ):
                raise Refusal(
                    f"load takes a {group} only as a definition, for a run that had one from a "
                    f"script or a notebook; this run's is {name}"
                )
        return Run(run, archive, definitions)


class Run:
    """A saved run, from `load` or `train`.

    Attributes:
        path: its folder.
        config: its settings, by their dotted names.
        metrics: the columns of metrics.csv, with NaN for a blank.
        file: the name of archive.npz, measured.npz, population.npz or front.npz.
        result: that file's arrays.
    """

    def __init__(
        self, saved: SavedRun, archive: str | None = None, definitions: Parts | None = None
    ) -> None:
        self._definitions = definitions or {}
        name = result_name(saved.path) or ARCHIVE
        self._saved, self._was_chosen = saved, archive is not None
        self.path: Path = saved.path
        self.config: dict[str, Any] = saved.config
        self.metrics: dict[str, np.ndarray] = saved.metrics
        self.file: str = archive_file(saved, archive) if archive == "measured" else name
        self.result: dict[str, np.ndarray] = saved.arrays(self.file)

    def __repr__(self) -> str:
        return f"<Run: {self.path / self.file}, generation {self.result['generation']}>"

    @property
    def is_finished(self) -> bool:
        """Whether it has reached its last generation."""
        with as_value_errors():
            return self._saved.is_finished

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
            network = self._definitions.get("network") if network is None else network
            stored = result.policy(cell, weight, member)._replace(network=network)
            return Policy(stored, result.row(cell, weight, member))

    def evaluator(
        self, task: Any = None, *, whole: bool = False, settings: Settings = (), **options: Any
    ) -> Evaluator:
        """Return an Evaluator with the run's task, network, start and any shared trunk.

        Like `reeval`, it imports the user's modules that the run names. Every rank calls this.

        Args:
            task: another task of the same shapes, as a name or a definition.
            whole: whether its genotypes begin with the trunk, as those of an export may.
            settings: `task.*`, `seed` and `engine`, in place of the run's.
            options: the Evaluator's others, such as `episodes`.
        """
        if "network" in options:
            raise TypeError("it has the run's network; give a definition of that to load")
        origin = Origin(self._saved, self.archive, self._definitions, whole)
        with as_value_errors():
            trained = self._saved.runtime["numerics"]
        if task is None and (options.get("device") == "gpu") == (trained["device"] == "gpu"):
            options.setdefault("chunk_size", trained["chunk_size"])
            origin = origin._replace(engine=trained["engine"])
        return Evaluator(Setup(given_parts(task=task), as_words(settings), origin), **options)

    def to_qdax(self, *, whole: bool = False, tree: bool = False, extras: bool = False) -> Any:
        """Return the archive as QDax's `MapElitesRepertoire` or `MOMERepertoire`.

        Its genotypes are flat, and its attribute `trunk` has the weights that they share, if any.

        Args:
            whole: whether each genotype begins with that trunk, and so is a whole policy.
            tree: whether the genotypes are the whole policies' Flax parameters.
            extras: whether it has the task's extras as extra scores. Its `add` then needs them too.
        """
        with as_value_errors():
            export = Export(self.archive, self.config, whole, extras)
            return export.to_qdax(tree, self._definitions.get("network"))

    def to_pyribs(self, *, whole: bool = False, extras: bool = False, **options: Any) -> Any:
        """Return the elites in pyribs' `GridArchive` or `CVTArchive`, with the run's cells.

        Its attribute `trunk` has the weights that its solutions share, if any.

        Args:
            whole: whether each solution begins with that trunk.
            extras: whether it has the task's extras as fields. Its `add` then needs them too.
            options: further arguments of that class, such as `seed`.
        """
        return Export(self.archive, self.config, whole, extras).to_pyribs(options)

    def to_pandas(self, *, genotypes: bool = False, whole: bool = False) -> Any:
        """Return a `DataFrame` with each elite's cell, fitness, descriptor and extras.

        Its index is the row of `archive`. MOME's has a row for each member, with its objectives.

        Args:
            genotypes: whether it has the column `genotype`, and any trunk in `attrs["trunk"]`.
            whole: whether it has that column, and each genotype begins with the trunk.
        """
        return Export(self.archive, self.config, whole).to_pandas(genotypes or whole)

    def _nearest(self, descriptor: np.ndarray) -> int:
        theirs = self.archive["descriptors"]
        if descriptor.shape != theirs.shape[1:] or not np.isfinite(descriptor).all():
            raise ValueError(f"descriptor should be {theirs.shape[1]} finite values")
        return Result(self.archive).nearest(descriptor)
