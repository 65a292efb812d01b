"""Whole runs on MuJoCo in C, and `reeval` there."""

import mujoco
import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.common.errors import Refusal
from tests.support.jobs import (
    HASTY,
    ROOT,
    arrays,
    assert_same_run,
    column,
    run_job,
    small,
)
from tests.support.tables import report_rows

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

POGO = "tests.support.pogo:pogo"
IN_C = [*small("ME", POGO), "engine=mujoco", "task.random_starts=true"]
GA = ["framework=GA", f"task={POGO}", "framework.population_size=6", "engine=mujoco"]


@pytest.mark.slow
def test_three_ranks_and_a_resume_change_no_bit(train, command, tmp_path, capsys):
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    run_job(*IN_C, "generations=2", f"out={broken}", ranks=3, env=HASTY, cwd=ROOT, forked=True)
    for out in (broken, unbroken):
        assert train(*IN_C, "generations=4", f"out={out}") == 0
    assert_same_run(broken, unbroken)
    with pytest.raises(Refusal, match="was trained on MuJoCo in C"):
        command("reeval", broken, "engine=simd")
    capsys.readouterr()
    assert command("render", broken, f"out={tmp_path / 'elite.gif'}") == 0
    assert "its stored fitness" not in capsys.readouterr().err


def test_an_evaluator_scores_a_policy_as_a_plain_loop_over_mj_step_does(tmp_path):
    path = ROOT / "tests/support/pogo.xml"
    words = ["task.feet=[foot]", "task.start_noise=0", "task.frame_skip=4", "task.episode_len=60"]
    words += ["task.min_height=0.3", "network.mlp_hidden_layer_sizes=[4]", "engine=mujoco"]
    with refqd_mpi.Evaluator(str(path), settings=words) as evaluator:
        # With no weights but the last bias, a policy's action is that bias's tanh.
        genotypes = np.zeros((3, evaluator.random_genotypes(1).shape[1]), np.float32)
        genotypes[:, -1] = biases = np.float32([0.05, 0.6, -0.9])
        scores = evaluator(genotypes)
    model, lengths = mujoco.MjModel.from_xml_path(str(path)), []
    for action, fitness, descriptor in zip(np.tanh(biases), *scores[:2], strict=True):
        data, rewards, contacts = mujoco.MjData(model), [], []
        mujoco.mj_forward(model, data)
        while len(rewards) < 60 and data.xpos[1, 2] >= 0.3:
            data.ctrl, before = 2 * action, data.xpos[1, 0]
            mujoco.mj_step(model, data, 4)
            speed, is_up = (data.xpos[1, 0] - before) / 0.02, data.xpos[1, 2] >= 0.3
            rewards.append(speed - 0.001 * action**2 + is_up)
            contacts.append(data.ncon > 0)
        assert (fitness, *descriptor) == pytest.approx((sum(rewards), np.mean(contacts)), 1e-4)
        lengths.append(len(rewards))
    assert min(lengths) < max(lengths) == 60


def test_gradient_children_learn_from_its_transitions_and_blow_ups_are_counted(train, tmp_path):
    text = (ROOT / "tests/support/pogo.xml").read_text()
    # This motor does nothing for negative controls, and is absurdly strong for the others.
    wild = '<general joint="hip" gainprm="1e20" forcerange="0 1e20" ctrlrange="-1 1"/></actuator>'
    (path := tmp_path / "wild.xml").write_text(text.replace("</actuator>", wild))
    words = [*small("PGA-ME", str(path)), "task.feet=[foot]", "task.episode_len=5"]
    assert train(*words, "engine=mujoco", "generations=2", f"out={tmp_path / 'run'}") == 0
    assert 0 < column(tmp_path / "run", "nonfinite")[0] < 23
    assert np.nanmax(np.abs(column(tmp_path / "run", "max_fitness"))) < 100
    state = arrays(max((tmp_path / "run/checkpoints").iterdir()))
    moments = [x for name, x in state.items() if "critic" in name and "/mu" in name]
    assert all(np.isfinite(x).all() for x in moments) and any(x.any() for x in moments)


def test_the_ga_hands_on_its_states_and_keeps_its_tests_in_c_apart(
    train, command, tmp_path, capsys
):
    words = [*GA, "framework.env_transfer=true", "framework.eval_num_steps=15"]
    for out, lengths in (("whole", [4]), ("resumed", [2, 4])):
        for length in lengths:
            assert train(*words, f"generations={length}", f"out={tmp_path / out}") == 0
    whole, resumed = (arrays(tmp_path / out / "population.npz") for out in ("whole", "resumed"))
    np.testing.assert_equal(whole, resumed)
    assert command("reeval", tmp_path / "whole", "engine=mujoco") == 0
    assert {path.name for path in tmp_path.rglob("test-*")} == {"test-2-mujoco.npz"}
    (row,), _ = report_rows(command, capsys, tmp_path / "whole")
    assert "tested (MuJoCo in C) median" in row
    assert "tested median" not in row


@pytest.mark.slow
def test_elites_from_simd_are_checked_in_c_beside_their_own_study(train, command, tmp_path, capsys):
    assert train(*small("ME", POGO), "generations=2", f"out={tmp_path}") == 0
    for words in ([], ["engine=mujoco"]):
        assert command("reeval", tmp_path, "episodes=3", *words) == 0
    own, in_c = (arrays(tmp_path / f"study-archive-3{x}.npz")["fitnesses"] for x in ("", "-mujoco"))
    assert not np.array_equal(own, in_c, equal_nan=True)
    assert np.nanmedian(np.abs(own - in_c)) < 1e-3 * np.nanmax(np.abs(own))
    (row,), _ = report_rows(command, capsys, tmp_path)
    for mark, fitnesses in (("", own), (" (MuJoCo in C)", in_c)):
        expected = np.nansum(fitnesses, dtype=float) / 3
        assert float(row[f"expected QD score{mark} median"]) == pytest.approx(expected, 1e-9)
        assert f"corrected{mark} median" in row
    with pytest.raises(Refusal, match="episodes=3 on the runs' own engines"):
        out = f"out={tmp_path / 'study-archive-3.npz'}"
        command("reeval", tmp_path, "episodes=3", "engine=mujoco", out)
