"""Print pergrad's times beside the fastest peer's.

    python table.py CRITERION_FOLDER PEERS_JSON

The folder is where the `workloads` benchmark wrote, and the file is from `peers.py --json`.
Either may be missing or partial.
"""

import json
import sys
from pathlib import Path

WORKLOADS = ("mlp", "cnn", "gpt")
TASKS = ("step", "norms", "clipped-sum", "grads")


def own_ms(folder: Path, workload: str, task: str) -> float | None:
    path = folder / workload / task / "new" / "estimates.json"
    if not path.exists():
        return None
    return float(json.loads(path.read_text())["median"]["point_estimate"]) / 1e6


def fastest_peer(path: Path, workload: str, task: str) -> tuple[float, str] | None:
    records = json.loads(path.read_text()) if path.exists() else []
    wanted = (workload, task, "ok")
    timed = [r for r in records if (r["workload"], r["task"], r["status"]) == wanted]
    return min(((r["median_ms"], r["peer"]) for r in timed), default=None)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    folder, peers = map(Path, sys.argv[1:])
    print("| workload | task | pergrad, ms | fastest peer, ms | times as fast |")
    print("| --- | --- | ---: | ---: | ---: |")
    for workload in WORKLOADS:
        for task in TASKS:
            own, peer = own_ms(folder, workload, task), fastest_peer(peers, workload, task)
            if own or peer:
                cells = [
                    f"`{workload}`",
                    task,
                    f"{own:.1f}" if own else "-",
                    f"{peer[0]:.1f} ({peer[1]})" if peer else "-",
                    f"{peer[0] / own:.2f}" if own and peer else "-",
                ]
                print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
