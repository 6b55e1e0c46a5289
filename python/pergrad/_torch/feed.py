"""Which columns of the data feed which arguments of `forward`, and which are the target."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._command import Flags, items
from .._errors import Error, listed, warn
from .._sources import POSITIONAL, Batch, Column, Source

TARGETS = ("target", "label", "labels")
# The flags that are applied here, so that the command and PyTorch are given the same numbers.
FLAGS = ("target", "column", "ignore", "classes", "normalize", "encoding")
# What pandas and `datasets` call an index that they saved.
INDICES = ("id", "Unnamed: 0", "__index_level_0__")


@dataclass
class Feed:
    # The columns of each input, and of the target if there is one, by the name in the stored file.
    columns: dict[str, list[str]] = field(default_factory=dict)
    inputs: list[str] = field(default_factory=list)
    # The inputs that are passed by position. Hooks on the module see only those.
    positional: list[str] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)
    # Whether `forward` takes one dict of all the inputs, as that of sentence-transformers does.
    is_packed: bool = False
    # Whether the one input is a table's columns, side by side.
    is_joined: bool = False
    id: str | None = None
    classes: list[str] = field(default_factory=list)
    normalization: list[float] = field(default_factory=list)

    def call(self, model: Callable[..., Any], tensors: Mapping[str, Any]) -> Any:
        values = {**{name: tensors[name] for name in self.inputs}, **self.constants}
        if self.is_packed:
            return model(values)
        return model(*[values.pop(name) for name in self.positional], **values)

    def target_inputs(self) -> list[str]:
        """The inputs that are given the target, as a module with its own loss has."""
        return [name for name in self.inputs if self.columns[name] == self.columns.get("target")]

    def apply(self, batch: Batch) -> Batch:
        """A batch of the data, as it is stored."""
        fed = {}
        for name, columns in self.columns.items():
            if missing := [it for it in columns if it not in batch]:
                raise Error(f"the data lacks {listed(missing)}: it has {listed(batch)}")
            parts = [batch[it] for it in columns]
            if self.classes and columns == self.columns.get("target"):
                parts = [self._positions(part) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                _check_numbers(column, part, is_target=columns == self.columns.get("target"))
            is_joined = len(parts) > 1 or (self.is_joined and name == self.inputs[0])
            fed[name] = _side_by_side(columns, parts) if is_joined else parts[0]
        if self.normalization:
            self._normalize(fed)
        if self.id in batch:
            fed[self.id] = batch[self.id]
        return fed

    def _positions(self, labels: Column) -> np.ndarray:
        positions = {name: position for position, name in enumerate(self.classes)}
        names = [str(label).strip() for label in labels]
        if unknown := [name for name in names if name not in positions]:
            raise Error(f"the label {listed(unknown[:1])} is not among {listed(self.classes)}")
        return np.array([positions[name] for name in names])

    def _normalize(self, fed: Batch) -> None:
        arrays = {name: it for name in self.inputs if isinstance(it := fed[name], np.ndarray)}
        values = {name: it for name, it in arrays.items() if it.dtype.kind in "fu" or it.ndim > 3}
        if len(self.inputs) == 1:
            values = arrays
        images = {name: it for name, it in values.items() if it.ndim > 3}
        if not values:
            raise Error("`normalize` has no effect: no input is an array of floats or of pixels")
        mean, deviation = np.array(self.normalization, np.float32).reshape(2, -1)
        for name, array in (images or values).items():
            axes = [axis for axis in range(1, array.ndim) if array.shape[axis] == len(mean)]
            if len(mean) > 1 and len(axes) != 1:
                raise Error(
                    f"`normalize` is for {len(mean)} channels, but the shape of `{name}`, "
                    f"{list(array.shape[1:])}, does not have just one axis of {len(mean)}"
                )
            shape = [len(mean) if axis in axes else 1 for axis in range(array.ndim)]
            fed[name] = (array.astype(np.float32) - mean.reshape(shape)) / deviation.reshape(shape)
            if self.columns[name] == self.columns.get("target"):
                # An autoencoder gives back what it was fed.
                fed["target"] = fed[name]


def _is_numbers(column: Column) -> bool:
    return isinstance(column, np.ndarray) or all(isinstance(it, np.ndarray) for it in column)


def _check_numbers(name: str, column: Column, is_target: bool) -> None:
    if _is_numbers(column):
        return
    cell = next(it for it in column if not isinstance(it, np.ndarray))
    remedy = "convert it to arrays or tensors, or leave it out with `ignore=` or `id=`"
    if is_target and isinstance(cell, str):
        remedy = "name the model's classes, in order, with `classes=`"
    kind = type(cell).__name__
    raise Error(f"a module takes numbers, and {listed([name])} holds a {kind}: {remedy}")


def _side_by_side(names: list[str], parts: list[Column]) -> np.ndarray:
    flat = []
    for name, part in zip(names, parts, strict=True):
        if not isinstance(part, np.ndarray):
            raise Error(f"{listed([name])} cannot be joined to other columns, as its length varies")
        flat.append(part.reshape(len(part), -1))
    joined = np.concatenate(flat, axis=1)
    return joined if joined.dtype.kind == "f" else joined.astype(np.float32)


def plan(forward: Callable[..., Any], data: Source, flags: Flags) -> Feed:
    return _Planner(forward, data, flags).plan()


class _Planner:
    def __init__(self, forward: Callable[..., Any], data: Source, flags: Flags) -> None:
        self.first = data.first()
        self.is_table = data.is_table
        self.flags = flags
        parameters = inspect.signature(forward).parameters.values()
        self.kinds = {it.kind for it in parameters}
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        self.named = {it.name: it for it in parameters if it.kind not in variadic}
        self.feed = Feed(
            constants=dict(data.constants),
            id=flags.get("id"),
            classes=[name.strip() for name in _names(flags.get("classes"))],
            normalization=[float(number) for number in _names(flags.get("normalize"))],
        )
        ignored = [str(name) for name in items(flags.get("ignore"))]
        self.set_aside = self._found(ignored + items(self.feed.id))
        usual = [name for it in TARGETS for name in self.first if name.lower() == it]
        self.target = self._found(_names(flags.get("target")))
        self.target = self.target or [name for name in usual if name not in self.set_aside][:1]

    def _found(self, names: list[str]) -> list[str]:
        if missing := [name for name in names if name not in self.first]:
            raise Error(f"the data lacks {listed(missing)}: it has {listed(self.first)}")
        return names

    def _rest(self) -> list[str]:
        used = {name for names in self.feed.columns.values() for name in names}
        used.update(self.target, self.set_aside, INDICES)
        return [name for name in self.first if name not in used]

    def _missing(self) -> list[str]:
        required = [name for name, it in self.named.items() if it.default is it.empty]
        given = {*self.feed.columns, *self.feed.constants}
        return [name for name in required if name not in given]

    def plan(self) -> Feed:
        feed = self.feed
        self._match_names()
        if not feed.columns:
            self._match_first_argument()
        if not (feed.is_packed or feed.positional):
            self._match_the_rest()
        feed.inputs = list(feed.columns)
        if self.target:
            feed.columns.setdefault("target", self.target)
        return feed

    def _match_names(self) -> None:
        columns = self.feed.columns
        for choice in items(self.flags.get("column")):
            role, _, names = choice.partition("=")
            if role not in self.named and inspect.Parameter.VAR_KEYWORD not in self.kinds:
                raise Error(f"`forward` takes {listed(self.named)}, and not {listed([role])}")
            columns[role] = self._found(names.split(","))
        for position, name in enumerate(self.named):
            if name == "target" and self.target:
                columns.setdefault(name, self.target)
            for column in name, f"{POSITIONAL}{position}":
                if column in self.first and column not in self.set_aside:
                    columns.setdefault(name, [column])
        if self.is_table and len(columns) == 1 and not self.flags.get("column") and self._rest():
            (column,) = next(iter(columns.values()))
            if self._is_one_number(column):
                # It is one feature among others, as in `x,y,z`.
                columns.clear()

    def _is_one_number(self, name: str) -> bool:
        column = self.first[name]
        return isinstance(column, np.ndarray) and column.ndim == 1

    def _match_first_argument(self) -> None:
        """For data that has nothing under the names in `forward`."""
        feed, rest = self.feed, self._rest()
        numbers = [name for name in rest if _is_numbers(self.first[name])]
        first = next(iter(self.named.values()), None)
        annotation = str(first.annotation).lower() if first else ""
        takes_dict = "dict" in annotation or "mapping" in annotation
        if first is None and inspect.Parameter.VAR_KEYWORD in self.kinds:
            # It is a wrapper, which hands on whatever it is given.
            if len(rest) > 1 and not all(name.startswith(POSITIONAL) for name in rest):
                return
        if not rest and self.flags.get("target"):
            # An autoencoder's input is its target.
            rest = numbers = self.target
        if not rest:
            raise Error(f"the data has no input for the model, only {listed(self.first)}")
        name = first.name if first else "input"
        if not takes_dict and self.is_table and all(map(self._is_one_number, numbers)):
            feed.columns[name] = rest
            feed.is_joined = True
        elif not takes_dict and len(numbers or rest) == 1:
            feed.columns[name] = numbers or rest
        elif first is None:
            feed.columns = {name: [name] for name in numbers}
        elif len(self._missing()) == 1:
            feed.columns = {name: [name] for name in numbers + self.target}
            feed.is_packed = True
        if first is None:
            feed.positional = list(feed.columns)

    def _match_the_rest(self) -> None:
        feed, missing = self.feed, self._missing()
        is_fed = self.target in feed.columns.values()
        if self.target and not is_fed and self.flags["loss"] in (None, "output"):
            # The model computes its own loss.
            if len(missing) == 1 and feed.columns:
                feed.columns[missing.pop()] = self.target
            elif "labels" in self.named and (self.flags["loss"] or self.target == ["label"]):
                feed.columns["labels"] = self.target
        if missing:
            raise Error(
                f"`forward` takes {listed(missing)}, and the data has {listed(self.first)}: name "
                f'the data after the arguments, or pass `column={{"{missing[0]}": NAME}}`'
            )
        unused = [name for name in self._rest() if _is_numbers(self.first[name])]
        if inspect.Parameter.VAR_KEYWORD in self.kinds:
            feed.columns.update({name: [name] for name in unused})
        elif unused := unused + [name for name in feed.constants if name not in self.named]:
            warn(f"`forward` takes no {listed(unused)}, which therefore play no part")
            feed.constants = {name: it for name, it in feed.constants.items() if name in self.named}
        if not feed.columns:
            raise Error(f"`forward` takes {listed(self.named)}, and the data has none of them")
        if "use_cache" in self.named:
            feed.constants.setdefault("use_cache", False)
        for name, parameter in self.named.items():
            if name not in feed.columns or parameter.kind == parameter.KEYWORD_ONLY:
                break
            feed.positional.append(name)


def _names(value: Any) -> list[str]:
    return value.split(",") if isinstance(value, str) else [str(it) for it in items(value)]
