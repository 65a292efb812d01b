"""Tables as text, CSV, Markdown or LaTeX. Whatever a name holds, it stays text."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from refqd_mpi.common.text import format_table, printable


class Score(NamedTuple):
    """A median and its quartiles, as they are written."""

    median: str
    quartiles: str
    is_best: bool


Cell = str | int | float | Score | None

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
}
_LATEX_BOLD = r"\textbf{{{}}}"


def format_number(value: float) -> str:
    """Write a number with four significant digits, or whole with commas from 1,000 up."""
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.4g}"


class Table(NamedTuple):
    """Rows of cells under their titles. A cell of None is left blank."""

    titles: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def text(self) -> str:
        """Return it in aligned columns, for a terminal."""
        return format_table(self._strings(str, "{}*")) + "\n"

    def csv(self) -> str:
        """Return it as CSV, with every number in full."""

        def inert(cell: Cell) -> Cell:
            """A spreadsheet would take these for formulas."""
            return (
                re.sub(r"^(?=\s*[=+@-])", "'", printable(cell)) if isinstance(cell, str) else cell
            )

        output = io.StringIO()
        csv.writer(output, lineterminator="\n").writerows(
            map(inert, row) for row in (self.titles, *self.rows)
        )
        return output.getvalue()

    def markdown(self) -> str:
        """Return it as a Markdown table."""

        def escape(text: str) -> str:
            text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
            return re.sub(r"[\\`*|~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])\(", r"\\\g<0>", text)

        titles, *rows = self._strings(escape, "**{}**")
        return "".join(f"| {' | '.join(row)} |\n" for row in (titles, ["---"] * len(titles), *rows))

    def latex(self) -> str:
        """Return it as a `tabular`, which needs no LaTeX package."""
        titles, *rows = map(_latex_row, self._strings(_latex, _LATEX_BOLD))
        begin = f"\\begin{{tabular}}{{ll{'r' * (len(self.titles) - 2)}}}"
        return "\n".join(
            [begin, r"\hline", titles, r"\hline", *rows, r"\hline", "\\end{tabular}\n"]
        )

    def booktabs(self) -> str:
        """Return it for LaTeX's package booktabs, with a block of rows for each task.

        Medians and quartiles get a column each, so that both line up.
        """
        numbers = range(len(self.titles))
        pairs = {n for n in numbers for row in self.rows if _has_quartiles(row[n])}
        words = {n for n in numbers if n < 2 or self.titles[n] == "score"}

        def written(cell: Cell, column: int) -> str:
            if not isinstance(cell, Score):
                text = _string(cell, _latex, "")
                return (text if column in words else _typeset(text)) + " &" * (column in pairs)
            median = (_LATEX_BOLD if cell.is_best else "{}").format(_typeset(cell.median))
            return median + rf" & {{\scriptsize {_typeset(cell.quartiles)}}}" * (column in pairs)

        kinds = ("l" if n in words else r"r@{\,}l" if n in pairs else "r" for n in numbers)
        titles = [
            rf"\multicolumn{{2}}{{c}}{{{title}}}" if n in pairs else title
            for n, title in enumerate(_latex(printable(title)) for title in self.titles)
        ]
        lines = [rf"\begin{{tabular}}{{{''.join(kinds)}}}", r"\toprule", _latex_row(titles)]
        for _, block in itertools.groupby(self.rows, lambda row: row[0]):
            lines.append(r"\midrule")
            for place, (task, *others) in enumerate(block):
                lines.append(_latex_row(map(written, [None if place else task, *others], numbers)))
        return "\n".join([*lines, r"\bottomrule", "\\end{tabular}\n"])

    def _strings(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        return [[_string(cell, escape, bold) for cell in row] for row in (self.titles, *self.rows)]


def _string(cell: Cell, escape: Callable[[str], str], bold: str) -> str:
    if isinstance(cell, Score):
        return (
            f"{bold.format(cell.median) if cell.is_best else cell.median} {cell.quartiles}".strip()
        )
    if isinstance(cell, str):
        return escape(printable(cell))
    return "" if cell is None else format_number(cell)


def _has_quartiles(cell: Cell) -> bool:
    return isinstance(cell, Score) and bool(cell.quartiles)


def _latex(text: str) -> str:
    return "".join(_LATEX.get(mark, mark) for mark in text)


def _latex_row(cells: Iterable[str]) -> str:
    """The braces keep a row that begins with [ or * from being read as part of the last."""
    return f"{{}}{' & '.join(cells)} \\\\"


def _typeset(numbers: str) -> str:
    """Use a true minus, and thin spaces between thousands, since commas part the quartiles."""
    return re.sub(r",(?=\d)", r"\\,", numbers).replace("-", "$-$")
