"""What a benchmark is made of: cases hold points, and a point runs one load on each side."""

from dataclasses import dataclass

KIB = 1024
MIB = 1024 * KIB
PATTERNS = ("read", "write", "rw", "randread", "randwrite", "randrw")
PERCENTILES = ("50", "99", "99.9", "99.99", "99.999")
TRANSPORTS = ("tcp", "rdma")
ISCSI = "iscsi"  # The transport of a side, but not a choice in the settings.
DISKS = ("ram", "null", "aio", "uring", "device")
TARGET_NAMES = {"keelway": "Keelway", "spdk": "SPDK", "kernel": "Linux"}
HOST_NAMES = {
    "perf": "nvme_perf",
    "fio": "Keelway's fio engine",
    "spdk-perf": "spdk_nvme_perf",
    "spdk-fio": "SPDK's fio engine",
    "kernel": "Linux host",
}

Metrics = dict[str, float]


class BenchError(Exception):
    """A failure whose text is all that the user needs."""


class NotRunError(Exception):
    """Why this machine or these settings cannot run something."""


def size_text(size: int) -> str:
    return f"{size / MIB:g} MiB" if size >= MIB else f"{size / KIB:g} KiB"


@dataclass(frozen=True)
class Load:
    pattern: str = "randread"
    size: int = 4 * KIB
    depth: int = 128  # On each connection.
    connections: int = 1  # With fio, each is a thread.
    read_percent: int = 70  # For rw and randrw.
    digests: bool = False
    host_cores: int = 1
    sizes: tuple[tuple[int, int], ...] = ()  # A mix: each size and its percentage.
    random_percent: int = 100  # Of a mix.

    @property
    def writes(self) -> bool:
        return self.pattern not in ("read", "randread")

    @property
    def label(self) -> str:
        order = "random" if self.pattern.startswith("rand") else "sequential"
        action = self.pattern.removeprefix("rand")
        if action == "rw":
            action = f"{self.read_percent}/{100 - self.read_percent}"
        work = f"mixed {action}" if self.sizes else f"{size_text(self.size)} {order} {action}"
        connections = f", {self.connections} connections" if self.connections > 1 else ""
        digests = ", digests" if self.digests else ""
        return f"{work}, depth {self.depth}{connections}{digests}"


@dataclass(frozen=True)
class Side:
    """Besides HOST_NAMES, the host may be "local", "ceiling", "idle", "bdevperf" or
    "iscsi-load"."""

    name: str
    host: str = "perf"
    target: str | None = "keelway"
    transport: str = "tcp"
    mtu: int | None = None  # If set, the two ends are joined by a veth pair.
    backlog_depth: int = 0  # Of each queue that reads the point's limited devices meanwhile.
    upgrades: bool = False  # A new process takes the target over during the run.


@dataclass(frozen=True)
class Limit:
    """Null devices with a rate limit each."""

    devices: int
    iops: int
    # The point's load goes to them as a "rival", to its own disk as a "neighbour", or nowhere.
    measured: str | None = None
    queues: int = 1  # To each.


@dataclass(frozen=True)
class Guests:
    """vhost-user controllers, each with a RAM disk or an equal part of one."""

    device_type: str
    count: int = 1
    per_disk: int = 1
    iops_limit: int = 0  # Of each.

    @property
    def label(self) -> str:
        count = f", {self.count} guests" if self.count > 1 else ""
        limit = f" at {self.iops_limit:,} IOPS" if self.iops_limit else ""
        return f"virtio-{self.device_type}{count}{limit}"


@dataclass(frozen=True)
class Point:
    label: str
    load: Load
    sides: tuple[Side, ...]  # The first is compared with each of the others.
    disk: str = "ram"
    target_cores: int = 1
    x: float | None = None
    needs_all_sides: bool = True
    limit: Limit | None = None
    guests: Guests | None = None
    is_upgrade: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    description: str
    points: tuple[Point, ...]
    kind: str = "compare"
    metric: str = "iops"
    x_label: str | None = None
    knee_ceiling_us: float | None = None
