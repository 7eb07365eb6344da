"""Names, figures and addresses as people read them."""

import sys

from .client import Json


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else "?" for each in text)


def tell(message: str) -> None:
    """For the user's eyes: standard output is kept for what a script would read."""
    print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)


def size(count: float) -> str:
    units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"]
    while count >= 1024 and len(units) > 1:
        count /= 1024
        units.pop(0)
    return f"{count:.1f}".removesuffix(".0") + " " + units[0]


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def endpoint(address: str, port: object) -> str:
    return f"[{address}]:{port}" if ":" in address.strip("[]") == address else f"{address}:{port}"


def listener(entry: Json) -> str:
    return f"{entry['transport']} {endpoint(entry['address'], entry['port'])}"


def address_flags(entry: Json) -> list[str]:
    """A listener, as both nvme-cli and rpc.py take it."""
    return ["-t", entry["transport"], "-a", entry["address"], "-s", str(entry["port"])]


def connect_words(entry: Json, nqn: str, host: str | None) -> list[str]:
    """The command that connects a Linux host to that listener."""
    host_flags = ["--hostnqn", host] if host else []
    return ["nvme", "connect", *address_flags(entry), "-n", nqn, *host_flags]


def kept_call(call: Json) -> str:
    return f"{call['name']} (kept call {call['id']}): {call['reason']}"
