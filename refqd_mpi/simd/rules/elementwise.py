"""Primitives that act on each element alone."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from refqd_mpi.simd.graph import Graph, Ids, each
from refqd_mpi.simd.interpreter import Interpreter, Rule
from refqd_mpi.simd.rules import formulas
from refqd_mpi.simd.scalars import BOOL, F32, I32, LIBM, U32
from refqd_mpi.simd.unsupported import Unsupported

ScalarRule = Callable[..., int]
"""`rule(graph, *nodes)` gives the node of one element."""


def operation(op: str) -> ScalarRule:
    """Return the rule that applies one operation of `scalars.EVALUATE`."""
    return lambda graph, *nodes: graph.apply(op, *nodes)


def less(graph: Graph, a: int, b: int, op: str = "lt") -> int:
    """Return the node for `a < b`, or for the comparison `op`. False is less than true."""
    if graph.dtype(a) == BOOL:
        a, b = graph.convert(a, I32), graph.convert(b, I32)
    return graph.apply(op, a, b)


def is_number(graph: Graph, node: int) -> int:
    """Return the node that is false where this one is NaN."""
    return graph.apply("eq", node, node) if graph.dtype(node) == F32 else graph.constant(1, BOOL)


def _extreme(graph: Graph, a: int, b: int, largest: bool) -> int:
    """Return the larger or smaller node; NaN if either is, as in JAX."""
    if graph.value(b) is not None:
        a, b = b, a  # The NaN test of `a` then folds away, leaving one instruction.
    a_wins = less(graph, b, a) if largest else less(graph, a, b)
    extreme = graph.select(is_number(graph, a), graph.select(a_wins, a, b), a)
    if not graph.exact or graph.dtype(a) != F32 or graph.value(a) not in (None, 0):
        return extreme
    # -0 counts as less than +0. Equal numbers differ in no other bit.
    bits = graph.apply("and" if largest else "or", graph.bitcast(a, I32), graph.bitcast(b, I32))
    return graph.select(graph.apply("eq", a, b), graph.bitcast(bits, F32), extreme)


maximum: ScalarRule = partial(_extreme, largest=True)
minimum: ScalarRule = partial(_extreme, largest=False)


def clamp(graph: Graph, low: int, x: int, high: int) -> int:
    """Return the node for `x` clipped to the range from `low` to `high`."""
    return minimum(graph, maximum(graph, x, low), high)


def _absolute(graph: Graph, x: int) -> int:
    if graph.dtype(x) == F32:
        return graph.apply("abs", x)
    return maximum(graph, x, graph.apply("neg", x))


def _divide(graph: Graph, a: int, b: int) -> int:
    dtype = graph.dtype(a)
    if dtype == F32:
        return graph.apply("div", a, b)
    # The processor traps on x / 0 and on INT_MIN / -1. XLA gives -1 and INT_MIN.
    zero, one, minus_one = (graph.constant(value, dtype) for value in (0, 1, -1))
    by_zero = graph.apply("eq", b, zero)
    negates = graph.apply("eq", b, minus_one) if dtype.kind == "i" else graph.constant(0, BOOL)
    quotient = graph.apply("div", a, graph.select(graph.apply("or", by_zero, negates), one, b))
    return graph.select(by_zero, minus_one, graph.select(negates, graph.apply("neg", a), quotient))


def _remainder(graph: Graph, a: int, b: int) -> int:
    if graph.dtype(a) == F32:
        return graph.apply("fmod", a, b)
    return graph.apply("sub", a, graph.apply("mul", _divide(graph, a, b), b))


def _shift(op: str) -> ScalarRule:
    def rule(graph: Graph, x: int, bits: int) -> int:
        # Shifts by the width or more are undefined in LLVM. In XLA they shift everything out.
        dtype = graph.dtype(x)
        width = 8 * dtype.itemsize
        fits = graph.apply("lt", graph.convert(bits, U32), graph.constant(width, U32))
        shifted = graph.apply(op, x, graph.select(fits, bits, graph.constant(width - 1, dtype)))
        return shifted if op == "ashr" else graph.select(fits, shifted, graph.constant(0, dtype))

    return rule


def _one_minus_square(graph: Graph, x: int) -> int:
    one = graph.constant(1, graph.dtype(x))
    return graph.apply("mul", graph.apply("add", one, x), graph.apply("sub", one, x))


def _is_finite(graph: Graph, x: int) -> int:
    return graph.apply("lt", graph.apply("abs", x), graph.constant(np.inf, F32))


def total_order_rank(graph: Graph, x: int) -> int:
    """Return an integer node by which -NaN < -inf < -0 < +0 < inf < NaN."""
    if graph.dtype(x) != F32:
        return x
    bits = graph.bitcast(x, I32)
    reflected = graph.apply("xor", bits, graph.constant(2**31 - 1, I32))
    return graph.select(less(graph, bits, graph.constant(0, I32)), reflected, bits)


def _in_total_order(op: str) -> ScalarRule:
    return lambda graph, a, b: less(
        graph, total_order_rank(graph, a), total_order_rank(graph, b), op
    )


def _sum(op: str) -> Rule:
    """XLA drops a term that is 0 throughout, although -0 + 0 would be +0."""

    def rule(interpreter: Interpreter, _: Any, a: Ids, b: Ids) -> Ids:
        def is_zero(ids: Ids) -> bool:
            return all(interpreter.graph.value(node) == 0 for node in ids.ravel().tolist())

        if interpreter.graph.exact and is_zero(b):
            return np.broadcast_arrays(a, b)[0]
        if interpreter.graph.exact and op == "add" and is_zero(a):
            return np.broadcast_arrays(a, b)[1]
        return interpreter.apply(op, a, b)

    return rule


def _lift(rule: ScalarRule) -> Rule:
    return lambda interpreter, _, *operands: each(partial(rule, interpreter.graph), *operands)


def _formula(function: Callable[..., Any]) -> Rule:
    def rule(interpreter: Interpreter, equation: Any, *operands: Ids) -> Ids:
        shape = equation.outvars[0].aval.shape
        return np.zeros(shape, np.int64) if 0 in shape else interpreter.call(function, *operands)[0]

    return rule


def choose(interpreter: Interpreter, which: Ids, *cases: Ids) -> Ids:
    """Return `cases[which]`, element by element, for a boolean or clipped integer `which`."""
    graph = interpreter.graph

    def matches(number: int, node: int) -> int:
        if graph.dtype(node) == BOOL:
            return node
        return graph.apply("le", graph.constant(number, graph.dtype(node)), node)

    chosen = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        chosen = interpreter.select(each(partial(matches, number), which), case, chosen)
    return chosen


def convert(interpreter: Interpreter, ids: Ids, dtype: Any) -> Ids:
    """Convert each element of an array to `dtype`."""
    return each(lambda node: interpreter.graph.convert(node, np.dtype(dtype)), ids)


def _bitcast(interpreter: Interpreter, equation: Any, x: Ids) -> Ids:
    dtype = np.dtype(equation.params["new_dtype"])
    if dtype.itemsize != equation.invars[0].aval.dtype.itemsize:
        raise Unsupported("a view of an array as a type of another size")
    return each(lambda node: interpreter.graph.bitcast(node, dtype), x)


def _power(interpreter: Interpreter, _: Any, x: Ids, exponent: Ids) -> Ids:
    """Only an exponent that varies, or is neither small nor in halves, needs the C library."""
    x, exponent = np.broadcast_arrays(x, convert(interpreter, exponent, F32))
    powers = np.empty(x.shape, np.int64)
    for node in np.unique(exponent).tolist():
        value, where = interpreter.graph.value(node), exponent == node
        if value is not None and abs(value) <= 8 and value % 0.5 == 0:
            power = partial(formulas.power_in_halves, halves=int(2 * value))
            powers[where] = interpreter.call(power, x[where])[0]
        else:
            powers[where] = interpreter.apply("pow", x[where], node)
    return powers


def _of_angle(function: Callable[..., Any]) -> Rule:
    return lambda interpreter, equation, x: _formula(function)(
        interpreter, equation, interpreter.apply("wrap_angle", x)
    )


def _integer_power(interpreter: Interpreter, equation: Any, x: Ids) -> Any:
    power = partial(formulas.integer_power, exponent=equation.params["y"])
    return _formula(power)(interpreter, equation, x)


def _round(interpreter: Interpreter, equation: Any, x: Ids) -> Any:
    if equation.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return interpreter.apply("roundeven", x)
    return _formula(formulas.round_half_away)(interpreter, equation, x)


_DIRECT = ("mul", "neg", "sqrt", "floor", "ceil", "and", "or", "xor", "not", "eq")
_FORMULAS = ("acos", "asin", "atan", "atan2", "erf_inv", "exp", "log", "tanh", "sign")
_SCALAR_RULES: Mapping[str, ScalarRule] = {
    **{op: operation(op) for op in (*_DIRECT, *LIBM) if op not in ("fmod", "pow")},
    "abs": _absolute,
    "div": _divide,
    "rem": _remainder,
    "max": maximum,
    "min": minimum,
    "clamp": clamp,
    "square": lambda graph, x: graph.apply("mul", x, x),
    "one_minus_square": _one_minus_square,
    "is_finite": _is_finite,
    "lt": less,
    "le": partial(less, op="le"),
    "gt": lambda graph, a, b: less(graph, b, a),
    "ge": lambda graph, a, b: less(graph, b, a, "le"),
    "ne": lambda graph, a, b: graph.apply("not", graph.apply("eq", a, b)),
    **{f"{op}_to": _in_total_order(op) for op in ("lt", "le", "eq")},
    "shift_left": _shift("shl"),
    "shift_right_logical": _shift("lshr"),
    "shift_right_arithmetic": _shift("ashr"),
}

RULES: Mapping[str, Rule] = {
    **{name: _lift(rule) for name, rule in _SCALAR_RULES.items()},
    "add": _sum("add"),
    "add_any": _sum("add"),
    "sub": _sum("sub"),
    **{name: _formula(getattr(formulas, name)) for name in _FORMULAS},
    "sin": _of_angle(formulas.sin),
    "cos": _of_angle(formulas.cos),
    "rsqrt": _formula(lambda x: 1 / jnp.sqrt(x)),
    "logistic": _formula(lambda x: 1 / (1 + jnp.exp(-x))),
    "pow": _power,
    "integer_pow": _integer_power,
    "round": _round,
    "select_n": lambda interpreter, _, *operands: choose(interpreter, *operands),
    "convert_element_type": lambda interpreter, equation, x: convert(
        interpreter, x, equation.params["new_dtype"]
    ),
    "bitcast_convert_type": _bitcast,
}

ACTIVATION_RULES: Mapping[str, Rule] = {
    name: _formula(getattr(formulas, name)) for name in ("expm1", "log1p")
}
"""For ELU and softplus. The C library takes a lane at a time, which is too slow for every unit."""
