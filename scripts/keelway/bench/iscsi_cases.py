"""iSCSI against SPDK, core for core, and against NVMe-oF as in StarWind's report."""

from collections.abc import Callable, Iterable

from .context import Context
from .model import ISCSI, Case, Load, Point, Side
from .workload_cases import LOCAL, device_loads

LOADS = tuple(
    Load(pattern, depth=32, connections=sessions)
    for sessions in (1, 4)
    for pattern in ("randread", "randwrite")
)
# SPDK's engine brings libiscsi, so no case needs root or the kernel's initiator.
PROTOCOLS = (
    Side("iSCSI", "spdk-fio", "keelway", ISCSI),
    Side("NVMe/TCP", "fio"),
    Side("NVMe/RDMA", "fio", transport="rdma"),
    LOCAL,
)


def _against_spdk(host: str, loads: Iterable[Load]) -> tuple[Point, ...]:
    sides = (Side("Keelway", host, "keelway", ISCSI), Side("SPDK", host, "spdk", ISCSI))
    return tuple(Point(load.label, load, sides) for load in loads)


def _core() -> Case:
    text = "One RAM disk and one core. iscsi_load, which sends in batches, drives both targets."
    points = _against_spdk("iscsi-load", LOADS)
    return Case("iscsi-core", "iSCSI against SPDK", text, points, kind="cost")


def _libiscsi(context: Context) -> Case:
    text = (
        "One RAM disk and one core. SPDK's fio engine drives both targets through libiscsi, "
        "which is the limit unless the host has more cores than the target."
    )
    points = _against_spdk("spdk-fio", map(context.spread, LOADS))
    return Case("iscsi-libiscsi", "iSCSI against SPDK, through libiscsi", text, points, kind="cost")


def _protocols(context: Context) -> Case:
    points = tuple(
        Point(load.label, load, PROTOCOLS, context.aio_disk, needs_all_sides=False)
        for load in device_loads(context)
    )
    text = (
        "One fio job through Keelway's aio back end by each protocol, and through libaio. The "
        "initiator is SPDK's engine with libiscsi for iSCSI, and Keelway's engine for NVMe."
    )
    return Case("iscsi-protocols", "iSCSI, NVMe/TCP and NVMe/RDMA", text, points)


def _build(context: Context) -> list[Case]:
    context.require_no_choices("iscsi")
    return [_core(), _libiscsi(context), _protocols(context)]


BUILDERS: dict[str, Callable[[Context], list[Case]]] = {"iscsi": _build}
