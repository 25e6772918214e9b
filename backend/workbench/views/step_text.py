"""Prints the IR after a step, as text that can be narrowed to a kernel or a source line."""

import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.loop_ir.printer import Printer, count_operations
from torchkiln.backend.loop_ir.program import LoopProgram
from torchkiln.backend.workbench.context import is_loop_nest
from torchkiln.backend.workbench.views.documents import Document, Fragment

_ELIDED_ABOVE = 64


@dataclass(frozen=True)
class StepView:
    document: Document
    operations: dict[str, int]


class StepPrinter:
    """Prints the IR after each step of one lowering."""

    def __init__(self) -> None:
        self._printer = Printer()
        self._last_text: str | None = None

    def view(self, code: ir.Module | LoopProgram) -> StepView | None:
        """The IR's text and operation counts, or None if the step changed nothing."""
        if isinstance(code, LoopProgram):
            paragraphs = self._printer.paragraphs(code)
            first_kernel = len(paragraphs) - len(code.kernels)  # those of each call are printed last
            parts = [
                Fragment("", each.nodes, each.text, each.nodes if number >= first_kernel else None)
                for number, each in enumerate(paragraphs)
            ]
            text = "\n\n".join(part.text for part in parts) + "\n"
        else:
            text = code.operation.get_asm(large_elements_limit=_ELIDED_ABOVE, large_resource_limit=0)
        if text == self._last_text:
            return None
        self._last_text = text
        if isinstance(code, LoopProgram):
            return StepView(Document(text, tuple(parts)), count_operations(code))
        counts = Counter[str]()
        return StepView(Document(text, tuple(_fragments(code, counts))), dict(counts.most_common()))


def _fragments(module: ir.Module, counts: Counter[str]) -> Iterator[Fragment]:
    """Splits a module into kernel functions and other functions' operations, and fills `counts`."""

    def survey(root: ir.OpView) -> tuple[str, ...]:
        locations = set()

        def visit(op: ir.Operation) -> ir.WalkResult:
            counts[op.name.partition(".")[0]] += 1
            locations.add(op.location.attr)
            return ir.WalkResult.ADVANCE

        root.operation.walk(visit)
        named = (mlir.node_names(ir.Location.from_attr(each, module.context)) for each in locations)
        return tuple(sorted({name for names in named for name in names}))

    for top in module.body.operations:
        name = top.attributes["sym_name"].value if "sym_name" in top.attributes else ""
        is_function = top.operation.name in ("func.func", "llvm.func")
        if not is_function or mlir.node_names(top.location) or name.startswith("torchkiln_"):
            nodes = tuple(dict.fromkeys((*survey(top), *mlir.node_names(top.location))))
            if is_function:
                yield Fragment(name, nodes, _printed(top, _state(top)), mlir.node_names(top.location) or None)
            continue
        counts[top.operation.name.partition(".")[0]] += 1
        state = _state(top)
        for op in (op for block in top.regions[0].blocks for op in block.operations):
            if nodes := survey(op):
                own = mlir.node_names(op.location) if is_loop_nest(op) else None
                yield Fragment(name, nodes, _printed(op, state), own)


def _state(function: ir.OpView) -> ir.AsmState:
    return ir.AsmState(function, use_local_scope=True)


def _printed(op: ir.OpView, state: ir.AsmState) -> str:
    if op.operation.name.endswith((".const", ".constant", ".literal")):
        text = op.operation.get_asm(large_elements_limit=_ELIDED_ABOVE, use_local_scope=True)
        return str(text)
    stream = io.StringIO()
    op.operation.print(state, file=stream)
    return stream.getvalue()
