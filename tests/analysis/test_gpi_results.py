"""A true front, kept policies, the model's predictions and `reeval`, on a user's own task."""

import csv
import io
import itertools
import shutil

import numpy as np
import pytest

import refqd_mpi
from refqd_mpi.analysis import multi_objective
from refqd_mpi.analysis.figures.predictions import prediction_figure
from refqd_mpi.analysis.saved import SavedRun
from refqd_mpi.cli import train as train_command
from refqd_mpi.common import randomness
from refqd_mpi.common.errors import Refusal
from tests.algorithms.test_gpi import tiny
from tests.support.jobs import (
    TWO_NODES,
    arrays,
    assert_same_run,
    column,
    newest_checkpoint,
    replace,
    run_job,
)
from tests.support.own_envs import Orchard

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

TRUE_FRONT = np.array([[0, 3], [1.5, 2], [3, 0]])
_OWN = "timesteps_per_iter=40 eval_mo_freq=20 keep_best=true ref_point=[-1,-1] gamma=0.5"


def orchard(folder, *words):
    """With this seed the fruit happens to be largest in a measurement before the last."""
    own = [*_OWN.split(), f"true_front={folder.parent / 'true.csv'}", "save_interval=1"]
    own += ["num_eval_weights_for_eval=3", "dynamics_ensemble_size=5"]
    common = tiny("tests.support.own_envs:orchard", "GPI-PD", *(f"framework.{w}" for w in own))
    return replace(common, "seed=6", "generations=6", f"out={folder}", *words)


@pytest.fixture(scope="module")
def trained(world, catalog, tmp_path_factory):
    folder = tmp_path_factory.mktemp("orchard") / "run"
    np.savetxt(folder.parent / "true.csv", TRUE_FRONT)
    assert train_command.run(world, orchard(folder), catalog) == 0
    (folder.parent / "true.csv").unlink()
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def seed_of(key):
    return int(key[0]) << 32 | int(key[1])


def by_assignment(policy, key):
    """Return the discounted return of one episode, played without the evaluator."""
    env, total = Orchard(), 0
    seen, _ = env.reset(seed=seed_of(key))
    for time in range(3):
        seen, reward, *_ = env.step(policy(seen))
        total += 0.5**time * reward
    return total


def test_the_metrics_go_by_the_given_front(trained):
    saved = arrays(trained / "front.npz")
    np.testing.assert_array_equal(saved["true_front"], TRUE_FRONT)
    for row, values in enumerate(saved["history_values"], start=1):
        front = [v for v in values if not any((o >= v).all() and (o > v).any() for o in values)]
        igd = np.mean([min(np.hypot(*(true - own)) for own in front) for true in TRUE_FRONT])
        bests = [values[:, 0].max(), values.mean(axis=1).max(), values[:, 1].max()]
        assert column(trained, "igd")[row] == pytest.approx(igd)
        loss = max(np.subtract([3, 1.75, 3], bests))
        assert column(trained, "max_utility_loss")[row] == pytest.approx(loss)


def test_kept_policies_and_the_given_front_survive_a_resume(train, trained, tmp_path, capfd):
    """The first start keeps no policy, which must not change the training."""
    out = tmp_path / "run"
    np.savetxt(tmp_path / "true.csv", TRUE_FRONT)
    train(*orchard(out, "generations=3", "framework.save_interval=0"))
    np.savetxt(tmp_path / "true.csv", TRUE_FRONT + 1)
    train(*orchard(out))
    assert "true.csv has changed" in capfd.readouterr().err
    assert_same_run(trained, out)
    assert sorted(path.name for path in (out / "generations").iterdir()) == ["4", "6"]
    for kept in ("generations/4/front.npz", "generations/6/front.npz"):
        np.testing.assert_equal(arrays(out / kept), arrays(trained / kept))


def test_an_evaluation_does_not_disturb_training_in_a_shared_simulator(train, trained, tmp_path):
    own = ["task=tests.support.own_envs:shared_orchard", f"framework.true_front={trained}"]
    train(*orchard(tmp_path, *own))
    shared, apart = (arrays(newest_checkpoint(folder)) for folder in (tmp_path, trained))
    for name in ("real/next_observation", "real/reward", "history", "best/trunk"):
        np.testing.assert_array_equal(shared[f"state/{name}"], apart[f"state/{name}"])


def test_each_kept_policy_is_that_of_its_iteration_and_not_the_best(run, command):
    assert arrays(run / "front.npz")["n_steps"] < 120
    loaded = refqd_mpi.load(run)
    for iteration in (1, 2, 3):
        kept = arrays(run / "generations" / str(2 * iteration) / "front.npz")
        assert (kept["iteration"], kept["n_steps"]) == (iteration, 40 * iteration)
        np.testing.assert_array_equal(
            kept["values"], loaded.result["history_values"][2 * iteration - 1]
        )
    for weight, value in zip(kept["weights"][::3], kept["values"][::3], strict=True):
        policy = loaded.policy(iteration=3, weight=weight)
        returns = [by_assignment(policy, key) for key in kept["start_keys"]]
        np.testing.assert_allclose(value, np.mean(returns, axis=0))
    with pytest.raises(Refusal, match="not kept iteration 4; it has 1, 2, 3"):
        command("render", run, "iteration=4", "weight=[1,0]")


def test_the_kept_best_curve_ends_at_the_saved_policy(trained):
    curves = multi_objective.curves(SavedRun(trained, "run"), "expected_utility")
    volumes, row = column(trained, "hypervolume"), arrays(trained / "front.npz")["n_steps"] // 20
    best = list(itertools.accumulate(volumes[1:], max))
    np.testing.assert_array_equal(curves["hypervolume (kept best)"].values, [np.nan, *best])
    kept = curves["expected_utility (kept best)"].values[-1]
    assert kept == column(trained, "expected_utility")[row] != curves["expected_utility"].values[-1]


def test_the_predictions_are_the_saved_models_along_a_real_episode(trained):
    saved, state = arrays(trained / "front.npz"), arrays(newest_checkpoint(trained))
    size, actions = saved["model_real"][0, 3], np.eye(2)[saved["model_actions"]]
    before = np.array([[0, size], [1, size], [2, size]])
    np.testing.assert_allclose(
        saved["model_real"], np.hstack([size * actions, np.add(before, [1, 0])])
    )

    model = {name.removeprefix("state/model/"): array for name, array in state.items()}
    first, last = (
        {part: model[f"params/layers/{layer}/{part}"] for part in ("kernel", "bias")}
        for layer in sorted({n.split("/")[2] for n in model if n.startswith("params/layers/")})
    )
    inputs = (np.hstack([before, actions]) - model["shift"]) / model["scale"]
    hidden = np.maximum(inputs @ first["kernel"] + first["bias"][:, None], 0)
    outputs = (hidden @ last["kernel"] + last["bias"][:, None])[model["elites"]]
    means, upper, lower = outputs[..., :4], model["params/upper"], model["params/lower"]
    expected = means.mean(axis=0) + np.hstack([0 * before, before])
    np.testing.assert_allclose(saved["model_means"], expected, atol=1e-5)
    raw = upper[:4] - np.logaddexp(0, upper[:4] - outputs[..., 5:9])
    variances = np.exp(lower[:4] + np.logaddexp(0, raw - lower[:4]))
    squares = (variances + means**2).mean(axis=0) - means.mean(axis=0) ** 2
    np.testing.assert_allclose(saved["model_deviations"] ** 2, squares, rtol=1e-4)

    panels = prediction_figure("orchard", saved).axes
    names = ["reward 1", "reward 2", "observation 1", "observation 2", "action"]
    assert [axes.get_ylabel() for axes in panels] == names
    real, predicted = (line.get_ydata() for line in panels[2].lines)
    np.testing.assert_array_equal([real, predicted], [[1, 2, 3], saved["model_means"][:, 2]])


def test_of_many_observed_values_the_worst_predicted_are_drawn():
    real = np.zeros((4, 102))
    saved = {"weights": np.eye(2), "model_steps": 1, "model_actions": np.zeros(4)}
    saved |= {"model_real": real, "model_means": real + np.arange(102), "model_deviations": real}
    names = [axes.get_ylabel() for axes in prediction_figure("many", saved).axes]
    assert names == [
        "reward 1",
        "reward 2",
        *(f"observation {n}" for n in range(84, 101)),
        "action",
    ]


def test_reeval_plays_the_saved_policy_on_fresh_episodes(run, command, train, capsys):
    assert command("reeval", run, "episodes=3") == 0
    table = capsys.readouterr().out
    assert "kept best" in table and "iteration 2" in table
    tested, saved = arrays(run / "test-3.npz"), arrays(run / "front.npz")
    starts = randomness.keys(6, "test", 0, 3)
    assert not set(map(seed_of, starts)) & set(map(seed_of, saved["start_keys"]))
    for file, iteration in (("test-3.npz", None), ("generations/6/test-3.npz", 3)):
        for number in (0, 6):
            policy = refqd_mpi.load(run).policy(
                iteration=iteration, weight=saved["weights"][number]
            )
            returns = [by_assignment(policy, key) for key in starts]
            np.testing.assert_allclose(arrays(run / file)["returns"][number], returns)
    values = tested["returns"].mean(axis=1)
    utility = np.mean([values[:, 0].max(), values.mean(axis=1).max(), values[:, 1].max()])
    assert tested["mean_utility"] == pytest.approx((values * saved["weights"]).sum(axis=1).mean())

    def reported():
        assert command("report", run, "format=csv") == 0
        return next(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    title = "re-evaluated expected_utility median"
    assert float(reported()[title]) == pytest.approx(utility)
    assert command("plot", run) == 0
    drawn = capsys.readouterr().out
    assert "-front-reeval.png" in drawn and "-model-GPI-PD.png" in drawn

    # Another policy takes the result's place, as in an extended run.
    shutil.copy(run / "generations/6/front.npz", run / "front.npz")
    assert title not in reported()
    assert command("reeval", run, "episodes=3") == 0
    np.testing.assert_equal(arrays(run / "test-3.npz"), arrays(run / "generations/6/test-3.npz"))


@pytest.mark.slow
@pytest.mark.hasty(False)
def test_reeval_stops_and_goes_on_with_the_same_bits_on_three_ranks(run, command, tmp_path):
    whole = shutil.copytree(run, tmp_path / "whole")
    assert command("reeval", whole, "episodes=5") == 0
    assert command("reeval", run, "episodes=5", "max_time=0.001") == 75
    (unfinished,) = run.rglob("test-*")
    assert 0 < arrays(unfinished)["played"] < 35
    run_job("reeval", run, "episodes=5", ranks=3, env=TWO_NODES, forked=True)
    files = [path.relative_to(run) for path in run.rglob("test-*")]
    assert len(files) == 4
    for file in files:
        np.testing.assert_equal(arrays(run / file), arrays(whole / file))
