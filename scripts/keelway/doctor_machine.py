"""Whether the machine has what the target's configuration needs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from . import inventory, text
from .client import Json
from .daemon import Daemon, Process
from .finding import Finding
from .pci_device import VFIO, Device, drives
from .system import System, read

# The buffers of a reactor with both transports at their defaults.
LOCKED_PER_REACTOR = 118 << 20
ROCE_MTU = 4200
IOMMU_REMEDY = "Turn on VT-d or AMD-Vi in the firmware and, on Intel, boot with intel_iommu=on."


@dataclass
class Usage:
    """Empty without a daemon."""

    process: Process | None = None
    reactors: list[Json] = field(default_factory=list)
    pcie: list[str] = field(default_factory=list)
    rdma: bool = False
    vhost: bool = False
    ram_disk_bytes: int = 0
    listeners: list[Json] = field(default_factory=list)


def usage_of(system: System, daemon: Daemon) -> Usage:
    reactors = daemon.ask("framework_get_reactors")
    controllers = daemon.ask("bdev_nvme_get_controllers")
    paths = [path["trid"] for each in controllers for path in each["ctrlrs"]]
    transports = daemon.ask("nvmf_get_transports")
    disks = inventory.disks(daemon)
    return Usage(
        process=Process.of(system, reactors),
        reactors=reactors["reactors"],
        pcie=[each["traddr"] for each in paths if each["trtype"].lower() == "pcie"],
        rdma=any(each["trtype"].lower() == "rdma" for each in [*paths, *transports]),
        vhost=bool(inventory.vhost(daemon)),
        ram_disk_bytes=sum(each["size_bytes"] for each in disks if each["type"] == "malloc"),
        listeners=[
            inventory.address(address)
            for each in inventory.subsystems(daemon)
            for address in each["listen_addresses"]
        ],
    )


def _hugepages(system: System, usage: Usage) -> Iterator[Finding]:
    def pool(name: str) -> int:
        return sum(
            int(read(each / name) or 0) * int(each.name[len("hugepages-") : -len("kB")]) << 10
            for each in system.sys.glob("kernel/mm/hugepages/hugepages-*kB")
        )

    total, free = pool("nr_hugepages"), pool("free_hugepages")
    used = usage.process.hugepage_bytes() if usage.process else 0
    state = f"{text.size(free)} free of {text.size(total)}" if total else "none are reserved"
    if used:
        yield Finding("hugepages", "ok", f"{state}; the daemon has {text.size(used)}")
    elif free and not usage.process:
        yield Finding("hugepages", "ok", state)
    elif free:
        remedy = "It looks for them when it starts, and its cgroup must allow them."
        yield Finding("hugepages", "note", f"{state}, but the daemon has none", remedy)
    elif usage.pcie or usage.rdma:
        wanted = max(len(usage.reactors) * LOCKED_PER_REACTOR + usage.ram_disk_bytes, 1 << 30)
        yield Finding(
            "hugepages",
            "note",
            f"{state}; they are optional, but give drives and adapters fewer pages to translate",
            "Reserve some, and then restart the daemon:",
            f"sysctl vm.nr_hugepages={(total + wanted) >> 21}",
        )
    else:
        yield Finding("hugepages", "ok", f"{state}; the target needs none")


def _iommu(system: System, usage: Usage) -> Iterator[Finding]:
    bound = [each for each in drives(system) if each.driver() == VFIO]
    if lacking := [each.address for each in bound if each.iommu_group() is None]:
        message = f"there is none for {', '.join(lacking)}, so the target cannot drive that"
        yield Finding("iommu", "problem", message, IOMMU_REMEDY)
    elif bound:
        yield Finding("iommu", "ok", f"on, with {text.counted(len(bound), 'drive')} on {VFIO}")
    elif any(system.sys.glob("kernel/iommu_groups/*")):
        yield Finding("iommu", "ok", f"on; no drive is on {VFIO}")
    elif drives(system):
        message = "off; only `keelway pci bind` needs one, to drive NVMe drives directly"
        yield Finding("iommu", "note", message, IOMMU_REMEDY)
    else:
        yield Finding("iommu", "ok", "off; there is no local NVMe drive that would need one")


def _memlock(system: System, usage: Usage) -> Iterator[Finding]:
    if usage.reactors and not usage.process:
        yield Finding("memlock", "note", "the daemon's process cannot be seen from here")
        return
    process = usage.process or Process(system.proc / "self")
    whose = "the daemon's limit" if usage.process else "this shell's limit"
    limit = process.memlock_bytes()
    if limit is None or process.may_lock_anything():
        why = "is unlimited" if limit is None else "does not apply, given CAP_IPC_LOCK"
        yield Finding("memlock", "ok", f"{whose} {why}")
        return
    state = f"{whose} is {text.size(limit)}"
    remedy = (
        f"Set LimitMEMLOCK=infinity in its systemd unit, or `{process.user()} - memlock unlimited` "
        "in /etc/security/limits.conf, and restart the daemon."
    )
    pinners = bool(usage.pcie) + usage.rdma * max(len(_rdma_devices(system)), 1)
    needed = pinners * (len(usage.reactors) * LOCKED_PER_REACTOR + usage.ram_disk_bytes)
    if limit < needed:
        message = f"{state}, but drives and adapters may lock about {text.size(needed)}"
        yield Finding("memlock", "warning", message, remedy)
    elif pinners and usage.vhost:
        message = f"{state}, and the memory of every vhost guest counts against it"
        yield Finding("memlock", "warning", message, remedy)
    elif pinners:
        yield Finding("memlock", "ok", f"{state}, and it needs about {text.size(needed)}")
    elif _rdma_devices(system) or any(each.driver() == VFIO for each in drives(system)):
        message = f"{state}; RDMA and PCIe drives would need {text.size(LOCKED_PER_REACTOR)} a core"
        yield Finding("memlock", "note", message, remedy)
    else:
        yield Finding("memlock", "ok", f"{state}; only RDMA and PCIe drives lock memory")


def _rdma_devices(system: System) -> list[Path]:
    return sorted(system.sys.glob("class/infiniband/*"))


def _rdma_interface(port: Path) -> str:
    try:
        return read(port / "gid_attrs/ndevs/0")
    except OSError:
        # InfiniBand has none, and says so with EINVAL.
        return ""


def _rdma_port(system: System, port: Path, usage: Usage) -> Finding:
    name = f"{port.parents[1].name} port {port.name}"
    state = read(port / "state").rpartition(" ")[2].lower()
    interface = _rdma_interface(port)
    interfaces = system.interfaces()
    is_used = any(
        each["transport"] == "rdma" and interfaces.get(each["address"]) == interface
        for each in usage.listeners
    )
    if state != "active":
        remedy = "Check the cable and the interface, and on InfiniBand the subnet manager."
        return Finding("rdma", "problem" if is_used else "note", f"{name} is {state}", remedy)
    mtu = int(read(system.sys / f"class/net/{interface}/mtu") or ROCE_MTU)
    if usage.rdma and mtu < ROCE_MTU:
        return Finding(
            "rdma",
            "warning" if is_used else "note",
            f"{name} is active, but at an MTU of {mtu} a 4 KiB block takes several packets",
            "Raise it on the hosts, on the switches and here:",
            f"ip link set {interface} mtu {ROCE_MTU}",
        )
    return Finding("rdma", "ok", f"{name} is active" + f", on {interface}" * bool(interface))


def _rdma(system: System, usage: Usage) -> Iterator[Finding]:
    devices = _rdma_devices(system)
    if not devices and usage.rdma:
        remedy = "Load the adapter's driver; `rdma link` then lists it."
        yield Finding("rdma", "problem", "it is configured, but there is no device", remedy)
    elif not devices:
        yield Finding("rdma", "ok", "there is no device; NVMe/TCP needs none")
    elif not (system.dev / "infiniband/rdma_cm").exists():
        yield Finding(
            "rdma",
            "problem" if usage.rdma else "note",
            "/dev/infiniband/rdma_cm is missing, so programs cannot connect over RDMA",
            "Load its module:",
            "modprobe rdma_ucm",
        )
    for device in devices:
        for port in sorted(device.glob("ports/*")):
            yield _rdma_port(system, port, usage)


def _device_nodes(system: System, usage: Usage) -> dict[str, int]:
    """The NUMA node of each device that the target uses."""
    paths = {address: Device(system, address).path for address in usage.pcie}
    if usage.rdma:
        paths |= {each.name: each / "device" for each in _rdma_devices(system)}
    interfaces = system.interfaces()
    for listener in usage.listeners:
        if name := interfaces.get(listener["address"]):
            paths[name] = system.sys / f"class/net/{name}/device"
    nodes = {name: int(read(path / "numa_node") or -1) for name, path in paths.items()}
    return {name: node for name, node in nodes.items() if node >= 0}


def _numa(system: System, usage: Usage) -> Iterator[Finding]:
    nodes = sorted(system.sys.glob("devices/system/node/node[0-9]*"))
    cpus = {int(each.name[len("node") :]): read(each / "cpulist") for each in nodes}
    if len(cpus) < 2:
        yield Finding("numa", "ok", "there is one node")
        return
    if not usage.reactors:
        layout = "; ".join(f"node {node} has cores {cores or '-'}" for node, cores in cpus.items())
        yield Finding(
            "numa", "note", layout, "Give -m cores on the node of the adapter and drives."
        )
        return
    ours = sorted({each["numa_id"] for each in usage.reactors})
    where = f"the reactors are on node {', '.join(map(str, ours))}"
    far = {name: node for name, node in _device_nodes(system, usage).items() if node not in ours}
    for name, node in far.items():
        remedy = f"Start the daemon with -m cores from [{cpus.get(node, '')}]."
        yield Finding("numa", "warning", f"{name} is on node {node}, but {where}", remedy)
    if not far:
        yield Finding("numa", "ok", f"{where}, and no device in use is known to be elsewhere")


def examine(system: System, usage: Usage) -> Iterator[Finding]:
    for check in (_hugepages, _iommu, _memlock, _rdma, _numa):
        yield from check(system, usage)
