"""Loads a square block whose rows are contiguous, and transposes it in registers."""

from collections.abc import Sequence

from torchkiln.backend.codegen.evaluator import Evaluator, Lane
from torchkiln.backend.codegen.writer import SSAValue, Writer
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter
from torchkiln.backend.loop_ir.index import ZERO, Index


def load_transposed(evaluator: Evaluator, reads: Sequence[Expr], lane: Lane) -> None:
    """Load `reads` together, if each is a strided vector that starts one element after the last."""
    first = reads[0]
    if not isinstance(first, Load) or first.children or first.dtype == "i1" or not lane.is_full:
        return
    address = first.indices[0]
    stride = address.stride(lane)
    is_block = [read.indices[0] - address for read in reads] == list(map(Index.of, range(lane.width)))
    if stride is None or stride in (0, 1) or not is_block:
        return
    corner, writer = Rewriter({lane: ZERO}).index(address), evaluator.writer
    lines = [
        writer.load(evaluator.pointer(first.buffer, corner + stride * n), first.dtype, lane.width)
        for n in range(lane.width)
    ]
    for read, value in zip(reads, transposed(writer, lines), strict=True):
        writer.remember(read, value)


def transposed(writer: Writer, lines: list[SSAValue]) -> list[SSAValue]:
    """Swap the two off-diagonal quarters, then do the same within each quarter."""
    width = len(lines)
    half = width // 2
    while half:
        for top in (n for n in range(width) if not n & half):
            upper, lower = lines[top], lines[top + half]
            lines[top] = writer.shuffle(
                upper, lower, [n - half + width if n & half else n for n in range(width)]
            )
            lines[top + half] = writer.shuffle(
                upper, lower, [n + width if n & half else n + half for n in range(width)]
            )
        half //= 2
    return lines
