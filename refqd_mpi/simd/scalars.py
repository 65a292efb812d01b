"""The scalar types and operations of a graph, and their values on constants."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

F32 = np.dtype(np.float32)
I32 = np.dtype(np.int32)
U32 = np.dtype(np.uint32)
BOOL = np.dtype(np.bool_)
NARROW_INTEGERS = tuple(map(np.dtype, ("int8", "uint8", "int16", "uint16")))
LANE_TYPES = (F32, I32, U32, BOOL, *NARROW_INTEGERS)

LIBM: Mapping[str, Callable[..., Any]] = {
    "cbrt": np.cbrt,
    "cosh": np.cosh,
    "erf": math.erf,
    "erfc": math.erfc,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "fmod": np.fmod,
    "log1p": np.log1p,
    "pow": np.power,
    "sinh": np.sinh,
    "tan": np.tan,
}
"""Left to the C library, lane by lane: slow but right everywhere, and rare in physics."""

LARGEST_ANGLE = 2.0**14
"""`wrap_angle` replaces a larger one by its equal in [-pi, pi], which takes the C library."""


def _wrap_angle(x: Any) -> Any:
    return np.arctan2(np.sin(x), np.cos(x)) if abs(x) > LARGEST_ANGLE else x


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else math.trunc(int(a) / int(b))


EVALUATE: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "roundeven": np.rint,
    "wrap_angle": _wrap_angle,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": np.left_shift,
    "lshr": lambda a, b: a.view(f"u{a.itemsize}") >> b.view(f"u{a.itemsize}"),
    "ashr": lambda a, b: a.view(f"i{a.itemsize}") >> b.view(f"i{a.itemsize}"),
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    **LIBM,
}


def convert_value(value: Any, dtype: np.dtype[Any]) -> Any:
    """Convert as XLA does: a float saturates on its way to an integer, and NaN gives 0."""
    if value.dtype.kind == "f" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return 0 if np.isnan(value) else int(np.clip(float(value), limits.min, limits.max))
    return value.astype(dtype)
