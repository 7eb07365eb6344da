"""The full screen of `keelway top`. Names go in as Text, so markup in them has no effect."""

import contextlib
import os
import select
import sys
import termios
import tty
from collections.abc import Iterator
from typing import Any

from rich.columns import Columns
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from . import top
from .client import Json
from .text import printable

BAR_WIDTH = 20


def is_possible() -> bool:
    return not Console().is_dumb_terminal


def _core(core: Json) -> Any:
    percent = core["busy_percent"]
    bar = ("|" * round(BAR_WIDTH * percent / 100)).ljust(BAR_WIDTH)
    colour = "red" if percent >= 90 else "yellow" if percent >= 70 else "green"
    return Text.assemble(f"core {core['core']:<3} [", (bar, colour), f"] {percent:3.0f}%")


def _screen(console: Any, report: Json | str) -> Any:
    if isinstance(report, str):
        return Group(Text(printable(report), "yellow"), Text("q quits", "dim"))
    head = Group(
        Text(top.summary(report), "bold"),
        Columns(map(_core, report["cores"]), padding=(0, 3)),
        Text(),
    )
    table = Table(
        box=None, header_style="reverse", padding=(0, 0, 0, 1), pad_edge=False, expand=True
    )
    table.add_column(top.HEADINGS[0], no_wrap=True, ratio=1, width=10)
    for heading in top.HEADINGS[1:]:
        table.add_column(heading, justify="right", no_wrap=True)
    rows = top.rows(report)
    room = max(console.height - len(console.render_lines(head)) - 2, 1)
    for row in rows[:room]:
        table.add_row(*map(Text, row), style=None if row[-1] == "0" else "red")
    more = f"{len(rows) - room} quieter disks do not fit.  " if len(rows) > room else ""
    return Group(head, table, Text(f"{more}q quits", "dim"))


@contextlib.contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Gives the descriptors on which single keys arrive."""
    if not sys.stdin.isatty():
        yield []
        return
    saved = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield [sys.stdin.fileno()]
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, saved)


def show(reports: Iterator[Json | str], interval_s: float) -> None:
    console = Console()
    with _keyboard() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        live.update(_screen(console, "Measuring..."), refresh=True)
        while True:
            pressed = select.select(keys, [], [], interval_s)[0]
            if pressed and os.read(pressed[0], 64)[:1] in (b"q", b"Q", b""):
                return
            live.update(_screen(console, next(reports)), refresh=True)
