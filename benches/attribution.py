"""Measure whether `pergrad score` helps, on Fashion-MNIST.

    python benches/attribution.py labels      # AUROC for finding changed labels
    python benches/attribution.py datamodel   # linear datamodeling score of query scores

It needs torch, onnx, scipy and safetensors, a release build of pergrad, and the four IDX files.
Flags after `--` go to `pergrad score`.
"""

import argparse
import gzip
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from scipy.stats import rankdata, spearmanr
from torch import Tensor, nn


def read(folder: Path, part: str) -> tuple[Tensor, Tensor]:
    def idx(name: str, header: int) -> Tensor:
        data = gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(data, np.uint8, offset=header))

    return idx("images-idx3", 16).view(-1, 1, 28, 28) / 255, idx("labels-idx1", 8).long()


def train(model: nn.Module, images: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    batches = [b for _ in range(epochs) for b in torch.randperm(len(labels)).split(100)]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


class Tool:
    """Runs pergrad on a model and its training set."""

    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def save(self, model: nn.Module, **datasets: tuple[Tensor, Tensor]) -> None:
        example = (torch.zeros(1, 1, 28, 28),)
        torch.onnx.export(model, example, self.folder / "model.onnx", dynamo=False)
        for name, (images, labels) in datasets.items():
            np.savez(self.folder / name, x=images.numpy(), target=labels.numpy())

    def run(self, command: str, *flags: str) -> Path:
        files = ["model.onnx", "train.npz", "--loss", "cross-entropy", "-o", "out"]
        line = [self.options.pergrad.resolve(), command, *files, *flags]
        subprocess.run(line, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)
        return self.folder / "out"

    def score(self, *flags: str) -> Any:
        path = self.run("score", *flags, *self.options.flags)
        return np.genfromtxt(path, delimiter=",", names=True, dtype=None)


def auroc(scores: Any, is_positive: Any) -> float:
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    return float((rankdata(scores)[is_positive].mean() - (positives + 1) / 2) / negatives)


def labels(tool: Tool, data: Path) -> dict[str, float]:
    """Changes a tenth of the labels, trains a small CNN, and ranks all 60,000 examples."""
    images, truth = read(data, "train")
    changed = torch.randperm(len(truth)) < len(truth) // 10
    given = torch.where(changed, (truth + torch.randint_like(truth, 1, 10)) % 10, truth)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)),
    )
    tool.save(train(model, images, given, epochs=3), train=(images, given))
    plain = load_file(tool.run("extract"))
    ranked = np.sort(tool.score("--self"), order="index")
    scores = {"loss": plain["loss"], "norm": plain["norm"], "self-influence": ranked["score"]}
    return {name: auroc(values, changed.numpy()) for name, values in scores.items()}


def datamodel(tool: Tool, data: Path) -> dict[str, float]:
    """Predicts 200 queries' margins after training an MLP on random halves of 2,000 examples."""
    images, given = (tensor[:2000] for tensor in read(data, "train"))
    queries, answers = (tensor[:200] for tensor in read(data, "t10k"))

    def trained_on(subset: Tensor) -> nn.Module:
        model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
        return train(model, images[subset], given[subset], epochs=20)

    def margins(model: nn.Module) -> Tensor:
        logits, is_answer = model(queries).detach(), F.one_hot(answers, 10).bool()
        return logits[is_answer] - logits.masked_fill(is_answer, -torch.inf).logsumexp(1)

    everything = torch.ones(len(given), dtype=torch.bool)
    tool.save(trained_on(everything), train=(images, given), queries=(queries, answers))
    subsets = torch.stack([torch.randperm(len(given)) < len(given) // 2 for _ in range(100)])
    # The mean of three runs, as the starting weights alone move a margin.
    actual = torch.stack([sum(margins(trained_on(s)) for _ in range(3)) / 3 for s in subsets])

    results = {}
    for method in ("preconditioned", "dot", "cosine"):
        rows = tool.score("--query", "queries.npz", "--top", str(len(given)), "--method", method)
        scores = np.zeros((len(given), len(answers)))
        scores[rows["index"], rows["query"]] = rows["score"]
        pairs = zip((subsets.numpy() @ scores).T, actual.numpy().T, strict=True)
        results[method] = float(np.mean([spearmanr(a, b).statistic for a, b in pairs]))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=["labels", "datamodel"])
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--pergrad", type=Path, default="target/release/pergrad")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        experiment = {"labels": labels, "datamodel": datamodel}[options.experiment]
        for name, value in experiment(Tool(options, Path(folder)), options.data).items():
            print(f"{name}: {value:.3f}")


if __name__ == "__main__":
    main()
