"""What a target holds while no host is connected, and the audit of that against its baseline."""

import collections
import contextlib
import mmap
import os
import re
import resource
from dataclasses import dataclass
from pathlib import Path

from harness import sanitizers, wait_until

HEAP_SLACK = 16 << 10
SANITIZER_HEAP_SLACK = 256 << 10  # Its allocator's figure is less exact.
# Workers and RPC threads are started as they are needed, up to a bound, and then stay.
HEAP_PER_THREAD = 1 << 10
ADDRESS_SPACE_SLACK = 1 << 20
UNLIMITED_STACK = 2 << 20  # What glibc gives a thread then.
SETTLING_S = 30


class LeakError(AssertionError):
    pass


@dataclass(frozen=True)
class Holdings:
    descriptors: collections.Counter  # By what they name.
    shared_mappings: collections.Counter  # Likewise: guests' memory, RAM disks and kernel rings.
    buffers: int
    threads: int
    heap_bytes: int
    private_bytes: int  # Of address space outside the heap and the stacks.

    def excess_over(self, baseline):
        """In words. It is empty if nothing has leaked."""
        descriptors = self.descriptors - baseline.descriptors
        mappings = self.shared_mappings - baseline.shared_mappings
        found = [f"{count} descriptors of {name}" for name, count in descriptors.items()]
        found += [f"{count} mappings of {name}" for name, count in mappings.items()]
        if self.buffers:
            found.append(f"{self.buffers} buffers")
        heap = self.heap_bytes - baseline.heap_bytes
        slack = SANITIZER_HEAP_SLACK if sanitizers.runtimes() else HEAP_SLACK
        if heap > slack + HEAP_PER_THREAD * max(self.threads - baseline.threads, 0):
            found.append(f"{heap} bytes of heap")
        private = self.private_bytes - baseline.private_bytes
        if private > ADDRESS_SPACE_SLACK:
            found.append(f"{private} bytes of address space")
        return found


def is_deserted(daemon):
    groups = daemon.rpc("nvmf_get_stats")["poll_groups"]
    return not (
        any(group["current_admin_qpairs"] + group["current_io_qpairs"] for group in groups)
        or daemon.rpc("iscsi_get_connections")
        or any(each["sessions"] for each in daemon.rpc("vhost_get_controllers"))
    )


def measure(daemon):
    descriptors = collections.Counter()
    for number in daemon.descriptors():
        with contextlib.suppress(FileNotFoundError):
            name = os.readlink(f"/proc/{daemon.pid}/fd/{number}")
            descriptors[re.sub(r":\[\d+\]", "", name)] += 1
    maps = [line.split() for line in Path(f"/proc/{daemon.pid}/maps").read_text().splitlines()]
    return Holdings(
        descriptors,
        collections.Counter(fields[5] for fields in maps if "s" in fields[1]),
        sum(group["buffers_in_use"] for group in daemon.rpc("nvmf_get_stats")["poll_groups"]),
        len(os.listdir(f"/proc/{daemon.pid}/task")),
        daemon.rpc("chaos_get_heap_bytes"),
        0 if sanitizers.runtimes() else _private_bytes(maps),  # A sanitizer keeps what is freed.
    )


def _private_bytes(maps):
    stack_size = resource.getrlimit(resource.RLIMIT_STACK)[0]
    if stack_size == resource.RLIM_INFINITY:
        stack_size = UNLIMITED_STACK
    total = 0
    for span, access, _, _, _, *name in maps:
        start, end = (int(address, 16) for address in span.split("-"))
        if not name:
            is_stack_guard = access == "---p" and end - start == mmap.PAGESIZE
            total += -stack_size if is_stack_guard else end - start
    return total


def audit(daemon, baseline):
    """What the hosts had is freed some time after they have left."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not measure(daemon).excess_over(baseline), SETTLING_S)
    now = measure(daemon)
    excess = now.excess_over(baseline)
    # iSCSI's pools go with its last session, and say if they were not whole.
    excess += re.findall(r"\d+ buffers were never returned", daemon.log())
    if excess:
        raise LeakError(f"the {daemon.name} target has kept " + ", ".join(excess))
