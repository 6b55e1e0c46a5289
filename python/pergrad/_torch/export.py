"""Exporting a module, with its loss if that is a function."""

import contextlib
import io
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.batchnorm import _BatchNorm

from .._errors import Error, listed
from . import failures, graph, recurrent, substitutes
from .branches import Branches, Follower, Recorder
from .examples import Example, Stored, padded
from .objective import all_tensors, map_tensors
from .reference import Reference
from .state import preserved, quiet
from .tracing import conventions


@dataclass(frozen=True)
class Export:
    # The command's `--column`.
    columns: dict[str, str]
    # The user's line of code for each node, by its name.
    lines: dict[str, str]


def export(
    reference: Reference,
    datasets: list[Stored],
    names: dict[int, str],
    training: set[nn.Module],
    folder: Path,
) -> Export:
    """Writes `model.onnx`. `names` are those of the module's tensors, by their ids.

    The `training` modules keep their dropout, and their running statistics can be updated.
    """
    example, shapes = datasets[0].extremes[0], datasets[0].shapes
    ports = list(reference.feed.inputs)
    if reference.objective.function is not None and "target" in shapes and "target" not in ports:
        ports.append("target")

    def batch(size: int) -> dict[str, Tensor]:
        copies: Any = {name: [example.values[name]] * size for name in shapes}
        return reference.tensors(padded(copies, shapes))

    of_one, of_two = _output_shapes(reference, example, batch(1), batch(2))
    size = 1 if of_two is None else 2
    dynamic = []
    for name in ports:
        axes = [] if of_two is None else [0]
        extents = zip(*(it.shapes[name] for it in datasets), strict=False)
        axes += [axis for axis, found in enumerate(extents, 1) if len(set(found)) > 1]
        dynamic.append(dict.fromkeys(axes, torch.export.Dim.AUTO))

    traced = _Traced(reference, ports, of_one, of_two, _branches(reference, example, batch(size)))
    sample = batch(size)
    try:
        model = _to_onnx(traced, [sample[name] for name in ports], dynamic, training)
    except Error:
        raise
    except Exception as cause:
        raise failures.of_export(cause, bool(training)) from cause

    lines = failures.take_lines(model.graph)
    own = [*traced.named_parameters(remove_duplicate=False), *traced.named_buffers()]
    renamed = {name: names[id(tensor)] for name, tensor in own}
    idle = [name for name, it in traced.named_modules() if training and it not in training]
    frozen = [names[id(it)] for it in traced.parameters() if not it.requires_grad]
    naming = graph.Names(ports, renamed, frozen, {f"{name}.running_mean" for name in idle})
    return Export(graph.save(model, naming, reference.parameters, bool(training), folder), lines)


def _to_onnx(
    traced: "_Traced", inputs: list[Tensor], dynamic: list[Any], training: set[nn.Module]
) -> ir.Model:
    translations = substitutes.translations()
    with quiet(), contextlib.redirect_stderr(io.StringIO()), preserved(traced.model):
        for module in traced.model.modules():
            # The command itself switches a BatchNorm to the statistics of the batch.
            module.training = module in training and not isinstance(module, _BatchNorm)
            module._backward_hooks.clear()
            module._backward_pre_hooks.clear()
        recurrent.adapt(traced.model)
        # Attention stays one op. But each kernel lays out its result in its own way, and the two
        # steps fail if they choose differently, as they do for a learnt bias.
        with sdpa_kernel(SDPBackend.MATH):
            program = torch.export.export(traced, (inputs,), dynamic_shapes=(dynamic,))
            # With gradients on, PyTorch 2.9 cannot convert a parameter times a number.
            with torch.no_grad():
                exported = torch.onnx.export(
                    program, optimize=False, verbose=False, custom_translation_table=translations
                )
    assert exported is not None and exported.exported_program is not None
    changed = exported.exported_program.graph_signature.buffers_to_mutate.values()
    if training and changed:
        raise Error(
            f"training updates the buffers {listed(it.removeprefix('model.') for it in changed)}, "
            "which only a BatchNorm can do here: call `eval()` on their modules, and `train()` on "
            "the rest"
        )
    return exported.model


def _branches(reference: Reference, example: Example, batch: dict[str, Tensor]) -> Branches:
    recorder = Recorder([*batch.values(), *reference.model.parameters()])
    with reference.running(example), recorder:
        reference.feed.call(reference.model, batch)
    return recorder.branches


def _output_shapes(
    reference: Reference, example: Example, one: dict[str, Tensor], two: dict[str, Tensor]
) -> tuple[list[torch.Size], list[torch.Size] | None]:
    """For a batch of one, and for one of two unless the module takes no more than one."""

    def shapes(batch: dict[str, Tensor]) -> list[torch.Size]:
        with reference.running(example):
            output = reference.feed.call(reference.model, batch)
            return [tensor.shape for tensor in all_tensors(output)]

    of_one = shapes(one)
    try:
        of_two = shapes(two)
    except Error:
        return of_one, None
    # The user's loss may read a number that the module has reduced over the batch.
    is_pooled = reference.objective.function is not None and torch.Size() in of_two
    return of_one, None if is_pooled or len(of_one) != len(of_two) else of_two


class _Traced(nn.Module):
    """Gives what the command takes a loss of, or else the user's loss of the first example.

    The latter is followed by pairs: a tensor with a row for each example, and the first row of it,
    which the loss was computed from. `graph` makes a loop over the rows of that.
    """

    def __init__(
        self,
        reference: Reference,
        ports: list[str],
        of_one: list[torch.Size],
        of_two: list[torch.Size] | None,
        branches: Branches,
    ) -> None:
        super().__init__()
        self.model = reference.model
        self.feed, self.objective = reference.feed, reference.objective
        self.ports = ports
        self.of_one, self.of_two = of_one, of_two
        self.branches = branches
        self.real = {name: id(it) for name, it in self.model.named_parameters()}

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        traced = {real: attrgetter(name)(self.model) for name, real in self.real.items()}
        tensors = dict(zip(self.ports, inputs, strict=True))
        with conventions(traced), Follower(self.branches):
            # The module may write to its inputs.
            output = self.feed.call(self.model, {name: it.clone() for name, it in tensors.items()})
            if self.objective.function is None:
                return [self.objective.chosen_output(output)]
            if self.of_two is None:
                return [self.objective.loss(output, tensors.get("target"))]
            return self._first_loss(output, tensors.get("target"), inputs[0].shape[0])

    def _first_loss(self, output: Any, target: Tensor | None, size: int) -> list[Tensor]:
        assert self.of_two is not None
        pairs = []
        shapes = zip(self.of_one, self.of_two, strict=True)

        def first_of(tensor: Tensor, axis: int) -> Tensor:
            rows = tensor.unflatten(axis, (size, -1)).movedim(axis, 0)
            pairs.extend([rows, rows[0]])
            return pairs[-1].clone()

        def as_for_one(tensor: Tensor) -> Tensor:
            one, two = next(shapes)
            if one == two:
                return tensor
            if len(one) != len(two):
                # The module squeezes its output.
                return first_of(tensor, 0).reshape(one)
            return first_of(tensor, [a == b for a, b in zip(one, two, strict=True)].index(False))

        output = map_tensors(output, as_for_one)
        target = None if target is None else first_of(target, 0)
        return [self.objective.loss(output, target), *pairs]
