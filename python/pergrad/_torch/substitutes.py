"""PyTorch's functions that do not export, or not with their gradient, written in ones that do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from onnxscript import opset18 as onnx
from torch import Tensor
from torch.nn import functional


def _arange(*args: Any, **kwargs: Any) -> Tensor:
    """Without a type, `arange(1.0, 5)` exports as a range of mixed types."""
    bounds = [*args, *map(kwargs.get, ("start", "end", "step"))]
    if kwargs.get("dtype") is None and any(isinstance(it, float) for it in bounds):
        kwargs["dtype"] = torch.get_default_dtype()
    return torch.arange(*args, **kwargs)


def _set_item(tensor: Tensor, index: Any, value: Any) -> None:
    """`x[mask] = 0` may export with a list of positions, whose length depends on the data."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    if is_mask and isinstance(value, int | float):
        tensor.masked_fill_(index[(..., *[None] * (tensor.ndim - index.ndim))], value)
    else:
        tensor[index] = value


def _cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)


def _adaptive_max_pool(
    axes: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    """The export has only the global pool, which shares the gradient among equal values."""
    sizes = [output_size] * axes if isinstance(output_size, int) else list(output_size)
    if sizes == [1] * axes:
        return input.flatten(-axes).max(-1).values.unflatten(-1, (-1, *sizes))
    widths = []
    for axis, size in enumerate(sizes, -axes):
        extent = int(input.shape[axis])
        size = size or extent
        windows = [(at * extent // size, math.ceil((at + 1) * extent / size)) for at in range(size)]
        widths.append(max(end - start for start, end in windows))
        if extent % size:
            # The windows go end to end, and a short one repeats its last position.
            order = [min(start + at, end - 1) for start, end in windows for at in range(widths[-1])]
            input = input.index_select(axis, torch.tensor(order, device=input.device))
    return getattr(functional, f"max_pool{axes}d")(input, widths)


def _fake_quantize(
    input: Tensor, scale: Any, zero_point: Any, quant_min: int, quant_max: int
) -> Tensor:
    levels = (input.detach() * (1 / scale)).round() + zero_point
    kept = levels.clamp(quant_min, quant_max)
    straight_through = (input - input.detach()) * (kept == levels)
    return ((kept - zero_point) * scale).detach() + straight_through


def _fake_quantize_channels(
    input: Tensor, scale: Tensor, zero_point: Tensor, axis: int, quant_min: int, quant_max: int
) -> Tensor:
    shape = [-1] + [1] * (input.ndim - 1 - axis)
    return _fake_quantize(input, scale.view(shape), zero_point.view(shape), quant_min, quant_max)


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, full: bool, eps: float, reduction: str
) -> Tensor:
    """PyTorch's own branches on whether a variance is negative."""
    if not isinstance(var, Tensor):
        var = torch.full_like(input, var)
    if var.ndim < input.ndim:
        var = var.unsqueeze(-1)
    var = var.detach().clamp(min=eps) + (var - var.detach())
    losses = (var.log() + (input - target).square() / var + full * math.log(2 * math.pi)) / 2
    return losses if reduction == "none" else getattr(losses, reduction)()


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.arange: _arange,
    torch.cdist: _cdist,
    torch.fake_quantize_per_channel_affine: _fake_quantize_channels,
    torch.fake_quantize_per_tensor_affine: _fake_quantize,
    functional.adaptive_max_pool1d: partial(_adaptive_max_pool, 1),
    functional.adaptive_max_pool2d: partial(_adaptive_max_pool, 2),
    functional.adaptive_max_pool3d: partial(_adaptive_max_pool, 3),
    functional.gaussian_nll_loss: _gaussian_nll_loss,
    Tensor.__setitem__: _set_item,
    Tensor.detach_: lambda it: it.copy_(it.detach()) if it.requires_grad else it,
    # In an export, a number that is read from a tensor would keep its gradient.
    Tensor.item: lambda tensor: tensor.detach().item(),
    Tensor.tolist: lambda tensor: tensor.detach().tolist(),
}


def translations() -> dict[Any, Any]:
    """Older versions of PyTorch pass a gradient at the bound of `clamp`. The command does not."""
    bound = torch.zeros((), requires_grad=True)
    if torch.autograd.grad(bound.clamp(min=0), bound)[0] == 0:
        return {}

    def clamp(self: Any, min: Any = None, max: Any = None) -> Any:
        for limit, is_beyond in (min, onnx.Less), (max, onnx.Greater):
            if limit is not None:
                limit = onnx.CastLike(limit, self)
                self = onnx.Where(is_beyond(self, limit), limit, self)
        return self

    def clamp_max(self: Any, max: Any) -> Any:
        return clamp(self, None, max)

    aten = torch.ops.aten
    functions = {aten.clamp: clamp, aten.clamp_min: clamp, aten.clamp_max: clamp_max}
    return {overload: it for op, it in functions.items() for overload in (op.default, op.Tensor)}
