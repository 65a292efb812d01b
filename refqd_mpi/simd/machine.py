"""Turns LLVM IR into object code for a processor, and loads it into this process."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from refqd_mpi.common import cache
from refqd_mpi.common.processor import host_name_and_features


@dataclass(frozen=True)
class Processor:
    """The processor that code is generated for, in LLVM's terms."""

    triple: str
    name: str
    features: str = ""

    @staticmethod
    def host() -> "Processor":
        """Return the processor that this process runs on."""
        return Processor(llvm.get_process_triple(), *host_name_and_features())

    @property
    def lanes(self) -> int:
        """The floats in the widest vector register: 16 with AVX-512, 8 with AVX, or else 4."""
        features = self.features.split(",")
        return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


def target_machine(processor: Processor) -> Any:
    """Return LLVM's back end for the processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        cpu=processor.name, features=processor.features, opt=2, reloc="pic", codemodel="small"
    )


def assemble(
    ir: str, processor: Processor, optimise: bool = False, routines: Sequence[str] = ()
) -> bytes:
    """Return object code. A graph has folded and merged already, and only needs its registers.

    Args:
        routines: the IR of functions that it calls. These are always optimised.
    """
    machine = target_machine(processor)
    module = module_of(ir, processor, machine, optimise)
    for routine in routines:
        module.link_in(module_of(routine, processor, machine, optimise=True))
    return bytes(machine.emit_object(module))


def module_of(ir: str, processor: Processor, machine: Any, optimise: bool) -> Any:
    """Return checked IR for a `target_machine`, with its variables moved to registers."""
    module = llvm.parse_assembly(ir)
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    if optimise:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
    passes.run(module, builder)
    return module


def optimised(ir: str, processor: Processor) -> bytes:
    """Return optimised object code through the disk cache, since every rank needs it to start."""
    identity = [ir, repr(processor), llvmlite.__version__, Path(__file__).read_text("utf-8")]
    return cache.cached("routines/code", identity, lambda: assemble(ir, processor, optimise=True))


@functools.cache
def load(code: bytes, symbol: str) -> int:
    """Map object code into this process for good, and return the address of `symbol`."""
    machine = target_machine(Processor.host())
    # llvmlite's own memory manager keeps code and constants within reach of each other.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine, use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = int(engine.get_function_address(symbol))
    engine.detach()  # XLA cannot forget a handler, so its code must never be freed.
    return address
