"""`score`, `train`, `report` and `epsilon`, and what they return."""

import copy
import html
from pathlib import Path
from typing import Any

import numpy as np
import pandas
import pytest
import torch
from autograd import classified
from closed_form import Linear
from torch import nn
from torch.nn.functional import cross_entropy

import pergrad
from pergrad import _results


def test_a_module_is_scored_on_tables_and_its_scores_are_reported(linear: Linear) -> None:
    model = nn.Linear(4, 3, bias=False)
    model.weight.data = torch.tensor(linear.weight.T)
    arrays = [linear.data(20), linear.data(3, seed=2)]
    train, query = (
        pandas.DataFrame(it["x"], columns=["age", "b", "c", "d"]).assign(
            kind=np.array(["cat", "dog", "eel"])[it["target"]],
            key=[f"<row {at}>" for at in range(len(it["x"]))],
        )
        for it in arrays
    )
    flags: dict[str, Any] = {
        "target": "kind",
        "classes": ["cat", "dog", "eel"],
        "id": "key",
        "method": "dot",
    }
    table = pergrad.score(model, train, query=query[query.columns[::-1]], top=20, **flags)

    assert list(table.columns) == ["query", "rank", "index", "score", "id", "query_id"]
    expected = np.einsum("qij,nij->qn", *(linear.gradients(**it) for it in arrays[::-1]))
    scores = table.pivot(index="query", columns="index", values="score")
    np.testing.assert_allclose(scores, expected, atol=1e-5)
    page = pergrad.report(table)
    assert html.escape(f"<row {expected[0].argmax()}>") in page.html
    assert html.escape(page.html) in page._repr_html_()
    with pytest.raises(pergrad.Error, match="very object"):
        pergrad.report(table.head())


def test_a_report_shows_the_examples_of_a_result(linear: Linear, tmp_path: Path) -> None:
    data = linear.data(30)
    data["x"][7] = [123, 0, 0, 0]
    data["target"][7] = linear.weight[0].argmin()
    result = pergrad.extract(linear.path, data, loss="cross-entropy", output=tmp_path / "out.st")
    result["norm"].sort()
    page = pergrad.report(result, top=1, output=tmp_path / "page.html")
    assert ">123" in page.html or " 123" in page.html
    assert (tmp_path / "page.html").read_text() == page.html
    assert pergrad.report(tmp_path / "out.st", data=data, top=1).html.count("123") > 0
    data["x"][0] = 0
    with pytest.raises(pergrad.Error, match="is not the data"):
        pergrad.report(result)


def test_large_results_are_mapped(linear: Linear, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(_results, "MAPPED_BYTES", 10_000)
    for count, kind in (10, np.ndarray), (1000, np.memmap):
        data = linear.data(count)
        result = pergrad.extract(linear.path, data, loss="cross-entropy", what=["grads", "norms"])
        assert type(result["grad/weight"]) is kind
        np.testing.assert_allclose(result["grad/weight"], linear.gradients(**data), atol=1e-5)


def test_training_gives_the_weights_of_a_pytorch_loop() -> None:
    model = nn.Sequential(
        *[nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=0.3), nn.Tanh()],
        *[nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 3)],
    )
    model[5].weight = model[3].weight
    model[0].bias.requires_grad_(False)
    model[4].eval()
    data, before, expected = classified(12), copy.deepcopy(model), copy.deepcopy(model)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.2)
    losses = []
    for x, target in zip(data["x"].split(4), data["target"].split(4), strict=True):
        optimizer.zero_grad()
        losses.append(cross_entropy(expected(x), target, label_smoothing=0.1))
        losses[-1].backward()
        optimizer.step()

    flags: dict[str, Any] = {
        "optimizer": "sgd",
        "learning_rate": 0.2,
        "schedule": "constant",
        "clip_norm": 0,
    }
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    with pytest.warns(pergrad.Warning, match="keep their running statistics"):
        trained = pergrad.train(
            model, data, loss=loss, epochs=1, batch_size=4, in_order=True, **flags
        )

    torch.testing.assert_close(trained.state_dict(), expected.state_dict())
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    np.testing.assert_allclose(trained.metrics["loss"], [it.item() for it in losses], rtol=1e-5)
    assert "<svg" in pergrad.report(trained).html


def test_a_private_run_keeps_its_dropout_and_its_folder(tmp_path: Path) -> None:
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 3)).eval()
    model[0].bias.requires_grad_(False)
    model.add_module("lora_B", nn.Linear(3, 3, bias=False))
    data = classified(40)
    flags: dict[str, Any] = {"epsilon": 2, "delta": 1e-4, "steps": 3, "batch_size": 10}
    trained = pergrad.train(model, data, output=tmp_path / "run", **flags)

    assert trained.privacy is not None and 1.9 < trained.privacy["epsilon"] <= 2
    spent = {name: trained.privacy[name] for name in ("noise", "sample_rate", "steps", "delta")}
    assert pergrad.epsilon(**spent) == pytest.approx(trained.privacy["epsilon"], rel=1e-3)
    assert b"Dropout" in (tmp_path / "run" / "model.onnx").read_bytes()
    model.load_state_dict(trained.state_dict())
    expected = cross_entropy(model(data["x"]), data["target"], reduction="none")
    np.testing.assert_allclose(pergrad.extract(trained, data)["loss"], expected.detach(), rtol=1e-5)
    result = pergrad.extract(trained.path, data, loss="cross-entropy", what="sum")
    assert "sum/0.weight" in result and "sum/0.bias" not in result


def test_dropout_that_cannot_be_switched_off_is_refused() -> None:
    model = nn.Sequential(
        nn.Unflatten(1, (2, 2)), nn.Dropout1d(1e-6), nn.Flatten(), nn.Linear(4, 3)
    )
    with pytest.raises(pergrad.Error, match="random numbers in `1`.*`dropout=0`"):
        pergrad.train(model, classified(), steps=1)


def test_a_saved_projection_serves_the_module_that_made_it(tmp_path: Path) -> None:
    model, data, index = nn.Linear(4, 3), classified(), tmp_path / "index.safetensors"
    result = pergrad.extract(model, data, what="projection", projection_dim=8, output=index)
    query = {name: it[:1] for name, it in data.items()}
    table = pergrad.score(model, index, query=query, method="dot", top=12)
    expected = result["projection"] @ result["projection"][0]
    np.testing.assert_allclose(table.sort_values("index")["score"], expected, atol=1e-5)


def test_epsilon_is_that_of_the_gaussian_mechanism() -> None:
    # Balle and Wang's formula gives delta = Phi(-0.5) - e * Phi(-1.5) for epsilon 1 at noise 1.
    delta = 0.3085375387 - np.e * 0.0668072013
    assert pergrad.epsilon(noise=1, sample_rate=1, steps=1, delta=delta) == pytest.approx(1, 1e-2)
    with pytest.raises(pergrad.Error, match="--sample-rate"):
        pergrad.epsilon(noise=1, sample_rate=2, steps=1, delta=delta)


class Summed(nn.Linear):
    """Padding with zeros makes no difference to it."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return super().forward(input.sum(1))


def test_a_modules_training_run_is_replayed(tmp_path: Path) -> None:
    model, run = Summed(4, 3), tmp_path / "runs" / "first"
    data: Any = {"x": [torch.randn(1 + at, 4) for at in range(6)], "target": torch.arange(6) % 3}
    query = {"x": torch.randn(1, 2, 4), "target": torch.tensor([1])}
    flags: dict[str, Any] = {"optimizer": "sgd", "learning_rate": 0.02, "clip_norm": 0, "steps": 1}
    trained = pergrad.train(model, data, output=run, batch_size=6, **flags)
    # A notebook's files have other names after a restart, which would make this another model.
    assert b"test_functions.py" not in (run / "model.onnx").read_bytes()
    with pytest.raises(pergrad.Error, match="cannot resume"):
        pergrad.train(Summed(4, 3), data, output=run, batch_size=6, resume=True, **flags)
    table = pergrad.score(trained, data, query=query, method="replay", top=6)

    weights = torch.ones(6, requires_grad=True)
    logits = torch.cat([model(it[None]) for it in data["x"]])
    losses = cross_entropy(logits, data["target"], reduction="none")
    steps = torch.autograd.grad((weights * losses).mean(), [*model.parameters()], create_graph=True)
    weight, bias = (it - 0.02 * step for it, step in zip(model.parameters(), steps, strict=True))
    after = cross_entropy(query["x"].sum(1) @ weight.T + bias, query["target"])
    (expected,) = torch.autograd.grad(-after, weights)
    np.testing.assert_allclose(table.sort_values("index")["score"], expected, atol=1e-5)
