"""Refusing a backward pass that no export can have, even where the examples would not show it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._errors import Error, listed
from .examples import Example
from .reference import Reference, function_name, function_steps, steps

# A power of two changes no digit of a linear backward pass. This one trips any clipping or sign.
SCALE = -(2.0**40)
TOLERANCE = 1e-3


def check(reference: Reference, example: Example) -> None:
    plain = reference.gradient(example)
    scaled = reference.gradient(example, SCALE)
    if abs(plain.loss - scaled.loss) > 1e-5 * abs(plain.loss):
        raise Error(
            f"example {example.index} has the loss {plain.loss:.7g} and then {scaled.loss:.7g}, so "
            "the module draws random numbers even in evaluation mode: make that depend on "
            "`self.training`, or give it the noise as an input"
        )
    total = sum(it.norm().item() for it in plain.tensors.values())
    bent = []
    for name, tensor in plain.tensors.items():
        error = (scaled.tensors.pop(name) / SCALE - tensor).norm().item()
        if error > TOLERANCE * (tensor.norm().item() + TOLERANCE * total) + 1e-30:
            bent.append(name)
    del plain

    _check_hooks(reference, example)
    _check_functions(reference, example)
    if bent:
        raise _not_linear("a backward pass", bent)


def _not_linear(cause: str, parameters: list[str]) -> Error:
    return Error(
        f"{cause} is not linear in the gradient that it is given, as when it clips, so no export "
        f"has its gradient for {listed(parameters)}: take it out, or leave those parameters out "
        "with `exclude=`"
    )


def _check_functions(reference: Reference, example: Example) -> None:
    """Gives each `autograd.Function` the random gradients `a`, `b` and `SCALE * (a + b)`.

    The example's own gradient may be zero there, as under a zero weight or a closed gate.
    """
    # By a function's position and its input's, a random component and the norm of each result.
    results: dict[tuple[int, int], list[tuple[float, float]]] = {}

    def record(position: int, gradients: Any, _: Any) -> None:
        for at, it in enumerate(gradients):
            if it is not None:
                it = it.to_dense()
                component = (it * _random_like(it, 0)).sum().item()
                results.setdefault((position, at), []).append((component, it.norm().item()))

    for shares in (1.0, 0.0), (0.0, 1.0), (SCALE, SCALE):
        with reference.running(example):
            loss = reference.forward(example)
            functions = function_steps(loss)
            if not functions:
                return
            for position, step in enumerate(functions):
                step.register_prehook(partial(_random_gradients, shares))
                step.register_hook(partial(record, position))
            reference.backward(loss)

    for (position, at), found in results.items():
        if len(found) == 3:
            (a, a_norm), (b, b_norm), (both, _) = found
            # A NaN is left to the comparison, which knows whether it reaches a parameter.
            if not abs(a + b - both / SCALE) > TOLERANCE * (a_norm + b_norm):
                continue
        step = functions[position]
        earlier = steps(step.next_functions[at][0])
        reached = {id(it.variable) for it in earlier if hasattr(it, "variable")}
        if names := [name for name, it in reference.parameters.items() if id(it) in reached]:
            raise _not_linear(f"the backward pass of `{function_name(step)}`", names)


def _random_gradients(shares: tuple[float, float], gradients: Any) -> tuple[Any, ...]:
    def mixed(like: Tensor) -> Tensor:
        return shares[0] * _random_like(like, 1) + shares[1] * _random_like(like, 2)

    return tuple(None if it is None else mixed(it) for it in gradients)


def _random_like(tensor: Tensor, seed: int) -> Tensor:
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed)).to(tensor)


def _check_hooks(reference: Reference, example: Example) -> None:
    """A hook that gives another gradient is made to give NaN, which marks all that it affects."""
    for scale in 1.0, SCALE:
        watch = _Hooks()
        with reference.running(example):
            for name, module in reference.model.named_modules():
                for hooks in module._backward_hooks, module._backward_pre_hooks:
                    watch.wrap(hooks, f"the module `{name or type(module).__name__}`")
            for name, parameter in reference.parameters.items():
                watch.wrap(parameter._backward_hooks or {}, f"the parameter `{name}`")
            with watch:
                loss = reference.forward(example)
            if watch.count == 0:
                return
            tensors = reference.backward(loss, scale)
        affected = [name for name, tensor in tensors.items() if tensor.isnan().any()]
        if watch.changing and affected:
            raise Error(
                f"a backward hook on {watch.changing[0]} changes the gradient of {listed(affected)}"
                ", and an export has no hooks: remove it, or write it as an `autograd.Function`"
            )


class _Hooks(TorchFunctionMode):
    """Wraps hooks, with those that the forward pass puts on its tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        # The places of those that changed a gradient.
        self.changing: list[str] = []

    def wrap(self, hooks: dict[int, Any], place: str) -> None:
        for key, hook in hooks.items():
            hooks[key] = self._watched(hook, place)

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is Tensor.register_hook:
            args = (args[0], self._watched(args[1], "a tensor in `forward`"))
        return call(*args, **(kwargs or {}))

    def _watched(self, hook: Callable[..., Any], place: str) -> Callable[..., Any]:
        self.count += 1

        def watched(*args: Any) -> Any:
            # A tensor's hook takes its gradient. A module's takes the module, and then a tuple.
            given = args[0] if len(args) == 1 else args[1]
            before = [it for it in _parts(given) if it is not None]
            versions = [it._version for it in before]
            result = hook(*args)
            after = [it for it in _parts(given if result is None else result) if it is not None]
            is_same = list(map(id, before)) == list(map(id, after))
            if is_same and versions == [it._version for it in before]:
                return None
            self.changing.append(place)
            marks = tuple(it if it is None else it * torch.nan for it in _parts(given))
            return marks if isinstance(given, tuple) else marks[0]

        return watched


def _parts(gradients: Any) -> tuple[Any, ...]:
    return tuple(gradients) if isinstance(gradients, tuple | list) else (gradients,)
