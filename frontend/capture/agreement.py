"""Runs a captured graph beside its model, to see whether they agree."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.loading.model import call_eager
from torchkiln.frontend.program.evaluation import evaluate, leaves, random_operations
from torchkiln.frontend.program.program import Program


@contextmanager
def _restoring(buffers: Iterable[torch.Tensor]) -> Iterator[None]:
    """Puts the buffers and the random state back afterwards."""
    saved = [(buffer, buffer.clone()) for buffer in buffers]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        with torch.inference_mode():
            for buffer, value in saved:
                buffer.copy_(value)


def run_in_eager(example: ExampleCall, buffers: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The model's results. Neither the example nor `buffers` are changed."""
    call = example.call([tensor.detach().clone() for tensor in example.tensors])
    with _restoring(buffers):
        return [leaf.clone() for leaf in leaves(call_eager(example.model, call.args, call.kwargs))]


def agrees(program: Program, example: ExampleCall) -> bool:
    state = [weight.read() for weight in program.state]
    expected = run_in_eager(example, state)
    operands = [tensor.detach().clone() for tensor in (*example.tensors, *state)]
    try:
        with torch.random.fork_rng(devices=[]):
            actual = leaves(program.signature.rebuild(evaluate(program, operands), operands))
    except (RuntimeError, IndexError):
        return False
    if [(t.dtype, t.shape) for t in actual] != [(t.dtype, t.shape) for t in expected]:
        return False
    return bool(random_operations(program)) or all(map(_close, actual, expected))


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
