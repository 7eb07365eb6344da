"""A bar on a terminal, under one line for each finished point."""

import shutil
import sys
import time

BAR_WIDTH = 20
CLEAR_LINE = "\r\x1b[K"


class Progress:
    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._done = 0
        self._start = time.monotonic()
        self._visible = sys.stderr.isatty()

    def advance(self) -> None:
        self._done += 1

    def show(self, text: str) -> None:
        if not self._visible:
            return
        share = min(self._done / self._total, 1)
        bar = ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, "-")
        left = ""
        if share:
            minutes, seconds = divmod(round((time.monotonic() - self._start) * (1 / share - 1)), 60)
            left = f" {minutes}:{seconds:02} left"
        line = f"[{bar}] {share:4.0%}{left}  {text}"[: shutil.get_terminal_size().columns - 1]
        print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._visible:
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        self.clear()
        print(text, flush=True)
