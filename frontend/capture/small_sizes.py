"""Guards against the one assumption that export makes in silence: that no dynamic size is 0 or 1.

It traces `if x.size(0) == 1` as false and records no guard. Refusing those sizes would refuse batch 1, so the
first call with each pattern of them runs the graph beside the model, and is refused if they part.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from torchkiln._errors import bad_input
from torchkiln.frontend.calling.sizes import SizeRules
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


@dataclass
class SmallSizeCheck:
    model: Model
    program: Program
    layout: CallStructure
    constants: Mapping[int, Any]
    sizes: SizeRules
    _passed: set[Any] = field(default_factory=lambda: {()}, init=False)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> None:
        small = self.sizes.small_axes(tensors)
        if small in self._passed:
            return
        if not self.agrees(tensors):
            raise bad_input(
                f"The model computes something else when {' and '.join(f'{a} is {n}' for a, n in small)} "
                "than at the sizes it was captured for.",
                "Compile it separately for this size, without dynamic_shapes.",
            )
        self._passed.add(small)

    def agrees(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether the graph gives what the model does. Neither changes `tensors` or the buffers."""
        state = [weight.read().clone() for weight in self.program.state]
        copies = iter(tensor.detach().clone() for tensor in tensors)
        count = len(tensors) + len(self.constants)
        call = self.layout.call(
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
