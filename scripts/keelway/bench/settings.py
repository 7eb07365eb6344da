"""The settings of a run, and the TOML files that hold them."""

import ipaddress
import os
import re
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .model import (
    DISKS,
    HOST_NAMES,
    PATTERNS,
    TARGET_NAMES,
    TRANSPORTS,
    BenchError,
    Load,
)

ROOT = Path(__file__).resolve().parents[3]
Table = dict[str, Any]
# A key's rule is its type or its choices. Whole numbers are positive, unless a range is given.
Rules = dict[str, type | range | tuple[str, ...]]

TOP: Rules = {
    "seconds": float,
    "warmup": range(86400),
    "pairs": int,
    "build": str,
    "spdk": str,
    "steps": str,
    "knee_us": float,
    "target": dict,
    "device": dict,
    "host": list,
    "case": list,
}
TARGET: Rules = {"address": str, "cores": list, "disk_mib": int, "directory": str}
DEVICE: Rules = {"path": str, "disposable": bool, "precondition": bool, "precondition_limit": int}
HOST: Rules = {"ssh": str, "ssh_command": list, "cores": list, "build": str, "spdk": str}
SIDE: Rules = {"transport": TRANSPORTS, "host": tuple(HOST_NAMES), "target": tuple(TARGET_NAMES)}
CASE: Rules = SIDE | {"name": str, "against": dict, "loads": list, "disk": DISKS}
LOAD: Rules = {
    "pattern": PATTERNS,
    "size": range(512, 1 << 30, 512),
    "depth": int,
    "connections": int,
    "read_percent": range(101),
    "digests": bool,
    "host_cores": int,
}
KINDS = {
    int: "a whole number above 0",
    float: "a number above 0",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


@dataclass(frozen=True)
class Device:
    path: Path
    disposable: bool = False
    precondition: bool = False
    precondition_limit: int = 7200


@dataclass(frozen=True)
class Host:
    ssh: str | None = None
    ssh_command: tuple[str, ...] = ("ssh",)
    cores: tuple[int, ...] = ()
    build: str | None = None
    spdk: str | None = None


@dataclass
class Settings:
    seconds: float = 0.5
    warmup: int = 0
    pairs: int = 9
    build: Path = field(
        default_factory=lambda: Path(os.environ.get("KEELWAY_BUILD") or ROOT / "build").resolve()
    )
    spdk: Path | None = None
    steps: Path = ROOT / "examples/bench/steps.toml"
    knee_us: float = 1000
    address: str = "127.0.0.1"
    cores: tuple[int, ...] = ()
    disk_mib: int = 512
    directory: Path = Path("/var/tmp")
    device: Device | None = None
    hosts: tuple[Host, ...] = (Host(),)
    cases: tuple[Table, ...] = ()


def _fault(value: object, rule: type | range | tuple[str, ...]) -> str | None:
    if isinstance(rule, tuple):
        return None if value in rule else f"one of {', '.join(rule)}"
    if isinstance(rule, range):
        kind = "a whole number" if rule.step == 1 else f"a multiple of {rule.step}"
        fits = type(value) is int and value in rule
        return None if fits else f"{kind} from {rule[0]} to {rule[-1]}"
    if type(value) is not rule and (rule, type(value)) != (float, int):
        return KINDS[rule]
    if rule is not bool and isinstance(value, int | float) and not 0 < value < float("inf"):
        return KINDS[rule]
    return None


def _checked(table: object, rules: Rules, where: str, required: str | None = None) -> Table:
    if not isinstance(table, dict):
        raise BenchError(f"{where} must be a table")
    for key, value in table.items():
        if key not in rules:
            raise BenchError(f"{where} has no key {key!r}; choose from {', '.join(rules)}")
        if fault := _fault(value, rules[key]):
            raise BenchError(f"{where}: {key} must be {fault}, not {value!r}")
    if required and required not in table:
        raise BenchError(f"{where} needs {required}")
    if not all(type(core) is int and core >= 0 for core in table.get("cores", ())):
        raise BenchError(f"{where}: cores must be a list of core numbers")
    if len(set(table.get("cores", ()))) < len(table.get("cores", ())):
        raise BenchError(f"{where}: cores names a core twice")
    words = table.get("ssh_command", ["ssh"])
    if not words or not all(isinstance(word, str) for word in words):
        raise BenchError(f"{where}: ssh_command must be a list of words")
    return {key: tuple(each) if isinstance(each, list) else each for key, each in table.items()}


def _read(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None


def _device(table: Table, path: Path) -> Device:
    values = _checked(table, DEVICE, f"{path}: [device]", required="path")
    device = Device(**values | {"path": path.parent.resolve() / values["path"]})
    if device.precondition and not device.disposable:
        raise BenchError(
            f"{path}: preconditioning overwrites all of {device.path}; it needs disposable = true"
        )
    return device


def _case(table: object, path: Path) -> Table:
    case = _checked(table, CASE, f"{path}: [[case]]", required="name")
    where = f"{path}: case {case['name']!r}"
    if not re.fullmatch(r"[\w-]+", case["name"]):
        raise BenchError(f"{where}: a name is made of letters, digits, - and _")
    _checked(case.get("against", {}), SIDE, f"{where}: against")
    loads = [Load(**_checked(each, LOAD, f"{where}: a load")) for each in case.get("loads", ())]
    return case | {"loads": loads}


def read_settings(path: Path) -> Settings:
    values = _checked(_read(path), TOP, str(path))
    values |= _checked(values.pop("target", {}), TARGET, f"{path}: [target]")
    try:
        ipaddress.ip_address(values.get("address", Settings.address))
    except ValueError as error:
        raise BenchError(f"{path}: [target]: address: {error}") from None
    for key in values.keys() & {"build", "spdk", "steps", "directory"}:
        values[key] = path.parent.resolve() / values[key]
    if "device" in values:
        values["device"] = _device(values["device"], path)
    hosts = [Host(**_checked(each, HOST, f"{path}: [[host]]")) for each in values.pop("host", ())]
    if any(host.ssh for host in hosts) and "address" not in values:
        raise BenchError(f"{path}: hosts over ssh need the target's address in [target]")
    if sum(not host.ssh for host in hosts) > 1:
        raise BenchError(f"{path}: only one [[host]] can be local; give the others ssh")
    cases = tuple(_case(each, path) for each in values.pop("case", ()))
    return Settings(**values, hosts=tuple(hosts) or (Host(),), cases=cases)


def read_steps(path: Path) -> list[tuple[Load, bool]]:
    """Each step's load, and whether it asks for the nine-stream mix."""
    steps = []
    for table in _checked(_read(path), {"step": list}, str(path), required="step")["step"]:
        values = _checked(table, LOAD | {"mix": bool}, f"{path}: [[step]]")
        mix = values.pop("mix", False)
        steps.append((Load(**values), mix))
    return steps
