"""The reproducibility study's box plots."""

from collections import defaultdict
from collections.abc import Sequence

from matplotlib.figure import Figure

from refqd_mpi.analysis.figures.style import COLOURS, panels, short_ticks
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.study import Studies

_SUMMARIES = {
    "qd_score_with_offset": "expected QD score",
    "distance": "expected distance to descriptor",
    "max_fitness": "expected max fitness",
}


def study_boxes(groups: Sequence[Group], studies: Studies) -> Figure:
    summaries = defaultdict(list)
    for group in groups:
        for run in group.finished or group.runs:
            for mode, trials in studies.of(run).items():
                name = group.method + (", actor" if mode == "actor" else "")
                summaries[name].append(trials.expected())
    figure, grid = panels(1, 3, f"{groups[0].task}: a point for each seed", sharey=True)
    figure.set_size_inches(8, 1.3 + 0.4 * len(summaries))
    for axes, (key, label) in zip(grid[0], _SUMMARIES.items(), strict=True):
        for place, own in enumerate(summaries.values()):
            values = [summary[key] for summary in own if summary[key] is not None]
            look = {"widths": 0.6, "showfliers": False, "medianprops": {"color": "black"}}
            axes.boxplot(values, positions=[place], orientation="horizontal", **look)
            axes.plot(values, [place] * len(values), "o", color=COLOURS[0], markersize=4, alpha=0.7)
        axes.set_yticks(range(len(summaries)), list(summaries))
        axes.set(xlabel=label, ylim=(len(summaries) - 0.4, -0.6))
        axes.grid(axis="x", alpha=0.25)
        short_ticks(axes.xaxis)
    return figure
