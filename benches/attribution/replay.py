"""Whether `--method replay` predicts a run of `pergrad train` without a hundredth of its data.

PyTorch does the retraining, in the same order and with those examples' weights at 0.
"""

import argparse
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datamodel
import numpy as np
import torch
from tool import Tool
from torch import Tensor, nn
from workloads import Data, Workload

SUBSETS = 30
QUERIES = 8
EPOCHS = 3


@dataclass(frozen=True)
class Run:
    """`pergrad train` on a workload's first `examples`, with its defaults for all else."""

    name: str
    examples: int
    learning_rate: float
    batch_size: int = 8
    root_epsilon: float = 0.0
    has_gelu: bool = False

    def flags(self) -> list[str]:
        return [
            "--in-order",
            f"--learning-rate={self.learning_rate}",
            f"--batch-size={self.batch_size}",
            f"--adam-root-epsilon={self.root_epsilon}",
        ]

    def initial(self, workload: Workload) -> nn.Module:
        torch.manual_seed(0)
        model = workload.initial()
        if not self.has_gelu:
            return model
        layers = model.children()
        return nn.Sequential(*(nn.GELU() if isinstance(it, nn.ReLU) else it for it in layers))

    def fit(self, workload: Workload, model: nn.Module, data: Data, weights: Tensor) -> nn.Module:
        """PyTorch's own Adam has no epsilon under its root."""
        parameters = list(model.parameters())
        value = nn.utils.parameters_to_vector(parameters).detach()
        nn.utils.vector_to_parameters(value, parameters)
        first, second = torch.zeros_like(value), torch.zeros_like(value)
        batches = EPOCHS * torch.arange(len(data)).split(self.batch_size)
        for step, rows in enumerate(batches, start=1):
            batch = data[rows]
            loss = (weights[rows] * workload.losses(model, batch)).sum() / batch.counts().sum()
            gradient = torch.cat([it.flatten() for it in torch.autograd.grad(loss, parameters)])
            gradient *= (1 / (gradient.norm() + 1e-6)).clamp(max=1)
            first.lerp_(gradient, 0.1)
            second.lerp_(gradient.square_(), 0.001)
            root = (second / (1 - 0.999**step)).add_(self.root_epsilon).sqrt_().add_(1e-8)
            rate = self.learning_rate * (1 - (step - 1) / len(batches))
            value.addcdiv_(first, root, value=-rate / (1 - 0.9**step))
        return model.eval()


CLASSIFIER_RUNS = [
    Run("defaults", 3000, 1e-3),
    Run("smooth", 3000, 1e-3, batch_size=100, root_epsilon=1e-6, has_gelu=True),
]
RUNS = {
    "mlp": CLASSIFIER_RUNS,
    "cnn": CLASSIFIER_RUNS,
    "lm": [Run("defaults", 400, 5e-5), Run("smooth", 400, 5e-4, batch_size=32, root_epsilon=1e-6)],
}


def retrained(workload: Workload, run: Run, data: Data, queries: Data) -> tuple[Any, Any]:
    """Who was kept, `[subsets, examples]`, and the losses that gave, `[subsets, queries]`."""
    path = workload.cache / f"replay-{run.name}.npz"
    if not path.exists():
        random = np.random.default_rng(0)
        kept = np.stack([random.permutation(len(data)) >= len(data) // 100 for _ in range(SUBSETS)])
        initial, losses = run.initial(workload), []
        for weights in torch.tensor(kept):
            model = run.fit(workload, copy.deepcopy(initial), data, weights)
            losses.append(workload.losses(model, queries).detach().numpy())
        np.savez(path, kept=kept, losses=losses)
    saved = np.load(path)
    return saved["kept"], saved["losses"]


def replay(workload: Workload, tool: Tool, options: argparse.Namespace) -> None:
    def saved(name: str, data: Data) -> Path:
        path = tool.folder / f"{name}{workload.data_suffix}"
        workload.save_data(data, path)
        return path

    for run in RUNS.get(workload.name, []):
        data, queries = workload.splits[0][: run.examples], workload.splits[1][:QUERIES]
        start = tool.folder / f"start-{workload.name}{workload.model_suffix}"
        workload.save_model(run.initial(workload), start)
        train, result = saved("train", data), tool.folder / "run"
        training = tool.run("train", start, train, *workload.flags, *run.flags(), "-o", result)

        line: list[str | Path] = [result, train, "--method", "replay", *options.flags, "--query"]
        _, one = tool.query_scores((1, len(data)), *line, saved("query", queries[:1]))
        scores, many = tool.query_scores((QUERIES, len(data)), *line, saved("queries", queries))
        kept, losses = retrained(workload, run, data, queries)
        score = datamodel.correlations(scores, kept, -losses).mean()
        loss = losses.mean(0).sum() / int(queries.counts().sum())
        print(
            f"{workload.name:4} replay, {run.name:8} datamodeling score {score:.3f}, "
            f"queries' loss {loss:.2f}; training {training.seconds:.2f} s, "
            f"one query {one.seconds / training.seconds:.1f}x in {one.mebibytes:.0f} MiB, "
            f"each of {QUERIES} {many.seconds / QUERIES / training.seconds:.1f}x",
            flush=True,
        )
