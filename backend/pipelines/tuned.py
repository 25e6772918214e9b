"""The tuned pipeline, from Linalg on tensors to the LLVM dialect."""

import time

from torch_mlir import ir

from torchkiln.backend import mlir, steps
from torchkiln.backend.codegen.module import write_module
from torchkiln.backend.from_linalg.function import read_function
from torchkiln.backend.from_linalg.outline import mark_unaliased
from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.pipelines import plain
from torchkiln.backend.pipelines.definitions import OPTIMISE, VECTORS_TO_LLVM
from torchkiln.backend.runtime.manifest import EntrySignature, Manifest
from torchkiln.backend.steps import Observer
from torchkiln.backend.target import Target


def lower_program(
    module: ir.Module, signature: EntrySignature, target: Target, options: CompileOptions, observer: Observer
) -> tuple[ir.Module, Manifest]:
    """Lower the function as one stage, or raise Unplannable. `module` is left as it is."""
    start = time.perf_counter()
    state = read_function(mlir.entry_function(module), signature, target)
    observer("read-loop-nests", time.perf_counter() - start, state.program)
    return lower_nests(state, signature, options, observer)


def lower_nests(
    state: ReaderState, signature: EntrySignature, options: CompileOptions, observer: Observer
) -> tuple[ir.Module, Manifest]:
    steps.run(OPTIMISE, state.program, observer, options.disabled)
    messages: list[str] = []
    outlined = [name for name in mlir.functions(state.outlined) if name != mlir.CHECK]
    plain.lower_functions(state.outlined, outlined, messages, observer if outlined else steps.unobserved)
    mark_unaliased(state.outlined, outlined)
    start = time.perf_counter()
    lowered, manifest = write_module(state.program, signature, state.literals, state.outlined, messages)
    observer("write-kernels", time.perf_counter() - start, lowered)
    steps.run(VECTORS_TO_LLVM, lowered, observer)
    return lowered, manifest
