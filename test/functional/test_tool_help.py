"""The manual pages, completion, and the choice of a socket."""

import os
import re
import subprocess
import sys

import pytest

from harness.paths import BUILD, ROOT
from harness.tool import TOOL
from keelway import client

RPC = [sys.executable, ROOT / "scripts/rpc.py"]
PAGES = {
    "keelway.1": [TOOL, *([*TOOL, name] for name in ("export", "top")), [*TOOL, "pci", "bind"]],
    "keelway-rpc.1": [RPC, [*RPC, "nvmf_subsystem_add_ns"], [*RPC, "save_config"]],
    "nvmf_tgt.8": [[BUILD / "app/nvmf_tgt"]],
    "nvme_perf.1": [[BUILD / "app/nvme_perf"]],
}


@pytest.mark.parametrize("page", PAGES)
def test_a_page_has_an_entry_for_every_option(page):
    groff = ["groff", "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=500n", BUILD / "man" / page]
    done = subprocess.run(groff, capture_output=True, text=True, check=True)
    assert not done.stderr
    entries = " ".join(re.findall(r"^ {5,7}(-.*)", done.stdout, re.MULTILINE))
    for command in PAGES[page]:
        usage = subprocess.check_output([*command, "--help"], text=True)
        flags = re.findall(r"--[a-z-]+", " ".join(re.findall(r"^ {2,6}(-.*)", usage, re.MULTILINE)))
        assert flags and set(flags) <= set(re.findall(r"--[a-z-]+", entries))


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("keelway un", "unexport"),
        ("keelway -s ls export disk --a", "--address --allow-any-host"),
        ("keelway export --transport ", "tcp rdma"),
        ("keelway export --block-size = 4", "4096"),
        ("keelway export ", ""),
        ("keelway pci ", "status bind unbind"),
        ("keelway pci bind --hu", "--hugepages"),
        ("keelway-rpc -s x bdev_malloc_", "bdev_malloc_create bdev_malloc_delete"),
        ("keelway-rpc bdev_aio_create --rea", "--readonly"),
    ],
)
def test_completion(line, offered):
    script = """
        source "$0"
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        function=$(complete -p "$1" | sed 's/.*-F //; s/ .*//')
        "$function"
        echo "${COMPREPLY[*]}"
    """
    words = line.split(" ")
    command = ["bash", "-euc", script, BUILD / "man" / words[0], *words]
    assert subprocess.check_output(command, text=True).strip() == offered


def test_both_programs_take_the_socket_from_the_environment(target, tmp_path):
    for program, word in ((TOOL, "ls"), (RPC, "spdk_get_version")):
        for chosen, flags in ((target.socket_path, []), (tmp_path, ["-s", target.socket_path])):
            environment = os.environ | {"KEELWAY_SOCKET": str(chosen)}
            subprocess.run([*program, *flags, word], env=environment, check=True)


def test_another_users_socket_does_not_hide_the_service(tmp_path, monkeypatch):
    default, service = tmp_path / "spdk", tmp_path / "service"
    monkeypatch.delenv("KEELWAY_SOCKET", raising=False)
    monkeypatch.setattr(client, "DEFAULT_ADDRESS", str(default))
    monkeypatch.setattr(client, "SERVICE_ADDRESS", str(service))
    default.touch()
    service.touch()
    assert client.Client().address == str(default)
    monkeypatch.setattr("os.geteuid", lambda: default.stat().st_uid + 1)
    assert client.Client().address == str(service)
    service.unlink()
    assert client.Client().address == str(default)


def test_the_default_socket(target, tmp_path, monkeypatch):
    monkeypatch.delenv("KEELWAY_SOCKET", raising=False)
    monkeypatch.setattr(client, "DEFAULT_ADDRESS", str(tmp_path / "spdk"))
    monkeypatch.setattr(client, "SERVICE_ADDRESS", str(tmp_path / "service"))
    with pytest.raises(client.ConnectError, match="systemctl start keelway"):
        client.Client().call("spdk_get_version")
    assert client.Client().address == str(tmp_path / "service")
    # A target that starts while the client is retrying.
    monkeypatch.setattr("time.sleep", lambda _: (tmp_path / "spdk").symlink_to(target.socket_path))
    with client.Client(retries=1) as connection:
        assert connection.call("framework_get_reactors")["pid"] == target.pid
    monkeypatch.undo()
