"""NVIDIA's libdevice, which gives a GPU the rare functions that a CPU has from the C library."""

import os
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from refqd_mpi.simd.codegen import ENTRY
from refqd_mpi.simd.unsupported import Crash

PREFIX = "__nv_"
_FILE = "nvvm/libdevice/libdevice.10.bc"


def find_libdevice() -> Path | None:
    """Return the file that JAX's CUDA packages have installed, or else that of a CUDA toolkit."""
    packaged = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/{_FILE}"))
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", _FILE)
    return next(packaged, toolkit if toolkit.is_file() else None)


def link_libdevice(module: Any, target: Any) -> None:
    """Add to an LLVM module the functions that it calls, if any, and inline what asks for it."""
    if wanted := [f.name for f in module.functions if f.name.startswith(PREFIX)]:
        if not (path := find_libdevice()):
            name = wanted[0].removeprefix(PREFIX).removesuffix("f")
            raise Crash(LookupError(f"{name} needs NVIDIA's libdevice; set CUDA_HOME"))
        library = llvm.parse_bitcode(path.read_bytes())
        library.triple, library.data_layout = module.triple, module.data_layout
        module.link_in(library)
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name != ENTRY:
                symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
