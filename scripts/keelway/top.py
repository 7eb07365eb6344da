"""`keelway top`: live rates, latency and core load."""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from . import text
from .client import CommandError, Json, RpcError
from .daemon import METHOD_NOT_FOUND, Daemon, reason
from .system import System
from .text import printable, tell

CALL_TIMEOUT_S = 10
# The figures of each direction in bdev_get_iostat.
COUNTERS = {
    "read": ("num_read_ops", "bytes_read", "read_latency_ticks"),
    "write": ("num_write_ops", "bytes_written", "write_latency_ticks"),
}
HEADINGS = ("DISK", "READ/s", "MiB/s", "LATENCY", "WRITE/s", "MiB/s", "LATENCY", "ERRORS")


def _interval(word: str) -> float:
    try:
        if 0.01 <= float(word) <= 3600:
            return float(word)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{word!r} is not a number of seconds from 0.01 to 3600")


def _count(word: str) -> int:
    if not word.isdecimal():
        raise argparse.ArgumentTypeError(f"{word!r} is not a count; write digits alone")
    return int(word)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i",
        "--interval",
        type=_interval,
        default=1.0,
        metavar="SECONDS",
        help="time between reports (default 1)",
    )
    add(
        "-n",
        "--count",
        type=_count,
        metavar="N",
        help="print N reports as plain lines; 0 is for ever (default 0, or 1 with --json)",
    )
    add("--json", action="store_true", help="print each report as one line of JSON")
    parser.set_defaults(run=_run)


@dataclass(frozen=True)
class Sample:
    iostat: Json
    reactors: Json
    groups: list[Json]


def _take(daemon: Daemon) -> Sample:
    """All of one process, since they share a connection."""
    return Sample(
        daemon.call("bdev_get_iostat"),
        daemon.call("framework_get_reactors"),
        daemon.call("nvmf_get_stats")["poll_groups"],
    )


def _disk_rates(old: Json, new: Json, seconds: float, tick_rate: int) -> Json:
    # A disk that is new, or whose figures were reset, has counted from zero.
    if any(new[name] < old.get(name, 0) for names in COUNTERS.values() for name in names):
        old = {}
    rates: Json = {"name": new["name"]}
    for direction, names in COUNTERS.items():
        ops, size, ticks = (new[name] - old.get(name, 0) for name in names)
        rates[f"{direction}_iops"] = round(ops / seconds, 1)
        rates[f"{direction}_bytes_per_second"] = round(size / seconds)
        latency = round(ticks / ops / tick_rate * 1e6, 1) if ops and ticks else None
        rates[f"{direction}_latency_us"] = latency
    failed = [each.get("io_error", {}).get("failed", 0) for each in (old, new)]
    return rates | {"errors": max(failed[1] - failed[0], 0)}


def _core_load(old: Json, new: Json) -> Json:
    busy, idle = (max(new[name] - old[name], 0) for name in ("busy", "idle"))
    return {"core": new["lcore"], "busy_percent": round(100 * busy / (busy + idle or 1), 1)}


def _compare(old: Sample, new: Sample) -> Json:
    tick_rate = new.iostat["tick_rate"]
    seconds = (new.iostat["ticks"] - old.iostat["ticks"]) / tick_rate
    before = {each["name"]: each for each in old.iostat["bdevs"]}
    return {
        "time": round(time.time(), 3),
        "seconds": round(seconds, 6),
        "pid": new.reactors["pid"],
        "nvmf_controllers": sum(each["current_admin_qpairs"] for each in new.groups),
        "nvmf_io_queues": sum(each["current_io_qpairs"] for each in new.groups),
        "cores": list(map(_core_load, old.reactors["reactors"], new.reactors["reactors"])),
        "disks": [
            _disk_rates(before.get(each["name"], {}), each, seconds, tick_rate)
            for each in new.iostat["bdevs"]
        ],
    }


def _reports(daemon: Daemon) -> Iterator[Json | str]:
    """Each is of the time since the one before. Text says why there is none."""
    old = None
    while True:
        try:
            new = _take(daemon)
        except CommandError as error:
            if isinstance(error, RpcError) and error.code == METHOD_NOT_FOUND:
                raise
            # The next connection may be to another process, whose counters are its own.
            daemon.close()
            old = None
            yield f"Waiting for the target: {reason(error)}"
            continue
        yield _compare(old, new) if old else "The target answers again."
        old = new


def _latency(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.0f} us" if microseconds < 10_000 else f"{microseconds / 1000:.0f} ms"


def rows(report: Json) -> list[list[str]]:
    """The busiest disks come first."""
    found = []
    for disk in sorted(report["disks"], key=lambda disk: -disk["read_iops"] - disk["write_iops"]):
        row = [printable(disk["name"])]
        for direction in COUNTERS:
            row.append(f"{disk[f'{direction}_iops']:.0f}")
            row.append(f"{disk[f'{direction}_bytes_per_second'] / (1 << 20):.1f}")
            row.append(_latency(disk[f"{direction}_latency_us"]))
        found.append([*row, str(disk["errors"])])
    return found


def summary(report: Json) -> str:
    iops = sum(disk["read_iops"] + disk["write_iops"] for disk in report["disks"])
    return (
        f"{time.strftime('%H:%M:%S', time.localtime(report['time']))}  pid {report['pid']}  "
        f"{iops:.0f} IOPS  NVMe-oF: {text.counted(report['nvmf_controllers'], 'controller')}, "
        f"{text.counted(report['nvmf_io_queues'], 'I/O queue')}"
    )


def _plain(report: Json) -> str:
    cores = "  ".join(
        f"core {each['core']} {each['busy_percent']:.0f}%" for each in report["cores"]
    )
    table = [list(HEADINGS), *rows(report)]
    width = max(len(row[0]) for row in table)
    lines = [row[0].ljust(width) + "".join(f" {cell:>8}" for cell in row[1:]) for row in table]
    return "\n".join([summary(report), cores, *lines, ""])


def _print(reports: Iterator[Json | str], options: argparse.Namespace) -> None:
    def measured() -> Iterator[Json]:
        said = None
        while True:
            time.sleep(options.interval)
            if not isinstance(report := next(reports), str):
                yield report
            elif report != said:
                tell(report)
            said = report

    count = int(options.json) if options.count is None else options.count
    for report in itertools.islice(measured(), count or None):
        print(json.dumps(report) if options.json else _plain(report), flush=True)


def _run(system: System, options: argparse.Namespace) -> None:
    with Daemon(options.socket, timeout_s=CALL_TIMEOUT_S) as daemon:
        # No daemon at the start is more likely a mistake than a restart.
        daemon.ask("framework_get_reactors")
        reports = _reports(daemon)
        next(reports)
        if sys.stdout.isatty() and not options.json and options.count is None:
            try:
                from . import top_screen
            except ModuleNotFoundError:
                tell("Install rich (python3-rich) for a full screen.")
            else:
                if top_screen.is_possible():
                    top_screen.show(reports, options.interval)
                    return
        _print(reports, options)
