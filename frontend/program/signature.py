"""How a Python call maps to a graph's flat tensors, and its flat results back to what eager returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln._dtypes import dtype_name
from torchkiln.frontend.calling.contract import ArrayType
from torchkiln.frontend.program.binding import Binder


@dataclass(frozen=True)
class InputType:
    """A dynamic size is the text of its expression, such as `s0` or `2*s0`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...]

    @property
    def array_type(self) -> ArrayType:
        shape = tuple(size if isinstance(size, int) else None for size in self.shape)
        return ArrayType(name=self.name, dtype=dtype_name(self.dtype), shape=shape)


@dataclass(frozen=True)
class Signature:
    """One call is `rebuild(graph(*weights, *tensors), tensors)`, with `tensors = flatten(...) + state`.

    `flatten(args, kwargs)` gives the tensors for `inputs`, as they came (any strides). It raises unless
    the structure, constants, dtypes, sizes and guards are those that the graph is right for.

    `rebuild(results, tensors)` copies the last results into the tensors that `mutated` indexes, and gives
    the others the structure that eager returns.
    """

    inputs: tuple[InputType, ...]
    mutated: tuple[int, ...]
    flatten: Callable[[tuple[Any, ...], Mapping[str, Any]], Sequence[torch.Tensor]]
    rebuild: Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any]
    binder: Binder | None = None  # A piece of a model has none.
