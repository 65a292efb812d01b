"""Factors and solves where zeros fold, against NumPy in float64."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

from refqd_mpi.simd import compile_function

RNG = np.random.default_rng(0)


def positive_definite(n):
    roots = RNG.normal(size=(16, n, n))
    return np.float32(roots @ roots.mT + n * np.eye(n))


def call(function, *batches):
    kernel = compile_function(function, [x[0] for x in batches])
    return [np.moveaxis(y, -1, 0) for y in kernel(*(np.moveaxis(x, 0, -1) for x in batches))]


@pytest.mark.parametrize("lower", [False, True])
def test_each_half_of_a_solve_is_right_when_both_are_wanted(lower):
    def solves(a, b):
        half = jnp.triu(a) if not lower else jnp.tril(a)
        factor = cho_factor(half, lower=lower)[0]
        left = factor if lower else factor.T
        halves = solve_triangular(left, b, lower=True), solve_triangular(left.T, b)
        return left, *halves, cho_solve((factor, lower), b)

    a, b = positive_definite(5), np.float32(RNG.normal(size=(16, 5, 2)))
    left = np.linalg.cholesky(np.float64(a))
    expected = left, *(np.linalg.solve(matrix, b) for matrix in (left, left.mT, np.float64(a)))
    for ours, theirs in zip(call(solves, a, b), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_a_robots_matrix_is_solved_without_filling_in():
    """Limbs that meet only at the root. Eliminating the root first would fill every entry."""
    star = np.eye(20, dtype=np.float32)
    star[0] = star[:, 0] = 1
    a, b = positive_definite(20), np.float32(RNG.normal(size=(16, 20)))

    def solver(pattern):
        return lambda a, b: cho_solve(cho_factor(a * pattern), b)

    sparse, dense = (compile_function(solver(x), [a[0], b[0]]) for x in (star, np.ones_like(star)))
    assert len(sparse.code) < len(dense.code) / 4
    expected = np.linalg.solve(np.float64(a * star), b[..., None])[..., 0]
    np.testing.assert_allclose(sparse(a.T, b.T)[0].T, expected, atol=1e-5)


def test_only_symmetric_products_are_mirrored():
    def products(j, w, uneven):
        return (j.T * w * w) @ j, (j.T * uneven.T) @ j, j.T @ j[::-1]

    j, w, uneven = (np.float32(RNG.normal(size=(16, *s))) for s in ((4, 3), (4,), (4, 3)))
    expected = (j.mT * w[:, None] ** 2) @ j, (j * uneven).mT @ j, j.mT @ j[:, ::-1]
    results = call(products, j, w, uneven)
    np.testing.assert_allclose(results, expected, atol=1e-4)
    np.testing.assert_array_equal(results[0], results[0].mT)
