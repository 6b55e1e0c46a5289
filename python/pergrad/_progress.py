"""One line of progress on standard error."""

import shutil
import sys
import time

BAR_WIDTH = 24
# Seconds between lines, where a line cannot be drawn over.
LOG_INTERVAL = 10


class Progress:
    def __init__(self) -> None:
        self._is_notebook = "ipykernel" in sys.modules
        self._is_live = self._is_notebook or (sys.stderr is not None and sys.stderr.isatty())
        self._width = 0
        self._logged: float | None = None

    def say(self, text: str) -> None:
        """Shows what is being done, until the next thing is."""
        if self._is_live:
            self._draw(text)

    def count(self, done: int, total: int, note: str) -> None:
        figures = f"{done:,}/{total:,}" + (f", {note}" if note else "")
        if self._is_live:
            filled = BAR_WIDTH * done // max(total, 1)
            self._draw(f"[{'#' * filled:-<{BAR_WIDTH}}] {figures}")
        elif self._logged is None:
            self._logged = time.monotonic()
        elif time.monotonic() - self._logged > LOG_INTERVAL:
            print(figures, file=sys.stderr, flush=True)
            self._logged = time.monotonic()

    def clear(self) -> None:
        if self._width:
            self._draw("")
            print("\r", end="", file=sys.stderr, flush=True)

    def _draw(self, text: str) -> None:
        text = text.partition("\n")[0]
        if not self._is_notebook:
            # A line that wraps cannot be drawn over.
            text = text[: shutil.get_terminal_size().columns - 1]
        print("\r" + text.ljust(self._width), end="", file=sys.stderr, flush=True)
        self._width = len(text)
