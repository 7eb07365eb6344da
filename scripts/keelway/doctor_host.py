"""Why a host cannot see a subsystem. The checks follow the order of the target's own."""

import argparse
import difflib
import ipaddress
import shlex
from collections.abc import Iterator

from . import inventory, text
from .client import Json
from .daemon import Daemon, rpc_command
from .finding import Finding, of_missing
from .system import System, read


def _near_miss(name: str, known: list[str]) -> str | None:
    """NQNs share long beginnings, so the last part counts too."""
    tails = [each for each in known if each.rpartition(":")[2].lower() == name.lower()]
    folded = {each.lower(): each for each in known}
    close = difflib.get_close_matches(name.lower().strip(), folded, n=1, cutoff=0.9)
    return tails[0] if tails else folded[close[0]] if close else None


def _listed(listeners: list[Json]) -> str:
    return ", ".join(map(text.listener, listeners))


class _Case:
    def __init__(
        self, system: System, daemon: Daemon, subsystem: Json, options: argparse.Namespace
    ) -> None:
        self.system = system
        self.options = options
        self.host: str = options.host
        self.nqn: str = subsystem["nqn"]
        self.limit = subsystem["max_cntlid"] - subsystem["min_cntlid"] + 1
        self.facts = inventory.describe_subsystem(daemon, subsystem, inventory.secure_ports(daemon))
        self.entry: Json = next((h for h in subsystem["hosts"] if h["nqn"] == self.host), {})
        self.keys = [key["name"] for key in daemon.ask("keyring_get_keys") if not key["removed"]]
        self.connections = [each for each in self.facts["connections"] if each["host"] == self.host]
        self.is_local = bool(self.connections) or self.host == read(
            system.root / "etc/nvme/hostnqn"
        )
        self.listeners: list[Json] = self.facts["listeners"]
        self.kept = [c for c in inventory.missing(daemon) if c["params"].get("nqn") == self.nqn]
        self.groups = {each["nsid"]: each.get("anagrpid") for each in subsystem["namespaces"]}
        self.visible = [
            each["nsid"]
            for each in self.facts["namespaces"]
            if each["only_for"] is None or self.host in each["only_for"]
        ]

    def _rpc(self, method: str, *words: object) -> str:
        return rpc_command(self.options, method, self.nqn, *words)

    def _missing(self, method: str, is_fatal: bool) -> list[Finding]:
        """What the state file would add with that method for this host, if it could."""
        return [
            of_missing(call, "problem" if is_fatal else "warning", self.options)
            for call in self.kept
            if call["method"] == method and call["params"].get("host", self.host) == self.host
        ]

    def _lacks(self, role: str) -> bool:
        """A psk may also be a file's path, which is read once."""
        name = self.entry.get(role)
        return name is not None and not name.startswith("/") and name not in self.keys

    def _lost_key(self, check: str, role: str, is_fatal: bool) -> Finding:
        return Finding(
            check,
            "problem" if is_fatal else "warning",
            f"the host's {role} is {self.entry[role]}, which is no longer in the keyring",
            "Add it again:",
            rpc_command(self.options, "keyring_file_add_key", self.entry[role], "PATH"),
        )

    def reach(self) -> Iterator[Finding]:
        add = self._rpc("nvmf_subsystem_add_listener", "-t", "tcp", "-a", "ADDRESS", "-s", 4420)
        remedy = "Listen on an address that the host can reach:"
        if self.facts["allow_any_host"]:
            remedy = f"The subsystem admits any host, so first consider naming them. {remedy}"
        outer = [
            each for each in self.listeners if not ipaddress.ip_address(each["address"]).is_loopback
        ]
        is_cut_off = not (self.listeners if self.is_local else outer)
        missing = self._missing("nvmf_subsystem_add_listener", is_cut_off)
        yield from missing
        if missing and is_cut_off:
            return
        if not self.listeners:
            yield Finding("listener", "problem", "the subsystem has none", remedy, add)
        elif self.is_local or outer:
            self.listeners = self.listeners if self.is_local else outer
            yield Finding("listener", "ok", _listed(self.listeners))
        else:
            message = (
                f"only on loopback ({_listed(self.listeners)}), which no other machine reaches"
            )
            yield Finding("listener", "problem", message, remedy, add)

    def admission(self) -> Iterator[Finding]:
        if missing := self._missing("nvmf_subsystem_add_host", not self.facts["allow_any_host"]):
            yield from missing
        elif self.entry or self.facts["allow_any_host"]:
            yield Finding("access", "ok", f"{'this' if self.entry else 'any'} host is allowed")
        else:
            close = _near_miss(self.host, self.facts["allowed_hosts"])
            message = "the host is not allowed" + (f", though {close} is" if close else "")
            command = self._rpc("nvmf_subsystem_add_host", self.host)
            yield Finding("access", "problem", message, "Allow it:", command)
        if not self.connections and len(self.facts["connections"]) >= self.limit:
            message = f"all {self.limit} controller IDs of the subsystem are in use"
            remedy = "Disconnect another host, or make the subsystem with a higher max_cntlid."
            yield Finding("controllers", "problem", message, remedy)

    def tls(self) -> Iterator[Finding]:
        if not (secure := [each for each in self.listeners if each["tls"]]):
            return
        plain = [each for each in self.listeners if not each["tls"]]
        if "psk" in self.entry and not self._lacks("psk"):
            yield Finding(
                "tls",
                "note",
                f"{_listed(secure)} requires TLS",
                f"The host needs the key {self.entry['psk']}, tlshd, and `nvme connect --tls`.",
            )
            return
        self.listeners = plain
        if "psk" in self.entry:
            yield self._lost_key("tls", "psk", is_fatal=not plain)
        else:
            yield Finding(
                "tls",
                "warning" if plain else "problem",
                f"{_listed(secure)} requires TLS, and the host has no psk",
                "Add a key with keyring_file_add_key, remove the host if it is listed, and then:",
                self._rpc("nvmf_subsystem_add_host", self.host, "--psk", "KEY"),
            )

    def authentication(self) -> Iterator[Finding]:
        if self._lacks("dhchap_key"):
            yield self._lost_key("authentication", "dhchap_key", is_fatal=True)
        elif self._lacks("dhchap_ctrlr_key"):
            # It stops only a host that asks the target to prove itself.
            yield self._lost_key("authentication", "dhchap_ctrlr_key", is_fatal=False)
        if not self._lacks("dhchap_key") and "dhchap_key" in self.entry:
            yield Finding(
                "authentication",
                "note",
                f"the host must prove the key {self.entry['dhchap_key']}",
                "Give it to `nvme connect --dhchap-secret`. The daemon logs why a proof fails.",
            )

    def namespaces(self) -> Iterator[Finding]:
        every = [each["nsid"] for each in self.facts["namespaces"]]
        missing = self._missing("nvmf_subsystem_add_ns", is_fatal=not self.visible)
        yield from missing
        if not every and not missing:
            command = self._rpc("nvmf_subsystem_add_ns", "DISK")
            yield Finding("namespaces", "problem", "the subsystem has none", "Add one:", command)
        if self.visible:
            yield Finding("namespaces", "ok", f"{', '.join(map(str, self.visible))} visible")
        if hidden := [nsid for nsid in every if nsid not in self.visible]:
            yield Finding(
                "namespaces",
                "note" if self.visible else "problem",
                f"{', '.join(map(str, hidden))} hidden from the host",
                "To show one:",
                self._rpc("nvmf_ns_add_host", hidden[0], self.host),
            )

    def ana(self) -> Iterator[Finding]:
        for nsid in self.visible:
            closed = [
                listener
                for listener in self.listeners
                if {"nsid": nsid, "state": "inaccessible"} in listener["ana"]
            ]
            if closed:
                method = "nvmf_subsystem_listener_set_ana_state"
                group = ["-g", self.groups[nsid]]
                yield Finding(
                    "ana",
                    "problem" if closed == self.listeners else "note",
                    f"namespace {nsid} is inaccessible through {_listed(closed)}",
                    "Unless another target or listener is meant to serve it:",
                    self._rpc(method, *text.address_flags(closed[0]), "-n", "optimized", *group),
                )

    def verdict(self) -> Finding:
        if self.connections:
            places = ", ".join(each["address"] for each in self.connections)
            return Finding("connection", "ok", f"the host is connected, from {places}")
        listener = min(self.listeners, key=lambda each: (each["tls"], self._closed_count(each)))
        listener = listener | {"address": self.system.address_for_hosts(listener["address"])}
        words = text.connect_words(listener, self.nqn, self.host)
        words += ["--tls"] * listener["tls"]
        words += ["--dhchap-secret", "SECRET"] * ("dhchap_key" in self.entry)
        return Finding(
            "connection",
            "ok",
            "the host is not connected, but the target would admit it",
            "If this fails on the host, look at routes, firewalls and the daemon's log:",
            shlex.join(words),
        )

    def _closed_count(self, listener: Json) -> int:
        return sum(each["state"] == "inaccessible" for each in listener["ana"])


def examine(system: System, daemon: Daemon, options: argparse.Namespace) -> list[Finding]:
    subsystems = {each["nqn"]: each for each in inventory.subsystems(daemon)}
    if options.subsystem not in subsystems:
        close = _near_miss(options.subsystem, list(subsystems))
        remedy = f"Did you mean {close}?" if close else "`keelway ls` lists the subsystems."
        return [Finding("subsystem", "problem", f"there is no {options.subsystem}", remedy)]
    case = _Case(system, daemon, subsystems[options.subsystem], options)
    # Each of reach() and tls() leaves only the listeners that the host can use.
    checks = (case.reach, case.admission, case.tls, case.authentication, case.namespaces, case.ana)
    findings = [finding for check in checks for finding in check()]
    if case.listeners and all(each.status != "problem" for each in findings):
        findings.append(case.verdict())
    return findings
