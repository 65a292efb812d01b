"""`render`."""

import base64
import json
import re
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image

from refqd_mpi.common.errors import Refusal
from tests.support.jobs import arrays, replace, run_job, small
from tests.support.requirements import needs
from tests.support.tables import plotted

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]


@pytest.fixture
def render(command, capsys):
    def render(*words):
        """Return the cell, fitness, steps and notes."""
        capsys.readouterr()
        assert command("render", *words) == 0
        output = capsys.readouterr()
        cell, fitness, steps = re.findall(r"cell (\d+): fitness (\S+),.* (\d+) steps", output.out)[
            0
        ]
        return int(cell), pytest.approx(float(fitness), rel=1e-6), int(steps), output.err

    return render


@pytest.fixture
def maze(train, tmp_path):
    words = [*small("ME", "pointmaze"), "task.random_starts=true", "task.episode_len=30"]
    train(*words, "generations=2", f"out={tmp_path / 'maze'}")
    return tmp_path / "maze"


def test_the_best_a_cell_and_the_nearest_are_the_scored_episodes(render, maze):
    saved = arrays(maze / "archive.npz")
    best, (first, *_, last) = (
        saved["fitnesses"].argmax(),
        np.flatnonzero(saved["fitnesses"] > -np.inf),
    )
    x, y = saved["descriptors"][last] + 1e-3
    for cell, words in ((best, []), (first, [f"cell={first}"]), (last, [f"descriptor=[{x},{y}]"])):
        assert render(maze, *words) == (cell, saved["fitnesses"][cell], 30, "")
        with Image.open(maze / f"figures/cell-{cell}.gif") as video:
            video.seek(video.n_frames - 1)
            rows, columns = np.nonzero(
                (np.array(video.convert("RGB")) == (230, 159, 0)).all(axis=2)
            )
        drawn = [columns.mean() / 200 - 1, 1 - rows.mean() / 200]
        np.testing.assert_allclose(drawn, saved["descriptors"][cell], atol=0.12)  # One step on.


def test_a_mean_of_several_episodes_is_not_blamed_on_the_task(render, train, tmp_path):
    words = [*small("ME", "pointmaze"), "task.random_starts=true", "task.episode_len=30"]
    train(*words, "emitter.samples=3", "generations=0", f"out={tmp_path}")
    assert "is the mean of several episodes" in render(tmp_path)[-1]


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("member=0", "a ME run takes cell or descriptor or archive, not member"),
        ("cell=30", "is past the last, 29"),
        ("descriptor=0.5", "has 1 values, and this task's has 2"),
        ("out=a.html", "no interactive page"),
        ("out=a.avi", "should end in .html, .gif, .mp4"),
        ("out=a.mp4", "needs the program ffmpeg"),
        ("out=a.gif frames=3", "frames is for a filmstrip"),
        ("steps=[5,2]", r"should be \[first,last\]"),
        ("steps=[31,40]", "begins at 31, and this episode ends at step 30"),
    ],
)
def test_bad_input(command, maze, monkeypatch, word, message):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Refusal, match=message):
        command("render", maze, *word.split())


def test_a_filmstrip_and_a_video_show_the_chosen_steps(render, command, maze, capsys):
    cell, *_ = render(maze, "steps=[10,20]")
    (strip,) = plotted(command, capsys, maze, "steps=[10,20]", "frames=3", name="render").values()
    assert [axes.get_xlabel() for axes in strip.axes] == ["step 10", "step 15", "step 20"]
    with Image.open(maze / f"figures/cell-{cell}.gif") as video:
        for axes, frame in ((strip.axes[0], 0), (strip.axes[2], video.n_frames - 1)):
            video.seek(frame)
            np.testing.assert_array_equal(axes.images[0].get_array(), video.convert("RGB"))
    assert "this episode ends at step 30" in render(maze, "steps=[0,99]", "width=4")[-1]
    with Image.open(maze / f"figures/cell-{cell}.png") as picture:
        assert picture.width == 4 * 300


@needs("ffmpeg")
@pytest.mark.slow
def test_an_mp4_plays_in_real_time_and_needs_no_mpi(maze, tmp_path):
    run_job("render", maze, f"out={tmp_path / '-a b.mp4'}", env={"MPI4PY_LIBMPI": "/nowhere.so"})
    decode = ["ffmpeg", "-i", tmp_path / "-a b.mp4", "-f", "rawvideo", "-pix_fmt", "gray", "-"]
    pixels = subprocess.run(decode, capture_output=True, check=True, timeout=60).stdout
    assert len(pixels) == 31 * 400 * 400


@pytest.mark.slow
def test_a_robots_page_holds_the_scored_episode(render, train, tmp_path):
    out = tmp_path / "<script>&"
    train(*small("DCRL-ME", "dcrl_ant_omni"), "task.episode_len=250", "generations=1", f"out={out}")
    saved, (cell, fitness, steps, notes) = arrays(out / "archive.npz"), render(out)
    assert (saved["fitnesses"].max(), notes) == (fitness, "")
    page = (out / f"figures/cell-{cell}.html").read_text()
    assert f"<title>&lt;script&gt;&amp;, cell {cell}</title>" in page
    system = json.loads(zlib.decompress(base64.b64decode(re.findall('system = "(.*?)"', page)[0])))
    assert (len(system["states"]["x"]), system["opt"]["timestep"]) == (
        steps + 1,
        pytest.approx(0.05),
    )
    np.testing.assert_allclose(
        system["states"]["x"][-2]["pos"][0][:2], saved["descriptors"][cell], atol=1e-4
    )


@pytest.mark.slow
def test_with_a_shared_trunk_it_shows_the_best_on_the_saved_trunk(render, train, tmp_path):
    words = replace(
        small("V-Ref-PGA-ME", "hopper_uni"), "emitter.representation_learning_rate=0.05"
    )
    train(*words, "generations=3", "task.episode_len=60", f"out={tmp_path}")
    _, fitness, steps, _ = render(tmp_path, f"out={tmp_path / 'best.gif'}")
    assert arrays(tmp_path / "reduced.npz")["reeval_history_fitnesses"][-1].max() == fitness
    with Image.open(tmp_path / "best.gif") as video:
        assert video.n_frames == pytest.approx(25 * 0.008 * steps, abs=2)


@pytest.mark.slow
def test_an_atari_video(render, train, tmp_path):
    train(
        *replace(small("ME", "Pong-v5"), "task.episode_len=70"), "generations=0", f"out={tmp_path}"
    )
    cell, fitness, steps, notes = render(tmp_path)
    assert (arrays(tmp_path / "archive.npz")["fitnesses"][cell], steps, notes) == (fitness, 70, "")
    with Image.open(tmp_path / f"figures/cell-{cell}.gif") as video:
        assert video.size == (320, 420) and video.n_frames > 30


@pytest.mark.parametrize("network", [None, "Sine"])
def test_a_mujoco_robots_video_is_of_the_scored_episode(render, command, train, tmp_path, network):
    words = [*small("ME", "tests.support.pogo:pogo"), "engine=mujoco", "task.episode_len=8"]
    if network:
        words = [word for word in words if not word.startswith("network")] + [f"network={network}"]
    train(*words, "generations=0", f"out={tmp_path}")
    cell, fitness, steps, notes = render(tmp_path)
    assert (arrays(tmp_path / "archive.npz")["fitnesses"].max(), notes) == (fitness, "")
    with Image.open(tmp_path / f"figures/cell-{cell}.gif") as video:
        assert (video.size, video.n_frames) == ((640, 400), pytest.approx(25 * 0.02 * steps, abs=1))
    with pytest.raises(Refusal, match="no interactive page"):
        command("render", tmp_path, "out=a.html")
