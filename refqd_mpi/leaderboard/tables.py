"""A leaderboard as text: the tuning, the ranking, and what the ranking lacks."""

from collections.abc import Iterator
from statistics import median

from refqd_mpi.analysis.tables import Cell, Table
from refqd_mpi.common.text import plural
from refqd_mpi.leaderboard.rows import Row, distinct, select

_BASELINE = "ME"


def summary(rows: list[Row]) -> str:
    """Return the tables of all that has finished, and remarks on what they lack."""
    parts = [*_tuning(rows), *_ranking(rows), "\n".join(_remarks(rows))]
    return "\n".join(filter(None, parts)).rstrip()


def _tuning(rows: list[Row]) -> Iterator[str]:
    if not (tried := select(rows, stage="tuning", status="finished")):
        return
    chosen = {(row["emitter"], row["candidate"]) for row in select(rows, stage="board")}
    table: list[list[Cell]] = [
        [
            *(row[name] for name in ("emitter", "task", "candidate", "qd_score")),
            "yes" * ((row["emitter"], row["candidate"]) in chosen),
            row["settings"].replace("emitter.", ""),
        ]
        for row in tried
    ]
    budget, seed = tried[0]["cpu_time"], tried[0]["seed"]
    yield f"Tuning: {budget:g} s of CPU time for each candidate, with seed {seed}"
    titles = ["emitter", "task", "candidate", "corrected QD score", "used", "settings"]
    yield Table(titles, table).text()


def _ranking(rows: list[Row]) -> Iterator[str]:
    if not (points := select(rows, stage="board", status="finished")):
        return
    budget, table = max(distinct(points, "cpu_time")), []
    for task in distinct(points, "task"):
        last = select(points, task=task, cpu_time=budget)
        methods = [select(last, emitter=emitter) for emitter in distinct(last, "emitter")]
        for runs in sorted(methods, key=lambda runs: -_median(runs, "qd_score")):
            scores = [run["qd_score"] for run in runs]
            line: list[Cell] = [task, runs[0]["emitter"], len(runs), median(scores)]
            line += [min(scores), max(scores), _lead(runs, select(last, emitter=_BASELINE))]
            table.append(
                line + [_median(runs, name) for name in ("coverage", "raw_qd_score", "evaluations")]
            )
    yield (
        f"After {budget:g} s of CPU time: medians over seeds, corrected with "
        f"{plural(points[0]['episodes'], 'fresh episode')} of each elite"
    )
    titles = ["task", "emitter", "seeds", "corrected QD score", "lowest", "highest"]
    titles += [f"over {_BASELINE}", "corrected coverage", "raw QD score", "evaluations"]
    yield Table(titles, table).text()


def _median(runs: list[Row], name: str) -> float:
    return float(median(run[name] for run in runs))


def _lead(runs: list[Row], baseline: list[Row]) -> str | None:
    """Return the median's lead over the baseline's, if they are of the same seeds."""
    if set(distinct(runs, "seed")) != set(distinct(baseline, "seed")) or runs == baseline:
        return None
    base = _median(baseline, "qd_score")
    return f"{_median(runs, 'qd_score') / base - 1:+.1%}" if base > 0 else None


def _remarks(rows: list[Row]) -> Iterator[str]:
    board, tuned = select(rows, stage="board"), distinct(select(rows, stage="tuning"), "emitter")
    for task in distinct(board, "task"):
        if any(row["qd_score"] < 0 for row in select(board, task=task, status="finished")):
            yield f"{task} has negative QD scores, which favour an emptier archive; set a qd_offset"
        for emitter in distinct(board, "emitter"):
            runs, name = select(board, task=task, emitter=emitter), f"{emitter} on {task}"
            if skipped := select(runs, status="skipped"):
                yield f"skipped: {name}: {skipped[0]['note']}"
            if seeds := distinct(select(runs, status="missing"), "seed"):
                yield f"missing: {name}, seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"
            if late := distinct(select(runs, status="finished", generation=None), "cpu_time"):
                yield f"{name} had not ended generation 0 at {max(late):g} s, which scores 0"
    finished = select(rows, status="finished")
    if untuned := [name for name in distinct(finished, "emitter") if name not in tuned]:
        yield f"not tuned: {', '.join(untuned)}"
    processors = {kind for row in finished for kind in str(row["processor"]).split("; ")}
    if len(processors) > 1:
        yield (
            "the runs had different processors, so equal CPU time is not equal work: "
            + "; ".join(sorted(processors))
        )
