"""Running totals and extremes. Each line is walked in order, as in eager, and several side by side."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.math import exp
from torchkiln.frontend.lowering.builder.routine import Array, Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.algorithms.keys import key_type, sort_key
from torchkiln.frontend.lowering.rules.lines import around_axis, line_at, line_count
from torchkiln.frontend.lowering.steps.dtypes import highest, lowest, widened
from torchkiln.frontend.lowering.steps.graph import Value
from torchkiln.frontend.lowering.steps.sizes import floor_divide

aten = torch.ops.aten

State = list[Scalar]

_CYCLES = 1
_FEWEST_COLUMNS, _COLUMNS_IN_TASK = 8, 512


@dataclass(frozen=True)
class _Scan:
    """`advance(state, element, position)` gives the next state. Its first parts go to results of `dtypes`."""

    start: State
    advance: Callable[[State, Scalar, Scalar], State]
    dtypes: list[torch.dtype]

    def along(self, b: Builder, x: Tensor, axis: int) -> list[Tensor]:
        if x.empty:
            return [b.empty(x.shape, dtype) for dtype in self.dtypes]
        r, lines = Routine(b), around_axis(b, x, axis)
        results, columns = [r.result(lines.shape, dtype) for dtype in self.dtypes], lines.shape[2]
        is_narrow = isinstance(columns, int) and columns < _FEWEST_COLUMNS
        (self._interleaved if is_narrow else self._by_columns)(r, lines, results)
        return [b.reshape(result.tensor, x.shape) for result in results]

    def _step(self, b: Builder, lines: Tensor, results: list[Array], state: State, *place: Scalar) -> State:
        state = self.advance(state, b.load(lines, place), place[1])
        for result, part in zip(results, state, strict=False):
            result[place] = part
        return state

    def _interleaved(self, r: Routine, lines: Tensor, results: list[Array]) -> None:
        # Lines side by side hide each other's latency. More would spill, or be gathered into vectors by LLVM.
        b, group = r.b, 3 if len(self.start) == 1 else 2

        def walk(numbers: list[Scalar]) -> None:
            places = [line_at(b, lines, number) for number in numbers]
            states = [[r.variable(part) for part in self.start] for _ in numbers]
            with r.for_(0, lines.shape[1]) as position:
                for (outer, inner), state in zip(places, states, strict=True):
                    following = self._step(b, lines, results, [v.now for v in state], outer, position, inner)
                    for variable, part in zip(state, following, strict=True):
                        variable.set(part)

        with r.tasks(floor_divide(line_count(lines) + group - 1, group), _CYCLES) as task:
            first, count = task * group, b.scalar(line_count(lines))
            is_whole = first + group <= count
            with r.if_(is_whole):
                walk([first + offset for offset in range(group)])
            with r.for_(where(is_whole, count, first), count) as number:
                walk([number])

    def _by_columns(self, r: Routine, lines: Tensor, results: list[Array]) -> None:
        b, (outers, length, columns) = r.b, lines.shape
        states = [r.scratch([_COLUMNS_IN_TASK], part.dtype) for part in self.start]
        blocks = floor_divide(columns + _COLUMNS_IN_TASK - 1, _COLUMNS_IN_TASK)
        with r.tasks(outers * blocks, _CYCLES) as task:
            outer, first = task / b.scalar(blocks), task % b.scalar(blocks) * _COLUMNS_IN_TASK
            width = (b.scalar(columns) - first).minimum(_COLUMNS_IN_TASK)
            with r.for_(0, width) as column:
                for state, part in zip(states, self.start, strict=True):
                    state[column] = part
            with r.for_(0, length) as position, r.for_(0, width) as column:
                before = [state[column] for state in states]
                following = self._step(b, lines, results, before, outer, position, first + column)
                for state, part in zip(states, following, strict=True):
                    state[column] = part


def running(
    b: Builder, x: Tensor, axis: int, dtype: torch.dtype, combine: Callable[..., Scalar], start: float = 0
) -> Tensor:
    """The running results of `combine`, in `dtype`. Floats are combined in a wider type, as in eager."""
    stored = widened(dtype)
    wide = torch.float64 if dtype == torch.float32 else stored

    def advance(state: State, element: Scalar, _: Scalar) -> State:
        return [combine(state[0], element.to(stored).to(wide))]

    # The half types are converted far sooner on vectors, outside the scan.
    x = x if stored == dtype else b.cast(b.cast(x, dtype), stored)
    return b.cast(_Scan([b.scalar(start, wide)], advance, [stored]).along(b, x, axis)[0], dtype)


def log_add_exp(x: Scalar, y: Scalar) -> Scalar:
    large, small = x.maximum(y), x.minimum(y)
    return large + where(large.eq(small), 0, small - large).apply("math.exp").apply("math.log1p")


def _running_log_sum_exp(b: Builder, out: Value, x: Tensor, axis: int) -> Tensor:
    """The running maximum plus log1p of the other terms relative to it, so that no function is in a scan."""
    lines, real = around_axis(b, b.cast(x, widened(out.dtype)), axis), torch.float64
    peaks = running(b, lines, 1, lines.dtype, Scalar.maximum, -math.inf)

    def ratio(index: Index) -> Scalar:
        """The smaller term over the larger. It is negated if the new one is the larger."""
        position = b.scalar(index[1])
        new, old = b.load(lines, index), b.load(peaks, [index[0], (position - 1).maximum(0), index[2]])
        size = exp(where(new.eq(old), 0, -abs(new.to(real) - old.to(real))))
        return where(position > 0, where(new > old, -size, size), 0)

    def add(rest: Scalar, term: Scalar) -> Scalar:
        return where(term.bits() < 0, (rest + 1) * -term, rest + term)

    rests = running(b, b.tabulate(lines.shape, real, ratio), 1, real, add)
    totals = b.tabulate(
        lines.shape, out.dtype, lambda i: b.load(peaks, i).to(real) + b.load(rests, i).apply("math.log1p")
    )
    return b.reshape(totals, out.shape)


def _running_extreme(largest: bool) -> Callable[..., list[Tensor]]:
    """The last of equal numbers wins, and so does NaN. Integer keys compare sooner than floats do."""

    def advance(state: State, element: Scalar, position: Scalar) -> State:
        best, place, best_key = state
        key = sort_key(element, descending=not largest)
        key = key if largest else where(element.is_nan(), highest(key.dtype), key)
        wins = key >= best_key
        return [where(wins, element, best), where(wins, position, place), key.maximum(best_key)]

    def rule(b: Builder, out: Value, x: Tensor, axis: int) -> list[Tensor]:
        kind = key_type(x.dtype)
        start = [b.scalar(0, x.dtype), b.scalar(0), b.scalar(lowest(kind), kind)]
        return _Scan(start, advance, [x.dtype, torch.int64]).along(b, x, axis)

    return rule


RULES: dict[Any, Callable[..., Any]] = {
    aten.cumsum.default: lambda b, out, x, axis: running(b, x, axis, out.dtype, operator.add),
    aten.cumprod.default: lambda b, out, x, axis: running(b, x, axis, out.dtype, operator.mul, 1),
    aten.logcumsumexp.default: _running_log_sum_exp,
    aten.cummax.default: _running_extreme(largest=True),
    aten.cummin.default: _running_extreme(largest=False),
}
