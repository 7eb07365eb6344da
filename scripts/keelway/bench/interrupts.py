"""Ctrl-C acts only while a load runs, so it never splits a start from its clean-up."""

import contextlib
import signal
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class _State:
    requested: bool = False
    allowed: bool = False


_state = _State()


def _handle(*_: object) -> None:
    _state.requested = True
    if _state.allowed:
        _state.allowed = False
        raise KeyboardInterrupt


def defer() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, _handle)


def check() -> None:
    if _state.requested:
        raise KeyboardInterrupt


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    try:
        _state.allowed = True
        check()
        yield
    finally:
        _state.allowed = False
