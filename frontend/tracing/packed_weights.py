"""Reads the weights of PyTorch's quantised layers, which are packed in objects that export cannot trace."""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.modules import NativeObject, buffers_of, native_module
from torchkiln._torch.ops import disable_dispatch_modes, disable_torch_function
from torchkiln._torch.quantisation import script_class_name, script_class_path
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.quantisation import REFUSAL_HINT

_CONVOLUTIONS = ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase")
_GENERATED = (fx.GraphModule, torch.jit.ScriptModule)
_FX_PARAMETER = re.compile(r"_(scale|zero_point)_\d+$")


@dataclass(frozen=True, eq=False)
class PackedWeights:
    """`values` stand for `(values - zero) * scale`, by channel along `axis`. Without a scale they are floats.

    A one-dimensional convolution has the two-dimensional geometry that PyTorch runs it with.
    """

    values: Tensor
    scale: Tensor | None = None
    zero: Tensor | None = None
    axis: int = 0
    bias: Tensor | None = None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    output_padding: tuple[int, ...] = ()
    groups: int = 1


def unpacked(packed: Any) -> PackedWeights | None:
    """None for an object of any other class."""
    kind = script_class_name(packed)
    with _untraced():
        if kind == "EmbeddingPackedParamsBase":
            return _table(packed.unpack(), packed.bit_rate())
        if kind not in ("LinearPackedParamsBase", *_CONVOLUTIONS):
            return None
        weight, bias = packed.unpack()
        weights = replace(_levels(weight), bias=None if bias is None else bias.detach().clone())
    if kind not in _CONVOLUTIONS:
        return weights
    lists: dict[str, Any] = {
        name: tuple(getattr(packed, name)()) for name in ("stride", "padding", "dilation", "output_padding")
    }
    return replace(weights, groups=packed.groups(), **lists)


def _levels(weight: Tensor) -> PackedWeights:
    if not weight.is_quantized:
        return PackedWeights(weight.half())  # What is not quantised was packed as float16.
    values = weight.int_repr().contiguous()
    if weight.qscheme() == torch.per_tensor_affine:
        scale = torch.full([len(values)], weight.q_scale())
        return PackedWeights(values, scale, torch.full([len(values)], weight.q_zero_point()))
    scale, zero = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
    return PackedWeights(values, scale, zero, weight.q_per_channel_axis())


def _table(weight: Tensor, bits: int) -> PackedWeights:
    """An embedding's zero points are floats. With 4 bits, eager keeps each scale and offset as a float16."""
    values, scale, zero = weight.int_repr(), weight.q_per_channel_scales(), weight.q_per_channel_zero_points()
    if bits == 8:
        return PackedWeights(values, scale, zero)
    values = torch.stack([values & 15, values >> 4], -1).reshape(weight.shape)
    scale, offset = scale.half().float(), (zero * scale).half().float()
    return PackedWeights(values, scale, (offset / scale).nan_to_num(0, 0, 0))


def is_quantiser_parameter(class_path: str, name: str, value: Any) -> bool:
    """Whether an attribute is a scale or zero point that eager reads as a number, or could."""
    is_named_so = name in ("scale", "zero_point") and ".quantized." in class_path
    is_single = isinstance(value, Tensor) and value.numel() == 1
    return is_single and (is_named_so or (value.dim() == 0 and bool(_FX_PARAMETER.search(name))))


def number_in(tensor: Tensor) -> Any:
    """A real tensor's one element, also while tracing."""
    with _untraced():
        return tensor.item()


@contextlib.contextmanager
def _untraced() -> Iterator[None]:
    with disable_dispatch_modes(), disable_torch_function():
        yield


def _class_path(layer: nn.Module) -> str:
    if isinstance(layer, torch.jit.ScriptModule):
        return script_class_path(native_module(layer))
    return f"{type(layer).__module__}.{type(layer).__name__}"


def _numbers(layer: nn.Module) -> dict[str, Any]:
    path = _class_path(layer)
    if ".reference." in path or not (".quantized." in path or isinstance(layer, _GENERATED)):
        return {}
    buffers = layer.named_buffers(recurse=False)
    return {name: value.item() for name, value in buffers if is_quantiser_parameter(path, name, value)}


def _packed(layer: nn.Module) -> dict[str, Any]:
    return {
        name: value for name, value in vars(layer).items() if isinstance(value, NativeObject) and name != "_c"
    }


def with_unpacked_layers(module: nn.Module, path: str = "") -> nn.Module:
    """The module, or a shallow copy whose quantised layers hold `PackedWeights` and plain numbers."""
    children = {
        name: new
        for name, child in vars(module)["_modules"].items()
        if child is not None and (new := with_unpacked_layers(child, f"{path}.{name}")) is not child
    }
    attributes = _numbers(module)
    for name, packed in _packed(module).items():
        if ".quantized." in script_class_path(packed) or ".rnn." in script_class_path(packed):
            attributes[name] = unpacked(packed) or _refuse(module, path)
    if not children and not attributes:
        return module
    copy = object.__new__(type(module))
    vars(copy).update(vars(module) | attributes | {k: v for k, v in children.items() if k in vars(module)})
    vars(copy)["_modules"] = vars(module)["_modules"] | children
    if attributes.keys() & buffers_of(module).keys():
        vars(copy)["_buffers"] = {k: v for k, v in buffers_of(module).items() if k not in attributes}
    return copy


def _refuse(layer: nn.Module, path: str) -> NoReturn:
    raise TorchKilnError(
        f"The layer '{path[1:]}' ({_class_path(layer)}) is quantised in a way that cannot be compiled.",
        code=Code.UNSUPPORTED_OPERATION,
        hint=REFUSAL_HINT,
    )


def _built_in(module: nn.Module) -> Iterator[Any]:
    for layer in module.modules():
        yield from _numbers(layer).values()
        yield from map(hash, _packed(layer).values())
        if ".quantized." in _class_path(layer):
            yield from (vars(layer).get(name) for name in ("scale", "zero_point"))


def watching_layers(program: Program, module: nn.Module) -> Program:
    """Packed weights, scales and zero points are built into the code, so reading weights checks them too."""
    built_in = list(_built_in(module))
    if not built_in or not program.weights:
        return program
    first, *rest = program.weights
    kept = [_packed(layer) for layer in module.modules()]  # so that no new object takes the hash of one

    def read() -> Tensor:
        if kept and list(_built_in(module)) != built_in:
            raise TorchKilnError(
                "A quantised layer has changed since the model was compiled.",
                code=Code.WEIGHTS_CHANGED,
                hint="Its weights, scale and zero point are built in. Call torchkiln.compile again.",
            )
        return first.read()

    return replace(program, weights=(replace(first, read=read, is_checked=True), *rest))
