"""Runs a captured graph beside its model, to see whether they agree."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.memory import strided_copy
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.loading.model import call_eager
from torchkiln.frontend.program.evaluation import leaves, random_operations, walk
from torchkiln.frontend.program.program import Origin, Program
from torchkiln.frontend.program.symbols import expression_of


@contextlib.contextmanager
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
    call = example.call([*map(strided_copy, example.tensors)])
    with _restoring(buffers):
        return [leaf.clone() for leaf in leaves(call_eager(example.model, call.args, call.kwargs))]


def agrees(program: Program, example: ExampleCall, sizes: Mapping[sympy.Symbol, Any] | None = None) -> bool:
    """Given the `sizes` that this call gives the symbols, each node must also have its declared shape."""
    state = [weight.read() for weight in program.state]
    expected = run_in_eager(example, state)
    operands = [*map(strided_copy, (*example.tensors, *state))]
    try:
        results = {}
        with torch.random.fork_rng(devices=[]):
            for node, value in walk(program, operands):
                if sizes and not _has_shape(value, node.meta.get("val"), sizes):
                    return False
                if node in program.results:
                    results[node] = value
        actual = leaves(program.signature.rebuild([results[node] for node in program.results], operands))
    except (RuntimeError, IndexError):
        return False
    if [(t.dtype, t.shape) for t in actual] != [(t.dtype, t.shape) for t in expected]:
        return False
    return bool(random_operations(program)) or all(map(_close, actual, expected))


def _has_shape(value: Any, declared: Any, sizes: Mapping[sympy.Symbol, Any]) -> bool:
    if not torch.is_tensor(declared):
        return True
    shape = [expression_of(size).xreplace(sizes) for size in declared.shape]
    return len(shape) == value.dim() and all(
        a == b or not a.is_number for a, b in zip(shape, value.shape, strict=True)
    )


def check_layout_assumptions(program: Program, example: ExampleCall, reader: Origin) -> None:
    """Tracing predicts the strides of intermediate results, and for some operators eager chooses others."""
    generator = torch.Generator().manual_seed(0)
    noise = [*map(strided_copy, example.tensors)]
    for tensor in noise:
        if tensor.is_floating_point() and 0 not in tensor.stride():
            tensor.uniform_(0.1, 0.9, generator=generator)
    is_right = agrees(program, example)
    with contextlib.suppress(TorchKilnError):  # The model may not take these values.
        is_right = is_right and agrees(program, example.with_tensors(noise))
    if not is_right:
        raise TorchKilnError(
            f"{reader} depends on how a tensor lies in memory, which tracing predicts wrongly.",
            code=Code.UNSUPPORTED_OPERATION,
            hint="Call .contiguous() on that tensor first.",
        )


def _close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(actual, expected)
    tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    scale = expected.nan_to_num(0, 0, 0).abs().mean().item()
    return torch.allclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
