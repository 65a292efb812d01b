"""Runs a jaxpr on arrays of node ids, so that running it builds the graph."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Literal

from refqd_mpi.simd.graph import MAX_NODES, Graph, Ids, Node, each
from refqd_mpi.simd.scalars import BOOL, U32
from refqd_mpi.simd.table import MAX_TABLE, MOST_AS_NODES, Table
from refqd_mpi.simd.unsupported import Crash, MissingRule, Unsupported, frames

Rule = Callable[..., Ids | Table | Sequence[Ids | Table]]
"""`rule(interpreter, equation, *operands)` gives the result or results of one primitive."""

MAX_SECONDS = 300
"""Of CPU time. `MAX_NODES` bounds the rest of a compilation, but not work that folds away."""

KEY = np.dtype("V8")
"""A random key is one node made of two words, so that arrays of keys move like any other."""
_INNER_JAXPRS = frozenset({"_prim", "jaxpr", "call_jaxpr", "body_jaxpr", "branches"})
"""A primitive with such a parameter is a call, loop or branch, and hands tables on."""


def is_key(dtype: Any) -> bool:
    """Return whether this is the type of JAX's random keys."""
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


class Interpreter:
    """Interprets primitives by the given rules, adding to one graph."""

    def __init__(self, rules: Mapping[str, Rule], exact: bool, except_in: tuple[str, ...]) -> None:
        self.graph = Graph(exact)
        self.in_effect = self.graph.constant(True, BOOL)
        """The lanes for which the code being traced counts. The others run it and discard it."""
        self.factored: dict[bytes, Ids] = {}
        """The matrix behind each Cholesky factor, and the vector behind each solve with one."""
        self._rules, self._inexact_files = rules, except_in
        self._deadline = time.thread_time() + MAX_SECONDS

    @contextlib.contextmanager
    def only_where(self, condition: int, alone: bool = False) -> Iterator[None]:
        """Trace a block whose results count only in the lanes where `condition` holds.

        Args:
            alone: whether the condition is known to be false wherever the code around is.
        """
        outer = self.in_effect
        self.in_effect = condition if alone else self.graph.apply("and", outer, condition)
        yield
        self.in_effect = outer

    def run(self, jaxpr: Any, *operands: Ids | Table) -> list[Ids]:
        """Return the outputs of an open or closed jaxpr."""
        return [self.nodes_of(x) for x in self.run_keeping_tables(jaxpr, *operands)]

    def run_keeping_tables(self, jaxpr: Any, *operands: Ids | Table) -> list[Ids | Table]:
        """Like `run`, but a large constant output stays a table."""
        constants = [self._load(value) for value in getattr(jaxpr, "consts", ())]
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        variables = [*jaxpr.constvars, *jaxpr.invars]
        values = dict(zip(variables, [*constants, *operands], strict=True))

        def read(atom: Any) -> Ids | Table:
            if isinstance(atom, Literal):
                return self._load(np.asarray(atom.val).astype(cast(Any, atom.aval).dtype))
            return values[atom]

        if time.thread_time() > self._deadline:
            raise Unsupported(f"code that takes more than {MAX_SECONDS} seconds to compile")
        exact = self.graph.exact
        for equation in jaxpr.eqns:
            self.graph.exact = exact and not self._is_inexact(equation)
            try:
                results = self._step(equation, [read(atom) for atom in equation.invars])
            except Unsupported as error:
                error.add_context(equation)
                raise
            except Exception as error:
                failure = Crash(error)
                failure.add_context(equation)
                raise failure from error
            for variable, x in zip(equation.outvars, results, strict=True):
                values[variable] = x if isinstance(x, Table) else np.asarray(x)
        self.graph.exact = exact
        return [read(atom) for atom in jaxpr.outvars]

    def call(self, function: Callable[..., Any], *operands: Ids) -> list[Ids]:
        """Trace a JAX function on non-empty `operands` and return its flattened outputs."""
        shapes = [
            jax.ShapeDtypeStruct(ids.shape, self.graph.dtype(int(ids.flat[0]))) for ids in operands
        ]
        return self.run(jax.make_jaxpr(function)(*shapes), *operands)

    def constants(self, array: Any) -> Ids:
        """Return the ids of constant nodes for an array's elements, in the array's shape."""
        if is_key(getattr(array, "dtype", float)):
            return self.wrap_keys(self.constants(jax.random.key_data(array)))
        values = np.asarray(array)
        values = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
        _check_size(values.size, MAX_NODES)
        ids = [self.graph.constant(value, values.dtype) for value in values.flat]
        return np.array(ids, np.int64).reshape(values.shape)

    def nodes_of(self, array: Ids | Table) -> Ids:
        """Return an array's ids, after making a node for each distinct value if it is a table."""
        if not isinstance(array, Table):
            return array
        _check_size((values := array.values).size, MAX_NODES)
        distinct, places = np.unique(
            values.ravel().view(f"V{values.itemsize}"), return_inverse=True
        )
        return self.constants(distinct.view(values.dtype))[places].reshape(values.shape)

    def known(self, ids: Ids | Table, dtype: Any) -> np.ndarray | None:
        """Return the array's values if every element is a constant."""
        if isinstance(ids, Table):
            return ids.values
        values = [self.graph.value(node) for node in ids.ravel().tolist()]
        if is_key(dtype) or any(value is None for value in values):
            return None
        return np.array(values, dtype).reshape(ids.shape)

    def evaluate(self, equation: Any, operands: Sequence[Ids | Table]) -> list[Ids | Table] | None:
        """Let JAX itself apply the primitive, if all of its operands are constants."""
        atoms, primitive = zip(operands, equation.invars, strict=True), equation.primitive
        values = [self.known(ids, atom.aval.dtype) for ids, atom in atoms]
        if equation.effects or any(value is None for value in values):
            return None
        results = primitive.bind(*values, **equation.params)
        return [self._load(x) for x in (results if primitive.multiple_results else [results])]

    def apply(self, op: str, *operands: Ids | int) -> Ids:
        """Apply a scalar operation to each element, with NumPy's broadcasting."""
        return each(partial(self.graph.apply, op), *operands)

    def select(self, condition: Ids | int, if_true: Ids | int, if_false: Ids | int) -> Ids:
        """Choose between two arrays element by element, as `np.where` does. They may be keys."""
        return each(self._select, condition, if_true, if_false)

    def wrap_keys(self, words: Ids) -> Ids:
        """Turn (..., 2) words into (...) keys."""
        if words.shape[-1] != 2:
            raise Unsupported("random keys other than threefry2x32")
        return each(self._key, words[..., 0], words[..., 1])

    def unwrap_keys(self, keys: Ids) -> Ids:
        """Turn (...) keys into (..., 2) words."""
        words = [self.graph.nodes[key].args for key in keys.ravel().tolist()]
        return np.array(words, np.int64).reshape(*keys.shape, 2)

    def _load(self, array: Any) -> Ids | Table:
        if np.size(array) <= MOST_AS_NODES or is_key(array.dtype):
            return self.constants(array)
        return Table(np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype)))

    def _key(self, high: int, low: int) -> int:
        assert self.graph.dtype(high) == U32
        return self.graph.add(Node("key", KEY, (high, low)))

    def _select(self, condition: int, if_true: int, if_false: int) -> int:
        if self.graph.dtype(if_true) != KEY:
            return self.graph.select(condition, if_true, if_false)
        pairs = zip(self.graph.nodes[if_true].args, self.graph.nodes[if_false].args, strict=True)
        return self._key(*(self.graph.select(condition, *pair) for pair in pairs))

    def _step(self, equation: Any, operands: list[Ids | Table]) -> Sequence[Any]:
        primitive, size = equation.primitive, 0
        for variable in equation.outvars:
            size = max(size, math.prod(getattr(variable.aval, "shape", ())))
        if size > MOST_AS_NODES or Table in map(type, operands):
            _check_size(size, MAX_TABLE)
            if _INNER_JAXPRS.isdisjoint(equation.params):
                if (constants := self.evaluate(equation, operands)) is not None:
                    return constants
                _check_size(size, MAX_NODES)
                n_read = int(primitive.name in ("gather", "dynamic_slice"))
                operands[n_read:] = map(self.nodes_of, operands[n_read:])
        if rule := self._rules.get(primitive.name):
            results = rule(self, equation, *operands)
            return results if primitive.multiple_results else [results]  # type: ignore[return-value]
        if (constants := self.evaluate(equation, operands)) is None:
            raise MissingRule(primitive.name)
        return constants

    def _is_inexact(self, equation: Any) -> bool:
        return any(frame.file_name.endswith(self._inexact_files) for frame in frames(equation))


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise Unsupported(f"an array of more than {limit:,} elements")
