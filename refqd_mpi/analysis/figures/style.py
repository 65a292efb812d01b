"""One look for all figures: legible at print size, in grey, and to the colour-blind."""

import contextlib
import io
import itertools
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "osD^v"
_PANEL_INCHES = (3.4, 2.6)
_TITLE_LETTERS_PER_INCH = 11

Size = tuple[float, float]

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "savefig.dpi": 200,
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

    def draw(self, renderer: Any) -> None:
        with house_style():
            super().draw(renderer)

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with house_style():
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        """A notebook shows this, also where pyplot was never imported."""
        self.savefig(picture := io.BytesIO(), format="png", dpi=120)
        return picture.getvalue()


def panels(
    n_rows: int, n_columns: int, title: str, inches: Size | None = None, **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its (rows, columns) axes."""
    size = inches or (_PANEL_INCHES[0] * n_columns + 0.4, _PANEL_INCHES[1] * n_rows + 0.5)
    figure = StyledFigure(figsize=size, layout="constrained")
    # Matplotlib's own wrapping reads what lies between two $ as a formula, whatever it is told.
    figure.suptitle(textwrap.fill(title, max(50, int(_TITLE_LETTERS_PER_INCH * size[0]))))
    return figure, figure.subplots(n_rows, n_columns, squeeze=False, **options)


def line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Give each name its own colour, dashes and marker, so that colour is never needed."""
    looks = zip(*map(itertools.cycle, (COLOURS, _DASHES, _MARKERS)), strict=False)
    return {
        name: {"color": colour, "linestyle": dashes, "marker": marker}
        for name, (colour, dashes, marker) in zip(sorted(set(names)), looks, strict=False)
    }


def short_ticks(axis: Any) -> None:
    """Write 200k for 200,000, and keep a large offset from being factored out."""

    def label(value: float, _: Any) -> str:
        for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
            if abs(value) >= size:
                return f"{value / size:.12g}{unit}"
        return f"{value:.12g}"

    axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(label)
