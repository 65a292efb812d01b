"""A run's Evaluator and its exports, against QDax, Flax, pyribs and plain NumPy."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy_groupies import aggregate_np

import refqd_mpi
from tests.support.jobs import ROOT
from tests.support.walker import bowl, by_hand, walker

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]


@pytest.fixture(autouse=True)
def without_numba(world):
    with (
        mock.patch("ribs.archives._grid_archive.aggregate", aggregate_np),
        mock.patch("ribs.archives._cvt_archive.aggregate", aggregate_np),
    ):
        yield


@pytest.mark.slow
def test_the_shared_trunk_reaches_the_evaluator_and_every_export(tmp_path):
    from qdax.core.neuroevolution.networks.networks import MLP

    settings = {
        "network.representation_mlp_hidden_layer_sizes": [4],
        "emitter.critic_net.mlp_hidden_layer_sizes": [4],
        "emitter.replay_buffer_size": 1000,
        "framework.grid_shape": [30, 30],
    }
    options = {"emitter": "Ref-PGA-ME", "engine": "xla", "generations": 0, "seed": 5}
    run = refqd_mpi.train(walker(), settings=settings, out=tmp_path, **options)
    saved, frame = run.archive, run.to_pandas(whole=True)
    whole, cells = np.stack(frame.genotype), frame.index.to_numpy()
    key = saved["start_keys"][cells[0]]

    def earned(pace):
        return [by_hand(weights, key, pace)[2][:, 1].sum() for weights in whole]

    assert len(cells) > 5
    np.testing.assert_allclose(frame.fitness, earned(0.2), atol=1e-5)
    with (
        run.evaluator() as heads,
        run.evaluator(walker(0.1), whole=True, settings=["engine=xla"]) as slower,
    ):
        np.testing.assert_array_equal(heads(saved["genotypes"][cells]).fitness, frame.fitness)
        np.testing.assert_allclose(slower(whole).fitness, earned(0.1), atol=1e-5)
        with pytest.raises(ValueError, match="whole=True"):
            refqd_mpi.Recorder(heads, "mine", out=tmp_path / "mine")
    with pytest.raises(ValueError, match=r"2.*11"):
        run.evaluator("hopper_uni")

    repertoire, ribs = run.to_qdax(), run.to_pyribs()
    np.testing.assert_array_equal(repertoire.genotypes, saved["genotypes"])
    for trunk in (repertoire.trunk, ribs.trunk, frame.attrs["trunk"]):
        np.testing.assert_array_equal(trunk, whole[0, :12])
    np.testing.assert_array_equal(run.to_qdax(whole=True).genotypes[cells], whole)
    np.testing.assert_array_equal(run.to_pyribs(whole=True).data("solution"), whole)
    seen, actions, _ = by_hand(whole[0], key)
    params = jax.tree.map(lambda x: x[cells[0]], run.to_qdax(tree=True).genotypes)
    flax = MLP((4, 2), activation=jnp.tanh, final_activation=jnp.tanh)
    np.testing.assert_allclose(flax.apply(params, seen), actions, atol=1e-5)
    assert set(run.to_qdax(extras=True).extra_scores) == {"end", "extras/steps"}


@pytest.mark.parametrize(
    "cells",
    [
        ["framework.grid_shape=[6,5]"],
        ["framework.n_centroids=20", "framework.n_init_cvt_samples=200"],
    ],
)
def test_pyribs_and_pandas_have_the_runs_cells_scores_and_extras(cells, tmp_path):
    run = refqd_mpi.train(bowl(), settings=cells, generations=2, out=tmp_path)
    frame, theirs = run.to_pandas(genotypes=True), run.to_pyribs(extras=True)
    assert list(frame) == [
        "cell",
        "fitness",
        "x",
        "descriptor/fitness",
        "first_0",
        "first_1",
        "genotype",
    ]
    genotypes = np.stack(frame.genotype)
    np.testing.assert_array_equal(frame[["first_0", "first_1"]], genotypes[:, :2])
    np.testing.assert_allclose(frame["descriptor/fitness"], 100 * genotypes[:, 1], 1e-6)
    assert theirs.stats.qd_score == pytest.approx(run.metrics["qd_score"][-1])
    assert 100 * theirs.stats.coverage == pytest.approx(run.metrics["coverage"][-1])
    found = theirs.data()
    np.testing.assert_array_equal(found["index"], frame.cell)
    np.testing.assert_array_equal(found["objective"], frame.fitness)
    np.testing.assert_array_equal(found["first"], found["solution"][:, :2])


def test_a_run_that_the_release_stored():
    run = refqd_mpi.load(ROOT / "tests/stored/v1/Ref-DQN-ME", archive="stored")
    assert run.to_pyribs().stats.qd_score == pytest.approx(run.metrics["qd_score"][-1])
    assert run.to_pandas().fitness.max() == pytest.approx(run.metrics["max_fitness"][-1])
    with pytest.raises(ValueError, match="only as a definition"):
        refqd_mpi.load(run.path, task=bowl())
