"""What an operation means for where stages end."""

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.recurrence import is_recurrence
from torchkiln.backend.from_linalg.routines import arrays_of, is_routine

_LOOPS = ("scf.for", "scf.while")
_ELEMENT_BY_ELEMENT = (*_LOOPS, "scf.if", "tensor.insert", "tensor.cast")
# Every index that these take is a size or a position, which planning must know and check.
_SIZED = (
    "tensor.empty",
    "tensor.expand_shape",
    "tensor.extract_slice",
    "tensor.from_elements",
    "tensor.insert_slice",
    "tensor.pad",
)
_VIEWS = (
    "tensor.cast",
    "tensor.collapse_shape",
    "tensor.empty",
    "tensor.expand_shape",
    "tensor.extract_slice",
    "tensor.from_elements",
    "tensor.reshape",
    "tensor.splat",
)


def may_need_stages(function: ir.OpView) -> bool:
    """Whether the function has control flow, or takes a number out of a tensor."""
    return any(
        is_control(op)
        or name == "tensor.extract"
        or (name in _LOOPS and not all(map(mlir.is_tensor, op.results)))
        for op in function.entry_block.operations
        if (name := op.operation.name) != "linalg.generic"
    )


def is_control(op: ir.OpView) -> bool:
    """Whether `op` is control flow between stages.

    A loop that works element by element, such as a scan, is not: it becomes one kernel.
    """
    name = op.operation.name
    if name == "arith.select":
        return mlir.is_tensor(op.result) and not mlir.is_tensor(op.operands[0])
    if name not in _LOOPS or is_recurrence(op):
        return bool(name == "scf.if")
    makers = {
        inner.operation.name for inner in mlir.descendants(op) if any(map(mlir.is_tensor, inner.results))
    }
    if not makers.issubset(_ELEMENT_BY_ELEMENT):
        return True
    return "tensor.insert" not in makers and any(map(mlir.is_tensor, op.results))


def size_operands(op: ir.OpView) -> list[ir.Value]:
    name = op.operation.name
    if name == "tensor.splat":
        return list(op.dynamicSizes)
    if is_routine(op):
        return [size for array in arrays_of(op) for size in array.operands]
    if is_recurrence(op):
        return [op.operands[1]]
    return [value for value in op.operands if name in _SIZED and isinstance(value.type, ir.IndexType)]


def is_cheap(op: ir.OpView) -> bool:
    """Whether doing it again, fused into its reader, costs no more than reading a stored result."""
    if op.operation.name == "linalg.generic":
        return "reduction" not in str(op.iterator_types)
    return op.operation.name in _VIEWS


def may_fault(op: ir.OpView) -> bool:
    """Whether an integer that failed its check could make this read out of bounds, trap or never end."""
    name = op.operation.name
    return bool(len(op.regions) or name.startswith("tensor.") or "div" in name or "rem" in name)


def scale_and_offset(op: ir.OpView) -> tuple[int, int] | None:
    """(a, b) if the result is a times the first operand, plus b."""
    name = op.operation.name
    if name == "arith.index_cast" and {str(op.operands[0].type), str(op.result.type)} == {"i64", "index"}:
        return 1, 0
    if name in ("arith.muli", "arith.addi") and (number := _integer(op.operands[1])) is not None:
        return (number, 0) if name == "arith.muli" else (1, number)
    return None


def checked_nonnegative(op: ir.OpView) -> ir.Value | None:
    """The integer that a check shows not to be negative, if it does."""
    test = op.operands[0].owner
    if not isinstance(op.operands[0], ir.OpResult) or test.operation.name != "arith.cmpi":
        return None
    least = {"sge": 0, "sgt": -1}.get(str(arith.CmpIPredicate(test.attributes["predicate"].value)))
    bound = _integer(test.operands[1])
    return None if least is None or bound is None or bound < least else test.operands[0]


def _integer(value: ir.Value) -> int | None:
    is_constant = isinstance(value, ir.OpResult) and value.owner.operation.name == "arith.constant"
    return int(value.owner.attributes["value"].value) if is_constant and not mlir.is_tensor(value) else None
