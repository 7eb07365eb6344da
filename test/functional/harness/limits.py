"""What the tests of limits share: bulk calls, a process's figures, and ways to starve it."""

import contextlib
import json
import mmap
import re
import resource
import select
import socket
from pathlib import Path

from .paths import BUILD
from .waiting import wait_until

BATCH_CALLS = 1000


def allow_open_files(count):
    """For this process. A target raises its own limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    assert hard >= count, f"this test needs a hard limit of {count} open files"
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def call_all(target, method, each_params):
    """Makes the calls in batches. All must succeed."""
    calls = [{"id": 1, "method": method, "params": params} for params in each_params]
    with socket.socket(socket.AF_UNIX) as wire, wire.makefile("rb") as lines:
        wire.connect(target.socket_path)
        for start in range(0, len(calls), BATCH_CALLS):
            wire.sendall(json.dumps(calls[start : start + BATCH_CALLS]).encode())
            errors = [reply for reply in json.loads(lines.readline()) if "error" in reply]
            assert not errors, errors[0]


def is_cut_off(sock):
    """Whether the target has closed it, whatever is still unread."""
    poller = select.poll()
    poller.register(sock, select.POLLRDHUP)
    return bool(poller.poll(0))


def memory(target, figure="RssAnon"):
    """In bytes."""
    status = Path(f"/proc/{target.pid}/status").read_text()
    return int(re.search(rf"{figure}:\s+(\d+) kB", status)[1]) * 1024


def check_no_spin(target):
    """Each thread is seen asleep. One that spins never is, however busy the machine."""
    awake = set(Path(f"/proc/{target.pid}/task").iterdir())

    def have_all_slept():
        for task in list(awake):
            with contextlib.suppress(OSError):
                if "State:\tS" not in (task / "status").read_text():
                    continue
            awake.remove(task)
        return not awake

    wait_until(have_all_slept, what="every thread to sleep")


@contextlib.contextmanager
def lowered(target, kind, value):
    """Lowers one resource limit of the target alone."""
    usual = resource.prlimit(target.pid, kind)
    resource.prlimit(target.pid, kind, (value, usual[1]))
    try:
        yield
    finally:
        resource.prlimit(target.pid, kind, usual)


def lowest_free_descriptor(target):
    used = set(map(int, target.descriptors()))
    return min(set(range(len(used) + 1)) - used)


class FailingAllocator:
    """Steers test/cost/failing_allocator.c in a target that is started with `launcher`."""

    def __init__(self, path):
        path.write_bytes(bytes(32))
        with path.open("r+b") as file:
            self._words = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        preload = f"LD_PRELOAD={BUILD / 'test/cost/failing_allocator.so'}"
        self.launcher = ["env", preload, f"FAILING_ALLOCATOR={path}", "MALLOC_PERTURB_=165"]
        # A cached stack would look like a leak.
        self.launcher.append("GLIBC_TUNABLES=glibc.pthread.stack_cache_size=0")

    @property
    def calls(self):
        return self._words[0]

    @property
    def blocks(self):
        return self._words[3]

    @contextlib.contextmanager
    def failing(self, nth, count):
        """`count` calls fail, from the `nth` from now on."""
        self._words[1] = first = self.calls + nth
        self._words[2] = first + count - 1
        try:
            yield
        finally:
            self._words[2] = 0
