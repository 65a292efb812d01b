"""`doctor` on robots: physics that blows up, and the engines of a MuJoCo task."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

from refqd_mpi.job import engine_trial, physics_trial
from refqd_mpi.job.trial import Engines
from refqd_mpi.tasks.mujoco.reference import errors_against_c
from refqd_mpi.tasks.user_jax import UserJax
from tests.support.jobs import configure
from tests.tasks.test_user_parts import ROD, ROD_TASK

pytestmark = pytest.mark.usefixtures("one_core")

FEW = ["emitter=ME", "network.mlp_hidden_layer_sizes=[2]"]
POGO = (Path(__file__).parents[1] / "support" / "pogo.xml").read_text()


@pytest.fixture
def doctor(command, capsys):
    def doctor(*words):
        """Return the exit status, and each check's first line."""
        capsys.readouterr()
        status = command("doctor", *words)
        lines = [re.split(r"  +", x, maxsplit=2) for x in capsys.readouterr().out.splitlines()]
        lines = [line for line in lines if len(line) == 3]  # Importing Brax prints too.
        return status, {check: f"{verdict}: {text}" for verdict, check, text in reversed(lines)}

    return doctor


def pogo(folder, old="", new=""):
    (folder / "pogo.xml").write_text(POGO.replace(old, new))
    return [f"task={folder / 'pogo.xml'}", "task.feet=[foot]", "task.episode_len=30"]


@pytest.mark.hasty
def test_a_large_fitness_passes_and_a_model_beyond_mjx_says_why(doctor, tmp_path):
    words = pogo(tmp_path, "<option", '<option noslip_iterations="2"')
    status, found = doctor(*words, "task.alive_bonus=1e9", *FEW)
    assert status == 0 and "3e+10" in found["finiteness"]
    assert found["physics"].startswith("ok: stable")
    assert found["engine"] == "ok: auto chooses mujoco: MJX does not support the noslip solver"
    assert found["task on MJX"].startswith("note") and "speed" not in found


@pytest.mark.hasty
def test_a_blow_up_is_found_although_a_fall_ends_the_episode_first(doctor, tmp_path, monkeypatch):
    words = pogo(tmp_path, 'stiffness="10"', 'stiffness="25000"')
    words += ["task.start_noise=0", "task.min_height=0.3599", "engine=mujoco", "framework=GA"]
    status, found = doctor(*words)
    assert status == 1 and found["physics"].startswith("FAIL: random actions blow up 16 of 16")
    assert "the joint 'hip' reached" in found["physics"]
    assert "try task.timestep=0.00125" in found["physics"]
    assert doctor(*words, "task.timestep=0.00125")[0] == 0
    monkeypatch.setattr(physics_trial, "_OVERTIME", 0)
    monkeypatch.setattr(physics_trial, "_SUSPECT", 1e-3)  # The first step reaches 37 rad/s.
    status, found = doctor(*words)
    assert status == 0 and found["physics"].startswith("note: no blow-up")


@pytest.mark.slow
def test_the_engines_are_compared_on_the_users_model(doctor, catalog):
    words = ["task=tests.support.pogo:pogo", *FEW]
    status, found = doctor(*words)
    assert status == 0 and found["engine"].startswith("ok: auto chooses simd: MJX can take")
    assert [found[x][:2] for x in ("task on MJX", "task on simd", "agreement")] == ["ok"] * 3
    median, high = map(float, re.findall(r"\d\.\de-\d+", found["agreement"]))
    assert 1e-9 < median < high < 1e-4
    assert re.search(r"[1-9][\d,]* on simd and [1-9][\d,]* on mujoco", found["speed"])

    config = configure(catalog, *words)[0]
    before, actions, after, _ = next(physics_trial.random_steps(config.task, Engines(config).simd))
    errors = errors_against_c(config.task.rules(), before, np.roll(actions, 1), after)
    assert engine_trial.agreement("simd", "simd", errors).verdict == "note"


def test_a_note_says_that_the_chosen_engine_was_the_slower():
    rates = {"simd": 1000.0, "mujoco": 3000.0}
    assert engine_trial.speed("mujoco", rates).verdict == "ok"
    verdict, _, text = engine_trial.speed("simd", rates)
    assert verdict == "note" and "engine=mujoco is 3.0 times as fast" in text


@pytest.mark.slow
@pytest.mark.hasty
def test_a_brax_model_that_blows_up_to_finite_scores_fails(doctor, write, tmp_path, catalog):
    stiff = '<custom><numeric name="constraint_stiffness" data="3e5"/></custom><option'
    (tmp_path / "rod.xml").write_text(ROD.replace("<option", stiff))
    write("rod", ROD_TASK.replace("episode_len=20", "episode_len=6"))
    status, found = doctor("task=rod:task", *FEW)
    assert status == 1 and re.match(
        r"FAIL: .* link number 0 reached \d.*timestep", found["physics"]
    )
    assert found["finiteness"].startswith("FAIL: 16 of 16")  # So a run drops them.

    task = configure(catalog, "task=rod:task", *FEW)[0].task
    plain, guarded, push = UserJax.dynamics(task), task.dynamics(), np.ones(1, np.float32)

    def step(state, _):
        result = plain.step(state, push)
        return result.state, (result.reward, guarded.step(state, push).reward)

    _, (brax, ours) = jax.jit(lambda key: jax.lax.scan(step, plain.reset(key)[0], length=6))(
        jax.random.key(0)
    )
    assert np.isfinite(brax).all() and np.isnan(ours[-1]) and ours[0] == brax[0]
