"""The steps from a module to a job: store the data, export, and compare with PyTorch."""

from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from .._command import Flags, items
from .._errors import Error, listed, warn
from .._job import LABELS, MAIN, Job, is_projection
from .._progress import Progress
from .._results import Store
from .._sources import Source
from . import backward, examples, feed, graph
from .comparison import Comparison, chosen
from .examples import Example, Shapes, Stored
from .export import export
from .feed import Feed
from .reference import Reference, unwrapped
from .state import borrowed, preserved, same_random_numbers

# How many examples are compared, of the main data and of any other.
CHECKED, CHECKED_OTHERS = 6, 2
# A parameter with no value above the first is at zero. Before training, it is also tried with
# values of up to the second.
AT_ZERO, OFF_ZERO = 1e-4, 0.02


@dataclass(frozen=True)
class Exported:
    """How an exported module takes data, and the flags that it needs."""

    feed: Feed
    flags: Flags
    # As the user gave it.
    loss: Any
    # What its examples were padded to, if they were.
    shapes: Shapes | None

    def job(self, model: str, given: dict[str, Any], flags: Flags, folder: Path) -> Job:
        if flags["loss"] not in (None, self.loss):
            raise Error(
                "a trained module keeps the loss that it was trained with: leave out `loss`"
            )
        sources = _sources(given, flags)
        stores: dict[str, Store] = {role: partial(self._store, it) for role, it in sources.items()}
        paths = {role: write(folder / role) for role, write in stores.items()}
        own = {name: it for name, it in flags.items() if name not in (*feed.FLAGS, "loss")}
        return Job(model, {**self.flags, **own}, {**_projections(given), **paths}, stores)

    def _store(self, source: Source, stem: Path) -> Path:
        with same_random_numbers():
            stored = examples.store(source, self.feed, stem, self.shapes)
        if stored.is_padded and self.shapes is None:
            raise Error(
                "the examples differ in length, and the module was not checked with padding: pad "
                "them as the training data was, or pass the module with `state_dict()` loaded"
            )
        return stored.path


def prepare(
    model: nn.Module,
    given: dict[str, Any],
    flags: Flags,
    is_training: bool,
    folder: Path,
    progress: Progress,
) -> tuple[Job, Exported]:
    inner = unwrapped(model)
    names = {id(it): name for name, it in [*model.named_buffers(), *model.named_parameters()]}
    parameters = _parameters(model, flags)
    training = _training(inner, flags) if is_training else None
    if not is_training:
        _warn_of_mode(inner)
    with same_random_numbers():
        sources = _sources(given, flags)
        if not sources:
            raise Error("a module is exported on examples: pass the training data as `data=`")
        plan = feed.plan(inner.forward, next(iter(sources.values())), flags)
        stored = {role: examples.store(it, plan, folder / role) for role, it in sources.items()}
        if flags.get("epsilon") is not None and stored[MAIN].is_padded:
            raise Error(
                "the saved model would show the length of the longest example: for a private "
                "run, pad the data to a length that does not depend on it"
            )
        with borrowed(model):
            reference = Reference(inner, parameters, plan, flags["loss"])
            own = _check(reference, stored, names, training, flags, folder, progress)
    paths = {**_projections(given), **{role: it.path for role, it in stored.items()}}
    job = Job(folder / "module", {**_of_command(flags), **own}, paths, _stores(sources, plan))
    main = next(iter(stored.values()))
    shapes = main.shapes if main.is_padded else None
    return job, Exported(plan, {**own, "id": plan.id}, flags["loss"], shapes)


def _check(
    reference: Reference,
    stored: dict[str, Stored],
    names: dict[int, str],
    training: set[nn.Module] | None,
    flags: Flags,
    folder: Path,
    progress: Progress,
) -> Flags:
    """Exports the module and compares it with PyTorch. Returns the flags that the export needs.

    `training` has the modules that will be in training mode, or is `None` for any other job.
    """
    progress.say("running the module in PyTorch")
    datasets = list(stored.values())
    counts = [CHECKED] + [CHECKED_OTHERS] * (len(datasets) - 1)
    samples = [chosen(reference, *pair) for pair in zip(datasets, counts, strict=True)]
    backward.check(reference, samples[0][0])

    progress.say("exporting the module")
    exported = export(reference, datasets, names, training or set(), folder / "module")
    own = {
        "loss": reference.objective.name,
        "params": list(reference.parameters),
        "column": exported.columns,
        # The comparison does better than the importer's guesses at what an export changed.
        "as_stored": True,
        "normalize": (0, 1) if _feeds_bytes(reference.feed, datasets[0]) else None,
    }

    progress.say("comparing its gradients with PyTorch's")
    comparison = Comparison(reference, folder / "module", {**flags, **own}, folder, exported.lines)
    reached: set[str] = set()
    for data, sample in zip(datasets, samples, strict=True):
        reached |= comparison.check(data, sample)
    if training is not None:
        _check_off_zero(comparison, datasets[0], samples[0][:CHECKED_OTHERS], reached)
    if flags.get("weight_decay"):
        # PyTorch's optimisers leave alone a parameter that has no gradient.
        own["params"] = [name for name in reference.parameters if name in reached]
    return own


def _check_off_zero(
    comparison: Comparison, data: Stored, sample: list[Example], reached: set[str]
) -> None:
    """A weight of zeros, as LoRA's `B`, hides the gradients before it until training moves it."""
    reference = comparison.reference
    zeros = {
        name: it
        for name, it in reference.parameters.items()
        if name in reached and (it.abs() < AT_ZERO).all()
    }
    if not zeros:
        return
    generator = torch.Generator().manual_seed(0)
    with preserved(reference.model):
        for parameter in zeros.values():
            values = OFF_ZERO * torch.rand(parameter.shape, generator=generator)
            parameter.data = values.to(parameter)
        moved = graph.save_with(comparison.model, "moved.onnx", zeros)
        try:
            backward.check(reference, sample[0])
            replace(comparison, model=moved).check(data, sample)
        except Error as error:
            raise Error(f"once training moves {listed(zeros)} from zero: {error}") from error
    moved.unlink()


def _parameters(model: nn.Module, flags: Flags) -> dict[str, nn.Parameter]:
    """Those that require a gradient, and that `params` and `exclude` leave."""
    aliases = dict(model.named_parameters(remove_duplicate=False))

    def matching(flag: str) -> set[int]:
        found: set[int] = set()
        for glob in items(flags.get(flag)):
            own = [it for name, it in aliases.items() if name == glob or fnmatchcase(name, glob)]
            if not own:
                raise Error(f"`{flag}={glob!r}` matches none of the parameters {listed(aliases)}")
            if flag == "params" and not any(it.requires_grad for it in own):
                raise Error(
                    f"`params={glob!r}` matches only frozen ones: set their `requires_grad`"
                )
            found.update(map(id, own))
        return found

    included = matching("params") or set(map(id, aliases.values()))
    included -= matching("exclude")
    parameters = {
        name: it for name, it in model.named_parameters() if it.requires_grad and id(it) in included
    }
    if not parameters:
        raise Error("no parameter of the module both requires a gradient and is chosen")
    return parameters


def _training(model: nn.Module, flags: Flags) -> set[nn.Module]:
    """The modules that train. One that the user put in evaluation mode, alone, stays so."""
    modules = {it for it in model.modules() if it.training or not model.training}
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm) and module in modules and module.momentum is None:
            raise Error(f"the BatchNorm `{name}` needs a `momentum` to be trained")
    if flags.get("dropout") == 0:
        return {it for it in modules if isinstance(it, _BatchNorm)}
    return modules


def _warn_of_mode(model: nn.Module) -> None:
    for name, module in model.named_modules():
        drops = isinstance(module, _DropoutNd) and module.p > 0
        if module.training and (drops or isinstance(module, _BatchNorm)):
            warn(
                f"`{name}` is in training mode, where an example has no one gradient of its own, "
                "so the results are those of `model.eval()`"
            )
            return


def _projections(given: dict[str, Any]) -> dict[str, Path]:
    return {MAIN: Path(given[MAIN]).absolute()} if is_projection(given[MAIN]) else {}


def _sources(given: dict[str, Any], flags: Flags) -> dict[str, Source]:
    sources = {}
    for role, labels in LABELS.items():
        if role in given and role not in _projections(given):
            limit = flags.get("limit") if role == MAIN else None
            data = given[role]
            sources[role] = examples.read(data, given.get(labels), limit, flags.get("encoding"))
    return sources


def _stores(sources: dict[str, Source], plan: Feed) -> dict[str, Store]:
    return {role: partial(_store, source, plan) for role, source in sources.items()}


def _store(source: Source, plan: Feed, stem: Path) -> Path:
    with same_random_numbers():
        return examples.store(source, plan, stem).path


def _of_command(flags: Flags) -> Flags:
    """Without those that have been applied here."""
    return {name: it for name, it in flags.items() if name not in (*feed.FLAGS, "exclude")}


def _feeds_bytes(plan: Feed, data: Stored) -> bool:
    """Whether the command would take a float input for pixels that were not scaled, by mistake.

    An array is as the user gives it to PyTorch. A table's columns became floats only here.
    """
    if plan.is_joined and not plan.normalization:
        return False
    arrays = [array for it in data.extremes for array in it.values.values()]
    return any(
        it.dtype.kind == "f" and (it == it.round()).all() and (it >= 240).any() for it in arrays
    )


def trained_state(model: nn.Module, folder: Path, exported: Exported, steps: int) -> dict[str, Any]:
    """The module's `state_dict`, with what `pergrad train` wrote to the folder."""
    saved = ir.load(folder / "model.onnx").graph.initializers
    statistics = {
        name: it for name, it in model.named_buffers() if name.endswith(("_mean", "_var"))
    }
    parameters = {name: model.get_parameter(name) for name in exported.flags["params"]}
    trained = {}
    for name, tensor in {**statistics, **parameters}.items():
        if name in saved and (values := saved[name].const_value) is not None:
            trained[id(tensor)] = torch.tensor(values.numpy()).to(tensor.device, tensor.dtype)
    for norm in model.modules():
        if isinstance(norm, _BatchNorm) and id(norm.running_var) in trained:
            if not torch.equal(trained[id(norm.running_var)], norm.running_var):
                trained[id(norm.num_batches_tracked)] = norm.num_batches_tracked + steps
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            state[name] = trained.get(id(value), value.detach())
    return state
