"""Every rule of the compiler against XLA, on edge values, as a user's task is compiled."""

import ctypes
import functools
import struct
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core
from jax.extend.random import threefry_2x32

from refqd_mpi.rollout.loop_guard import guard_loops
from refqd_mpi.simd import Processor, compile_function, machine
from refqd_mpi.simd.codegen import ENTRY, write_kernel
from refqd_mpi.simd.graph import Graph, Node
from refqd_mpi.simd.interpreter import Interpreter
from refqd_mpi.simd.rules import RULES
from refqd_mpi.simd.table import Table
from tests.support.jobs import UNOPTIMISED

CALLS = 300
"""From 4,096 elements on, XLA leaves `max` and `min` to a library that may drop a NaN."""
RNG = np.random.default_rng(0)
INTEGERS = np.array([0, 1, -1, 2, 3, 5, -7, 31, 32, 40, 2**24 + 1, 2**31 - 1, -(2**31), 1 - 2**31])
SIZES = [0, 1, 0.5, 2, 2.5, 3.5, 0.49999997, 1e-8, 1e-30, 89, 2**23 + 1, 2**31, 2**32, 3e38, np.inf]
EDGES = {
    "float32": np.float32([*SIZES, *-np.float32(SIZES), np.nan, *RNG.normal(0, 3, 9)]),
    "int32": INTEGERS.astype(np.int32),
    "uint32": INTEGERS.astype(np.uint32),
    "bool": np.array([False, True]),
    "int8": np.int8([0, 1, -1, 2, 3, 7, 8, -7, 100, 127, -127, -128]),
    "uint16": np.uint16([0, 1, 2, 3, 15, 16, 255, 256, 2**15 - 1, 2**15, 2**16 - 2, 2**16 - 1]),
}
WIDE = ("float32", "int32", "uint32", "bool")
FOLDED = {
    "float32": np.float32([0, -0.0, 1, -1, 3, -0.5, np.inf, -np.inf, np.nan]),
    **{dtype: EDGES[dtype][[0, 1, 2, 4, 8, 12]] for dtype in ("int32", "uint32")},
    "bool": EDGES["bool"],
    "int8": np.int8([0, -1, 8, -128]),
    "uint16": np.uint16([1, 16, 2**16 - 1]),
}
"""Constants, which the compiler folds."""


def named(names, module=lax):
    return {name: getattr(module, name) for name in names.split()}


def to(dtype):
    return lambda x: x.astype(dtype)


ANY_UNARY = {f"to {dtype}": to(dtype) for dtype in (*EDGES, "uint8", "int16")}
NUMBER_UNARY = {
    **ANY_UNARY,
    **named("neg sign square"),
    "abs": jnp.abs,
    **named("one_minus_square" * hasattr(lax, "one_minus_square")),
    **{f"power {n}": partial(lax.integer_pow, y=n) for n in (0, 1, 2, 3, 6)},
    "view": lambda x: lax.bitcast_convert_type(jnp.where(x == x, x, 1), f"u{x.itemsize}"),
}
UNARY = {
    "float32": {
        **NUMBER_UNARY,
        **named("sqrt rsqrt cbrt floor ceil round is_finite exp exp2 expm1 log log1p logistic"),
        **named("sin cos tan sinh cosh tanh asin acos atan erf erfc erf_inv"),
        "rint": jnp.round,
        "power -3": partial(lax.integer_pow, y=-3),
        "constant powers": lambda x: [x**power for power in (0.0, 1.0, 2.0, 3.0, -2.0, 0.5, -1.5)],
        "relu": jax.nn.relu,
        "plus 0": lambda x: (x + 0, 0 + x, x - 0, 0 - x, x * 0, 0 / x),
    },
    "int32": {**NUMBER_UNARY, "not": jnp.invert, "exponent": lambda n: lax.pow(-1.5, n % 7 - 3)},
    "uint32": {**NUMBER_UNARY, "not": jnp.invert, "as float": lambda x: (x >> 9 << 23).view("f")},
    **{dtype: {**NUMBER_UNARY, "not": jnp.invert} for dtype in ("int8", "uint16")},
    "bool": {**ANY_UNARY, "not": jnp.invert},
}


def total_order(primitive):
    """The sign of a NaN is nowhere defined, so it is cleared."""
    return lambda *xs: primitive.bind(*(jnp.where(x == x, x, jnp.abs(x)) for x in xs))


ANY_BINARY = {
    **named("max min lt le gt ge eq ne"),
    **{p.name: total_order(p) for p in (lax.lt_to_p, lax.le_to_p, lax.eq_to_p)},
    "where": lambda a, b: jnp.where(a > b, b, a),
}
NUMBER_BINARY = {
    **ANY_BINARY,
    **named("add sub mul div rem"),
    "clamp": lambda a, b: (lax.clamp(a, b, jnp.ones_like(b)), lax.clamp(jnp.zeros_like(b), a, b)),
}
BITWISE = named("bitwise_and bitwise_or bitwise_xor")
INTEGER_BINARY = {
    **NUMBER_BINARY,
    **BITWISE,
    **named("shift_left shift_right_logical shift_right_arithmetic"),
    **named("floor_divide mod", jnp),
}
BINARY = {
    "float32": {**NUMBER_BINARY, **named("pow atan2")},
    **dict.fromkeys(("int32", "uint32", "int8", "uint16"), INTEGER_BINARY),
    "bool": {**ANY_BINARY, **BITWISE},
}


def elementwise(a, b):
    unary, binary = UNARY[a.dtype.name], BINARY[a.dtype.name]
    return {name: f(a) for name, f in unary.items()} | {name: f(a, b) for name, f in binary.items()}


def beside_constants(x):
    constants = FOLDED[x.dtype.name]
    x = jnp.full(len(constants), x)
    a, b = jnp.concatenate([constants, x]), jnp.concatenate([x, constants])
    return {name: f(a, b) for name, f in BINARY[x.dtype.name].items()}


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(EDGES[dtype], EDGES[dtype])]


def matrices(dtype, seed=0):
    """(3, 4, CALLS) values whose sums and products are exact in any order, and often zero."""
    rng, shape = np.random.default_rng(seed), (3, 4, CALLS)
    if dtype != "float32":
        return rng.choice(EDGES[dtype], shape)
    values = rng.choice(np.float32([0, -0.0, 1, -1, 2, -0.5]), shape)
    values[..., :80] = rng.choice(np.float32([0, -0.0, -0.0, -0.0]), (3, 4, 80))
    odd = (rng.random(shape) < 0.15) & (np.arange(CALLS) >= 200)
    return np.where(odd, rng.choice(np.float32([np.inf, -np.inf, np.nan]), shape), values)


def reductions(x, y):
    mask = np.array([[0, 1, 0, 0], [0, 0, 0, 0], [1, 1, 0, 1]], x.dtype)
    results = {
        name: [f(x, axis=0), f(x), f(x[:1], axis=0)]
        for name, f in named("sum prod max min any all argmax argmin", jnp).items()
    }
    for name in ("max", "min") * (x.dtype == jnp.float32):
        # Whether XLA takes 0 or -0 from a run with both depends on the axis and the batch.
        results[name] = [jnp.where(extreme == 0, 0, extreme) for extreme in results[name]]
    results["empty"] = [x[:0].sum(0), x[:0].prod(0), x[:0].T @ y[:0]]
    results["dot"] = [x @ y.T, x[:, :1] @ y[:1], mask @ x.T, jnp.einsum("ij,ij->i", x, y)]
    results["mixed dot"] = lax.dot(x[0] > y[0], y[1] > x[1], preferred_element_type=jnp.float32)
    if x.dtype != bool:
        results |= {
            name: [f(x, 1), f(x, 0, reverse=True), f(x[:1], 0)]
            for name, f in named("cumsum cumprod cummax cummin").items()
        }
    if x.dtype != jnp.float32:
        results["bits"] = [f(x, (1,)) for f in (lax.reduce_and, lax.reduce_or, lax.reduce_xor)]
    return results


def movement(x, y):
    return {
        "slice": x.T[::-1, ::2],
        "pad": lax.pad(x, y[0, 0], [(1, -1, 1), (-1, 2, 0)]),
        "tile": lax.tile(x, (2, 1)),
        "split": jnp.split(x, 2, axis=1),
        "stack": jnp.stack(jnp.unstack(x), 1),
        "concatenate": jnp.concatenate([x, y[:0], y], 0),
        "reshape": [lax.reshape(x, (6, 2), (1, 0)), x[:1].squeeze(0)],
        "broadcast": lax.broadcast_in_dim(x[:, :1], (3, 2, 5), (0, 2)),
        "identity": [
            f(x) for f in (jnp.copy, jax.device_put, lax.optimization_barrier, lax.stop_gradient)
        ],
    }


def indexing(x, y, i):
    """`i` has four indices, in range or far outside it."""
    rows = lax.GatherDimensionNumbers((1,), (), (0,))
    windows = lax.ScatterDimensionNumbers((1,), (), (0,))
    results = {
        "item": [x[i[0]], x[i[0], i[1]], x[i[:2], i[2:]], x[:, i[3]]],
        "slice": lax.dynamic_slice(x, i[:2], (2, 2)),
        "update": lax.dynamic_update_slice(x, y[:1, :2], i[2:]),
        "constant": x[np.array([1, -1, 7, -(2**31)]).astype(i.dtype)],
    }
    updates = "set add max min multiply subtract"
    for mode in ("clip", "fill", None):
        results[f"take {mode}"] = [x.at[i].get(mode=mode), jnp.take(x, i[0], 1, mode=mode)]
        results[f"gather {mode}"] = lax.gather(x[0], i[:, None], rows, (2,), mode=mode)
        results[f"scatter {mode}"] = lax.scatter_max(
            x[0], i[:3, None], y[:, :2], windows, mode=mode
        )
        for name in updates.split():
            results[f"{name} {mode}"] = getattr(x[0].at[i[:3]], name)(y[0, :3], mode=mode)
    results["batched"] = jax.vmap(lambda row, k, new: row.at[k].set(new)[k - 1])(x, i[:3], y[:, 0])
    return results


def indices(dtype):
    choices = np.array([*range(-5, 6), *range(4), 2**31 - 1, -(2**31), 1 - 2**31]).astype(dtype)
    return np.random.default_rng(0).choice(choices, (4, CALLS))


def sorting(x, y):
    """`x` and `y` are full of ties."""
    flat, flags = x.ravel(), y > 0
    return {
        "sort": [jnp.sort(x, 0), jnp.sort(x, 1, descending=True), jnp.sort(x[:1], 0)],
        "lengths": [jnp.argsort(flat[:n]) for n in (0, 2, 5, 7, 12)],
        "keys": lax.sort((flags, x, y), num_keys=2),
        "integers": lax.sort((y, y.astype(jnp.uint8), x), 0),
        "top": [lax.top_k(flat, k) for k in (0, 1, 3, 12)],
        "top of others": [lax.top_k(z, 2, axis=0) for z in (x, y, y.astype(jnp.uint32))],
        "constants": [lax.top_k(jnp.array([3.0, 1, 3]), 2), jnp.argsort(x[0].at[1:].set(0.5))],
        "searchsorted": [
            jnp.searchsorted(jnp.sort(x[0]), x[1, :2], side, method=method)
            for method in ("scan", "scan_unrolled", "sort", "compare_all")
            for side in ("left", "right")
        ],
    }


def factoring(x, y):
    """Many of these matrices are singular, and their pivots tie. LAPACK's zeros have any sign."""
    results = [lax.linalg.lu(z) for z in (x, y.T, y.reshape(3, 2, 2))]
    order = lax.linalg.lu_pivots_to_permutation(results[0][1], 4)
    return jax.tree.map(lambda z: jnp.where(z == 0, 0, z), results), order


def solving(x):
    """Each matrix is far from singular, and has its pivots in other rows."""
    order = jnp.argsort(x[0])
    a, b = (x / 8 + 4 * jnp.eye(4))[order], x[1:3].T
    results = {
        "solve": [jnp.linalg.solve(a, b), jnp.linalg.solve(a, b[:, 0]), jnp.linalg.inv(a)],
        "transposed": jax.scipy.linalg.lu_solve(jax.scipy.linalg.lu_factor(a), b, trans=1),
        "gradient": jax.grad(lambda b: jnp.linalg.solve(a, b).sum())(b),
        "singular": jnp.linalg.det(a.at[:, 1].set(0)),
    }
    # Results near 0 have no relative accuracy.
    return jax.tree.map(lambda z: z + 4, results) | {"det": jnp.linalg.det(a)}


HEIGHTS = RNG.normal(size=(512, 512)).astype(np.float32)
TILES = RNG.integers(-128, 128, (3, 130, 50), np.int8)
ROWS = np.float32([[0, n, -0.0, np.nan if n % 7 else np.inf] for n in range(20)])


def look_ups(i):
    """`i` has four indices, in range or far outside it."""
    heights, tiles, rows = map(jnp.asarray, (HEIGHTS, TILES, ROWS))
    far, line = 101 * i, jnp.linspace(-1, 1, 20_000)
    results = {
        "item": [heights[far[0], far[1]], heights[7, far[2]], rows[5 * i[0]], rows[5 * i, 1]],
        "window": lax.dynamic_slice(heights, far[2:], (2, 3)),
        "unsigned": [heights[far[0].astype(t), 3] for t in (jnp.uint8, jnp.uint32)],
        "computed": [
            jnp.pad(2 * heights.T, 1)[far[0], far[1]],
            (tiles > 0)[i[0], far[1], 9 * i[2]],
        ],
        "batched": jax.vmap(lambda plane, k: plane[k, 3:5])(tiles, 30 * i[:3]),
        "in a loop": lax.fori_loop(
            0, i[0] % 3, lambda k, top: jnp.maximum(top, heights[k, far[1]]), 0.0
        ),
        "in a branch": lax.cond(i[0] > 0, lambda: heights[far[1], 3], lambda: heights[3, far[1]]),
        "interp": jnp.interp(i[:2] / 4.5, line, jnp.asarray(2 + HEIGHTS.ravel()[:20_000] / 10**4)),
        "as nodes": (tiles + i[0].astype(jnp.int8))[1, 5:7, 9],
    }
    for mode in ("clip", "fill"):
        results[mode] = [
            heights.at[far[:2], far[2:]].get(mode=mode),
            tiles.at[:, 30 * i[:2], 9 * i[2:]].get(mode=mode),
            jnp.take(rows.T, 5 * i.reshape(2, 2), 1, mode=mode),
        ]
    return results


@jax.custom_vjp
def doubled(x):
    return 2 * x


doubled.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))


def control(x, i):
    def count_up(start, limit):
        carry = (jnp.clip(start, -3, 3), jnp.zeros(2), jax.random.key(0))
        *counts, key = lax.while_loop(
            lambda c: c[0] < jnp.minimum(limit, 2),
            lambda c: (c[0] + 0.5, c[1] + jnp.array([1, c[0]]), jax.random.fold_in(c[2], 1)),
            carry,
        )
        return counts, jax.random.key_data(key)

    @jax.checkpoint
    def scanned(y):
        return lax.scan(lambda c, row: (c * row + c * jnp.abs(y[0]), c), y[0], y)[1].sum()

    finite = jnp.where(jnp.isfinite(x), x, 1)
    return {
        "cond": lax.cond(x[0, 0] > 0, jnp.negative, jnp.square, x),
        "switch": lax.switch(i[0], [jnp.abs, jnp.negative, jnp.square], x),
        "select": lax.select_n(i, x[0], x[1], x[2]),
        "scan": lax.scan(lambda c, row: (c + row, c * row), jnp.ones(4), x, reverse=True),
        "fori": lax.fori_loop(0, 3, lambda k, c: c * x[k], x[0]),
        "fori to a limit": lax.fori_loop(0, i[1] % 4, lambda k, c: c * x[k], x[0]),
        "while": count_up(x[0, 0], x[0, 1]),
        "while under vmap": jax.vmap(count_up)(x[0], x[1]),
        "while under two": jax.vmap(jax.vmap(count_up))(x[:2, :3], x[1:, 1:]),
        "calls": [jax.checkpoint(jnp.abs)(x), doubled(x), jax.nn.relu(x)],
        "gradient": jax.tree.map(jnp.abs, jax.value_and_grad(scanned)(finite)),
        "interp": jnp.interp(x[0] / 2, jnp.array([-0.75, -0.25, 0, 0.5]), finite[1]),
        "searchsorted": [jnp.searchsorted(jnp.arange(-1.0, 2), x[0], s) for s in ("left", "right")],
    }


def triangles(x, y):
    """Some of the matrices are not positive definite, and none is nearly singular."""
    x, y = (jnp.where(jnp.isfinite(z), z, 1)[:, :3] for z in (x, y))
    symmetric = jnp.stack([x @ x.T + jnp.eye(3), y @ y.T - 0.3 * jnp.eye(3)])
    results = {"cholesky": jnp.round(lax.linalg.cholesky(symmetric) * 64) + 0.5}
    a = jnp.where(jnp.eye(3) > 0, 2, x)
    for flags in np.ndindex(2, 2, 2, 2):
        names = ("left_side", "lower", "transpose_a", "unit_diagonal")
        options = dict(zip(names, map(bool, flags), strict=True))
        b = y[:, :2] if options["left_side"] else y[:2]
        results[str(options)] = lax.linalg.triangular_solve(a, b, **options) + 0.3
    return results


def random_numbers(words):
    keys = jax.random.split(jax.random.wrap_key_data(words[:2]), 3)
    chosen = jax.random.clone(keys[words[2] % 4])
    return {
        "hash": threefry_2x32(words[:2], words[2:]),
        "seed": jax.random.key_data(jax.random.key(words[3].astype(int))),
        "bits": jax.random.bits(jax.random.fold_in(chosen, words[3]), (3,)),
        "choice": jax.random.key_data(keys[words[2:] % 3]),
        "weighted": [
            jax.random.choice(keys[0], 4, (2,), replace, (words % 5 + 1).astype(float))
            for replace in (True, False)
        ],
        "permutation": jax.random.permutation(keys[1], 5),
        "bytes": jax.random.randint(keys[2], (), -9, 9, jnp.int8),
    }


def other_types(x):
    """Constants may have types that no lane has."""
    half = jnp.float16([7.5, -1, 0.1, 0])
    folded = [half % 2, half / half[::-1], half.sum()]
    return {str(number): x + value.astype(float) for number, value in enumerate(folded)}


CASES = {
    **{f"{t} pairs": (elementwise, *pairs(t)) for t in EDGES},
    **{f"{t} beside constants": (beside_constants, EDGES[t]) for t in EDGES},
    **{f"reductions of {t}": (reductions, matrices(t), matrices(t, 1)) for t in WIDE},
    **{
        f"{t} at {index} indices": (indexing, matrices(t), matrices(t, 1), indices(index))
        for t, index in (("float32", "int32"), ("int32", "uint32"))
    },
    "tables": (look_ups, indices("int32")),
    "sorting": (sorting, matrices("float32"), matrices("int32")),
    "lu": (factoring, *(RNG.choice(np.float32([0, 1, -1]), (3, 4, CALLS)) for _ in "xy")),
    "solving": (solving, RNG.normal(size=(4, 4, CALLS)).astype(np.float32)),
    "movement": (movement, matrices("float32"), matrices("float32", 1)),
    "control": (control, matrices("float32"), indices("int32")),
    "triangles": (triangles, matrices("float32"), matrices("float32", 1)),
    "random numbers": (random_numbers, matrices("uint32")[0]),
    "other types": (other_types, matrices("float32")[0]),
}


@functools.cache
def by_xla(name):
    """Return each result's label and its values, with the calls last."""
    function, *batches = CASES[name]
    results = jax.jit(jax.vmap(function, -1, -1), compiler_options=UNOPTIMISED)(*batches)
    return {jax.tree_util.keystr(k): np.asarray(x) for k, x in jax.tree.leaves_with_path(results)}


def differences(ours, theirs):
    """Infinities, NaN and all signs must be the same, and other floats nearly."""
    if ours.dtype != np.float32:
        return ours != theirs
    close = np.isclose(ours, theirs, rtol=1e-5, atol=np.finfo("f").tiny, equal_nan=True)
    return ~close | ((np.signbit(ours) != np.signbit(theirs)) & ~np.isnan(ours))


def assert_same(results, expected, batches):
    faults = []
    for ours, (label, theirs) in zip(map(np.asarray, results), expected.items(), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
        for place in map(tuple, np.argwhere(differences(ours, theirs))[:3].tolist()):
            given = [batch[..., place[-1]].tolist() for batch in batches]
            values = f"{ours[place]!s}, and {theirs[place]!s} on XLA"
            faults.append(f"{label}{list(place[:-1])} of {given} is {values}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_xlas_results(name):
    function, *batches = CASES[name]
    kernel = compile_function(function, [batch[..., 0] for batch in batches], exact=True)
    assert_same(jax.jit(kernel, compiler_options=UNOPTIMISED)(*batches), by_xla(name), batches)


@pytest.mark.parametrize("dtype", EDGES)
def test_constants_fold_to_what_xla_computes(dtype):
    chosen = slice(None, None, 3 if dtype == "float32" else 1)
    a, b = (values[chosen] for values in pairs(dtype))
    interpreter, program = Interpreter(RULES, True, ()), jax.make_jaxpr(elementwise)(a, b)
    nodes = interpreter.run(program, *map(interpreter.constants, (a, b)))
    results = map(interpreter.known, nodes, (aval.dtype for aval in program.out_avals))
    expected = {label: values[chosen] for label, values in by_xla(f"{dtype} pairs").items()}
    assert_same(results, expected, (a, b))


def test_sines_and_cosines_are_accurate_at_any_size():
    turns = np.pi / 2 * np.arange(10_500)  # Here the results are tiny.
    sizes = [*np.linspace(0, 7, 50_001), *np.geomspace(1e-30, 3e38, 20_001), *turns]
    x = np.float32([*sizes, *np.negative(sizes)])
    kernel = compile_function(lambda x: (jnp.sin(x), jnp.cos(x)), [x[0]])
    got, exact = np.array(kernel(x)), np.array([np.sin(x, dtype=float), np.cos(x, dtype=float)])
    usual = abs(x) <= 2**14
    np.testing.assert_allclose(got, exact, rtol=0, atol=3e-7)
    np.testing.assert_allclose(got[:, usual], exact[:, usual], rtol=0, atol=1e-7)
    np.testing.assert_allclose(got[:, usual], exact[:, usual], rtol=3e-7, atol=1e-12)
    assert abs(got).max() == 1

    order = np.random.default_rng(0).permutation(len(x))  # Most then have a huge neighbour.
    np.testing.assert_array_equal(kernel(x[order]), got[:, order])


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("exp", [np.linspace(-87.3, 88.72, 50_001), np.linspace(-1, 1, 50_001)]),
        ("log", [np.geomspace(1.2e-38, 3.4e38, 50_001), np.linspace(0.5, 2, 50_001)]),
    ],
)
def test_exponentials_and_logarithms_are_accurate_over_the_whole_range(name, x):
    x = np.float32(x).ravel()
    (got,) = compile_function(getattr(jnp, name), [x[0]])(x)
    np.testing.assert_allclose(got, getattr(np, name)(x, dtype=float), rtol=1.5e-7)


def test_what_physics_needs_is_not_left_to_the_c_library():
    def function(x):
        return jnp.exp(x), jnp.log(x), x ** np.float32([1, 2, 3, 0.5])

    code = compile_function(function, [np.float32(0)]).code
    assert not any(name in code for name in (b"expf", b"logf", b"powf"))
    assert b"powf" in compile_function(lambda x: x**0.3, [np.float32(0)]).code


def test_a_table_takes_no_node_for_each_element():
    interpreter = Interpreter(RULES, True, ())
    program = jax.make_jaxpr(lambda i: (jnp.asarray(HEIGHTS)[i, i], jnp.asarray(ROWS)[i]))(0)
    index = interpreter.graph.add(Node("input", np.dtype("int32"), (), (0, 0)))
    _, row = interpreter.run(program, np.array(index))
    assert len(interpreter.graph.nodes) < 100
    assert [interpreter.graph.value(node) for node in row.tolist()] == [0, None, 0, None]


def test_a_kernel_never_reads_outside_a_table():
    """A lane of a skipped block may hold any position, whatever the rules have clipped."""
    graph, i = Graph(True), np.resize(np.int32([0, 19, 20, -1, 2**31 - 1, -(2**31)]), 16)
    start = graph.add(Node("input", i.dtype, (), (0, 0)))
    window = Table(ROWS[:, 1]).window(graph, [start], [1])
    host, got = Processor.host(), np.empty(16, np.float32)
    code = machine.assemble(write_kernel(graph, 1, [window], host.lanes), host)
    kernel = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)(machine.load(code, ENTRY))
    kernel(struct.pack("2q", i.ctypes.data, got.ctypes.data), 16)
    assert got.tolist() == np.where(i == 0, 0, 19).tolist()


def test_a_network_sorts_any_length():
    """One that sorts all rows of flags sorts everything (Knuth's zero-one principle)."""
    flags = np.indices([2] * 14, bool).reshape(14, -1)
    kernel = compile_function(lambda x: [lax.sort(x[:n]) for n in range(1, 15)], [flags[:, 0]])
    for got in kernel(flags):
        np.testing.assert_array_equal(got, np.sort(flags[: len(got)], axis=0))


def test_guarding_loops_for_xla_changes_no_result():
    _, *batches = CASES["control"]
    guarded = jax.jit(jax.vmap(guard_loops(control), -1, -1), compiler_options=UNOPTIMISED)
    assert_same(jax.tree.leaves(guarded(*batches)), by_xla("control"), batches)


def primitives_of(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
    for inner in core.subjaxprs(jaxpr):
        yield from primitives_of(inner)


def test_every_rule_has_a_case():
    tried = set()
    for function, *batches in CASES.values():
        tried.update(primitives_of(jax.make_jaxpr(function)(*(x[..., 0] for x in batches)).jaxpr))
    # The two releases of JAX in the locks each lack some primitives of the other.
    is_older = not hasattr(lax, "one_minus_square")
    lacking = (
        ["call_hi_primitive", "eval_jaxpr", "one_minus_square"] if is_older else ["closed_call"]
    )
    assert sorted(set(RULES) - tried) == lacking
