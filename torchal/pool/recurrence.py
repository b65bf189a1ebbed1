"""Recurrent layers written out as linear ones, since `vmap` cannot run torch's fused kernels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

State: TypeAlias = tuple[Tensor, ...]
"""The hidden state and, for an LSTM, the cell state."""


def _lstm(new: Tensor, old: Tensor, state: State) -> State:
    admit, keep, value, show = (new + old).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + admit.sigmoid() * value.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(new: Tensor, old: Tensor, state: State) -> State:
    (reset, keep, value), (old_reset, old_keep, old_value) = new.chunk(3, -1), old.chunk(3, -1)
    value = (value + (reset + old_reset).sigmoid() * old_value).tanh()
    return (value + (keep + old_keep).sigmoid() * (state[0] - value),)


_CELLS: dict[Any, Callable[[Tensor, Tensor, State], State]] = {
    torch.lstm: _lstm,
    torch.gru: _gru,
    torch.rnn_tanh: lambda new, old, _: ((new + old).tanh(),),
    torch.rnn_relu: lambda new, old, _: ((new + old).relu(),),
}
"""Each maps what the input and the hidden state add to the gates, and the state, to the next."""


def is_recurrence(func: Any, args: Sequence[Any]) -> bool:
    """Whether this is the call of an `nn.LSTM`, `nn.GRU` or `nn.RNN` on sequences, not packed."""
    return func in _CELLS and len(args) == 9 and isinstance(args[3], bool)


def step_through(
    func: Any,
    sequence: Tensor,
    start: Tensor | State,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> State:
    """What `func` returns without dropout: the last layer's outputs, and the final states."""
    starts = (start,) if isinstance(start, Tensor) else start
    directions, time = 1 + bidirectional, int(batch_first)
    each = len(parameters) // (layers * directions)
    finals = []
    for layer in range(layers):
        outputs = []
        for backward in range(directions):
            place, order = layer * directions + backward, -1 if backward else 1
            on_input, on_hidden, *rest = parameters[place * each : (place + 1) * each]
            input_bias, hidden_bias = rest[:2] if has_biases else (None, None)
            state, hiddens = tuple(part[place] for part in starts), []
            for new in linear(sequence, on_input, input_bias).unbind(time)[::order]:
                state = _CELLS[func](new, linear(state[0], on_hidden, hidden_bias), state)
                if len(rest) % 2:  # an LSTM with `proj_size`
                    state = linear(state[0], rest[-1]), state[1]
                hiddens.append(state[0])
            outputs.append(torch.stack(hiddens[::order], time))
            finals.append(state)
        sequence = torch.cat(outputs, -1)
    return sequence, *map(torch.stack, zip(*finals, strict=True))
