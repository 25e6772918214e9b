"""Traces quantised tensors, which export cannot, as integer tensors and PT2E's operations on those."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch import pytree
from torchkiln._torch.custom_ops import namespace_of
from torchkiln.frontend.program import origins
from torchkiln.frontend.program.quantisation import MOVES, REFUSAL_HINT
from torchkiln.frontend.tracing.quantised_layers import LAYERS
from torchkiln.frontend.tracing.quantiser import Quantised, Quantiser

_LEVEL_TYPES = {torch.quint8: torch.uint8, torch.qint8: torch.int8}
_SCRIPT_TYPES = {12: torch.qint8, 13: torch.quint8}  # c10's ScalarType
_SIZE_QUERIES = {
    *("size", "shape", "dim", "ndim", "numel", "__len__", "sym_size", "device", "layout", "requires_grad"),
    *("is_cpu", "is_cuda", "is_nested", "is_sparse", "is_floating_point"),
}
_QUERIES: dict[str, Callable[[Quantised], Any]] = {
    "is_quantized": lambda x: True,
    "dtype": lambda x: next(name for name, held in _LEVEL_TYPES.items() if held == x.levels.dtype),
    "q_scale": lambda x: x.quantiser.scale,
    "q_zero_point": lambda x: x.quantiser.zero,
    "int_repr": lambda x: x.levels.clone(),
    "dequantize": lambda x: x.real(),
}
# These keep their first operand's scale and zero point.
_SAME_SCALE = {
    *("relu", "relu6", "hardtanh", "clamp", "clip", "threshold", "_threshold", "leaky_relu", "gelu"),
    *("pad", "constant_pad_nd", "cat", "concat", "stack"),
}
# So do these, and they commute with scaling. Averages of levels are often exact halves, which scaling blurs.
_AVERAGES = {
    *(f"{kind}avg_pool{rank}d" for kind in ("", "adaptive_", "_adaptive_") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("nearest1d", "nearest2d", "nearest3d", "bilinear2d")),
    *("mean", "interpolate", "__interpolate"),
}
# Operators of `torch.ops.quantized` that are ordinary functions of a quantised tensor.
_ALIASES = {
    "relu6": torch.nn.functional.relu6,
    **{name: getattr(torch, name) for name in ("clamp", "threshold", "max_pool1d", "max_pool2d")},
}
# The scale of the result, and its zero point as a uint8.
_FIXED_RANGES = {"sigmoid": (1 / 256, 0), "hardsigmoid": (1 / 256, 0), "tanh": (2 / 256, 128)}


@dataclass(frozen=True)
class _Call:
    function: Any
    name: str
    args: Any
    kwargs: dict[str, Any]

    def on(self, convert: Callable[[Quantised], Tensor]) -> tuple[Any, Any]:
        """The result for converted operands, and the first of those."""
        args, kwargs = pytree.tree_map_only(Quantised, convert, (self.args, self.kwargs))
        return self.function(*args, **kwargs), next(iter(args), None)


class QuantisedTracer:
    """Knows which of a trace's integer tensors stand for quantised ones."""

    def __init__(self) -> None:
        self._known: dict[int, Quantised] = {}

    def takes(self, function: Any, args: Any, kwargs: Any) -> bool:
        name = _name_of(function)
        if name == "quantize_per_tensor":
            return namespace_of(function) != "quantized_decomposed"
        if namespace_of(function) == "quantized":
            return True
        return bool(self._known) and (name in ("dequantize", "int_repr") or self.is_among((args, kwargs)))

    def is_among(self, tree: Any) -> bool:
        return bool(self._known) and any(id(leaf) in self._known for leaf in pytree.tree_leaves(tree))

    def call(self, function: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, lambda t: self._known.get(id(t), t), (args, kwargs))
        result = _result(_Call(function, _name_of(function), args, kwargs))
        if result is NotImplemented:
            name = str(function) if namespace_of(function) else _name_of(function)
            raise TorchKilnError(
                f"{origins.at_running_frame(name, sys._getframe())} cannot be compiled on quantised tensors.",
                code=Code.UNSUPPORTED_OPERATION,
                hint=REFUSAL_HINT,
            )
        return pytree.tree_map_only(Quantised, self._remembered, result) if _holds_any(result) else result

    def _remembered(self, tensor: Quantised) -> Tensor:
        self._known[id(tensor.levels)] = tensor
        return tensor.levels


def _holds_any(result: Any) -> bool:
    return any(isinstance(leaf, Quantised) for leaf in pytree.tree_leaves(result))


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name.partition(".")[0])


def _result(call: _Call) -> Any:
    name = call.name
    if namespace_of(call.function) == "quantized":
        if name not in _ALIASES:
            return LAYERS[name](*call.args, **call.kwargs) if name in LAYERS else NotImplemented
        call = replace(call, function=_ALIASES[name])
    if name == "quantize_per_tensor":
        return _quantised(*call.args, **call.kwargs)
    x = next(iter(pytree.tree_leaves((call.args, call.kwargs))))
    if not isinstance(x, Quantised):
        is_plain = name == "dequantize" and x.is_floating_point()
        return x.float() if is_plain else NotImplemented
    if name in _QUERIES:
        return _QUERIES[name](x)
    if name in _SIZE_QUERIES:
        return call.on(lambda each: each.levels)[0]
    return _moved(call, x) if name in MOVES else _computed(call, x)


def _quantised(input: Any, scale: Any, zero_point: Any, dtype: Any) -> Any:
    held = _LEVEL_TYPES.get(_SCRIPT_TYPES.get(dtype, dtype))
    return Quantiser(scale, zero_point, held)(input) if held and torch.is_tensor(input) else NotImplemented


def _moved(call: _Call, x: Quantised) -> Any:
    result, _ = call.on(lambda each: each.levels)
    if any(part.dtype != x.levels.dtype for part in pytree.tree_leaves(result)):
        return NotImplemented
    return pytree.tree_map(lambda levels: Quantised(levels, x.quantiser), result)


def _computed(call: _Call, x: Quantised) -> Any:
    name, quantiser = call.name.removesuffix("_"), x.quantiser
    if name in _AVERAGES:
        centred, _ = call.on(lambda each: each.levels.float() - quantiser.zero)
        return Quantised(Quantiser(1.0, 0, quantiser.dtype)(centred + quantiser.zero).levels, quantiser)
    if name in _FIXED_RANGES:
        scale, zero = _FIXED_RANGES[name]
        quantiser = Quantiser(scale, zero + quantiser.limits[0], quantiser.dtype)
    elif name not in _SAME_SCALE:
        return NotImplemented
    result, first = call.on(Quantised.real)
    levels = quantiser(result).levels
    return Quantised(x.levels.copy_(levels) if result is first else levels, quantiser)
