"""RNN, GRU and LSTM layers, unrolled over a fixed length."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from torchkiln.frontend.lowering.steps import Unsupported

aten = torch.ops.aten

State = list[Tensor]
Cell = Callable[[Tensor, Tensor, State], State]  # the input's projection, the state's projection, the state


def _lstm_cell(from_input: Tensor, from_state: Tensor, state: State) -> State:
    admit, forget, candidate, release = (from_input + from_state).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return [release.sigmoid() * memory.tanh(), memory]


def _gru_cell(from_input: Tensor, from_state: Tensor, state: State) -> State:
    inputs, states = from_input.chunk(3, -1), from_state.chunk(3, -1)
    reset, update = (inputs[0] + states[0]).sigmoid(), (inputs[1] + states[1]).sigmoid()
    candidate = (inputs[2] + reset * states[2]).tanh()
    return [(state[0] - candidate) * update + candidate]


def _sweep(
    cell: Cell, x: Tensor, state: State, weights: list[Tensor], biased: bool, back: bool
) -> tuple[Tensor, State]:
    """One direction of one layer. The input is projected for all steps at once."""
    input_weight, state_weight = weights[:2]
    input_bias, state_bias = weights[2:4] if biased else (None, None)
    projected, outputs = linear(x, input_weight, input_bias).unbind(0), []
    for step in reversed(projected) if back else projected:
        state = cell(step, linear(state[0], state_weight, state_bias), state)
        for weight in weights[4 if biased else 2 :]:  # an LSTM may project its output
            state[0] = linear(state[0], weight)
        outputs.append(state[0])
    return torch.stack(outputs[::-1] if back else outputs), state


def _network(cell: Cell) -> Callable[..., list[Tensor]]:
    def decomposition(
        x: Tensor, initial: Tensor | State, weights: list[Tensor], *options: Any
    ) -> list[Tensor]:
        biased, layers, dropout, train, bidirectional, batch_first = options
        x = x.transpose(0, 1) if batch_first else x
        if not isinstance(x.shape[0], int):
            raise Unsupported("a recurrent layer needs a fixed length")
        directions, finals = 1 + bidirectional, []
        each = len(weights) // (layers * directions)
        for layer in range(layers):
            x, outputs = torch.dropout(x, dropout, train and layer > 0), []
            for n in range(layer * directions, (layer + 1) * directions):
                state = [part[n] for part in (initial if isinstance(initial, list) else [initial])]
                output, state = _sweep(
                    cell, x, state, weights[n * each : (n + 1) * each], biased, n % directions == 1
                )
                outputs.append(output)
                finals.append(state)
            x = torch.cat(outputs, -1)
        return [x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))]

    return decomposition


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: _network(_lstm_cell),
    aten.gru.input: _network(_gru_cell),
    aten.rnn_tanh.input: _network(lambda from_input, from_state, _: [(from_input + from_state).tanh()]),
    aten.rnn_relu.input: _network(lambda from_input, from_state, _: [(from_input + from_state).relu()]),
}
