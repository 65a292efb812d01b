"""What each JAX primitive means for arrays of scalar nodes."""

from collections.abc import Mapping
from typing import Any

from refqd_mpi.simd.graph import Ids
from refqd_mpi.simd.interpreter import Interpreter, Rule, is_key
from refqd_mpi.simd.rules import (
    cholesky,
    control,
    elementwise,
    indexing,
    lu,
    movement,
    prng,
    products,
    reductions,
    sorting,
)
from refqd_mpi.simd.scalars import LANE_TYPES


def _arithmetic(rule: Rule) -> Rule:
    """The rules know only the lanes' types, so JAX computes with constants such as float16."""

    def on_any_type(interpreter: Interpreter, equation: Any, *operands: Ids) -> Any:
        dtypes = [atom.aval.dtype for atom in (*equation.invars, *equation.outvars)]
        is_foreign = not all(is_key(dtype) or dtype in LANE_TYPES for dtype in dtypes)
        constants = interpreter.evaluate(equation, operands) if is_foreign else None
        return constants[0] if constants else rule(interpreter, equation, *operands)

    return on_any_type


RULES: Mapping[str, Rule] = {
    **cholesky.RULES,
    **control.RULES,
    **{
        name: _arithmetic(rule)
        for name, rule in {**elementwise.RULES, **products.RULES, **reductions.RULES}.items()
    },
    **indexing.RULES,
    **lu.RULES,
    **movement.RULES,
    **prng.RULES,
    **sorting.RULES,
}
NETWORK_RULES: Mapping[str, Rule] = {**RULES, **elementwise.ACTIVATION_RULES}
