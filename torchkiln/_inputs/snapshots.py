"""Copy inputs and restore buffers, so that one call cannot affect the next."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch

from torchkiln._torch import pytree
from torchkiln._torch.memory import strided_copy
from torchkiln.frontend.loading.model import Model, call_eager
from torchkiln.frontend.program.evaluation import leaves
from torchkiln.frontend.program.program import Weight
from torchkiln.frontend.program.structure import Call


def copy_call(call: Call) -> Call:
    args, kwargs = pytree.tree_map_only(torch.Tensor, strided_copy, (call.args, dict(call.kwargs)))
    return Call(args, kwargs)


@contextlib.contextmanager
def restoring(state: Sequence[Weight]) -> Iterator[None]:
    """Restore the values of `state` on exit."""
    saved = [weight.read().detach().clone() for weight in state]
    try:
        yield
    finally:
        with torch.inference_mode():
            for weight, values in zip(state, saved, strict=True):
                weight.read().copy_(values)


def eager_results(model: Model, call: Call) -> list[torch.Tensor]:
    """Run eager and restore every buffer, for use before capture has found which ones change."""
    buffers = dict(model.source.named_buffers())
    copy = copy_call(call)
    with restoring([Weight(name, functools.partial(buffers.__getitem__, name)) for name in buffers]):
        return leaves(call_eager(model, copy.args, copy.kwargs))
