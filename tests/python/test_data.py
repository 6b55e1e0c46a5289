"""Each kind of data gives the examples that it holds, in its order."""

import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pandas
import pytest
import safetensors.numpy
import torch
from closed_form import Linear
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

import pergrad
from pergrad import _scratch, _sources
from pergrad._storing import store
from pergrad._torch import examples, feed

FIXTURES = Path(__file__).parents[1] / "fixtures"
COUNT = 11


@pytest.fixture(autouse=True)
def small_batches(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_sources, "BATCH_BYTES", 100)


class Stream(IterableDataset):
    def __init__(self, x: np.ndarray, target: np.ndarray) -> None:
        self.rows = list(zip(x, target, strict=True))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        buffer = torch.zeros(4)
        for x, target in self.rows:
            yield {"x": buffer.copy_(torch.tensor(x)), "label": int(target)}


def frame(x: np.ndarray, target: np.ndarray) -> pandas.DataFrame:
    return pandas.DataFrame(x, columns=list("xyzw"), index=-np.arange(len(x))).assign(target=target)


def saved(x: np.ndarray, target: np.ndarray) -> datasets.Dataset:
    datasets.Dataset.from_dict({"x": x, "label": target}).save_to_disk("saved", num_shards=2)
    return datasets.Dataset.load_from_disk("saved")


def transformed(x: np.ndarray, target: np.ndarray) -> datasets.Dataset:
    return saved(-x, target).with_transform(lambda it: {**it, "x": -torch.tensor(it["x"])})


def with_repeats(x: np.ndarray, target: np.ndarray) -> datasets.Dataset:
    return saved(np.concatenate([x[:3], x]), np.concatenate([target[:3], target]))


def as_file(name: str, write: Callable[..., Any]) -> Callable[..., str]:
    return lambda x, target: write(name, x, target) or name


KINDS: dict[str, Callable[..., Any]] = {
    "strided": lambda x, target: {"x": np.asfortranarray(x).astype(">f8"), "target": list(target)},
    "tensors": lambda x, target: {"x": torch.tensor(x, requires_grad=True), "target": target},
    "frame": frame,
    "frame of arrays": lambda x, target: pandas.DataFrame({"x": list(x), "label": target}),
    "tensor dataset": lambda x, target: TensorDataset(torch.tensor(x), torch.tensor(target)),
    "subset": lambda x, target: Subset(
        TensorDataset(torch.tensor(x).flip(0), torch.tensor(target).flip(0)), range(COUNT)[::-1]
    ),
    "stream": Stream,
    "saved": saved,
    "reordered": lambda x, target: saved(x[::-1], target[::-1]).select(range(COUNT)[::-1]),
    "sliced": lambda x, target: with_repeats(x, target).select(range(3, COUNT + 3)),
    "transformed": transformed,
    "npz": as_file("a.npz", lambda name, x, y: np.savez_compressed(name, x=x, target=y)),
    "safetensors": as_file(
        "a.safetensors", lambda name, x, y: safetensors.numpy.save_file({"x": x, "label": y}, name)
    ),
    "csv": as_file("a.csv", lambda name, x, y: frame(x, y).to_csv(name)),
    "parquet": as_file("a.parquet", lambda name, x, y: frame(x, y).to_parquet(name)),
}


class Regression(nn.Module):
    def forward(self, x: torch.Tensor) -> None:
        pass


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_data(
    kind: str, linear: Linear, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    arrays = linear.data(COUNT)
    data = KINDS[kind](*arrays.values())
    # A module's data takes its own way to the command, which needs no export to be tried.
    stored = stored_for_module(data, tmp_path / "stored")
    for given in data, stored.path:
        result = pergrad.extract(linear.path, given, loss="cross-entropy", what="grads")
        np.testing.assert_allclose(result["grad/weight"], linear.gradients(**arrays), atol=1e-5)
    for example in stored.extremes + stored.drawn:
        np.testing.assert_allclose(example.values["x"], arrays["x"][example.index], rtol=1e-6)


def test_a_datasets_own_files_are_used_only_while_they_are_the_dataset(
    linear: Linear, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    dataset = saved(**linear.data(COUNT))
    changed = [
        dataset.shuffle(seed=0),
        dataset.select(range(COUNT - 1)),
        dataset.rename_column("x", "y"),
        dataset.with_format("numpy", columns=["x"]),
    ]
    for number, data in enumerate([dataset, *changed]):
        shards = list(store(data, tmp_path / f"stored{number}").iterdir())
        assert [it.is_symlink() for it in shards] == ([False] if number else [True, True])


def test_texts_with_ids_go_to_a_hugging_face_model(tmp_path: Path) -> None:
    columns = {
        "text": ["a cat", "NA", "the dog sat"],
        "label": [0, 1, 0],
        "key": ["007", "NA", "c"],
    }
    pandas.DataFrame(columns).to_json(tmp_path / "texts.jsonl", orient="records", lines=True)
    model = FIXTURES / "pretrained" / "bert"
    expected = pergrad.extract(model, tmp_path / "texts.jsonl", id="key")
    assert expected["id"].view("S3").ravel().tolist() == [b"007", b"NA", b"c"]
    for data in columns, pandas.DataFrame(columns), datasets.Dataset.from_dict(columns):
        np.testing.assert_equal(pergrad.extract(model, data, id="key"), expected)
    table = pergrad.score(model, columns, self=True, id="key", projection_dim=16)
    assert table.sort_values("index")["id"].tolist() == columns["key"]


def stored_for_module(data: Any, stem: Path) -> examples.Stored:
    source = examples.read(data, None, None, None)
    return examples.store(source, feed.plan(Regression().forward, source, {"loss": None}), stem)


def test_a_stream_that_runs_once_loses_no_example(linear: Linear, tmp_path: Path) -> None:
    arrays = linear.data(COUNT)
    stream = Stream(**arrays)
    stream.rows = iter(stream.rows)  # type: ignore[assignment]
    path = stored_for_module(stream, tmp_path / "stored").path
    result = pergrad.extract(linear.path, path, loss="cross-entropy", what="grads")
    np.testing.assert_allclose(result["grad/weight"], linear.gradients(**arrays), atol=1e-5)


def test_the_one_short_example_is_checked_though_it_has_no_extreme_value(tmp_path: Path) -> None:
    x = [np.array([at, 0.0, 0.0] if at % 2 else [-at, 1.0, 1.0]) for at in range(1, 200)]
    x[77] = np.ones(2)
    assert stored_for_module({"x": x}, tmp_path / "stored").extremes[0].index == 77
    lengths = {"x": np.array([len(it) for it in x])}
    assert stored_for_module(lengths, tmp_path / "lengths").extremes[0].index == 77


def test_an_example_that_cannot_be_read_is_named(linear: Linear) -> None:
    data = Subset(TensorDataset(torch.ones(3, 4), torch.ones(3)), [0, 1, 7])
    with pytest.raises(pergrad.Error, match="example 2 cannot be read: IndexError"):
        pergrad.extract(linear.path, data, loss="cross-entropy")


@pytest.mark.parametrize("kind", ["strided", "frame", "subset"])
def test_no_second_copy_is_made(kind: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_sources, "BATCH_BYTES", 1 << 18)
    x, target = np.ones((1 << 10, 1 << 12), np.float32), np.zeros(1 << 10, int)
    data = {
        "strided": {"x": x[:, ::-1], "target": target},
        "frame": pandas.DataFrame({"x": list(x), "target": target}),
        "subset": Subset(TensorDataset(torch.from_numpy(x), torch.tensor(target)), range(len(x))),
    }[kind]
    tracemalloc.start()
    store(data, tmp_path / "plain")
    stored_for_module(data, tmp_path / "fed")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4


def test_temporary_files_are_not_put_in_memory(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("tempfile.tempdir", "/dev/shm")
    with _scratch.scratch() as folder:
        assert not folder.is_relative_to("/dev/shm")
