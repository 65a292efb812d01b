"""The CUDA target's own PTX, run on the CPU by a stand-in driver, through the real handler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refqd_mpi.common.cuda_driver import DriverError
from refqd_mpi.rollout.cuda_engine import CudaEngine, cached_ptx
from refqd_mpi.rollout.engines import SimdEngine, cached_kernels
from refqd_mpi.simd import Unsupported
from refqd_mpi.simd.cuda import CudaKernel, compile_for_cuda, libdevice, ptx
from tests.simd.test_simd_rules import CASES, assert_same, by_xla
from tests.support import gpu
from tests.support.jobs import UNOPTIMISED, configure
from tests.support.requirements import needs

pytestmark = needs("gcc")
WITH_LIBDEVICE = ("float32 pairs", "float32 beside constants", "int32 pairs")
ONE = np.float32(0)


@pytest.fixture(autouse=True)
def stand_in():
    with gpu.standing_in():
        yield
    gpu.counter("launch_status").value = 0


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CASES if name != "tables"])
def test_every_rule_gives_xlas_results(name):
    if name in WITH_LIBDEVICE and not libdevice.find_libdevice():
        pytest.skip("needs NVIDIA's libdevice, which .ci/gpu-compile installs")
    function, *batches = CASES[name]
    kernel = compile_for_cuda(function, [batch[..., 0] for batch in batches], exact=True)
    assert_same(jax.jit(kernel, compiler_options=UNOPTIMISED)(*batches), by_xla(name), batches)


def test_a_table_is_read_at_each_threads_own_position():
    table, positions = np.float32(np.arange(40_000) ** 1.5), np.int32([0, 7, 39_999, 10**6, -2])
    kernel = compile_for_cuda(lambda i: jnp.asarray(table)[i], [positions[0]])
    assert kernel(positions)[0].tolist() == table[[0, 7, -1, -1, -2]].tolist()


def test_angles_of_any_size_need_no_library(monkeypatch):
    monkeypatch.setattr(libdevice, "find_libdevice", lambda: None)
    sizes = [*np.linspace(0, 7, 501), *np.geomspace(1e4, 3.4e38, 5001), np.inf]
    x = np.float32([*sizes, *np.negative(sizes)])
    got = compile_for_cuda(lambda x: (jnp.sin(x), jnp.cos(x)), [ONE])(x)
    with np.errstate(invalid="ignore"):
        exact = [np.sin(x, dtype=float), np.cos(x, dtype=float)]
    np.testing.assert_allclose(got, exact, rtol=0, atol=3e-7)
    with pytest.raises(Unsupported, match="tan needs NVIDIA's libdevice; set CUDA_HOME"):
        compile_for_cuda(jnp.tan, [ONE])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hopper_uni", "mj_hopper_uni"])
def test_a_robots_reset_and_steps_are_those_of_the_simd_engine(catalog, name):
    """Both take each step from the same state, since contacts amplify the last bit."""
    task, rng = configure(catalog, f"task={name}", "emitter=ME")[0].task, np.random.default_rng(0)
    simd, cuda = SimdEngine(cached_kernels(task)), CudaEngine(cached_ptx(task))
    assert (len(cuda.advance_kernel.inputs), cuda.lanes) == (len(simd.advance_kernel.inputs), 1)

    def errors(ours, theirs):
        """Return each running episode's largest, of all that is scored or observed."""
        pairs = zip(ours[0], theirs[0], strict=True)
        each = [abs(np.float32(a) - np.float32(b)) / (1 + abs(np.float32(b))) for a, b in pairs]
        return np.column_stack(each).max(axis=1)[theirs[0].running].tolist()

    keys, steps = (
        rng.integers(0, 2**32, (37, 2), np.uint32),
        [jax.jit(x.advance) for x in (cuda, simd)],
    )
    episodes, found = jax.jit(simd.start)(keys), []
    assert max(errors(jax.jit(cuda.start)(keys), episodes)) < 1e-6
    before = gpu.counter("launches").value
    for _ in range(25):
        actions = rng.uniform(-0.3, 0.3, (37, task.spec.action_size)).astype(np.float32)
        # Its second step shows whether its first left the right state.
        ours, episodes = (step(*step(*episodes, actions), actions) for step in steps)
        found += errors(ours, episodes)
    assert gpu.counter("launches").value - before == 50
    assert len(found) > 400 and np.median(found) < 2e-5 and np.percentile(found, 99) < 1e-3


@pytest.mark.parametrize("batch", [1, 31, 32, 33, 1000])
def test_each_call_has_one_thread_and_may_overwrite_its_inputs(batch):
    kernel = compile_for_cuda(lambda x, y: (y + 1, x[::-1], x.sum()), [np.zeros(3, "f4")] * 2)
    x, y = np.arange(6 * batch, dtype=np.float32).reshape(2, 3, batch)
    twice = jax.jit(lambda x, y: kernel(*kernel(x, y)[:2]))
    for got, expected in zip(twice(x, y), (x[::-1] + 1, y[::-1] + 1, y.sum(0) + 3), strict=True):
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("status", "message"),
    [(701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"), (12345, "cuLaunchKernel failed")],
)
def test_a_launch_that_fails_is_an_error_with_the_drivers_reason(status, message):
    kernel = compile_for_cuda(lambda x: x + 1, [ONE])
    gpu.counter("launch_status").value = status
    with pytest.raises(Exception, match=f"INTERNAL: {message}"):
        kernel(np.ones(3, np.float32))[0].block_until_ready()


def test_code_that_the_driver_refuses_is_an_error():
    signature = (((), "float32"),)
    kernel = CudaKernel(b".entry kernel() {\nnonsense.u32 %r1;\n}\n", 1, signature, signature)
    with pytest.raises(DriverError, match="cuLibraryLoadData gave 218"):
        kernel(np.ones(3, np.float32))


def test_a_kernel_past_a_limit_is_refused(monkeypatch):
    with pytest.raises(Unsupported, match="more than 511 arrays"):
        compile_for_cuda(lambda *arrays: arrays, [ONE] * 256)
    monkeypatch.setattr(ptx, "_MOST_NODES", 1000)
    with pytest.raises(Unsupported, match="more than 1,000 operations"):
        compile_for_cuda(lambda x: x * x, [np.zeros(501, np.float32)])
