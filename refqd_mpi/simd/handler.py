"""The function through which XLA calls a kernel, written in LLVM IR.

XLA's foreign function interface is a set of C structs that changes between releases. The
offsets and version come from the header that the installed jaxlib ships.
"""

import ctypes
import hashlib
import re
from pathlib import Path
from typing import Any

import jax

from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.unsupported import Unsupported

HANDLER = "handler"
_KNOWN_MAJOR_VERSION = 0
_RUN_KERNEL = f"call void @{ENTRY}(ptr %buffers, i64 %batch)\nret ptr null"
_C_TYPES = {"size_t": ctypes.c_size_t, "int64_t": ctypes.c_int64, "int": ctypes.c_int}


def read_header() -> str:
    """Return the text of the installed jaxlib's `c_api.h`, or raise `Unsupported`."""
    path = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise Unsupported(f"a jaxlib without {path.name}") from error


class Header:
    """Reads constants and struct layouts from `c_api.h`. Anything unexpected is `Unsupported`."""

    def __init__(self, text: str) -> None:
        text = re.sub(r"//[^\n]*", "", text)
        self._text = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\((\w+)\);", r"void* \1;", text)

    def number(self, name: str) -> int:
        """Return the value of a macro or an enumerator."""
        return int(self._find(rf"XLA_FFI_{name}\s*=?\s*(\d+)", name))

    def offset(self, struct: str, *path: str) -> int:
        """Return the byte offset of a field, which may lie in a nested struct."""
        layout, offset = self._layout(f"XLA_FFI_{struct}"), 0
        for field in path:
            if not hasattr(layout, field):
                raise _unknown(f"{struct}.{field}")
            offset += getattr(layout, field).offset
            layout = dict(layout._fields_)[field]
        return offset

    def size(self, struct: str) -> int:
        """Return a struct's bytes."""
        return ctypes.sizeof(self._layout(f"XLA_FFI_{struct}"))

    def _layout(self, name: str) -> Any:
        if name in _C_TYPES:
            return _C_TYPES[name]
        if re.search(
            rf"typedef enum\s*\{{[^}}]*\}}\s*{name};|typedef u?int32_t {name};", self._text
        ):
            return ctypes.c_int
        fields = []
        for declaration in self._find(rf"struct {name}\s*\{{([^}}]*)\}}", name).split(";")[:-1]:
            words = re.findall(r"\w+", declaration)
            c_type = ctypes.c_void_p if "*" in declaration else self._layout(words[-2])
            fields.append((words[-1], c_type))
        return type(name, (ctypes.Structure,), {"_fields_": fields})

    def _find(self, pattern: str, what: str) -> str:
        if match := re.search(pattern, self._text):
            return match[1]
        raise _unknown(what)


def _unknown(what: str) -> Unsupported:
    return Unsupported(f"this jaxlib's foreign function interface (no {what} in c_api.h)")


def register(code: bytes, handler: int, platform: str) -> str:
    """Tell XLA the address of the handler that runs some code, and return its name there.

    The name is the same in every process, so the programs that call it can be cached.
    """
    name = f"refqd_mpi_{hashlib.sha256(code).hexdigest()[:24]}"
    function = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(function), platform=platform)
    return name


def write_handler(header: Header, n_inputs: int, n_outputs: int, run: str = _RUN_KERNEL) -> str:
    """Return the IR of an `XLA_FFI_Handler` that runs a kernel on the call's buffers.

    Args:
        run: its last lines, which have the call's `%frame`, `%buffers` and `%batch`.
    """
    major, minor = header.number("API_MAJOR"), header.number("API_MINOR")
    if major != _KNOWN_MAJOR_VERSION:
        raise Unsupported(f"version {major} of XLA's foreign function interface")
    lines: list[str] = []

    def address(name: str, base: str, offset: int) -> str:
        lines.append(f"%{name}.at = getelementptr i8, ptr %{base}, i64 {offset}")
        return f"ptr %{name}.at"

    def load(name: str, kind: str, base: str, offset: int) -> None:
        lines.append(f"%{name} = load {kind}, {address(name, base, offset)}")

    lines.append(f"define ptr @{HANDLER}(ptr %frame) nounwind {{")
    lines.append(f"%buffers = alloca ptr, i64 {n_inputs + n_outputs}")
    load("extension", "ptr", "frame", header.offset("CallFrame", "extension_start"))
    lines.append("%extended = icmp ne ptr %extension, null")
    lines.append("br i1 %extended, label %inspect, label %call\ninspect:")
    load("kind", "i32", "extension", header.offset("Metadata_Extension", "extension_base", "type"))
    lines.append(f"%asks = icmp eq i32 %kind, {header.number('Extension_Metadata')}")

    # On registration XLA calls the handler to ask which version it was built for.
    lines.append("br i1 %asks, label %answer, label %call\nanswer:")
    load("metadata", "ptr", "extension", header.offset("Metadata_Extension", "metadata"))
    for path, value in (
        (("api_version", "major_version"), major),
        (("api_version", "minor_version"), minor),
        (("traits",), 0),
    ):
        field = address(path[-1], "metadata", header.offset("Metadata", *path))
        lines.append(f"store i32 {value}, {field}")
    lines.append("ret ptr null\ncall:")

    load("args", "ptr", "frame", header.offset("CallFrame", "args", "args"))
    load("rets", "ptr", "frame", header.offset("CallFrame", "rets", "rets"))
    places = [("args", i) for i in range(n_inputs)] + [("rets", i) for i in range(n_outputs)]
    for number, (group, index) in enumerate(places):
        load(f"buffer{number}", "ptr", group, 8 * index)
        load(f"data{number}", "ptr", f"buffer{number}", header.offset("Buffer", "data"))
        lines.append(f"store ptr %data{number}, {address(f'slot{number}', 'buffers', 8 * number)}")
    # The batch is the last axis of the first buffer.
    load("rank", "i64", "buffer0", header.offset("Buffer", "rank"))
    load("dims", "ptr", "buffer0", header.offset("Buffer", "dims"))
    lines.append("%past = getelementptr i64, ptr %dims, i64 %rank")
    load("batch", "i64", "past", -8)
    return "\n".join([*lines, run, "}"])
