"""Plain loops, by upstream passes alone: the reference pipeline, and the fallback of the tuned one."""

from collections.abc import Sequence

from torch_mlir import ir

from torchkiln.backend import mlir, steps
from torchkiln.backend.passes.allocations import check_allocations, free_on_failure
from torchkiln.backend.passes.checks import return_on_failure
from torchkiln.backend.passes.empty_sizes import guard_divisions_by_sizes
from torchkiln.backend.pipelines.definitions import LOOPS_TO_LLVM, TO_LOOPS
from torchkiln.backend.runtime.manifest import EntrySignature, KernelInfo, Manifest
from torchkiln.backend.steps import Observer, PipelineStep
from torchkiln.backend.target import Target


def lower_functions(module: ir.Module, names: Sequence[str], messages: list[str], observer: Observer) -> None:
    """Lower to the LLVM dialect. The named functions gain a last argument, for the status of checks."""

    def lower_checks(module: ir.Module) -> None:
        found = mlir.functions(module)
        for name in names:
            guard_divisions_by_sizes(found[name])
            check_allocations(found[name])
            return_on_failure(found[name], messages)
        if mlir.CHECK in found:
            found[mlir.CHECK].erase()

    def list_allocations(module: ir.Module) -> None:
        for name in names if messages else ():
            free_on_failure(module, name)

    checks, listing = (
        PipelineStep("lower-checks", lower_checks),
        PipelineStep("list-allocations", list_allocations),
    )
    steps.run([*TO_LOOPS, checks, *LOOPS_TO_LLVM, listing], module, observer)


def lower_program(
    module: ir.Module, signature: EntrySignature, target: Target, observer: Observer
) -> Manifest:
    function = mlir.entry_function(module)
    kernels = tuple(
        KernelInfo(op.operation.name, "loops", mlir.node_names(op.location), plain_loops=True)
        for op in function.entry_block.operations
        if op.operation.name.startswith(("linalg.", "scf."))
    )
    with module.context:
        read_only = ir.DictAttr.get({"bufferization.writable": ir.BoolAttr.get(False)})
        function.attributes["arg_attrs"] = ir.ArrayAttr.get([read_only] * len(function.type.inputs))
        function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
    messages: list[str] = []
    lower_functions(module, [mlir.ENTRY], messages, observer)
    return Manifest("memref", target.level, signature, kernels, tuple(messages))
