"""Finds the layers whose precision can be lowered: products with a weight, and embeddings."""

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import fx

from torchkiln._schemas.precision import LayerPrecision
from torchkiln.frontend.lowering.steps.operators import per_axis
from torchkiln.frontend.program import control
from torchkiln.frontend.program.evaluation import is_random
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.views import arguments_by_name, name_of

# The int32 sum of more products of 255 and 127 than this could overflow.
MOST_INT8_TERMS = 2**31 // (255 * 127)
INT4_GROUP_SIZES = (32, 16, 8)
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution", "_convolution")
_ALWAYS_EXACT = (
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "bilinear", "einsum", "tensordot"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "embedding_bag", "matmul", "mm", "bmm", "addmm", "baddbmm"),
    *_CONVOLUTIONS,
)


@dataclass(frozen=True, eq=False)
class WeightedLayer:
    """A layer of the kind `other` is only listed, since it always stays exact."""

    kind: Literal["linear", "convolution", "embedding", "other"]
    node: fx.Node
    x: fx.Node
    weight: fx.Node
    bias: fx.Node | None = None
    is_transposed: bool = False  # The weight is [inputs, outputs].
    geometry: tuple[Any, ...] = ()  # a convolution's stride, padding, dilation and groups
    norm: fx.Node | None = None  # a batch norm that is folded into the weight
    name: str = ""
    is_tied: bool = False  # Another layer has the same weight.
    is_nested: bool = False  # It is inside a branch or loop.

    @property
    def result(self) -> fx.Node:
        return self.norm or self.node

    @property
    def shape(self) -> list[int]:
        """The weight's, with the outputs first."""
        shape = list(self.weight.meta["val"].shape)
        return shape[::-1] if self.is_transposed else shape

    @property
    def groups(self) -> int:
        return int(self.geometry[-1]) if self.geometry else 1

    @property
    def channels(self) -> int:
        """Those of the input."""
        return self.shape[1] * self.groups

    @property
    def can_be_calibrated(self) -> bool:
        return self.kind in ("linear", "convolution") and not self.is_nested

    @property
    def int4_group_size(self) -> int | None:
        return next((size for size in INT4_GROUP_SIZES if self.shape[1] % size == 0), None)

    def nearest(self, precision: LayerPrecision) -> tuple[LayerPrecision, str]:
        """The precision that the layer takes when this one is asked for, and why if it is another."""
        if precision == "exact":
            return precision, ""
        if self.kind == "other":
            return "exact", f"There is no narrow kernel for this use of {name_of(self.node)}."
        if self.kind == "embedding" and not precision.endswith("-weights"):
            return "exact", "An embedding has no products."
        if self.groups > 1 and self.shape[1] == 1:
            return "exact", "A depthwise convolution has few weights, and sums too few products to gain."
        if math.prod(self.shape[1:]) == 1:  # such as positions by rotary frequencies
            return "exact", "It has one weight for each output, so there is nothing to gain."
        if precision == "bfloat16" and self.weight.meta["val"].element_size() == 2:
            return "exact", "Its weight has 16 bits already."
        if precision == "int8" and math.prod(self.shape[1:]) > MOST_INT8_TERMS:
            return "int8-weights", "Its sums could overflow int32."
        if precision == "int4-weights" and self.kind == "convolution":
            return "int8-weights", "Only linear layers and embeddings have int4 groups."
        if precision == "int4-weights" and not self.int4_group_size:
            return "int8-weights", f"Its {self.shape[1]} inputs do not divide into groups of 8."
        return precision, ""


def find_layers(program: Program) -> list[WeightedLayer]:
    """In the order in which they run. Each is named after its weight, so all versions of a model agree."""
    sources = {node: weight.name for node, weight in zip(program.placeholders, program.weights, strict=False)}
    found = list(_layers_in(program.graph, sources, is_nested=False))
    readers = collections.Counter(layer.weight for layer in found)
    uses: collections.Counter[str] = collections.Counter()
    named = []
    for layer in found:
        source = sources[layer.weight]
        uses[source] += 1
        name = source if uses[source] == 1 else f"{source}#{uses[source]}"
        named.append(replace(layer, name=name, is_tied=readers[layer.weight] > 1))
    return named


def _layers_in(graph: fx.Graph, sources: dict[fx.Node, str], is_nested: bool) -> Iterator[WeightedLayer]:
    """`sources` gains, for each node that depends on weights alone, the name of the largest of them."""
    for node in graph.nodes:
        operands = node.all_input_nodes
        if bodies := control.bodies_of(node):
            for body in bodies:
                # A loop's first placeholders are what it carries.
                given = zip(reversed(body.placeholders), reversed(node.args[2]), strict=False)
                sources |= {inner: sources[outer] for inner, outer in given if outer in sources}
                yield from _layers_in(body.graph, sources, is_nested=True)
        elif node.op != "call_function":
            continue
        elif operands and all(each in sources for each in operands) and not is_random(node):
            sources[node] = sources[max(operands, key=_static_size)]
        elif layer := _as_layer(node, sources):
            yield replace(layer, is_nested=is_nested)


def _static_size(node: fx.Node) -> int:
    value = node.meta.get("val")
    is_static = isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)
    return math.prod(value.shape) if is_static else 0  # type: ignore[union-attr]


def _as_layer(node: fx.Node, constants: Mapping[fx.Node, str]) -> WeightedLayer | None:
    name = name_of(node)
    if name not in ("linear", "embedding", *_ALWAYS_EXACT):
        return None
    weights = [
        each
        for each in node.all_input_nodes
        if each in constants
        and _static_size(each)
        and each.meta["val"].is_floating_point()
        and each.meta["val"].dim() > 1
    ]
    if not weights:
        return None
    given, layer = arguments_by_name(node), None
    if name == "embedding":
        layer = WeightedLayer("embedding", node, given["indices"], given["weight"])
    elif name == "linear":
        layer = _linear(node, given["input"], given["weight"], given["bias"], is_transposed=False)
    elif name in ("matmul", "mm"):
        layer = _linear(node, node.args[0], node.args[1], None, is_transposed=True)
    elif name == "addmm" and given["alpha"] == given["beta"] == 1:
        layer = _linear(node, given["mat1"], given["mat2"], given["self"], is_transposed=True)
    elif name in _CONVOLUTIONS and given["weight"] in weights:
        layer = _convolution(node, given, constants)
    if layer and layer.weight in constants and _static_size(layer.weight):
        return layer
    return WeightedLayer("other", node, node.all_input_nodes[0], weights[0])


def _linear(node: fx.Node, x: Any, weight: Any, bias: Any, is_transposed: bool) -> WeightedLayer | None:
    if weight.meta["val"].dim() != 2:
        return None
    while name_of(weight) in ("t", "numpy_T", "mT") or _swaps_axes(weight):
        weight, is_transposed = weight.args[0], not is_transposed
    return WeightedLayer("linear", node, x, weight, bias, is_transposed)


def _swaps_axes(node: fx.Node) -> bool:
    axes: Any = node.args[1:] if name_of(node) == "transpose" else None
    if name_of(node) == "permute":
        return bool(node.args[1][0] % 2)  # type: ignore[index,operator]
    return axes is not None and bool((axes[0] - axes[1]) % 2)


def _convolution(node: fx.Node, given: dict[str, Any], constants: Mapping[fx.Node, str]) -> Any:
    x, weight, bias, padding = given["input"], given["weight"], given["bias"], given["padding"]
    window = weight.meta["val"].shape[2:]
    stride, dilation = per_axis(given["stride"], len(window)), per_axis(given["dilation"], len(window))
    if isinstance(padding, str):
        totals = [gap * (size - 1) * (padding == "same") for gap, size in zip(dilation, window, strict=True)]
        padding = [None if total % 2 else total // 2 for total in totals]
    geometry = stride, per_axis(padding, len(window)), dilation, given["groups"]
    is_plain = all(isinstance(number, int) for numbers in geometry[:3] for number in numbers)
    if given.get("transposed") or not is_plain or x.meta["val"].dim() != len(window) + 2:
        return None
    norm = _batch_norm_after(node, constants) if bias is None or bias in constants else None
    return WeightedLayer("convolution", node, x, weight, bias, geometry=geometry, norm=norm)


def _batch_norm_after(node: fx.Node, constants: Mapping[fx.Node, str]) -> fx.Node | None:
    match list(node.users):
        case [norm] if name_of(norm) == "batch_norm" and not arguments_by_name(norm)["training"]:
            statistics = [each for each in norm.all_input_nodes if each is not node]
            return norm if statistics and all(each in constants for each in statistics) else None
    return None
