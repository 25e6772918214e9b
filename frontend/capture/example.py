"""The call that a model is captured for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from torchkiln.frontend.capture.dynamic_shapes import Axes, dynamic_axes
from torchkiln.frontend.loading import exported
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.loading.modules import parameters_of
from torchkiln.frontend.program.structure import Call, CallStructure


@dataclass(frozen=True)
class ExampleCall:
    """`dims` holds the dynamic axes of each tensor among `leaves`."""

    model: Model
    structure: CallStructure
    leaves: Sequence[Any]
    dims: Sequence[Axes]

    @classmethod
    def of(
        cls, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> "ExampleCall":
        variadic: str | None = "args"
        if isinstance(model.source, ExportedProgram):
            structure = exported.structure_of(model.source)
        else:
            parameters = parameters_of(model.source)
            structure, variadic = parameters.structure(args, kwargs), parameters.variadic
        leaves = structure.leaves(args, kwargs)
        return cls(model, structure, leaves, dynamic_axes(dynamic_shapes, structure, leaves, variadic))

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def tensor_names(self) -> list[str]:
        pairs = zip(self.structure.leaf_names, self.leaves, strict=True)
        return [name for name, leaf in pairs if isinstance(leaf, torch.Tensor)]

    def call(self, tensors: Sequence[torch.Tensor]) -> Call:
        """The same call, on other tensors."""
        return self.structure.call(self.leaves_with(tensors))

    def leaves_with(self, tensors: Sequence[Any]) -> list[Any]:
        rest = iter(tensors)
        return [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]

    def with_tensors(self, tensors: Sequence[Any]) -> "ExampleCall":
        return ExampleCall(self.model, self.structure, self.leaves_with(tensors), self.dims)

    def static(self) -> "ExampleCall":
        return ExampleCall(self.model, self.structure, self.leaves, [{} for _ in self.dims])

    def with_small_axes_fixed(self) -> "ExampleCall":
        """An axis whose declared range excludes its size stays dynamic, for export to refuse."""
        dims = [
            {axis: dim for axis, dim in axes.items() if tensor.size(axis) > 1 or (dim.min or 0) > 2}
            for tensor, axes in zip(self.tensors, self.dims, strict=True)
        ]
        return ExampleCall(self.model, self.structure, self.leaves, dims)
