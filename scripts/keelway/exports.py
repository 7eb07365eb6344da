"""Tells what `keelway export` made from everything else that a target has."""

from . import export_path, inventory
from .client import Json
from .daemon import Daemon
from .system import RefusalError
from .text import printable

# Marks the subsystems that export made. It is saved with them, so it can never change.
MODEL = "Keelway export"


def is_ours(disk: Json) -> bool:
    is_file = disk["type"] in ("aio", "uring")
    return is_file and disk["name"] == export_path.bdev_name(disk["source"])


def known_disks(daemon: Daemon) -> list[Json]:
    """With the files that the state file keeps while they cannot be opened."""
    missing = [
        {"name": params["name"], "source": params["filename"], "uuid": params.get("uuid")}
        | {"type": kind, "missing": call["reason"]}
        for call in inventory.missing(daemon)
        for kind in ("aio", "uring")
        if call["method"] == f"bdev_{kind}_create" and (params := call["params"])
    ]
    return inventory.disks(daemon) + missing


def find_disk(disks: list[Json], *paths: str) -> Json | None:
    found = [
        disk
        for disk in disks
        if disk["type"] in ("aio", "uring")
        and any(export_path.is_same(disk["source"], path) for path in paths)
    ]
    return max(found, key=is_ours, default=None)


def serial(disk: Json) -> str:
    return str(disk["uuid"]).replace("-", "")[:20]


def was_made_for(subsystem: Json, disk: Json) -> bool:
    return (subsystem["model_number"], subsystem["serial_number"]) == (MODEL, serial(disk))


def find_subsystem(daemon: Daemon, disk: Json) -> Json | None:
    return next((each for each in inventory.subsystems(daemon) if was_made_for(each, disk)), None)


def foreign(daemon: Daemon, disk: Json) -> RefusalError:
    users = inventory.users(inventory.gather(daemon)).get(disk["name"])
    return RefusalError(
        f"{printable(disk['source'])} is already the disk {disk['name']}"
        + (f", in {', '.join(users)}" if users else "")
        + "\n`keelway export` did not make that; use keelway-rpc to change or delete it."
    )


def kept_calls(daemon: Daemon, method: str, nqn: str) -> list[Json]:
    calls = inventory.missing(daemon)
    return [each for each in calls if each["method"] == method and each["params"]["nqn"] == nqn]
