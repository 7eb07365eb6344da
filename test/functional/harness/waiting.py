"""Waiting on a condition instead of on the clock."""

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
