"""`bench`'s findings as figures."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.ticker import EngFormatter, NullFormatter

from refqd_mpi.analysis.figures.style import COLOURS, StyledFigure, line_styles, panels
from refqd_mpi.bench.results import Generation, Results, RolloutRate, Scaling, Series

_HATCHES = ("", "///", "...", "xxx")


def bench_figures(results: Results) -> Iterator[tuple[str, StyledFigure]]:
    """Yield a name and a figure for each part that the results hold."""
    if results.rollouts:
        yield "rollouts", _rollouts(results.rollouts)
    if results.mujoco:
        yield "mujoco", _rollouts(results.mujoco)
    if results.generations:
        yield "generations", _generations(results.generations)
    for scaling in results.scaling:
        yield f"scaling-{scaling.job}", _scaling(scaling)


def _rollouts(rates: Sequence[RolloutRate]) -> StyledFigure:
    tasks = list(dict.fromkeys(rate.task for rate in rates))
    policies = list(dict.fromkeys(rate.policy for rate in rates))
    styles = line_styles(rate.contender for rate in rates)
    figure, axes = panels(1, len(policies), "Rollouts", sharex=True, sharey=True)
    powers = [math.log10(rate.steps_per_second) for rate in rates]
    marks: dict[str, Any] = {}
    for rate in rates:
        panel, style = axes[0, policies.index(rate.policy)], styles[rate.contender]
        place = rate.steps_per_second, tasks.index(rate.task)
        (marks[rate.contender],) = panel.plot(*place, **style | {"linestyle": ""}, fillstyle="none")
    for panel, policy in zip(axes[0], policies, strict=True):
        panel.set(
            title=policy, xscale="log", xlabel="steps a second", ylim=(len(tasks) - 0.5, -0.5)
        )
        panel.set_yticks(range(len(tasks)), tasks)
        panel.set_xlim(10 ** math.floor(min(powers)), 10 ** math.floor(max(powers) + 1))
        panel.xaxis.set(major_formatter=EngFormatter(sep=""), minor_formatter=NullFormatter())
        panel.grid(axis="y", color="0.9")
    figure.legend(marks.values(), marks, loc="outside lower center", ncols=len(marks))
    return figure


def _generations(generations: Sequence[Generation]) -> StyledFigure:
    figure, ((axes,),) = panels(1, 1, "Generations")
    figure.set_size_inches(6.5, 1.4 + 0.3 * len(generations))
    rows, left = range(len(generations)), [0.0] * len(generations)
    looks = zip(generations[0].phases, itertools.cycle(COLOURS), itertools.cycle(_HATCHES))
    for phase, colour, hatch in looks:
        widths = [generation.phases.get(phase, 0) for generation in generations]
        axes.barh(rows, widths, left=left, color=colour, hatch=hatch, label=phase)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    if peers := [(g.qdax_seconds, row) for row, g in enumerate(generations) if g.qdax_seconds]:
        axes.plot(*zip(*peers, strict=True), "kD", label="QDax, on one thread or GPU")
    axes.set_yticks(rows, [generation.job for generation in generations])
    axes.set(xlabel="seconds", ylim=(len(generations) - 0.5, -0.5))
    figure.legend(loc="outside lower center", ncols=5)
    return figure


def _scaling(scaling: Scaling) -> StyledFigure:
    titles: dict[Series, str] = {"strong": "a fixed batch"}
    if scaling.points("weak"):
        titles["weak"] = "the same batch for each rank"
    figure, (axes,) = panels(1, len(titles), scaling.job, sharey=True)
    for panel, series in zip(axes, titles, strict=True):
        points = scaling.points(series)
        curves = {
            ("predicted", "--", 1): [(p.ranks, p.seconds) for p in scaling.predictions(series)],
            ("measured", "o-", 0): [(p.ranks, p.seconds) for p in points if not p.shares_cores],
            ("critical path", "s:", 2): [(p.ranks, s) for p in points if (s := p.critical_path)],
        }
        for (label, style, colour), curve in curves.items():
            if curve:
                panel.plot(*zip(*curve, strict=True), style, color=COLOURS[colour], label=label)
        panel.set_xscale("log", base=2)
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.set(title=f"{series}: {titles[series]}", xlabel="ranks")
    axes[0].set(ylabel="seconds a generation", ylim=(0, None))
    axes[0].legend()
    return figure
