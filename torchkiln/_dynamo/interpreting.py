"""Runs the nodes of Dynamo's graph for the tracer, each under its own module and source line."""

import dataclasses
import operator
import re
from collections.abc import Callable
from typing import Any

from torch import fx

from torchkiln._dynamo.modes import SWITCHES
from torchkiln._dynamo.values import base_of, is_written, value_of
from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.shapes import is_contiguous_or_false
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.origins import attributed_to, recorded_origin
from torchkiln.frontend.program.program import Origin
from torchkiln.frontend.torchscript import fused_layers

_LAYOUT_READERS = ("stride", "storage_offset")
_WRAPPERS = ("tag_activation_checkpoint", "wrap")  # They matter only to gradients.
_VARIABLE = re.compile(r"^(?:\w+\()*[LG]\['\w+'\]\.?")
# Without gradients, Dynamo records the fast paths of PyTorch's transformer layers.
_FAST_PATHS: dict[str, Callable[..., Any]] = {
    "_transformer_encoder_layer_fwd": fused_layers.encoder_layer,
    "_native_multi_head_attention": fused_layers.multi_head_attention,
}


def interpret(module: fx.GraphModule, values: dict[fx.Node, Any]) -> None:
    """Adds every other node's value to `values`, which holds at least the placeholders'."""
    for node in module.graph.nodes:
        if node not in values and node.op != "output" and node.target not in SWITCHES:
            _check_layout_is_not_read(node)
            try:
                with attributed_to(origin_of(node)):
                    values[node] = _run(module, node, values)
            except TorchKilnError:
                raise
            except Exception as error:
                raise _refusal(node, f"could not be captured: {reason(error)}", "") from error


def origin_of(node: fx.Node) -> Origin:
    origin = recorded_origin(node)
    return dataclasses.replace(origin, module=_VARIABLE.sub("", origin.module))


def _run(module: fx.GraphModule, node: fx.Node, values: dict[fx.Node, Any]) -> Any:
    args: Any
    kwargs: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "get_attr":
        return operator.attrgetter(str(node.target))(module)
    if node.op == "call_method":
        value = getattr(args[0], str(node.target))(*args[1:], **kwargs)
    elif node.op == "call_module":
        value = module.get_submodule(str(node.target))(*args, **kwargs)
    elif _name(node) in _WRAPPERS and isinstance(args[0], fx.GraphModule):
        inner = dict(zip(args[0].graph.find_nodes(op="placeholder"), args[1:], strict=True))
        interpret(args[0], inner)
        value = fx.map_arg(args[0].graph.output_node().args[0], inner.__getitem__)
    else:
        value = _FAST_PATHS.get(_name(node), node.target)(*args, **kwargs)  # type: ignore[operator]
    return value.clone() if is_copied(node) else value


def is_copied(node: fx.Node) -> bool:
    """`contiguous` or `reshape` may copy the caller's tensor, yet only view the one that is traced."""
    return is_written(node) and base_of(node) is node


def _name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _check_layout_is_not_read(node: fx.Node) -> None:
    """The tracer is given a compact copy of each input."""
    if node.users and _name(node) in _LAYOUT_READERS and node.all_input_nodes:
        base = base_of(node.all_input_nodes[0])
        if base.op == "placeholder" and not is_contiguous_or_false(value_of(base)):
            problem = "reads the layout of an input that is not contiguous"
            raise _refusal(node, problem, "Call .contiguous() on the input first.")


def _refusal(node: fx.Node, problem: str, hint: str) -> TorchKilnError:
    return TorchKilnError(
        f"{origin_of(node)} {problem}.",
        code=Code.UNSUPPORTED_OPERATION,
        hint=hint or "Replace it, or leave it to eager with torch.compiler.disable.",
    )
