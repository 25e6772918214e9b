"""Keeps long sums accurate, in both pipelines."""

import math

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.backend import mlir
from torchkiln.backend.loop_ir.scalar_ops import LONGEST_NARROW_SUM


def widen_long_sums(module: ir.Module) -> None:
    """Add in float64. Contractions stay as they are, as they do in eager."""
    for op in list(mlir.descendants(module.operation)):
        if op.operation.name == "linalg.generic" and _is_plain_sum(op) and _length(op) > LONGEST_NARROW_SUM:
            with module.context, op.location:
                _widen(op)


def _is_plain_sum(op: ir.OpView) -> bool:
    body = op.region.blocks[0]
    if len(op.results) != 1 or len(op.inputs) != 1 or len(body.operations) < 2:
        return False
    *before, add, end = body.operations
    if any(each.operation.name == "arith.mulf" for each in before) and any(
        each.operation.name == "tensor.extract" for each in before
    ):
        return False  # a contraction, one of whose factors has no indexing map
    running = body.arguments[1]
    return (
        add.operation.name == "arith.addf"
        and isinstance(running.type, ir.F32Type)
        and end.operands[0] == add.result
        and running in list(add.operands)
        and len(list(running.uses)) == 1
    )


def _length(op: ir.OpView) -> float:
    source, result = op.inputs[0].type, op.result.type
    if not isinstance(source, ir.RankedTensorType):
        return 0
    sizes = [
        math.inf if source.is_dynamic_dim(axis) else source.shape[axis]
        for axis, index in enumerate(op.indexing_maps[0].value.results)
        if isinstance(index, ir.AffineDimExpr) and "reduction" in str(op.iterator_types[index.position])
    ]
    return math.prod(sizes) if result.rank < len(op.iterator_types) else 0


def _widen(op: ir.OpView) -> None:
    f64, narrow = ir.F64Type.get(), op.result.type
    wide = ir.RankedTensorType.get(narrow.shape, f64)
    op.attributes[mlir.WIDENED] = ir.UnitAttr.get()
    body = op.region.blocks[0]
    *_, add, _ = body.operations
    term = 1 - list(add.operands).index(body.arguments[1])
    with ir.InsertionPoint(add):
        add.operands[term] = arith.extf(f64, add.operands[term])
    with ir.InsertionPoint(op):
        op.operands[1] = arith.extf(wide, op.operands[1])
    for value, kind in ((body.arguments[1], f64), (add.result, f64), (op.result, wide)):
        value.set_type(kind)
    with ir.InsertionPoint.after(op):
        rounded = arith.TruncFOp(narrow, op.result)
    op.result.replace_all_uses_except(rounded.result, rounded.operation)
