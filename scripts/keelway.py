#!/usr/bin/env python3
"""Prepares a machine for Keelway. The package of the same name, beside it, does the work."""

import sys

from keelway.tool import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
