"""`keelway ls` and `top`."""

import contextlib
import json
import os
import pty
import select
import subprocess
import termios

import pytest

from harness import iscsi, nvme, wait_until
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import OTHER_HOST, add_disk, add_namespace, add_ram_disk
from harness.tool import TOOL, keelway, keelway_json

pytest_plugins = ["harness.nvmf_fixtures"]

# The daemon refuses ASCII's control characters in a name, but not these.
MARKUP = "[red]a[/b]:smile:\u202e"
SHOWN = "[red]a[/b]:smile:?"


def test_ls_shows_every_kind_of_export(vhost, attach, closing, tmp_path):
    target = vhost.target
    served = target.export(add_disk(target, "aio", tmp_path, readonly=True))
    add_namespace(target, served, add_ram_disk(target, "Private"), no_auto_visible=True)
    target.rpc("nvmf_ns_add_host", nqn=served.nqn, nsid=2, host=OTHER_HOST)
    attach(served).io_queue()
    node = iscsi.export(target, add_ram_disk(target, "Lun"))
    closing(iscsi.Initiator(node)).login()
    vhost.guest(add_ram_disk(target, "Virtual"))
    add_ram_disk(target, "Spare", block_size=4096)

    lines = keelway(target, "ls", env=os.environ | {"PYTHONIOENCODING": "ascii"}).stdout
    for line in [
        f"|- Disk0  16 MiB  512-byte blocks  aio {tmp_path}/Disk0  read-only",
        "`- Spare  16 MiB  4096-byte blocks  malloc  (not exported)",
        f"`- {served.nqn}",
        "   |- namespace 1: Disk0",
        f"   |- namespace 2: Private  only for {OTHER_HOST}",
        f"   |- listener: tcp 127.0.0.1:{served.port}",
        "   |- allowed: any host",
        f"   `- connected: {HOST_NQN}  from 127.0.0.1 to tcp 127.0.0.1:{served.port}  1 I/O queue",
        "   |- LUN 0: Lun",
        f"   |- listener: tcp {node.portal}",
        "   `- connected: 127.0.0.1",
        "   |- disk: Virtual",
        "   `- connected: 1 guest",
    ]:
        assert line in lines.splitlines()
    found = keelway_json(target, "ls")
    assert [each["host"] for each in found["nvmf"][0]["connections"]] == [HOST_NQN]
    sizes = {each["name"]: each["size_bytes"] for each in found["disks"]}
    assert sizes["Disk0"] == (tmp_path / "Disk0").stat().st_size


def test_names_stay_text(target, attach, tmp_path):
    assert "keelway export PATH" in keelway(target, "ls").stdout
    path = tmp_path / "a\x1b[2J\nb"
    path.write_bytes(bytes(512))
    target.rpc("bdev_aio_create", name=MARKUP, filename=path, block_size=512)
    host = f"nqn.2016-06.io.keelway:{MARKUP}".encode().decode("latin-1")
    attach(target.export(MARKUP), hostnqn=host)
    shown = keelway(target, "ls").stdout
    assert "a?[2J?b" in shown and f"keelway:{SHOWN}" in shown
    shown += keelway(target, "top", "-n", 1, "-i", 0.01).stdout
    shown += keelway(target, "unexport", path, status=1).stderr
    assert shown.replace("\n", "").isprintable() and "\nkeelway: b" not in shown
    assert keelway(target, "unexport", "a\u2028b\nc", status=1).stderr.count("\n") == 1


@contextlib.contextmanager
def running(target, *words, **streams):
    command = [*TOOL, "top", "-s", target.socket_path, "-i", "0.02", *words]
    with subprocess.Popen(command, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def test_top_counts_every_io(target, attach, tmp_path):
    queue = attach(target.export(add_disk(target, "aio", tmp_path))).io_queue()
    queue.run(nvme.write(0, bytes(512)))
    with running(target, "--json", "-n", "0", stdout=subprocess.PIPE) as process:
        reports = map(json.loads, process.stdout)
        assert next(reports)["disks"][0]["write_iops"] == 0
        queue.run_all([nvme.read(0, 4096)] * 30 + [nvme.write(0, bytes(8192))] * 10)
        seen = dict.fromkeys(["read_iops", "write_iops", "write_bytes_per_second"], 0)
        latencies, loads = [], []
        for report in reports:
            (disk,) = report["disks"]
            for name in seen:
                seen[name] += round(
                    disk[name] * report["seconds"] / (8192 if "byte" in name else 1)
                )
            latencies.append((disk["write_latency_us"], disk["write_iops"] * report["seconds"]))
            loads.append(report["cores"][0]["busy_percent"])
            if seen["read_iops"] >= 30 and min(seen.values()) >= 10:
                break
    assert list(seen.values()) == [30, 10, 10]
    assert (report["nvmf_controllers"], report["nvmf_io_queues"]) == (1, 1)
    assert all(0 <= load <= 100 for load in loads)
    stats = target.rpc("bdev_get_iostat")
    (disk,) = stats["bdevs"]
    low, high = (disk[f"{end}_write_latency_ticks"] / stats["tick_rate"] for end in ("min", "max"))
    assert all(low - 1e-6 < us / 1e6 < high + 1e-6 for us, count in latencies if count)


def test_top_rides_out_an_upgrade_and_a_restart(target, start_target):
    with running(target, "--json", "-n", "0", stdout=subprocess.PIPE) as process:
        pids = (json.loads(line)["pid"] for line in process.stdout)
        assert next(pids) == target.pid
        target.upgrade()
        assert target.pid in pids
        target.kill()
        restarted = start_target()
        os.rename(restarted.socket_path, target.socket_path)
        assert restarted.pid in pids


@pytest.mark.parametrize("lacks_rich", [False, True])
def test_top_on_a_terminal(target, tmp_path, lacks_rich):
    add_ram_disk(target, MARKUP)
    (tmp_path / "rich.py").write_text("raise ModuleNotFoundError")
    environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(tmp_path) * lacks_rich}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    settings = termios.tcgetattr(theirs)
    screen = bytearray()

    def shown():
        while select.select([ours], [], [], 0)[0]:
            screen.extend(os.read(ours, 1 << 16))
        return screen.decode(errors="replace")

    with running(target, stdin=theirs, stdout=theirs, stderr=theirs, env=environment) as process:
        wait_until(lambda: SHOWN in shown(), what="the disk's row")
        assert ("\x1b[?1049h" in shown()) != lacks_rich
        if not lacks_rich:
            os.write(ours, b"q")
            wait_until(lambda: shown() and process.poll() is not None, what="top to quit")
            assert process.returncode == 0 and "\x1b[?1049l" in shown()
            assert termios.tcgetattr(theirs) == settings
    os.close(ours)
    os.close(theirs)
