"""Skipping what a flag has switched off changes no result, and no lane sees its neighbours."""

import platform
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from refqd_mpi.simd import Processor, codegen, compile_function, guards, schedule

pytestmark = pytest.mark.hasty

BATCH = 64


def until_false(goes_on, step, first, most):
    """A `while` as MJX writes it."""

    def iterate(carry, _):
        def go(x):
            return (x := step(x)), goes_on(x)

        return lax.cond(carry[1], go, lambda x: (x, False), carry[0]), None

    return lax.scan(iterate, (first, goes_on(first)), None, most)[0][0]


def random_program(seed):
    """Every operation is continuous in `x`, so that rounding cannot change a branch's effect."""

    def program(x, flags, counts):
        rng = random.Random(seed)

        def extend(pool, depth):
            pool = list(pool)
            for _ in range(7):
                a, b = rng.choice(pool[-4:]), rng.choice(pool)
                kind = rng.randrange(12 if depth else 8)
                pool.append(nested(kind - 8, a, b, pool, depth) if kind > 7 else plain(kind, a, b))
            return 0.4 * (pool[-1] + pool[-2])

        def plain(kind, a, b):
            switched = a * flags[:3]
            options = [switched, a * flags[3], a + b, a - b / 2, a * jnp.tanh(b), a * (a < 0)]
            return [*options, -b * switched.sum() / 3, jnp.where(flags[4], a, switched)][kind]

        def nested(kind, a, b, pool, depth):
            count = counts[rng.randrange(len(counts))]

            def step(carry):
                i, y, z = carry  # z keeps its guard, and only y is read afterwards.
                new = extend([*pool, y, z], depth - 1)
                return i + 1, jnp.tanh(new + z.sum()), z * jnp.tanh(new) + a * flags[:3]

            first = 0, a, b * flags[:3]
            if kind == 0:
                return lax.while_loop(lambda c: c[0] < count, step, first)[1]
            if kind == 1:
                return lax.fori_loop(0, 2, lambda _, c: step(c), first)[rng.choice([1, 2])]
            if kind == 2:
                return until_false(lambda c: c[0] < count, step, first, 2)[rng.choice([1, 2])]
            return lax.cond(count > 0, lambda: step(first)[1], lambda: b)

        pool = [x[0], x[1] * flags[:3], x[2] * flags[:3]]
        return extend(pool, 2), extend(pool, 1) * flags[:3]

    return program


def batch(seed):
    """Flags are rare, so that many vectors have a guard in no lane."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (3, 3, BATCH)).astype(np.float32)
    return x, rng.random((5, BATCH)) < 0.1, rng.choice(np.int32([0, 0, 0, 1, 2, 3]), (2, BATCH))


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_agree_with_xla_whatever_the_other_lanes_hold(seed, monkeypatch):
    monkeypatch.setattr(guards, "_FEWEST_NODES", 1)
    monkeypatch.setattr(schedule, "_FEWEST_TO_SKIP", 1 + seed % 2 * 3)
    monkeypatch.setattr(codegen, "_LONGEST_BLOCK", 20)
    processor = Processor.host()
    if seed % 3 == 2 and platform.machine() == "x86_64":
        processor = Processor(processor.triple, "nehalem")
    program, arrays = random_program(seed), batch(seed)
    kernel = jax.jit(compile_function(program, [x[..., 0] for x in arrays], processor))

    results = kernel(*arrays)
    for ours, theirs in zip(results, jax.jit(jax.vmap(program, -1, -1))(*arrays), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)
    alone = [np.repeat(x, 16, axis=-1) for x in arrays]
    crowded = [x.copy() for x in alone]
    crowded[1][:, 1::4], crowded[2][:, 1::4] = True, 3
    for company in (alone, crowded):
        for ours, again in zip(results, kernel(*company), strict=True):
            assert np.asarray(ours).tobytes() == np.asarray(again)[..., ::16].tobytes()


def newton(rows, active, target):
    """Minimises |x - target|^2 + |min(J x, 0)|^2, where J has (contacts, 4, n) active rows."""
    jacobian = (rows * active[:, None, None]).reshape(-1, len(target))

    def improve(carry):
        count, x, residual = carry
        pushes = residual < 0
        hessian = jnp.eye(len(x)) + (jacobian.T * pushes) @ jacobian
        gradient = x - target + jacobian.T @ (residual * pushes)
        step = -jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(hessian), gradient)
        return count + 1, x + step, residual + jacobian @ step

    return lax.while_loop(lambda c: c[0] < 8, improve, (0, target, jacobian @ target))[1]


@pytest.mark.parametrize("exact", [False, True])
def test_a_solver_skips_inactive_rows_unless_it_must_be_exact(exact, monkeypatch):
    rng, blocks = np.random.default_rng(0), []
    monkeypatch.setattr(
        codegen, "schedule", lambda *given: blocks.extend(schedule.schedule(*given)) or blocks
    )
    rows, target = (rng.normal(size=(*s, BATCH)).astype(np.float32) for s in ((6, 4, 5), (5,)))
    arrays = rows, rng.random((6, BATCH)) < 0.1, target
    kernel = compile_function(newton, [x[..., 0] for x in arrays], exact=exact)
    expected = jax.jit(jax.vmap(newton, -1, -1))(*arrays)
    np.testing.assert_allclose(kernel(*arrays)[0], expected, atol=1e-4)

    skippable = sum(len(block.nodes) for block in blocks if block.condition)
    share = skippable / sum(len(block.nodes) for block in blocks)
    assert share == 0 if exact else share > 0.75


def test_a_scan_ends_once_it_changes_nothing():
    """All of its two thousand million turns would take minutes."""

    def halvings(x):
        return until_false(lambda c: c[0] > 1, lambda c: (c[0] / 2, c[1] + 1), (x, 0), 2**31 - 1)[1]

    x = np.tile(np.float32([0.5, 1, 3, 1000, 2**40]), 1000)
    (counts,) = compile_function(halvings, [x[0]])(x)
    np.testing.assert_array_equal(counts, np.tile([0, 0, 2, 10, 40], 1000))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_large_scan_over_floats_stays_a_loop(reverse, monkeypatch):
    monkeypatch.setattr("refqd_mpi.simd.rules.control._MOST_TO_UNROLL", 20)

    def stages(x, weights):
        def stage(y, weight):
            for _ in range(30):
                y = jnp.tanh(y[::-1] * weight[0] + weight[1])
            return y, None

        return lax.scan(stage, x, weights, reverse=reverse)[0]

    x, weights = batch(0)[0][0], batch(1)[0][:, :2]
    short, long = (compile_function(stages, [x[..., 0], weights[:n, :, 0]]) for n in (1, 3))
    assert len(long.code) < 1.5 * len(short.code)
    expected = jax.jit(jax.vmap(stages, -1, -1))(x, weights)
    np.testing.assert_allclose(long(x, weights)[0], expected, atol=1e-5)
