"""A user's task on both engines: no step that is not due, and XLA's answer or else XLA."""

import contextlib
import functools
import json
import sys

import jax
import numpy as np
import pytest

from refqd_mpi.policies.agent import PolicyAgent
from refqd_mpi.policies.control import MLPSettings
from refqd_mpi.rollout import engines, kernel_check
from refqd_mpi.rollout.cuda_engine import CudaEngine, cached_ptx
from refqd_mpi.rollout.engines import SimdEngine, XlaEngine, cached_kernels
from refqd_mpi.rollout.factory import RolloutFactory
from refqd_mpi.rollout.stepper import AgentBatch, StepOptions
from refqd_mpi.simd import Unsupported, compile_function, kernel
from refqd_mpi.tasks.user_jax import UserJax, _load
from tests.support import gpu
from tests.support.awkward import HILLS, LENGTH
from tests.support.jobs import rows
from tests.support.requirements import needs

# No signal can interrupt machine code that loops for ever.
pytestmark = pytest.mark.timeout(300, method="thread")

POLICY = MLPSettings(name="", mlp_hidden_layer_sizes=(3,)).policy((1,), 2)
NO_TRUNK = np.zeros(0, np.float32)
ENGINES = {
    "simd": lambda task: SimdEngine(cached_kernels(task)),
    "xla": XlaEngine,
    "cuda": lambda task: CudaEngine(cached_ptx(task)),
}


@pytest.fixture(params=["simd", "xla", pytest.param("cuda", marks=needs("gcc"))])
def engine(request):
    with gpu.standing_in() if request.param == "cuda" else contextlib.nullcontext():
        yield request.param


def own(name):
    return UserJax(name=f"tests.support.awkward:{name}")


@functools.cache
def factory(name, engine):
    task = own(name)
    return RolloutFactory(task, ENGINES[engine](task), 21)


def heads(n):
    return np.stack([POLICY.head.init(np.random.default_rng(seed)) for seed in range(n)])


def play(rollout, keys, weights=None):
    weights = heads(len(keys)) if weights is None else weights
    return rollout.play(weights, {"trunk": NO_TRUNK}, False, np.uint32(keys))


@pytest.mark.parametrize("stops_early", [True, False])
def test_a_rollout_takes_no_step_that_is_not_due(engine, stops_early):
    rollout = factory("fuse", engine).rollout(POLICY, False, stops_early)
    for fuel in ([1], [99], [2, 99, 50, 60, 7], [99, *range(1, 100, 5)]):
        played = play(rollout, [[0, steps] for steps in fuel])
        assert played.fitness.tolist() == (3 * np.minimum(fuel, LENGTH)).tolist()
    assert play(rollout, [[1, 4], [0, 9]]).fitness.tolist() == [-np.inf, 27]
    broken = np.float32([[np.nan], [1]]) * heads(2)
    assert play(rollout, [[0, 4], [0, 9]], broken).fitness.tolist() == [-np.inf, 27]
    assert play(rollout, [[0, 4]], broken[:1]).fitness.tolist() == [-np.inf]


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_arena_takes_no_step_that_is_not_due(engine, goes_on):
    stepper = factory("fuse", engine).stepper(PolicyAgent(POLICY, False), StepOptions(70, goes_on))
    keys, weights = np.uint32([[0, 2], [0, 99], [1, 5], [0, 9], [0, 30]]), heads(5)
    weights[3] = np.nan
    trajectories = stepper.play(AgentBatch(NO_TRUNK, weights, keys))
    assert trajectories.finite.tolist() == [True, True, False, False, True]
    expected = [70, 70, 70] if goes_on else [2, LENGTH, 30]
    assert trajectories.steps[trajectories.finite].tolist() == expected
    assert trajectories.rewards[trajectories.finite].sum(axis=1).tolist() == [
        3 * steps for steps in expected
    ]


def test_no_loop_runs_in_a_branch_that_is_not_taken_or_in_a_loop_that_has_ended(engine):
    played = play(factory("fenced", engine).rollout(POLICY, False), [[0, n] for n in range(4)])
    # Strides of 1, 2, 3, 4 and 6 take 6, 3, 2, 2 and 1 rounds, and a fenced 0 counts as 100.
    terms = [[100, 0, 200, 0], [6, 6, 106, 9], [3, 9, 9, 5], [2, 11, 5, 3]]
    assert played.fitness.tolist() == list(map(sum, terms))


def test_a_state_may_hold_an_infinity_that_reaches_nothing_scored(engine):
    played = play(
        factory("distance", engine).rollout(POLICY, False), [[0, use] for use in range(5)]
    )
    assert played.fitness.tolist() == [2 * LENGTH, 0, -np.inf, -np.inf, -np.inf]


def test_a_state_may_hold_narrow_integers_that_index_a_large_table(engine):
    starts = np.array([0, 100, 250])
    played = play(factory("hills", engine).rollout(POLICY, False), [[0, n] for n in starts])
    times = np.arange(1, LENGTH + 1)
    across, along = (starts[:, None] + 7 * times) % 256, (-3 * times).astype(np.int8)
    assert played.fitness.tolist() == (HILLS[across, along] + along).sum(axis=1).tolist()


def test_a_users_kernel_keeps_the_sign_of_a_masked_value():
    played = play(factory("compass", "simd").rollout(POLICY, False), [[0, 0]])
    assert played.fitness[0] == pytest.approx(-np.pi)


def test_only_the_named_files_fold_products_with_zero():
    scope = {}
    exec(compile("def mask(x): return x * 0", "/brax/spring/pipeline.py", "exec"), scope)
    physics = functools.partial(jax.lax.fori_loop, 0, 2, lambda _, x: scope["mask"](x))
    x = np.float32([np.inf])
    compiled = compile_function(
        lambda x: (physics(x), x * 0), [x[0]], exact=True, except_in=engines._PHYSICS
    )
    np.testing.assert_array_equal(compiled(x), [[0], [np.nan]])


def test_a_step_that_jumps_with_the_last_bits_keeps_its_kernel():
    task, actions = own("touchy"), np.random.default_rng(0).uniform(-1, 1, (64, 2)).astype("f")
    ours, theirs = (
        jax.jit(engine.advance)(*jax.jit(engine.start)(np.zeros((64, 2), "u4")), actions)[0].reward
        for engine in (SimdEngine(cached_kernels(task)), XlaEngine(task))
    )
    assert np.mean(ours != theirs) > 0.1


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """An empty cache, and the list of the tasks that have been compiled since."""
    monkeypatch.setenv("REFQD_MPI_CACHE", str(tmp_path / "cache"))
    calls, original = [], engines.compile_kernels
    monkeypatch.setattr(engines, "compile_kernels", lambda t: calls.append(t) or original(t))
    return calls


def fold_zeros_everywhere(monkeypatch):
    monkeypatch.setattr(engines, "_PHYSICS", (".py",))


def test_a_wrong_kernel_is_caught_once_although_one_step_in_sixty_shows_it(compiles, monkeypatch):
    fold_zeros_everywhere(monkeypatch)
    for _ in range(2):
        with pytest.raises(
            Unsupported, match=r"gives 3\.14\d* where XLA gives -3\.14\d*, in the rew"
        ):
            cached_kernels(own("compass"))
        monkeypatch.delattr(kernel_check, "check", raising=False)
    assert len(compiles) == 1


def test_a_warm_start_neither_compiles_nor_checks(monkeypatch):
    kernels = cached_kernels(own("compass"))
    monkeypatch.delattr(engines, "Referee")
    assert cached_kernels(own("compass")) == kernels


def test_any_failure_of_the_compiler_is_named_and_not_kept(compiles, monkeypatch):
    monkeypatch.setattr(kernel.machine, "assemble", lambda *_: bytearray(2**62))
    for _ in range(2):
        with pytest.raises(Unsupported, match="its compiler fails with MemoryError"):
            cached_kernels(own("compass"))
    assert len(compiles) == 2


def test_a_failure_in_a_rule_names_the_users_line(monkeypatch):
    monkeypatch.setitem(kernel.RULES, "atan2", lambda *_: [][0])
    with pytest.raises(Unsupported, match=r"fails with IndexError.*awkward\.py, line \d+"):
        engines.compile_kernels(own("compass"))


BESSEL = """import jax.numpy as jnp
from tests.support.awkward import task
bessel = task(lambda key: 0, lambda t, a: (t, jnp.ones(1), jnp.i0(a[0]), False, a))
"""


def test_a_refusal_is_kept_until_its_line_may_have_moved(compiles, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for blank_lines, compiled in ((0, 1), (0, 1), (2, 2)):
        (tmp_path / "special.py").write_text("\n" * blank_lines + BESSEL)
        with pytest.raises(Unsupported) as refusal:
            cached_kernels(UserJax(name="special:bessel"))
        place = f"{tmp_path / 'special.py'}, line {3 + blank_lines}"
        assert (str(refusal.value), len(compiles)) == (f"jax.numpy.i0 ({place})", compiled)
        del sys.modules["special"]
        _load.cache_clear()


@pytest.mark.parametrize("engine", ["auto", "simd"])
def test_a_run_goes_on_under_its_old_command_whatever_becomes_of_its_kernel(
    train, tmp_path, capsys, monkeypatch, engine
):
    def go(generations):
        few = ["framework.n_centroids=4", "framework.n_init_cvt_samples=40"]
        words = ["task=tests.support.awkward:compass", "emitter=ME", "emitter.env_batch_size=4"]
        narrow = ["network.mlp_hidden_layer_sizes=[3]", f"engine={engine}", f"out={tmp_path}/run"]
        assert train(*words, *few, *narrow, f"generations={generations}") == 0
        runtime = json.loads((tmp_path / "run" / "runtime_env.json").read_text())
        return runtime["numerics"]["engine"]

    assert go(1) == "simd"
    with monkeypatch.context() as faulty:
        faulty.setenv("REFQD_MPI_CACHE", str(tmp_path / "cache"))
        fold_zeros_everywhere(faulty)
        assert go(2) == "xla"
    notes = capsys.readouterr().err
    assert "compass runs on engine=xla: simd does not support this step (its kernel" in notes
    assert "began on engine=simd and goes on with engine=xla" in notes
    assert go(3) == "xla"
    fitnesses = [float(row["max_fitness"]) for row in rows(tmp_path / "run")]
    assert fitnesses == pytest.approx([-np.pi] * 4)
