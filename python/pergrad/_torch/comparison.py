"""Comparing the command's gradients with PyTorch's, on a few of the user's examples."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import _safetensors
from .._command import Flags, run
from .._errors import Error, listed
from .._sources import Batch
from . import failures
from .examples import Example, Stored, padded
from .reference import Gradient, Reference

# Of a parameter's gradient, or of the loss.
TOLERANCE = 1e-3
# What `f32` leaves of a number that should be zero, as a share of the numbers that it came from.
ROUNDING = 1e-6
# A move of the weights that is well above rounding, and so crosses any kink that rounding does.
STEP = 1e-5
# Below this loss, a classifier's gradient is too near to rounding for a close comparison.
FITTED = 1e-4
# The most that one run writes, unless a single gradient is larger.
FILE_BYTES = 1 << 30
# The flags that decide how the job computes a gradient.
SHARED_FLAGS = ("loss", "params", "as_stored", "class_axis", "column", "normalize")
DEVICE_FLAGS = ("device", "threads", "memory")


def chosen(reference: Reference, data: Stored, count: int) -> list[Example]:
    """The extreme examples, and the drawn ones of the highest loss. The highest of all is first.

    A well-trained model has next to no gradient for most examples, and those would show nothing.
    """
    losses = {it.index: reference.loss(it) for it in data.extremes + data.drawn}
    extremes = [it for it in data.extremes if math.isfinite(losses[it.index])][: count - 1]
    drawn = [it for it in data.drawn if math.isfinite(losses[it.index])]
    drawn.sort(key=lambda it: -abs(losses[it.index]))
    if not extremes + drawn:
        raise Error(
            f"PyTorch's loss is not finite for any of the examples {sorted(losses)}, so there is "
            "no gradient to compare with"
        )
    examples = sorted((extremes + drawn)[:count], key=lambda it: -abs(losses[it.index]))
    if abs(losses[examples[0].index]) < FITTED:
        return _mislabelled(reference, examples[0], extremes + drawn) + examples
    return examples


def _mislabelled(reference: Reference, example: Example, others: list[Example]) -> list[Example]:
    """The example with another's class, if there is one. That gives it a gradient to compare."""
    own = example.values.get("target")
    # The probability that `bce` may be given rounds to 1, and PyTorch's gradient to 0.
    if own is None or own.dtype.kind == "f" or reference.objective.name == "bce":
        return []
    for other in others:
        target = other.values["target"]
        if target.shape == own.shape and (target != own).any():
            names = ["target", *reference.feed.target_inputs()]
            changed = Example(example.index, example.values | dict.fromkeys(names, target))
            if math.isfinite(reference.loss(changed)):
                return [changed]
    return []


@dataclass(frozen=True)
class Comparison:
    reference: Reference
    model: Path
    flags: Flags
    folder: Path
    # The user's line of code for each of the model's nodes.
    lines: dict[str, str]

    def check(self, data: Stored, examples: list[Example]) -> set[str]:
        """Raises any difference. Returns the parameters that PyTorch gave a gradient."""
        size = 4 * sum(it.numel() for it in self.reference.parameters.values())
        step = max(1, FILE_BYTES // max(1, size))
        reached: set[str] = set()
        compared = 0
        for start in range(0, len(examples), step):
            group = examples[start : start + step]
            arrays = self._extract(data, group)
            for row, example in enumerate(group):
                theirs = self.reference.gradient(example)
                reached.update(theirs.tensors)
                if all(it.isfinite().all() for it in theirs.tensors.values()):
                    ours = {name: array[row] for name, array in arrays.items()}
                    self._compare(data, example, ours, theirs)
                    compared += 1
                del theirs
        if compared == 0:
            indices = sorted(it.index for it in examples)
            raise Error(f"PyTorch's own gradient is not finite for any of the examples {indices}")
        return reached

    def _extract(self, data: Stored, examples: list[Example]) -> dict[str, np.ndarray]:
        inputs = self.folder / "checked.safetensors"
        output = self.folder / "checked-gradients.safetensors"
        batch: Batch = {name: [it.values[name] for it in examples] for name in data.shapes}
        _safetensors.write(inputs, [padded(batch, data.shapes)], len(examples))
        flags = {name: self.flags.get(name) for name in SHARED_FLAGS + DEVICE_FLAGS}
        flags |= {"what": ["grads", "param-norms"], "output": output}
        try:
            run("extract", [self.model, inputs], flags, self.folder)
        except Error as error:
            raise failures.of_command(error, self.lines) from None
        arrays, metadata = _safetensors.read(_safetensors.mapped(output))
        output.unlink()
        objective = self.reference.objective
        objective.class_axis = int(metadata["class_axis"]) if "class_axis" in metadata else None
        objective.takes_probabilities = metadata.get("output") == "probabilities"
        return arrays

    def _compare(
        self, data: Stored, example: Example, ours: dict[str, np.ndarray], theirs: Gradient
    ) -> None:
        names = list(self.reference.parameters)
        norms = {name: _norm(theirs.tensors.get(name)) for name in names}
        errors = {name: _error(ours, name, theirs.tensors.get(name)) for name in names}
        share = TOLERANCE
        if theirs.may_saturate:
            # The gradient of a cross-entropy is about as large as it is, and rounds as 1 does.
            share += ROUNDING / max(abs(theirs.loss), 1e-30)
        floor = ROUNDING * math.hypot(*norms.values())
        if share >= 1:
            # PyTorch's gradient has no digit left.
            floor = math.inf
        allowed = {name: share * norms[name] + floor for name in names}
        loss_error = abs(float(ours["loss"]) - theirs.loss)
        loss_allowed = TOLERANCE * abs(theirs.loss) + ROUNDING

        def differing() -> list[str]:
            return [name for name in names if not errors[name] <= allowed[name]]

        # Sums that cancel, and a ReLU that rounding tips over, move PyTorch's own gradient too.
        for step in STEP, -STEP:
            if not differing() and loss_error <= loss_allowed:
                return
            nearby = self.reference.gradient_nearby(example, step)
            loss_allowed += 2 * abs(nearby.loss - theirs.loss)
            for name in nearby.tensors.keys() & theirs.tensors.keys():
                allowed[name] += 2 * _norm(nearby.tensors.pop(name) - theirs.tensors[name])
        if not differing() and loss_error <= loss_allowed:
            return

        worst = sorted(differing(), key=lambda name: -errors[name] / (allowed[name] or 1e-30))
        what = f"gradient of {listed(worst)}" if worst else "loss"
        lines = [f"for example {example.index}, the exported module's {what} is not PyTorch's"]
        for name in worst[:1]:
            lines.append(
                f"  `{name}` has the norm {float(ours[f'param_norm/{name}']):.4g} for PyTorch's "
                f"{norms[name]:.4g}, and their difference has {errors[name]:.4g}"
            )
        lines.append(f"  the loss is {float(ours['loss']):.7g} for PyTorch's {theirs.loss:.7g}")
        lines.append(f"help: {_advice(data, example, theirs, loss_error > loss_allowed)}")
        raise Error("\n".join(lines))


def _norm(tensor: Tensor | None) -> float:
    return 0.0 if tensor is None else torch.linalg.vector_norm(tensor, dtype=torch.float64).item()


def _error(ours: dict[str, np.ndarray], name: str, theirs: Tensor | None) -> float:
    """The command computes a norm without the gradient, so both are compared."""
    gradient = torch.tensor(np.asarray(ours[f"grad/{name}"]))
    difference = _norm(gradient if theirs is None else gradient - theirs.cpu())
    return float(np.maximum(difference, abs(float(ours[f"param_norm/{name}"]) - _norm(theirs))))


def _advice(data: Stored, example: Example, theirs: Gradient, loss_differs: bool) -> str:
    if any(example.values[name].shape != shape for name, shape in data.shapes.items()):
        return "it was padded to the longest example: give the module a mask, or pad the data"
    if loss_differs:
        return (
            "the module may depend on the batch's size or on Python's state, or use `autocast`, "
            "`pad_packed_sequence` with no `total_length`, or an op that exports wrongly; if it "
            "acts otherwise in training mode, pass `dropout=0`"
        )
    cause = "a write to a view in `no_grad`, a hook on a `grad_fn`, `autocast`, or a wrong export"
    if theirs.functions:
        cause = f"the backward pass of {listed(theirs.functions)}"
    return f"the cause may be {cause}; `exclude=` leaves parameters out"
