"""Runs a captured graph beside its model, to see whether they agree."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln.frontend.loading.model import Model, call_eager
from torchkiln.frontend.program.evaluation import evaluate, leaves, random_operations
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import CallStructure


@contextmanager
def restoring(buffers: Iterable[torch.Tensor]) -> Iterator[None]:
    """Lets the model run without its buffers, or the random state, showing that it did."""
    saved = [(buffer, buffer.clone()) for buffer in buffers]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        with torch.inference_mode():
            for buffer, value in saved:
                buffer.copy_(value)


@dataclass(frozen=True)
class Agreement:
    """`constants` holds, by leaf index, the arguments that are built into the graph."""

    model: Model
    program: Program
    structure: CallStructure
    constants: Mapping[int, Any]

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the graph gives what the model does. Neither changes `tensors` or the buffers."""
        state = [weight.read().clone() for weight in self.program.state]
        copies = iter(tensor.detach().clone() for tensor in tensors)
        count = len(tensors) + len(self.constants)
        call = self.structure.call(
            [self.constants[i] if i in self.constants else next(copies) for i in range(count)]
        )
        try:
            with torch.random.fork_rng(devices=[]):
                expected = [leaf.clone() for leaf in leaves(call_eager(self.model, call.args, call.kwargs))]
        finally:
            with torch.inference_mode():
                for weight, value in zip(self.program.state, state, strict=True):
                    weight.read().copy_(value)
        operands = [*(tensor.detach().clone() for tensor in tensors), *state]
        try:
            with torch.random.fork_rng(devices=[]):
                actual = leaves(self.program.signature.rebuild(evaluate(self.program, operands), operands))
        except (RuntimeError, IndexError):
            return False
        if [(t.dtype, t.shape) for t in actual] != [(t.dtype, t.shape) for t in expected]:
            return False
        return bool(random_operations(self.program)) or all(map(_close, actual, expected))


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
