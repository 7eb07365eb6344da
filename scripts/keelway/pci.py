"""`keelway pci`: moves NVMe drives between the kernel's driver and vfio-pci."""

import argparse
import contextlib
import errno
import json
import os
import pwd
import re
from collections.abc import Iterator
from pathlib import Path

from .pci_device import VFIO, Device, drives
from .pci_users import Users
from .system import RefusalError, System, read
from .text import printable

HUGEPAGE_MIB = 2
HUGEPAGES = "kernel/mm/hugepages/hugepages-2048kB"
# VFIO takes a group only if no member has a driver that does DMA.
HARMLESS_DRIVERS = (None, "pci-stub")
NO_IOMMU = (
    "it has no IOMMU; turn on VT-d or AMD-Vi in the firmware and, on Intel, boot with "
    "intel_iommu=on, or leave the drive with the kernel and use bdev_uring_create"
)
MEMLOCK = """\
VFIO locks all of the target's I/O memory, so {user} needs a memlock limit above that amount:
  in /etc/security/limits.conf, from the next login:  {user} - memlock unlimited
  or in a systemd unit:                               LimitMEMLOCK=infinity"""


def _address(text: str) -> str:
    match = re.fullmatch(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a PCI address, such as 0000:17:00.0; `keelway pci status` lists them"
        )
    return f"{int(match[1] or '0', 16):04x}:{match[2]}"


def _mebibytes(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of MiB; write digits alone")
    return int(text)


def _user(text: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(text)) if text.isdecimal() else pwd.getpwnam(text)
    except KeyError:
        raise argparse.ArgumentTypeError(f"there is no user {text!r}") from None


def add_actions(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    status = actions.add_parser("status", help="list the NVMe drives, and what is using them")
    status.add_argument("--json", action="store_true", help="print JSON")
    status.set_defaults(run=_status)
    bind = actions.add_parser("bind", help="take idle drives from the kernel, for Keelway")
    bind.add_argument(
        "--hugepages", type=_mebibytes, metavar="MIB", help="grow the hugepage pool to this size"
    )
    bind.add_argument("--user", type=_user, help="let this user open the drives")
    bind.set_defaults(run=_bind)
    unbind = actions.add_parser("unbind", help="give drives back to the kernel")
    unbind.set_defaults(run=_unbind)
    for action in (bind, unbind):
        action.add_argument(
            "addresses", nargs="+", type=_address, metavar="ADDRESS", help="such as 0000:17:00.0"
        )


def _hugepage_mib(system: System, name: str) -> int:
    return int(read(system.sys / HUGEPAGES / name) or 0) * HUGEPAGE_MIB


def _describe(drive: Device, users: Users) -> dict[str, object]:
    def attribute(name: str) -> str | None:
        return next((printable(read(each / name)) for each in drive.controllers()), None)

    return {
        "address": drive.address,
        "driver": drive.driver(),
        "numa_node": drive.numa_node(),
        "iommu_group": drive.iommu_group(),
        "model": attribute("model"),
        "serial": attribute("serial"),
        "disks": drive.disks(),
        "in_use": users.of(drive),
    }


def _cell(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(value) or "-"
    return "-" if value is None else str(value)


def _status(system: System, options: argparse.Namespace) -> None:
    users = Users(system)
    found = [_describe(drive, users) for drive in drives(system)]
    total, free = (_hugepage_mib(system, name) for name in ("nr_hugepages", "free_hugepages"))
    if options.json:
        hugepages = {"total_mib": total, "free_mib": free}
        print(json.dumps({"drives": found, "hugepages": hugepages}, indent=2))
        return
    if found:
        rows = [[name.upper() for name in found[0]]]
        rows += [[_cell(value) for value in drive.values()] for drive in found]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths)).rstrip())
    else:
        print("No NVMe drives.")
    print(f"Hugepages: {total} MiB, of which {free} MiB are free.")
    if found and not system.is_privileged():
        print("Only root sees the processes of other users.")


def _refuse(problems: list[str]) -> None:
    if problems:
        raise RefusalError("\n".join([*problems, "nothing was changed"]))


def _named_drives(system: System, addresses: list[str]) -> list[Device]:
    named = [Device(system, address) for address in dict.fromkeys(addresses)]
    problems = [
        f"{each.address}: {'not an NVMe drive' if each.path.exists() else 'no such PCI device'}; "
        "`keelway pci status` lists the drives"
        for each in named
        if not each.is_drive()
    ]
    if not system.is_privileged():
        problems.append("only root can bind and unbind drives; use sudo")
    _refuse(problems)
    return named


def _claim(system: System, node: Path, claims: contextlib.ExitStack) -> Iterator[str]:
    """The kernel knows users that no list shows: another container's mounts, ZFS, Btrfs pools."""
    try:
        claims.callback(os.close, system.claim(node))
    except OSError as error:
        if error.errno == errno.EBUSY:
            yield f"in use: the kernel says that {node} is busy"
        else:
            yield f"cannot tell whether it is in use: {node}: {error.strerror}"


def _use_problems(drive: Device, users: Users) -> list[str]:
    problems = [f"in use: {user}" for user in users.of(drive)]
    if not problems and drive.group_node().exists():
        with contextlib.ExitStack() as claims:
            problems += _claim(drive.system, drive.group_node(), claims)
    return problems


def _group_problems(drive: Device, named: list[Device], for_user: bool) -> Iterator[str]:
    if drive.iommu_group() is None:
        yield NO_IOMMU
    for other in drive.neighbours():
        driver = other.driver()
        if other in named or other.is_bridge() or driver in HARMLESS_DRIVERS:
            continue
        shares = f"it shares IOMMU group {drive.iommu_group()} with {other.address}"
        remedy = "name that drive too, or move" if other.is_drive() else "move"
        if driver != VFIO:
            yield f"{shares}, which {driver} drives; {remedy} one of them to another slot"
        elif for_user:
            yield f"{shares}, which the user would get too; {remedy} one of them to another slot"


def _check_bind(named: list[Device], for_user: bool, claims: contextlib.ExitStack) -> None:
    """The disks stay claimed, so that nothing mounts one between the check and the change."""
    system = named[0].system
    users = Users(system)
    problems = []
    claimed = set()
    for drive in named:
        found = list(_group_problems(drive, named, for_user))
        if drive.driver() != VFIO or for_user:
            found += _use_problems(drive, users)
        for controller in drive.controllers():
            # Its disks may be about to appear, and to be mounted.
            if (state := read(controller / "state")) in ("new", "connecting", "resetting"):
                found.append(f"{controller.name} is in the state '{state}'; try again")
        for disk in drive.disks():
            if not found and disk not in claimed:
                found += _claim(system, system.dev / disk, claims)
                claimed.add(disk)
        problems += [f"{drive.address}: {problem}" for problem in found]
    _refuse(problems)


def _move(drive: Device, override: str, probe: bool = True) -> None:
    """An override, unlike a new device ID, leaves other drives of the same model alone."""
    system = drive.system
    system.write(drive.path / "driver_override", override)
    if drive.driver():
        system.write(drive.path / "driver/unbind", drive.address)
    if probe:
        system.write(system.pci / "drivers_probe", drive.address)


def _check_driver(drive: Device, driver: str) -> None:
    if drive.driver() != driver:
        raise RefusalError(f"{drive.address}: {driver} did not take the drive; dmesg may say why")


def _restore(drive: Device, driver: str | None, override: str) -> None:
    if drive.driver() != driver:
        _move(drive, driver or "", probe=driver is not None)
    drive.system.write(drive.path / "driver_override", override)
    if driver:
        _check_driver(drive, driver)


def _reserve_hugepages(system: System, mib: int, undo: contextlib.ExitStack) -> None:
    pool = system.sys / HUGEPAGES / "nr_hugepages"
    before = read(pool)
    if not before:
        raise RefusalError("this kernel has no 2 MiB hugepages; leave out --hugepages")
    if int(before) * HUGEPAGE_MIB >= mib:
        return
    undo.callback(system.write, pool, before)
    system.write(pool, str(-(-mib // HUGEPAGE_MIB)))
    if (got := _hugepage_mib(system, "nr_hugepages")) < mib:
        raise RefusalError(
            f"the kernel found only {got} of {mib} MiB for hugepages; ask for less, or reserve "
            "them at boot with hugepages=N"
        )


def _bind(system: System, options: argparse.Namespace) -> None:
    named = _named_drives(system, options.addresses)
    with contextlib.ExitStack() as undo:
        with contextlib.ExitStack() as claims:
            _check_bind(named, options.user is not None, claims)
            system.load_module(VFIO)
            system.load_module("vfio_iommu_type1")
            if options.hugepages:
                _reserve_hugepages(system, options.hugepages, undo)
            for drive in named:
                if drive.driver() != VFIO:
                    undo.callback(_restore, drive, drive.driver(), drive.override())
                    _move(drive, VFIO)
                    _check_driver(drive, VFIO)
        for node in {drive.group_node() for drive in named if options.user}:
            undo.callback(system.give, node, node.stat().st_uid)
            system.give(node, options.user.pw_uid)
        undo.pop_all()
    owner = f", for {options.user.pw_name}" if options.user else ""
    for drive in named:
        print(f"{drive.address}: bound to {VFIO}{owner}")
    if options.hugepages:
        print(f"Hugepages: {_hugepage_mib(system, 'nr_hugepages')} MiB")
    if options.user:
        print(MEMLOCK.format(user=options.user.pw_name))


def _unbind(system: System, options: argparse.Namespace) -> None:
    named = _named_drives(system, options.addresses)
    users = Users(system)
    problems = []
    for drive in named:
        if drive.driver() in (VFIO, None):
            problems += [f"{drive.address}: {each}" for each in _use_problems(drive, users)]
        elif drive.driver() != "nvme":
            problems.append(f"{drive.address}: it is bound to {drive.driver()}, not to {VFIO}")
    _refuse(problems)
    system.load_module("nvme")
    for drive in named:
        if drive.driver() != "nvme":
            _move(drive, "")
            _check_driver(drive, "nvme")
        print(f"{drive.address}: bound to nvme")
