"""Requests MLIR's C interface for a function, and compiles the lowered module to native code."""

import ctypes
from pathlib import Path

from torch_mlir import ir
from torch_mlir.dialects import llvm

from torchkiln.backend import mlir
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.runtime.library import load_support_libraries
from torchkiln.backend.runtime.manifest import KernelInfo, Manifest
from torchkiln.backend.target import Target
from torchkiln.backend.workbench.native.calling import RELEASE, STATUS, CInterfaceExecutable
from torchkiln.backend.workbench.native.interface import EntryInterface, add_argument_attributes
from torchkiln.backend.workbench.passes.applying import lowering_failed

_SUPPORT = Path(__file__).with_name("support.mlir")
_ALLOCATORS = ("malloc", "aligned_alloc", "free")


def request_c_interface(module: ir.Module, entry: str) -> None:
    """Asks for a C wrapper, and makes tensor arguments read-only so that bufferization spares them."""
    function = mlir.functions(module)[entry]
    if function.operation.name != "func.func":
        return
    with module.context:
        function.attributes["llvm.emit_c_interface"] = ir.UnitAttr.get()
        if "sym_visibility" in function.attributes:
            del function.attributes["sym_visibility"]
        read_only = {"bufferization.writable": ir.BoolAttr.get(False)}
    add_argument_attributes(
        function, [read_only if "tensor<" in str(k) else {} for k in function.type.inputs]
    )


def link(
    module: ir.Module, entry: str, interface: EntryInterface, kernels: tuple[KernelInfo, ...], target: Target
) -> CInterfaceExecutable:
    """Compiles a module in the LLVM dialect to an executable. It changes the module."""
    wrapper = f"_mlir_ciface_{entry}"
    for name, function in mlir.functions(module).items():
        if name.removeprefix("_mlir_ciface_") in (*_ALLOCATORS, mlir.CHECK):
            function.erase()
    out_parameters = _has_out_parameters(module, wrapper, interface)
    calls = [
        op for op in mlir.descendants(module.operation) if op.operation.name == "llvm.call" and op.callee
    ]
    _check_callees({call.callee.value for call in calls}, module)
    messages: list[str] = []
    with module.context:
        for call in reversed(calls):
            if call.callee.value in _ALLOCATORS:
                call.callee = ir.FlatSymbolRefAttr.get(f"torchkiln_{call.callee.value}")
            elif call.callee.value == mlir.CHECK:
                messages.append(call.attributes["message"].value if "message" in call.attributes else "sizes")
                _return_on_failure(call, len(messages))
    support = mlir.parse(_SUPPORT.read_text(), module.context)
    for op in list(support.body.operations):
        module.body.append(op)
    library, code = build_native(module, target, (wrapper, RELEASE, STATUS))
    manifest = Manifest("memref", target.level, interface.signature, kernels, tuple(messages))
    return CInterfaceExecutable(
        manifest, library, code, {}, wrapper=wrapper, interface=interface, out_parameters=out_parameters
    )


def _has_out_parameters(module: ir.Module, wrapper: str, interface: EntryInterface) -> bool:
    """Whether results became arguments. Refuses any other change of signature, which would crash the call."""
    functions = mlir.functions(module)
    if wrapper not in functions:
        raise lowering_failed(f"The pipeline left no {wrapper}, the C interface through which code is called")
    taken = len(functions[wrapper].regions[0].blocks[0].arguments)
    inner = functions.get(wrapper.removeprefix("_mlir_ciface_"))
    returns = inner is None or str(inner.function_type.value.return_type) != "!llvm.void"
    results = interface.results
    by_pointer = len(results) > 1 or any(value.kind != "scalar" for value in results)
    if returns == bool(results) and taken == len(interface.arguments) + by_pointer:
        return False
    static = all(value.kind != "scalar" and None not in value.shape for value in results)
    if static and not returns and taken == len(interface.arguments) + len(results):
        return True
    raise lowering_failed("The pipeline changed the function's arguments or results, so it cannot be called")


def _check_callees(names: set[str], module: ir.Module) -> None:
    load_support_libraries()
    functions, process = mlir.functions(module), ctypes.CDLL(None)
    absent = [
        name
        for name in sorted(names & functions.keys())
        if not len(functions[name].regions[0].blocks) and not hasattr(process, name)
    ]
    if absent:
        raise lowering_failed(
            f"The code calls {', '.join(absent)}, but only the C and maths libraries are linked, and not "
            "MLIR's runner utilities. Return a value rather than print it"
        )


def _return_on_failure(check: ir.OpView, number: int) -> None:
    block, function = check.operation.block, check.operation.parent
    operations = list(block.operations)
    failed, passed = block.create_after(), block.create_after()
    for op in operations[operations.index(check) + 1 :]:
        passed.append(op)
    condition, first, second = check.operands
    with check.location:
        with ir.InsertionPoint(block):
            llvm.CondBrOp(condition, [], [], passed, failed)
        with ir.InsertionPoint(failed):
            code = llvm.mlir_constant(ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number))
            llvm.CallOp(None, [code, first, second], [], [], callee="torchkiln_fail")
            returned = function.attributes["function_type"].value.return_type
            llvm.ReturnOp(arg=None if str(returned) == "!llvm.void" else llvm.mlir_zero(returned))
    check.erase()
