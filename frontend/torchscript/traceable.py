"""A ScriptModule as a function that export can trace."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.modules import NativeObject, native_module
from torchkiln.frontend.program.quantisation import REFUSAL_HINT
from torchkiln.frontend.program.structure import CallStructure
from torchkiln.frontend.torchscript import wrapped_numbers
from torchkiln.frontend.torchscript.attributes import ModuleAttributes, attribute_weights, tensors_in
from torchkiln.frontend.torchscript.interpreter import ScriptInterpreter
from torchkiln.frontend.torchscript.sources import SourceLocator
from torchkiln.frontend.tracing.export import Traceable
from torchkiln.frontend.tracing.packed_weights import unpacked


def traceable_script(module: Any, layout: CallStructure) -> Traceable:
    graph = module.inlined_graph
    constants = {
        node.output().unique(): node.output().toIValue() for node in graph.findAllNodes("prim::Constant")
    }
    weights = [*attribute_weights(native_module(module), "")]
    for key, value in constants.items():
        if wrapped_numbers.is_number(value):
            constants[key] = wrapped_numbers.WrappedNumber.of(value)
        elif isinstance(value, NativeObject):  # in a frozen module
            constants[key] = unpacked(value) or value
        else:
            weights += tensors_in(f"constant_{key}", partial(lambda value: value, value))
    if held := next((weight.name for weight in weights if weight.read().is_quantized), None):
        raise TorchKilnError(
            f"The model holds '{held}' as a quantised tensor, as PReLU does, which cannot be compiled.",
            code=Code.UNSUPPORTED_OPERATION,
            hint=REFUSAL_HINT,
        )
    sources = SourceLocator(module)

    def call(tensors: Sequence[torch.Tensor], leaves: Sequence[Any], duplicate_tails: bool = False) -> Any:
        given = layout.call(leaves)
        by_name = dict(zip(layout.positional, given.args, strict=False), **given.kwargs)
        arguments = [_argument(declared, by_name) for declared in module.forward.schema.arguments[1:]]
        traced = {weight.name: tensor for weight, tensor in zip(weights, tensors, strict=True)}
        attributes = ModuleAttributes(native_module(module), traced)
        return ScriptInterpreter(attributes, constants, sources, duplicate_tails).run(
            graph, [attributes.root, *arguments]
        )

    return Traceable(call, tuple(weights), call_apart=partial(call, duplicate_tails=True))


def _argument(declared: Any, given: dict[str, Any]) -> Any:
    value = given.get(declared.name, declared.default_value)
    if "float" in str(declared.type) and type(value) is int:
        return float(value)
    return list(value) if declared.type.kind() == "ListType" else value
