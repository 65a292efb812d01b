"""Which archives of one task are drawn: each method's in all versions, and all methods' in one."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from refqd_mpi.analysis.figures.maps import Map, in_pairs, side_by_side
from refqd_mpi.analysis.figures.style import StyledFigure
from refqd_mpi.analysis.frameworks import CORRECTED, MEASURED, RAW, Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.names import Names, dimensions_of
from refqd_mpi.analysis.samples import Sample, study_samples
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.analysis.versions import OWN_STUDY, are_same, best_version, measuring_changes
from refqd_mpi.common.text import plural
from refqd_mpi.common.trees import Arrays

log = logging.getLogger(__name__)


class ArchiveMaps(NamedTuple):
    """Draws the archives of a framework that has `CELLS`."""

    analysis: Analysis
    studies: Studies
    names: Names
    width: float | None

    def figures(
        self, groups: Sequence[Group], version: str | None
    ) -> Iterator[tuple[str, StyledFigure]]:
        """Yield one task's figures with their names. The methods are compared in that `version`."""
        analysis = self.analysis
        studied = study_samples(groups, analysis, analysis.METRIC, self.studies).get(OWN_STUDY, {})
        for group in groups:
            yield f"archive-{group.method}", self._of_method(group, studied.get(group.method))
        version = version or best_version(groups, analysis, self.studies)
        if figure := self._of_task(groups, studied, version):
            yield "archives", figure

    def _of_method(self, group: Group, sample: Sample | None) -> StyledFigure:
        run = group.median(self.analysis.METRIC)
        versions = self._versions(run, sample)
        if not measuring_changes(run, self.analysis, self.analysis.METRIC):
            versions.pop(MEASURED, None)
        if CORRECTED in versions and are_same(versions[CORRECTED].scores, versions[RAW].scores):
            title = versions[RAW].title.replace(RAW, f"{RAW} = {CORRECTED}")
            versions[RAW] = versions.pop(CORRECTED)._replace(title=title)
        maps = [*versions.values(), *self._on_other_tasks(run, versions[RAW].saved)]
        dimensions = self._dimensions(versions[RAW])
        title = f"{group.method} on {group.task}, seed {run.config['seed']}"
        draw = in_pairs if len(dimensions) > 2 else side_by_side
        return draw(maps, dimensions, self.analysis.CELLS, title, self.width)

    def _of_task(
        self, groups: Sequence[Group], studied: Mapping[str, Sample], version: str
    ) -> StyledFigure | None:
        maps, seeds = [], []
        for group in groups:
            sample = studied.get(group.method)
            run = self._median(group, sample, version)
            if own := self._versions(run, sample).get(version):
                maps.append(
                    own._replace(title=group.method + ", unfinished" * (not group.finished))
                )
                seeds.append(str(run.config["seed"]))
            else:
                log.warning("%s on %s has no %s archive", group.method, group.task, version)
        if not maps:
            return None
        which = f"seed {seeds[0]}" if len(set(seeds)) == 1 else f"seeds {', '.join(seeds)}"
        is_pooled = any(len(group.runs) > 1 for group in groups)
        title = f"{groups[0].task}: {'the median archives, of ' * is_pooled}{which}"
        quantity = f"{version} {self.analysis.CELLS}"
        return side_by_side(maps, self._dimensions(maps[0]), quantity, title, self.width)

    def _median(self, group: Group, sample: Sample | None, version: str) -> SavedRun:
        """Return the run of the median score in that version, or the lower of two."""

        def last(run: SavedRun) -> float:
            curves = self.analysis.curves(run, self.analysis.METRIC)
            values = curves.get(version, curves[RAW]).values
            return float([-np.inf, *values[~np.isnan(values)]][-1])

        scores = sample.values if sample and version == CORRECTED else list(map(last, group.runs))
        return group.runs[np.argsort(scores, kind="stable")[(len(scores) - 1) // 2]]

    def _versions(self, run: SavedRun, sample: Sample | None) -> dict[str, Map]:
        saved = run.arrays("reduced.npz")
        generations = {RAW: saved["generation"], MEASURED: saved["reeval_history_generations"][-1]}
        maps = {
            version: Map(f"{version}\ngeneration {generations[version]}", scores, saved)
            for version, scores in self.analysis.cell_scores(saved).items()
        }
        for study, trials in self.studies.of(run) if sample else ():
            if sample and (study.label, study.repetitions) == ("", sample.episodes):
                title = f"{CORRECTED}\n{plural(study.repetitions, 'episode')}"
                maps[CORRECTED] = Map(title, trials.corrected_cells(), saved)
        return maps

    def _on_other_tasks(self, run: SavedRun, saved: Arrays) -> list[Map]:
        """Return the corrected archives that have the run's cells, each by its largest study."""
        maps = {}
        for study, trials in sorted(self.studies.of(run), key=lambda x: x[0].repetitions):
            if study.task and study.is_of_results and trials.has_distances:
                title = f"{CORRECTED}\n{self.names.of(study.label)}"
                maps[study.label] = Map(title, trials.corrected_cells(), saved)
        return [maps[label] for label in sorted(maps)]

    def _dimensions(self, own: Map) -> list[str]:
        return list(map(self.names.of, dimensions_of(own.saved)))
