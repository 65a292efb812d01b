"""The handler through which XLA starts a kernel on a GPU, written in LLVM IR.

It asks XLA's foreign function interface for the program's stream, and hands the kernel to the
driver's `cuLaunchKernel`. Both interfaces are public.
"""

from refqd_mpi.common.cuda_driver import LoadedKernel
from refqd_mpi.simd.handler import Header, write_handler

_THREADS = 32
"""In a block. A step takes nearly all of a thread's registers, and small blocks spread best."""
_UNKNOWN_ERROR = "cuLaunchKernel failed"


def write_launcher(header: Header, n_inputs: int, n_outputs: int, kernel: LoadedKernel) -> str:
    """Return the IR of an `XLA_FFI_Handler`. It holds addresses, so it serves one process."""
    lines: list[str] = []
    emit, n_buffers = lines.append, n_inputs + n_outputs

    def field(base: str, struct: str, name: str) -> str:
        place = f"%{base}.{name}"
        emit(f"{place} = getelementptr i8, ptr %{base}, i64 {header.offset(struct, name)}")
        return f"ptr {place}"

    def call_xla(result: str, function: str, **fields: str) -> None:
        struct, size = f"{function}_Args", header.size(f"{function}_Args")
        emit(f"%{function} = alloca [{size} x i8], align 8")
        for name, value in {"struct_size": f"i64 {size}", "extension_start": "ptr null"}.items():
            emit(f"store {value}, {field(function, struct, name)}")
        for name, value in fields.items():
            emit(f"store {value}, {field(function, struct, name)}")
        emit(f"%{function}.code = load ptr, {field('api', 'Api', f'XLA_FFI_{function}')}")
        emit(f"%{result} = call ptr %{function}.code(ptr %{function})")

    emit(f"%api = load ptr, {field('frame', 'CallFrame', 'api')}")
    emit(f"%context = load ptr, {field('frame', 'CallFrame', 'ctx')}")
    call_xla("no_stream", "Stream_Get", ctx="ptr %context", stream="ptr null")
    emit("%has_stream = icmp eq ptr %no_stream, null")
    emit("br i1 %has_stream, label %launch, label %pass_on\npass_on:\nret ptr %no_stream\nlaunch:")
    emit("%stream = load ptr, ptr %Stream_Get.stream")

    # The driver takes the address of each parameter.
    emit(f"%parameters = alloca ptr, i64 {n_buffers + 1}")
    emit("%size = alloca i64\nstore i64 %batch, ptr %size")
    for n in range(n_buffers + 1):
        emit(f"%parameter{n} = getelementptr ptr, ptr %parameters, i64 {n}")
        emit(f"store ptr {'%size' if n == n_buffers else f'%slot{n}.at'}, ptr %parameter{n}")
    emit(f"%threads = add i64 %batch, {_THREADS - 1}\n%whole = udiv i64 %threads, {_THREADS}")
    emit("%blocks = trunc i64 %whole to i32")
    grid, block = "i32 %blocks, i32 1, i32 1", f"i32 {_THREADS}, i32 1, i32 1"
    rest = "i32 0, ptr %stream, ptr %parameters, ptr null"
    launch = f"{_at(kernel.launch)}(ptr {_at(kernel.handle)}, {grid}, {block}, {rest})"
    emit(f"%status = call i32 {launch}")
    emit("%launched = icmp eq i32 %status, 0")
    emit("br i1 %launched, label %done, label %failed\ndone:\nret ptr null\nfailed:")

    emit("%named = alloca ptr")
    emit(f"call i32 {_at(kernel.error_name)}(i32 %status, ptr %named)")
    emit("%name = load ptr, ptr %named\n%is_unknown = icmp eq ptr %name, null")
    emit("%message = select i1 %is_unknown, ptr @unknown, ptr %name")
    code = header.number("Error_Code_INTERNAL")
    call_xla("error", "Error_Create", message="ptr %message", errc=f"i32 {code}")
    emit("ret ptr %error")
    text = f'@unknown = private constant [{len(_UNKNOWN_ERROR) + 1} x i8] c"{_UNKNOWN_ERROR}\\00"'
    return "\n".join([write_handler(header, n_inputs, n_outputs, "\n".join(lines)), text])


def _at(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"
