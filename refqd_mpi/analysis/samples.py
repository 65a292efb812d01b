"""One task's scores, pooled over seeds. Tables and figures both take their numbers from here."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from refqd_mpi.analysis.frameworks import Analysis, StudyScore, qualified
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.text import plural

log = logging.getLogger(__name__)


class Heading(NamedTuple):
    """What a score is. The fields are those of `StudyScore`."""

    title: str
    study: str | None = None
    """None for a score of the run's own."""
    is_headline: bool = True


class Sample(NamedTuple):
    """One method's values, one for each seed. Only samples on the same terms may be compared."""

    values: list[float]
    terms: str
    episodes: int | None = None


Samples = dict[Heading, dict[str, Sample]]
"""By heading and method."""


def require_metric(groups: Sequence[Group], metric: str) -> None:
    """Refuse a column that no run has. One that only some methods have leaves blanks."""
    runs = [run for group in groups for run in group.runs]
    if not any(metric in run.metrics for run in runs):
        known = ", ".join(dict.fromkeys(name for run in runs for name in run.metrics))
        raise Refusal(f"{runs[0].path / 'metrics.csv'} has no column {metric!r}, only {known}")


def own_samples(groups: Sequence[Group], analysis: Analysis, metric: str) -> Samples:
    """Return the last value of each of the runs' curves."""
    samples: Samples = defaultdict(dict)
    for group in groups:
        curves = [analysis.curves(run, metric) for run in group.runs]
        for title, curve in {title: run[title] for run in curves for title in run}.items():
            by_seed = [run[title].values for run in curves if title in run]
            scored = [values for values in by_seed if not np.isnan(values).all()]
            ends = [float(values[_last_scored(values)]) for values in scored]
            if whole := _of_all_seeds(ends, title, group):
                terms = [curve.terms, _earliness(scored, title, group)]
                sample = Sample(whole, ", ".join(filter(None, terms)))
                samples[Heading(title)][group.method] = sample
    return samples


def study_samples(
    groups: Sequence[Group], analysis: Analysis, metric: str, studies: Any
) -> Samples:
    """Return the studies' scores. All of a method's seeds have the same number of episodes."""
    scores: dict[SavedRun, list[StudyScore]] = {
        run: list(analysis.study_scores(run, metric, studies)) for g in groups for run in g.runs
    }
    samples: Samples = defaultdict(dict)
    for study in dict.fromkeys(score.study for run in scores for score in scores[run]):
        counts = {run: {s.episodes for s in scores[run] if s.study == study} for run in scores}
        chosen = shared_episodes(groups, counts, qualified("study", study))
        for group in (group for group in groups if group.method in chosen):
            episodes, pooled = chosen[group.method], defaultdict(list)
            for score in (score for run in group.runs for score in scores[run]):
                if (score.study, score.episodes) == (study, episodes):
                    pooled[Heading(score.title, study, score.is_headline)].append(score.value)
            for heading, values in pooled.items():
                if whole := _of_all_seeds(values, qualified(heading.title, study), group):
                    sample = Sample(whole, plural(episodes, "episode"), episodes)
                    samples[heading][group.method] = sample
    return samples


def shared_episodes(
    groups: Sequence[Group], counts: Mapping[SavedRun, Set[int]], what: str
) -> dict[str, int]:
    """Choose each method's study, given the numbers of episodes with which each run was studied.

    It is one that all its seeds have. Of those it is the one that most methods have, then the
    largest. A method without any is left out, with a note if some of its seeds were studied.
    """
    left: dict[str, set[int]] = {}
    for group in groups:
        by_seed = [set(counts[run]) for run in group.runs]
        if common := set.intersection(*by_seed):
            left[group.method] = common
        elif studied := sum(map(bool, by_seed)):
            sizes = ", ".join(map(str, sorted(set.union(*by_seed))))
            problem = (
                f"only {studied} of {len(by_seed)} seeds have a {what}"
                if studied < len(by_seed)
                else f"no one {what} covers all seeds, which have episodes={sizes}"
            )
            note = "%s on %s: %s, so it is left out; give reeval all the seeds"
            log.warning(note, group.method, group.task, problem, extra={"once": True})
    chosen: dict[str, int] = {}
    while left:
        methods = Counter(count for common in left.values() for count in common)
        best = max(methods, key=lambda count: (methods[count], count))
        chosen |= {method: best for method, common in left.items() if best in common}
        left = {method: common for method, common in left.items() if best not in common}
    return chosen


def _of_all_seeds(values: Sequence[float | None], title: str, group: Group) -> list[float]:
    """A score that only some seeds have is left out, not pooled."""
    known = [value for value in values if value is not None]
    if 0 < len(known) < len(group.runs):
        note = "%s on %s: only %d of %d seeds have the score %r, so it is left out"
        facts = group.method, group.task, len(known), len(group.runs), title
        log.warning(note, *facts, extra={"once": True})
        return []
    return known


def _last_scored(values: np.ndarray) -> int:
    return int(np.flatnonzero(~np.isnan(values))[-1])


def _earliness(curves: Sequence[np.ndarray], title: str, group: Group) -> str:
    """A score from before a run's end is on other terms than a final one."""
    earliest = min((x for x in curves if np.isnan(x[-1])), key=_last_scored, default=None)
    if earliest is None:
        return ""
    note = "%s on %s: the last %s score is of generation %d, and the run ended at %d"
    facts = group.method, group.task, title, _last_scored(earliest), len(earliest) - 1
    log.warning(note, *facts, extra={"once": True})
    return f"its score of generation {_last_scored(earliest)}"
