"""Builds configuration files for the tests, and reads a target's own back."""

import json
import subprocess

from harness import BUILD

NQN = "nqn.2018-09.io.spdk:cnode1"


def call(method, /, **params):
    return {"method": method, "params": params} if params else {"method": method}


def document(**subsystems):
    entries = [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]
    return {"subsystems": entries}


def as_json(**subsystems):
    return json.dumps(document(**subsystems), indent=2)


def null_disk(name, **params):
    return call("bdev_null_create", **{"name": name, "num_blocks": 64, "block_size": 512} | params)


def write(tmp_path, content):
    """The name says nothing of the format, which has to be told from the content."""
    path = tmp_path / "bdev.conf"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def line_of(text, part):
    return text[: text.index(part)].count("\n") + 1


def saved(target):
    names = [entry["subsystem"] for entry in target.rpc("framework_get_subsystems")]
    return document(**{name: target.rpc("framework_get_config", name=name) for name in names})


def disks(target):
    return {b["name"]: (b["num_blocks"], b["block_size"]) for b in target.rpc("bdev_get_bdevs")}


def refusal(tmp_path, path, *args):
    """What nvmf_tgt says when it does not start from the file."""
    command = [BUILD / "app/nvmf_tgt", "-r", "rpc.sock", "-c", path, *args]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, errors="replace", timeout=60, check=False
    )
    assert result.returncode == 1, result.stderr
    return result.stderr
