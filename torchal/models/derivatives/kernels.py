"""Attention and recurrent layers written out, since `vmap` cannot run torch's fused kernels.

torch's own switches for those kernels hold for the whole process. A mode holds for one thread.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from torchal.models.derivatives.torch_compat import recurrence_settings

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


class Unfused(TorchFunctionMode):
    """Runs those layers in plain operations. Any mode also keeps `nn.Transformer` off its own."""

    def __init__(self) -> None:
        super().__init__()
        self.was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            func, self.was_needed = _attend, True
        elif func is functional.multi_head_attention_forward:
            options, self.was_needed = options | {"need_weights": True}, True
        elif func in _CELLS and recurrence_settings(args) == 5:
            func, args, self.was_needed = _step_through, (func, *args), True
        return func(*args, **options)


class Differentiable(TorchFunctionMode):
    """cuDNN differentiates a recurrence only in training mode, so that is used without dropout."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CELLS and (place := recurrence_settings(args)):
            args = (*args[:place], 0.0, True, *args[place + 2 :])
        return func(*args, **(kwargs or {}))


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """What `scaled_dot_product_attention` returns without dropout."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is None:
        return scores.softmax(-1) @ value
    is_boolean = attn_mask.dtype == torch.bool
    scores = scores.where(attn_mask, -math.inf) if is_boolean else scores + attn_mask
    unseen = (scores == -math.inf).all(-1, keepdim=True)  # a query that is masked from every key
    return scores.masked_fill(unseen, 0).softmax(-1).masked_fill(unseen, 0) @ value


def _step_through(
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
