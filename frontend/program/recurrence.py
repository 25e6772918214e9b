"""RNN, GRU and LSTM layers in terms of one private operation, which holds the loop over time.

PyTorch unrolls these layers even to find their shapes. That is slow, and it fixes a dynamic length.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchkiln._torch.ops import OpOverload

aten = torch.ops.aten

# `projected` is the input's part of every gate, time first. Gives the outputs, then the last state.
_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define(
    "recur(str cell, Tensor projected, Tensor[] state, Tensor weight, Tensor? bias, Tensor? narrowing)"
    " -> Tensor[]"
)
RECUR: OpOverload = torch.ops.torchkiln.recur.default


@torch.library.register_fake(RECUR, lib=_library)  # type: ignore[untyped-decorator]
def _shapes(cell: str, projected: Tensor, state: list[Tensor], *_: Any) -> list[Tensor]:
    outputs = projected.new_empty(projected.shape[0], *state[0].shape)
    return [outputs, *(projected.new_empty(part.shape) for part in state)]


def _run_direction(
    cell: str, x: Tensor, state: list[Tensor], weights: list[Tensor], biased: bool, back: bool
) -> tuple[Tensor, list[Tensor]]:
    """One direction of one layer. An LSTM may have one more weight, which projects its output."""
    input_bias, state_bias = weights[2:4] if biased else (None, None)
    narrowing = weights[-1] if len(weights) % 2 else None
    projected = linear(x, weights[0], input_bias)
    outputs, *state = RECUR(
        cell, projected.flip(0) if back else projected, state, weights[1], state_bias, narrowing
    )
    return outputs.flip(0) if back else outputs, state


def _network(cell: str) -> Callable[..., tuple[Tensor, ...]]:
    def decomposition(
        x: Tensor, initial: Tensor | list[Tensor], weights: list[Tensor], *options: Any
    ) -> tuple[Tensor, ...]:
        biased, layers, dropout, train, bidirectional, batch_first = options
        x = x.transpose(0, 1) if batch_first else x
        directions, finals = 1 + bidirectional, []
        each = len(weights) // (layers * directions)
        for layer in range(layers):
            x, outputs = torch.dropout(x, dropout, train and layer > 0), []
            for n in range(layer * directions, (layer + 1) * directions):
                state = [part[n] for part in ([initial] if isinstance(initial, Tensor) else initial)]
                output, state = _run_direction(
                    cell, x, state, weights[n * each : (n + 1) * each], biased, n % directions == 1
                )
                outputs.append(output)
                finals.append(state)
            x = torch.cat(outputs, -1)
        return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))

    return decomposition


NETWORKS: dict[OpOverload, Callable[..., tuple[Tensor, ...]]] = {
    aten.lstm.input: _network("lstm"),
    aten.gru.input: _network("gru"),
    aten.rnn_tanh.input: _network("tanh"),
    aten.rnn_relu.input: _network("relu"),
}
