"""One look for all figures: legible at print size, in grey, and to the colour-blind."""

import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
PAGE_WIDTH, LINE = 7.0, 0.135
"""Two columns of a paper, and the height of a line of text. All sizes here are in inches."""
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "osD^v"
_PANEL = (3.3, 2.4)
_POINTS, _TITLE_POINTS = 8, 9
_HANDLE, _LEGEND_GAP = 0.41, 0.14

Size = tuple[float, float]

_STYLE: Any = {
    "font.size": _POINTS,
    "axes.titlesize": _POINTS,
    "figure.titlesize": _TITLE_POINTS,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.pad": 2,
    "ytick.major.pad": 2,
    "legend.frameon": False,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # Publishers refuse the default kind.
    "text.parse_math": False,  # A $ in a name stays a $.
    "text.usetex": False,
}


@contextlib.contextmanager
def house_style() -> Iterator[None]:
    """Give the context in which to make figures."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


class StyledFigure(Figure):
    """Keeps the house style wherever it is shown or saved, since ticks are only made then."""

    _heading = ""
    _key: Mapping[str, Any] | None = None
    _trim = 0.0
    """The height of the title and the legend."""

    def draw(self, renderer: Any) -> None:
        with house_style():
            super().draw(renderer)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with house_style():
            super().savefig(*arguments, **options)

    def to_bytes(self, kind: str, **options: Any) -> bytes:
        """Return the contents of a file of that kind, such as png."""
        self.savefig(picture := io.BytesIO(), format=kind, **options)
        return picture.getvalue()

    def with_title(self, heading: str) -> "StyledFigure":
        """Set the title, or with no text take it off. The panels keep their size."""
        self._heading = heading
        return self._trimmed()

    def with_legend(self, key: Mapping[str, Any]) -> "StyledFigure":
        """Set one legend below all panels, given a line for each label."""
        self._key = key
        return self._trimmed()

    def adjusted(self, width: float | None, has_title: bool) -> "StyledFigure":
        """Give it another width, with type of the same size, or take off its title."""
        if width:
            body = (self.get_figheight() - self._trim) * (width / self.get_figwidth()) ** 0.5
            self.set_size_inches(width, body + self._trim)
        return self.with_title(self._heading * has_title)

    def _trimmed(self) -> "StyledFigure":
        room, trim = self.get_figwidth() - 0.15, 0.0
        heading = wrap(self._heading, room, _TITLE_POINTS)
        self.suptitle(heading).set(visible=bool(heading), in_layout=bool(heading))
        trim += 0.15 * len(heading.splitlines()) + 0.08 * bool(heading)
        if self._key:
            self.legends.clear()
            labels = [wrap(label, room - _HANDLE) for label in self._key]
            columns = _columns(labels, room)
            spacing: Any = {"handlelength": 3, "handletextpad": 0.6, "columnspacing": 1.2}
            place: Any = {"loc": "outside lower center", "ncols": len(columns), "borderpad": 0}
            self.legend(self._key.values(), labels, labelspacing=0.3, **place, **spacing)
            trim += 0.1 + 0.15 * max(len("\n".join(column).splitlines()) for column in columns)
        self.set_figheight(self.get_figheight() + trim - self._trim)
        self._trim = trim
        return self

    def _repr_png_(self) -> bytes:
        """A notebook shows this, also where pyplot was never imported."""
        return self.to_bytes("png", dpi=120)


def _columns(labels: list[str], room: float) -> list[list[str]]:
    """Divide labels as a legend does, into the fewest rows that fit."""
    for n_rows in range(1, len(labels)):
        count = -(-len(labels) // n_rows)
        short, longer = divmod(len(labels), count)
        ends = [short * n + min(n, longer) for n in range(count + 1)]
        columns = [labels[start:end] for start, end in itertools.pairwise(ends)]
        widths = (_HANDLE + max(map(text_width, column)) + _LEGEND_GAP for column in columns)
        if sum(widths) - _LEGEND_GAP <= room:
            return columns
    return [labels]


def text_width(text: str, points: float = _POINTS) -> float:
    """Return the width of the longest line."""
    font, measure = FontProperties(size=points), text_to_path.get_text_width_height_descent
    return max((measure(line, font, False)[0] for line in text.splitlines()), default=0) / 72


def wrap(text: str, width: float, points: float = _POINTS) -> str:
    """Break lines to fit. Matplotlib's own wrapping reads what lies between two $ as a formula."""
    wrapped, letters = text, len(text)
    while (found := text_width(wrapped, points)) > width and letters > 4:
        letters = min(letters - 1, int(max(map(len, wrapped.splitlines())) * width / found) + 2)
        wrapped = "\n".join(textwrap.fill(line, max(letters, 4)) for line in text.splitlines())
    return wrapped


def labelled_rows(labels: Iterable[str], width: float) -> tuple[list[str], float]:
    """Wrap the labels of a chart's rows for a figure that wide. Return its height too."""
    wrapped = [wrap(label, 0.35 * width) for label in labels]
    n_lines = max(len(label.splitlines()) for label in wrapped)
    return wrapped, 0.55 + len(wrapped) * (0.12 + LINE * n_lines)


def per_row(count: int, width: float, least: float) -> int:
    """Return how many panels of at least that width go in a row, so that the rows are even."""
    n_rows = -(-count // max(1, int(width / least)))
    return -(-count // n_rows)


def panels(
    n_rows: int, n_columns: int, title: str, size: Size | None = None, **options: Any
) -> tuple[StyledFigure, Any]:
    """Return a figure and its (rows, columns) axes. The title comes on top of the `size`."""
    size = size or (_PANEL[0] * n_columns + 0.4, _PANEL[1] * n_rows + 0.2)
    figure = StyledFigure(figsize=size, layout="constrained").with_title(title)
    return figure, figure.subplots(n_rows, n_columns, squeeze=False, **options)


def line_styles(names: Iterable[str], in_order: bool = False) -> dict[str, dict[str, Any]]:
    """Give each name its own colour, dashes and marker, so that colour is never needed."""
    looks = zip(*map(itertools.cycle, (COLOURS, _DASHES, _MARKERS)), strict=False)
    ordered = dict.fromkeys(names if in_order else sorted(names))
    return {
        name: {"color": colour, "linestyle": dashes, "marker": marker}
        for name, (colour, dashes, marker) in zip(ordered, looks, strict=False)
    }


def short_ticks(axis: Any, most: int = 5) -> None:
    """Write 200k for 200,000, and keep a large offset from being factored out."""

    def label(value: float, _: Any) -> str:
        units = ((1e9, "G"), (1e6, "M"), (1e3, "k"))
        size, unit = next((pair for pair in units if abs(value) >= pair[0]), (1, ""))
        return f"{value / size:z.12g}{unit}".replace("-", "\N{MINUS SIGN}")

    axis.set_major_locator(MaxNLocator(most, steps=[1, 2, 5, 10], min_n_ticks=2))
    axis.set_major_formatter(label)
