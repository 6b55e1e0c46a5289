"""Layers and functions that PyTorch's exporter refuses, or gives another gradient."""

from typing import Any

import pytest
import torch
from autograd import assert_matches
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import pergrad
from pergrad._torch import recurrent, substitutes


class Assorted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(3, 4))
        self.centres = nn.Parameter(torch.randn(2, 4))
        self.is_ready = nn.Buffer(torch.tensor(True))
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 1
        )

    def forward(self, x: Tensor) -> Tensor:
        h = x + self.shift
        masked = h * torch.arange(1.0, 5)
        masked[h < 0] = 0
        parts = [
            masked if self.is_ready else h,
            self.encoder(h, nn.Transformer.generate_square_subsequent_mask(3)) * x,
            torch.vmap(torch.mul)(h.clamp(0, 1), x + 3),
            torch.distributions.Normal(h, 2.0).log_prob(x + 1),
            torch.cdist(h, self.centres),
            functional.adaptive_max_pool1d(h, 1),
            functional.adaptive_max_pool2d(h[:, None], (2, 3)),
            torch.fake_quantize_per_tensor_affine(h, 0.3, 1, -2, 4),
        ]
        return torch.cat([it.flatten(1) for it in parts], 1)


def test_ordinary_functions_have_pytorchs_gradient_at_their_ties_and_bounds() -> None:
    model = Assorted().eval()
    data = {"x": torch.randint(-2, 3, (8, 3, 4)).float(), "target": torch.randn(8, 1)}

    def loss(output: Tensor, target: Tensor) -> Tensor:
        value = functional.gaussian_nll_loss(output, target, output.sigmoid())
        return value / (1 + value.abs().item())

    result = pergrad.extract(model, data, loss=loss, what="grads")
    assert_matches(result, model, data, lambda x, target: loss(model(x), target))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (functional.adaptive_max_pool1d, [5]),
        (functional.adaptive_max_pool2d, [(None, 3)]),
        (functional.adaptive_max_pool2d, [1]),
        (functional.adaptive_max_pool3d, [(2, 4, 2)]),
        (torch.cdist, [torch.ones(2, 7), 1.0]),
        (
            torch.fake_quantize_per_channel_affine,
            [torch.tensor([0.3, 0.7] * 3), torch.arange(6).int(), 1, 0, 7],
        ),
    ],
)
def test_a_substitute_is_the_function(function: Any, arguments: list[Any]) -> None:
    shape = (2, 3, 6, 7) if function is functional.adaptive_max_pool3d else (2, 6, 7)
    x = torch.randint(-2, 3, shape).float().requires_grad_()
    ours, theirs = substitutes.FUNCTIONS[function](x, *arguments), function(x, *arguments)
    torch.testing.assert_close(ours, theirs)
    seed = torch.randn_like(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(it, x, seed) for it in (ours, theirs)))


class Packed(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(2, 2, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        output, (hidden, cell) = self.lstm(packed)
        padded, _ = pad_packed_sequence(output, batch_first=True)
        return padded.sum(1) + torch.cat([hidden[-1] * cell[0], hidden[0] * cell[1]], 1)


def test_packed_sequences_of_many_lengths() -> None:
    model, lengths = Packed(), [2, 3, 1]
    data = {"x": [torch.randn(it, 2) for it in lengths], "lengths": lengths, "target": [0, 3, 1]}
    result = pergrad.extract(model, data, what="grads")
    assert_matches(
        result, model, data, lambda target, **it: functional.cross_entropy(model(**it), target)
    )


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_keeps_the_dropout_between_its_layers(kind: Any) -> None:
    layer, x = kind(2, 3, 2, batch_first=True, dropout=1, bidirectional=True), torch.randn(4, 5, 2)
    state = layer(x)[1]
    expected = layer(x, state)
    recurrent.adapt(layer)
    torch.testing.assert_close(layer(x, state), expected)
