"""Proves that each row of a model's outputs depends on the same row of its inputs alone.

Trying inputs cannot show that: a maximum over the batch may matter only for rare ones. So the batch axis is
followed through every step that was compiled, and whatever is not known to keep rows apart ends the proof.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch

from torchkiln._torch.ops import op_name
from torchkiln.frontend.lowering.steps.graph import Step, StepGraph, Value, leaves
from torchkiln.frontend.lowering.steps.mixed_axes import mixed_axes
from torchkiln.frontend.lowering.steps.operators import COPIES, RESHAPES, find
from torchkiln.frontend.program.program import Program, origin_of

_KEEP_ORDER = dict.fromkeys((*RESHAPES, *COPIES), True)
# These read no element of any tensor.
_FILLS = """
    zeros ones full empty empty_strided empty_permuted new_zeros new_ones new_full new_empty new_empty_strided
""".split()  # noqa: SIM905
_BROADCASTS = ("expand", "expand_as", "expand_copy", "broadcast_to", "broadcast_in_dim", "repeat")
_SHAPE_ARGUMENTS = ("size", "shape", "stride", "strides", "repeats")


class NotBatchable(Exception):
    """Rows of a batch may depend on each other. The text says why."""


@dataclass(frozen=True)
class _BatchAxis:
    """Where a tensor has the batch: `axis` has the size `outer × batch × inner`, nested in that order.

    With `is_row_index`, the tensor holds each row's position, which may be used only to index that row.
    """

    axis: int
    outer: Any = 1
    is_row_index: bool = False


def batch_axes(program: Program, steps: StepGraph) -> list[int]:
    """The batch axis of each result. Raises `NotBatchable`."""
    if program.state:
        raise NotBatchable(f"The model changes its buffer {program.state[0].name!r} from call to call.")
    if steps.refusals:
        raise NotBatchable("Part of the model runs in PyTorch, where its rows cannot be followed.")
    if steps.seed:
        raise NotBatchable("The model draws random numbers.")
    if any(operation.flow for operation in steps.operations):
        raise NotBatchable("The model has a branch or a loop, which the whole batch would take together.")
    inputs = steps.arguments[steps.weight_count :]
    for spec, value in zip(program.signature.inputs, inputs, strict=True):
        if not value.shape or not isinstance(value.shape[0], sympy.Symbol):
            raise NotBatchable(f"The first axis of {spec.name!r} is not a dynamic size of its own.")
    if not inputs:
        raise NotBatchable("The model has no inputs.")
    tracker = _BatchTracker(inputs)
    for operation in steps.operations:
        try:
            for step in operation.steps:
                tracker.follow(step)
        except NotBatchable as reason:
            raise NotBatchable(f"{origin_of(operation.node)} {reason}.") from None
    found = [tracker.rows.get(result) for result in steps.results]
    if not all(rows and rows.outer == 1 and not rows.is_row_index for rows in found):
        raise NotBatchable("An output does not have one part for each row of the batch.")
    return [rows.axis for rows in found if rows]


class _BatchTracker:
    """Follows the batch axis through steps. A tensor that is not in `rows` does not depend on the batch."""

    def __init__(self, inputs: tuple[Value, ...]) -> None:
        # Only calls whose inputs all have the same number of rows are batched, so those sizes are one.
        self._batch = inputs[0].shape[0]
        self._same = {value.shape[0]: self._batch for value in inputs}
        self.rows = {value: _BatchAxis(0) for value in inputs}
        if any(self._varies(value.shape[1:]) for value in inputs):
            raise NotBatchable("Another axis of an input has the size of the batch.")

    def follow(self, step: Step) -> None:
        name = op_name(step.op)
        if name == "require_finite":  # It fails for a batch only if it does for one of its rows.
            return
        operands = [
            (argument, value)
            for argument, given in step.args.items()
            for value in leaves(given)
            if isinstance(value, Value) and value in self.rows
        ]
        numbers = [given for argument, given in step.args.items() if argument not in _SHAPE_ARGUMENTS]
        if find(_KEEP_ORDER, step.op) or (
            name == "slice" and step.args["self"].shape == step.results[0].shape
        ):
            self._reshape(step.operands[0], step.results[0])
        elif self._is_batch_arange(step):
            self.rows[step.results[0]] = _BatchAxis(0, is_row_index=True)
        elif self._varies(numbers):
            raise NotBatchable("uses the size of the batch as a number")
        elif name in _FILLS or (name in _BROADCASTS and step.operands[0] not in self.rows):
            if self._varies(step.results[0].shape):
                self.rows[step.results[0]] = _BatchAxis(self._axis(step.results[0]))
        elif operands:
            self._propagate(
                step, [operand for operand in operands if not self._picks_own_row(step, *operand)]
            )
        elif self._varies([list(step.args.values()), *(result.shape for result in step.results)]):
            raise NotBatchable("depends on a row's place in the batch")

    def _reshape(self, source: Value, result: Value) -> None:
        if (rows := self.rows.get(source)) is None:
            if self._varies(result.shape):
                raise NotBatchable("depends on a row's place in the batch")
            return
        axis, shape = self._axis(result), self._sizes(result)
        outer = sympy.S(rows.outer) * math.prod(source.shape[: rows.axis]) / math.prod(shape[:axis])
        if not (outer.is_integer and (shape[axis] / (outer * self._batch)).is_integer):
            raise NotBatchable("reshapes across the rows of the batch")
        if rows.is_row_index and result.dtype not in (torch.int32, torch.int64):
            raise NotBatchable("depends on a row's place in the batch")
        self.rows[result] = replace(rows, axis=axis, outer=outer)

    def _propagate(self, step: Step, operands: list[tuple[str, Value]]) -> None:
        """Gives the results the operands' batch layout, on their one axis that grows with the batch."""
        name, layouts = op_name(step.op), set()
        for argument, value in operands:
            rows = self.rows[value]
            if (
                rows.is_row_index
                and name not in (*_BROADCASTS, "permute")
                and not self._is_row_selector(step, value)
            ):
                raise NotBatchable("depends on a row's place in the batch")
            if rows.axis in mixed_axes(step, argument, value.rank):
                raise NotBatchable("may work across the rows of the batch")
            layouts.add((self._sizes(value)[rows.axis], sympy.S(rows.outer)))
        is_row_index = name in (*_BROADCASTS, "permute") and self.rows[step.operands[0]].is_row_index
        if len(layouts) != 1 or not step.results:
            raise NotBatchable("works across the rows of the batch")
        size, outer = layouts.pop()
        for result in step.results:
            axis = self._axis(result)
            if self._sizes(result)[axis] != size:
                raise NotBatchable("works across the rows of the batch")
            self.rows[result] = _BatchAxis(axis, outer, is_row_index)

    def _is_batch_arange(self, step: Step) -> bool:
        return (
            op_name(step.op) == "arange"
            and (step.args.get("start", 0), step.args.get("step", 1)) == (0, 1)
            and step.results[0].dtype == torch.int64
            and self._sizes(step.results[0]) == [self._batch]
        )

    def _picks_own_row(self, step: Step, argument: str, value: Value) -> bool:
        """Whether this is the `x` of `x[torch.arange(len(x)), last]`, which takes the indices' layout."""
        return argument == "self" and self._row_selector(step) is not None

    def _is_row_selector(self, step: Step, value: Value) -> bool:
        return value is self._row_selector(step) and step.args["indices"].count(value) == 1

    def _row_selector(self, step: Step) -> Value | None:
        """The index that takes from each row of a tensor for that same row, if this step has one."""
        if op_name(step.op) not in ("index", "_unsafe_index"):
            return None
        source, indices = step.args["self"], step.args["indices"]
        rows = self.rows.get(source)
        if not rows or rows.is_row_index or rows.axis >= len(indices):
            return None
        index: Value | None = indices[rows.axis]
        counts = index in self.rows and self.rows[index].is_row_index
        return index if counts and self._sizes(source)[rows.axis] == self._batch else None

    def _axis(self, value: Value) -> int:
        sizes = self._sizes(value)
        axes = [axis for axis, size in enumerate(sizes) if self._varies(size)]
        if len(axes) != 1:
            raise NotBatchable("works across the rows of the batch")
        each = sizes[axes[0]] / self._batch
        if self._varies(each) or not each.is_integer:
            raise NotBatchable("works across the rows of the batch")
        return axes[0]

    def _sizes(self, value: Value) -> list[Any]:
        return [sympy.S(size).xreplace(self._same) for size in value.shape]

    def _varies(self, numbers: Any) -> bool:
        return any(
            isinstance(number, sympy.Basic) and not number.free_symbols.isdisjoint(self._same)
            for number in leaves(numbers)
        )
