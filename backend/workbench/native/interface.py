"""Reads the argument and result types of the entry function, in any dialect."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from torch_mlir import ir

from torchkiln._dtypes import BY_MLIR
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.manifest import EntrySignature, TensorType

_TORCH_SCALARS = {"!torch.int": "i64", "!torch.float": "f64", "!torch.bool": "i1"}
_READERS = ("load", "dim", "rank", "transfer_read", "return", "dealloc", "clone", "vector_load")
_VIEWS = ("subview", "cast", "reinterpret_cast", "expand_shape", "collapse_shape", "assume_alignment")


@dataclass(frozen=True)
class ValueType:
    """An argument or result. `element` is as the source spells it, such as ui8 or index."""

    element: str
    shape: tuple[int | None, ...]
    kind: Literal["tensor", "memref", "scalar"]
    written: bool = False
    weight: bool = False
    dims: tuple[str, ...] = ()

    @property
    def spec(self) -> TensorType:
        signless = "i64" if self.element == "index" else self.element.removeprefix("u").removeprefix("s")
        return TensorType(signless, self.shape, self.dims)

    @property
    def dtype(self) -> str:
        """PyTorch's name for the type."""
        sign = "u" if self.element.startswith("u") and self.element != "ui1" else ""
        return sign + BY_MLIR[self.spec.dtype].name


@dataclass(frozen=True)
class EntryInterface:
    arguments: tuple[ValueType, ...]
    results: tuple[ValueType, ...]

    @property
    def inputs(self) -> tuple[ValueType, ...]:
        return tuple(value for value in self.arguments if not value.weight)

    @property
    def outputs(self) -> tuple[ValueType, ...]:
        """The results, then the memref arguments that are written to."""
        return (*self.results, *(value for value in self.arguments if value.written))

    @property
    def signature(self) -> EntrySignature:
        weights = tuple(value.spec for value in self.arguments if value.weight)
        return EntrySignature(
            weights, *(tuple(value.spec for value in values) for values in (self.inputs, self.outputs))
        )


def read_interface(function: ir.OpView) -> EntryInterface:
    if function.operation.name != "func.func":
        raise _uncallable("its function is already in the LLVM dialect, where arguments have no shapes")
    arguments = []
    for argument, attributes in zip(function.arguments, argument_attributes(function), strict=True):
        value = _value_type(argument.type)
        _check_layout(argument.type)
        arguments.append(
            replace(
                value,
                written=value.kind == "memref" and _is_written(argument),
                weight="torchkiln.weight" in attributes,
                dims=tuple(name.value for name in attributes.get("torchkiln.dims", ())),
            )
        )
    return EntryInterface(tuple(arguments), tuple(map(_value_type, function.type.results)))


def mark_weights(function: ir.OpView, weights: int, inputs: int) -> None:
    """Marks the first arguments of a model's IR as weights, since a pass may have dropped the marks."""
    if function.operation.name != "func.func":
        return
    if len(function.arguments) != weights + inputs:
        raise TorchKilnError(
            f"The function takes {len(function.arguments)} arguments, but the model has {weights} weights "
            f"and {inputs} inputs.",
            code=Code.WRONG_INPUT_COUNT,
            hint="Leave the arguments as they were when the lowering stopped.",
        )
    mark = {"torchkiln.weight": ir.UnitAttr.get(function.context)}
    add_argument_attributes(function, [mark] * weights + [{}] * inputs)


def argument_attributes(function: ir.OpView) -> list[dict[str, ir.Attribute]]:
    if "arg_attrs" not in function.attributes:
        return [{} for _ in function.arguments]
    return [{named.name: named.attr for named in each} for each in function.attributes["arg_attrs"]]


def add_argument_attributes(function: ir.OpView, added: list[dict[str, ir.Attribute]]) -> None:
    pairs = zip(argument_attributes(function), added, strict=True)
    with function.context:
        function.attributes["arg_attrs"] = ir.ArrayAttr.get(
            [ir.DictAttr.get(old | new) for old, new in pairs]
        )


def _value_type(kind: ir.Type) -> ValueType:
    text = str(kind)
    if isinstance(kind, ir.RankedTensorType | ir.MemRefType):
        shape = tuple(None if kind.is_dynamic_dim(axis) else size for axis, size in enumerate(kind.shape))
        value = ValueType(
            str(kind.element_type), shape, "memref" if isinstance(kind, ir.MemRefType) else "tensor"
        )
    elif text.startswith("!torch.vtensor<["):  # the bindings have no class for it
        sizes, _, element = text.removeprefix("!torch.vtensor<[").removesuffix(">").partition("],")
        shape = tuple(None if size == "?" else int(size) for size in sizes.split(",") if size)
        value = ValueType(element, shape, "tensor")
    else:
        value = ValueType(_TORCH_SCALARS.get(text, text), (), "scalar")
    if value.spec.dtype not in BY_MLIR:
        raise _uncallable(f"{text} is no ranked tensor, memref or scalar of {', '.join(BY_MLIR)}")
    return value


def _check_layout(kind: ir.Type) -> None:
    """Refuses a memref that is not row-major: its code would read past the inputs that we pass."""
    layout = getattr(kind, "layout", None)
    if isinstance(layout, ir.StridedLayoutAttr):
        dynamic = ir.ShapedType.get_dynamic_stride_or_offset()
        row_major = [math.prod(kind.shape[axis + 1 :]) for axis in range(kind.rank)]
        pairs = zip([layout.offset, *layout.strides], [0, *row_major], strict=True)
        if any(given not in (dynamic, wanted) for given, wanted in pairs):
            raise _uncallable(f"{kind} is not row-major")
    elif layout is not None and kind.affine_map != ir.AffineMap.get_identity(kind.rank, kind.context):
        raise _uncallable(f"{kind} is not row-major")


def _is_written(value: ir.Value) -> bool:
    """Whether a memref may be written to: true unless every use is known only to read."""
    return any(_writes(use.owner, use.operand_number) for use in value.uses)


def _writes(op: ir.OpView, position: int) -> bool:
    dialect, _, name = op.operation.name.partition(".")
    if name in _VIEWS:
        return _is_written(op.results[0])
    if dialect == "linalg":
        outputs = op.attributes["operandSegmentSizes"][1] if "operandSegmentSizes" in op.attributes else 1
        return bool(position >= len(op.operands) - outputs)
    if op.operation.name == "func.call":
        callee = ir.SymbolTable(_module_of(op))[op.attributes["callee"].value]
        recursive = any(each == callee for each in _ancestors(op))
        return recursive or callee.is_external or _is_written(callee.arguments[position])
    if name == "to_tensor":
        return "writable" in op.attributes
    return position == 1 if name == "copy" else name not in _READERS


def _ancestors(op: ir.OpView) -> list[ir.Operation]:
    parent = op.operation.parent
    return [] if parent is None else [parent, *_ancestors(parent)]


def _module_of(op: ir.OpView) -> ir.Operation:
    return _ancestors(op)[-1]


def _uncallable(reason: str) -> TorchKilnError:
    return TorchKilnError(
        f"The program cannot be called: {reason}.",
        code=Code.UNSUPPORTED_TYPE,
        stage="inputs",
        hint="Give its arguments and results ranks and plain types, or send no inputs, to only lower it.",
    )
