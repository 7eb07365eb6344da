#!/usr/bin/env python3
"""Regenerates rpc.py's method descriptions and docs/rpc.md from the built nvmf_tgt."""

import argparse
import os
import subprocess
import tempfile
from pathlib import Path

from keelway import methods, reference
from keelway.client import Client

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build",
        type=Path,
        default=os.environ.get("KEELWAY_BUILD") or ROOT / "build",
        help="the build folder (default: $KEELWAY_BUILD, or build)",
    )
    program = parser.parse_args().build / "app/nvmf_tgt"
    if not program.exists():
        parser.error(f"there is no {program}; run scripts/setup.sh")

    with tempfile.TemporaryDirectory() as directory:
        address = f"{directory}/rpc.sock"
        with subprocess.Popen([program, "-r", address, "--silence-noticelog"]) as target:
            try:
                with Client(address, retries=50) as client:
                    described = client.call("rpc_describe_methods")
            finally:
                target.terminate()
    Path(methods.DESCRIPTIONS).write_text(reference.as_json(described), encoding="utf-8")
    (ROOT / "docs/rpc.md").write_text(reference.as_markdown(described), encoding="utf-8")


if __name__ == "__main__":
    main()
