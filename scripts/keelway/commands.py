"""The entry points of the commands that pip installs. Each imports only its own modules."""

import sys


def keelway() -> int:
    from .tool import main

    return main(sys.argv[1:])


def keelway_rpc() -> int:
    from .cli import main

    return main(sys.argv[1:])
