"""Lowers TOSA to Linalg without its run-time test for broadcasting, where none can happen.

TOSA repeats a dynamic axis that turns out to have size 1, so the upstream pass puts an `scf.if` before each
operand. Those would cut the function into stages, and nothing would be fused.
"""

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.steps import passes

# On a function: the operands of each TOSA operation have equal sizes wherever they are dynamic.
STATIC_BROADCASTS = "torchkiln.static_broadcasts"

_UPSTREAM = passes("tosa-to-linalg", on_functions=True)


def tosa_to_linalg(module: ir.Module) -> None:
    marked = [each for each in mlir.functions(module).values() if STATIC_BROADCASTS in each.attributes]
    own = {op for function in marked for op in _branches_and_maxima(function)}
    _UPSTREAM.apply(module)
    for op in [op for function in marked for op in _branches_and_maxima(function) if op not in own]:
        # A branch gives its operand as it is unless the size is 1, and a maximum is of equal sizes.
        source = op.regions[1].blocks[0].operations[0] if op.regions else op
        op.results[0].replace_all_uses_with(source.operands[0])
        op.erase()


def _branches_and_maxima(function: ir.OpView) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name == "scf.if" or (op.name == "arith.maxui" and isinstance(op.result.type, ir.IndexType)):
            found.append(op)
        return ir.WalkResult.SKIP if op.name == "linalg.generic" else ir.WalkResult.ADVANCE

    function.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found
