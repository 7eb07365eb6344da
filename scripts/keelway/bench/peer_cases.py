"""Keelway against SPDK, core for core, and against the bare network."""

from collections.abc import Iterable
from dataclasses import replace

from .model import KIB, Case, Load, Point, Side

OURS = Side("Keelway")
STACKS = (OURS, Side("SPDK", "spdk-perf", "spdk"))
ENGINES = (Side("Keelway", "fio"), Side("SPDK", "spdk-fio", "spdk"))
TARGETS = (OURS, Side("SPDK", "perf", "spdk"))
IDLE = (Side("Keelway", "idle"), Side("SPDK", "idle", "spdk"))
BARE = (OURS, Side("No protocol", "ceiling", None))

READ_WRITE = (Load("randread"), Load("randwrite"))
WITH_MIXED = (*READ_WRITE, Load("randrw"))
WHOLE = "Each side's own perf tool drives its own target, with one core each."


def _points(
    loads: Iterable[Load], sides: tuple[Side, ...], disk: str = "ram", prefix: str = ""
) -> tuple[Point, ...]:
    return tuple(Point(prefix + load.label, load, sides, disk) for load in loads)


def cases() -> list[Case]:
    single = [replace(load, depth=1) for load in READ_WRITE]
    many = [replace(load, depth=4, connections=64) for load in READ_WRITE]
    large = [replace(load, size=16 * KIB) for load in READ_WRITE]
    large += [Load(pattern, 128 * KIB, depth=32) for pattern in ("read", "write")]
    digests = [replace(load, digests=True) for load in READ_WRITE]
    files = _points(READ_WRITE, STACKS, "aio", "aio: ")
    files += _points(READ_WRITE, STACKS, "uring", "uring: ")
    same_host = "nvme_perf drives both targets, with one core for it and one for the target."
    return [
        Case("spdk-stack", "Whole stack against SPDK", WHOLE, _points(WITH_MIXED, STACKS)),
        Case(
            "spdk-fio",
            "fio engine against SPDK's",
            "The same fio job runs through each side's engine to its own target.",
            _points(WITH_MIXED, ENGINES),
        ),
        Case("spdk-target", "Target alone against SPDK's", same_host, _points(READ_WRITE, TARGETS)),
        Case("spdk-connections", "64 connections against SPDK", same_host, _points(many, TARGETS)),
        Case(
            "spdk-latency",
            "Depth-1 latency against SPDK",
            WHOLE,
            _points(single, STACKS),
            kind="latency",
            metric="mean_us",
        ),
        Case("spdk-sizes", "Larger I/O against SPDK", WHOLE, _points(large, STACKS)),
        Case("spdk-null", "Null device against SPDK", WHOLE, _points(READ_WRITE, STACKS, "null")),
        Case("spdk-digests", "Digests against SPDK", WHOLE, _points(digests, STACKS)),
        Case("spdk-files", "aio and uring on a file against SPDK", WHOLE, files),
        Case(
            "spdk-memory",
            "Memory for an idle connection against SPDK",
            "The growth of a new target's resident memory as I/O queues of 128 entries connect. "
            "The kernel's socket memory is not counted. SPDK runs without hugepages here, since it "
            "takes them all at its start.",
            (Point("100 idle connections", Load(connections=100), IDLE, "null"),),
            metric="kib_per_connection",
        ),
        Case(
            "ceiling",
            "Against loopback with no protocol",
            "Two pinned processes exchange as many bytes as NVMe/TCP would, and touch no disk.",
            _points([*single, *READ_WRITE], BARE),
        ),
    ]
