"""What PyTorch's autograd gives for one example."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import Error, listed
from .examples import Example
from .feed import Feed
from .objective import Objective
from .state import ParameterGuard, preserved, quiet
from .tracing import without_checkpoints

# The steps whose gradient is a probability less its target, and so has no digits below 1e-7.
SATURATING = ("Softmax", "BinaryCrossEntropy", "Sigmoid")
# Those that come before one of these are part of the model, and not of its loss.
LAYERS = ("AddmmBackward", "BmmBackward", "MmBackward", "ConvolutionBackward")


@dataclass(frozen=True)
class Gradient:
    loss: float
    # A parameter that the loss does not reach has none.
    tensors: dict[str, Tensor]
    may_saturate: bool
    # The `autograd.Function`s that it went through.
    functions: list[str]


def unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` and the data-parallel wrappers."""
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


class Reference:
    """The module must have been borrowed."""

    def __init__(
        self, model: nn.Module, parameters: dict[str, nn.Parameter], feed: Feed, loss: Any
    ) -> None:
        self.model = model
        self.parameters = parameters
        self.feed = feed
        self._loss = loss
        self._objective: Objective | None = None
        first = next(model.parameters())
        self._device = first.device
        is_wide = next(iter(parameters.values())).dtype == torch.float64
        self._float = torch.float64 if is_wide else torch.float32

    @property
    def objective(self) -> Objective:
        """The first example to be run settles it."""
        assert self._objective is not None
        return self._objective

    def tensors(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        """Arrays in the types that PyTorch's layers and losses take."""
        tensors = {}
        for name, array in batch.items():
            tensor = torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))
            is_pixels = array.dtype == np.uint8 and array.ndim > 1
            if tensor.is_floating_point():
                tensor = tensor.to(self._float)
            elif tensor.dtype != torch.bool and not is_pixels:
                tensor = tensor.long()
            tensors[name] = tensor.to(self._device)
        return tensors

    @contextmanager
    def running(self, example: Example) -> Iterator[None]:
        """What happens inside leaves no trace in the module, and can fail only as an `Error`."""
        try:
            with quiet(), preserved(self.model), ParameterGuard(self.model), without_checkpoints():
                yield
        except Error:
            raise
        except Exception as cause:
            tensors = self.tensors({name: it[None] for name, it in example.values.items()})
            given = ", ".join(f"{name} {it.dtype}{list(it.shape)}" for name, it in tensors.items())
            lines = [
                f"PyTorch cannot run example {example.index}: {type(cause).__name__}: {cause}",
                f"  as a batch of one, it is {given.replace('torch.', '')}",
            ]
            if self.feed.is_packed:
                lines.append("help: `forward` was given one dict; `column=` names a single input")
            elif any(tensors[name].dtype == torch.uint8 for name in self.feed.inputs):
                lines.append("help: `normalize=(0, 255)` makes bytes into floats from 0 to 1")
            elif "type" in str(cause):
                lines.append("help: give the data as floats or integers, as the module takes it")
            raise Error("\n".join(lines)) from cause

    def forward(self, example: Example) -> Tensor:
        """The loss. It is called while `running`."""
        tensors = self.tensors({name: it[None] for name, it in example.values.items()})
        target = tensors["target"].clone() if "target" in tensors else None
        output = self.feed.call(self.model, tensors)
        if self._objective is None:
            self._objective = Objective(self._loss, output, target, self.feed)
        return self._objective.loss(output, target)

    def backward(self, loss: Tensor, scale: float = 1.0) -> dict[str, Tensor]:
        if not loss.requires_grad:
            raise Error(f"the loss does not depend on {listed(self.parameters)}")
        parameters = list(self.parameters.values())
        tensors = torch.autograd.grad(
            loss, parameters, torch.full_like(loss, scale), allow_unused=True
        )
        pairs = zip(self.parameters, tensors, strict=True)
        return {name: it.detach().to_dense() for name, it in pairs if it is not None}

    def loss(self, example: Example) -> float:
        with self.running(example):
            return self.forward(example).item()

    def gradient(self, example: Example, scale: float = 1.0) -> Gradient:
        with self.running(example):
            loss = self.forward(example)
            names = sorted({function_name(it) for it in function_steps(loss)})
            last_steps = steps(loss.grad_fn, LAYERS)
            may_saturate = any(kind in it.name() for it in last_steps for kind in SATURATING)
            return Gradient(loss.item(), self.backward(loss, scale), may_saturate, names)

    def gradient_nearby(self, example: Example, step: float) -> Gradient:
        """With every weight moved by about that share of itself, always in the same directions."""
        generator = torch.Generator().manual_seed(0)
        with preserved(self.model):
            for parameter in self.model.parameters():
                if parameter.is_floating_point():
                    moves = torch.randn(parameter.shape, generator=generator).to(parameter.device)
                    parameter.data = parameter.data * (1 + step * moves)
            return self.gradient(example)


def steps(last: Any, ends: tuple[str, ...] = ()) -> list[Any]:
    """The nodes of an autograd graph, back to those whose names start with one of `ends`."""
    found: dict[Any, None] = {}
    waiting = [last]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in found and not step.name().startswith(ends):
            found[step] = None
            waiting += [it for it, _ in step.next_functions]
    return list(found)


def function_steps(loss: Tensor) -> list[Any]:
    """The nodes of `autograd.Function`s, but for those that call a module's hooks."""
    found = [it for it in steps(loss.grad_fn) if hasattr(it, "_forward_cls")]
    return [it for it in found if function_name(it) != "BackwardHookFunction"]


def function_name(step: Any) -> str:
    return step._forward_cls.__name__
