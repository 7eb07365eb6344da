"""The `keelway` command. Each sub-command's module adds its own arguments."""

import argparse
import io
import os
import signal
import sys

from . import completion, doctor, export, ls, pci, top, unexport
from .client import ADDRESS_RULE, CommandError
from .daemon import reason
from .system import RefusalError, System
from .text import tell

TARGET_COMMANDS = {
    "export": ("serve a file or block device over NVMe-oF", export.add_arguments),
    "unexport": ("undo an export, and keep the data", unexport.add_arguments),
    "ls": ("list disks, exports, listeners and connected hosts", ls.add_arguments),
    "top": ("show live rates, latency and core load", top.add_arguments),
    "doctor": ("check the machine, or why a host cannot see a subsystem", doctor.add_arguments),
}


def _print_completion(system: System, options: argparse.Namespace) -> None:
    print(completion.bash(make_parser()), end="")


def _add_socket(parser: argparse.ArgumentParser, default: str | None) -> None:
    text = f"the daemon's RPC socket (default: {ADDRESS_RULE})"
    parser.add_argument("-s", "--socket", default=default, help=text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="keelway",
        description="Exports disks, and inspects a Keelway target and its machine.",
        epilog="`keelway COMMAND -h` tells more. keelway-rpc does everything else.",
    )
    _add_socket(parser, None)
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, (summary, add_arguments) in TARGET_COMMANDS.items():
        # A shortened flag that works today could become ambiguous in a later release.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        add_arguments(command)
        _add_socket(command, argparse.SUPPRESS)
    pci.add_actions(commands.add_parser("pci", help="list, bind and unbind local NVMe drives"))
    script = commands.add_parser("completion", help="print the completion script for bash")
    script.set_defaults(run=_print_completion)
    return parser


def main(arguments: list[str], system: System | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if "run" not in options:
        parser.exit(2, parser.format_help())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.run(system or System(), options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Our reader, such as head, has had enough. Python would flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (RefusalError, CommandError, OSError) as error:
        for line in filter(None, reason(error).split("\n")):
            tell(f"keelway: {line}")
        return 1
    return 0
