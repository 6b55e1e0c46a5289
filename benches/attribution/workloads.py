"""The three main models, their data, and how PyTorch trains them."""

import copy
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import corpora
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

IGNORED = -100


@dataclass(frozen=True)
class Folders:
    fashion_mnist: Path
    wordnet: Path
    cache: Path


@dataclass(frozen=True)
class Recipe:
    """Adam, or SGD with momentum and weight decay, at a rate that falls linearly to 0."""

    epochs: int
    batch_size: int
    learning_rate: float
    is_sgd: bool = False

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        if self.is_sgd:
            return torch.optim.SGD(model.parameters(), momentum=0.9, weight_decay=1e-3, fused=True)
        return torch.optim.Adam(model.parameters(), fused=True)


@dataclass(frozen=True)
class Data:
    """Images and labels; or tokens padded on the right, and the next token or `IGNORED`."""

    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: Any) -> "Data":
        return Data(self.inputs[rows], self.targets[rows])

    def counts(self) -> Tensor:
        """How many terms each example's loss has."""
        return (self.targets != IGNORED).view(len(self), -1).sum(1)

    def trimmed(self) -> "Data":
        """Without the padding that all of the texts have."""
        return self if self.targets.ndim == 1 else self[:, : int(self.counts().max())]


class Workload(ABC):
    name: str
    recipe: Recipe
    # How many runs are averaged for each subset, as a seed alone moves the measurement.
    repeats: int
    # What pergrad needs besides the files.
    flags: tuple[str, ...] = ()
    model_suffix = ""
    data_suffix: str

    def __init__(self, folders: Folders) -> None:
        self.folders = folders
        self.cache = folders.cache / self.name
        self.cache.mkdir(parents=True, exist_ok=True)

    @abstractmethod
    def read(self) -> tuple[Data, Data]:
        """The training set and the queries, from their source."""

    @abstractmethod
    def initial(self) -> nn.Module:
        """A model as training finds it."""

    @abstractmethod
    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def save_model(self, model: nn.Module, path: Path) -> None: ...

    @abstractmethod
    def save_data(self, data: Data, path: Path) -> None: ...

    def losses(self, model: nn.Module, data: Data) -> Tensor:
        """Each example's loss, which for a text is the sum over its tokens."""
        data = data.trimmed()
        logits = self.logits(model, data.inputs).flatten(0, -2)
        terms = F.cross_entropy(logits, data.targets.flatten(), reduction="none")
        return terms.view(len(data), -1).sum(1)

    def measure(self, model: nn.Module, data: Data) -> Tensor:
        """What the datamodeling score predicts. It falls as an example's loss rises."""
        return -self.losses(model, data)

    def fit(self, model: nn.Module, data: Data, recipe: Recipe) -> nn.Module:
        orders = [torch.randperm(len(data)) for _ in range(recipe.epochs)]
        batches = [rows for order in orders for rows in order.split(recipe.batch_size)]
        return self.fit_batches(model, data, batches, recipe)

    def fit_batches(
        self, model: nn.Module, data: Data, batches: list[Tensor], recipe: Recipe
    ) -> nn.Module:
        optimizer = recipe.optimizer(model)
        for step, rows in enumerate(batches):
            batch = data[rows]
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * (1 - step / len(batches))
            optimizer.zero_grad()
            (self.losses(model, batch).sum() / batch.counts().sum()).backward()
            optimizer.step()
        return model.eval()

    def trained_on(self, data: Data, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return self.fit(self.initial(), data, self.recipe)

    @cached_property
    def splits(self) -> tuple[Data, Data]:
        """The training set and the queries."""
        path = self.cache / "splits.pt"
        if not path.exists():
            torch.save([(it.inputs.clone(), it.targets.clone()) for it in self.read()], path)
        train, queries = torch.load(path)
        return Data(*train), Data(*queries)

    def trained(self) -> nn.Module:
        """The model that both tools score, trained on the whole training set."""
        path = self.cache / "trained.pt"
        if not path.exists():
            torch.save(self.trained_on(self.splits[0], seed=0).state_dict(), path)
        model = self.initial()
        model.load_state_dict(torch.load(path))
        return model.eval()

    def files(self) -> tuple[Path, Path, Path]:
        """That model, the training set and the queries, as pergrad reads them."""
        model = self.cache / f"model{self.model_suffix}"
        train, queries = (self.cache / f"{it}{self.data_suffix}" for it in ("train", "queries"))
        if not queries.exists():
            self.save_model(self.trained(), model)
            self.save_data(self.splits[0], train)
            self.save_data(self.splits[1], queries)
        return model, train, queries


class Classifier(Workload):
    """Trained from random weights on the first images of Fashion-MNIST."""

    examples: int
    repeats = 2
    flags = ("--loss", "cross-entropy")
    model_suffix = ".onnx"
    data_suffix = ".npz"

    def images(self, part: str) -> Data:
        return Data(*corpora.fashion_mnist(self.folders.fashion_mnist, part))

    def read(self) -> tuple[Data, Data]:
        return self.images("train")[: self.examples], self.images("t10k")[:200]

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs)

    def measure(self, model: nn.Module, data: Data) -> Tensor:
        """The label's log odds. Its gradient is parallel to the loss's, so scores rank alike."""
        logits = model(data.inputs)
        is_label = F.one_hot(data.targets, logits.shape[1]).bool()
        return logits[is_label] - logits.masked_fill(is_label, -torch.inf).logsumexp(1)

    def save_model(self, model: nn.Module, path: Path) -> None:
        torch.onnx.export(model, (self.splits[0].inputs[:1],), path, dynamo=False)

    def save_data(self, data: Data, path: Path) -> None:
        np.savez(path, x=data.inputs.numpy(), target=data.targets.numpy())


class Mlp(Classifier):
    name = "mlp"
    examples = 5000
    recipe = Recipe(epochs=15, batch_size=100, learning_rate=3e-3)

    def initial(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Flatten(), nn.Linear(784, 128), nn.ReLU()),
            *(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)),
        )


class Cnn(Classifier):
    name = "cnn"
    examples = 3000
    recipe = Recipe(epochs=12, batch_size=50, learning_rate=3e-3)

    def initial(self) -> nn.Module:
        return nn.Sequential(
            *(nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(32 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10)),
        )


class LanguageModel(Workload):
    """A Llama, pretrained here on WordNet's definitions and fine-tuned on its examples of usage."""

    name = "lm"
    recipe = Recipe(epochs=3, batch_size=16, learning_rate=1e-3)
    repeats = 1
    data_suffix = ".jsonl"
    VOCABULARY = 2048
    POSITIONS = 64
    END = "<|end|>"

    @cached_property
    def corpus(self) -> tuple[list[str], list[str]]:
        return corpora.wordnet(self.folders.wordnet)

    @cached_property
    def tokenizer(self) -> Any:
        from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

        path = self.cache / "tokenizer.json"
        if not path.exists():
            new = ByteLevelBPETokenizer()
            new.train_from_iterator(
                self.corpus[0], self.VOCABULARY, show_progress=False, special_tokens=[self.END]
            )
            new.post_processor = processors.TemplateProcessing(
                single=f"{self.END} $A {self.END}", special_tokens=[(self.END, 0)]
            )
            new.save(str(path))
        return Tokenizer.from_file(str(path))

    def encode(self, texts: list[str]) -> Data:
        """The texts that fit the model."""
        rows = [encoding.ids for encoding in self.tokenizer.encode_batch(texts)]
        rows = [row for row in rows if len(row) <= self.POSITIONS]
        ids = torch.tensor([row + [IGNORED] * (self.POSITIONS - len(row)) for row in rows])
        return Data(ids[:, :-1].clamp(min=0), ids[:, 1:])

    def read(self) -> tuple[Data, Data]:
        usages = self.encode(self.corpus[1][:5000])
        usages = usages[(usages.counts() >= 10) & (usages.counts() <= 28)]
        return usages[:1000], usages[1000:1100]

    @cached_property
    def pretrained(self) -> nn.Module:
        from transformers import LlamaConfig, LlamaForCausalLM

        path = self.cache / "pretrained"
        if not path.exists():
            config = LlamaConfig(
                vocab_size=self.VOCABULARY,
                hidden_size=64,
                intermediate_size=192,
                num_hidden_layers=2,
                num_attention_heads=4,
                max_position_embeddings=self.POSITIONS,
                tie_word_embeddings=True,
                bos_token_id=0,
                eos_token_id=0,
            )
            torch.manual_seed(0)
            definitions = self.encode(self.corpus[0])
            # Texts of one length go together, so that no time goes on padding.
            recipe = Recipe(epochs=1, batch_size=32, learning_rate=4e-3)
            groups = definitions.counts().argsort(stable=True).split(recipe.batch_size)
            batches = [groups[index] for index in torch.randperm(len(groups))]
            model = self.fit_batches(LlamaForCausalLM(config), definitions, batches, recipe)
            self.save_model(model, path)
        return LlamaForCausalLM.from_pretrained(path)

    def initial(self) -> nn.Module:
        return copy.deepcopy(self.pretrained)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs, use_cache=False).logits

    def save_model(self, model: Any, path: Path) -> None:
        model.save_pretrained(path)
        self.tokenizer.save(str(path / "tokenizer.json"))

    def save_data(self, data: Data, path: Path) -> None:
        texts = [self.tokenizer.decode(row[row != IGNORED].tolist()) for row in data.targets]
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
