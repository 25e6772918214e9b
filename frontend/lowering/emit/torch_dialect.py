"""Emits steps of the TOSA route as operations of torch-mlir's Torch dialect."""

from collections.abc import Mapping
from typing import Any

import torch
from torch_mlir import ir

from torchkiln._torch.ops import schema_of
from torchkiln.frontend.lowering.builder.scalars import emit, integer_attribute, literal
from torchkiln.frontend.lowering.steps.dtypes import DTYPES
from torchkiln.frontend.lowering.steps.graph import Step, Value


def value_type(value: Value) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in value.shape)
    element = DTYPES[value.dtype]
    if not value.dtype.is_floating_point and value.dtype != torch.bool:
        element = "s" + element  # uint8 never takes this route
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")


def emit_step(step: Step, values: Mapping[Value, ir.Value]) -> list[ir.Value]:
    """Emits the step on the Torch-typed `values` of its operands, and returns its results."""
    schema = schema_of(step.op)
    name = ".".join(filter(None, ["torch", *schema.name.split("::"), schema.overload_name]))
    operands = [_operand(step.args[each.name], str(each.type), values) for each in schema.arguments]
    return list(ir.Operation.create(name, [value_type(result) for result in step.results], operands).results)


def _torch(name: str, kind: str, /, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return emit(f"torch.{name}", ir.Type.parse(f"!torch.{kind}"), *operands, **attributes)


def _operand(argument: Any, schema_type: str, values: Mapping[Value, ir.Value]) -> ir.Value:
    if isinstance(argument, Value):
        return values[argument]
    if argument is None:
        return _torch("constant.none", "none")
    if isinstance(argument, list):
        items = [_operand(item, "", values) for item in argument]
        return _torch(
            "prim.ListConstruct", "list<vtensor>" if "Tensor" in schema_type else "list<int>", *items
        )
    if schema_type == "Tensor":  # a Python number, in float32 arithmetic
        element = literal(argument, torch.float32)
        elements = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], element.type), element)
        return emit("torch.vtensor.literal", value_type(Value((), torch.float32)), value=elements)
    if isinstance(argument, bool):
        return _torch("constant.bool", "bool", value=ir.BoolAttr.get(argument))
    if isinstance(argument, float):
        return _torch("constant.float", "float", value=literal(argument, torch.float64))
    return _torch("constant.int", "int", value=integer_attribute(argument))
