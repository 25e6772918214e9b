"""RNN, GRU and LSTM layers in terms of one private operation, which holds the loop over time.

PyTorch unrolls these layers even to find their shapes. That is slow, and it fixes a dynamic length.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchkiln._torch.ops import OpOverload, assert_async
from torchkiln._torch.shapes import assume

aten = torch.ops.aten

# `projected` is the input's part of every gate, time first. Gives the outputs, then the last state.
# A row keeps its state at each step where `running` is false.
_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define(
    "recur(str cell, Tensor projected, Tensor[] state, Tensor weight, Tensor? bias, Tensor? projection,"
    " Tensor? running) -> Tensor[]"
)
RECUR: OpOverload = torch.ops.torchkiln.recur.default


@torch.library.register_fake(RECUR, lib=_library)  # type: ignore[untyped-decorator]
def _shapes(cell: str, projected: Tensor, state: list[Tensor], *_: Any) -> list[Tensor]:
    outputs = projected.new_empty(projected.shape[0], *state[0].shape)
    return [outputs, *(projected.new_empty(part.shape) for part in state)]


def running_rows(batch_sizes: Tensor, batch: Any) -> Tensor:
    """For each step of a packed sequence, which rows have not ended."""
    return torch.arange(batch) < batch_sizes.unsqueeze(1)


def unpacked(data: Tensor, batch_sizes: Tensor, batch: Any, padding: Any = 0) -> Tensor:
    """A packed sequence's data, time first, with `padding` after the end of each row."""
    running = running_rows(batch_sizes, batch)
    places = (batch_sizes.cumsum(0) - batch_sizes).unsqueeze(1) + torch.arange(batch)
    rows = data[places.where(running, 0)]
    return rows.masked_fill(~running.reshape(*running.shape, *[1] * (data.dim() - 1)), padding)


def _run_direction(
    cell: str,
    x: Tensor,
    state: list[Tensor],
    weights: list[Tensor],
    biased: bool,
    running: Tensor | None,
    back: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. An LSTM may have one more weight, which projects its output."""
    input_bias, state_bias = weights[2:4] if biased else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    projected = linear(x, weights[0], input_bias)
    if back:
        projected, running = projected.flip(0), None if running is None else running.flip(0)
    outputs, *state = RECUR(cell, projected, state, weights[1], state_bias, projection, running)
    return outputs.flip(0) if back else outputs, state


def _layers(
    cell: str, x: Tensor, initial: list[Tensor], weights: list[Tensor], running: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    """Time is first. Gives the outputs, then each part of the last state."""
    biased, layers, dropout, train, bidirectional = options
    directions, finals = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        x, outputs = torch.dropout(x, dropout, train and layer > 0), []
        for n in range(layer * directions, (layer + 1) * directions):
            state, own = [part[n] for part in initial], weights[n * each : (n + 1) * each]
            output, state = _run_direction(cell, x, state, own, biased, running, n % directions == 1)
            outputs.append(output)
            finals.append(state)
        x = torch.cat(outputs, -1)
    return x, *map(torch.stack, zip(*finals, strict=True))


def _parts(state: Tensor | list[Tensor]) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


def _on_padded(
    cell: str, x: Tensor, initial: Any, weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    batch_first = options[-1]
    x, *state = _layers(
        cell, x.transpose(0, 1) if batch_first else x, _parts(initial), weights, None, *options[:-1]
    )
    return x.transpose(0, 1) if batch_first else x, *state


def _on_packed(
    cell: str, data: Tensor, batch_sizes: Tensor, initial: Any, weights: list[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """Every row takes every step, and one that has ended keeps its state."""
    initial, (_, layers, *_, bidirectional) = _parts(initial), options
    batch, gates = initial[0].shape[1], {"lstm": 4, "gru": 3}.get(cell, 1)
    for part, width in zip(initial, (weights[1].shape[1], weights[1].shape[0] // gates), strict=False):
        for found, wanted in zip(part.shape, (layers * (1 + bidirectional), batch, width), strict=True):
            assume(found == wanted)
    fits = (batch_sizes.amax() == batch) & (batch_sizes.sum() == data.shape[0])
    assert_async(fits, "the packed sequence's batch_sizes do not fit its data and the initial state")
    running = running_rows(batch_sizes, batch)
    x, *state = _layers(cell, unpacked(data, batch_sizes, batch), initial, weights, running, *options)
    return x[torch.nonzero_static(running, size=data.shape[0], fill_value=0).unbind(1)], *state


_CELLS = {aten.lstm: "lstm", aten.gru: "gru", aten.rnn_tanh: "tanh", aten.rnn_relu: "relu"}
NETWORKS: dict[OpOverload, Callable[..., tuple[Tensor, ...]]] = {
    **{op.input: partial(_on_padded, cell) for op, cell in _CELLS.items()},
    **{op.data: partial(_on_packed, cell) for op, cell in _CELLS.items()},
}
