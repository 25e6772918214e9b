"""Run-time checks in plain-loop code: a failed one returns with a status, where MLIR would abort."""

from torch_mlir import ir
from torch_mlir.dialects import arith, cf, func, memref, ub

from torchkiln.backend import mlir


def return_on_failure(function: ir.OpView, messages: list[str]) -> None:
    """Give `function` a last argument for the status. Its control flow must already be branches."""
    with function.context, function.location:
        i64 = ir.IntegerType.get_signless(64)
        status = _append_argument(function, ir.MemRefType.get([3], i64))
        failed = function.body.blocks.append(i64, i64, i64)
        with ir.InsertionPoint(failed):
            for index, word in enumerate(failed.arguments):
                memref.store(word, status, [arith.constant(ir.IndexType.get(), index)])
            func.ReturnOp([ub.poison(result) for result in function.type.results])
        # Last first, so that each operation moves at most once.
        for check in reversed([op for op in mlir.descendants(function) if mlir.is_check(op)]):
            messages.append(mlir.check_message(check))
            _branch_at(check, failed, len(messages))


def _append_argument(function: ir.OpView, kind: ir.Type) -> ir.Value:
    signature = function.type
    function.attributes["function_type"] = ir.TypeAttr.get(
        ir.FunctionType.get([*signature.inputs, kind], signature.results)
    )
    if "arg_attrs" in function.attributes:
        del function.attributes["arg_attrs"]
    return function.entry_block.add_argument(kind, function.location)


def _branch_at(check: ir.OpView, failed: ir.Block, number: int) -> None:
    block = check.operation.block
    operations = list(block.operations)
    passed = block.create_after()
    for op in operations[operations.index(check) + 1 :]:
        passed.append(op)
    i64 = ir.IntegerType.get_signless(64)
    with ir.InsertionPoint(block):
        condition, *values = check.operands
        words = [arith.constant(i64, number), *(values or [arith.constant(i64, 0)] * 2)]
        cf.CondBranchOp(condition, [], words, passed, failed)
    check.erase()
