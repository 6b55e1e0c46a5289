"""Storing a module's data, and choosing on the way the examples to compare with PyTorch."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import Error, listed
from .._sources import Batch, Column, Source, rows, source
from .._storing import is_path, write
from .feed import TARGETS, Feed
from .files import open_path

# How many examples are drawn at random, beside the extreme ones.
DRAWN = 8
IGNORED_LABEL = -100

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Example:
    index: int
    # With no padding, and no axis for the batch.
    values: dict[str, np.ndarray]


@dataclass(frozen=True)
class Stored:
    path: Path
    # Of one example, after any padding.
    shapes: Shapes
    is_padded: bool
    # The shortest by each column whose lengths vary. Then those with the most zeros, the largest
    # value, the smallest, and the fewest zeros.
    extremes: list[Example]
    drawn: list[Example]


def read(data: Any, labels: Any, limit: int | None, encoding: str | None) -> Source:
    examples = open_path(Path(data).expanduser(), encoding) if is_path(data) else source(data)
    if labels is not None:
        examples = _with_labels(examples, labels, encoding)
    return examples.limited(limit)


def _with_labels(examples: Source, labels: Any, encoding: str | None) -> Source:
    found = read(labels if is_path(labels) else {"target": labels}, None, None, encoding)
    first = found.first()
    names = [name for name in TARGETS if name in first] or list(first)
    parts = [batch[names[0]] for batch in found.batches()]
    are_arrays = all(isinstance(part, np.ndarray) for part in parts)
    targets = np.concatenate(parts) if are_arrays else [cell for part in parts for cell in part]

    def batches() -> Iterator[Batch]:
        start = 0
        for batch in examples.batches():
            end = start + rows(batch)
            if end <= len(targets):
                yield {**batch, "target": targets[start:end]}
            start = end
        if start != len(targets):
            raise Error(f"there are {len(targets)} labels for {start} examples")

    return Source(batches, examples.length, examples.is_table, examples.constants)


class _Ragged(Exception):
    """Examples differ in shape, so the largest must be known before any is written."""


def store(examples: Source, feed: Feed, stem: Path, least: Shapes | None = None) -> Stored:
    """Pads the examples to the longest, or to the shapes `least` if those are larger."""
    survey = _Survey(feed, least)

    def watched() -> Iterator[Batch]:
        nonlocal survey
        survey = _Survey(feed, least)
        for batch in map(feed.apply, examples.batches()):
            survey.see(batch)
            if survey.is_ragged:
                raise _Ragged
            yield batch

    def all_padded() -> Iterator[Batch]:
        return (padded(feed.apply(batch), survey.shapes) for batch in examples.batches())

    try:
        path = write(Source(watched, examples.length), stem)
    except _Ragged:
        stem.with_suffix(".safetensors").unlink(missing_ok=True)
        shutil.rmtree(stem, ignore_errors=True)
        survey = _Survey(feed, least)
        for batch in examples.batches():
            survey.see(feed.apply(batch))
        path = write(Source(all_padded, survey.count), stem)
    return Stored(path, survey.shapes, survey.is_ragged, *survey.chosen())


def padded(batch: Batch, shapes: Shapes) -> Batch:
    """Pads with zeros at the end, and labels with the one that is ignored."""
    result = dict(batch)
    for name, shape in shapes.items():
        cells = batch[name]
        dtype = np.result_type(*{cell.dtype for cell in cells if cell.size} or [np.int64])
        is_label = name in TARGETS and dtype.kind in "iu"
        full = (len(cells), *shape)
        array = np.full(full, IGNORED_LABEL, np.int64) if is_label else np.zeros(full, dtype)
        for row, cell in enumerate(cells):
            if any(own > most for own, most in zip(cell.shape, shape, strict=True)):
                raise Error(f"the shapes of {listed([name])} change each time that it is read")
            corner: Any = (row, *map(slice, cell.shape))
            array[corner] = cell
        result[name] = array
    return result


class _Survey:
    def __init__(self, feed: Feed, least: Shapes | None) -> None:
        self.names = list(feed.columns)
        self.count = 0
        self.shapes = dict(least or {})
        self.is_ragged = False
        self._random = np.random.default_rng(0)
        # For each way to rank examples, the best so far and its rank.
        self._best: dict[int, tuple[tuple[float, float], Example]] = {}

    def see(self, batch: Batch) -> None:
        for name in self.names:
            self._see_shapes(name, batch[name])
        measures = np.stack([_measures(batch[name]) for name in self.names])
        largest, smallest = measures[:, 0].max(axis=0), measures[:, 1].min(axis=0)
        filled = measures[:, 2].sum(axis=0)
        shortness = -measures[:, 3]
        draws = self._random.random((DRAWN, rows(batch)))
        for way, scores in enumerate([*shortness, -filled, largest, -smallest, filled, *draws]):
            # An example with a NaN has no gradient to compare. Ties go by lot.
            scores = np.where(np.isfinite(largest - smallest), scores, -np.inf)
            lots = draws[way % DRAWN]
            row = int(np.argmax(np.where(scores == scores.max(), lots, -1)))
            rank = (scores[row], lots[row])
            if way not in self._best or rank > self._best[way][0]:
                values = {name: np.array(batch[name][row]) for name in self.names}
                self._best[way] = rank, Example(self.count + row, values)
        self.count += rows(batch)

    def _see_shapes(self, name: str, column: Column) -> None:
        is_array = isinstance(column, np.ndarray)
        for shape in {cell.shape for cell in (column[:1] if is_array else column)}:
            known = self.shapes.setdefault(name, shape)
            if len(known) != len(shape):
                shapes = f"{list(known)} and {list(shape)}"
                raise Error(f"the examples of {listed([name])} have the shapes {shapes}")
            self.is_ragged |= known != shape or not is_array
            self.shapes[name] = tuple(map(max, known, shape))

    def chosen(self) -> tuple[list[Example], list[Example]]:
        examples = [example for _, example in self._best.values()]
        shortest = zip(self.names, examples, strict=False)
        short = [it for name, it in shortest if self._is_short(name, it.values[name])]
        extremes = {it.index: it for it in short + examples[len(self.names) : -DRAWN]}
        drawn = {it.index: it for it in examples[-DRAWN:] if it.index not in extremes}
        return list(extremes.values()), list(drawn.values())

    def _is_short(self, name: str, value: np.ndarray) -> bool:
        """Whether the least in a column needs padding, or may be the length of a sequence."""
        if value.ndim == 0:
            return name not in TARGETS and value.dtype.kind in "iu" and bool(value > 0)
        return value.shape != self.shapes[name]


def _measures(column: Column) -> np.ndarray:
    """For each example: its largest and least value, how many are not padding, and its length."""
    if not isinstance(column, np.ndarray):
        return np.concatenate([_measures(cell[None]) for cell in column], axis=1)
    flat = column.reshape(len(column), column[0].size)
    if flat.dtype.kind != "f" and column.ndim == 1:
        # A class's number would outdo the features, and is no extreme. But it may be a length.
        return np.vstack([np.zeros((3, len(column))), column])
    filled = np.count_nonzero((flat != 0) & (flat != IGNORED_LABEL), axis=1)
    # An empty example may have no loss, and so does not count as the shortest.
    lengths = np.full(len(flat), flat.shape[1] or np.inf)
    return np.array([flat.max(axis=1, initial=0), flat.min(axis=1, initial=0), filled, lengths])
