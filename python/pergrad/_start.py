"""The export that a module's training run starts from, which a replay or a resumption needs."""

import hashlib
import shutil
from pathlib import Path

DIGITS = 16


def keep(export: Path, output: Path) -> Path:
    """Moves the export's folder beside the output, and returns its new path.

    It is named after its contents, as an earlier run keeps its own until it has been replaced.
    """
    digest = hashlib.sha256()
    for path in sorted(export.iterdir()):
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    start = Path(f"{output}.start", digest.hexdigest()[:DIGITS])
    start.mkdir(parents=True, exist_ok=True)
    for path in export.iterdir():
        shutil.move(path, start / path.name)
    return start


def remove_others(start: Path) -> None:
    for other in start.parent.glob("[0-9a-f]" * DIGITS):
        if other != start:
            shutil.rmtree(other)
