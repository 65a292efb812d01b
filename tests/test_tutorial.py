"""The tutorial, as a reader would follow it."""

import re
import shlex

import numpy as np
import pytest
from PIL import Image

from tests.support.jobs import arrays, column, run_job
from tests.support.manual import examples


@pytest.mark.slow
def test_the_dog_recovers_from_a_broken_leg(tmp_path, monkeypatch, train, command):
    monkeypatch.chdir(tmp_path)
    for ending in ("xml", "yaml"):
        (tmp_path / f"dog.{ending}").write_text(*examples("tutorial", ending))
    for line in "".join(examples("tutorial", "sh")).splitlines():
        launcher, _, words = line.partition("python -m refqd_mpi ")
        words = shlex.split(words)
        if launcher:
            run_job(*words, ranks=int(launcher.split()[-1]), program=("-m", "refqd_mpi"))
        else:
            assert (train if "=" in words[0] else command)(*words) == 0

    whole, broken = (
        arrays(f"intact/study-archive-16{mark}.npz")["fitnesses"][0].mean(axis=0)
        for mark in ("", "-strength.elbow=0")
    )
    champion = arrays("intact/archive.npz")["fitnesses"].argmax()
    assert column("intact", "coverage")[-1] > 85 and np.nanmax(whole) > 100
    assert broken[champion] < np.nanmax(broken) and 25 < np.nanmax(broken) < np.nanmax(whole)
    assert column("adapted", "max_fitness")[0] > 25
    assert Image.open("intact.gif").n_frames > 20
    for picture in ("recovered.png", "intact/figures/dog.xml-archive-ME.png"):
        assert np.asarray(Image.open(picture)).std() > 10
    table = (tmp_path / "table.tex").read_text()
    assert "broken elbow" in table and re.search(rf"\b{int(np.nanmax(broken))}\.\d", table)
