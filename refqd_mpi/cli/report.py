"""`report DIR`: a table of tasks and methods, over seeds."""

from collections.abc import Sequence

from refqd_mpi.analysis.reading import groups_by_framework, places_and_settings, write_output
from refqd_mpi.analysis.report import build_report
from refqd_mpi.analysis.samples import require_metric
from refqd_mpi.analysis.settings.report import ReportSettings
from refqd_mpi.analysis.studies import Studies
from refqd_mpi.common.errors import Exit, Refusal
from refqd_mpi.common.paths import anchored
from refqd_mpi.config.catalog import Catalog

_BY_SUFFIX = {".csv": "csv", ".md": "markdown", ".tex": "latex"}
_RUN_FILES = ("metrics.csv", "tm.csv", "cfg.yaml", "runtime_env.json")


def run(words: Sequence[str], catalog: Catalog) -> Exit:
    """Print the tables of the runs in the folders that `words` name, or write them to `out`."""
    places, settings = places_and_settings(words, ReportSettings, catalog)
    out = anchored(settings.out) if settings.out else None
    if out and (out.name in _RUN_FILES or out.suffix == ".npz"):
        raise Refusal(f"out={out} has the name of a run's own file; choose another")
    form = settings.format or _BY_SUFFIX.get(out.suffix.lower() if out else "", "text")
    root, frameworks = groups_by_framework(places, catalog)
    methods = sorted({group.method for _, groups in frameworks for group in groups})
    if settings.against not in (None, *methods):
        raise Refusal(f"against={settings.against} is none of the methods: {'; '.join(methods)}")
    if form == "csv" and len(frameworks) > 1:
        raise Refusal(
            "these runs need one table for each framework, and MOME's need their own; name the "
            "folders of one kind"
        )
    parts, studies = [], Studies(root)
    for analysis, groups in frameworks:
        metric = settings.metric or analysis.METRIC
        require_metric(groups, metric)
        tables = build_report(groups, analysis, studies, metric, settings.against, form != "csv")
        reference = settings.against or "the task's highest median"
        caption = (
            f"{metric}: median [quartiles] over finished seeds, of each one's last value\n"
            f"p: Mann-Whitney U against {reference}, with Holm's correction\n\n"
        )
        text = "\n".join(getattr(table, form)() for table in tables)
        parts.append(caption * (form == "text") + text)
    if out:
        write_output(out, "\n".join(parts).encode())
    print(f"{out}\n" if out else "\n".join(parts), end="")
    return Exit.FINISHED
