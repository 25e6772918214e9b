"""How a Python call maps to a graph's flat tensors, and its flat results back to what eager returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from torchkiln._torch import pytree

if TYPE_CHECKING:
    from torchkiln.frontend.capture.strides import Expectation
    from torchkiln.frontend.program.binding import Binder, Leaf


@dataclass(frozen=True)
class InputType:
    """A dynamic size is the text of its expression, such as `s0` or `2*s0`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Convention:
    """What a model's `flatten` and `rebuild` are made from, for those that must do the same without them."""

    binder: "Binder"
    result: pytree.TreeSpec
    leaves: tuple["Leaf", ...]
    layouts: tuple["Expectation", ...] = ()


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
    convention: Convention | None = None
