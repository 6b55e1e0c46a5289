"""How well `--suspects` finds examples that were spoilt before training."""

import argparse
import json
import random
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import rankdata
from tool import Tool
from torch import Tensor
from workloads import Data, LanguageModel, Workload

# Enough for a classifier to learn nearly every wrong label.
MEMORISING_EPOCHS = 80


def auroc(scores: Any, is_positive: Any) -> float:
    positives, negatives = is_positive.sum(), (~is_positive).sum()
    return float((rankdata(scores)[is_positive].mean() - (positives + 1) / 2) / negatives)


def changed_labels(data: Data, share: float, at_random: bool) -> tuple[Data, Tensor]:
    """A label is changed to any other, or else always to the next."""
    is_changed = torch.randperm(len(data)) < share * len(data)
    shifts = torch.randint_like(data.targets, 1, 10) if at_random else 1
    return Data(data.inputs, (data.targets + is_changed * shifts) % 10), is_changed


def sentences(workload: LanguageModel) -> list[str]:
    return [text for text in workload.corpus[1] if len(text) < 120 and 6 <= len(text.split()) <= 20]


def shuffled(texts: list[str]) -> tuple[list[str], Tensor]:
    """Every tenth text has its words in a random order."""
    words = [text.split() for text in texts]
    shuffler = random.Random(0)
    for text in words[::10]:
        shuffler.shuffle(text)
    return [" ".join(text) for text in words], torch.arange(len(texts)) % 10 == 0


def prepared(workload: Workload, case: str) -> tuple[Path, Path, Any]:
    """The spoilt data and a model trained on it, with each example's loss and whether it is bad."""
    stem = workload.cache / case
    model_path, data_path = Path(f"{stem}{workload.model_suffix}"), f"{stem}{workload.data_suffix}"
    facts = Path(f"{stem}-facts.npz")
    if not facts.exists():
        torch.manual_seed(0)
        if isinstance(workload, LanguageModel):
            texts, is_bad = shuffled(sentences(workload)[:2000])
            data = workload.encode(texts)
            assert len(data) == len(texts), "a text was too long for the model"
        elif case.startswith("random"):
            data, is_bad = changed_labels(workload.splits[0], 0.1, at_random=True)
        else:
            data, is_bad = changed_labels(workload.splits[0], 0.2, at_random=False)
        recipe = workload.recipe
        if case.endswith("memorised"):
            recipe = replace(recipe, epochs=MEMORISING_EPOCHS)
        model = workload.fit(workload.initial(), data, recipe)
        workload.save_model(model, model_path)
        workload.save_data(data, Path(data_path))
        with torch.no_grad():
            batches = torch.arange(len(data)).split(100)
            losses = torch.cat([workload.losses(model, data[rows]) for rows in batches])
        np.savez(facts, loss=(losses / data.counts()).numpy(), is_bad=is_bad.numpy())
    return model_path, Path(data_path), np.load(facts)


def with_distilgpt2(workload: LanguageModel, tool: Tool) -> tuple[list[str | Path], Any]:
    """A model that knows more English than ours, fine-tuned on texts of one to five sentences."""
    supply, lengths = iter(sentences(workload)), random.Random(0).choices(range(1, 6), k=300)
    texts, is_bad = shuffled([". ".join(islice(supply, length)) for length in lengths])
    path, model = workload.cache / "passages.jsonl", workload.cache / "distilgpt2"
    if not model.exists():
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        tool.run("train", "distilbert/distilgpt2", path, "--epochs", "1", "-o", model)
    return [model, path], is_bad.numpy()


def suspects(workload: Workload, tool: Tool, options: argparse.Namespace) -> None:
    cases = ["random", "random-memorised", "systematic", "systematic-memorised"]
    for case in ["shuffled"] if isinstance(workload, LanguageModel) else cases:
        model, data, facts = prepared(workload, case)
        line: list[str | Path] = [model, data, *workload.flags, *options.flags]
        rankings = {flag: tool.own_scores(*line, flag) for flag in ("--suspects", "--self")}
        rankings["loss per token"] = facts["loss"]
        results = [f"{name} {auroc(it, facts['is_bad']):.4f}" for name, it in rankings.items()]
        print(f"{workload.name:4} {case:21} AUROC of {', '.join(results)}", flush=True)
    if isinstance(workload, LanguageModel):
        line, is_bad = with_distilgpt2(workload, tool)
        found = auroc(tool.own_scores(*line, "--suspects"), is_bad)
        print(f"distilgpt2 shuffled        AUROC of --suspects {found:.4f}", flush=True)
