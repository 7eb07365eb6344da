"""The load generators. Each prepares a command, and knows how to read what it prints."""

import contextlib
import json
import math
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import fio, interrupts
from .disks import fio_filename
from .model import ISCSI, MIB, PERCENTILES, BenchError, Load, Metrics, NotRunError
from .processes import (
    COMMAND_TIMEOUT_S,
    Command,
    Machine,
    core_list,
    last_lines,
    output_of,
    started,
    wait_until,
)
from .targets import Export

SPDK_HOST_MIB = 512
THREADS_PER_CORE = 4
COMMAND_PDU_BYTES = 72
RESPONSE_PDU_BYTES = 24
ADDITIVE = ("iops", "mib_per_s", "host_cores")


@dataclass(frozen=True)
class Job:
    machine: Machine
    load: Load
    seconds: float
    warmup: int
    target_cores: tuple[int, ...]
    export: Export | None = None
    path: Path | None = None  # For a run on the local device.
    hugepages: bool = False  # Whether a host of SPDK's can have them.

    @property
    def cores(self) -> tuple[int, ...]:
        return self.machine.cores[: self.load.host_cores]


Prepared = tuple[Command, Callable[[str], Metrics]]
# The calls that make an engine's bdevs, and the options of fio that name them.
Attachment = tuple[Sequence[object], dict[str, str]]


def _program(host: str, machine: Machine) -> Path | str:
    if host.startswith("spdk"):
        if not machine.spdk:
            raise NotRunError("it needs SPDK: give --spdk DIR")
        name = "bin/spdk_nvme_perf" if host == "spdk-perf" else "fio/spdk_bdev"
        return machine.spdk / "build" / name
    ours = {
        "perf": "app/nvme_perf",
        "fio": "fio_plugin/keelway_bdev.so",
        "ceiling": "app/loopback_ceiling",
        "iscsi-load": "app/iscsi_load",
    }
    return machine.build / ours[host] if host in ours else "nvme" if host == "kernel" else "fio"


def require_cores(machine: Machine, load: Load) -> None:
    if load.host_cores > len(machine.cores):
        raise NotRunError(
            f"it needs {load.host_cores} host cores, and {machine.name} has {len(machine.cores)}"
        )


def require(host: str, machine: Machine, load: Load, transport: str) -> None:
    require_cores(machine, load)
    machine.require(_program(host, machine))
    if host.endswith("perf") and load.connections % load.host_cores:
        raise NotRunError(
            f"a perf tool cannot share {load.connections} connections evenly among "
            f"{load.host_cores} cores"
        )
    if host.endswith("perf") and load.sizes:
        raise NotRunError("a mix of sizes needs a host that runs fio")
    if host not in ("perf", "spdk-perf", "ceiling", "iscsi-load"):
        machine.require("fio")
        if load.connections > THREADS_PER_CORE * load.host_cores:
            needed = math.ceil(load.connections / THREADS_PER_CORE)
            raise NotRunError(f"{load.connections} threads need {needed} host cores")
    if host == "kernel":
        script = (
            '[ -d "/sys/module/$1" ] || modprobe "$1"; [ ! -w /dev/nvme-fabrics ] || ls -d "$2"'
        )
        module = f"nvme_{transport}"
        if not machine.shell(f"{script} || true", module, f"/sys/module/{module}"):
            raise NotRunError(f"nvme connect needs root and the module {module} on {machine.name}")
        if load.connections > load.host_cores:
            raise NotRunError("the Linux host has one connection for each core")


def _perf_flags(job: Job) -> list[str]:
    assert job.export
    load = job.load
    queues = load.connections // load.host_cores
    fields = job.export.fields | {"subnqn": job.export.nqn}
    flags = ["-r", " ".join(f"{name}:{value}" for name, value in fields.items())]
    flags += ["-c", hex(sum(1 << core for core in job.cores)), "-w", load.pattern]
    flags += ["-q", str(load.depth * queues), "-P", str(queues), "-o", str(load.size)]
    flags += ["-t", str(math.ceil(job.seconds))]
    flags += ["-a", str(job.warmup)] if job.warmup else []
    flags += ["-M", str(load.read_percent)] if load.pattern.endswith("rw") else []
    return flags + (["-H", "-I"] if load.digests else [])


def parse_perf(output: str) -> Metrics:
    try:
        total = json.loads(output)["total"]
        latency = total["latency_us"]
        return {
            "iops": total["iops"],
            "mib_per_s": total["mib_per_second"],
            "mean_us": latency["average"],
            "max_us": latency["max"],
        } | {f"p{p}_us": latency["percentiles"][p] for p in PERCENTILES}
    except (ValueError, LookupError, TypeError):
        raise BenchError(f"nvme_perf printed no total: {last_lines(output)}") from None


def parse_spdk_perf(output: str) -> Metrics:
    total = re.search(r"^Total\s*:\s*([\d.]+)\s+([\d.]+)\s+([\d.]+)", output, re.MULTILINE)
    if not total:
        raise BenchError(f"spdk_nvme_perf printed no total: {last_lines(output)}")
    metrics = dict(zip(("iops", "mib_per_s", "mean_us"), map(float, total.groups()), strict=True))
    for p in PERCENTILES:
        # There is one table for each core.
        if found := re.findall(rf"\s{float(p):.5f}% :\s*([\d.]+)us", output):
            metrics[f"p{p}_us"] = max(map(float, found))
    return metrics


@contextlib.contextmanager
def _perf(job: Job) -> Iterator[Prepared]:
    command = [_program("perf", job.machine), *_perf_flags(job), "--json"]
    yield job.machine.command(command), parse_perf


@contextlib.contextmanager
def _spdk_perf(job: Job) -> Iterator[Prepared]:
    memory = ["-s", str(SPDK_HOST_MIB)] + ([] if job.hugepages else ["--no-huge"])
    command = [_program("spdk-perf", job.machine), *memory, *_perf_flags(job), "-L"]
    yield job.machine.command(command), parse_spdk_perf


@contextlib.contextmanager
def _fio(job: Job, engine: dict[str, object], prefix: Command = ()) -> Iterator[Prepared]:
    command = ["taskset", "-c", core_list(job.cores), *prefix, "fio"]
    command += [] if job.load.writes else ["--readonly"]
    with (
        tempfile.NamedTemporaryFile("w", prefix="keelway-bench-", suffix=".fio") as file,
        fio.client_for(job.machine, command) as client,
    ):
        file.write(fio.job_text(engine, job.load, job.cores, job.seconds, job.warmup))
        file.flush()
        yield [*client, file.name], fio.parse


def _attach_nvme(export: Export, load: Load) -> Attachment:
    params: dict[str, object] = {"name": "Nvme0", "subnqn": export.nqn, **export.fields}
    if load.digests:
        params |= {"hdgst": True, "ddgst": True}
    return [{"method": "bdev_nvme_attach_controller", "params": params}], {"filename": "Nvme0n1"}


def _attach_iscsi(export: Export, load: Load) -> Attachment:
    """An iSCSI bdev is one session, so each thread has its own."""
    url = f"iscsi://{export.url_host}:{export.port}/{export.nqn}/0"
    sessions = (
        {"name": f"Session{n}", "url": url, "initiator_iqn": f"{export.nqn}-{uuid.uuid4()}"}
        for n in range(load.connections)
    )
    calls = [{"method": "bdev_iscsi_create", "params": params} for params in sessions]
    return calls, {"filename_format": "Session$jobnum"}


@contextlib.contextmanager
def _bdev_options(job: Job) -> Iterator[dict[str, object]]:
    assert job.export
    attach = _attach_iscsi if job.export.transport == ISCSI else _attach_nvme
    calls, files = attach(job.export, job.load)
    config = json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]})
    script = 'file=$(mktemp -t keelway-bench-XXXXXX) && printf %s "$1" > "$file" && echo "$file"'
    path = job.machine.shell(script, config).strip()
    try:
        yield {"spdk_json_conf": path, **files}
    finally:
        job.machine.run(["rm", "-f", path])


@contextlib.contextmanager
def _our_engine(job: Job) -> Iterator[Prepared]:
    engine: dict[str, object] = {"ioengine": _program("fio", job.machine)}
    with _bdev_options(job) as options, _fio(job, engine | options) as prepared:
        yield prepared


@contextlib.contextmanager
def _spdk_engine(job: Job) -> Iterator[Prepared]:
    engine: dict[str, object] = {
        "ioengine": "spdk_bdev",
        "spdk_mem": SPDK_HOST_MIB,
        "env_context": "--no-pci" if job.hugepages else "--no-huge --legacy-mem --no-pci",
    }
    preload = ["env", f"LD_PRELOAD={_program('spdk-fio', job.machine)}"]
    with _bdev_options(job) as options, _fio(job, engine | options, preload) as prepared:
        yield prepared


def _connected_device(machine: Machine, nqn: str) -> str:
    """Found by the subsystem's name, which is this run's alone: never another disk."""
    script = """
        for disk in /sys/block/nvme*n1; do
            [ "$(cat "$disk/device/subsysnqn")" = "$1" ] && [ -b "/dev/${disk##*/}" ] &&
                echo "/dev/${disk##*/}"
        done
        true
    """
    failure = f"no block device appeared for {nqn} on {machine.name}"
    return wait_until(lambda: machine.shell(script, nqn).split(), failure)[0]


@contextlib.contextmanager
def _kernel(job: Job) -> Iterator[Prepared]:
    export = job.export
    assert export
    connect = ["nvme", "connect", "-n", export.nqn, "-t", export.transport]
    connect += ["-a", export.address, "-s", str(export.port)]
    connect += ["--hdr-digest", "--data-digest"] if job.load.digests else []
    try:
        job.machine.run(connect)
        device = _connected_device(job.machine, export.nqn)
        with _fio(job, {"ioengine": "libaio", "filename": device}) as prepared:
            yield prepared
    finally:
        job.machine.run(["nvme", "disconnect", "-n", export.nqn])


def _local(job: Job) -> contextlib.AbstractContextManager[Prepared]:
    assert job.path
    return _fio(job, {"ioengine": "libaio", "filename": fio_filename(job.path)})


def _parse_rate(load: Load, output: str) -> Metrics:
    rate = float(output)
    if rate == 0:
        raise BenchError("no I/O completed")
    return {
        "iops": rate,
        "mib_per_s": rate * load.size / MIB,
        "mean_us": load.depth * load.connections / rate * 1e6,
    }


@contextlib.contextmanager
def _ceiling(job: Job) -> Iterator[Prepared]:
    load = job.load
    request = COMMAND_PDU_BYTES + (load.size if load.writes else 0)
    reply = RESPONSE_PDU_BYTES + (0 if load.writes else load.size)
    milliseconds = math.ceil(job.seconds * 1000)
    numbers = (job.cores[0], job.target_cores[0], request, reply, load.depth, milliseconds)
    yield [_program("ceiling", job.machine), *map(str, numbers)], partial(_parse_rate, load)


@contextlib.contextmanager
def _iscsi_load(job: Job) -> Iterator[Prepared]:
    export, load = job.export, job.load
    assert export
    command: list[Path | str] = ["taskset", "-c", core_list(job.cores)]
    command += [_program("iscsi-load", job.machine), export.address, str(export.port), export.nqn]
    command += [load.pattern, str(load.depth), str(load.connections)]
    command += [str(math.ceil(job.seconds * 1000))]
    yield job.machine.command(command), partial(_parse_rate, load)


HOSTS: dict[str, Callable[[Job], contextlib.AbstractContextManager[Prepared]]] = {
    "perf": _perf,
    "spdk-perf": _spdk_perf,
    "fio": _our_engine,
    "spdk-fio": _spdk_engine,
    "kernel": _kernel,
    "local": _local,
    "ceiling": _ceiling,
    "iscsi-load": _iscsi_load,
}


def duration(host: str, seconds: float) -> float:
    """The perf tools take whole seconds."""
    return math.ceil(seconds) if host.endswith("perf") else seconds


def combine(parts: Sequence[Metrics]) -> Metrics:
    """Several hosts as one: rates add up, and a percentile is the worst host's."""
    if not all(part["iops"] > 0 for part in parts):
        raise BenchError("no I/O completed")
    total = {
        name: (sum if name in ADDITIVE else max)([part[name] for part in parts])
        for name in parts[0]
    }
    total["mean_us"] = sum(part["mean_us"] * part["iops"] for part in parts) / total["iops"]
    return total


def execute(host: str, prepared: Sequence[Prepared], seconds: float) -> Metrics:
    with contextlib.ExitStack() as stack:
        running = [(stack.enter_context(started(command)), parse) for command, parse in prepared]
        timeout_s = seconds + COMMAND_TIMEOUT_S
        with interrupts.allowed():
            return combine([parse(output_of(each, host, timeout_s)) for each, parse in running])
