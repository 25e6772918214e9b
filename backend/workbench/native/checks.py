"""Inserts run-time checks that return an error where MLIR would abort or be undefined."""

from collections.abc import Callable

from torch_mlir import ir
from torch_mlir.dialects import arith, func

from torchkiln.backend import mlir
from torchkiln.backend.workbench.context import describe_location, index_constant, size_of

_EQUAL, _AT_MOST = arith.CmpIPredicate.eq, arith.CmpIPredicate.sle


def add_size_checks(module: ir.Module) -> None:
    """Checks that dynamic sizes agree. MLIR leaves a mismatch undefined."""
    for op in list(mlir.descendants(module.operation)):
        check = _CHECKS.get(op.operation.name)
        if check and any(_is_ranked(value) and not value.type.has_static_shape for value in op.operands):
            with module.context, op.location, ir.InsertionPoint(op):
                check(op)
    _declare_check(module)


def assertions_to_checks(module: ir.Module) -> None:
    """Replaces each cf.assert, which would abort the process, by a check that returns an error."""
    for op in [op for op in mlir.descendants(module.operation) if op.operation.name == "cf.assert"]:
        with module.context, op.location, ir.InsertionPoint(op):
            zero = arith.constant(ir.IntegerType.get_signless(64), 0)
            func.CallOp([], mlir.CHECK, [op.operands[0], zero, zero]).attributes["message"] = op.msg
        op.erase()
    _declare_check(module)


def _declare_check(module: ir.Module) -> None:
    is_called = any(map(mlir.is_check, mlir.descendants(module.operation)))
    if is_called and mlir.CHECK not in mlir.functions(module):
        declared = mlir.parse(f"func.func private @{mlir.CHECK}(i1, i64, i64)", module.context)
        module.body.append(declared.body.operations[0])


def _is_ranked(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType | ir.MemRefType)


def _require(predicate: arith.CmpIPredicate, first: ir.Value, second: ir.Value, message: str) -> None:
    sizes = [arith.index_cast(ir.IntegerType.get_signless(64), size) for size in (first, second)]
    call = func.CallOp([], mlir.CHECK, [arith.cmpi(predicate, first, second), *sizes])
    where = describe_location(ir.Location.current)
    call.attributes["message"] = ir.StringAttr.get(f"{message} ({where})" if where else message)


def _check_generic(op: ir.OpView) -> None:
    accesses = [
        (number, axis, index)
        for number, (value, indexing) in enumerate(zip(op.operands, op.indexing_maps, strict=True))
        if _is_ranked(value)
        for axis, index in enumerate(indexing.value.results)
    ]
    loops: dict[int, tuple[ir.Value, str]] = {}
    for number, axis, index in accesses:
        if isinstance(index, ir.AffineDimExpr):
            size, name = size_of(op.operands[number], axis), f"axis {axis} of operand {number}"
            first, first_name = loops.setdefault(index.position, (size, name))
            if first_name != name:
                _require(
                    _EQUAL, first, size, f"sizes must agree, but {first_name} is {{0}} and {name} is {{1}}"
                )
    extents = {position: size for position, (size, _) in loops.items()}
    for number, axis, index in accesses:
        if isinstance(index, ir.AffineAddExpr | ir.AffineMulExpr) and (last := _largest(index, extents)):
            message = f"a window needs {{0}} elements on axis {axis} of operand {number}, which has {{1}}"
            _require(
                _AT_MOST, arith.addi(last, index_constant(1)), size_of(op.operands[number], axis), message
            )


def _largest(index: ir.AffineExpr, extents: dict[int, ir.Value]) -> ir.Value | None:
    """The value of an index in the last iteration, or None unless it is made of sums and products."""
    if isinstance(index, ir.AffineConstantExpr):
        return index_constant(index.value)
    if isinstance(index, ir.AffineDimExpr):
        return arith.subi(extents[index.position], index_constant(1)) if index.position in extents else None
    if not isinstance(index, ir.AffineAddExpr | ir.AffineMulExpr):
        return None
    left, right = _largest(index.lhs, extents), _largest(index.rhs, extents)
    combine = arith.addi if isinstance(index, ir.AffineAddExpr) else arith.muli
    return None if left is None or right is None else combine(left, right)


def _check_same(first: ir.Value, second: ir.Value, axes: list[int]) -> None:
    for axis in axes:
        message = f"sizes must agree on axis {axis}, but are {{0}} and {{1}}"
        _require(_EQUAL, size_of(first, axis), size_of(second, axis), message)


def _check_cast(op: ir.OpView) -> None:
    if _is_ranked(op.result):
        kind = op.result.type
        _check_same(
            op.source, op.result, [axis for axis in range(kind.rank) if not kind.is_dynamic_dim(axis)]
        )


def _check_concat(op: ir.OpView) -> None:
    first, *others = op.operands
    for other in others:
        _check_same(first, other, [axis for axis in range(first.type.rank) if axis != op.dim.value])


def _check_copy(op: ir.OpView) -> None:
    if all(map(_is_ranked, op.operands)):
        _check_same(op.source, op.target, list(range(op.source.type.rank)))


_CHECKS: dict[str, Callable[[ir.OpView], None]] = {
    "linalg.generic": _check_generic,
    "tensor.cast": _check_cast,
    "memref.cast": _check_cast,
    "tensor.concat": _check_concat,
    "memref.copy": _check_copy,
}
