"""Waiting on a condition instead of on the clock."""

import contextlib
import os
import signal
import time


def wait_until(condition, timeout=30, what="the condition"):
    """Returns the first true value of `condition()`, or fails the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s in vain for {what}")
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value


@contextlib.contextmanager
def frozen(process):
    """Stops a child process, and enters the block once it has stopped."""
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(process.pid, os.WUNTRACED)
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def shortest(seconds):
    """How soon a timer of this length may fire by our clock: DPDK only estimates the TSC's rate."""
    return seconds * 0.99
