"""The loss of one example, from whatever the module returns."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._errors import Error, listed
from .feed import Feed

# What transformers, sentence-transformers, torchvision and diffusers call their main output.
MAIN_OUTPUTS = ("logits", "sentence_embedding", "out", "sample")


def _fields(output: Any) -> dict[Any, Any]:
    if hasattr(output, "_asdict"):
        return output._asdict()
    if isinstance(output, Mapping):
        return dict(output)
    if isinstance(output, tuple | list):
        return dict(enumerate(output))
    if dataclasses.is_dataclass(output):
        return {it.name: getattr(output, it.name) for it in dataclasses.fields(output)}
    return {}


def map_tensors(output: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """An output of the same structure and types, with each of its tensors changed."""
    if isinstance(output, Tensor):
        return change(output)
    fields = {name: map_tensors(value, change) for name, value in _fields(output).items()}
    if not fields:
        return output
    if hasattr(output, "_make"):
        return output._make(fields.values())
    if isinstance(output, tuple | list):
        return type(output)(fields.values())
    changed = copy.copy(output)
    for name, value in fields.items():
        if isinstance(changed, Mapping):
            changed[name] = value  # type: ignore[index]
        else:
            object.__setattr__(changed, name, value)
    return changed


def all_tensors(output: Any) -> list[Tensor]:
    """In the order that `map_tensors` takes them."""
    if isinstance(output, Tensor):
        return [output]
    return [tensor for value in _fields(output).values() for tensor in all_tensors(value)]


def _tensors(output: Any) -> dict[Any, Tensor]:
    if isinstance(output, Tensor):
        return {0: output}
    return {name: it for name, it in _fields(output).items() if isinstance(it, Tensor)}


def _declared_loss(output: Any) -> Tensor | None:
    """The field `loss`, or else a first output that has no axes."""
    tensors = _tensors(output)
    if "loss" in tensors:
        return tensors["loss"]
    return tensors[0] if 0 in tensors and tensors[0].ndim == 0 else None


def _main_output(output: Any) -> Tensor:
    tensors = _tensors(output)
    for name in MAIN_OUTPUTS:
        if name in tensors:
            return tensors[name]
    if len(tensors) > 1:
        tensors = {name: it for name, it in tensors.items() if name != "loss" and it.ndim > 0}
    if tensors and (len(tensors) == 1 or isinstance(output, tuple | list)):
        return next(iter(tensors.values()))
    what = listed(tensors) if tensors else f"a {type(output).__name__}"
    raise Error(
        f"the module returns {what}, so it is not clear what the loss is taken of: pass a "
        "function of (output, target) as `loss`"
    )


class Objective:
    """A loss that the command knows by name, the module's own, or the user's function."""

    def __init__(self, loss: Any, output: Any, target: Tensor | None, feed: Feed) -> None:
        """`output` and `target` are those of one example."""
        self.function = loss if callable(loss) else None
        self.name: str = "output" if callable(loss) else loss or _default(output, target, feed)
        # The command settles these for a cross-entropy, from the graph and all the targets.
        self.class_axis: int | None = None
        self.takes_probabilities = False
        if self.name != "output" and target is None:
            raise Error(
                f"the loss {self.name} needs a target: name it `target`, or pass `target=NAME`"
            )
        if self.name == "cross-entropy" and feed.target_inputs():
            self._check_not_shifted(output, target)

    def _check_not_shifted(self, output: Any, target: Any) -> None:
        """A causal language model predicts the next label, and this loss would not."""
        own, logits = _declared_loss(output), _main_output(output)
        if own is None or logits.ndim != 3 or logits.shape[:2] != target.shape:
            return
        shifted = functional.cross_entropy(logits[0, :-1], target[0, 1:].long())
        plain = functional.cross_entropy(logits[0], target[0].long())
        if torch.allclose(own, shifted) and not torch.allclose(own, plain):
            raise Error(
                "the module shifts its labels, and the loss cross-entropy does not: leave out "
                "`loss` to take the module's own"
            )

    def chosen_output(self, output: Any) -> Tensor:
        """What the command is given, unless the loss is a function."""
        own = _declared_loss(output) if self.name == "output" else None
        return _main_output(output) if own is None else own

    def loss(self, output: Any, target: Any) -> Tensor:
        """Of a batch of one."""
        if self.function is not None:
            return _one_number(self.function(output, target), "the function `loss`")
        values = self.chosen_output(output)
        if self.name == "output":
            return _one_number(values, "the module")
        if values.shape[:1] != (1,):
            values = values.unsqueeze(0)
        if self.name == "cross-entropy":
            return self._cross_entropy(values, target)
        if target.numel() != values.numel():
            raise _mismatch(values, target)
        target = target.reshape(values.shape).to(values.dtype)
        if self.name == "mse":
            return functional.mse_loss(values, target)
        if self.takes_probabilities:
            return functional.binary_cross_entropy(values, target)
        return functional.binary_cross_entropy_with_logits(values, target)

    def _cross_entropy(self, values: Tensor, target: Tensor) -> Tensor:
        is_soft = target.numel() == values.numel()
        axes = range(1, values.ndim) if self.class_axis is None else [self.class_axis]
        fitting = [
            it for it in axes if is_soft or target.numel() * values.shape[it] == values.numel()
        ]
        if not fitting:
            raise _mismatch(values, target)
        axis = fitting[-1]
        logs = values.log() if self.takes_probabilities else values.log_softmax(axis)
        if is_soft:
            target = target.reshape(values.shape)
            return -torch.where(target == 0, 0, target * logs).sum()
        rows = logs.movedim(axis, -1).flatten(end_dim=-2)
        return functional.nll_loss(rows, target.flatten().long(), reduction="sum")


def _default(output: Any, target: Tensor | None, feed: Feed) -> str:
    is_given_all = target is None or bool(feed.target_inputs())
    has_own = _declared_loss(output) is not None and (is_given_all or "loss" in _tensors(output))
    if has_own or (is_given_all and isinstance(output, Tensor) and output.shape == (1,)):
        return "output"
    if target is None:
        raise Error(
            "the module returns no loss, and the data has no target: add `target` or `labels` to "
            "the data, or pass `target=NAME`, or a function of (output, target) as `loss`"
        )
    if target.is_floating_point() or target.numel() == _main_output(output).numel():
        raise Error(
            'the targets are not classes, so a loss must be chosen: pass `loss="mse"`, "bce", '
            '"cross-entropy", or a function of (output, target)'
        )
    return "cross-entropy"


def _one_number(loss: Any, source: str) -> Tensor:
    if not isinstance(loss, Tensor):
        raise Error(f"{source} must give the loss as a tensor, and gives a {type(loss).__name__}")
    if loss.numel() != 1:
        shape = list(loss.shape)
        raise Error(
            f"{source} must give one number for a batch of one, and gives the shape {shape}"
        )
    return loss.reshape(())


def _mismatch(values: Tensor, target: Tensor) -> Error:
    return Error(
        f"for one example, the module gives the shape {list(values.shape)}, which does not fit a "
        f"target of the shape {list(target.shape)}"
    )
