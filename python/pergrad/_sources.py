"""Python's kinds of data, each as a stream of small batches of named columns."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from ._errors import Error, listed

# An array if its cells are numbers of one shape. In a list, each cell of numbers is an array.
Column = np.ndarray | list[Any]
Batch = dict[str, Column]

BATCH_BYTES = 8 << 20
# For data whose cells are Python objects, of sizes that are not known.
BATCH_ROWS = 1024
# The columns of a tuple are `input_0`, `input_1` and so on, and its last is the target.
POSITIONAL = "input_"


@dataclass
class Source:
    read: Callable[[], Iterator[Batch]]
    length: int | None
    # Whether columns of single numbers are the features of one input.
    is_table: bool = False
    # The values of a dict that are the same for every example.
    constants: dict[str, Any] = field(default_factory=dict)
    # The pass that `first` began. A stream may have no other.
    _begun: Iterator[Batch] | None = field(default=None, init=False)

    def batches(self) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        return begun or self.read()

    def limited(self, limit: int | None) -> "Source":
        if limit is None:
            return self

        def batches() -> Iterator[Batch]:
            left = limit
            for batch in self.batches():
                yield {name: values[:left] for name, values in batch.items()}
                left -= rows(batch)
                if left <= 0:
                    return

        length = None if self.length is None else min(self.length, limit)
        return replace(self, read=batches, length=length)

    def first(self) -> Batch:
        batches = self.batches()
        for batch in batches:
            if batch and rows(batch):
                self._begun = chain([batch], batches)
                return batch
        raise Error("the data has no examples")


def rows(batch: Batch) -> int:
    return len(next(iter(batch.values()), ()))


def is_instance(value: object, module: str, name: str) -> bool:
    """Imports nothing: no value has a class of a module that was never imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def may_vary(data: Any) -> bool:
    """Whether it may draw other crops and flips each time that it is read."""
    if is_instance(data, "datasets", "Dataset"):
        return bool(data.format["type"] == "custom")
    is_stream = is_instance(data, "torch.utils.data", "IterableDataset")
    return is_instance(data, "torch.utils.data", "Dataset") and not is_stream


def source(data: Any) -> Source:
    if is_instance(data, "pandas", "DataFrame"):
        return _of_frame(data)
    if is_instance(data, "datasets", "DatasetDict"):
        raise Error(f"the data has the splits {listed(data)}: pass one of them")
    if is_instance(data, "datasets", "Dataset"):
        return _of_dataset(data)
    if is_instance(data, "torch.utils.data", "DataLoader"):
        raise Error("pergrad makes its own batches: pass the loader's `.dataset`")
    if type(data).__name__ == "TensorDataset" and hasattr(data, "tensors"):
        data = tuple(data.tensors)
    if isinstance(data, Mapping | tuple) or _is_array(data):
        return _of_columns(_named(data))
    if is_instance(data, "torch.utils.data", "IterableDataset") or is_instance(
        data, "datasets", "IterableDataset"
    ):
        return Source(lambda: _collated(data), None)
    if hasattr(data, "__getitem__") and hasattr(data, "__len__"):
        if isinstance(data, list) and data and all(map(_is_array, data)):
            raise Error("a list of arrays may be examples or columns: pass a dict that names them")
        return Source(lambda: _collated(data[at] for at in range(len(data))), len(data))
    raise Error(
        f"a {type(data).__name__} cannot be read as data: pass a dict of arrays, a DataFrame, a "
        "Dataset or a path"
    )


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_instance(value, "torch", "Tensor")


def _named(parts: Any) -> dict[str, Any]:
    """The parts of a dataset or of one example, by name."""
    if hasattr(parts, "_asdict"):
        return parts._asdict()
    if isinstance(parts, Mapping):
        return {str(name): part for name, part in parts.items()}
    if not isinstance(parts, tuple | list):
        parts = [parts]
    named = {}
    for position, part in enumerate(parts):
        if isinstance(part, Mapping):
            named.update(_named(part))
        elif 0 < position == len(parts) - 1:
            named["target"] = part
        else:
            named[f"{POSITIONAL}{position}"] = part
    return named


def _of_columns(columns: dict[str, Any]) -> Source:
    constants = {name: it for name, it in columns.items() if _is_constant(it)}
    columns = {name: it for name, it in columns.items() if name not in constants}
    lengths = {}
    for name, values in columns.items():
        try:
            lengths[name] = len(values)
            column(_part(values, 0, 1))
        except (TypeError, KeyError) as cause:
            kind = type(values).__name__
            raise Error(f"{listed([name])} is a {kind}, and not an array of examples") from cause
    if len(set(lengths.values())) > 1:
        counts = ", ".join(f"{listed([name])} has {count}" for name, count in lengths.items())
        raise Error(f"the first axis of each array must count the examples, but {counts}")
    length = next(iter(lengths.values()), 0)

    def batches() -> Iterator[Batch]:
        step = _rows_in_batch({name: column(_part(it, 0, 1)) for name, it in columns.items()})
        for start in range(0, length, step):
            yield {name: column(_part(it, start, start + step)) for name, it in columns.items()}

    return Source(batches, length, constants=constants)


def _is_constant(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _part(values: Any, start: int, end: int) -> Any:
    return values.iloc[start:end].to_numpy() if hasattr(values, "iloc") else values[start:end]


def _of_frame(frame: Any) -> Source:
    columns = {str(name): values for name, values in frame.items()}
    if len(columns) < frame.shape[1]:
        repeated = frame.columns[frame.columns.astype(str).duplicated()]
        raise Error(f"the table has several columns named {listed(repeated)}: rename them")
    return replace(_of_columns(columns), is_table=True)


def _of_dataset(dataset: Any) -> Source:
    """Its own iterator minds `select`, `shuffle`, the chosen columns and any transform."""
    style = dataset.format
    if style["type"] not in ("custom", "torch", "numpy"):
        dataset = dataset.with_format("numpy", style["columns"], style["output_all_columns"])

    def batches() -> Iterator[Batch]:
        if len(dataset) == 0:
            return
        step = _rows_in_batch({name: column(it) for name, it in dataset[:1].items()})
        for batch in dataset.iter(min(step, BATCH_ROWS)):
            yield {name: column(values) for name, values in batch.items()}

    return Source(batches, len(dataset), is_table=True)


def _collated(examples: Iterable[Any]) -> Iterator[Batch]:
    cells: dict[str, list[Any]] = {}
    count = size = 0
    for index, example in _numbered(examples):
        parts = _named(example)
        if index == 0:
            cells = {name: [] for name in parts}
        if parts.keys() != cells.keys():
            raise Error(f"example {index} has {listed(parts)}, and the first has {listed(cells)}")
        for name, part in parts.items():
            # A dataset may use one buffer for every example.
            value = _cell(part)
            cells[name].append(value.copy() if isinstance(value, np.ndarray) else value)
            size += getattr(value, "nbytes", 0)
        count += 1
        if count == BATCH_ROWS or size > BATCH_BYTES:
            yield {name: column(values) for name, values in cells.items()}
            cells = {name: [] for name in cells}
            count = size = 0
    if count:
        yield {name: column(values) for name, values in cells.items()}


def _numbered(examples: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    index = 0
    try:
        for example in examples:
            yield index, example
            index += 1
    except Exception as cause:
        raise Error(f"example {index} cannot be read: {type(cause).__name__}: {cause}") from cause


def _rows_in_batch(example: Batch) -> int:
    arrays = [values for values in example.values() if isinstance(values, np.ndarray)]
    step = max(1, BATCH_BYTES // max(1, sum(array.nbytes for array in arrays)))
    return step if len(arrays) == len(example) else min(step, BATCH_ROWS)


def column(values: Any) -> Column:
    if is_instance(values, "torch", "Tensor"):
        values = values.detach().cpu().to_dense()
        is_narrow = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if is_narrow else values).numpy()
    if isinstance(values, np.ma.MaskedArray):
        raise Error("an array is masked: pass `array.filled(value)`")
    if isinstance(values, list | tuple) and all(isinstance(it, int | float) for it in values):
        values = np.array(values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        return np.asarray(values)
    if isinstance(values, np.ndarray) and values.dtype.kind == "c":
        raise Error("complex numbers are not supported: put their parts on a last axis")
    cells = [_cell(value) for value in values]
    shapes = {it.shape if isinstance(it, np.ndarray) else None for it in cells}
    return np.stack(cells) if len(shapes) == 1 and None not in shapes else cells


def _cell(value: Any) -> Any:
    if _is_array(value):
        if value.ndim > 0:
            return column(value)
        return np.asarray(column(value.reshape(1))[0])
    if isinstance(value, list | tuple):
        return column(value)
    if isinstance(value, int | float | np.number | np.bool_):
        return np.asarray(value)
    return value
