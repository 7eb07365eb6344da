"""`keelway doctor`: what stands in the way of the target, or of one host."""

import argparse
import dataclasses
import json

from . import doctor_host, doctor_machine, inventory
from .client import CommandError, ConnectError
from .daemon import Daemon, reason
from .finding import Finding, Status, of_missing
from .system import RefusalError, System
from .text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", metavar="NQN", help="say why this host cannot see the --subsystem")
    add("--subsystem", metavar="NQN", help="the subsystem that the --host connects to")
    add("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run, refuse_usage=parser.error)


def _examine_machine(system: System, daemon: Daemon, options: argparse.Namespace) -> list[Finding]:
    try:
        version = daemon.ask("spdk_get_version")["version"]
        usage = doctor_machine.usage_of(system, daemon)
        findings = [Finding("daemon", "ok", f"{version}, at {daemon.address}")]
        findings += [of_missing(each, "problem", options) for each in inventory.missing(daemon)]
    except CommandError as error:
        usage = doctor_machine.Usage()
        status: Status = "note" if isinstance(error, ConnectError) else "warning"
        message = "it cannot be asked, so only the machine is checked"
        findings = [Finding("daemon", status, message, reason(error))]
    return [*findings, *doctor_machine.examine(system, usage)]


def _print(finding: Finding) -> None:
    status = finding.status.upper() if finding.status in ("warning", "problem") else finding.status
    print(printable(f"{status:<8} {finding.check}: {finding.message}"))
    if finding.remedy:
        print(" " * 9 + printable(finding.remedy))
    if finding.command:
        print(" " * 11 + printable(finding.command))


def _run(system: System, options: argparse.Namespace) -> None:
    if (options.host is None) != (options.subsystem is None):
        options.refuse_usage("give both --host and --subsystem, or neither")
    with Daemon(options.socket) as daemon:
        if options.host is None:
            findings = _examine_machine(system, daemon, options)
        else:
            findings = doctor_host.examine(system, daemon, options)
    if options.json:
        print(json.dumps({"findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        for finding in findings:
            _print(finding)
    if any(each.status == "problem" for each in findings):
        raise RefusalError
