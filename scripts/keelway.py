#!/usr/bin/env python3
"""The `keelway` command. The package of the same name, beside it, does the work."""

import sys

from keelway.tool import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
