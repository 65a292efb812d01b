"""measured.npz: the policies that earned the last measurement's scores."""

import shutil

import numpy as np
import pytest

from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.run.checkpoints import Checkpoints
from tests.support.jobs import ROOT, arrays, configure, replace, rows, small

pytestmark = [pytest.mark.hasty, pytest.mark.usefixtures("one_core")]

# A trunk that moves fast and children that often win, so that the archives soon differ.
WORDS = [*small("Ref-PGA-ME"), "emitter.representation_learning_rate=0.02", "emitter.iso_sigma=0.2"]


@pytest.mark.parametrize(
    "changes",
    [[], ["task.random_starts=true", "emitter.save_emitted_representation_params=false"]],
    ids=["plain", "random starts and the newest trunk"],
)
def test_its_policies_earn_the_last_measurement_in_a_run_that_ends_later(
    train, catalog, tmp_path, capsys, changes
):
    words = replace(
        WORDS,
        *changes,
        "emitter.repertoire_kwargs.depth=2",
        "emitter.reeval_factor=9",
        f"out={tmp_path}",
    )
    assert train(*words, "generations=17") == 0
    assert capsys.readouterr().out.endswith(f"reeval_* scores: {tmp_path / 'measured.npz'}\n")
    measured, archive = (arrays(tmp_path / f"{name}.npz") for name in ("measured", "archive"))
    assert (measured["generation"], archive["generation"]) == (9, 17)
    assert {k: (v.shape, v.dtype) for k, v in measured.items()} == {
        k: (v.shape, v.dtype) for k, v in archive.items()
    }
    filled = np.isfinite(measured["fitnesses"])
    # Some of the winners have since left the store.
    stored = Checkpoints(tmp_path / "checkpoints").load().state["genotypes"]
    assert {w.tobytes() for w in measured["genotypes"][filled]} - {w.tobytes() for w in stored}
    assert not measured["genotypes"][~filled].any()

    best, row = measured["fitnesses"][filled].astype(float), rows(tmp_path)[9]
    scores = {"qd_score": (best + 10).sum(), "max_fitness": best.max(), "min_fitness": best.min()}
    for name, value in (scores | {"coverage": 100 * filled.mean()}).items():
        assert row[f"reeval_{name}"] == f"{value:.10g}"

    workload = configure(catalog, *words)[1].workload
    factory = RolloutFactory(workload.task, SimdEngine(cached_kernels(workload.task)), 30)
    again = factory.rollout(workload.policy, False).play(
        measured["genotypes"], measured, start_keys=measured["start_keys"]
    )
    np.testing.assert_array_equal(again.fitness[filled], measured["fitnesses"][filled])
    np.testing.assert_array_equal(again.descriptors[filled], measured["descriptors"][filled])

    whole = (tmp_path / "measured.npz").read_bytes()
    (tmp_path / "measured.npz").write_bytes(whole[:-200])
    assert train(*words, "generations=17") == 0
    np.testing.assert_equal(arrays(tmp_path / "measured.npz"), measured)


@pytest.mark.slow
def test_a_stored_run_has_none_until_its_next_measurement(train, tmp_path):
    out = shutil.copytree(ROOT / "tests/stored/v1/Ref-PGA-ME", tmp_path / "run")
    (out / "measured.npz").write_text("from beyond a checkpoint that was lost")
    (out / "archive.npz").unlink()
    assert train(f"config={out / 'cfg.yaml'}") == 0
    assert not (out / "measured.npz").exists()
    assert train(f"config={out / 'cfg.yaml'}", "generations=6") == 0
    measured, reduced = arrays(out / "measured.npz"), arrays(out / "reduced.npz")
    assert measured["generation"] == reduced["reeval_history_generations"][-1] == 6
    np.testing.assert_array_equal(measured["fitnesses"], reduced["reeval_history_fitnesses"][-1])
