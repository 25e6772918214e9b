"""Upgrades TOSA from before 1.0: its operations are parsed as unknown ones, then made again."""

import contextlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch_mlir import ir

from torchkiln.backend import mlir

_OLD = "old_tosa."
_WITH_REGIONS = r"(?!cond_if|while_loop|yield)"
_DICTIONARY = r"(?:[^{}]|\{[^{}]*\})*"
_RENAMED = {"div": "intdiv", "int_div": "intdiv", "reduce_prod": "reduce_product", "reluN": "clamp"}
_SIZE_LISTS = ("pad", "stride", "dilation", "kernel", "out_pad")
_BROADCASTING = re.compile(
    "add|sub|mul|intdiv|pow|m..imum|equal|greater.*|select|(bitwise|logical)_(and|x?or)|.*_shift"
)


def disguise(text: str) -> str:
    """Every TOSA operation in the generic form, under a name that no verifier knows."""
    text = re.sub(
        rf'(?<![\w"#!.%@])tosa\.{_WITH_REGIONS}(\w+)((?:\s*,?\s*%[\w.#$-]+)*)', r'"tosa.\1"(\2)', text
    )
    return re.sub(
        rf'"tosa\.{_WITH_REGIONS}(\w+)"(\s*\([^()]*\)\s*)(?:<\{{({_DICTIONARY})\}}>(?:\s*\{{{_DICTIONARY}\}})?)?',
        lambda found: f'"{_OLD}{found[1]}"{found[2]}' + (f"{{{found[3]}}}" if found[3] else ""),
        text,
    )


@dataclass
class _Draft:
    name: str
    operands: list[ir.Value]
    attributes: dict[str, ir.Attribute]
    results: list[ir.Type]

    def sizes(self, name: str) -> list[int]:
        return [int(getattr(item, "value", item)) for item in self.attributes.pop(name)]

    def element(self, operand: int = 0) -> ir.Type:
        return self.operands[operand].type.element_type

    def create(self) -> ir.Operation:
        return ir.Operation.create(
            f"tosa.{self.name}", self.results, self.operands, self.attributes
        ).operation


def restore(module: ir.Module) -> None:
    for op in [op for op in mlir.descendants(module.operation) if op.operation.name.startswith(_OLD)]:
        name = op.operation.name.removeprefix(_OLD)
        attributes = {key: op.attributes[key] for key in op.attributes}
        draft = _Draft(_RENAMED.get(name, name), list(op.operands), attributes, list(op.results.types))
        with module.context, op.location, ir.InsertionPoint(op):
            # What is malformed in any vintage is left for the verifier, which gives its line.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                _upgrade(draft)
            for old, new in zip(op.results, draft.create().results, strict=True):
                old.replace_all_uses_with(new)
        op.erase()


def _upgrade(draft: _Draft) -> None:
    _upgrade_attributes(draft)
    if _BROADCASTING.fullmatch(draft.name):
        _equalise_ranks(draft)
    if draft.name in _UPGRADES:
        _UPGRADES[draft.name](draft)


def _upgrade_attributes(draft: _Draft) -> None:
    attributes = draft.attributes
    for name in attributes.keys() & _SIZE_LISTS:
        attributes[name] = ir.DenseI64ArrayAttr.get(draft.sizes(name))
    if "axis" in attributes:
        attributes["axis"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), attributes["axis"].value)
    if "value" in attributes:
        attributes["values"] = attributes.pop("value")
    for name, kind in (("nan_mode", "nan_mode"), ("mode", "resize_mode"), ("rounding_mode", "rounding_mode")):
        if isinstance(attributes.get(name), ir.StringAttr):
            attributes[name] = ir.Attribute.parse(f"#tosa.{kind}<{attributes[name].value}>")


def _number(element: ir.Type, value: float) -> ir.Attribute:
    if isinstance(element, ir.IntegerType):
        limit = 2 ** (element.width - 1)
        return ir.IntegerAttr.get(element, max(-limit, min(int(value), limit - 1)))
    return ir.FloatAttr.get(element, float(value))


def _constant(element: ir.Type, *values: float) -> ir.Value:
    kind = ir.RankedTensorType.get([len(values)], element)
    elements = ir.DenseElementsAttr.get([_number(element, value) for value in values], kind)
    return _Draft("const", [], {"values": elements}, [kind]).create().result


def _shape(sizes: Sequence[int]) -> ir.Value:
    values = ir.Attribute.parse(f"dense<{list(sizes) or ''}> : tensor<{len(sizes)}xindex>")
    kind = ir.Type.parse(f"!tosa.shape<{len(sizes)}>")
    return _Draft("const_shape", [], {"values": values}, [kind]).create().result


def _reshaped(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    kind = ir.RankedTensorType.get(list(shape), value.type.element_type)
    return _Draft("reshape", [value, _shape([max(size, -1) for size in shape])], {}, [kind]).create().result


def _integers(value: ir.Value) -> list[int]:
    elements = value.owner.attributes["value" if value.owner.name == "arith.constant" else "values"]
    if elements.is_splat:
        return [int(elements.get_splat_value().value)] * math.prod(value.type.shape)
    return [int(number) for number in np.array(elements).ravel()]


def _equalise_ranks(draft: _Draft) -> None:
    rank = draft.results[0].rank
    for position, value in enumerate(draft.operands[: 3 if draft.name == "select" else 2]):
        if value.type.rank < rank:
            draft.operands[position] = _reshaped(value, [1] * (rank - value.type.rank) + value.type.shape)


def _zero_points(operands: int, *owners: int) -> Callable[[_Draft], None]:
    """For an operation that had so many operands. `owners` are those whose types the zero points have."""

    def upgrade(draft: _Draft) -> None:
        draft.attributes.pop("out_shape", None)
        if len(draft.operands) == operands:
            named = re.findall(r"_zp = (-?\d+)", str(draft.attributes.pop("quantization_info", "")))
            points = map(int, named or (0, 0))
            draft.operands += [_constant(draft.element(n), zp) for n, zp in zip(owners, points, strict=True)]
        if draft.name not in ("matmul", "negate"):
            integer = isinstance(draft.element(), ir.IntegerType)
            wide = ir.IntegerType.get_signless(32) if integer else ir.F32Type.get()
            draft.attributes.setdefault("acc_type", ir.TypeAttr.get(wide))

    return upgrade


def _shape_operands(*names: str) -> Callable[[_Draft], None]:
    def upgrade(draft: _Draft) -> None:
        if draft.name == "slice" and "size" in draft.attributes:  # -1 stood for the rest of the axis
            sizes = zip(draft.sizes("size"), draft.results[0].shape, strict=True)
            draft.attributes["size"] = ir.DenseI64ArrayAttr.get([max(pair) for pair in sizes])
        draft.operands += [_shape(draft.sizes(name)) for name in names if name in draft.attributes]

    return upgrade


def _transpose(draft: _Draft) -> None:
    if len(draft.operands) == 2:
        draft.attributes["perms"] = ir.DenseI32ArrayAttr.get(_integers(draft.operands.pop()))


def _mul(draft: _Draft) -> None:
    if len(draft.operands) == 2:
        shift = draft.attributes.pop("shift").value if "shift" in draft.attributes else 0
        draft.operands.append(_constant(ir.IntegerType.get_signless(8), shift))


def _pad(draft: _Draft) -> None:
    source, padding, *fill = draft.operands
    if isinstance(padding.type, ir.RankedTensorType):
        padding = _shape(_integers(padding))
    zero = re.findall(r"_zp = (-?\d+)", str(draft.attributes.pop("quantization_info", ""))) or [0]
    value = _reshaped(fill[0], [1]) if fill else _constant(draft.element(), int(zero[0]))
    draft.operands = [source, padding, value]


def _clamp(draft: _Draft) -> None:
    used = "int" if isinstance(draft.element(), ir.IntegerType) else "fp"
    for end in ("min", "max"):
        old = {kind: draft.attributes.pop(f"{end}_{kind}", None) for kind in ("int", "fp")}[used]
        draft.attributes.setdefault(f"{end}_val", _number(draft.element(), 0 if old is None else old.value))


def _fully_connected(draft: _Draft) -> None:
    """It was removed, and is a 1x1 convolution."""
    source, weight, bias = draft.operands
    (rows, columns), element = draft.results[0].shape, draft.results[0].element_type
    as_image = [_reshaped(each, [each.type.shape[0], 1, 1, each.type.shape[1]]) for each in (source, weight)]
    window = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
    attributes = draft.attributes | {name: ir.DenseI64ArrayAttr.get(sizes) for name, sizes in window.items()}
    image = ir.RankedTensorType.get([rows, 1, 1, columns], element)
    convolution = _Draft("conv2d", [*as_image, bias], attributes, [image])
    _UPGRADES["conv2d"](convolution)
    draft.name, draft.attributes = "reshape", {}
    draft.operands = [convolution.create().result, _shape([max(rows, -1), columns])]


_UPGRADES: dict[str, Callable[[_Draft], None]] = {
    **dict.fromkeys(("conv2d", "conv3d", "depthwise_conv2d", "transpose_conv2d"), _zero_points(3, 0, 1)),
    "matmul": _zero_points(2, 0, 1),
    "avg_pool2d": _zero_points(1, 0, 0),
    "negate": _zero_points(1, 0, 0),
    "reshape": _shape_operands("new_shape"),
    "slice": _shape_operands("start", "size"),
    "tile": _shape_operands("multiples"),
    "resize": _shape_operands("scale", "offset", "border"),
    "transpose": _transpose,
    "mul": _mul,
    "pad": _pad,
    "clamp": _clamp,
    "fully_connected": _fully_connected,
}
