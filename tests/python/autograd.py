"""Expected values, from a plain loop over the examples in PyTorch."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def classified(count: int = 12, features: int = 4) -> dict[str, Tensor]:
    return {"x": torch.randn(count, features), "target": torch.randint(3, (count,))}


def assert_matches(
    result: Mapping[str, np.ndarray],
    model: nn.Module,
    data: Mapping[str, Any],
    loss: Callable[..., Tensor] | None = None,
    tolerance: float = 1e-4,
) -> None:
    """`loss` takes the data's columns for a batch of one. The default is for `classified` data."""
    loss = loss or (lambda x, target: cross_entropy(model(x), target))
    parameters = {name: it for name, it in model.named_parameters() if it.requires_grad}
    assert {it for it in result if it.startswith("grad/")} == {f"grad/{it}" for it in parameters}
    count = len(next(iter(data.values())))
    assert result["loss"].shape == (count,)
    for index in range(count):
        value = loss(**{name: torch.as_tensor(it[index])[None] for name, it in data.items()})
        gradients = torch.autograd.grad(value, list(parameters.values()), materialize_grads=True)
        total = sum(it.norm().item() for it in gradients)
        assert total > 0
        np.testing.assert_allclose(result["loss"][index], value.item(), rtol=tolerance, atol=1e-6)
        for name, expected in zip(parameters, gradients, strict=True):
            actual = result[f"grad/{name}"][index]
            assert actual.shape == expected.shape
            error = np.linalg.norm(actual - expected.detach().numpy())
            assert error <= tolerance * (expected.norm() + 0.01 * total), (index, name)
