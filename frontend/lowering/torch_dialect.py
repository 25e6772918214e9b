"""Write steps as operations of torch-mlir's Torch dialect."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from torchkiln.frontend.lowering.scalars import DTYPES, emit, integer_attribute, literal
from torchkiln.frontend.lowering.steps import Step, Value

_ENUMERATIONS = {
    **fx_importer.TORCH_DTYPE_TO_INT,
    **fx_importer.TORCH_MEMORY_FORMAT_TO_INT,
    **fx_importer.TORCH_LAYOUT_TO_INT,
}


def value_type(value: Value) -> ir.Type:
    sizes = ",".join(str(size) if isinstance(size, int) else "?" for size in value.shape)
    element = DTYPES[value.dtype]
    if not value.dtype.is_floating_point and value.dtype != torch.bool:
        element = ("s" if value.dtype.is_signed else "u") + element
    return ir.Type.parse(f"!torch.vtensor<[{sizes}],{element}>")


def emit_step(step: Step, values: Mapping[Value, ir.Value]) -> list[ir.Value]:
    """Emit the step on the Torch-typed `values` of its operands, and give its results."""
    schema = step.op._schema
    name = ".".join(filter(None, ["torch", *schema.name.split("::"), schema.overload_name]))
    operands = [_operand(step.args[each.name], str(each.type), step, values) for each in schema.arguments]
    types = [value_type(result) for result in step.results]
    if ir.Context.current.is_registered_operation(name) and len(types) == len(schema.returns):
        return list(ir.Operation.create(name, types, operands).results)
    return list(
        ir.Operation.create("torch.operator", types, operands, {"name": ir.StringAttr.get(name)}).results
    )


def _torch(name: str, kind: str, /, *operands: ir.Value, **attributes: ir.Attribute) -> ir.Value:
    return emit(f"torch.{name}", ir.Type.parse(f"!torch.{kind}"), *operands, **attributes)


def _operand(argument: Any, kind: str, step: Step, values: Mapping[Value, ir.Value]) -> ir.Value:
    """`kind` is the argument's type in the operation's schema."""
    if isinstance(argument, Value):
        return values[argument]
    if argument is None:
        return _torch("constant.none", "none")
    if isinstance(argument, list):
        items = [_operand(item, "", step, values) for item in argument]
        return _torch("prim.ListConstruct", f"list<{_item_type(kind)}>", *items)
    if isinstance(argument, sympy.Basic):
        number = "int" if getattr(argument, "is_integer", False) else "bool" if kind == "bool" else "float"
        size = _torch("operator", number, name=ir.StringAttr.get(f"size: {argument}"))
        return _torch("prim.NumToTensor.Scalar", "vtensor", size) if kind == "Tensor" else size
    if kind == "Tensor":
        return _tensor_literal(argument, step)
    if isinstance(argument, bool):
        return _torch("constant.bool", "bool", value=ir.BoolAttr.get(argument))
    if isinstance(argument, float):
        return _torch("constant.float", "float", value=literal(argument, torch.float64))
    if isinstance(argument, torch.device):
        return _torch("constant.device", "Device", value=ir.StringAttr.get(str(argument)))
    if isinstance(argument, str):
        return _torch("constant.str", "str", value=ir.StringAttr.get(argument))
    return _torch("constant.int", "int", value=integer_attribute(_ENUMERATIONS.get(argument, argument)))


def _item_type(kind: str) -> str:
    if "Tensor" in kind:
        return "optional<vtensor>" if "Optional[Tensor]" in kind else "vtensor"
    return next((item for item in ("float", "bool") if item in kind), "int")


def _tensor_literal(number: float, step: Step) -> ir.Value:
    """A Python number that stands where the schema has a tensor."""
    dtype = step.results[0].dtype if step.results[0].dtype.is_floating_point else torch.float64
    element = literal(number, dtype)
    elements = ir.DenseElementsAttr.get_splat(ir.RankedTensorType.get([], element.type), element)
    return emit("torch.vtensor.literal", value_type(Value((), dtype)), value=elements)
