"""Make a quantised model's graph round as one side did, wherever a value lies on a rounding boundary.

One such value changes every later layer, so no tolerance on the outputs could tell it from a fault. A side's
level is taken only if moving the float by its tolerance gives that level too. A wrong level is not taken.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from torchkiln._bound import BoundModel
from torchkiln._build import Build, compile_lowered, lower_program
from torchkiln._parity.errors import typical_magnitude
from torchkiln._parity.judge import RELATIVE_TOLERANCE
from torchkiln._parity.near_ties import is_computed
from torchkiln._torch.ops import TorchDispatchMode
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.quantisation import (
    QUANTISERS,
    RANGE_FINDERS,
    dynamic_parameters,
    qualified_name,
)
from torchkiln.frontend.program.signature import Signature

_ROUND = torch.ops.aten.round.default
_DYNAMIC_LAYERS = ("quantized::linear_dynamic", "quantized::linear_relu_dynamic")
_Candidates = Callable[[fx.Node], Iterable[Tensor]]


def roundings(program: Program) -> list[fx.Node]:
    """The nodes that hold rounded values: levels, and zero points that each call works out."""
    # Decomposing an export leaves plain `round` of torchao's quantiser.
    has_levels = any(
        node.meta["val"].dtype == torch.int8 for node in program.placeholders[: len(program.weights)]
    )
    return [node for node in program.graph.nodes if _rounder(node) or (has_levels and node.target is _ROUND)]


def _rounder(node: fx.Node) -> fx.Node | None:
    if node.target is operator.getitem and node.args[1] == 1:
        finder = node.all_input_nodes[0]
        return finder if qualified_name(finder.target) in RANGE_FINDERS else None
    return node if qualified_name(node.target) in QUANTISERS else None


class RoundingFollower:
    """The levels of compiled code come from a second build, which also returns them."""

    def __init__(self, program: Program, options: CompileOptions, threads: int) -> None:
        self._program, self._options, self._threads = program, options, threads

    def as_compiled(self, tensors: Sequence[Tensor]) -> Program:
        levels = dict(zip(self._results, self._with_levels.run(tensors), strict=True))
        # What is rounded straight from inputs and weights has the same bits in the graph, and no leeway.
        return _following(
            self._program, lambda node: [levels[node]] * any(map(is_computed, node.all_input_nodes))
        )

    def as_eager(self, run: Callable[[], object]) -> Program:
        """`run` calls the model in eager."""
        with _LevelRecorder() as recorder:
            run()
        return _following(self._program, lambda node: recorder.levels)

    @functools.cached_property
    def _results(self) -> list[fx.Node]:
        return list(dict.fromkeys([*self._program.results, *roundings(self._program)]))

    @functools.cached_property
    def _with_levels(self) -> BoundModel:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        graph.graph_copy(self._program.graph, copies)
        graph.output(tuple(copies[node] for node in self._results))
        signature = Signature(
            self._program.signature.inputs, (), lambda args, _: args, lambda found, _: found
        )
        program = replace(self._program, graph=graph, signature=signature)
        lowered = lower_program(program, self._options)
        return BoundModel(
            Build(program, lowered, compile_lowered(lowered, self._options), (), ()), self._threads
        )


def _following(program: Program, candidates: _Candidates) -> Program:
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(program.graph, copies))
    for node in roundings(program):
        rounder = copies[_rounder(node) or node]
        dtype = rounder.all_input_nodes[0].meta["val"].dtype
        rounder.target = functools.partial(_rounded, rounder.target, dtype, candidates(node))
    return replace(program, graph=graph)


def _rounded(
    op: Any, dtype: torch.dtype, candidates: Iterable[Tensor], x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """The operation's result, with the first candidate in which every element is a right rounding of `x`."""

    def rounded(value: Tensor) -> Tensor:
        result = op(value.to(dtype), *args, **kwargs)
        return result if torch.is_tensor(result) else result[1]

    own = op(x.to(dtype), *args, **kwargs)
    margin = RELATIVE_TOLERANCE[dtype] * (x.abs().nan_to_num(0, 0, 0) + typical_magnitude(x))
    ends = rounded(x - margin), rounded(x + margin)
    low, high = torch.minimum(*ends), torch.maximum(*ends)
    for levels in candidates:
        if (levels.numel(), levels.dtype) != (low.numel(), low.dtype):
            continue
        levels = levels.reshape(low.shape)
        is_right = (
            (levels == low) | (levels == high)
            if low.is_floating_point()
            else levels.clamp(low, high) == levels
        )
        if is_right.all():
            return levels if torch.is_tensor(own) else (own[0], levels)
    return own


class _LevelRecorder(TorchDispatchMode):
    """Keeps each integer or quantised tensor that eager makes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.levels: list[Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if qualified_name(func) in _DYNAMIC_LAYERS:
            self.levels += _dynamic_levels(args[0], *args[2:], **(kwargs or {}))
        for part in result if isinstance(result, tuple) else [result]:
            if type(part) is Tensor and not getattr(func, "is_view", False):
                if part.is_quantized:
                    self.levels.append(part.int_repr())
                elif func is _ROUND or not (part.is_floating_point() or part.dtype == torch.bool):
                    self.levels.append(part.clone())
        return result


def _dynamic_levels(x: Tensor, reduce_range: bool = False) -> list[Tensor]:
    """A dynamic layer keeps its levels to itself, but shows them if its weight is the identity."""
    identity = torch.quantize_per_tensor(torch.eye(x.shape[-1]), 1.0, 0, torch.qint8)
    seen = torch.ops.quantized.linear_dynamic(x, torch.ops.quantized.linear_prepack(identity), reduce_range)
    scale, zero = dynamic_parameters(x, reduce_range)
    return [zero, ((seen / scale).round() + zero).clamp(0, 255).to(torch.uint8)]
