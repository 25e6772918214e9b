"""Traces the packing and unpacking of sequences as ordinary operations, whose sizes depend on the lengths."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchkiln._torch import pytree
from torchkiln._torch.ops import assert_async
from torchkiln._torch.sequences import PACK_SEQUENCES, PAD_SEQUENCES, UNPACK_SEQUENCES
from torchkiln._torch.shapes import FakeTensor, assume
from torchkiln.frontend.program.recurrence import running_rows, unpacked

aten = torch.ops.aten

# An attribute of a traced `batch_sizes`. Its first element is the same number, but to a tracer a new one.
_BATCH = "torchkiln_batch"


def _pack(_: Any, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    steps, batch = x.shape[:2]
    if lengths.dim() != 1:
        raise RuntimeError(f"lengths must have one axis, but has {lengths.dim()}")
    assume(lengths.shape[0] == batch)
    assert_async(
        ((lengths > 0) & (lengths <= steps)).all(), "each length must be from 1 to the padded length"
    )
    before = lengths.index_select(0, (torch.arange(batch) - 1).clamp(min=0))
    assert_async(
        (lengths <= before).all(), "lengths must be in decreasing order, unless enforce_sorted is False"
    )
    longest, total = lengths.amax().clamp(1, steps).item(), lengths.clamp(1, steps).sum().item()
    for condition in (longest >= 1, longest <= steps, total >= 1):
        assume(condition)
    running = torch.arange(longest).unsqueeze(1) < lengths
    batch_sizes = running.sum(1)
    setattr(batch_sizes, _BATCH, batch)
    return x[torch.nonzero_static(running, size=total, fill_value=0).unbind(1)], batch_sizes  # type: ignore[arg-type]


def _unpack(
    _: Any, data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, total_length: Any
) -> tuple[Tensor, Tensor]:
    batch = getattr(batch_sizes, _BATCH, None)
    if batch is None:
        batch = batch_sizes.amax().item()
        assume(batch >= 1)
    steps = torch.arange(total_length)
    last = batch_sizes.shape[0] - 1
    sizes = torch.where(steps <= last, batch_sizes.index_select(0, steps.clamp(max=last)), 0)
    padded = unpacked(data, sizes, batch, padding)
    return padded.transpose(0, 1) if batch_first else padded, running_rows(sizes, batch).sum(0)


def _recurrent(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The layer reads its batch size from `batch_sizes`."""
    if len(args) > 2 and (batch := getattr(args[1], _BATCH, None)) is not None:
        for state in pytree.tree_leaves(args[2]):
            assume(state.shape[1] == batch)
    return original(*args, **kwargs)


def _size(original: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`pad_packed_sequence` branches on whether `total_length` is long enough. That becomes a check."""
    size = original(x, *args, **kwargs)
    if isinstance(size, torch.SymInt) and hasattr(x, _BATCH):
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code is nn.utils.rnn.pad_packed_sequence.__code__:
                if (total_length := frame.f_locals["total_length"]) is not None:
                    assume(total_length >= size)
                break
    return size


def _pad(
    original: Callable[..., Any],
    sequences: Sequence[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Any:
    """PyTorch's own definition would hold only while the same sequence is the longest."""
    lengths: list[Any] = [each.shape[0] for each in sequences]
    if not any(isinstance(length, torch.SymInt) for length in lengths):
        return original(sequences, batch_first, padding_value, padding_side)
    longest = functools.reduce(torch.sym_max, lengths)

    def padded(x: Tensor, length: Any) -> Tensor:
        places = torch.arange(longest) - (longest - length if padding_side == "left" else 0)
        rows = torch.cat([x.to(sequences[0].dtype), sequences[0].new_full((1, *x.shape[1:]), padding_value)])
        return rows.index_select(0, torch.where((places >= 0) & (places < length), places, length))

    return torch.stack([*map(padded, sequences, lengths)], 0 if batch_first else 1)


def _as_tensor(original: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """`as_tensor` fixes the dynamic sizes in a list, such as the lengths in `pack_sequence`."""
    if isinstance(data, list | tuple) and not args and any(isinstance(item, torch.SymInt) for item in data):
        return torch.tensor(data, **kwargs)
    return original(data, *args, **kwargs)


PACKED_SEQUENCES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(PACK_SEQUENCES, _pack),
    **dict.fromkeys(UNPACK_SEQUENCES, _unpack),
    **dict.fromkeys(PAD_SEQUENCES, _pad),
    **{
        getattr(home, name): _recurrent
        for home in (torch, aten)
        for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
    },
    torch.Tensor.size: _size,
    torch.as_tensor: _as_tensor,
}


@contextlib.contextmanager
def packed_layers_unchecked() -> Iterator[None]:
    """A layer checks its state against `int(batch_sizes[0])`, which no trace can give. Hold the export lock.

    The layer's decomposition makes that check instead.
    """

    def skipping(check: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(check)
        def checked(layer: nn.RNNBase, x: Tensor, state: Any, batch_sizes: Tensor | None) -> None:
            if isinstance(batch_sizes, FakeTensor):
                return layer.check_input(x, batch_sizes)
            return check(layer, x, state, batch_sizes)

        return checked

    stock: dict[Any, Any] = {kind: kind.check_forward_args for kind in (nn.RNNBase, nn.LSTM)}
    try:
        for kind, check in stock.items():
            kind.check_forward_args = skipping(check)
        yield
    finally:
        for kind, check in stock.items():
            kind.check_forward_args = check
