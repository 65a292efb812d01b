"""Calls, branches and loops."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params

from refqd_mpi.simd.graph import Ids, Loop
from refqd_mpi.simd.interpreter import Interpreter, Rule, is_key
from refqd_mpi.simd.rules.elementwise import choose
from refqd_mpi.simd.scalars import BOOL, F32

_MOST_TO_UNROLL = 2000
"""Equations in a scan's body. The stages of MJX's Runge-Kutta integrator have more."""

CALLS: Mapping[str, str] = {
    **dict.fromkeys(("jit", "remat2"), "jaxpr"),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "eval_jaxpr": "call_jaxpr",  # What `closed_call` is in JAX 0.12.
}
"""The primitives that only call a jaxpr, and the parameter that holds it."""


def _call(parameter: str) -> Rule:
    return lambda interpreter, equation, *xs: interpreter.run_keeping_tables(
        equation.params[parameter], *xs
    )


def _expansion(interpreter: Interpreter, equation: Any, *operands: Any) -> Any:
    """JAX 0.12 keeps functions such as `searchsorted` whole, and spells them out on request."""
    expanded = partial(equation.primitive.to_lojax, **equation.params)
    shapes = (jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars)
    return interpreter.run_keeping_tables(jax.make_jaxpr(expanded)(*shapes), *operands)


def _cond(interpreter: Interpreter, equation: Any, which: Ids, *operands: Ids) -> list[Ids]:
    """Run every branch and select, since lanes may disagree."""
    branches = equation.params["branches"]
    if (known := interpreter.graph.value(int(which))) is not None:
        return interpreter.run(branches[int(known)], *operands)
    graph, results = interpreter.graph, []
    op, _, args, _ = graph.nodes[int(which)]
    is_flag = op == "convert" and graph.dtype(args[0]) == BOOL and len(branches) == 2
    for number, branch in enumerate(branches):
        if is_flag:
            taken = args[0] if number else graph.apply("not", args[0])
        else:
            taken = graph.apply("eq", int(which), graph.constant(number, graph.dtype(int(which))))
        with interpreter.only_where(taken):
            results.append(interpreter.run(branch, *operands))
    which = np.array(args[0]) if is_flag else which
    return [choose(interpreter, which, *cases) for cases in zip(*results, strict=True)]


class _Carries:
    """Turns arrays with these abstract values into the nodes that a loop carries, and back."""

    def __init__(self, interpreter: Interpreter, variables: Sequence[Any]) -> None:
        self._interpreter, self._avals = interpreter, [variable.aval for variable in variables]

    def flatten(self, arrays: Sequence[Ids]) -> list[int]:
        nodes: list[int] = []
        for aval, ids in zip(self._avals, arrays, strict=True):
            words = self._interpreter.unwrap_keys(ids) if is_key(aval.dtype) else ids
            nodes += words.ravel().tolist()
        return nodes

    def unflatten(self, nodes: list[int]) -> list[Ids]:
        arrays, rest = [], np.array(nodes, np.int64)
        for aval in self._avals:
            if is_key(aval.dtype):
                words, rest = np.split(rest, [2 * aval.size])
                arrays.append(self._interpreter.wrap_keys(words.reshape(*aval.shape, 2)))
            else:
                ids, rest = np.split(rest, [aval.size])
                arrays.append(ids.reshape(aval.shape))
        return arrays


def _stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    """Count a scan's per-step arrays by their extra axis; its parameters vary by JAX version."""
    return sum(a.aval.ndim > b.aval.ndim for a, b in zip(outer, inner, strict=True))


def scan_operands(equation: Any, operands: Sequence[Any]) -> list[list[Any]]:
    """Split a scan's operands into constants, initial carries and per-step arrays."""
    body = getattr(equation.params["jaxpr"], "jaxpr", equation.params["jaxpr"])
    n_carries = len(equation.outvars) - _stacked(equation.outvars, body.outvars)
    n_fixed = len(operands) - _stacked(equation.invars, body.invars) - n_carries
    return _in_three(operands, n_fixed, n_carries)


def while_operands(equation: Any, operands: Sequence[Any]) -> list[list[Any]]:
    """Split a loop's operands into the test's constants, the body's, and initial carries."""
    return _in_three(operands, equation.params["cond_nconsts"], equation.params["body_nconsts"])


def _in_three(items: Sequence[Any], first: int, second: int) -> list[list[Any]]:
    return [list(part) for part in (items[:first], items[first:][:second], items[first + second :])]


def _scan(interpreter: Interpreter, equation: Any, *operands: Ids) -> list[Ids]:
    """Keep a scan of carries alone as a loop, and unroll a small one with per-step arrays."""
    body, length = equation.params["jaxpr"], equation.params["length"]
    fixed, *changing = scan_operands(equation, operands)
    carries, inputs = (list(map(interpreter.nodes_of, arrays)) for arrays in changing)
    n_carries = len(carries)
    stepped = equation.invars[len(operands) - len(inputs) :]
    # Integers may be indices, which are far cheaper as constants.
    are_floats = all(variable.aval.dtype == F32 for variable in stepped)
    can_loop = length > 1 and n_carries == len(equation.outvars)
    if can_loop and (not inputs or (are_floats and _size(body) > _MOST_TO_UNROLL)):
        order = slice(None, None, -1 if equation.params["reverse"] else 1)
        layout = _Carries(interpreter, [*equation.outvars, *stepped])
        first = layout.flatten([*carries, *(x[order] for x in inputs)])

        def iterate(loop: Loop) -> None:
            arrays = layout.unflatten(loop.carries)
            rows = [x[0, ...] for x in arrays[n_carries:]]
            updated = interpreter.run(body, *fixed, *arrays[:n_carries], *rows)
            waiting = [np.roll(x, -1, axis=0) for x in arrays[n_carries:]]
            loop.count, loop.updated = length, layout.flatten([*updated, *waiting])
            loop.going = (interpreter.in_effect,)
            _end_early(interpreter, loop)

        return layout.unflatten(interpreter.graph.loop(first, iterate))[:n_carries]
    outputs = [np.zeros(variable.aval.shape, np.int64) for variable in equation.outvars[n_carries:]]
    for step in range(length)[:: -1 if equation.params["reverse"] else 1]:
        results = interpreter.run(body, *fixed, *carries, *(x[step, ...] for x in inputs))
        carries = results[:n_carries]
        for output, result in zip(outputs, results[n_carries:], strict=True):
            output[step] = result
    return [*carries, *outputs]


def _size(jaxpr: Any) -> int:
    return sum(1 + sum(map(_size, jaxprs_in_params(equation.params))) for equation in jaxpr.eqns)


def _end_early(interpreter: Interpreter, loop: Loop) -> None:
    """Stop a scan once it changes nothing: if all of its work hangs on a flag that stays false.

    That is how a `while` is written where it must be differentiable, as in MJX's line search.
    """
    graph = interpreter.graph
    pairs = [(old, new) for old, new in zip(loop.carries, loop.updated, strict=True) if old != new]
    if not pairs or any(graph.nodes[new].op != "select" for _, new in pairs):
        return
    flag, never = graph.nodes[pairs[0][1]].args[0], graph.constant(False, BOOL)
    kept = (
        graph.nodes[new].args[::2] == (flag, never if old == flag else old) for old, new in pairs
    )
    if flag in loop.carries and all(kept):
        position, counts = loop.carries.index(flag), interpreter.in_effect
        loop.enter = graph.apply("and", loop.initial[position], counts)
        loop.again = graph.apply("and", loop.updated[position], counts)
        loop.going, loop.flag = (flag, counts), flag


def _while(interpreter: Interpreter, equation: Any, *operands: Ids) -> list[Ids]:
    """Loop until every lane has finished.

    A finished lane's results are put aside in carries of their own, since few of a solver's are
    wanted afterwards. Under `vmap` the test is an array, whose axes are the first of every carry.
    """
    params, graph = equation.params, interpreter.graph
    for_test, for_body, first = while_operands(equation, operands)
    first = list(map(interpreter.nodes_of, first))
    layout, never = _Carries(interpreter, equation.outvars), graph.constant(False, BOOL)

    def test(carries: list[Ids]) -> Ids:
        return interpreter.run(params["cond_jaxpr"], *for_test, *carries)[0]

    def any_holds(tests: Ids) -> int:
        # A lane that does not count may hold values from which this loop would never end.
        some = reduce(partial(graph.apply, "or"), tests.ravel().tolist(), never)
        return graph.apply("and", some, interpreter.in_effect)

    initial, enter = layout.flatten(first), any_holds(test(first))
    n = len(initial)

    def iterate(loop: Loop) -> None:
        carries, put_aside, going = (
            layout.unflatten(loop.carries[:n]),
            loop.carries[n:-1],
            loop.carries[-1],
        )
        with interpreter.only_where(going, alone=True):
            updated = interpreter.run(params["body_jaxpr"], *for_body, *carries)
            if params["cond_jaxpr"].out_avals[0].shape:
                moving, pairs = test(carries).T, zip(updated, carries, strict=True)
                updated = [interpreter.select(moving, new.T, old.T).T for new, old in pairs]
            again = any_holds(test(updated))
        nodes = layout.flatten(updated)
        results = [graph.select(going, *pair) for pair in zip(nodes, put_aside, strict=True)]
        loop.updated, loop.going, loop.flag = [*nodes, *results, again], (going,), going
        loop.enter, loop.again = enter, again

    return layout.unflatten(graph.loop([*initial, *initial, enter], iterate)[n:-1])


RULES: Mapping[str, Rule] = {
    **{name: _call(parameter) for name, parameter in CALLS.items()},
    "call_hi_primitive": _expansion,
    "cond": _cond,
    "scan": _scan,
    "while": _while,
}
