"""`report DIR`: a table of tasks and methods, over seeds."""

from collections.abc import Sequence

from refqd_mpi.analysis.frameworks import Analysis
from refqd_mpi.analysis.groups import Group
from refqd_mpi.analysis.names import Names, read_names
from refqd_mpi.analysis.reading import groups_by_framework, places_and_settings, write_output
from refqd_mpi.analysis.report import build_report, stacked
from refqd_mpi.analysis.samples import require_metric
from refqd_mpi.analysis.settings.report import ReportSettings
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.analysis.summary import build_summary
from refqd_mpi.analysis.versions import require_version
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog

_RUN_FILES = ("metrics.csv", "tm.csv", "cfg.yaml", "runtime_env.json")


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Print the tables of the runs in the folders that `words` name, or write them to `out`."""
    places, settings = places_and_settings(words, ReportSettings, catalog)
    out = anchored(settings.out) if settings.out else None
    if out and (out.name in _RUN_FILES or out.suffix == ".npz"):
        raise Refusal(f"out={out} has the name of a run's own file; choose another")
    root, frameworks = groups_by_framework(places, catalog)
    everyone = [group for _, groups in frameworks for group in groups]
    studies = Studies(root)
    names = read_names(settings.names, everyone, studies.tasks)
    methods, against = names.methods(everyone), settings.against
    if against not in (None, *methods) and names.of(str(against)) not in methods:
        raise Refusal(f"against={against} is none of the methods: {'; '.join(methods)}")
    if against not in (None, *methods):
        settings = settings.model_copy(update={"against": names.of(str(against))})
    if settings.form == "csv" and len(frameworks) > 1:
        raise Refusal(
            "these runs need one table for each framework, and MOME's need their own; name the "
            "folders of one kind"
        )
    require_version(frameworks, studies, settings.score)
    text = "\n".join(
        _tables(names.applied(groups), analysis, studies, names, settings)
        for analysis, groups in frameworks
    )
    if out:
        write_output(out, text.encode())
    print(f"{out}\n" if out else text, end="")
    return Exit.FINISHED


def _tables(
    groups: Sequence[Group],
    analysis: Analysis,
    studies: Studies,
    names: Names,
    settings: ReportSettings,
) -> str:
    form, against = settings.form, settings.against
    metrics = settings.metric or (analysis.METRICS if settings.is_summary else [analysis.METRIC])
    for metric in metrics:
        require_metric(groups, metric)
    reference = against or "the task's highest median"
    tests = f"p: Mann-Whitney U against {reference}, with Holm's correction\n"
    if form == "csv":
        by_metric = {x: build_report(groups, analysis, studies, x, against, False) for x in metrics}
        return stacked({metric: table for metric, (table,) in by_metric.items()}).csv()
    if settings.is_summary:
        table, facts = build_summary(
            groups, analysis, studies, metrics, names, settings.score, against
        )
        tables, caption = [table], f"{facts}\n{tests * bool(against)}"
        caption += "*: the best median of a task\n" * (form == "text")
    else:
        tables = build_report(groups, analysis, studies, metrics[0], against, for_reading=True)
        caption = (
            f"{metrics[0]}: median [quartiles] over finished seeds, of each one's last value\n"
        )
        caption += tests
    text = "\n".join(getattr(table, form)() for table in tables)
    if form == "booktabs":
        lines = [r"needs \usepackage{booktabs}", *caption.splitlines()]
        return "".join(f"% {line}\n" for line in lines) + text
    return f"{caption}\n{text}" if form == "text" else text
