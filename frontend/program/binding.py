"""Binds a call on tensors to a graph's inputs, and its results to what eager returns.

Both run on every call, so the common cases take a short path.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from torchkiln._dtypes import dtype_name
from torchkiln._errors import Code, bad_input, in_words
from torchkiln._torch import pytree
from torchkiln._torch.memory import address_of, view_of
from torchkiln.frontend.calling import trees
from torchkiln.frontend.calling.contract import Contract, SmallSizes, Tree
from torchkiln.frontend.calling.memory import check_memory
from torchkiln.frontend.calling.sizes import REMEMBERED_SHAPES, check_dtype, check_sizes
from torchkiln.frontend.program.structure import Call

Tensors = Sequence[torch.Tensor]


class SmallSizeJudge(Protocol):
    """Decides whether a graph is right where a dynamic size is 0 or 1."""

    def check(self, tensors: Tensors) -> None: ...

    def patterns(self) -> tuple[SmallSizes, ...]: ...

    def other_calls(self) -> Iterator[Call]: ...


class Binder:
    """Flattens calls, and checks them against a contract."""

    def __init__(self, contract: Contract) -> None:
        self.contract = contract
        self.small_sizes: SmallSizeJudge | None = None
        is_flat = all(tree.kind == "input" for tree in contract.arguments.values())
        in_order = tuple(contract.arguments) == contract.positional[: len(contract.arguments)]
        self._flat_count = len(contract.inputs) if is_flat and in_order else -1
        self._checks_memory = bool(contract.changed_inputs or contract.layouts)
        self._accepted: set[tuple[Any, ...]] = set()

    def flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensors:
        tensors: Tensors = args
        if len(args) != self._flat_count or kwargs:
            tensors = trees.flatten(self.contract.arguments, self.contract.positional, args, kwargs)
        key: tuple[Any, ...] = ()
        try:
            for tensor in tensors:
                key += (tensor.dtype, tensor.shape, tensor.is_cpu, tensor.layout)
        except (AttributeError, RuntimeError):  # Not a plain tensor, which `_check` puts in words.
            self._check(tensors)
        if key not in self._accepted:
            self._check(tensors)
            if len(self._accepted) >= REMEMBERED_SHAPES:
                self._accepted.clear()
            self._accepted.add(key)
        if self._checks_memory and (self.contract.layouts or not _lie_apart(tensors)):
            check_memory(self.contract, [*map(view_of, tensors)], tensors, Code.UNSUPPORTED_OPERATION)
        return tensors

    def stored_contract(self) -> Contract:
        """The contract for code that runs without the model, and so cannot judge small sizes as they come."""
        patterns = self.small_sizes and self.small_sizes.patterns()
        return self.contract.model_copy(update={"small_sizes": patterns})

    def _check(self, tensors: Tensors) -> None:
        for spec, tensor in zip(self.contract.inputs, tensors, strict=True):
            check_plain_tensor(spec.name, tensor)
            check_dtype(spec, dtype_name(tensor.dtype))
        check_sizes(self.contract, [tensor.shape for tensor in tensors])
        if self.small_sizes:
            self.small_sizes.check(tensors)


def _lie_apart(tensors: Tensors) -> bool:
    """A quick proof that no two elements share memory, for a decoder's many cache tensors."""
    spans = sorted([(address_of(tensor), tensor.nbytes) for tensor in tensors])
    is_dense = all(tensor.is_contiguous() for tensor in tensors)
    return is_dense and all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


def check_plain_tensor(name: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise bad_input(f"Expected '{name}' to be a tensor, got {in_words(value)}.")
    if not value.is_cpu:
        raise bad_input(
            f"Expected '{name}' to be on the CPU, got one on {value.device}.", "Call .cpu() on it."
        )
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else str(value.layout)
        hint = "" if value.is_nested else "Pass its indices and values, and make it inside the model."
        raise bad_input(f"Expected '{name}' to be a dense tensor, got a {kind} one.", hint)


def rebuilder(
    spec: pytree.TreeSpec, leaves: Sequence[Tree], mutated: Sequence[int]
) -> Callable[[Tensors, Tensors], Any]:
    """Unlike an artifact, this has the model's own classes to make the result of."""
    if not mutated and all((leaf.kind, leaf.index) == ("result", n) for n, leaf in enumerate(leaves)):
        if spec.is_leaf():
            return lambda results, tensors: results[0]
        if spec.type is tuple and all(child.is_leaf() for child in spec.children()):
            return lambda results, tensors: tuple(results)

    def rebuild(results: Tensors, tensors: Tensors) -> Any:
        if mutated:
            with torch.inference_mode():  # The one mode that may write to any tensor.
                for index, value in zip(mutated, results[-len(mutated) :], strict=True):
                    tensors[index].copy_(value)
        return spec.unflatten([trees.rebuild(leaf, results, tensors) for leaf in leaves])

    return rebuild
