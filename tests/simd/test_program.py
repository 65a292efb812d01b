"""Programs of matrix operations, against NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from refqd_mpi.simd.program import Programs

SIZES = st.sampled_from([1, 2, 6, 7, 8, 13, 16, 17, 33, 70])


def whole_numbers(*shape):
    """Their sums and products are exact, in any order."""
    return np.random.default_rng(shape).integers(-9, 9, shape).astype(np.float32)


@settings(max_examples=15)
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.booleans())
def test_a_product_is_right_and_writes_nothing_beside_it(m, k, n, turns_a, turns_b, repeats):
    a, b, initial = whole_numbers(m, k), whole_numbers(k, n), whole_numbers(m, 1 if repeats else n)
    out = np.full((m + 2, n), 0.5, np.float32)

    def write(code, a, b, initial, out):
        code.product(a.T if turns_a else a, b.T if turns_b else b, initial, out.rows(1, m))

    Programs().call(write, a.T.copy() if turns_a else a, b.T.copy() if turns_b else b, initial, out)
    np.testing.assert_array_equal(out[1:-1], initial + a @ b)
    assert (out[[0, -1]] == 0.5).all()


def test_elementwise_functions_take_views_and_keep_nan():
    x = whole_numbers(5, 7)
    x[1, 2] = np.nan
    found = Programs().call(lambda code, x: code.map(jnp.maximum, x.T, x.part(0, 7, 5)), x)
    np.testing.assert_array_equal(found, np.maximum(x.T, x.reshape(7, 5)))


def test_an_update_works_in_place_on_long_rows():
    rows, other, scalar = whole_numbers(2, 4112), whole_numbers(1, 4112), np.float32([[3]])
    expected = [rows[1] + 3 * other[0], rows[0].copy()]
    Programs().call(
        lambda code, *all: code.update(lambda a, b, x, s: (b + s * x, a), *all), rows, other, scalar
    )
    np.testing.assert_array_equal(rows, expected)


@pytest.mark.parametrize("array", [np.zeros((2, 2)), np.zeros((2, 4), np.float32)[:, ::2]])
def test_arrays_that_would_be_misread_are_refused(array):
    with pytest.raises(TypeError, match=r"contiguous|float32"):
        Programs().call(lambda code, x: code.copy(x), array)
