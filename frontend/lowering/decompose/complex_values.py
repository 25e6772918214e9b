"""Replaces a block's complex values by real ones, so that no rule and no backend sees a complex type.

Between operations a complex tensor is its real and imaginary parts. As an argument or a result it is one real
tensor with a last axis of 2, which is how PyTorch stores it. Steps for the form that nothing reads are dead.
"""

from dataclasses import replace
from typing import Any

import torch

from torchkiln.frontend.lowering.steps.complex_numbers import COMPLEX_DTYPES, involves_complex
from torchkiln.frontend.lowering.steps.graph import Block, SourceOperation, Step, Value, map_leaves
from torchkiln.frontend.lowering.steps.operators import make_step

aten = torch.ops.aten


def without_complex_values(block: Block) -> Block:
    """The blocks of its branches and loops must have been rewritten already."""
    forms = _RealForms()
    operations = tuple(map(forms.rewritten, block.operations))
    return Block(tuple(forms.stored(block.arguments)), operations, tuple(forms.stored(block.results)))


class _RealForms:
    def __init__(self) -> None:
        self._pairs: dict[Value, Value] = {}
        self._parts: dict[Value, list[Value]] = {}

    def stored(self, tree: Any) -> Any:
        """The tree with each complex value as pairs."""

        def pairs(leaf: Any) -> Any:
            if not isinstance(leaf, Value) or leaf.dtype not in COMPLEX_DTYPES:
                return leaf
            return self._pairs.setdefault(leaf, Value((*leaf.shape, 2), leaf.dtype.to_real()))

        return map_leaves(pairs, tree)

    def rewritten(self, operation: SourceOperation) -> SourceOperation:
        if flow := operation.flow:
            head, operands, results = self.stored([flow.head, flow.operands, flow.results])
            return replace(operation, flow=replace(flow, head=head, operands=operands, results=results))
        steps = [new for step in operation.steps for new in self._steps(step)]
        return replace(operation, steps=tuple(steps))

    def _steps(self, step: Step) -> list[Step]:
        if not involves_complex(step):
            return [step]
        source, (result,) = step.operands[0], step.results
        if step.op is aten.complex.default:
            return self._joined(step.operands, result)
        if step.op in (aten.view_as_complex.default, aten.view_as_real.default, aten.alias.default):
            return [make_step(aten.alias.default, self.stored(source), results=[self.stored(result)])]
        assert step.op in (aten.real.default, aten.imag.default), f"{step.op} was left with complex values"
        place = int(step.op is aten.imag.default)
        if source in self._parts:
            return [make_step(aten.alias.default, self._parts[source][place], results=[result])]
        column = Value((*source.shape, 1), result.dtype)
        return [
            make_step(aten.slice.Tensor, self.stored(source), -1, place, place + 1, results=[column]),
            make_step(aten.squeeze.dim, column, -1, results=[result]),
        ]

    def _joined(self, given: list[Value], result: Value) -> list[Step]:
        parts = self._parts[result] = [Value(result.shape, part.dtype) for part in given]
        columns = [Value((*result.shape, 1), part.dtype) for part in given]
        steps = []
        for source, part, column in zip(given, parts, columns, strict=True):
            steps.append(make_step(aten.expand.default, source, list(part.shape), results=[part]))
            steps.append(make_step(aten.unsqueeze.default, part, -1, results=[column]))
        return [*steps, make_step(aten.cat.default, columns, -1, results=[self.stored(result)])]
