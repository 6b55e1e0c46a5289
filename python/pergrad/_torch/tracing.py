"""While a module is traced, autograd's conventions are spelled out in ops that an export keeps.

An export holds values alone. It forgets `no_grad`, and it differentiates the forward pass of an
`autograd.Function` in the place of its backward pass. But it does keep `detach`.
"""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.distributions import Distribution
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import CheckpointFunction

from . import recurrent, substitutes

SUBSTITUTES = substitutes.FUNCTIONS | recurrent.FUNCTIONS
IN_PLACE = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
DATA: Any = inspect.getattr_static(Tensor, "data")


@contextmanager
def conventions(traced: dict[int, Tensor]) -> Iterator[None]:
    """`traced` has what stands for each parameter, by the id of the real one."""
    mode, thread = _Conventions(traced), threading.get_ident()

    def forward_of(function: Any) -> Any:
        own = next(vars(it)["forward"] for it in function.__mro__ if "forward" in vars(it))
        own = own.__get__(None, function)
        is_ours = threading.get_ident() == thread and mode.may_intercept
        return partial(mode.forward, function, own) if is_ours else own

    # `apply` cannot be replaced, as models keep aliases of it. A property of the metaclass comes
    # before the `forward` of every function, even one that is defined while the module runs.
    with without_checkpoints(), _replaced(type(Function), "forward", property(forward_of)):
        with _unvalidated_distributions(), mode:
            yield


@contextmanager
def _unvalidated_distributions() -> Iterator[None]:
    """In PyTorch 2.9, they branch on whether their arguments are in range."""
    was_validating = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(was_validating)


def without_checkpoints() -> AbstractContextManager[None]:
    """Runs reentrant checkpoints as plain code, as `autograd.grad` cannot go through them."""
    return _replaced(CheckpointFunction, "apply", lambda run, _, *args: run(*args))


@contextmanager
def _replaced(owner: type, name: str, value: Any) -> Iterator[None]:
    """For an attribute that the class does not define itself."""
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name)


class _Conventions(TorchFunctionMode):
    def __init__(self, traced: dict[int, Tensor]) -> None:
        super().__init__()
        self._traced = traced
        # By the id of what `.data` or `detach()` gave: that alias, and the tensor that it is of.
        self._aliases: dict[int, tuple[Tensor, Tensor]] = {}
        # As the model's code last set it. `Function.apply` disables gradients without saying so.
        self._is_grad_enabled = True
        # False while PyTorch runs an op, which may use functions of its own.
        self.may_intercept = True

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.may_intercept = False
        try:
            # A closure or a list may hold a parameter, which would be exported as a constant.
            args, kwargs = tree_map_only(
                Tensor, lambda it: self._traced.get(id(it), it), (args, kwargs or {})
            )
            return self._run(call, args, kwargs)
        finally:
            self.may_intercept = True

    def _run(self, call: Any, args: Any, kwargs: Any) -> Any:
        if call is torch._C._set_grad_enabled:
            self._is_grad_enabled = args[0]
            return _set_grad_enabled(args[0])
        if call in (Tensor.register_hook, Tensor.retain_grad):
            return _NoHook()
        if call == DATA.__get__ or call is Tensor.detach:
            alias = args[0].detach()
            self._aliases[id(alias)] = alias, args[0]
            return alias
        if call == DATA.__set__:
            return _overwrite(args[0], args[1].detach())
        written = args[0] if _is_in_place(call, kwargs) and isinstance(args[0], Tensor) else None
        call = SUBSTITUTES.get(call, call)
        # Autograd does not see a write through an alias, or one in `no_grad`.
        _, original = self._aliases.get(id(written), (None, None))
        if original is not None and original.requires_grad:
            written = original
        elif torch.is_grad_enabled():
            return call(*args, **kwargs)
        detached, kwargs = tree_map_only(Tensor, _detached, (args, kwargs))
        if written is None or not written.requires_grad:
            return call(*detached, **kwargs)
        changed = detached[0].clone()
        call(changed, *detached[1:], **kwargs)
        _overwrite(written, changed)
        return args[0]

    def forward(self, function: Any, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Stands for the `forward` of an `autograd.Function`, which is `own`."""
        if function.setup_context is not Function.setup_context:

            def run(context: Any, *values: Any) -> Any:
                results = own(*values, **kwargs)
                function.setup_context(context, values, results)
                return results
        else:
            args, run = args[1:], partial(own, **kwargs)
        was_enabled = self._is_grad_enabled
        try:
            with torch.set_grad_enabled(was_enabled and not torch.is_inference_mode_enabled()):
                return _with_own_gradient(function, run, args)
        finally:
            self._is_grad_enabled = was_enabled


class _NoHook:
    def remove(self) -> None:
        pass


def _set_grad_enabled(is_enabled: bool) -> None:
    """Unseen by the tracer, which would split the graph there."""
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(is_enabled)


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def _is_in_place(call: Any, kwargs: dict[str, Any]) -> bool:
    name = getattr(call, "__name__", "")
    is_named_so = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_named_so or name in IN_PLACE or bool(kwargs.get("inplace"))


def _overwrite(tensor: Tensor, values: Tensor) -> Tensor:
    """Gives a tensor other values, behind autograd's back: its gradient passes as before."""
    return tensor.copy_(values + _zero_with_gradient(tensor))


def _zero_with_gradient(tensor: Tensor) -> Tensor:
    return tensor - tensor.detach()


def _with_own_gradient(function: Any, run: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The results of an `autograd.Function`, plus zeros whose gradient is its backward pass.

    That pass is a linear map `B` of the results' gradients. So `y + transpose(B)(x - x.detach())`
    has the value `y` and the gradient `B`, and autograd itself gives the transpose.
    """
    is_wanted = [
        torch.is_grad_enabled() and isinstance(it, Tensor) and it.requires_grad for it in args
    ]
    zeros = {at: _zero_with_gradient(it) for at, it in enumerate(args) if is_wanted[at]}
    # It may write to them.
    values = [it.detach().clone() if at in zeros else it for at, it in enumerate(args)]
    context = _Context(tuple(is_wanted))
    with torch.no_grad():
        returned = run(context, *values)
    if not zeros:
        return returned

    results = list(returned) if isinstance(returned, tuple) else [returned]
    written = {
        at: position
        for at in zeros
        for position, result in enumerate(results)
        if result is values[at] and any(result is it for it in context.dirty)
    }
    seeds = [context.seed(result) for result in results]
    backward = function.backward if function.vjp is Function.vjp else function.vjp
    # `once_differentiable` would hide it from autograd.
    gradients = inspect.unwrap(backward)(context, *map(_copy, seeds))
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    live = [at for at in zeros if gradients[at] is not None and gradients[at].requires_grad]
    ends = {at: seed for at, seed in enumerate(seeds) if seed is not None and seed.requires_grad}
    if live:
        tangents = torch.autograd.grad(
            [gradients[at] for at in live],
            list(ends.values()),
            [zeros[at].expand_as(gradients[at]).to(gradients[at].dtype) for at in live],
            create_graph=True,
            allow_unused=True,
        )
        for at, tangent in zip(ends, tangents, strict=True):
            if tangent is not None:
                results[at] = results[at] + tangent
    for at, position in written.items():
        results[position] = args[at].copy_(results[position])
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _copy(seed: Tensor | None) -> Tensor | None:
    """A backward pass may write to its gradient, which autograd forbids for a leaf."""
    return None if seed is None else seed.clone()


class _Context:
    """Stands for the `ctx` of an `autograd.Function`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()
        self.dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def save_for_forward(self, *tensors: Tensor) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass

    def seed(self, result: Any) -> Tensor | None:
        """A gradient for one of the function's results."""
        if not isinstance(result, Tensor):
            return None
        is_constant = any(result is it for it in self._constant) or not result.is_floating_point()
        return torch.zeros_like(result, requires_grad=not is_constant)
