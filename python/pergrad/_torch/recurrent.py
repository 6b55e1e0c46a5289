"""Recurrent layers over packed sequences, and with dropout between layers, for the export.

A packed sequence's shape depends on its lengths, so here it stays padded: its `data` is
`[time, batch, ...]`, and its `batch_sizes` is the mask `[time, batch]` of the steps that exist.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from .._errors import Error

# Added to a gate's input, it makes the gate exactly 0 or 1.
SATURATING = 1e4


def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    data = padded.transpose(0, 1) if batch_first else padded
    return data, _times(data[(..., *[0] * (data.ndim - 2))]).cpu() < lengths


def _pad(
    data: Tensor, mask: Tensor, batch_first: bool, value: float, length: int
) -> tuple[Tensor, Tensor]:
    exists = mask.to(data.device)[(..., *[None] * (data.ndim - 2))]
    padded = torch.where(exists, data, value)
    if length > data.shape[0]:
        padded = torch.cat([padded, data.new_full((length - len(data), *data.shape[1:]), value)])
    return padded.transpose(0, 1) if batch_first else padded, mask.sum(0)


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch._pack_padded_sequence: _pack,
    torch._pad_packed_sequence: _pad,
}


def adapt(model: nn.Module) -> None:
    """Replaces the `forward` of the module's recurrent layers. It must be `preserved`."""
    for name, module in model.named_modules():
        if type(module).forward in (nn.RNN.forward, nn.GRU.forward, nn.LSTM.forward):
            module.forward = partial(_forward, module, name or type(module).__name__)


def _forward(module: Any, name: str, input: Any, hx: Any = None) -> tuple[Any, Any]:
    if module.proj_size:
        raise Error(
            f"PyTorch exports the LSTM `{name}` without its projection: leave out `proj_size`, or "
            "write it with `nn.LSTMCell` and `nn.Linear`"
        )
    if isinstance(input, PackedSequence):
        hx = None if hx is None else module.permute_hidden(hx, input.sorted_indices)
        data, hx = _layers(module, input.data, input.batch_sizes.to(input.data.device), hx)
        return input._replace(data=data), module.permute_hidden(hx, input.unsorted_indices)
    if not (module.training and module.dropout > 0 and input.ndim == 3):
        return type(module).forward(module, input, hx)
    # The export of several layers at once has no dropout between them.
    data = input.transpose(0, 1) if module.batch_first else input
    data, hx = _layers(module, data, torch.ones_like(data[..., 0], dtype=torch.bool), hx)
    return data.transpose(0, 1) if module.batch_first else data, hx


def _layers(module: Any, x: Tensor, mask: Tensor, hx: Any) -> tuple[Tensor, Any]:
    """Runs each layer and direction alone."""
    is_lstm = module.mode == "LSTM"
    if hx is None:
        zeros = x.new_zeros(len(module.all_weights), x.shape[1], module.hidden_size)
        hx = (zeros, zeros) if is_lstm else zeros
    initial = hx if is_lstm else [hx]
    times, lengths = _times(mask), mask.sum(0)
    reversed_times = torch.where(mask, lengths - 1 - times, times)

    x = torch.where(mask[..., None], x, 0)
    finals: list[list[Tensor]] = []
    for layer in range(module.num_layers):
        if layer > 0:
            x = functional.dropout(x, module.dropout, module.training)
        outputs = []
        for is_reversed in range(1 + module.bidirectional):
            at = len(finals)
            steps = _at_times(x, reversed_times) if is_reversed else x
            state = [it[at : at + 1] for it in initial]
            output, *cell = _layer(module, steps, mask, state, module.all_weights[at])
            finals.append([_at_times(output, (lengths[None] - 1).clamp(min=0)), *cell])
            outputs.append(_at_times(output, reversed_times) if is_reversed else output)
        x = torch.cat(outputs, -1)
    final = tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
    return x, final if is_lstm else final[0]


def _layer(
    module: Any, x: Tensor, mask: Tensor, state: list[Tensor], weights: list[Tensor]
) -> list[Tensor]:
    """The output at every step, and for an LSTM its cell at the last step that exists."""
    # One layer, no dropout, not training, one direction, and time first.
    settings = module.bias, 1, 0.0, False, False, False
    if module.mode != "LSTM":
        return [getattr(torch, module.mode.lower())(x, state[0], weights, *settings)[0]]
    # One more input marks the padding. It shuts the input gate and opens the forget gate.
    gates = torch.tensor([-SATURATING, SATURATING, 0, 0]).to(x)
    column = gates[:, None].expand(4, module.hidden_size).reshape(-1, 1)
    x = torch.cat([x, (~mask)[..., None].to(x.dtype)], -1)
    weights = [torch.cat([weights[0], column], 1), *weights[1:]]
    output, _, cell = torch.lstm(x, state, weights, *settings)
    # PyTorch 2.9 traces the cell with one axis too many.
    return [output, cell.reshape(state[1].shape)]


def _times(like: Tensor) -> Tensor:
    """Counts along the first axis. With `arange`, the export would fix that axis's length."""
    return torch.ones_like(like, dtype=torch.long).cumsum(0) - 1


def _at_times(x: Tensor, times: Tensor) -> Tensor:
    return x.gather(0, times[..., None].expand(-1, -1, x.shape[2]))
