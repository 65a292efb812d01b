"""The numbers of `report` and `plot`, as tests compare them."""

import csv
import io

import pytest
from matplotlib.figure import Figure


def report_rows(command, capsys, *words):
    """Return the CSV's rows, and the notes."""
    capsys.readouterr()
    assert command("report", *words, "format=csv") == 0
    output = capsys.readouterr()
    return list(csv.DictReader(io.StringIO(output.out))), output.err


def plotted(command, capsys, *words, name="plot"):
    """Return `plot`'s figures by their files' names, without the time that drawing them takes."""
    figures = []
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
        assert command(name, *words) == 0
    paths = [line for line in capsys.readouterr().out.splitlines() if line.endswith(".png")]
    names = (path.rpartition("/")[2].removesuffix(".png") for path in paths)
    return dict(zip(names, figures, strict=True))


def curve_ends(figure):
    """Return, for each row's title, the last point of every line: by budget, then by wall time."""
    rows = zip(figure.axes[::2], figure.axes[1::2], strict=True)
    return {
        row[0].get_ylabel(): [[tuple(line.get_xydata()[-1]) for line in axes.lines] for axes in row]
        for row in rows
    }
