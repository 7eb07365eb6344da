"""Counts of a process's heap allocations and locks, from test/cost/call_counter.c."""

import struct

from .paths import BUILD

DEPTH = 4
# With the longer run, a call for each I/O adds 1,000, and one for each pass at least 250.
RUN_LENGTHS = (100, 1100)
# Connecting and timers take a few more or fewer from run to run.
SLACK = 100


def counting(path, uncounted_thread=""):
    """The start of a command line, which makes the rest leave its totals in `path`."""
    preload = f"LD_PRELOAD={BUILD / 'test/cost/call_counter.so'}"
    return ["env", preload, f"CALL_COUNTS={path}", f"UNCOUNTED_THREAD={uncounted_thread}"]


def totals(data):
    allocations, locks = struct.unpack("=2Q", data)
    assert allocations and locks, "the counter has missed even the calls made at the start"
    return {"allocations": allocations, "locks": locks}


def perf_command(export, io_count, size="4k"):
    fields = export.listen_address | {"subnqn": export.nqn}
    where = " ".join(f"{key}:{value}" for key, value in fields.items())
    load = f"-q {DEPTH} -o {size} -w randrw -M 50 -d {io_count} -k 600000"
    return [BUILD / "app/nvme_perf", "-r", where, *load.split()]


def check_flat(short, long):
    assert all(long[kind] - short[kind] < SLACK for kind in short), (short, long)


def check_host_and_target(run_host, target_totals):
    """`run_host` does so many I/Os and returns its totals. The target's add up over the runs."""
    hosts, targets = [], []
    for io_count in RUN_LENGTHS:
        before = target_totals()
        hosts.append(run_host(io_count))
        targets.append({kind: total - before[kind] for kind, total in target_totals().items()})
    check_flat(*hosts)
    check_flat(*targets)
