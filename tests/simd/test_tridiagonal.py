"""The inverse square root and the extreme eigenvalues, against matrices built from known ones."""

import numpy as np
import pytest

from refqd_mpi.simd.tridiagonal import Tridiagonal


@pytest.mark.parametrize("size", [1, 2, 16, 17, 100, 260])
@pytest.mark.parametrize(("condition", "scale"), [(1, 1), (50, 1e-40), (1e7, 1e40)])
def test_it_agrees_with_the_eigenvectors(size, condition, scale):
    rng = np.random.default_rng(0)
    axes, values = np.linalg.qr(rng.normal(size=(size, size)))[0], np.geomspace(1, condition, size)
    form, vector = Tridiagonal.of(axes * (scale * values) @ axes.T), rng.normal(size=size)
    expected = axes @ (vector @ axes / np.sqrt(scale * values))
    tolerance = 1e-11 + 1e-15 * condition
    np.testing.assert_allclose(form.whiten(vector), expected, atol=tolerance * abs(expected).max())
    np.testing.assert_allclose(form.extremes, scale * values[[0, -1]], rtol=tolerance)


def test_a_diagonal_matrix_needs_no_reflection_and_may_span_fourteen_decades():
    values = np.geomspace(1e-14, 1, 90)
    whitened = Tridiagonal.of(np.diag(values)).whiten(np.ones(90))
    np.testing.assert_allclose(whitened, values**-0.5, rtol=1e-10)
    np.testing.assert_allclose(Tridiagonal.identity(90).whiten(values), values, rtol=1e-11)
