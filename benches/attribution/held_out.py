"""Models that no default was chosen on, with other layers, data and optimisers."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from workloads import Classifier, Data, Recipe

DIGITS = Path(__file__).parents[2] / "src/bin/pergrad/demo/digits.csv"


class OnDigits(Classifier):
    """The demo's digits, which are 8 by 8."""

    def read(self) -> tuple[Data, Data]:
        rows = np.loadtxt(DIGITS, delimiter=",")
        table = torch.tensor(np.random.default_rng(0).permutation(rows))
        digits = Data(table[:, :64].float().view(-1, 1, 8, 8) / 16, table[:, 64].long())
        return digits[:1000], digits[1000:1200]


class Pooling(Classifier):
    name = "pooling"
    examples = 1500
    recipe = Recipe(epochs=10, batch_size=50, learning_rate=0.05, is_sgd=True)

    def initial(self) -> nn.Module:
        return nn.Sequential(
            *(nn.AvgPool2d(2), nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(128, 10)),
        )


class Normalised(OnDigits):
    name = "normalised"
    recipe = Recipe(epochs=10, batch_size=50, learning_rate=1e-2)

    def initial(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 3, 1, 1), nn.GroupNorm(4, 16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, 2, 1), nn.GroupNorm(4, 32), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
        )


class Tanh(OnDigits):
    name = "tanh"
    recipe = Recipe(epochs=20, batch_size=50, learning_rate=0.1, is_sgd=True)

    def initial(self) -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 10))


class Encoder(nn.Module):
    """One transformer block over an image's 16 patches."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.positions = nn.Parameter(torch.randn(16, width) / 10)
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = self.patches(images).flatten(2).transpose(1, 2) + self.positions
        queries, keys, values = self.attend(x).chunk(3, -1)
        weights = (queries @ keys.transpose(1, 2) / self.mix.in_features**0.5).softmax(-1)
        x = x + self.mix(weights @ values)
        return self.head((x + self.mlp(x)).mean(1))


class Transformer(Classifier):
    name = "transformer"
    examples = 1500
    recipe = Recipe(epochs=12, batch_size=50, learning_rate=1e-2)

    def initial(self) -> nn.Module:
        return Encoder()
