"""Translates PTX into C, by NVIDIA's manual of that language, so that a CPU can run a GPU's code.

It knows what LLVM emits for one thread, and raises on anything else. `approx` is taken as exact.
"""

import re

PRELUDE = """
#include <math.h>
#include <stdint.h>
#include <string.h>
typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef float f32; typedef double f64; typedef __int128 s128; typedef unsigned __int128 u128;
typedef union { u8 u8; u16 u16; u32 u32; u64 u64; s8 s8; s16 s16; s32 s32; s64 s64;
                f32 f32; f64 f64; } Register;
static __thread u32 ctaid, ntid, tid, carry;
static f32 towards_zero(long double x) { return fabsl((f32)x) > fabsl(x) ? nextafterf(x, 0) : x; }
static f64 saturate(f64 x, f64 low, f64 high) { return x != x ? 0 : fmin(fmax(x, low), high); }
static u32 permute(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int i = 0; i < 4; i++) {
    int chosen = selectors >> 4 * i & 15; s8 byte = bytes >> 8 * (chosen & 7);
    result |= (u32)(u8)(chosen & 8 ? byte >> 7 : byte) << 8 * i;
  }
  return result;
}
"""
SHARED = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}"}
SHARED |= {"neg": "-{0}", "mov": "{0}", "cvta": "{0}"}
FLOAT = SHARED | {
    **{name: f"{name}{{f}}({{0}})" for name in ("sqrt", "sin", "cos")},
    **{name: f"f{name}{{f}}({{0}}, {{1}})" for name in ("min", "max")},
    "fma": "fma{f}({0}, {1}, {2})",
    "abs": "fabs{f}({0})",
    "rcp": "1 / {0}",
    "rsqrt": "1 / sqrt({0})",
    "ex2": "exp2({0})",
    "lg2": "log2({0})",
    "copysign": "copysign{f}({1}, {0})",
}
INTEGER = SHARED | {
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "rem": "{0} % {1}",
    "mad": "{0} * {1} + {2}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "prmt": "permute((u64){1} << 32 | {0}, {2})",
}
ORDERS = {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
TESTS = {name: f"{{0}} {sign} {{1}}" for name, sign in ORDERS.items()}
TESTS |= {"ne": "{0} < {1} || {0} > {1}", "nan": "{0} != {0} || {1} != {1}"}
TESTS |= {f"{name}u": f"{TESTS[name]} || {TESTS['nan']}" for name in (*ORDERS, "ne")}
TESTS |= {"num": f"!({TESTS['nan']})"}
ROUNDINGS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


def to_c(ptx):
    """Return C with `void kernel(void **parameters, block, size, thread)`."""
    lines, ptx = [PRELUDE], re.sub(r"//.*", "", ptx).replace("$", "_")
    for name, size, values in re.findall(r"\.global .*?\.b8 (\w+)\[(\d+)\] = (\{.*?\});", ptx):
        lines.append(f"static _Alignas(64) u8 {name}[{size}] = {values};")
    functions = r"\.(entry|func)\s+(\([^)]*\))?\s*(\w+)\s*\(([^)]*)\)\s*(?:;|\{(.*?)\n\}\n)"
    for kind, result, name, given, body in re.findall(functions, ptx, re.DOTALL):
        parameters = re.findall(r"(\w+)(?:\[\d+\])?\s*(?:,|$|\))", f"{result},{given}")
        if kind == "entry":
            lines.append(f"void {name}(void **given, u32 block, u32 size, u32 thread) {{")
            lines.append("ctaid = block, ntid = size, tid = thread;")
            lines += [f"u8 *{word} = given[{n}];" for n, word in enumerate(parameters)]
        else:
            signature = ", ".join(f"u8 *{word}" for word in parameters)
            lines.append(f"static void {name}({signature}) {'{' if body else ';'}")
        parts = re.findall(r"\s*([{}]|\w+:|[^;]+;)", body)
        lines += [*map(_statement, parts), "}" * bool(body)]
    return "\n".join(lines)


def _statement(text):
    if not text.endswith(";"):
        return f"{text};"
    text = " ".join(text[:-1].split())
    if declared := re.fullmatch(r"\.reg \.\w+ %(\w+)(?:<(\d+)>)?", text):
        return f"Register {declared[1]}_[{declared[2] or 1}];"
    if declared := re.fullmatch(r"\.(?:param|local) .*?(\w+)(?:\[(\d+)\])?", text):
        return f"_Alignas(16) u8 {declared[1]}[{declared[2] or 8}];"
    if guard := re.fullmatch(r"@(!?)(\S+) (.*)", text):
        return f"if ({guard[1]}{_value(guard[2], 'u8')}) {{ {_statement(guard[3] + ';')} }}"
    if text.startswith((".pragma", "ret")):
        return "return;" * text.startswith("ret")
    opcode, operands = text.split(" ", 1)
    if opcode.startswith("call"):
        result, function, *given = re.findall(r"\w+", operands)
        return f"{function}({', '.join([result, *given])});"
    return _instruction(*opcode.split("."), operands=re.split(", ?", operands))


def _instruction(name, *modifiers, operands):
    if name == "bra":
        return f"goto {operands[0]};"
    assert not {"rm", "rp", "sat", "v2", "v4"} & set(modifiers), (name, modifiers)
    kind, (target, *sources) = _type(modifiers[-1]), operands
    values, bits = [_value(source, kind) for source in sources], int(kind[1:])
    if name == "st":
        return f"*({kind} *)({_address(target)}) = {values[0]};"
    if name == "ld":
        value = f"*({kind} *)({_address(sources[0])})"
    elif name == "setp":
        kind, value = "u8", TESTS[modifiers[0]].format(*values)
    elif name == "selp":
        value = f"{_value(sources[2], 'u8')} ? {values[0]} : {values[1]}"
    elif name == "cvt":
        kind, value = _type(modifiers[-2]), _converted(values[0], modifiers)
    elif name in ("shl", "shr"):  # Both saturate their counts.
        count, wide = _value(sources[1], "u32"), f"({kind[0]}128){values[0]}"
        value = f"{wide} {'<<' if name == 'shl' else '>>'} ({count} < {bits} ? {count} : {bits})"
    elif name == "shf":
        assert modifiers[1] == "wrap"
        both, count = f"((u64){values[1]} << 32 | {values[0]})", f"({values[2]} & 31)"
        value = f"{both} << {count} >> 32" if modifiers[0] == "l" else f"{both} >> {count}"
    elif name == "bfe":
        start, length = (int(source) for source in sources[1:])
        value = f"({kind})((u64){values[0]} << {bits - start - length}) >> {bits - length}"
    elif modifiers[0] == "rz":
        exact = FLOAT[name].format(*(f"(long double){value}" for value in values), f="l")
        value = f"towards_zero({exact})"
    elif modifiers == ("lo", "cc", "u32"):
        low = f"(u64)(u32)({values[0]} * {values[1]}) + {values[2]}"
        value = f"carry = ({low}) >> 32, {low}"
    elif (name, *modifiers) == ("madc", "hi", "u32"):
        value = f"((u64){values[0]} * {values[1]} >> 32) + {values[2]} + carry"
    elif modifiers[0] == "wide":
        kind = f"{kind[0]}{2 * bits}"
        rest = (_value(source, kind) for source in sources[2:])
        value = INTEGER[name].format(f"({kind}){values[0]}", values[1], *rest)
    elif modifiers[0] == "hi":
        value = f"({kind[0]}128){values[0]} * {values[1]} >> {bits}"
    else:
        assert "NaN" not in modifiers
        value = (FLOAT if kind[0] == "f" else INTEGER)[name].format(*values, f="f" * (bits == 32))
        value = f"({value}) & 1" if modifiers[-1] == "pred" else value
    # An integer fills the register, which may be wider than the instruction's type.
    return f"{_register(target)}.{kind if kind[0] == 'f' else 'u64'} = ({kind})({value});"


def _converted(value, modifiers):
    *options, target, source = modifiers
    value = f"{ROUNDINGS.get(options[0], '') if options else ''}({value})"
    if source[0] != "f" or target[0] == "f":
        return value
    bits, is_signed = int(target[1:]), target[0] == "s"
    return f"saturate({value}, {-is_signed * 2.0 ** (bits - 1)}, {2.0 ** (bits - is_signed) - 1})"


def _type(name):
    return "u8" if name == "pred" else name.replace("b", "u")


def _register(name):
    family, number = re.fullmatch(r"%([a-zA-Z_]+)(\d*)", name).groups()
    return f"{family}_[{number or 0}]"


def _value(operand, kind):
    if re.fullmatch(r"%\w+\.x", operand):
        return operand[1:-2]
    if operand.startswith("%"):
        return f"{_register(operand)}.{kind}"
    if operand[:2] in ("0f", "0d"):
        return f"((Register){{.u64 = 0x{operand[2:]}ull}}).{kind}"
    return f"(({kind}){operand}{'ull' * (operand[-1].isdigit() and operand[0] in '-0123456789')})"


def _address(operand):
    base, _, offset = operand.strip("[]").partition("+")
    return f"{_value(base, 'u64')} + {offset or 0}"
