"""`keelway ls`: a tree of disks, exports, listeners and connected hosts."""

import argparse
import json
import sys
from collections.abc import Iterator

from . import inventory, text
from .client import Json
from .daemon import Daemon
from .system import System
from .text import printable

Tree = tuple[str, list["Tree"]]

# A branch and the last one, and then what goes below each.
LINES = ("├─ ", "└─ ", "│  ", "   ")
ASCII_LINES = ("|- ", "`- ", "|  ", "   ")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _leaf(*parts: object) -> Tree:
    return "  ".join(str(part) for part in parts if part), []


def _disk(disk: Json, is_used: bool) -> Tree:
    return _leaf(
        disk["name"],
        text.size(disk["size_bytes"]),
        f"{disk['block_size']}-byte blocks",
        f"{disk['type']} {disk['source'] or ''}".strip(),
        disk["read_only"] and "read-only",
        not is_used and "(not exported)",
    )


def _namespace(namespace: Json) -> Tree:
    hosts = namespace["only_for"]
    shown = None if hosts is None else f"only for {', '.join(hosts)}" if hosts else "hidden"
    return _leaf(f"namespace {namespace['nsid']}: {namespace['disk']}", shown)


def _listener(listener: Json) -> Tree:
    states = sorted({each["state"] for each in listener.get("ana", [])})
    return _leaf(
        f"listener: {text.listener(listener)}",
        listener.get("tls") and "TLS",
        states and f"ANA {', '.join(states)}",
    )


def _subsystem(subsystem: Json) -> Tree:
    allowed = ["any host"] if subsystem["allow_any_host"] else subsystem["allowed_hosts"]
    return subsystem["nqn"], [
        *(list(map(_namespace, subsystem["namespaces"])) or [_leaf("no namespace")]),
        *(list(map(_listener, subsystem["listeners"])) or [_leaf("no listener")]),
        *(_leaf(f"allowed: {host}") for host in allowed or ["no host"]),
        *(
            _leaf(
                f"connected: {each['host']}",
                f"from {each['address']} to {text.listener(each['listener'])}",
                text.counted(each["io_queues"], "I/O queue"),
            )
            for each in subsystem["connections"]
        ),
    ]


def _iscsi_node(node: Json) -> Tree:
    return node["name"], [
        *(_leaf(f"LUN {each['lun']}: {each['disk']}") for each in node["luns"]),
        *map(_listener, node["listeners"]),
        *(_leaf(f"connected: {each['address']}") for each in node["connections"]),
    ]


def _vhost_controller(controller: Json) -> Tree:
    guests = controller["guests"]
    return f"{controller['name']}  virtio-{controller['type']}", [
        *(_leaf(f"disk: {name}") for name in controller["disks"]),
        _leaf(f"socket: {controller['socket']}"),
        *([_leaf(f"connected: {text.counted(guests, 'guest')}")] if guests else []),
    ]


def _draw(branches: list[Tree], indent: str, lines: tuple[str, ...]) -> Iterator[str]:
    for index, (label, children) in enumerate(branches, 1):
        is_last = index == len(branches)
        yield indent + lines[is_last] + printable(label)
        yield from _draw(children, indent + lines[2 + is_last], lines)


def _run(system: System, options: argparse.Namespace) -> None:
    with Daemon(options.socket) as daemon:
        found = inventory.gather(daemon)
    if options.json:
        print(json.dumps(found, indent=2))
        return
    users = inventory.users(found)
    sections = {
        "Disks": [_disk(each, bool(users[each["name"]])) for each in found["disks"]],
        "Missing": [_leaf(text.kept_call(each)) for each in found["missing"]],
        "NVMe-oF": list(map(_subsystem, found["nvmf"])),
        "iSCSI": list(map(_iscsi_node, found["iscsi"])),
        "vhost": list(map(_vhost_controller, found["vhost"])),
    }
    lines = LINES if sys.stdout.encoding.lower().startswith("utf") else ASCII_LINES
    for title, branches in sections.items():
        if branches:
            print(title, *_draw(branches, "", lines), sep="\n")
    if not any(sections.values()):
        print("The target has no disks or exports. `keelway export PATH` makes one.")
