"""Running the user's module, and leaving it and the process as they were."""

import copy
import logging
import random
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from .._errors import Error, listed

CONTAINERS = (dict, OrderedDict, defaultdict, list, set)


def _tensors(model: nn.Module) -> list[Tensor]:
    """Parameters, buffers, and tensors that are plain attributes."""
    attributes = [it for module in model.modules() for it in vars(module).values()]
    found = [*model.parameters(), *model.buffers(), *attributes]
    tensors = [it for it in found if isinstance(it, Tensor) and it.is_leaf]
    return list({id(it): it for it in tensors if not it.is_inference()}.values())


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its attributes, hooks, mode, gradients and buffers back.

    The parameters are too large to copy: `ParameterGuard` keeps them from being written to.
    """
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [it for own in containers for it in own.values() if type(it) in CONTAINERS]
    tensors = _tensors(model)
    containers += [it._backward_hooks for it in tensors if it._backward_hooks is not None]
    copies = [copy.copy(container) for container in containers]
    contents = [(it.data, it.grad, it.requires_grad, it._backward_hooks) for it in tensors]
    try:
        for tensor in tensors:
            tensor.grad = None
            if not isinstance(tensor, nn.Parameter):
                tensor.data = tensor.data.clone()
        yield
    finally:
        for container, saved in zip(containers, copies, strict=True):
            if _identities(container) != _identities(saved):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(saved)
        for tensor, (data, grad, requires_grad, hooks) in zip(tensors, contents, strict=True):
            tensor.data = data
            tensor.grad = grad
            tensor.requires_grad = requires_grad
            if hooks is None and tensor._backward_hooks:
                tensor._backward_hooks.clear()


def _identities(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """The module in evaluation mode and in at least `f32`, with PyTorch at full precision."""
    _check_materialized(model)
    devices = {it.device.type for it in model.parameters()}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(_plain_kernels())
        stack.enter_context(preserved(model))
        # Some modules' `eval()` merges weights, so it is not called.
        for module in model.modules():
            module.training = False
        for tensor in _tensors(model):
            if tensor.dtype in (torch.float16, torch.bfloat16):
                tensor.data = tensor.data.float()
        yield


def _check_materialized(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise Error(f"{listed([name])} has no values yet: run the module once")
        if parameter.is_meta:
            raise Error(f"{listed([name])} is on the meta device: load the module's weights")
        if parameter.is_inference():
            raise Error(
                f"{listed([name])} was made in `inference_mode`, so autograd cannot use it: make "
                "the module outside that mode"
            )
        if parameter.is_complex():
            raise Error(f"{listed([name])} is complex, and only real parameters are supported")


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """No TF32, no cuDNN (whose recurrent layers have no backward pass in evaluation mode), no
    compiled code, and no fast path of `nn.Transformer`, which drops padded positions."""
    products, attention = torch.backends.cuda.matmul, torch.backends.mha
    precision, has_fast_path = products.fp32_precision, attention.get_fastpath_enabled()
    has_cudnn = torch.backends.cudnn.enabled
    try:
        products.fp32_precision = "ieee"
        attention.set_fastpath_enabled(False)
        torch.backends.cudnn.enabled = False
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        products.fp32_precision = precision
        attention.set_fastpath_enabled(has_fast_path)
        torch.backends.cudnn.enabled = has_cudnn


@contextmanager
def same_random_numbers() -> Iterator[None]:
    """Afterwards the generators of PyTorch, NumPy and Python give what they would have given."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def quiet() -> Iterator[None]:
    """Hides what PyTorch says of calls that the user did not make."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.ERROR))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


class ParameterGuard(TorchDispatchMode):
    """Refuses an op that would write to a parameter, before it does, or a new `.data` for one."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._parameters = {name: (it, memory(it)) for name, it in model.named_parameters()}
        self._names = {address: name for name, (_, address) in self._parameters.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.is_mutable:
            names = [argument.name for argument in op._schema.arguments]
            values = {**dict(zip(names, args, strict=False)), **kwargs}
            for argument in op._schema.arguments:
                value = values.get(argument.name)
                if argument.alias_info and argument.alias_info.is_write:
                    for tensor in value if isinstance(value, list) else [value]:
                        if memory(tensor) and memory(tensor) in self._names:
                            raise _changes(self._names[memory(tensor)])
        return op(*args, **kwargs)

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        for name, (parameter, address) in self._parameters.items():
            if error is None and memory(parameter) != address:
                raise _changes(name)


def memory(tensor: Any) -> int:
    """The address of its storage, which its views share; or 0 if it has none."""
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        return 0
    # Under `vmap`, a tensor is a wrapper.
    return torch.func.debug_unwrap(tensor).untyped_storage().data_ptr()


def _changes(name: str) -> Error:
    return Error(
        f"running the module changes its parameter {listed([name])}, so an example's gradient "
        "would depend on those before it: apply any constraint, such as `max_norm`, beforehand"
    )
