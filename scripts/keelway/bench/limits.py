"""Rate limits: how closely they are met, how they are shared, and what a neighbour notices."""

import time
from collections.abc import Callable
from dataclasses import replace

from . import hosts, interrupts
from .model import BenchError, Case, Limit, Load, Metrics, Point, Side
from .processes import COMMAND_TIMEOUT_S, output_of, started, wait_until
from .targets import Export, RpcTarget

# Over less, the burst that a limit allows would be a large part of the result.
LEAST_SECONDS = 3
SETTLE_S = 0.5
LONGEST_RUN_S = 3600


def cases() -> list[Case]:
    def side(name: str, backlog: int) -> Side:
        return Side(name, backlog_depth=backlog)

    deep = (side("Keelway", 32),)
    accuracy = tuple(
        Point(f"{count} devices at {iops:,} IOPS", Load(), deep, "null", limit=Limit(count, iops))
        for count, iops in ((96, 2000), (8, 20_000))
    )
    sharing = tuple(
        Point(
            f"Depth {depth} against 128, target cores: {cores}",
            Load(depth=depth),
            (side("Keelway", 128),),
            "null",
            target_cores=cores,
            limit=Limit(1, 1000, measured="rival"),
        )
        for cores in (1, 2)
        for depth in (1, 4)
    )
    sides = (side("Beside depth 128", 128), side("Beside depth 1", 1), side("Alone", 0))
    # With digests a read needs one of the buffers that a backlog could take.
    load = Load(digests=True)
    neighbour = Point(load.label, load, sides, "null", limit=Limit(1, 1000, "neighbour", queues=32))
    return [
        Case(
            "limits-accuracy",
            "Rate limits",
            "How far the worst device is from its limit, under 4 KiB reads at depth 32 each.",
            accuracy,
            metric="off_limit_percent",
        ),
        Case(
            "limits-sharing",
            "Sharing a rate limit",
            "What a shallow queue gets of 1,000 IOPS beside a deep one. Half is fair.",
            sharing,
            metric="share_percent",
        ),
        Case(
            "limits-neighbour",
            "Beside a limited device",
            "An unlimited disk, while 32 queues on its core wait for one held to 1,000 IOPS.",
            (neighbour,),
        ),
    ]


def _wait_for_load(target: RpcTarget, has_ended: Callable[[], bool]) -> None:
    failure = "some limited devices got no I/O"
    wait_until(lambda: all(target.limited_reads()[1]) or has_ended(), failure)
    time.sleep(SETTLE_S)


def _accuracy(target: RpcTarget, limit: Limit, seconds: float) -> Metrics:
    start, before = target.limited_reads()
    time.sleep(max(seconds, LEAST_SECONDS))
    end, after = target.limited_reads()
    rates = [(b - a) / (end - start) for a, b in zip(before, after, strict=True)]
    worst = max(abs(rate / limit.iops - 1) for rate in rates)
    return {"iops": sum(rates), "off_limit_percent": 100 * worst}


def measure(
    target: RpcTarget, job: hosts.Job, point: Point, side: Side, run: Callable[[Export], Metrics]
) -> Metrics:
    """Keeps the limited devices under the side's backlog while `run` makes the point's load."""
    limit = point.limit
    assert limit
    with target.serving(point.disk) as unlimited:
        if not side.backlog_depth:
            return run(unlimited)
        limited = target.export_limited(limit.devices, limit.iops)
        backlog = Load(depth=side.backlog_depth, connections=limit.queues)
        busy = replace(job, load=backlog, seconds=LONGEST_RUN_S, export=limited)
        with hosts.HOSTS["perf"](busy) as (command, _), started(command) as process:
            with interrupts.allowed():
                _wait_for_load(target, lambda: process.poll() is not None)
                metrics = {} if limit.measured else _accuracy(target, limit, job.seconds)
            if limit.measured:
                metrics = run(limited if limit.measured == "rival" else unlimited)
            if process.poll() is not None:
                output_of(process, "nvme_perf", COMMAND_TIMEOUT_S)
                raise BenchError("the load on the limited devices ended early")
    if limit.measured == "rival":
        metrics["share_percent"] = 100 * metrics["iops"] / limit.iops
    return metrics
