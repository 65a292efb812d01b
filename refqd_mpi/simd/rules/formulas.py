"""Primitives written as JAX functions of simpler ones, which the compiler then traces."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# atan(t) / t as a polynomial in t squared on [0, 1], highest power first:
# Abramowitz and Stegun, Handbook of Mathematical Functions, 4.4.49 (error 2e-8).
_ATAN = (
    0.0028662257, -0.0161657367, 0.0429096138, -0.0752896400, 0.1065626393,
    -0.1420889944, 0.1999355085, -0.3333314528, 1.0,
)  # fmt: skip
# acos(x) / sqrt(1 - x) on [0, 1]: the same book, 4.4.46 (error 2e-8).
_ACOS = (
    -0.0012624911, 0.0066700901, -0.0170881256, 0.0308918810, -0.0501743046,
    0.0889789874, -0.2145988016, 1.5707963050,
)  # fmt: skip
# Giles, "Approximating the erfinv function" (2010), single precision.
_ERF_INV_CENTRE = (
    2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
    -0.00125372503, -0.00417768164, 0.246640727, 1.50140941,
)  # fmt: skip
_ERF_INV_TAILS = (
    -0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682,
)  # fmt: skip
# tanh(x) / x as a ratio of polynomials in x squared on [0, 9]: a minimax fit (error 2e-8).
_TANH_ABOVE = (1.341963120e-08, 2.066112622e-05, 3.498987837e-03, 1.338397335e-01, 1.0)
_TANH_BELOW = (7.804651720e-07, 3.291024867e-04, 2.589017507e-02, 4.671729483e-01, 1.0)
# Taylor's series, of which the next terms are below 1e-8 where these are used.
_SIN = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(4, 0, -1))
_COS = tuple((-1) ** n / math.factorial(2 * n) for n in range(5, -1, -1))
_EXP = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
_ATANH = tuple(2 / (2 * n + 1) for n in range(4, 0, -1))
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a number to a whole one, which is then in the last bits of the sum."""


def _in_parts(value: float, count: int) -> tuple[float, ...]:
    """Split a number into terms. All but the last have 10 bits, so small multiples are exact.

    The method is from Cody and Waite, "Software Manual for the Elementary Functions" (1980).
    """
    fraction, exponent = math.frexp(value)
    first = math.ldexp(round(fraction * 2**10), exponent - 10)
    return (first, *_in_parts(value - first, count - 1)) if count > 1 else (value,)


def _reduced(x: Array, unit: float, n_parts: int) -> tuple[Array, Array]:
    """Return the nearest whole number of units, which must be below 2**14, and the rest."""
    shifted = x * (1 / unit) + _ROUNDER
    for part in _in_parts(unit, n_parts):
        x = x - (shifted - _ROUNDER) * part
    return _bits(shifted) - np.float32(_ROUNDER).view(np.int32), x


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def _sign_bit(x: Array) -> Array:
    return _bits(x) < 0


def _sine(angle: Array, quarter_turns: int) -> Array:
    """Return the sine of `abs(angle)` plus some quarter turns. Most of the work is shared."""
    turns, rest = _reduced(lax.abs(angle), math.pi / 2, 4)
    turns, square = turns + quarter_turns, rest * rest
    near_zero = rest + rest * square * _polynomial(_SIN, square)
    value = lax.select(turns & 1 == 0, near_zero, _polynomial(_COS, square))
    return _from_bits(_bits(value) ^ (turns & 2) << 30)


def sin(angle: Array) -> Array:
    """Return the sine of an angle that is at most `scalars.LARGEST_ANGLE` in size."""
    return _from_bits(_bits(_sine(angle, 0)) ^ _bits(angle) & np.int32(-(2**31)))


def cos(angle: Array) -> Array:
    """Return the cosine of an angle that is at most `scalars.LARGEST_ANGLE` in size."""
    return _sine(angle, 1)


def exp(x: Array) -> Array:
    """Return the exponential, as a power of 2 times a polynomial."""
    doublings, rest = _reduced(lax.clamp(-104.0, x, 89.0), math.log(2), 2)
    value, half = _polynomial(_EXP, rest), doublings >> 1
    # One factor could not reach the ends of the range.
    return value * _from_bits(half + 127 << 23) * _from_bits(doublings - half + 127 << 23)


def log(x: Array) -> Array:
    """Return the logarithm, from the exponent and the series of 2 atanh((m - 1) / (m + 1))."""
    doublings = _bits(x) - np.float32(0.5**0.5).view(np.int32) >> 23
    excess = _from_bits(_bits(x) - (doublings << 23)) - 1
    ratio = excess / (2 + excess)
    square, count = ratio * ratio, doublings.astype(x.dtype)
    most, rest = _in_parts(math.log(2), 2)
    correction = ratio * (excess - square * _polynomial(_ATANH, square)) - count * rest
    value = count * most + (excess - correction)
    value = jnp.where(x < 0, np.nan, jnp.where(x < np.inf, value, x))
    return jnp.where(lax.abs(x) < np.finfo(np.float32).tiny, -np.inf, value)


def expm1(x: Array) -> Array:
    """Return `exp(x) - 1`, from its series where the difference would cancel."""
    return jnp.where(lax.abs(x) < 0.35, x * _polynomial(_EXP[:-1], x), jnp.exp(x) - 1)


def log1p(x: Array) -> Array:
    """Return `log(1 + x)`, with a factor that undoes the rounding of the sum.

    Goldberg, "What Every Computer Scientist Should Know About Floating-Point Arithmetic" (1991).
    """
    total = 1 + x
    return jnp.where((total == 1) | (x == np.inf), x, jnp.log(total) * (x / (total - 1)))


def atan2(y: Array, x: Array) -> Array:
    """Return the angle of the point (x, y), with IEEE's results for zeros and infinities."""
    y, x = jnp.broadcast_arrays(y, x)
    rise, run = jnp.abs(y), jnp.abs(x)
    steep = rise > run
    slope = jnp.where(steep, run, rise) / jnp.where(steep, rise, run)
    slope = jnp.where(rise == run, jnp.where(rise == 0, 0.0, 1.0), slope)  # 0/0 and inf/inf
    angle = slope * _polynomial(_ATAN, slope * slope)
    angle = jnp.where(steep, np.pi / 2 - angle, angle)
    angle = jnp.where(_sign_bit(x), np.pi - angle, angle)
    return jnp.where(_sign_bit(y), -angle, angle)


def atan(x: Array) -> Array:
    """Return the arctangent, by way of `atan2`."""
    return atan2(x, jnp.ones_like(x))


def acos(x: Array) -> Array:
    """Return the arccosine, from a polynomial."""
    angle = jnp.sqrt(1 - jnp.abs(x)) * _polynomial(_ACOS, jnp.abs(x))
    return jnp.where(x < 0, np.pi - angle, angle)


def asin(x: Array) -> Array:
    """Return the arcsine, by way of `atan2`."""
    return atan2(x, jnp.sqrt((1 - x) * (1 + x)))


def tanh(x: Array) -> Array:
    """Return the hyperbolic tangent, from a ratio of polynomials. It never leaves [-1, 1]."""
    square = x * x
    ratio = x * _polynomial(_TANH_ABOVE, square) / _polynomial(_TANH_BELOW, square)
    # The ratio passes 1 where tanh rounds to it, and overflows much later. NaN fails both tests.
    return jnp.where((square > 81) | (jnp.abs(ratio) > 1), jnp.where(x < 0, -1.0, 1.0), ratio)


def erf_inv(x: Array) -> Array:
    """Return the inverse of the error function, which JAX's normal samples need."""
    w = -jnp.log1p(-x * x)
    centre = _polynomial(_ERF_INV_CENTRE, w - 2.5)
    tails = _polynomial(_ERF_INV_TAILS, jnp.sqrt(w) - 3)
    return x * jnp.where(jnp.abs(x) == 1, jnp.inf, jnp.where(w < 5, centre, tails))


def sign(x: Array) -> Array:
    """Return -1 or 1 by the sign of `x`. Zeros and NaN are returned as they are."""
    one = jnp.ones_like(x)
    return jnp.where(x > 0, one, jnp.where(x < 0, -one, x))


def round_half_away(x: Array) -> Array:
    """Round to the nearest whole number, with halves away from zero."""
    down = jnp.floor(jnp.abs(x))
    return sign(x) * jnp.where(jnp.abs(x) - down >= 0.5, down + 1, down)


def integer_power(x: Array, exponent: int) -> Array:
    """Return `x ** exponent`, by repeated squaring."""
    if exponent < 0:
        return 1 / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else jnp.ones_like(x)
    half = integer_power(x, exponent // 2)
    return half * half * x if exponent % 2 else half * half


def power_in_halves(x: Array, halves: int) -> Array:
    """Return `x ** (halves / 2)`, with IEEE's results for zeros and infinities."""
    whole = integer_power(1 / x if halves < 0 else x, abs(halves) // 2)
    if halves % 2 == 0:
        return whole
    root = jnp.where(x == -np.inf, np.inf, jnp.abs(jnp.sqrt(x)))
    return jnp.abs(whole) / root if halves < 0 else jnp.abs(whole) * root
