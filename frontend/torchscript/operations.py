"""What each TorchScript operation does in Python.

An operation on tensors is called as it is. The tables hold those that cannot be: lists and dicts, which are
changed in place, and arithmetic on sizes, which may be symbolic.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchkiln._torch import pytree
from torchkiln._torch.modules import infer_script_type
from torchkiln._torch.ops import parse_schema
from torchkiln.frontend.program.symbols import symbols_in
from torchkiln.frontend.torchscript import fused_layers, lists, scalar_functions, wrapped_numbers
from torchkiln.frontend.torchscript.values import (
    NUMBER_TYPES,
    ModelException,
    RuntimeOptional,
    Uninitialised,
    UnsupportedScript,
    kind_of,
)
from torchkiln.frontend.torchscript.wrapped_numbers import WrappedNumber


def _is_instance(node: Any, inputs: list[Any]) -> list[bool]:
    value = torch.empty(()) if isinstance(inputs[0], WrappedNumber | torch.Tensor) else inputs[0]
    if isinstance(value, torch.SymInt):
        value = 0
    kind = infer_script_type(pytree.tree_map_only(torch.SymInt, lambda _: 0, value)).type()
    return [any(kind.isSubtypeOf(candidate) for candidate in node.tys("types"))]


STRUCTURAL: dict[str, Callable[[Any, list[Any]], Sequence[Any]]] = {
    "prim::ListConstruct": lambda node, inputs: [list(inputs)],
    "prim::TupleConstruct": lambda node, inputs: [tuple(inputs)],
    "prim::DictConstruct": lambda node, inputs: [dict(zip(inputs[::2], inputs[1::2], strict=True))],
    "prim::ListUnpack": lambda node, inputs: lists.unpacked(inputs[0], node.outputsSize()),
    "prim::TupleUnpack": lambda node, inputs: inputs[0],
    "prim::TupleIndex": lambda node, inputs: [inputs[0][inputs[1]]],
    "prim::TupleSlice": lambda node, inputs: [inputs[0][inputs[1] : inputs[2]]],
    "prim::unchecked_cast": lambda node, inputs: [
        inputs[0] if "Optional" in node.output().type().kind() else _unwrapped(inputs[0])
    ],
    "prim::isinstance": _is_instance,
    "prim::Uninitialized": lambda node, inputs: [Uninitialised()],
    "prim::NumToTensor": lambda node, inputs: [WrappedNumber.wrapping(inputs[0])],
    "prim::Print": lambda node, inputs: [],
    "aten::warn": lambda node, inputs: [],
}


def _raise(message: str, kind: str | None = None) -> None:
    raise ModelException(message)


def _unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, RuntimeOptional) else value


def _is(first: Any, second: Any) -> Any:
    for value, other in ((first, second), (second, first)):
        if isinstance(value, RuntimeOptional) and other is None:
            return torch.sym_not(value.present)
    if isinstance(first, torch.SymBool | bool) and isinstance(second, torch.SymBool | bool):
        return first == second
    return first is second


def _format(template: str, *values: Any) -> str:
    return template.format(
        *("?" if symbols_in(value) or torch.is_tensor(value) else value for value in values)
    )


def _equal(first: Any, second: Any) -> Any:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and functools.reduce(operator.and_, map(_equal, first, second), True)
    return first == second


def _item(value: Any) -> Any:
    return (
        value.value if isinstance(value, WrappedNumber) else value.item() if torch.is_tensor(value) else value
    )


def _to_int(value: Any) -> Any:
    value = _item(value)
    return torch.sym_ite(value, 1, 0) if isinstance(value, torch.SymBool) else torch.sym_int(value)


def _to_bool(value: Any) -> Any:
    value = _item(value)
    if isinstance(value, torch.SymFloat):
        return scalar_functions.through_tensors("ne", [value, 0], "bool")
    return value if isinstance(value, bool | torch.SymBool) else value != 0


def _scalar_type(tensor: torch.Tensor) -> int:
    return int(torch.ops.prim.dtype(torch.empty(0, dtype=tensor.dtype, device="meta")))


def _tensor(data: Any, dtype: Any, *_: Any) -> Any:
    dtype = None if dtype is None else torch.ops.aten.empty([0], dtype=dtype).dtype
    shape: list[int] = []
    only = data
    while isinstance(only, list) and len(only) == 1:
        shape, only = [*shape, 1], only[0]
    if (kind := kind_of(only)) is None:
        return torch.tensor(data, dtype=dtype)
    # The tracer would keep the value of such a constant, and be wrong once a branch or loop had changed it.
    inferred = torch.get_default_dtype() if kind is float else NUMBER_TYPES[kind]
    return torch.scalar_tensor(only, dtype=dtype or inferred).reshape(shape)


def _set_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


def _in_place(method: str) -> Callable[..., Any]:
    return lambda container, *rest: (getattr(container, method)(*rest), container)[1]


def _extreme(pick: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *values: functools.reduce(pick, values if len(values) > 1 else values[0])


# These take their operands unconverted, wrapped numbers included.
_ANY_OPERANDS: dict[str, Callable[..., Any]] = {
    "Int": _to_int,
    "Float": lambda value: torch.sym_float(_item(value)),
    "Bool": _to_bool,
    "IntImplicit": _to_int,
    "FloatImplicit": lambda value: torch.sym_float(_item(value)),
    "ScalarImplicit": _item,
    "item": _item,
    "__is__": _is,
    "__isnot__": lambda first, second: torch.sym_not(_is(first, second)),
    "_unwrap_optional": _unwrapped,
    "unchecked_unwrap_optional": _unwrapped,
    "RaiseException": _raise,
    "format": _format,
    "append": _in_place("append"),
    "extend": _in_place("extend"),
    "insert": _in_place("insert"),
    "reverse": _in_place("reverse"),
    "update": _in_place("update"),
    "clear": _in_place("clear"),
    "pop": lambda container, *rest: container.pop(*rest),
    "Delete": operator.delitem,
    "_set_item": _set_item,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "get": lambda table, *rest: table.get(*rest),
    "keys": list,
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
    "list": list,
    "dict": dict,
    # Inference alone is compiled, so gradient scopes have no effect.
    "is_grad_enabled": lambda: False,
    "set_grad_enabled": lambda enabled: None,
    "is_autocast_enabled": lambda: False,
    "is_autocast_cpu_enabled": lambda: False,
    "has_torch_function": lambda *values: False,
    "is_scripting": lambda: True,
    "_transformer_encoder_layer_fwd": fused_layers.encoder_layer,
    "to_padded_tensor": fused_layers.unpack,
}

_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "size": lambda tensor, dim=None: list(tensor.shape) if dim is None else tensor.shape[dim],
    "shape": lambda tensor: list(tensor.shape),
    "dim": lambda tensor: tensor.dim(),
    "numel": lambda tensor: tensor.numel(),
    "len": lambda value: value.shape[0] if torch.is_tensor(value) else len(value),
    "dtype": _scalar_type,
    "device": lambda _: torch.device("cpu"),
    "layout": lambda tensor: 0,
    "data": lambda tensor: tensor,
    "tolist": lambda tensor, *_: tensor.tolist(),
    "tensor": _tensor,
    "is_nonzero": _to_bool,
    "equal": lambda a, b: a.shape == b.shape and (a == b).all().item(),
    "allclose": lambda a, b, *tolerances: torch.isclose(a, b, *tolerances).all().item(),
    "is_cpu": lambda tensor: True,
    "is_quantized": lambda tensor: tensor.is_quantized,
    "is_sparse": lambda tensor: tensor.is_sparse,
    "is_floating_point": lambda tensor: tensor.is_floating_point(),
    **dict.fromkeys(("requires_grad", "is_cuda", "is_nested", "is_meta"), lambda _: False),
    "_native_multi_head_attention": fused_layers.multi_head_attention,
    "_nested_tensor_from_mask": fused_layers.pack,
    "_nested_tensor_from_mask_left_aligned": lambda rows, kept: True,  # `pack` checks it on each call.
}

# The overloads of these that take no single tensor: on numbers, strings and lists.
_ON_PYTHON_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    "eq": _equal,
    "ne": lambda first, second: torch.sym_not(_equal(first, second)),
    "add_": operator.iadd,
    "div": operator.truediv,
    "floordiv": operator.floordiv,
    "remainder": operator.mod,
    "pow": lambda base, power: torch.sym_float(base) ** power,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": torch.sym_sqrt,
    "abs": abs,
    "min": _extreme(torch.sym_min),
    "max": _extreme(torch.sym_max),
    "__not__": torch.sym_not,
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__range_length": lambda start, stop, step: torch.sym_max(0, -((start - stop) // step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "slice": lambda values, start, stop, step: values[start:stop:step],
    "copy": lambda container: container.copy(),
}


def call(node: Any, inputs: list[Any]) -> Any:
    namespace, _, name = node.kind().partition("::")
    if namespace not in ("aten", "prim"):  # Lowering refuses it, along with any others.
        return _dispatch(node, name, [wrapped_numbers.as_tensor(item) for item in inputs])
    if rule := lists.rule_for(name, inputs):
        return rule(*inputs)
    inputs = lists.with_lists_expanded(name, inputs)
    if name not in _ANY_OPERANDS and scalar_functions.needs_tensors(
        name, inputs, known=name in _ON_PYTHON_VALUES
    ):
        return scalar_functions.through_tensors(name, inputs, str(node.output().type()))
    if name in _ANY_OPERANDS and not (name == "values" and torch.is_tensor(inputs[0])):
        return _ANY_OPERANDS[name](*inputs)
    if name in ("Enter", "Exit") and node.inputsAt(0).type().name() == "no_grad":
        return None
    if inputs and isinstance(inputs[0], fused_layers.NestedBatch):
        if name not in ("dim", "size", "dtype", "device", "is_nested", "requires_grad"):
            raise UnsupportedScript
        inputs = [inputs[0].rows, *inputs[1:]]
    if number := wrapped_numbers.integer_arithmetic(name, inputs):
        return number
    if name in _ON_PYTHON_VALUES and not any(
        isinstance(item, torch.Tensor | WrappedNumber) for item in inputs
    ):
        return _ON_PYTHON_VALUES[name](*inputs)
    inputs = wrapped_numbers.with_scalar_operand(name, inputs)
    if name.endswith("_") and not name.endswith("__") and isinstance(inputs[0], WrappedNumber):
        name, target = name[:-1], inputs[0]
        target.value = (
            _dispatch(node, name, [wrapped_numbers.as_tensor(item) for item in inputs])
            .to(target.dtype)
            .item()
        )
        return target
    inputs = [wrapped_numbers.as_tensor(item) for item in inputs]
    return _ON_TENSORS[name](*inputs) if name in _ON_TENSORS else _dispatch(node, name, inputs)


def _dispatch(node: Any, name: str, inputs: list[Any]) -> Any:
    if node.schema() == "(no schema)":
        raise UnsupportedScript
    if any(isinstance(item, RuntimeOptional) for item in inputs):
        raise UnsupportedScript("takes a value that is None or not, depending on the data")
    schema = parse_schema(node.schema())
    packet = getattr(getattr(torch.ops, schema.name.partition("::")[0]), name)
    pairs = list(zip(schema.arguments, inputs, strict=False))
    args = [value for declared, value in pairs if not declared.kwarg_only]
    kwargs = {declared.name: value for declared, value in pairs if declared.kwarg_only}
    return getattr(packet, schema.overload_name or "default")(*args, *inputs[len(pairs) :], **kwargs)
