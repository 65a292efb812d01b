"""Runs that earlier releases stored, one for each format version. Never regenerate them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from refqd_mpi.analysis.study import Study
from refqd_mpi.common.storage import FORMAT_VERSION
from refqd_mpi.results.stored import RESULTS
from refqd_mpi.run.checkpoints import Checkpoints
from tests.support.jobs import arrays, column, rows

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

STORED = Path(__file__).parents[1] / "stored"


def test_there_is_one_for_each_format_version():
    assert {path.name for path in STORED.iterdir()} == {f"v{v + 1}" for v in range(FORMAT_VERSION)}


@pytest.mark.slow
@pytest.mark.parametrize("stored", sorted(STORED.glob("*/*/")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole_and_goes_on(train, tmp_path, stored):
    out = shutil.copytree(stored, tmp_path / "run")
    words = [f"config={out / 'cfg.yaml'}", f"out={out}"]
    (result,) = (name for name in RESULTS if (out / name).exists())
    (out / result).unlink()
    assert train(*words) == 0
    rebuilt = arrays(out / result)
    for name, array in arrays(stored / result).items():
        if name != "format_version":
            np.testing.assert_array_equal(rebuilt[name], array)

    assert train(*words, "generations=6") == 0
    assert column(out, "n_iters").tolist() == list(range(7))
    assert rows(out)[:5] == rows(stored)
    old, new = (Checkpoints(folder / "checkpoints").load().state for folder in (stored, out))
    if "buffer/rows" in old:
        assert new["buffer/appended"] == old["buffer/appended"] + 2 * 5 * 10
        counts = [name for name in old if name.endswith("adam/count")]
        assert max(new[name] - old[name] for name in counts) == 2 * 7


def test_a_stored_study_opens_and_enters_a_report(command, capsys):
    stored = STORED / "v1" / "DCRL-ME"
    (trials,) = Study.read(stored / "study-archive-2.npz").trials
    assert np.isfinite(trials.fitnesses).sum() == 2 * len(trials.filled) > 0
    assert command("report", stored) == 0
    assert "corrected" in capsys.readouterr().out
