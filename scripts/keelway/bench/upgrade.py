"""A live upgrade under load, and the pause as hosts see it."""

from dataclasses import replace

from . import hosts, interrupts
from .model import BenchError, Case, Load, Metrics, Point, Side
from .processes import COMMAND_TIMEOUT_S, output_of, started, wait_until
from .targets import RpcTarget

CONNECTIONS = 64
# The new process has to start, and the old one to exit, within the run.
LEAST_SECONDS = 3


def cases() -> list[Case]:
    sides = (Side("Upgraded", upgrades=True), Side("Undisturbed"))
    loads = (Load("randrw", depth=depth, connections=CONNECTIONS) for depth in (4, 32))
    return [
        Case(
            "upgrade",
            "Live upgrade",
            "The greatest latency of any I/O in a run during which a new process takes over.",
            tuple(Point(load.label, load, sides, is_upgrade=True) for load in loads),
            metric="max_us",
        )
    ]


def measure(target: RpcTarget, job: hosts.Job, point: Point, side: Side) -> Metrics:
    with target.serving(point.disk) as export:
        job = replace(job, export=export, seconds=max(job.seconds, LEAST_SECONDS))
        with hosts.HOSTS["perf"](job) as (command, parse), started(command) as process:
            with interrupts.allowed():
                wait_until(
                    lambda: target.reads(point.disk) or process.poll() is not None,
                    "the target got no I/O",
                )
                before = target.controller_ids(export)
            if side.upgrades:
                target.upgrade()
                if process.poll() is not None:
                    raise BenchError("the load ended before the upgrade did; give more --seconds")
                if target.controller_ids(export) != before:
                    raise BenchError("the host had to reconnect")
            with interrupts.allowed():
                return parse(output_of(process, "nvme_perf", job.seconds + COMMAND_TIMEOUT_S))
