"""Intercepts the torch functions that export would miss, refuse or record wrongly."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from torchkiln._errors import Code, TorchKilnError, in_words
from torchkiln._torch import pytree
from torchkiln._torch.graphs import traced_node
from torchkiln.frontend.program import origins
from torchkiln.frontend.program.layouts import layout_sources
from torchkiln.frontend.program.program import Origin
from torchkiln.frontend.program.views import name_of
from torchkiln.frontend.tracing.custom_operators import traceable_body
from torchkiln.frontend.tracing.dynamic_lengths import DYNAMIC_LENGTHS
from torchkiln.frontend.tracing.flex_attention import FLEX
from torchkiln.frontend.tracing.least_squares import LEAST_SQUARES
from torchkiln.frontend.tracing.packed_sequences import PACKED_SEQUENCES
from torchkiln.frontend.tracing.quantised_tensors import QuantisedTracer
from torchkiln.frontend.tracing.sparse import SPARSE

aten = torch.ops.aten
Replacement = Callable[..., Any]


def _contiguous(_: Any, x: torch.Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    """Export records nothing where the example needs no copy, but another call's input may."""
    return aten.contiguous.default(aten.alias.default(x), memory_format=memory_format)


def _to(original: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(aten.alias.default(x) if "memory_format" in kwargs else x, *args, **kwargs)


# Each is traced in place of a torch function, or of every overload of an operator, and is given it first.
REPLACEMENTS: Mapping[Any, Replacement] = {
    **DYNAMIC_LENGTHS,
    **FLEX,
    **PACKED_SEQUENCES,
    **LEAST_SQUARES,
    **SPARSE,
    torch.Tensor.contiguous: _contiguous,
    torch.Tensor.to: _to,
    torch.Tensor.data.__get__: lambda _, x: x.detach(),  # type: ignore[attr-defined]
}
_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_SIZE_QUERIES = (torch.Tensor.size, torch.Tensor.numel, torch.Tensor.__len__, torch.Tensor.shape.__get__)  # type: ignore[attr-defined]
# These cut a size short where the operand is small.
_CLAMPING = {"chunk", "diag", "diagonal", "slice", "split", "squeeze", "tensor_split"}
_LAYOUT_QUERIES = (torch.Tensor.is_contiguous, torch.Tensor.stride)


class Interceptor(TorchFunctionMode):
    """`layout_readers` gives, by the index of an input, a line of the model that asks for strides."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.layout_readers: dict[int, Origin] = {}
        self._quantised = QuantisedTracer()
        self._inputs = [traced_node(tensor) for tensor in inputs]
        self._measured: set[fx.Node] = set()
        self._rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
        ):  # The bodies of `torch.cond` and its kin are Dynamo's to trace.
            return func(*args, **(kwargs or {}))
        if func == _SET_DATA:
            return self._rebind(args[0], self.current(args[1]))
        if self._rebound:
            args, kwargs = self.current((args, kwargs))
        if func in _SIZE_QUERIES and (node := traced_node(args[0])):
            self._measured.add(node)
        if self._quantised.takes(func, args, kwargs):
            return self._quantised.call(func, args, kwargs or {})
        if func in _LAYOUT_QUERIES and origins.is_model_code(caller := sys._getframe(1)):
            sources = layout_sources(filter(None, [traced_node(args[0])]))
            reader = origins.at_running_frame(f"Tensor.{func.__name__}", caller)
            self.layout_readers |= {n: reader for n, node in enumerate(self._inputs) if node in sources}
        if replacement := REPLACEMENTS.get(getattr(func, "overloadpacket", func)):
            return replacement(func, *args, **(kwargs or {}))
        if body := traceable_body(func, args, kwargs or {}):
            with self:
                return body(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def measures_unused_values(self, results: Sequence[Any]) -> bool:
        """Whether the model read a size that comes of a slice which export will drop from the graph."""
        used, measured = (
            {traced_node(result) for result in results if torch.is_tensor(result)},
            set(self._measured),
        )
        for node in reversed(next(iter(measured)).graph.nodes) if measured else ():
            if node in used or node.is_impure():
                used.update(node.all_input_nodes)
            elif node in measured:
                if name_of(node) in _CLAMPING:
                    return True
                measured.update(node.all_input_nodes)
        return False

    def current(self, tree: Any) -> Any:
        """Each tensor whose `.data` was assigned stands for what was assigned."""
        return pytree.tree_map_only(torch.Tensor, lambda t: self._rebound.get(id(t), (t, t))[1], tree)

    def write_back(self, results: Any) -> Any:
        """Turns each assignment to the `.data` of an input or a weight into a write. Gives the results."""
        if self._quantised.is_among(results):
            raise TorchKilnError(
                "The model returns a quantised tensor, which cannot be compiled.",
                code=Code.UNSUPPORTED_MODEL,
                hint="End it with a DeQuantStub, or return the tensor's dequantize() or int_repr().",
            )
        writes = [
            (tensor, value)
            for tensor, value in self._rebound.values()
            if (node := traced_node(tensor)) is None or node.op != "call_function"
        ]
        results = self.current(results)
        if writes:  # Assignment rebinds, so the views that were taken before keep the old values.
            results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
        for tensor, value in [(tensor, value.clone()) for tensor, value in writes]:
            if (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
                raise TorchKilnError(
                    f"The model assigns {in_words(value)} to the .data of {in_words(tensor)}, "
                    "which is an input or a weight.",
                    code=Code.UNSUPPORTED_MODEL,
                    hint="Inputs and weights must keep their shapes and dtypes.",
                )
            tensor.copy_(value)
        return results

    def _rebind(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        self._rebound[id(tensor)] = tensor, value.detach()
