"""kronfluence's EK-FAC on a workload: every layer that it supports, at its best settings."""

import json
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import datamodel
import torch
from tool import Cost
from torch import Tensor, nn
from workloads import IGNORED, Data, Folders, Mlp, Workload

BATCH_SIZES = (32, 128, 512)
# Of the datamodeling score, for which one more damping is tried.
LEAST_GAIN = 0.001


@dataclass(frozen=True)
class Setting:
    # The Fisher matrix of the data's labels, or else of labels drawn from the model.
    empirical: bool = False
    # None is its heuristic: a tenth of each layer's mean eigenvalue.
    damping: float | None = None
    batch_size: int = 128


class Rows(torch.utils.data.Dataset):
    """Hands over whole batches, and texts in order of length, so that little goes on padding."""

    def __init__(self, data: Data) -> None:
        self.order = data.counts().argsort(stable=True)
        self.data = data[self.order]

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, row: int) -> tuple[Data, int]:
        return self.data, row

    @staticmethod
    def collate(items: list[tuple[Data, int]]) -> tuple[Tensor, Tensor]:
        data = items[0][0]
        batch = data[[row for _, row in items]].trimmed()
        return batch.inputs, batch.targets


class Analysis:
    def __init__(
        self, workload: Workload, model: nn.Module, splits: tuple[Data, Data], folder: str
    ) -> None:
        from kronfluence import Analyzer, Task, prepare_model
        from kronfluence.utils.dataset import DataLoaderKwargs

        class Loss(Task):
            def compute_train_loss(
                self, batch: Any, model: nn.Module, sample: bool = False
            ) -> Tensor:
                inputs, targets = batch
                logits = workload.logits(model, inputs).flatten(0, -2)
                targets = targets.flatten()
                if sample:
                    # One uniform number for each row: torch.multinomial draws one for each class.
                    below = logits.detach().softmax(1).cumsum(1)[:, :-1]
                    drawn = torch.searchsorted(below.contiguous(), torch.rand(len(logits), 1))
                    targets = drawn[:, 0].masked_fill(targets == IGNORED, IGNORED)
                return nn.functional.cross_entropy(logits, targets, reduction="sum")

            def compute_measurement(self, batch: Any, model: nn.Module) -> Tensor:
                return self.compute_train_loss(batch, model)

            def get_attention_mask(self, batch: Any) -> Tensor | None:
                return (batch[1] != IGNORED).long() if batch[1].ndim == 2 else None

        self.train, self.queries = map(Rows, splits)
        task = Loss()
        model = prepare_model(model, task)
        self.analyzer = Analyzer("it", model, task, cpu=True, disable_tqdm=True, output_dir=folder)
        self.analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=Rows.collate))

    def fit(self, setting: Setting) -> None:
        from kronfluence import FactorArguments

        torch.manual_seed(0)
        self.analyzer.fit_all_factors(
            "factors",
            self.train,
            per_device_batch_size=setting.batch_size,
            factor_args=FactorArguments(use_empirical_fisher=setting.empirical),
            overwrite_output_dir=True,
        )

    def scores(self, setting: Setting) -> Any:
        from kronfluence import ScoreArguments

        self.analyzer.compute_pairwise_scores(
            "scores",
            "factors",
            self.queries,
            self.train,
            per_device_query_batch_size=len(self.queries),
            per_device_train_batch_size=setting.batch_size,
            score_args=ScoreArguments(damping_factor=setting.damping),
            overwrite_output_dir=True,
        )
        scores = self.analyzer.load_pairwise_scores("scores")["all_modules"]
        return scores[self.queries.order.argsort()][:, self.train.order.argsort()].numpy()


def resident_mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def cost_here(kind: type[Workload], folders: Folders, setting: Setting) -> Cost:
    """What fitting and scoring add to a process that has its libraries, model and data loaded."""
    torch.set_num_threads(1)
    workload = kind(folders)
    with tempfile.TemporaryDirectory() as folder:
        # Some of PyTorch is imported on first use, which is start-up too.
        tiny = Data(torch.ones(2, 2), torch.arange(2))
        warm_up = Analysis(Mlp(folders), nn.Sequential(nn.Linear(2, 2)), (tiny, tiny), folder)
        warm_up.fit(setting)
        warm_up.scores(setting)

        analysis = Analysis(workload, workload.trained(), workload.splits, folder)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        memory, start = resident_mebibytes("VmRSS"), time.process_time()
        analysis.fit(setting)
        analysis.scores(setting)
        return Cost(time.process_time() - start, resident_mebibytes("VmHWM") - memory)


def cost(workload: Workload, setting: Setting) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(cost_here, type(workload), workload.folders, setting).result()


@dataclass(frozen=True)
class Tuned:
    """Its datamodeling score by default and at best, and its cost at the best batch size."""

    heuristic_score: float
    best_score: float
    setting: Setting
    cost: Cost


def tune(workload: Workload) -> Tuned:
    scores: dict[Setting, float] = {}

    def score(setting: Setting) -> float:
        if setting not in scores:
            scores[setting] = datamodel.on_halves(workload, analysis.scores(setting))
            print(f"{workload.name}: {setting}: {scores[setting]:.3f}", flush=True)
        return scores[setting]

    def score_at(empirical: bool, half_decades: int) -> float:
        return score(Setting(empirical, float(f"{10 ** (half_decades / 2):.1g}")))

    with tempfile.TemporaryDirectory() as folder:
        analysis = Analysis(workload, workload.trained(), workload.splits, folder)
        level = -7
        for empirical in (False, True):
            analysis.fit(Setting(empirical))
            score(Setting(empirical))
            # The score has one peak in the damping, so climbing finds it.
            for step in (1, -1):
                while score_at(empirical, level + step) > score_at(empirical, level) + LEAST_GAIN:
                    level += step
    best = max(scores, key=lambda setting: scores[setting])
    costs = {}
    for setting in (replace(best, batch_size=size) for size in BATCH_SIZES):
        costs[setting] = cost(workload, setting)
        print(f"{workload.name}: {setting}: {costs[setting]}", flush=True)
    # Timings differ by a tenth from run to run, and memory does not.
    least_time = min(it.seconds for it in costs.values())
    fast = [setting for setting in costs if costs[setting].seconds <= 1.1 * least_time]
    chosen = min(fast, key=lambda setting: costs[setting].mebibytes)
    return Tuned(scores[Setting()], scores[best], chosen, costs[chosen])


def tuned(workload: Workload) -> Tuned:
    path = workload.cache / "kronfluence.json"
    if not path.exists():
        path.write_text(json.dumps(asdict(tune(workload))))
    saved = json.loads(path.read_text())
    return Tuned(**saved | {"setting": Setting(**saved["setting"]), "cost": Cost(**saved["cost"])})
