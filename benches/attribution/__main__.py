"""Measures whether `pergrad score` helps, beside kronfluence. docs/attribution.md has the method.

    python benches/attribution                          # everything
    python benches/attribution queries --on mlp -- --damping 1

Flags after `--` go to `pergrad score`. It needs Linux with GNU time, a release build of pergrad,
torch, transformers, onnx, scipy and kronfluence, and the data that corpora.py names. Models, the
results of retraining and kronfluence's best settings are kept in `--cache`: delete that after
changing a workload.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import datamodel
import kron
import torch
from held_out import Normalised, Pooling, Tanh, Transformer
from replay import replay
from suspects import suspects
from tool import Cost, Tool
from workloads import Cnn, Folders, LanguageModel, Mlp, Workload

MAIN = (Mlp, Cnn, LanguageModel)
HELD_OUT = (Tanh, Pooling, Normalised, Transformer)
WORKLOADS: dict[str, Any] = {kind.name: kind for kind in (*MAIN, *HELD_OUT)}


def queries(workload: Workload, tool: Tool, options: argparse.Namespace) -> None:
    def show(name: str, score: float, cost: Cost) -> None:
        costs = f"{cost.seconds:6.2f} s {cost.mebibytes:5.0f} MiB"
        print(f"{workload.name:4} {name:12} datamodeling score {score:.3f} {costs}", flush=True)

    model, train, queries = workload.files()
    shape = len(workload.splits[1]), len(workload.splits[0])
    line: list[str | Path] = [model, train, "--query", queries, *workload.flags, *options.flags]
    scores, cost = tool.query_scores(shape, *line)
    show("pergrad", datamodel.on_halves(workload, scores), cost)

    peer = kron.tuned(workload)
    peer_cost = peer.cost if options.cached_peer else kron.cost(workload, peer.setting)
    show("kronfluence", peer.best_score, peer_cost)
    print(f"     with {peer.setting}; {peer.heuristic_score:.3f} with its heuristic", flush=True)


EXPERIMENTS = {"queries": queries, "suspects": suspects, "replay": replay}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("experiment", nargs="?", choices=EXPERIMENTS)
    parser.add_argument("--on", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--pergrad", type=Path, default="target/release/pergrad")
    parser.add_argument("--fashion-mnist", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--wordnet", type=Path, default="/usr/share/wordnet")
    parser.add_argument("--cache", type=Path, default="target/attribution")
    parser.add_argument("--cached-peer", action="store_true", help="do not time kronfluence again")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:end], argparse.Namespace(flags=sys.argv[end + 1 :]))

    warnings.simplefilter("ignore", FutureWarning)
    torch.set_num_threads(1)
    folders = Folders(options.fashion_mnist, options.wordnet, options.cache)
    with tempfile.TemporaryDirectory() as folder:
        tool = Tool(options.pergrad.resolve(), Path(folder))
        for experiment in [options.experiment] if options.experiment else EXPERIMENTS:
            for name in options.on:
                EXPERIMENTS[experiment](WORKLOADS[name](folders), tool, options)


if __name__ == "__main__":
    main()
