"""Time a language model's per-example gradient norms in `pergrad extract` and in PyTorch.

    cargo build --release && python benches/pretrained.py --threads 2

Both get the same texts, all of one length, and the same f32 weights, and their norms must agree.
PyTorch runs a loop over examples, and `vmap(grad)` at each batch size; the fastest counts. Its time
is that of the gradients alone, after a warm-up, with the allocator tuned for speed. pergrad's
is that of the whole process, which also loads the model, tokenises, compiles and writes its output.
Time on idle cores. Needs Linux.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

# Keep freed memory and use huge pages, or page faults dominate PyTorch's times.
ALLOCATOR = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=68719476736"
TOLERANCE = 1e-3
WORDS = "the a ferry soup piano captain lemon rain left played cold warm at with and before".split()


@dataclass
class Timing:
    wall: float
    cpu: float
    norms: list[float]


def in_own_process(function: Callable[..., Any], *arguments: object) -> Any:
    """A new process reads the allocator's settings, and its memory is not counted as pergrad's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def make_texts(arguments: argparse.Namespace) -> list[str]:
    from transformers import AutoTokenizer

    tokenizer, tokens = AutoTokenizer.from_pretrained(arguments.model), arguments.tokens
    generator = random.Random(0)
    texts: list[str] = []
    while len(texts) < arguments.examples:
        words = " ".join(generator.choices(WORDS, k=tokens))
        text = tokenizer.decode(tokenizer(words)["input_ids"][:tokens], skip_special_tokens=True)
        if len(tokenizer(text)["input_ids"]) == tokens:
            texts.append(text)
    return texts


def time_pytorch(arguments: argparse.Namespace, texts: list[str]) -> dict[str, Timing]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(arguments.threads)
    ids = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(texts)["input_ids"])

    def load(attention: str) -> Any:
        options = {"dtype": torch.float32, "attn_implementation": attention}
        return AutoModelForCausalLM.from_pretrained(arguments.model, **options).eval()

    def loss(logits: Any, row: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits[0, :-1], row[1:], reduction="sum")

    def norms(gradients: Any) -> Any:
        # Rows first, because a single f32 sum over a whole embedding loses digits.
        parts = [torch.linalg.vector_norm(part, dim=-1).flatten() for part in gradients]
        return torch.linalg.vector_norm(torch.cat(parts).double())

    def loop(model: Any, batch: Any) -> Any:
        losses = (loss(model(row[None], use_cache=False).logits, row) for row in batch)
        parameters = list(model.parameters())
        return torch.stack([norms(torch.autograd.grad(one, parameters)) for one in losses])

    def vectorised(model: Any, batch: Any) -> Any:
        def of(weights: Any, row: Any) -> Any:
            output = torch.func.functional_call(model, weights, row[None], {"use_cache": False})
            return loss(output.logits, row)

        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        return torch.func.vmap(lambda row: norms(torch.func.grad(of)(weights, row).values()))(batch)

    def timed(run: Callable[[Any], Any], size: int) -> Timing:
        run(ids[:size])
        wall, cpu = time.perf_counter(), time.process_time()
        values = torch.cat([run(batch) for batch in ids.split(size)]).tolist()
        return Timing(time.perf_counter() - wall, time.process_time() - cpu, values)

    timings = {"PyTorch loop": timed(partial(loop, load("sdpa")), 1)}
    # The fused attention has no batching rule.
    eager = partial(vectorised, load("eager"))
    return timings | {f"PyTorch vmap of {size}": timed(eager, size) for size in arguments.vmap}


def time_pergrad(arguments: argparse.Namespace, texts: list[str]) -> tuple[Timing, int]:
    """Also returns the peak resident memory in bytes."""
    from safetensors.numpy import load_file

    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "texts.jsonl"), Path(folder, "out.safetensors")
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        command = [arguments.pergrad, "extract", arguments.model, data, "-o", out]
        command += ["--device", "cpu", "--memory", arguments.memory]
        start = time.perf_counter()
        child = subprocess.Popen([*command, "--threads", str(arguments.threads)])
        _, status, usage = os.wait4(child.pid, 0)
        wall = time.perf_counter() - start
        if status != 0:
            sys.exit("pergrad failed")
        norms = load_file(out)["norm"].tolist()
    return Timing(wall, usage.ru_utime + usage.ru_stime, norms), usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--examples", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--memory", default="2G")
    parser.add_argument("--vmap", type=int, nargs="*", default=[2, 8], help="batch sizes")
    parser.add_argument("--pergrad", default=Path(__file__).parents[1] / "target/release/pergrad")
    arguments = parser.parse_args()

    # Any download happens here, and nothing that is timed waits for the network.
    subprocess.run([arguments.pergrad, "inspect", arguments.model], check=True, capture_output=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    texts = in_own_process(make_texts, arguments)
    ours, peak = time_pergrad(arguments, texts)
    os.environ.setdefault("GLIBC_TUNABLES", ALLOCATOR)
    peers = in_own_process(time_pytorch, arguments, texts)

    print(f"{'':20} {'examples/s':>10} {'CPU s':>8} {'worst error':>12}")
    errors = []
    for name, timing in {"pergrad": ours, **peers}.items():
        pairs = zip(timing.norms, peers["PyTorch loop"].norms, strict=True)
        errors += (own := [abs(norm / expected - 1) for norm, expected in pairs])
        print(f"{name:20} {len(texts) / timing.wall:10.2f} {timing.cpu:8.1f} {max(own):12.1e}")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit("the norms disagree")
    wall = min(timing.wall for timing in peers.values()) / ours.wall
    cpu = min(timing.cpu for timing in peers.values()) / ours.cpu
    print(f"pergrad is {wall:.2f} times as fast as the fastest peer ({cpu:.2f} by CPU time)")
    print(f"pergrad's peak memory is {peak / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
