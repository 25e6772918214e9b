"""Tells the dtype of an input from its use, since TorchScript and FX files declare none.

An input that reaches an embedding holds indices, and one that reaches a layer has that layer's float type.
"""

import operator
from typing import Any

import torch
from torch import fx, nn

_KEEPS_TYPE = frozenset(
    "view reshape flatten unflatten permute transpose t squeeze unsqueeze contiguous expand slice select "  # noqa: SIM905
    "getitem narrow dropout clone detach pad relu".split()
)
_LAYERS = frozenset(
    "linear conv1d conv2d conv3d _convolution conv_transpose1d conv_transpose2d conv_transpose3d "  # noqa: SIM905
    "batch_norm layer_norm group_norm matmul mm lstm gru".split()
)
_LOOKUPS = ("embedding", "embedding_bag", "quantized::embedding_byte", "quantized::embedding_bag_byte")


def _float_type(module: nn.Module) -> torch.dtype | None:
    found = {parameter.dtype for parameter in module.parameters() if parameter.is_floating_point()}
    return found.pop() if len(found) == 1 else None


def of_fx(module: fx.GraphModule) -> dict[str, torch.dtype]:
    floats = _float_type(module)

    def expected(value: fx.Node) -> torch.dtype | None:
        for user in value.users:
            name, first = getattr(user.target, "__name__", str(user.target)), user.args[:1] == (value,)
            found = None
            if user.op == "call_module":
                layer = operator.attrgetter(name)(module)
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    found = torch.int64 if first else None
                elif isinstance(layer, nn.Flatten | nn.Dropout | nn.Identity):
                    found = expected(user)
                elif first:
                    found = _float_type(layer)
            elif name.split(".")[0] == "embedding":
                found = torch.int64 if first != hasattr(user.target, "namespace") else None
            elif first and name.split(".")[0] in _LAYERS:
                found = floats
            elif first and name.split(".")[0] in _KEEPS_TYPE:
                found = expected(user)
            if found:
                return found
        return None

    inputs = module.graph.find_nodes(op="placeholder")
    return {str(node.target): dtype for node in inputs if (dtype := expected(node))}


def of_script(module: Any) -> dict[str, torch.dtype]:
    floats = _float_type(module)

    def expected(value: Any) -> torch.dtype | None:
        for use in value.uses():
            name, found = use.user.kind().removeprefix("aten::"), None
            if name in _LOOKUPS and use.offset == 1:
                found = torch.int64
            elif use.offset == 0 and ("quantize_per_tensor" in name or "quantized::linear" in name):
                found = torch.float32
            elif use.offset == 0 and name in _LAYERS:
                found = floats
            elif use.offset == 0 and name in _KEEPS_TYPE:
                found = expected(use.user.outputsAt(0))
            if found:
                return found
        return None

    graph = module.inlined_graph
    inputs = zip(module.forward.schema.arguments[1:], list(graph.inputs())[1:], strict=True)
    return {argument.name: dtype for argument, value in inputs if (dtype := expected(value))}
