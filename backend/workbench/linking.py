"""Readies a module for MLIR's standard C interface, and makes it native once a pipeline has lowered it."""

import ctypes
from pathlib import Path

from torch_mlir import ir
from torch_mlir.dialects import arith, func, llvm

from torchkiln.backend import mlir
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.runtime.library import load_support_libraries
from torchkiln.backend.runtime.manifest import KernelInfo, Manifest
from torchkiln.backend.target import Target
from torchkiln.backend.workbench.applying import lowering_failed
from torchkiln.backend.workbench.calling import RELEASE, STATUS, StandardExecutable
from torchkiln.backend.workbench.interface import Interface, add_argument_attributes

_SUPPORT = Path(__file__).with_name("support.mlir")
_ALLOCATORS = ("malloc", "aligned_alloc", "free")


def request_c_interface(module: ir.Module, entry: str) -> None:
    """Tensor arguments are also made read-only, or bufferization would overwrite inputs and weights."""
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


def assertions_to_checks(module: ir.Module) -> None:
    """A lowered cf.assert would abort the process."""
    assertions = [op for op in mlir.descendants(module.operation) if op.operation.name == "cf.assert"]
    if assertions and mlir.CHECK not in mlir.functions(module):
        declared = mlir.parse(f"func.func private @{mlir.CHECK}(i1, i64, i64)", module.context)
        module.body.append(declared.body.operations[0])
    for op in assertions:
        with module.context, op.location, ir.InsertionPoint(op):
            zero = arith.constant(ir.IntegerType.get_signless(64), 0)
            func.CallOp([], mlir.CHECK, [op.operands[0], zero, zero]).attributes["message"] = op.msg
        op.erase()


def link(
    module: ir.Module, entry: str, interface: Interface, kernels: tuple[KernelInfo, ...], target: Target
) -> StandardExecutable:
    """`module` must hold only the LLVM dialect, and is used up."""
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
    return StandardExecutable(
        manifest, library, code, {}, wrapper=wrapper, interface=interface, out_parameters=out_parameters
    )


def _has_out_parameters(module: ir.Module, wrapper: str, interface: Interface) -> bool:
    """Whether results became arguments. Refuses any other change of signature, which would crash the call."""
    functions = mlir.functions(module)
    if wrapper not in functions:
        raise lowering_failed(f"The pipeline left no {wrapper}, the C interface through which code is called")
    taken = len(functions[wrapper].regions[0].blocks[0].arguments)
    inner = functions.get(wrapper.removeprefix("_mlir_ciface_"))
    returns = inner is None or str(inner.function_type.value.return_type) != "!llvm.void"
    results = interface.results
    by_pointer = len(results) > 1 or any(slot.kind != "scalar" for slot in results)
    if returns == bool(results) and taken == len(interface.arguments) + by_pointer:
        return False
    static = all(slot.kind != "scalar" and None not in slot.shape for slot in results)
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
