"""What stays on a GPU, and how seldom it is called. A CPU device stands in for it."""

import contextlib
import ctypes
import functools
import os
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jaxlib import xla_client
from jaxlib._jax import ArrayImpl

import refqd_mpi
from refqd_mpi.algorithms.map_elites.algorithm import MapElites
from refqd_mpi.common import accelerator, cache, randomness
from refqd_mpi.common.errors import Refusal
from refqd_mpi.emitters import gradient
from refqd_mpi.emitters.device_draws import FEWEST_CHILDREN
from refqd_mpi.emitters.operators import from_context, iso_line
from refqd_mpi.evaluator.device_builder import DeviceBuilder
from refqd_mpi.evaluator.device_store import DeviceStore
from refqd_mpi.evaluator.operators import STORED, seeded
from refqd_mpi.evaluator.recipes import Offspring, OperatorTable
from refqd_mpi.learners import device_replay
from refqd_mpi.learners.replay import ReplayBuffer
from refqd_mpi.rollout import cuda_engine
from refqd_mpi.rollout.transitions import RECORDED, DeviceEpisode
from tests.learners.test_replay import DTYPE, episode
from tests.support import gpu
from tests.support.jobs import assert_same_run, column, replace, small
from tests.support.requirements import needs

pytestmark = [needs("gcc"), pytest.mark.usefixtures("one_core")]
_BUFFER_SLOT = 160
"""The offset of `tp_as_buffer` in a type."""


@pytest.fixture(autouse=True)
def stand_in():
    with gpu.standing_in():
        yield


@pytest.mark.parametrize("n", [5, FEWEST_CHILDREN])
@pytest.mark.parametrize("has_store", [True, False])
def test_cheap_children_have_the_bits_that_they_have_on_the_host(n, has_store):
    rng, size = np.random.default_rng(0), 101
    host = rng.normal(size=(9, size)).astype(np.float32)
    operators = {
        "iso_line": iso_line(0.1, 0.3, rng.uniform(1, 2, size)),
        "stored": STORED,
        "listed": from_context("listed"),
        "host's": seeded(lambda parents, rng: parents[0] + rng.random(), 1),
    }
    table, context = OperatorTable(operators), {"listed": np.float32(range(size))}
    store = DeviceStore(host, gpu.device())
    store.copy_from_host(np.arange(9))
    store.write(np.array([2, 0]), np.float32(rng.normal(size=(3, size))), np.array([1, 2]))
    if not has_store:
        store.update_host()
    builder = DeviceBuilder(table, host, store if has_store else None, gpu.device())
    counts = dict(zip(operators, (n, 3, 1, 2), strict=True))
    groups = [
        Offspring(k, rng.integers(9, size=(counts[k], x.n_parents))) for k, x in operators.items()
    ]
    recipes = table.recipes(groups, randomness.keys(0, "", 0, n + 6))
    for chosen in (rng.permutation(recipes), recipes[: n - 1], recipes[-2:]):
        children = builder.chunk(chosen, context, n + 8)
        assert (children.device, children.shape) == (gpu.device(), (n + 8, size))
        expected = table.build(chosen, np.asarray(store.rows), context)
        assert np.asarray(children)[: len(chosen)].tobytes() == expected.tobytes()


def on_device(episodes, n_chunks):
    """Return the episodes as rollouts of so many chunks would leave them."""
    found = {}
    for chunk in range(n_chunks):
        records = np.zeros((16, 6), DTYPE)
        records["reward"] = np.nan
        for lane, rows in enumerate(episodes[chunk::n_chunks]):
            records[: len(rows), lane] = rows
        record = jax.device_put({name: records[name] for name in RECORDED}, gpu.device())
        for lane, rows in enumerate(episodes[chunk::n_chunks]):
            ending = (len(rows), rows["truncated"].any())
            found[chunk + lane * n_chunks] = DeviceEpisode(record, lane, *ending, DTYPE)
    return [found[place] for place in range(len(episodes))]


@pytest.mark.hasty
@settings(max_examples=40)
@given(
    st.sampled_from([7, 30]),
    st.lists(st.lists(st.integers(0, 16), max_size=6), min_size=2, max_size=2),
    st.integers(0, 2),
)
def test_the_replay_buffer_is_the_hosts(capacity, generations, n_chunks):
    host, resumed = ReplayBuffer(capacity, DTYPE), ReplayBuffer(capacity, DTYPE)
    ours = device_replay.DeviceReplayBuffer(capacity, DTYPE, gpu.device())
    with mock.patch.object(device_replay, "MOST_BYTES_A_CALL", 16 * DTYPE.itemsize):
        for number, lengths in enumerate(generations):
            episodes = [episode(10 * number + n, length) for n, length in enumerate(lengths)]
            for n, rows in enumerate(episodes):
                rows["truncated"][-1:], rows["reward"], rows["action"] = n % 2, n + 1, -n
            ours.restore("b", host.save("b"))
            host.append(episodes)
            for buffer in (ours, resumed):
                buffer.append(on_device(episodes, n_chunks) if n_chunks else episodes)
        np.testing.assert_equal(ours.save("b"), host.save("b"))
        np.testing.assert_equal(resumed.save("b"), host.save("b"))
    indices = np.arange(2 * capacity).reshape(2, -1) % max(1, len(host))
    np.testing.assert_equal(jax.device_get(ours.take(indices)), host.take(indices))


@contextlib.contextmanager
def downloads():
    """Yield the shapes of the stand-in's arrays that reach NumPy, which sees those of a CPU."""
    shapes, slot = [], ctypes.c_void_p.from_address(id(ArrayImpl) + _BUFFER_SLOT)
    protocol, to_numpy = slot.value, ArrayImpl.__array__

    def noted(array, *args, **options):
        shapes.extend([array.shape] * (array.device == gpu.device()))
        return to_numpy(array, *args, **options)

    slot.value = None
    try:
        with mock.patch.object(ArrayImpl, "__array__", noted):
            yield shapes
    finally:
        slot.value = protocol


@functools.cache
def second(_):
    """The profiler tells devices apart by their ordinals. With two, a client has two threads."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=2).local_devices()[1]


def watch_a_generation(train, folder, *words):
    """Return the programs that XLA's profiler saw on the stand-in, and the shapes downloaded."""
    step, shapes = MapElites.step, []

    def watched(algorithm, evaluator, state, generation):
        if generation != 2:
            return step(algorithm, evaluator, state, generation)
        with jax.profiler.trace(folder / "trace"), downloads() as seen:
            result = step(algorithm, evaluator, state, generation)
        shapes.extend(seen)
        return result

    with mock.patch.object(MapElites, "step", watched), mock.patch.object(gpu, "_device", second):
        train(*words, "generations=2", f"out={folder / 'run'}")
    profile = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (x for plane in profile.planes for line in plane.lines for x in line.events)
    runs = [dict(x.stats) for x in events if x.name.startswith("ThunkExecutor::Execute (wait")]
    return sum(run["device_ordinal"] == 1 for run in runs), set(shapes)


def sized(emitter, batch, task="toy"):
    words = replace(small(emitter, task), f"emitter.env_batch_size={batch}")
    return [word for word in words if not word.startswith("chunk_size")]


@pytest.mark.slow
@pytest.mark.hasty
@pytest.mark.parametrize(
    ("emitter", "task", "device", "calls"),
    [
        ("ME", "toy", "gpu", 3),
        ("PGA-ME", "toy", "gpu", 12),
        ("Ref-PGA-ME", "toy", "gpu", 14),
        ("PGA-ME", "toy", "learner_gpu", 10),
        ("DQN-ME", "toy-v5", "learner_gpu", 9),
        ("Ref-DQN-ME", "toy-v5", "learner_gpu", 12),
    ],
)
def test_a_generation_is_a_few_calls_whatever_the_batch(
    train, tmp_path, emitter, task, device, calls
):
    for batch in (20, 150):
        words = [*sized(emitter, batch, task), f"device={device}"]
        found, shapes = watch_a_generation(train, tmp_path / str(batch), *words)
        assert found == calls <= 20
        if device == "gpu":  # Only each episode's scores and last observation come back.
            width = 128 if batch < 128 else 256
            assert (
                {(width,), (width, 2)} <= shapes <= {(), (width,), *((width, n) for n in (0, 2, 3))}
            )
        else:
            assert any(shape[:1] == (batch // 2 - 1,) for shape in shapes), "the gradient children"


@pytest.mark.slow
@pytest.mark.hasty
@pytest.mark.parametrize("device", ["gpu", "learner_gpu"])
def test_what_has_no_room_stays_on_the_host_and_changes_no_bit(train, tmp_path, device):
    words, read = [*small("Ref-PGA-ME"), f"device={device}"], DeviceStore.__getitem__
    train(*words, "generations=4", f"out={tmp_path / 'roomy'}")
    with (
        mock.patch.object(accelerator.Accelerator, "has_room_for", lambda *_: False),
        mock.patch.object(gradient, "DeviceReplayBuffer", None),
        mock.patch.object(DeviceStore, "__getitem__", autospec=True, side_effect=read) as reads,
    ):
        train(*words, "generations=4", f"out={tmp_path / 'CPU'}")
        assert not reads.called
        train(*words, "generations=4", "emitter.repertoire_type=GPU", f"out={tmp_path / 'GPU'}")
        assert reads.called
    for kind in ("CPU", "GPU"):
        assert_same_run(tmp_path / "roomy", tmp_path / kind)


def test_mutations_that_are_too_many_for_one_vmap_go_in_turn(monkeypatch):
    monkeypatch.setattr(gradient, "MOST_BYTES_A_CALL", 3 * 5 * 4 * 4)
    parents, aims = np.arange(28.0, dtype=np.float32).reshape(7, 4), np.arange(7.0)
    children = gradient.mutate_together(lambda parent, aim: parent * aim, parents, aims)
    np.testing.assert_array_equal(children, parents * aims[:, None])


@pytest.mark.slow
@pytest.mark.hasty
def test_a_run_says_its_choice_and_a_change_of_card(train, command, tmp_path, capsys):
    words = [*sized("ME", 64), "engine=xla", f"out={tmp_path}"]
    train(*words, "generations=1")
    assert "device=auto chose gpu: a batch of 64 on 1 core is large" in capsys.readouterr().err
    os.environ["DRIVER_VERSION"] = "13010"
    train(*words, "generations=2")
    assert "since the checkpoint, the GPU or its driver changed" in capsys.readouterr().err
    os.environ["DRIVER_VERSION"] = "12000"
    command("reeval", tmp_path, "episodes=2")
    assert "auto chose cpu, although the runs played on GPUs: JAX" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.hasty
def test_a_gpus_programs_are_cached_for_its_model(train, tmp_path, monkeypatch):
    write, kept = cache.write, []
    monkeypatch.setenv("REFQD_MPI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "write", lambda *entry: kept.append(entry[1][0]) or write(*entry))
    for name, compiles in (("first", True), ("second", False)):
        kept.clear()
        train(*sized("ME", 9), "device=gpu", "generations=0", f"out={tmp_path / name}")
        assert any(key.startswith("jit__episodes") for key in kept) == compiles


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        (b"fma.rn.f32", b"add.rn.f32", "its kernel gives .* where XLA gives"),
        (b"%ctaid.x", b"0", "equal episodes in different threads differ"),
    ],
)
def test_the_cuda_engine_refuses_wrong_kernels(train, tmp_path, monkeypatch, right, wrong, message):
    def miscompiled(task):
        return cuda_engine.cached_ptx(task).replace(right, wrong.rjust(len(right)))

    monkeypatch.setattr("refqd_mpi.job.start.cached_ptx", miscompiled)
    for _ in range(2):
        with pytest.raises(Refusal, match=f"{message}.*; use engine=xla"):
            train(*sized("ME", 9), "engine=cuda", "generations=1", f"out={tmp_path}")
    assert not list(tmp_path.rglob("*.npz"))


@pytest.mark.slow
@pytest.mark.hasty
def test_the_cuda_engine_is_checked_once_for_each_driver(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("REFQD_MPI_CACHE", str(tmp_path / "cache"))
    with mock.patch.object(cuda_engine, "check_kernels", wraps=cuda_engine.check_kernels) as check:
        for number, (driver, checks) in enumerate([(13000, 1), (13000, 1), (13020, 2)]):
            os.environ["DRIVER_VERSION"] = str(driver)
            train(*sized("ME", 9), "engine=cuda", "generations=0", f"out={tmp_path / str(number)}")
            assert check.call_count == checks
    assert "note: engine=cuda is experimental" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.hasty
def test_the_library_plays_on_a_gpu_and_a_cpu_takes_a_gpus_run(command, tmp_path, monkeypatch):
    local_devices, task = jax.local_devices, "tests.support.measuring:glider"
    monkeypatch.setattr(
        jax,
        "local_devices",
        lambda backend=None: [gpu.device()] if backend == "gpu" else local_devices(backend=backend),
    )
    words = {"framework.n_centroids": 9, "network.mlp_hidden_layer_sizes": [4], "generations": 1}
    run = refqd_mpi.train(task, emitter="ME", engine="cuda", out=tmp_path, settings=words)
    filled = np.isfinite(run.archive["fitnesses"])
    for device in ("gpu", "cpu"):
        before = gpu.counter("launches").value
        with run.evaluator(device=device) as evaluate:
            found = evaluate(run.archive["genotypes"][filled]).fitness
        np.testing.assert_allclose(found, run.archive["fitnesses"][filled], rtol=1e-5)
        assert (gpu.counter("launches").value > before) == (device == "gpu")
    command("render", tmp_path, f"out={tmp_path / 'best.gif'}")
    assert (tmp_path / "best.gif").exists()
    with pytest.raises(ValueError, match="engine=simd runs on CPUs"):
        refqd_mpi.Evaluator("hopper_uni", settings=["engine=simd"], device="gpu")


@pytest.mark.slow
@pytest.mark.hasty
def test_the_ga_steps_with_the_cuda_engine(train, tmp_path):
    words = ["framework=GA", "task=toy", "framework.population_size=8", "generations=2"]
    for engine in ("cuda", "simd"):
        train(*words, f"engine={engine}", f"out={tmp_path / engine}")
    ours, theirs = (column(tmp_path / name, "fitnesses_mean")[1:] for name in ("cuda", "simd"))
    assert len(ours) == 2 and ours.tolist() == pytest.approx(theirs.tolist(), rel=1e-5)
