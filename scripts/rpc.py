#!/usr/bin/env python3
"""Configures a running nvmf_tgt. It takes the command lines of SPDK's rpc.py."""

import sys

from keelway.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
