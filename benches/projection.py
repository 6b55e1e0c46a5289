"""Measure each projection map's accuracy and cost, on any model and data that pergrad reads.

    python benches/projection.py model.onnx train.npz --timed 5000 -- --loss cross-entropy

It needs numpy, safetensors and a release build of pergrad.
Flags after `--` go to `pergrad extract`.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

MAPS = ("hadamard-sketch-2", "kronecker-sketch-1")


def extract(options: argparse.Namespace, output: Path, examples: int, *flags: str) -> float:
    """Returns the processor time of the whole command, on one thread."""
    line = [options.pergrad, "extract", options.model, options.data, "-o", output, *flags]
    line += ["--limit", str(examples), "--device", "cpu", "--threads", "1", *options.flags]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(line, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != 0:
        raise SystemExit(done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cosines(gram: Any) -> Any:
    """Those of every two different examples."""
    norms = np.sqrt(np.diag(gram))
    return (gram / norms / norms[:, None])[np.triu_indices(len(gram), 1)]


def projection_flags(name: str, seed: int = 0) -> list[str]:
    return ["--what", "projection", "--projection-map", name, "--seed", str(seed)]


def print_accuracy(options: argparse.Namespace, output: Path) -> None:
    extract(options, output, options.compared, "--what", "gram")
    exact = cosines(load_file(output)["gram"].astype(np.float64))
    print(f"exact cosines: {np.sqrt(np.mean(exact**2)):.3f} RMS")
    for name in options.maps:
        estimates = []
        for seed in range(options.seeds):
            extract(options, output, options.compared, *projection_flags(name, seed))
            rows = load_file(output)["projection"].astype(np.float64)
            estimates.append(cosines(rows @ rows.T))
        errors = np.sqrt(np.mean((np.array(estimates) - exact) ** 2, axis=1))
        flips = np.mean([a * b < 0 for a, b in combinations(estimates, 2)])
        print(f"{name}: error {errors.mean():.3f} RMS, at worst {errors.max():.3f}", end="; ")
        print(f"{flips:.0%} of signs differ between seeds")


def time_to_write(path: Path) -> float:
    """The processor time that it takes to write this file's bytes again, with nothing computed."""
    contents = path.read_bytes()
    start = time.process_time()
    with path.with_suffix(".copy").open("wb") as copy:
        copy.write(contents)
        os.fsync(copy.fileno())
    return time.process_time() - start


def print_cost(options: argparse.Namespace, output: Path) -> None:
    jobs = {"norms": ["--what", "norms"]} | {name: projection_flags(name) for name in options.maps}
    times: dict[str, list[float]] = {name: [] for name in [*jobs, "writing alone"]}
    for _ in range(options.repeats):
        for name, flags in jobs.items():
            times[name].append(extract(options, output, options.timed, *flags))
        times["writing alone"].append(time_to_write(output))
    for name, seconds in times.items():
        print(f"{name}: {min(seconds):.3f} s, {min(seconds) / min(times['norms']):.2f} of norms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--compared", type=int, default=32, help="examples whose cosines count")
    parser.add_argument("--timed", type=int, default=256, help="examples in a timed run")
    parser.add_argument("--maps", nargs="+", choices=MAPS, default=MAPS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--pergrad", type=Path, default="target/release/pergrad")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:end])
    options.flags = sys.argv[end + 1 :]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "out.safetensors"
        print_accuracy(options, output)
        print_cost(options, output)


if __name__ == "__main__":
    main()
