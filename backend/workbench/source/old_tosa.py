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
# TOSA states every scale and zero point in its operations, so a quantised type adds nothing to its storage.
_QUANTISED = re.compile(r"!quant\.uniform<([iu])(\d+)(?:<[^<>]*>)?[^<>]*>")
_SIZE_LISTS = ("pad", "stride", "dilation", "kernel", "out_pad")
_BROADCASTING = re.compile(
    "add|sub|mul|intdiv|pow|m..imum|equal|greater.*|select|(bitwise|logical)_(and|x?or)|.*_shift"
)


def as_unregistered(text: str) -> str:
    """Rewrites each TOSA operation in the generic form, under a name that no verifier knows."""
    text = _QUANTISED.sub(lambda found: f"{'ui' if found[1] == 'u' else 'i'}{found[2]}", text)
    text = re.sub(
        rf'(?<![\w"#!.%@])tosa\.{_WITH_REGIONS}(\w+)((?:\s*,?\s*%[\w.#$-]+)*)', r'"tosa.\1"(\2)', text
    )
    return re.sub(
        rf'"tosa\.{_WITH_REGIONS}(\w+)"(\s*\([^()]*\)\s*)(?:<\{{({_DICTIONARY})\}}>(?:\s*\{{{_DICTIONARY}\}})?)?',
        lambda found: f'"{_OLD}{found[1]}"{found[2]}' + (f"{{{found[3]}}}" if found[3] else ""),
        text,
    )


@dataclass
class _OpState:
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


def rebuild(module: ir.Module) -> None:
    """Replaces each operation that `as_unregistered` renamed by its TOSA 1.0 equivalent."""
    for op in [op for op in mlir.descendants(module.operation) if op.operation.name.startswith(_OLD)]:
        name = op.operation.name.removeprefix(_OLD)
        attributes = {key: op.attributes[key] for key in op.attributes}
        state = _OpState(_RENAMED.get(name, name), list(op.operands), attributes, list(op.results.types))
        with module.context, op.location, ir.InsertionPoint(op):
            # What is malformed in any vintage is left for the verifier, which gives its line.
            with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
                _upgrade(state)
            for old, new in zip(op.results, state.create().results, strict=True):
                old.replace_all_uses_with(new)
        op.erase()


def _upgrade(state: _OpState) -> None:
    _upgrade_attributes(state)
    if _BROADCASTING.fullmatch(state.name):
        _equalise_ranks(state)
    if state.name in _UPGRADES:
        _UPGRADES[state.name](state)


def _upgrade_attributes(state: _OpState) -> None:
    attributes = state.attributes
    for name in attributes.keys() & _SIZE_LISTS:
        attributes[name] = ir.DenseI64ArrayAttr.get(state.sizes(name))
    if "axis" in attributes:
        attributes["axis"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), attributes["axis"].value)
    if "value" in attributes:
        attributes["values"] = attributes.pop("value")
    for name, kind in (("nan_mode", "nan_mode"), ("mode", "resize_mode"), ("rounding_mode", "rounding_mode")):
        if isinstance(attributes.get(name), ir.StringAttr):
            attributes[name] = ir.Attribute.parse(f"#tosa.{kind}<{attributes[name].value}>")


def _number(element: ir.Type, value: float) -> ir.Attribute:
    if not isinstance(element, ir.IntegerType):
        return ir.FloatAttr.get(element, float(value))
    if value != _saturated(element, value):
        raise ValueError(f"{value} is no {element}")
    return ir.IntegerAttr.get(element, int(value))


def _saturated(element: ir.Type, value: float) -> float:
    if not isinstance(element, ir.IntegerType):
        return value
    lowest = 0 if element.is_unsigned else -(2 ** (element.width - 1))
    return max(lowest, min(int(value), lowest + 2**element.width - 1))


def _constant(element: ir.Type, *values: float) -> ir.Value:
    kind = ir.RankedTensorType.get([len(values)], element)
    elements = ir.DenseElementsAttr.get([_number(element, value) for value in values], kind)
    return _OpState("const", [], {"values": elements}, [kind]).create().result


def _shape(sizes: Sequence[int]) -> ir.Value:
    values = ir.Attribute.parse(f"dense<{list(sizes) or ''}> : tensor<{len(sizes)}xindex>")
    kind = ir.Type.parse(f"!tosa.shape<{len(sizes)}>")
    return _OpState("const_shape", [], {"values": values}, [kind]).create().result


def _reshaped(value: ir.Value, shape: Sequence[int]) -> ir.Value:
    kind = ir.RankedTensorType.get(list(shape), value.type.element_type)
    return _OpState("reshape", [value, _shape([max(size, -1) for size in shape])], {}, [kind]).create().result


def _integers(value: ir.Value) -> list[int]:
    elements = value.owner.attributes["value" if value.owner.name == "arith.constant" else "values"]
    if elements.is_splat:
        return [int(elements.get_splat_value().value)] * math.prod(value.type.shape)
    return [int(number) for number in np.array(elements).ravel()]


def _equalise_ranks(state: _OpState) -> None:
    rank = state.results[0].rank
    for position, value in enumerate(state.operands[: 3 if state.name == "select" else 2]):
        if value.type.rank < rank:
            state.operands[position] = _reshaped(value, [1] * (rank - value.type.rank) + value.type.shape)


def _zero_points(operands: int, *owners: int) -> Callable[[_OpState], None]:
    """Adds zero points to an operation that has only `operands` operands, typed as those at `owners`."""

    def upgrade(state: _OpState) -> None:
        state.attributes.pop("out_shape", None)
        if len(state.operands) == operands:
            named = re.findall(r"_zp = (-?\d+)", str(state.attributes.pop("quantization_info", "")))
            points = map(int, named or (0, 0))
            state.operands += [_constant(state.element(n), zp) for n, zp in zip(owners, points, strict=True)]
        if state.name not in ("matmul", "negate"):
            integer = isinstance(state.element(), ir.IntegerType)
            wide = ir.IntegerType.get_signless(32) if integer else ir.F32Type.get()
            state.attributes.setdefault("acc_type", ir.TypeAttr.get(wide))

    return upgrade


def _shape_operands(*names: str) -> Callable[[_OpState], None]:
    def upgrade(state: _OpState) -> None:
        if state.name == "slice" and "size" in state.attributes:  # -1 stood for the rest of the axis
            sizes = zip(state.sizes("size"), state.results[0].shape, strict=True)
            state.attributes["size"] = ir.DenseI64ArrayAttr.get([max(pair) for pair in sizes])
        state.operands += [_shape(state.sizes(name)) for name in names if name in state.attributes]

    return upgrade


def _transpose(state: _OpState) -> None:
    if len(state.operands) == 2:
        state.attributes["perms"] = ir.DenseI32ArrayAttr.get(_integers(state.operands.pop()))


def _mul(state: _OpState) -> None:
    if len(state.operands) == 2:
        shift = state.attributes.pop("shift").value if "shift" in state.attributes else 0
        state.operands.append(_constant(ir.IntegerType.get_signless(8), shift))


def _pad(state: _OpState) -> None:
    source, padding, *fill = state.operands
    if isinstance(padding.type, ir.RankedTensorType):
        padding = _shape(_integers(padding))
    zero = re.findall(r"_zp = (-?\d+)", str(state.attributes.pop("quantization_info", ""))) or [0]
    value = _reshaped(fill[0], [1]) if fill else _constant(state.element(), int(zero[0]))
    state.operands = [source, padding, value]


def _clamp(state: _OpState) -> None:
    used = "int" if isinstance(state.element(), ir.IntegerType) else "fp"
    for end in ("min", "max"):
        old = {kind: state.attributes.pop(f"{end}_{kind}", None) for kind in ("int", "fp")}[used]
        bound = _saturated(state.element(), 0 if old is None else old.value)
        state.attributes.setdefault(f"{end}_val", _number(state.element(), bound))


def _rescale(state: _OpState) -> None:
    """Its multipliers, shifts and zero points were attributes, and its types said what was unsigned."""
    attributes, integer = state.attributes, ir.IntegerType.get_signless
    if len(state.operands) == 1:
        multiplier = integer(32 if attributes["scale32"].value else 16)
        state.operands.append(_constant(multiplier, *state.sizes("multiplier")))
        state.operands.append(_constant(integer(8), *state.sizes("shift")))
    if "double_round" in attributes:
        mode = "DOUBLE_ROUND" if attributes.pop("double_round").value else "SINGLE_ROUND"
        attributes["rounding_mode"] = ir.Attribute.parse(f"#tosa.rounding_mode<{mode}>")
    for side, element in (("input", state.element()), ("output", state.results[0].element_type)):
        flag = attributes.get(f"{side}_unsigned")
        unsigned = element.is_unsigned or (flag is not None and flag.value)
        attributes[f"{side}_unsigned"] = ir.BoolAttr.get(unsigned)
        if f"{side}_zp" in attributes:
            point, half = attributes.pop(f"{side}_zp").value, 2 ** (element.width - 1)
            same_bits = point - 2 * half if unsigned and half <= point < 2 * half else point
            state.operands.append(_constant(integer(element.width), same_bits))


def _fully_connected(state: _OpState) -> None:
    """Rewrites the removed fully_connected as a 1x1 convolution."""
    source, weight, bias = state.operands
    (rows, columns), element = state.results[0].shape, state.results[0].element_type
    as_image = [_reshaped(each, [each.type.shape[0], 1, 1, each.type.shape[1]]) for each in (source, weight)]
    window = {"pad": [0] * 4, "stride": [1, 1], "dilation": [1, 1]}
    attributes = state.attributes | {name: ir.DenseI64ArrayAttr.get(sizes) for name, sizes in window.items()}
    image = ir.RankedTensorType.get([rows, 1, 1, columns], element)
    convolution = _OpState("conv2d", [*as_image, bias], attributes, [image])
    _UPGRADES["conv2d"](convolution)
    state.name, state.attributes = "reshape", {}
    state.operands = [convolution.create().result, _shape([max(rows, -1), columns])]


_UPGRADES: dict[str, Callable[[_OpState], None]] = {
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
    "rescale": _rescale,
    "fully_connected": _fully_connected,
}
