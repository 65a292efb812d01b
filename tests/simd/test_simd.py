"""The compiler, against JAX itself."""

import platform
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from refqd_mpi.simd import Kernel, Processor, Unsupported, compile_function, dense
from refqd_mpi.simd.handler import Header, read_header, write_handler
from refqd_mpi.simd.rules import NETWORK_RULES

pytestmark = pytest.mark.hasty  # It changes the references, and no kernel.

BATCH = 19  # More than one vector, and a multiple of none.


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, BATCH)).astype(np.float32)


def assert_like_jax(function, *batches, tolerance=1e-5, processor=None):
    kernel = compile_function(function, [batch[..., 0] for batch in batches], processor)
    got = jax.jit(Kernel.from_bytes(kernel.to_bytes()))(*batches)
    expected = jax.tree.leaves(jax.jit(jax.vmap(function, -1, -1))(*batches))
    assert [(x.shape, x.dtype) for x in got] == [(x.shape, x.dtype) for x in expected]
    for ours, theirs in zip(got, expected, strict=True):
        if ours.dtype == np.float32:
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(ours, theirs)


def index(x):
    """An index that depends on the data, and is sometimes out of range on either side."""
    return (3 * x).astype(int)


def countdown(x):
    def halve(carry):
        return carry[0] / 2, carry[1] + 1

    return lax.while_loop(lambda carry: jnp.abs(carry[0]).sum() > 0.3, halve, (x, 0))


def nested_loops(x):
    def outer(i, carry):
        a, b = carry
        inner = lax.fori_loop(0, 3, lambda _, c: 0.5 * c + b * x[0, 0], a)
        return b, inner + x[i]  # The carries swap, and the counter indexes.

    return lax.fori_loop(0, 3, outer, (x[0], jnp.ones(4)))


def endless_where_it_does_not_count(x):
    def steps_to_one(step):
        return lax.while_loop(lambda y: y < 1, lambda y: y + step, 0.0)

    def outer(carry):
        return carry[0] - 0.25, carry[1] + steps_to_one(carry[0])

    start = jnp.round(2 * x[0, 0]) / 4
    return (
        lax.while_loop(lambda carry: carry[0] > 0, outer, (start, 0.0))[1],
        lax.cond(start > 0, steps_to_one, jnp.zeros_like, start),
    )


ON_MATRICES = {
    "movement": lambda x: (
        x.T[::-1, ::2],
        jnp.pad(x, ((1, 0), (0, 2)), constant_values=7),
        jnp.tile(x, (2, 1)),
        jnp.split(x, 2, axis=1),
        jnp.stack(list(x), 1),
        lax.reshape(x, (6, 2), (1, 0)),
        jnp.roll(x, 1, 1),
        x[:0].sum(0),
    ),
    "reductions": lambda x: (
        x.sum(),
        x.prod(0),
        x.max(1),
        x.min(),
        (x > 0).any(0),
        (x > -1).all(),
        x.round().argmax(1),
        x.round().argmin(0),
        jnp.cumsum(x, 1),
        lax.cummax(x, 0, reverse=True),
    ),
    "products": lambda x: (
        x @ x.T,
        jnp.einsum("ij,ik->ikj", x, x),
        jnp.cross(x[:, 0], x[:, 1]),
        np.eye(3, dtype=np.float32) @ x,
    ),
    "constant indices": lambda x: (
        x[np.array([2, 0, 2]), 1:3],
        jnp.take(x, np.array([1, 9]), axis=1, fill_value=5.0),
        x.at[np.array([0, 0, 7])].add(x),
        x.at[1, np.array([3, 1])].set(x[0, :2]),
        x.at[:, 0].max(x[:, 1]),
        jax.ops.segment_sum(x, np.array([1, -1, 1]), 2),
    ),
    "data-dependent indices": lambda x: (
        x[index(x[0, 0])],
        x[index(x[0, :2]), index(x[1, :2])],
        jnp.take(x, index(x[2]), axis=1, fill_value=5.0),
        jnp.take_along_axis(x, x.argmax(1)[:, None], 1),
        lax.dynamic_slice(x, (index(x[0, 0]), index(x[0, 1])), (2, 2)),
        lax.dynamic_update_slice(x, x[:1, :2], (index(x[0, 0]), index(x[0, 1]))),
        x.at[index(x[0, :3])].add(x),
        x.at[index(x[0, 0])].set(9.0, mode="clip"),
        x.at[index(x[1, 1]), 2].mul(3.0),
    ),
    "branches": lambda x: (
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lax.switch(index(x[0, 1]), [jnp.abs, jnp.negative, jnp.square], x),
        jax.nn.relu(x),
        jax.checkpoint(jnp.tanh)(x),
    ),
    "scans": lambda x: (
        lax.scan(lambda c, row: (c + row, c * row), jnp.ones(4), x),
        lax.scan(lambda c, row: (c * 0.5 + row, c), jnp.ones(4), x, reverse=True),
        lax.scan(lambda c, _: (c + 1, None), x, length=0)[0],
    ),
    "table and bytes": lambda x: (
        jnp.arange(40.0)[index(9 * x)],
        (index(x).astype(jnp.int8) * 50 + (90 * x).astype(jnp.int8)).astype(jnp.uint16),
    ),
    "while": countdown,
    "nested loops": nested_loops,
    "while in a loop": lambda x: lax.fori_loop(0, 2, lambda _, y: 9 * countdown(y)[0] + x, x),
    "gradient": jax.grad(lambda x: jnp.tanh(x @ x.T).sum()),
    "any primitive on constants": lambda x: x * lax.lgamma(jnp.array([3.0, 1, 2, 0.5])),
    "untouched and constant outputs": lambda x: (x, jnp.ones(2), jnp.array(True)),
}


@pytest.mark.parametrize("name", ON_MATRICES)
def test_functions_of_a_matrix(name):
    assert_like_jax(ON_MATRICES[name], normal(3, 4))


def test_a_loop_ends_although_finished_lanes_would_never_leave_it():
    """`vmap` itself would hang here, so the reference takes one call at a time."""
    batch, function = normal(3, 4), jax.jit(endless_where_it_does_not_count)
    got = compile_function(function, [batch[..., 0]])(batch)
    np.testing.assert_allclose(np.transpose(got), [function(batch[..., i]) for i in range(BATCH)])


SPECIAL = np.float32([0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 1e-8, 1e10, -1e10, np.inf, -np.inf, np.nan])


def pairs(values):
    return [grid.ravel() for grid in np.meshgrid(values, values)]


def test_special_floats():
    def function(a, b):
        return (
            *(f(a, b) for f in (jnp.maximum, jnp.minimum, jnp.arctan2, lax.div, lax.rem)),
            *(f(a, b) for f in (lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne)),
            *(
                f(a)
                for f in (jnp.arccos, jnp.arcsin, jnp.arctan, jnp.sign, jnp.isfinite, lax.rsqrt)
            ),
            *(f(a) for f in (jnp.round, lax.round, jnp.floor, jnp.ceil, lax.erf_inv, lax.logistic)),
            *(a.astype(kind) for kind in (jnp.int32, jnp.uint32, bool)),
            jnp.clip(a, -1, 2),
            jnp.stack([a, b]).argmax(),
            a**-2,
            jnp.arctan2(0.0 - a, b),
        )

    assert_like_jax(function, *pairs(SPECIAL))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
def test_special_integers_at_run_time_and_as_constants(dtype):
    def function(a, b):
        shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        others = (lax.div, lax.rem, lax.mul, lax.max, lax.lt, lax.bitwise_xor, jnp.floor_divide)
        return *(f(a, b) for f in (*shifts, *others)), -a, ~a, abs(a), a.astype(float), jnp.sign(a)

    a, b = pairs(np.array([0, 1, -1, 5, -7, 31, 32, 40, 2**31 - 1, -(2**31)]).astype(dtype))
    assert_like_jax(function, a, b)
    folded = compile_function(lambda _: function(jnp.asarray(a), jnp.asarray(b)), [a[0]])
    for ours, theirs in zip(folded(a[:1]), jax.jit(function)(a, b), strict=True):
        np.testing.assert_array_equal(ours[:, 0], theirs)


def test_polynomials_are_accurate_to_single_precision():
    def function(y, x):
        return jnp.arctan2(y, x), jnp.arccos(x), jnp.arcsin(x)

    angles = np.linspace(-np.pi, np.pi, 20_001)[1:-1]
    y, x = np.sin(angles).astype(np.float32), np.cos(angles).astype(np.float32)
    got = compile_function(function, [y[0], x[0]])(y, x)
    y, x = y.astype(float), x.astype(float)
    np.testing.assert_allclose(got, [np.arctan2(y, x), np.arccos(x), np.arcsin(x)], atol=6e-7)


def test_tanh_is_accurate_from_tiny_to_huge_and_never_passes_one():
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 4001), np.linspace(0, 10, 20_001), [np.inf]])
    x = np.float32([*sizes, *-sizes, np.nan])
    (got,) = compile_function(jnp.tanh, [x[0]])(x)
    np.testing.assert_allclose(got, np.tanh(x.astype(float)), rtol=6e-7)
    assert np.nanmax(np.abs(got)) == 1


@pytest.mark.parametrize("name", ["expm1", "log1p"])
def test_the_formulas_for_activations_are_accurate_from_tiny_to_huge(name):
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 4001), np.linspace(0, 5, 5001), [np.inf]])
    x = np.float32([*sizes, *-sizes, np.nan])
    (got,) = compile_function(getattr(jnp, name), [x[0]], exact=True, rules=NETWORK_RULES)(x)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got, np.float32(getattr(np, name)(x.astype(float))), rtol=6e-7)


def test_random_numbers_are_jaxs():
    def function(words):
        key, other = jax.random.split(jax.random.wrap_key_data(words))
        walked = lax.fori_loop(0, 3, lambda i, k: jax.random.fold_in(k, i), other)
        return (
            jax.random.bits(key, (3,)),
            jax.random.normal(walked, (2, 2)),
            jax.random.randint(jax.random.key(words[0].astype(int)), (2,), 0, 9),
            jax.random.uniform(lax.cond(words[0] % 2 == 0, lambda: key, lambda: jax.random.key(4))),
        )

    assert_like_jax(function, normal(2).view(np.uint32))


def random_function(seed):
    """A random program on (3, 3) matrices. Each step is continuous, so errors stay small."""
    rng = random.Random(seed)
    sparse = np.float32([[rng.choice([0, 0, 1, -1, 0.3]) for _ in range(3)] for _ in range(3)])
    order = np.array([rng.randrange(3) for _ in range(3)])
    steps = [
        jnp.add,
        jnp.subtract,
        jnp.maximum,
        jnp.minimum,
        jnp.cross,
        lambda a, b: jnp.tanh(a * b),
        lambda a, b: a @ b / 3,
        lambda a, b: a / (1 + b**2),
        lambda a, b: jnp.arctan2(a, 1 + jnp.abs(b)),
        lambda a, b: jnp.arccos(0.9 * jnp.sin(a)) - jnp.cos(b),
        lambda a, b: jnp.log1p(jnp.exp(-jnp.abs(a))) + jnp.sqrt(1 + b * b),
        lambda a, b: (1 + jnp.abs(a)) ** jax.nn.sigmoid(b),
        lambda a, b: jnp.where(a > b, a - b, 0.5 * (b - a)),
        lambda a, b: a[order].T + b.mean(0),
        lambda a, b: a.at[order].add(b),
        lambda a, b: jnp.concatenate([a[:1], jnp.cumsum(b, 0)[1:]]),
        lambda a, b: jnp.clip(a, -1, 1) * b.max(1, keepdims=True),
        lambda a, b: lax.fori_loop(0, 3, lambda _, c: 0.5 * c + jnp.tanh(b), a),
    ]
    program = [(rng.choice(steps), rng.randrange(n), rng.randrange(n)) for n in range(3, 13)]

    def function(x, y):
        values = [x, y, jnp.asarray(sparse)]
        for step, first, second in program:
            values.append(step(values[first], values[second]))
        return values[3:]

    return function


@pytest.mark.parametrize("seed", range(25))
def test_random_functions(seed):
    assert_like_jax(random_function(seed), normal(3, 3), normal(3, 3, seed=1), tolerance=1e-4)


def test_a_loop_stays_a_loop():
    def size(count):
        def function(x):
            return lax.fori_loop(0, count, lambda _, y: y * y[::-1] + 0.1, x)

        return len(compile_function(function, [np.zeros(8, np.float32)]).code)

    assert size(1000) < 1.1 * size(2)


def test_products_with_constant_zeros_cost_nothing():
    def size(matrix):
        return len(compile_function(lambda x: matrix @ x, [np.zeros(20, np.float32)]).code)

    assert size(np.eye(20, dtype=np.float32)) < size(normal(20, 20)[..., 0]) / 2


def test_a_call_depends_neither_on_its_lane_nor_on_its_neighbours():
    batch = normal(3, 4)
    kernel = compile_function(nested_loops, [batch[..., 0]])
    spoiled = batch[..., ::-1].copy()
    spoiled[..., 1:] = np.nan
    for together, alone in zip(kernel(batch), kernel(spoiled), strict=True):
        np.testing.assert_array_equal(together[..., -1], alone[..., 0])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize(
    ("name", "features", "lanes"), [("haswell", "+avx,+avx2", 8), ("nehalem", "", 4)]
)
def test_narrower_processors(name, features, lanes):
    processor = Processor(Processor.host().triple, name, features)
    assert processor.lanes == lanes
    for function in map(ON_MATRICES.get, ("while", "reductions", "branches", "table and bytes")):
        assert_like_jax(function, normal(3, 4), processor=processor)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1), (11, 3), (7, 16), (40, 37)])
def test_a_dense_layer_equals_numpys(sizes, shared):
    x, kernel, bias = normal(sizes[0]), normal(*sizes, seed=1), normal(sizes[1], seed=2)
    weights = (kernel[..., 0], bias[..., 0]) if shared else (kernel, bias)
    if shared:
        kernel, bias = kernel[..., :1], bias[..., :1]
    expected = (x[:, None].astype(float) * kernel).sum(axis=0) + bias
    processors = [Processor.host()]
    if platform.machine() == "x86_64":
        processors.append(Processor(Processor.host().triple, "haswell", "+avx,+avx2"))
    for processor in processors:
        np.testing.assert_allclose(dense(x, *weights, processor), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jnp.i0(x), r"^jax\.numpy\.i0 \(.*test_simd\.py, line \d+\)$"),
        (lambda x: jnp.linalg.eigh(x.reshape(2, 2)), r"^jax\.numpy\.linalg\.eigh "),
        (lambda x: jax.scipy.special.gammaln(x), r"^jax\.scipy\.special\.gammaln "),
        (lambda x: lax.cond(x[0] > 0, lambda: lax.digamma(x), lambda: x), r"^jax\.lax\.digamma "),
        (lambda x: jax.random.gamma(jax.random.key(0), x), r"^jax\.random\.gamma "),
        (lambda x: x.astype(jnp.float16).astype(float), "float16"),
        (lambda x: jax.debug.print("{}", x) or x, r"^jax\.debug\.print "),
        (lambda x: jnp.zeros(10**6) + x[0], "more than 800,000"),
        (lambda x: jnp.zeros(10**9)[index(x[0])], "more than 5,000,000"),
        (lambda x: (jnp.arange(5000.0) * x[1])[index(x[0])], "more than 1,024"),
        (lambda x: x.at[0].apply(jnp.sin), r"\.at\[\]\.apply"),
    ],
)
def test_what_is_unsupported_is_named(function, named):
    with pytest.raises(Unsupported, match=named):
        compile_function(function, [np.zeros(4, np.float32)])


def test_compiling_gives_up_after_its_time(monkeypatch):
    monkeypatch.setattr("refqd_mpi.simd.interpreter.MAX_SECONDS", -1)
    with pytest.raises(Unsupported, match="seconds to compile"):
        compile_function(jnp.sum, [np.zeros(4, np.float32)])


def test_a_kernel_refuses_other_shapes():
    kernel = compile_function(jnp.sum, [np.zeros(4, np.float32)])
    with pytest.raises(ValueError, match="the kernel takes"):
        kernel(normal(3))


def test_the_handler_follows_the_header():
    text = read_header()
    grown = text.replace("struct XLA_FFI_Buffer {", "struct XLA_FFI_Buffer {\n int64_t added;")
    assert Header(text).offset("Buffer", "data") == 24  # size_t, pointer, padded enum
    assert Header(grown).offset("Buffer", "data") == 32
    for old, new in (("API_MAJOR 0", "API_MAJOR 1"), ("void** rets", "void** results")):
        with pytest.raises(Unsupported, match="foreign function interface"):
            write_handler(Header(text.replace(old, new)), 1, 1)
