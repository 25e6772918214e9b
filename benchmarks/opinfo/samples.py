"""An entry's samples, as models, and the reasons for which one may be left out."""

import contextlib
import io
import random
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.opinfo.entries import Entry, Sample


def chosen_samples(entry: Entry, most: int, seed: int) -> list[Sample]:
    """Every sample, or `most` seeded ones where there are more."""
    torch.manual_seed(seed)
    samples = list(entry.samples())
    return samples if len(samples) <= most else random.Random(seed).sample(samples, most)


class Calls(torch.nn.Module):
    """Makes the calls of several samples, whose tensors are the module's inputs."""

    def __init__(self, samples: list[Sample]) -> None:
        super().__init__()
        self.functions = [sample.function for sample in samples]
        self.layers = torch.nn.ModuleList(f for f in self.functions if isinstance(f, torch.nn.Module))
        self.leaves, self.structure = pytree.tree_flatten([(s.args, s.kwargs) for s in samples])

    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(copy_of(leaf) for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors: torch.Tensor) -> list[list[Any]]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        calls = zip(self.functions, pytree.tree_unflatten(leaves, self.structure), strict=True)
        return [pytree.tree_leaves(function(*args, **kwargs)) for function, (args, kwargs) in calls]


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides and offset, so that a sample that is not contiguous stays so."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def kind_left_out(entry: Entry, sample: Sample) -> str | None:
    """Found by watching eager run the sample, so that no list of names can hide a failure."""
    if "empty" in entry.name.partition(".")[0].split("_"):
        return "uninitialised"
    model = Calls([sample])
    if any(_is_sparse(leaf) for leaf in model.leaves):
        return "sparse"
    inputs = model.inputs()
    try:
        with _Watch() as watch:
            model(*inputs)
    except Exception:  # It needs a GPU, say, or its in-place variant would change a type.
        return "raises in eager"
    return watch.kind


def can_be_exported(model: Calls) -> bool:
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            torch.export.export(model, model.inputs(), strict=False)
    except Exception:
        return False
    return True


def _is_sparse(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided


class _Watch(TorchDispatchMode):
    kind: str | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generator = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in op.tags else None
        result = op(*args, **(kwargs or {}))
        seen = pytree.tree_leaves((args, result))
        if generator is not None and not torch.equal(generator, torch.get_rng_state()):
            self.kind = "random"
        elif any(map(_is_sparse, seen)):
            self.kind = "sparse"
        return result
