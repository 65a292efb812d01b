"""Writes single operations of a graph as LLVM IR, in which every scalar is a vector of lanes."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from refqd_mpi.simd.graph import Graph, Node
from refqd_mpi.simd.scalars import BOOL, F32, LARGEST_ANGLE, LIBM

# `contract` allows fused multiply-add and nothing else: no reordering, NaN stays NaN.
_FLOAT = {
    "add": "fadd contract",
    "sub": "fsub contract",
    "mul": "fmul contract",
    "div": "fdiv",
    "neg": "fneg contract",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
}
_SIGNED = {"div": "sdiv", "lt": "icmp slt", "le": "icmp sle", "eq": "icmp eq"}
_UNSIGNED = {"div": "udiv", "lt": "icmp ult", "le": "icmp ule", "eq": "icmp eq"}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "floor": "floor",
    "ceil": "ceil",
    "roundeven": "roundeven",
}


class Instructions:
    """Spells nodes.

    `register` gives the name of a computed node at the place being written. `compute` writes an
    expression there, and gives the name of its value.
    """

    libm_prefix = ""

    def __init__(
        self,
        graph: Graph,
        lanes: int,
        register: Callable[[int], str],
        compute: Callable[[str], str],
    ) -> None:
        self._graph, self._lanes, self._register, self._compute = graph, lanes, register, compute
        self._tables: dict[bytes, str] = {}
        self.helpers: dict[str, str] = {}
        """The declarations and definitions that the expressions so far need."""

    def expression(self, node: Node) -> str:
        """Return the right-hand side that computes a node from its arguments."""
        op, args, result = node.op, node.args, self.type(node.dtype)
        source = self._graph.dtype(args[0])
        if op == "select":
            return "select " + ", ".join(map(self.typed, args))
        if op == "bitcast" or (op == "convert" and self.type(source) == result):
            return f"bitcast {self.typed(args[0])} to {result}"
        if op == "convert":
            return self._conversion(args[0], node.dtype)
        if op == "look_up":
            return self._look_up(node)
        if op in _INTRINSICS:
            return self._intrinsic(f"llvm.{_INTRINSICS[op]}.v{self._lanes}f32", result, args[0])
        if op in LIBM:
            return f"call {result} @{self._libm(op, len(args))}({', '.join(map(self.typed, args))})"
        if op == "wrap_angle":
            return f"call {result} @{self._wrap_angle()}({self.typed(args[0])})"
        if op == "not":
            return f"xor {self.typed(args[0])}, splat ({_element_type(source)} -1)"
        if op == "neg" and source != F32:
            return f"sub {result} zeroinitializer, {self.name(args[0])}"
        instructions = _FLOAT if source == F32 else _SIGNED if source.kind == "i" else _UNSIGNED
        operands = ", ".join(map(self.name, args))
        return f"{instructions.get(op, op)} {self.type(source)} {operands}"

    def _conversion(self, node: int, dtype: np.dtype[Any]) -> str:
        source, result = self._graph.dtype(node), self.type(dtype)
        if source == F32:
            return self._saturated(self.name(node), dtype)
        if dtype == F32:
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        elif dtype.itemsize < source.itemsize:
            instruction = "trunc"
        else:
            instruction = "sext" if source.kind == "i" else "zext"
        return f"{instruction} {self.typed(node)} to {result}"

    def _saturated(self, x: str, dtype: np.dtype[Any]) -> str:
        """Convert floats to integers. LLVM's `fptosi.sat` would take one lane at a time on x86."""
        floats, flags, result = self.type(F32), self.type(BOOL), self.type(dtype)
        limits, kind = np.iinfo(dtype), "fptosi" if dtype.kind == "i" else "fptoui"
        expression = f"{kind} {floats} {x} to {result}"
        for test, bound, value in (
            ("ole", limits.min, limits.min),
            ("oge", limits.max, limits.max),
            ("uno", 0, 0),
        ):
            holds = self._compute(f"fcmp {test} {floats} {x}, {_splat(np.float32(bound))}")
            cases = f"{result} {_splat(dtype.type(value))}, {result} {self._compute(expression)}"
            expression = f"select {flags} {holds}, {cases}"
        return expression

    def _look_up(self, node: Node) -> str:
        """A lane may hold any position at all, so this clips it to the table."""
        words, lanes, compute = node.detail, self._lanes, self._compute
        name = self._tables.setdefault(words, f"table{len(self._tables)}")
        if name not in self.helpers:
            data = f'[{len(words)} x i8] c"\\' + words.hex("\\")
            self.helpers[name] = f'@{name} = private constant {data}", align 64'
        position, integers = self.typed(node.args[0]), f"<{lanes} x i32>"
        flags, result, last = self.type(BOOL), self.type(node.dtype), len(words) // 4 - 1
        fits = compute(f"icmp ult {position}, splat (i32 {last})")
        clipped = compute(f"select {flags} {fits}, {position}, {integers} splat (i32 {last})")
        places = compute(f"getelementptr i32, ptr @{name}, {integers} {clipped}")
        gather = f"@llvm.masked.gather.v{lanes}{node.dtype.kind}32.v{lanes}p0"
        self.helpers[gather] = f"declare {result} {gather}(<{lanes} x ptr>, i32, {flags}, {result})"
        everywhere = f"{flags} splat (i1 1), {result} poison"
        return f"call {result} {gather}(<{lanes} x ptr> {places}, i32 4, {everywhere})"

    def _intrinsic(self, name: str, result: str, node: int) -> str:
        self.helpers[name] = f"declare {result} @{name}({self.type(self._graph.dtype(node))})"
        return f"call {result} @{name}({self.typed(node)})"

    def _libm(self, op: str, arity: int) -> str:
        """Define a function that applies the C library's `op` to each lane; return its name."""
        vector, name = self.type(F32), f"each.{op}"
        parameters = ", ".join(f"{vector} %x{k}" for k in range(arity))
        scalar = f"@{self.libm_prefix}{op}f"
        lines = [
            # The loader reserves no room for the stubs that lazy binding would need.
            f"declare float {scalar}({', '.join(['float'] * arity)}) nonlazybind",
            f"define internal {vector} @{name}({parameters}) noinline #0 {{",
        ]
        built = "poison"
        for lane in range(self._lanes):
            lines += [
                f"%x{k}.{lane} = extractelement {vector} %x{k}, i32 {lane}" for k in range(arity)
            ]
            scalars = ", ".join(f"float %x{k}.{lane}" for k in range(arity))
            lines.append(f"%y{lane} = call float {scalar}({scalars})")
            lines.append(f"%v{lane} = insertelement {vector} {built}, float %y{lane}, i32 {lane}")
            built = f"%v{lane}"
        self.helpers[name] = "\n".join([*lines, f"ret {vector} {built}\n}}"])
        return name

    def _wrap_angle(self) -> str:
        """Define a function that goes the slow way only if some lane must; return its name."""
        vector, flags, name = self.type(F32), self.type(BOOL), "wrap_angle"
        fabs = f"llvm.fabs.v{self._lanes}f32"
        self.helpers[fabs] = f"declare {vector} @{fabs}({vector})"
        sin, cos, atan2 = self._libm("sin", 1), self._libm("cos", 1), self._libm("atan2", 2)
        self.helpers[name] = f"""define internal {vector} @{name}({vector} %x) noinline #0 {{
            %size = call {vector} @{fabs}({vector} %x)
            %is_large = fcmp ogt {vector} %size, splat (float {LARGEST_ANGLE})
            %bits = bitcast {flags} %is_large to i{self._lanes}
            %any = icmp ne i{self._lanes} %bits, 0
            br i1 %any, label %slow, label %fast
        fast:
            ret {vector} %x
        slow:
            %sin = call {vector} @{sin}({vector} %x)
            %cos = call {vector} @{cos}({vector} %x)
            %wrapped = call {vector} @{atan2}({vector} %sin, {vector} %cos)
            %result = select {flags} %is_large, {vector} %wrapped, {vector} %x
            ret {vector} %result
        }}"""
        return name

    def type(self, dtype: np.dtype[Any]) -> str:
        """Return LLVM's name for a vector of `dtype`."""
        return f"<{self._lanes} x {_element_type(dtype)}>"

    def typed(self, node: int) -> str:
        """Return a node as an operand with its type."""
        return f"{self.type(self._graph.dtype(node))} {self.name(node)}"

    def name(self, node: int) -> str:
        """Return a node as an operand without its type."""
        value = self._graph.value(node)
        return self._register(node) if value is None else _splat(value)


def _splat(value: Any) -> str:
    # LLVM spells a float as the bits of the equal double.
    text = f"0x{struct.pack('>d', value).hex()}" if value.dtype == F32 else int(value)
    return f"splat ({_element_type(value.dtype)} {text})"


def _element_type(dtype: np.dtype[Any]) -> str:
    return "float" if dtype == F32 else "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
