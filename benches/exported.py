"""The workloads as ONNX files, run by `pergrad extract`. `compare.py` runs each case in a process.

python exported.py CASE_AS_JSON PERGRAD
"""

from __future__ import annotations

import json
import math
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from peers import CLIP, Case, Record, torch_problem
from safetensors.numpy import load_file, save_file

# Enough batches for a second or two, against which starting the command is a small correction.
BATCHES = {"mlp": 100, "cnn": 200, "gpt": 8, "resnet18": 3}
WHAT = {"step": "sum", "norms": "norms", "clipped-sum": "clipped-sum"}
REPEATS = 3


def export(case: Case) -> Record:
    """Write the model, which gives logits, and a dataset that repeats the batch."""
    import torch

    model, x, y = torch_problem(case)
    folder = Path(case.folder)
    torch.onnx.export(
        model.cpu().to(memory_format=torch.contiguous_format).eval(),
        (x[:2].cpu(),),
        folder / "model.onnx",
        input_names=["x"],
        dynamic_shapes=({0: "batch"},),
        # The optimiser folds BatchNorm into the convolutions, which changes the parameters.
        optimize=case.workload != "resnet18",
        verbose=False,
    )
    columns, times = {"x": x, "target": y}, 1 + BATCHES[case.workload]
    repeated = {name: np.concatenate([column.cpu()] * times) for name, column in columns.items()}
    save_file(repeated, folder / "dataset.safetensors")
    return {"status": "ok"}


def peak_mib(command: list[str]) -> int:
    """Sampled, as the kernel's own count for a child starts from its parent's."""
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None:
            time.sleep(0.001)
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
            peak = int(found[1]) if found else peak
    return peak >> 10


def measure(case: Case, pergrad: str) -> Record:
    folder, batches = Path(case.folder), BATCHES[case.workload]
    output = folder / "extracted.safetensors"
    # The command sums the loss over positions, where the peers take the mean.
    scale = case.sequence if case.workload == "gpt" else 1

    def command(batches: int) -> list[str]:
        output.unlink(missing_ok=True)
        words = [pergrad, "extract", folder / "model.onnx", folder / "dataset.safetensors"]
        words += ["-o", output, "--what", WHAT[case.task], "--loss", "cross-entropy"]
        words += ["--clip", CLIP * scale] if case.task == "clipped-sum" else []
        words += ["--threads", case.threads] if case.device == "cpu" else []
        words += ["--device", case.device, "--batch-size", case.batch]
        return [*map(str, words), "--limit", str(batches * case.batch)]

    def timed(batches: int) -> float:
        words, start = command(batches), time.perf_counter()
        done = subprocess.run(words, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - start

    first = min(timed(1) for _ in range(REPEATS))
    peak = peak_mib(command(3))
    times = [1e3 * (timed(1 + batches) - first) / batches for _ in range(REPEATS)]
    results = load_file(output)
    if case.task == "norms":
        summary = [float(norm) / scale for norm in results["norm"][-case.batch :]]
    else:
        sums = (values for name, values in results.items() if "/" in name)
        norms = sorted(math.sqrt(np.square(values, dtype=np.float64).sum()) for values in sums)
        summary = [norm / (scale * (1 + batches)) for norm in norms]
    return {
        "status": "ok",
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "first_s": first,
        "peak_mib": peak,
        "summary": summary,
    }


if __name__ == "__main__":
    asked = Case(**json.loads(sys.argv[1]))
    print(json.dumps(export(asked) if asked.task == "export" else measure(asked, sys.argv[2])))
