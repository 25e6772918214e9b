"""Builds a Signature's two functions. Both run on every call, so the common cases take a short path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln._dtypes import dtype_name
from torchkiln._errors import bad_input
from torchkiln._torch import pytree
from torchkiln.frontend.calling.sizes import SizeRules
from torchkiln.frontend.program.signature import InputType
from torchkiln.frontend.program.structure import CallStructure, describe

Tensors = Sequence[torch.Tensor]
_REMEMBERED_SHAPES = 4096


@dataclass
class Binder:
    """Flattens and checks calls. `constants` holds, by leaf index, the arguments built into the graph.

    `verify` is a last check of each new combination of shapes.
    """

    layout: CallStructure
    constants: Mapping[int, Any]
    inputs: tuple[InputType, ...]
    sizes: SizeRules
    mutated: tuple[int, ...] = ()
    verify: Callable[[Tensors], None] | None = None
    _accepted: set[tuple[Any, ...]] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self._plain_count = len(self.inputs) if self.layout.is_plain and not self.constants else -1
        self._names = self.layout.leaf_names

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
        tensors = args if len(args) == self._plain_count and not kwargs else self._tensors(args, kwargs)
        key: tuple[Any, ...] = ()
        try:
            for tensor in tensors:
                key += (tensor.dtype, tensor.shape, tensor.is_cpu, tensor.layout)
        except (AttributeError, RuntimeError):  # Not a plain tensor, which `_check` puts in words.
            self._check(tensors)
        if key not in self._accepted:
            self._check(tensors)
            if len(self._accepted) >= _REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(key)
        if self.mutated:
            self._check_unshared(tensors)
        return tensors

    def _tensors(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
        leaves = self.layout.leaves(args, kwargs)
        for index, constant in self.constants.items():
            if not _same_constant(leaves[index], constant):
                raise bad_input(
                    f"Expected '{self._names[index]}' to be {constant!r}, got {describe(leaves[index])}.",
                    "An argument that is not a tensor is built into the code. Capture the model again for "
                    "the new value, or make the argument a tensor.",
                )
        return [leaf for index, leaf in enumerate(leaves) if index not in self.constants]

    def _check(self, tensors: Tensors) -> None:
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            check_plain_tensor(spec.name, tensor)
            if tensor.dtype != spec.dtype:
                raise bad_input(
                    f"Expected '{spec.name}' to be {dtype_name(spec.dtype)}, got {dtype_name(tensor.dtype)}.",
                    f"Convert it to {dtype_name(spec.dtype)}.",
                )
            pairs = zip(spec.shape, tensor.shape, strict=False)
            if tensor.dim() != len(spec.shape) or any(isinstance(a, int) and a != b for a, b in pairs):
                shape = ", ".join(str(size) if isinstance(size, int) else "*" for size in spec.shape)
                raise bad_input(
                    f"Expected '{spec.name}' to have shape [{shape}], got {list(tensor.shape)}.",
                    "To let a size vary, name its axis in dynamic_shapes when you export or compile.",
                )
        self.sizes.check(tensors)
        if self.verify:
            self.verify(tensors)

    def _check_unshared(self, tensors: Tensors) -> None:
        spans = [_span(tensor) for tensor in tensors]
        for changed in self.mutated:
            for other, (start, end) in enumerate(spans):
                if other != changed and max(start, spans[changed][0]) < min(end, spans[changed][1]):
                    raise bad_input(
                        f"The model changes '{self.inputs[changed].name}' in place, "
                        f"and '{self.inputs[other].name}' shares its memory.",
                        "Pass a clone of one of them.",
                    )


def check_plain_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise bad_input(f"Expected '{name}' to be a tensor, got {describe(value)}.")
    if not value.is_cpu:
        raise bad_input(
            f"Expected '{name}' to be on the CPU, got one on {value.device}.", "Call .cpu() on it."
        )
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else str(value.layout)
        raise bad_input(f"Expected '{name}' to be a dense tensor, got a {kind} one.")


def _same_constant(given: Any, constant: Any) -> bool:
    # By text, so that NaN equals itself and -0.0 differs from 0.0.
    if isinstance(constant, float):
        return isinstance(given, float) and given.hex() == constant.hex()
    return type(given) is type(constant) and bool(given == constant)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())


@dataclass(frozen=True)
class Leaf:
    """One leaf of the model's result: a graph result (as a tensor or a number), an input, or a constant."""

    result: int | None = None
    is_number: bool = False
    input: int | None = None
    constant: Any = None

    def value(self, results: Tensors, tensors: Tensors) -> Any:
        if self.input is not None:
            return tensors[self.input]
        if self.result is None:
            return self.constant
        return results[self.result].item() if self.is_number else results[self.result]


def rebuilder(
    spec: pytree.TreeSpec, leaves: Sequence[Leaf], mutated: Sequence[int]
) -> Callable[[Tensors, Tensors], Any]:
    if not mutated and list(leaves) == [Leaf(index) for index in range(len(leaves))]:
        if spec.is_leaf():
            return lambda results, tensors: results[0]
        if spec.type is tuple and all(child.is_leaf() for child in spec.children()):
            return lambda results, tensors: tuple(results)

    def rebuild(results: Tensors, tensors: Tensors) -> Any:
        if mutated:
            with torch.inference_mode():  # The one mode that may write to any tensor.
                for index, value in zip(mutated, results[-len(mutated) :], strict=True):
                    tensors[index].copy_(value)
        return spec.unflatten([leaf.value(results, tensors) for leaf in leaves])

    return rebuild
