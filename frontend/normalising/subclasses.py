"""Makes a weight of each plain tensor inside a weight of a tensor subclass, such as torchao's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.quantisation import inner_tensor, is_wrapper_subclass
from torchkiln._torch.shapes import detect_fake_mode
from torchkiln.frontend.program.program import Weight, origin_of
from torchkiln.frontend.program.quantisation import REFUSAL_HINT

aten = torch.ops.aten


def resolve_subclasses(graph: fx.Graph, given: Mapping[fx.Node, Weight]) -> dict[fx.Node, Weight]:
    """Gives the weights of the rewritten graph."""
    weights, parts = dict(given), {}
    for node in graph.find_nodes(op="call_function", target=inner_tensor):
        whole, attribute = node.args
        if whole not in weights:
            continue
        if node.args not in parts:
            with graph.inserting_before(whole):
                part = parts[node.args] = graph.placeholder(f"{whole.name}_{attribute}")
            part.target, part.meta = part.name, whole.meta | {"val": node.meta["val"]}
            weights[part] = Weight(
                f"{weights[whole].name}.{attribute}", partial(_read, weights[whole], attribute)
            )
        node.replace_all_uses_with(parts[node.args])
        graph.erase_node(node)
    for node in [node for node in weights if is_wrapper_subclass(weights[node].read())]:
        if not node.users:
            graph.erase_node(node)
            del weights[node]
        elif reader := next((user for user in node.users if user.target is not aten.embedding.default), None):
            raise TorchKilnError(
                f"{origin_of(reader)} reads '{weights[node].name}', which is a "
                f"{type(weights[node].read()).__name__}, in a way that cannot be compiled.",
                code=Code.UNSUPPORTED_OPERATION,
                hint=REFUSAL_HINT,
            )
        else:
            weights[node] = replace(weights[node], read=partial(_every_row, weights[node]))
            with detect_fake_mode([node.meta["val"]]):  # type: ignore[union-attr]
                node.meta["val"] = torch.empty(node.meta["val"].shape, dtype=node.meta["val"].dtype)
    return weights


def _every_row(table: Weight) -> torch.Tensor:
    """Export does not see inside a lookup that the subclass defines in `__torch_dispatch__`."""
    tensor = table.read()
    return torch.embedding(tensor, torch.arange(len(tensor)))


def _read(whole: Weight, attribute: str) -> torch.Tensor:
    part: torch.Tensor = getattr(whole.read(), attribute)
    return part
