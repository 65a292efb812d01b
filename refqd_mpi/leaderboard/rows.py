"""leaderboard.csv, from which the tables and the figure are made."""

import csv
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from refqd_mpi.analysis.tables import Table
from refqd_mpi.common.errors import Refusal
from refqd_mpi.common.files import replace_text
from refqd_mpi.leaderboard.board import Board, Entry

CSV_NAME = "leaderboard.csv"
Row = dict[str, Any]
"""One point of a finished run, or a run that is missing or skipped. None is a blank."""

_COLUMNS = {
    "stage": str,
    "task": str,
    "emitter": str,
    "seed": int,
    "status": str,
    "cpu_time": float,
    "cpu_used": float,
    "generation": int,
    "evaluations": int,
    "qd_score": float,
    "coverage": float,
    "max_fitness": float,
    "raw_qd_score": float,
    "raw_coverage": float,
    "episodes": int,
    "candidate": int,
    "settings": str,
    "processor": str,
    "note": str,
}
_MAY_BE_BLANK = ("generation", "max_fitness", "note")
"""In the row of a finished run."""
_WORDS = {"stage": ("board", "tuning"), "status": ("finished", "missing", "skipped")}


def write_rows(board: Board) -> Path:
    """Bring the folder's CSV file up to date with its finished runs, and return its path."""
    with board.locked():
        facts = board.facts
        entries = itertools.chain(
            itertools.starmap(
                Entry, itertools.product(facts["tasks"], facts["methods"], facts["seeds"])
            ),
            *map(board.tuning_runs, facts["methods"]),
        )
        rows = [row for entry in entries for row in _rows_of(board, entry)]
        table = Table(list(_COLUMNS), [[row.get(name) for name in _COLUMNS] for row in rows])
        replace_text(board.path / CSV_NAME, table.csv())
    return board.path / CSV_NAME


def _rows_of(board: Board, entry: Entry) -> Iterator[Row]:
    row: Row = {"stage": "tuning" if entry.tried else "board", **entry._asdict()}
    row["candidate"], row["settings"] = board.candidate(entry) or (None, None)
    if account := board.account(entry):
        row |= {"episodes": board.facts["terms"]["episodes"]}
        row |= {"status": "finished", "processor": "; ".join(account.processors)}
        yield from (row | point for point in account.points)
    elif obstacle := board.facts["tasks"][entry.task]["skipped"].get(entry.emitter):
        yield row | {"status": "skipped", "note": obstacle, "candidate": None, "settings": None}
    else:
        yield row | {"status": "missing"}


def read_rows(path: Path) -> list[Row]:
    """Return the rows of a leaderboard's CSV file, or raise a `Refusal`."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            reader = csv.DictReader(file)
            _check_separator(path, reader.fieldnames or [])
            rows = [
                {name: _value(texts, name, reader.line_num) for name in _COLUMNS}
                for texts in reader
                if any(texts.values())
            ]
        if not rows:
            raise ValueError("it has no rows")
        _check_points(select(rows, stage="board", status="finished"))
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}") from None
    except (KeyError, ValueError, csv.Error) as error:
        lack = f"it has no column {error} among the titles of its first line"
        cause = lack if isinstance(error, KeyError) else error
        raise Refusal(f"{path} is damaged or is no leaderboard: {cause}") from None
    return rows


def _check_separator(path: Path, titles: Sequence[str]) -> None:
    """Such a file is not read, since its spreadsheet has probably changed the numbers' form too."""
    for separator, name in {";": "semicolons", "\t": "tabs"}.items():
        if len(titles) == 1 and separator in titles[0]:
            raise Refusal(
                f"{path} has {name} between its columns; save it with commas between them, and "
                "with a point in decimal numbers"
            )


def _value(texts: dict[str, str], name: str, line: int) -> Any:
    text = texts[name] or ""
    try:
        value = _COLUMNS[name](text) if text else None
    except ValueError:
        value = math.nan
    is_lacking = value is None and texts["status"] == "finished" and name not in _MAY_BE_BLANK
    is_nan = isinstance(value, float) and math.isnan(value)
    if is_lacking or is_nan or (name in _WORDS and value not in _WORDS[name]):
        raise ValueError(f"line {line} has {text!r} as its {name}")
    return value


def _check_points(points: list[Row]) -> None:
    """Rows joined from several boards would count a seed twice, or rank unequal budgets."""
    runs: dict[Entry, list[float]] = {}
    for row in points:
        runs.setdefault(Entry(row["task"], row["emitter"], row["seed"]), []).append(row["cpu_time"])
    budgets = sorted(distinct(points, "cpu_time"))
    for entry in (entry for entry, times in runs.items() if sorted(times) != budgets):
        times = ", ".join(f"{budget:g}" for budget in budgets)
        raise ValueError(f"{entry} should have one row for each cpu_time of {times}")


def select(rows: list[Row], **values: Any) -> list[Row]:
    """Return the rows that have all of these values."""
    return [row for row in rows if all(row[name] == value for name, value in values.items())]


def distinct(rows: list[Row], name: str) -> list[Any]:
    """Return a column's values, each once, in the order in which they first appear."""
    return list(dict.fromkeys(row[name] for row in rows))
