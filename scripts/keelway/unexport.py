"""`keelway unexport`: undoes an export, and keeps the data."""

import argparse
import os
import shlex
from typing import Any

from . import export_path, exports, inventory
from .client import Json
from .daemon import Daemon, rpc_command
from .system import RefusalError, System
from .text import printable, tell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="PATH", help="what was exported, or its subsystem's NQN")
    parser.add_argument("-f", "--force", action="store_true", help="disconnect its hosts")
    parser.set_defaults(run=_run)


def _named_disk(system: System, daemon: Daemon, name: str) -> Json:
    disks = exports.known_disks(daemon)
    if disk := exports.find_disk(disks, export_path.lasting(system, name), os.path.abspath(name)):
        if not exports.is_ours(disk):
            raise exports.foreign(daemon, disk)
        return disk
    for subsystem in inventory.subsystems(daemon):
        if subsystem["nqn"] != name:
            continue
        for disk in filter(exports.is_ours, disks):
            if exports.was_made_for(subsystem, disk):
                return disk
        raise RefusalError(f"{name} has no disk from `keelway export`; use keelway-rpc on it")
    raise RefusalError(f"{printable(name)} is not exported; `keelway ls` shows what is")


def _names(disk: Json) -> list[str]:
    """Those by which a call may refer to it."""
    return [name for name in (disk["name"], disk["uuid"]) if name]


def _mentions(value: Any, names: list[str]) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return any(_mentions(each, names) for each in value)
    return value in names


def _kept_users(daemon: Daemon, disk: Json, subsystem: Json | None) -> list[str]:
    """What the state file would put on the disk, and would lose with it."""
    return [
        call["name"]
        for call in inventory.missing(daemon)
        if _mentions(call["params"], _names(disk))
        and call["params"].get("name") not in _names(disk)
        and not (subsystem and call["params"].get("nqn") == subsystem["nqn"])
    ]


def _withdraw(daemon: Daemon, subsystem: Json, disk: Json, options: argparse.Namespace) -> None:
    nqn = subsystem["nqn"]
    if not options.force and (connected := inventory.connections(daemon, nqn)):
        raise RefusalError(
            "".join(f"{each['host']} is connected from {each['address']}\n" for each in connected)
            + f"Run `nvme disconnect -n {shlex.quote(nqn)}` there, or give --force, which fails "
            "the I/O that is under way."
        )
    kept = [
        call["params"]["namespace"]
        for call in exports.kept_calls(daemon, "nvmf_subsystem_add_ns", nqn)
    ]
    if all(each["bdev_name"] in _names(disk) for each in subsystem["namespaces"] + kept):
        daemon.change("nvmf_delete_subsystem", nqn=nqn)
    else:
        # Deleting the bdev removes its namespace.
        delete = rpc_command(options, "nvmf_delete_subsystem", nqn)
        tell(f"The subsystem stays, as other disks were added to it. To delete it: {delete}")


def _run(system: System, options: argparse.Namespace) -> None:
    with Daemon(options.socket) as daemon:
        disk = _named_disk(system, daemon, options.name)
        subsystem = exports.find_subsystem(daemon, disk)
        users = inventory.users(inventory.gather(daemon)).get(disk["name"], [])
        users += _kept_users(daemon, disk, subsystem)
        if others := [each for each in users if not subsystem or each != subsystem["nqn"]]:
            raise RefusalError(
                f"{disk['source']} is also used by {', '.join(others)}, which `keelway export` did "
                "not make; remove it from there first"
            )
        if subsystem:
            _withdraw(daemon, subsystem, disk, options)
        daemon.change(f"bdev_{disk['type']}_delete", name=disk["name"])
    tell(f"{disk['source']} is no longer exported. Its contents are kept.")
