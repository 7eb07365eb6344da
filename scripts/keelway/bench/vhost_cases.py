"""vhost-user against SPDK: core for core, and the workloads of Intel's vhost-scsi report."""

from collections.abc import Callable, Iterable

from .context import Context
from .model import Case, Guests, Load, Point, Side

SIDES = (Side("Keelway", "bdevperf", "keelway", "vhost"), Side("SPDK", "bdevperf", "spdk", "vhost"))
DEVICE_TYPES = ("blk", "scsi")
DEPTH = 32
PUBLISHED_LIMIT = 20_000
# Low enough for one core on each side to serve 96 guests.
MODEST_LIMIT = 2000
SAME_HOST = "SPDK's bdevperf drives both targets through its virtio initiator."


def _point(guests: Guests, load: Load, cores: int = 1, x: int | None = None) -> Point:
    label = f"{guests.label}: {load.label}" + (f", {cores} cores" if cores > 1 else "")
    return Point(label, load, SIDES, target_cores=cores, x=x, guests=guests)


def _compared(name: str, title: str, text: str, points: Iterable[Point]) -> Case:
    return Case(name, title, f"{text} {SAME_HOST}", tuple(points), kind="cost")


def _core(_: Context) -> Case:
    points = (
        _point(Guests(kind), Load(pattern, depth=DEPTH))
        for kind in DEVICE_TYPES
        for pattern in ("randread", "randwrite")
    )
    text = "One RAM disk and one core. Where the initiator is the limit, compare the time per I/O."
    return _compared("vhost-core", "vhost against SPDK", text, points)


def _controllers(_: Context) -> Case:
    points = (_point(Guests(kind, 96, per_disk=4), Load(depth=DEPTH)) for kind in DEVICE_TYPES)
    text = "One core serves them all at once, each from a quarter of a RAM disk."
    return _compared("vhost-controllers", "96 vhost controllers", text, points)


def _limits(context: Context) -> Case:
    shapes = [(96, MODEST_LIMIT), *((count, PUBLISHED_LIMIT) for count in (24, 48, 72, 96))]
    load = Load(depth=DEPTH, host_cores=max(1, context.host_cores))
    points = tuple(
        _point(Guests("scsi", count, 4, iops), load, context.target_cores) for count, iops in shapes
    )
    text = (
        "How far the worst guest is from its limit, with every core in use. Where the limits add "
        f"up to more than the machine can do, this is the shortfall. {SAME_HOST}"
    )
    return Case("vhost-limits", "Guests with rate limits", text, points, metric="off_limit_percent")


def _scaling(_: Context) -> Case:
    guests = Guests("scsi", 48, per_disk=2)
    points = tuple(_point(guests, Load(depth=DEPTH, host_cores=n), n, n) for n in (1, 2, 4, 6, 8))
    text = f"The initiator has as many cores as the target. {SAME_HOST}"
    return Case(
        "vhost-scaling", "vhost core scaling", text, points, "curve", "iops", "Target cores"
    )


def _depth(_: Context) -> Case:
    points = (_point(Guests("scsi", 2, per_disk=2), Load(depth=depth)) for depth in (1, 8, DEPTH))
    text = f"Each has half of it. SPDK counts too little busy time at shallow depths. {SAME_HOST}"
    return Case("vhost-depth", "Two guests on one disk", text, tuple(points))


def _most(context: Context) -> Case:
    guests = Guests("scsi", 48, per_disk=2)
    loads = (
        Load(pattern, depth=DEPTH, host_cores=max(1, context.host_cores))
        for pattern in ("randread", "randwrite", "randrw")
    )
    points = (_point(guests, load, context.target_cores) for load in loads)
    return _compared("vhost-most", "vhost on the whole machine", "Every core is in use.", points)


def _build(context: Context) -> list[Case]:
    context.require_no_choices("vhost")
    return [make(context) for make in (_core, _controllers, _limits, _scaling, _depth, _most)]


BUILDERS: dict[str, Callable[[Context], list[Case]]] = {"vhost": _build}
