"""The tests run the command that `cargo build` made, unless `PERGRAD_COMMAND` names another."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest
from closed_form import Linear

ROOT = Path(__file__).parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
os.environ.setdefault("PERGRAD_COMMAND", str(TARGET / "debug" / "pergrad"))
# The tests that start Python take the package from the checkout too.
os.environ["PYTHONPATH"] = str(ROOT / "python")
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def temporary(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """No call may leave a temporary file, whether it succeeds or fails."""
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    yield folder
    assert not list(folder.glob("pergrad*"))


@pytest.fixture(autouse=True)
def seeded() -> None:
    import torch

    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def one_table_of_ops() -> None:
    """PyTorch builds its exporter's table for each export, which is most of a tiny model's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))  # type: ignore


@pytest.fixture(scope="session")
def linear(tmp_path_factory: pytest.TempPathFactory) -> Linear:
    return Linear(tmp_path_factory.mktemp("linear") / "model.onnx", features=4)
