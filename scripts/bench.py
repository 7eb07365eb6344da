#!/usr/bin/env python3
"""Measures Keelway and its peers, and writes the results as JSON and as an HTML report."""

import sys

from keelway.bench.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
