"""The `keelway` command. Each sub-command's module adds its own parser."""

import argparse
import sys

from . import pci
from .system import RefusalError, System


def main(arguments: list[str], system: System | None = None) -> int:
    parser = argparse.ArgumentParser(prog="keelway", description="Prepares a machine for Keelway.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    pci.add_actions(commands.add_parser("pci", help="list, bind and unbind local NVMe drives"))
    options = parser.parse_args(arguments)
    try:
        options.run(system or System(), options)
    except (RefusalError, OSError) as error:
        for line in str(error).splitlines():
            print(f"keelway: {line}", file=sys.stderr)
        return 1
    return 0
