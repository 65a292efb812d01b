"""metrics.csv: one row per generation."""

from pathlib import Path

from refqd_mpi.algorithms.base import Row
from refqd_mpi.common.files import replace_text


class MetricsFile:
    """Writes metrics.csv, starting from a checkpoint's text and so dropping any later rows."""

    def __init__(self, path: Path, text: str, all_digits: bool) -> None:
        """Ten digits hold a float32. With `all_digits`, all floats but times read back exactly."""
        self._path, self._all_digits = path, all_digits
        self._lines = text.splitlines(keepends=True)
        replace_text(path, text)

    @property
    def text(self) -> str:
        """The file's contents so far, for the next checkpoint."""
        return "".join(self._lines)

    def append(self, row: Row) -> None:
        """Add a generation's row, whose columns must be those of the first, in the same order."""
        header = ",".join(row) + "\n"
        if self._lines and self._lines[0] != header:
            raise ValueError(f"the columns changed from {self._lines[0]!r} to {header!r}")
        new = [] if self._lines else [header]
        new.append(",".join(map(self._format, row, row.values())) + "\n")
        self._lines += new
        with open(self._path, "ab") as file:
            file.write("".join(new).encode())

    def _format(self, name: str, value: float | None) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        short = f"{value:.10g}"
        is_enough = not self._all_digits or name.endswith("time") or float(short) == value
        return short if is_enough else repr(float(value))
