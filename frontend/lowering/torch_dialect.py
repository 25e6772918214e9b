"""Write steps as operations of torch-mlir's Torch dialect."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras import fx_importer

from torchkiln._torch.ops import schema_of
from torchkiln.frontend.lowering.scalars import DTYPES, emit, integer_attribute, literal
from torchkiln.frontend.lowering.sizes import number_type
from torchkiln.frontend.lowering.steps import Flow, SourceOperation, Step, Value, leaves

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


def emit_operations(
    operations: Sequence[SourceOperation],
    values: dict[Value, ir.Value],
    locate: Callable[[fx.Node], ir.Location],
) -> None:
    for operation in operations:
        with locate(operation.node):
            if operation.flow:
                _emit_flow(f"torchkiln.{operation.node.target.__name__}", operation.flow, values, locate)  # type: ignore[union-attr]
            for step in operation.steps:
                values.update(zip(step.results, emit_step(step, values), strict=True))


def _emit_flow(
    name: str, flow: Flow, values: dict[Value, ir.Value], locate: Callable[[fx.Node], ir.Location]
) -> None:
    """A branch or loop, with a region for each body. Numbers appear by their symbols, as sizes do."""

    def tensors(items: Any) -> list[Value]:
        return [item for item in leaves(items) if isinstance(item, Value)]

    def operands(items: Any) -> list[ir.Value]:
        return [_operand(item, "", None, values) for item in leaves(items)]

    types, attributes = [*map(value_type, tensors(flow.results))], {"name": ir.StringAttr.get(name)}
    given = operands([flow.head, flow.operands])
    op = ir.Operation.create("torch.operator", types, given, attributes, regions=len(flow.blocks))
    for region, block in zip(op.regions, flow.blocks, strict=True):
        body = region.blocks.append(*map(value_type, tensors(block.arguments)))
        values.update(zip(tensors(block.arguments), body.arguments, strict=True))
        with ir.InsertionPoint(body):
            emit_operations(block.operations, values, locate)
            ir.Operation.create("torch.operator_terminator", [], operands(block.results))
    values.update(zip(tensors(flow.results), op.results, strict=True))


def emit_step(step: Step, values: Mapping[Value, ir.Value]) -> list[ir.Value]:
    """Emit the step on the Torch-typed `values` of its operands, and give its results."""
    schema = schema_of(step.op)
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


def _operand(argument: Any, kind: str, step: Step | None, values: Mapping[Value, ir.Value]) -> ir.Value:
    """`kind` is the argument's type in the operation's schema."""
    if isinstance(argument, Value):
        return values[argument]
    if argument is None:
        return _torch("constant.none", "none")
    if isinstance(argument, list):
        items = [_operand(item, "", step, values) for item in argument]
        return _torch("prim.ListConstruct", f"list<{_item_type(kind)}>", *items)
    if isinstance(argument, sympy.Basic):
        number = {torch.int64: "int", torch.bool: "bool", torch.float64: "float"}[number_type(argument)]
        size = _torch("operator", number, name=ir.StringAttr.get(f"size: {argument}"))
        return _torch("prim.NumToTensor.Scalar", "vtensor", size) if kind == "Tensor" else size
    if step and kind == "Tensor":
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
