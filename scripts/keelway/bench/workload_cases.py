"""The workloads of the public NVMe-oF reports."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from .context import Context, pairing
from .model import KIB, MIB, Case, Load, Point, Side
from .settings import read_steps

# Pattern, size and percentage of the I/Os, from SNIA's 2020 comparison of transports.
STREAMS = (
    ("write", 4096, 28.0),
    ("randwrite", 16384, 19.9),
    ("write", 16384, 16.2),
    ("write", 512, 15.7),
    ("write", 1024, 6.5),
    ("randwrite", 4096, 5.1),
    ("randwrite", 1024, 2.98),
    ("randwrite", 28672, 2.86),
    ("write", 1536, 2.75),
)
LOCAL = Side("Local", "local", None)


def nine_streams(load: Load) -> Load:
    shares = dict.fromkeys((size for _, size, _ in STREAMS), 0.0)
    for _, size, share in STREAMS:
        shares[size] += share
    return replace(
        load,
        pattern="randwrite",
        sizes=tuple((size, round(share)) for size, share in shares.items()),
        random_percent=round(sum(share for kind, _, share in STREAMS if kind == "randwrite")),
    )


def _curve(name: str, title: str, text: str, x_label: str, points: Iterable[Point]) -> Case:
    return Case(name, title, text, tuple(points), kind="curve", x_label=x_label)


def _target_scaling(context: Context) -> list[Case]:
    loads = {
        "read": Load("randread", depth=64),
        "write": Load("randwrite", depth=64),
        "mixed": Load("randrw", depth=64),
        "large": Load("read", 128 * KIB, depth=8),
    }
    return [
        _curve(
            f"target-scaling-{name}",
            f"Target core scaling: {load.label}",
            "The target has two connections for each of its cores.",
            "Target cores",
            (
                replace(
                    context.point(
                        context.spread_evenly(replace(load, connections=2 * n)), "perf", n
                    ),
                    target_cores=n,
                )
                for n in (1, 2, 4, 6, 8, 10)
            ),
        )
        for name, load in loads.items()
    ]


def _host_scaling(context: Context) -> list[Case]:
    points = (
        replace(context.point(Load(connections=n, host_cores=n), x=n), target_cores=n)
        for n in (1, 2, 4, 8)
    )
    text = "One job on each host core, and as many cores for the target."
    return [_curve("host-scaling", "Initiator core scaling", text, "Host cores", points)]


def _all_pairings(context: Context) -> tuple[Side, ...]:
    if context.against or context.choices.keys() & {"host", "target"}:
        return context.sides("fio")
    spdk = context.settings.spdk is not None
    return tuple(
        pairing(host, target, context.transport)
        for target in ("keelway", "kernel", *["spdk"] * spdk)
        for host in ("fio", "kernel", *["spdk-fio"] * spdk)
    )


def _pairing_points(context: Context, depth: int, disk: str) -> tuple[Point, ...]:
    loads = (Load(pattern, depth=depth) for pattern in ("randread", "randwrite"))
    disk = context.choices.get("disk", disk)
    sides = _all_pairings(context)
    return tuple(Point(load.label, load, sides, disk, needs_all_sides=False) for load in loads)


def _latency(context: Context) -> list[Case]:
    text = "Each pairing of host and target, on a null device. p99.999 needs a run of many seconds."
    points = _pairing_points(context, 1, "null")
    return [Case("latency", "Latency at depth 1", text, points, kind="latency", metric="mean_us")]


def _pairings(context: Context) -> list[Case]:
    text = "The same fio job through each pairing of host and target."
    return [Case("pairings", "Hosts and targets", text, _pairing_points(context, 32, "ram"))]


def _connections(context: Context) -> list[Case]:
    points = (
        context.point(context.spread_evenly(Load(depth=32, connections=n)), "perf", n)
        for n in (1, 2, 4, 8, 16, 32)
    )
    text = "IOPS for each core's worth of processor time that the target really used."
    case = _curve("connections", "Connections to one subsystem", text, "Connections", points)
    return [replace(case, metric="iops_per_core")]


def _sequential(context: Context) -> list[Case]:
    shapes = ((128 * KIB, 8, 1), (128 * KIB, 32, 4), (MIB, 8, 1))
    loads = (Load(pattern, *shape) for shape in shapes for pattern in ("read", "write"))
    points = tuple(context.point(context.spread(load)) for load in loads)
    text = "Throughput through one target core."
    return [Case("sequential", "Large sequential I/O", text, points, metric="mib_per_s")]


def device_loads(context: Context) -> list[Load]:
    threads = min(32, max(1, context.host_cores))
    loads = [Load(pattern, depth=1) for pattern in ("randread", "randwrite")]
    for prefix, size in (("rand", 4 * KIB), ("rand", 64 * KIB), ("", MIB)):
        loads += [Load(prefix + action, size, 32, threads) for action in ("read", "write")]
    return [context.spread(load) for load in loads]


def _local_share(context: Context) -> list[Case]:
    sides = (context.sides("fio")[0], LOCAL)
    loads = device_loads(context)
    points = tuple(Point(load.label, load, sides, context.aio_disk) for load in loads)
    text = "The ratio is the share of local speed: aio behind the target, against fio's libaio."
    return [Case("local-share", "Share of the local device's speed", text, points)]


def _mix(context: Context) -> list[Case]:
    base = context.spread(Load(depth=32, connections=4))
    together = replace(context.point(nine_streams(base)), label="All nine together")
    singly = (context.point(replace(base, pattern=kind, size=size)) for kind, size, _ in STREAMS)
    text = (
        "An all-write mix, from 4 threads at depth 32. Together, each size has its share and 31% "
        "of the I/Os are random, whatever their size."
    )
    return [Case("mix", "The nine-stream mix", text, (together, *singly))]


def _replay(context: Context) -> list[Case]:
    points = []
    for number, (load, mix) in enumerate(read_steps(context.settings.steps), 1):
        point = context.point(context.spread(nine_streams(load) if mix else load), x=number)
        points.append(replace(point, label=f"{number}. {point.label}"))
    text = f"The steps of {context.settings.steps.name}, in order."
    return [_curve("replay", "A replayed sequence", text, "Step", points)]


def _sweep(context: Context) -> list[Case]:
    shapes = [(threads, depth) for threads in (1, 2, 4, 8, 16, 36) for depth in (1, 4, 16)]
    # One shape for each number of outstanding I/Os: the one with the fewest threads.
    by_total = {math.prod(shape): shape for shape in reversed(shapes)}
    points = (
        context.point(context.spread(nine_streams(Load(depth=depth, connections=threads))), x=total)
        for total, (threads, depth) in sorted(by_total.items())
    )
    ceiling = context.settings.knee_us
    text = f"The nine-stream mix. The knee is the fastest point with p99 within {ceiling:g} us."
    case = _curve("sweep", "Threads and depth", text, "Outstanding I/Os", points)
    return [replace(case, knee_ceiling_us=ceiling)]


def _mtu(context: Context) -> list[Case]:
    side = context.sides("fio")[0]
    sides = tuple(replace(side, name=f"MTU {mtu}", mtu=mtu) for mtu in (9000, 1500))
    shapes = (("randread", 4), ("randwrite", 4), ("read", 128), ("write", 128))
    loads = (context.spread(Load(pattern, kib * KIB, 32, 4)) for pattern, kib in shapes)
    points = tuple(Point(load.label, load, sides, context.disk) for load in loads)
    text = "Over a veth pair between two network namespaces, without segmentation offload."
    return [Case("mtu", "MTU 9000 against 1500", text, points)]


BUILDERS: dict[str, Callable[[Context], list[Case]]] = {
    "target-scaling": _target_scaling,
    "host-scaling": _host_scaling,
    "latency": _latency,
    "pairings": _pairings,
    "connections": _connections,
    "sequential": _sequential,
    "local-share": _local_share,
    "mix": _mix,
    "replay": _replay,
    "sweep": _sweep,
    "mtu": _mtu,
}
