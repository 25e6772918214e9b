"""Memory that plain-loop code allocates: too much is an error, and a failed check leaves none behind."""

import functools

from torch_mlir import ir
from torch_mlir.dialects import arith, cf, llvm, memref

from torchkiln.backend import mlir
from torchkiln.backend.runtime.control import LARGEST_SIZE

# A call lists its blocks, newest first, in nodes of two words: the next node, and the block.
_TRACKING = """
llvm.func @malloc(i64) -> !llvm.ptr
llvm.func @free(!llvm.ptr)
llvm.func internal @listed_malloc(%size: i64, %list: !llvm.ptr) -> !llvm.ptr {
  %two_words = llvm.mlir.constant(16 : i64) : i64
  %node = llvm.call @malloc(%two_words) : (i64) -> !llvm.ptr
  %block = llvm.call @malloc(%size) : (i64) -> !llvm.ptr
  %next = llvm.load %list : !llvm.ptr -> !llvm.ptr
  %block_at = llvm.getelementptr %node[1] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  llvm.store %next, %node : !llvm.ptr, !llvm.ptr
  llvm.store %block, %block_at : !llvm.ptr, !llvm.ptr
  llvm.store %node, %list : !llvm.ptr, !llvm.ptr
  llvm.return %block : !llvm.ptr
}
llvm.func internal @listed_free(%block: !llvm.ptr, %list: !llvm.ptr) attributes {no_inline} {
  llvm.br ^search(%list : !llvm.ptr)
^search(%link: !llvm.ptr):
  %node = llvm.load %link : !llvm.ptr -> !llvm.ptr
  %block_at = llvm.getelementptr %node[1] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %held = llvm.load %block_at : !llvm.ptr -> !llvm.ptr
  %is_found = llvm.icmp "eq" %held, %block : !llvm.ptr
  llvm.cond_br %is_found, ^unlink, ^search(%node : !llvm.ptr)
^unlink:
  %next = llvm.load %node : !llvm.ptr -> !llvm.ptr
  llvm.store %next, %link : !llvm.ptr, !llvm.ptr
  llvm.call @free(%node) : (!llvm.ptr) -> ()
  llvm.call @free(%block) : (!llvm.ptr) -> ()
  llvm.return
}
llvm.func internal @close_list(%status: !llvm.ptr, %list: !llvm.ptr) attributes {no_inline} {
  %null = llvm.mlir.zero : !llvm.ptr
  %zero = llvm.mlir.constant(0 : i64) : i64
  %code = llvm.load %status : !llvm.ptr -> i64
  %has_failed = llvm.icmp "ne" %code, %zero : i64
  %first = llvm.load %list : !llvm.ptr -> !llvm.ptr
  llvm.br ^test(%first : !llvm.ptr)
^test(%node: !llvm.ptr):
  %is_end = llvm.icmp "eq" %node, %null : !llvm.ptr
  llvm.cond_br %is_end, ^leave, ^drop
^drop:
  %next = llvm.load %node : !llvm.ptr -> !llvm.ptr
  %block_at = llvm.getelementptr %node[1] : (!llvm.ptr) -> !llvm.ptr, !llvm.ptr
  %block = llvm.load %block_at : !llvm.ptr -> !llvm.ptr
  %unwanted = llvm.select %has_failed, %block, %null : i1, !llvm.ptr
  llvm.call @free(%unwanted) : (!llvm.ptr) -> ()
  llvm.call @free(%node) : (!llvm.ptr) -> ()
  llvm.br ^test(%next : !llvm.ptr)
^leave:
  llvm.return
}
"""
# The status is the last argument, a memref: its allocation, address, offset, size and stride.
_STATUS_ADDRESS = -4


def check_allocations(function: ir.OpView) -> None:
    """Check each dynamic allocation's size, in floating point so that it cannot wrap, and its result."""
    message = "a tensor would have a negative size, or not fit in memory"
    for op in list(mlir.descendants(function)):
        if op.operation.name != "memref.alloc" or not len(op.operands):
            continue
        with function.context, op.location:
            i64, f64 = ir.IntegerType.get_signless(64), ir.F64Type.get()
            with ir.InsertionPoint(op):
                sizes = [arith.uitofp(f64, arith.index_cast(i64, size)) for size in op.operands]
                static = (float(size) for size in op.result.type.shape if size >= 0)
                elements = functools.reduce(arith.mulf, [*sizes, *(arith.constant(f64, n) for n in static)])
                largest = functools.reduce(arith.maximumf, sizes, elements)
                limit = arith.constant(f64, float(LARGEST_SIZE))
                cf.assert_(arith.cmpf(arith.CmpFPredicate.OLE, largest, limit), message)
            with ir.InsertionPoint.after(op):
                address = memref.extract_aligned_pointer_as_index(op.result)
                cf.assert_(
                    arith.cmpi(arith.CmpIPredicate.ne, address, arith.constant(address.type, 0)), message
                )


def free_on_failure(module: ir.Module, name: str) -> None:
    """Track a function's allocations, in the LLVM dialect, and free them if a check returns early."""
    defined = mlir.functions(module)
    function = defined[name]
    operations = [op for block in function.regions[0].blocks for op in block.operations]
    calls = [
        op for op in operations if op.operation.name == "llvm.call" and op.callee.value in ("malloc", "free")
    ]
    if not calls:
        return
    for helper, op in mlir.functions(listing := mlir.parse(_TRACKING, module.context)).items():
        if helper not in defined:
            module.body.append(op)
    del listing
    entry = function.regions[0].blocks[0]
    with module.context, function.location:
        pointer, i64 = llvm.PointerType.get(), ir.IntegerType.get_signless(64)
        with ir.InsertionPoint.at_block_begin(entry):
            head = llvm.alloca(pointer, llvm.mlir_constant(ir.IntegerAttr.get(i64, 1)), pointer)
            llvm.store(llvm.mlir_zero(pointer), head)
        for op in calls:
            listed = _call(f"listed_{op.callee.value}", [op.operands[0], head], list(op.results.types), op)
            for old, new in zip(op.results, listed.results, strict=True):
                old.replace_all_uses_with(new)
        for op in operations:
            if op.operation.name == "llvm.return":
                _call("close_list", [entry.arguments[len(entry.arguments) + _STATUS_ADDRESS], head], [], op)
    for op in calls:
        op.erase()


def _call(name: str, arguments: list[ir.Value], results: list[ir.Type], before: ir.OpView) -> ir.OpView:
    attributes = {
        "callee": ir.FlatSymbolRefAttr.get(name),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(arguments), 0]),
    }
    return ir.Operation.create("llvm.call", results, arguments, attributes, ip=ir.InsertionPoint(before))
