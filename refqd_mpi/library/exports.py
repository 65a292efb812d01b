"""An archive in the forms of QDax, pyribs and pandas."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from refqd_mpi.common.extras import extras_in
from refqd_mpi.common.trees import Arrays
from refqd_mpi.library.qdax_scoring import qdax_name
from refqd_mpi.library.refusals import optional
from refqd_mpi.results.fronts import by_cell, has_fronts
from refqd_mpi.results.networks import params_of
from refqd_mpi.results.stored import Result

log = logging.getLogger(__name__)
_MOST_COLUMNS = 32  # For one extra. A larger one is a column of arrays.
_PYRIBS_OWN = ("solution", "objective", "measures", "threshold", "index")


class Export(NamedTuple):
    """An archive's arrays, with what a user has chosen to take of them."""

    archive: Arrays
    config: Mapping[str, Any]
    whole: bool = False
    """Whether each genotype begins with the shared trunk."""
    with_extras: bool = False

    def to_qdax(self, as_tree: bool, network: Any) -> Any:
        """Return a repertoire. `network` is the definition of a user's, if it has no module."""
        archive, containers = self.archive, "qdax.core.containers"
        if as_tree and not Result(archive).has_policies:
            raise ValueError("its task is a function of a vector, so a genotype is no tree")
        rows = {"genotypes": archive["genotypes"] if as_tree else self._genotypes(slice(None))}
        rows |= {"descriptors": archive["descriptors"], **self._extras("extras/")}
        if has_fronts(archive):
            kind = optional(f"{containers}.mome_repertoire", "qdax", "to_qdax").MOMERepertoire
            rows = by_cell(archive, self.config["emitter.pareto_front_max_length"], rows)
        else:
            module = optional(f"{containers}.mapelites_repertoire", "qdax", "to_qdax")
            kind, rows["fitnesses"] = module.MapElitesRepertoire, archive["fitnesses"][:, None]
        if as_tree:
            rows["genotypes"] = params_of(archive, rows["genotypes"], network)
        arrays = jax.tree.map(jax.numpy.asarray, rows | {"centroids": archive["centroids"]})
        if (np.asarray(arrays["fitnesses"]) != rows["fitnesses"]).any():
            log.warning("QDax rounds this run's float64 fitnesses, unless jax_enable_x64 is set")
        if "descriptor_scale" in archive:
            log.warning(
                "this run measures each descriptor in units of its range, and QDax does not: it "
                "may put new entries into other cells than the run would"
            )
        extras = extras_in(arrays)
        fields = {name: x for name, x in arrays.items() if not name.startswith("extras/")}
        extras = {qdax_name(name): x for name, x in extras.items()}
        repertoire = kind(**fields, extra_scores=extras, keys_extra_scores=tuple(extras))
        # As a field, it would make a class that QDax's own `add` does not return.
        object.__setattr__(repertoire, "trunk", jax.numpy.asarray(archive["trunk"]))
        return repertoire

    def to_pyribs(self, options: Mapping[str, Any]) -> Any:
        """Return an archive with the run's cells, to which its elites have been added."""
        archive, extras = self.archive, self._extras()
        if has_fronts(archive):
            raise ValueError("pyribs has no archive of Pareto fronts; use to_qdax or to_pandas")
        if clashes := [name for name in extras if name in _PYRIBS_OWN]:
            raise ValueError(f"pyribs has a field {clashes[0]} of its own; leave out extras=True")
        cells = np.flatnonzero(np.isfinite(archive["fitnesses"]))
        solutions, measures = self._genotypes(cells), archive["descriptors"][cells]
        defaults = {
            "solution_dim": solutions.shape[1],
            "ranges": archive["descriptor_bounds"].T.tolist(),
            "qd_score_offset": -float(archive["qd_offset"]),
            "extra_fields": {name: (x.shape[1:], x.dtype) for name, x in extras.items()},
        }
        for theirs in self._empty_pyribs(defaults | dict(options)):
            if not (moved := len(cells) and np.count_nonzero(theirs.index_of(measures) != cells)):
                break
        else:
            note = "pyribs puts %d elites on a border into the next cell, where a fitter may win"
            log.warning(note, moved)
        if len(cells):
            fields = {name: rows[cells] for name, rows in extras.items()}
            theirs.add(solutions, archive["fitnesses"][cells], measures, **fields)
        theirs.trunk = np.array(archive["trunk"])
        return theirs

    def to_pandas(self, with_genotypes: bool) -> Any:
        """Return a frame with a row for each elite, indexed by its row of the archive."""
        pandas, archive = optional("pandas", "pandas", "to_pandas"), self.archive
        if has_fronts(archive):
            rows, columns = np.arange(len(archive["cells"])), {"cell": archive["cells"]}
            _add(columns, "objective", archive["objective_names"].tolist(), archive["objectives"])
        else:
            rows = np.flatnonzero(np.isfinite(archive["fitnesses"]))
            columns = {"cell": rows, "fitness": archive["fitnesses"][rows]}
        columns["genotype"] = _one_in_each_row(
            self._genotypes(rows if with_genotypes else rows[:0])
        )
        numbered = (f"descriptor_{n}" for n in range(archive["descriptors"].shape[1]))
        names = archive["descriptor_names"].tolist() if "descriptor_names" in archive else numbered
        _add(columns, "descriptor", list(names), archive["descriptors"][rows])
        for name, values in extras_in(archive).items():
            shape = values.shape[1:]
            if np.prod(shape) > _MOST_COLUMNS:
                _add(columns, "extra", [name], _one_in_each_row(values[rows])[:, None])
            else:
                names = ["_".join(map(str, (name, *index))) for index in np.ndindex(shape)]
                _add(columns, "extra", names, values[rows].reshape(len(rows), len(names)))
        genotypes = {"genotype": columns.pop("genotype")}
        frame = pandas.DataFrame(columns | (genotypes if with_genotypes else {}), index=rows)
        if with_genotypes:  # Not an array, which pandas could not compare as it joins frames.
            frame.attrs["trunk"] = archive["trunk"].tolist()
        return frame

    def _genotypes(self, rows: np.ndarray | slice) -> np.ndarray:
        heads, trunk = self.archive["genotypes"][rows], self.archive["trunk"]
        return np.hstack([np.tile(trunk, (len(heads), 1)), heads]) if self.whole else heads

    def _extras(self, prefix: str = "") -> dict[str, np.ndarray]:
        return {prefix + name: x for name, x in extras_in(self.archive).items() if self.with_extras}

    def _empty_pyribs(self, options: Mapping[str, Any]) -> Iterator[Any]:
        """Yield its archives that have the run's cells. They may settle ties in different ways."""
        archives, archive = optional("ribs.archives", "pyribs", "to_pyribs"), self.archive
        if shape := self.config.get("framework.grid_shape"):
            yield archives.GridArchive(dims=shape, **options)
        if "grid_shape" not in archive:
            if "descriptor_scale" in archive:
                variances = {"V": np.square(archive["descriptor_scale"])}
                metric = {"algorithm": "ball_tree", "metric": "seuclidean"}
                scaled = {"sklearn_nn_kwargs": metric | {"metric_params": variances}}
                options = {"nearest_neighbors": "sklearn_nn", **scaled, **options}
            yield archives.CVTArchive(centroids=np.array(archive["centroids"]), **options)


def _add(columns: dict[str, Any], kind: str, names: Sequence[str], values: np.ndarray) -> None:
    """Add the columns of (rows, names) values. A name that is taken begins with its `kind`."""
    for name, column in zip(names, values.T, strict=True):
        while name in columns:
            name = f"{kind}/{name}"
        columns[name] = column


def _one_in_each_row(arrays: np.ndarray) -> np.ndarray:
    return np.fromiter(arrays, object, len(arrays))
