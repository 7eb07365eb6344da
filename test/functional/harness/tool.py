"""The `keelway` command, run as a user does."""

import json
import subprocess
import sys

from .paths import ROOT

TOOL = [sys.executable, str(ROOT / "scripts/keelway.py")]


def keelway(target, *words, status=0, **options):
    """Returns the finished process, which must have exited with `status`."""
    command = [*TOOL, "-s", target.socket_path, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def keelway_json(target, *words, **options):
    return json.loads(keelway(target, *words, "--json", **options).stdout)
