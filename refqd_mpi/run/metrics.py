"""metrics.csv: one row per generation."""

from pathlib import Path

from refqd_mpi.algorithms.base import Row
from refqd_mpi.common.files import replace_text


class MetricsFile:
    """Starts from a checkpoint's text, which drops any rows that a killed run wrote after it."""

    def __init__(self, path: Path, text: str) -> None:
        self._path = path
        self._lines = text.splitlines(keepends=True)
        replace_text(path, text)

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def append(self, row: Row) -> None:
        header = ",".join(row) + "\n"
        if self._lines and self._lines[0] != header:
            raise ValueError(f"the columns changed from {self._lines[0]!r} to {header!r}")
        new = [] if self._lines else [header]
        new.append(",".join(map(_format, row.values())) + "\n")
        self._lines += new
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.writelines(new)


def _format(value: float | None) -> str:
    return "" if value is None else f"{value:.10g}" if isinstance(value, float) else str(value)
