"""scripts/demo.sh, run for real. scripts/test.sh has already done its set-up step."""

import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD, ROOT, wait_until


@pytest.fixture
def scratch():
    """The demo's TMPDIR: short enough for a socket, and with a space to trip on."""
    with tempfile.TemporaryDirectory(prefix="keelway ") as directory:
        yield Path(directory)
        for pid in processes_using(directory):
            os.kill(pid, signal.SIGKILL)


def processes_using(scratch):
    """Finds the demo's children by the TMPDIR that they inherited."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            if f"TMPDIR={scratch}".encode() in path.read_bytes().split(b"\0"):
                pids.append(int(path.parent.name))
        except OSError:
            continue
    return pids


def start_demo(scratch, *args, build=BUILD):
    return subprocess.Popen(
        [ROOT / "scripts/demo.sh", "--no-setup", *args],
        cwd="/",
        env=os.environ | {"TMPDIR": str(scratch), "KEELWAY_BUILD": str(build)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(demo, status):
    output = demo.communicate()[0]
    assert demo.returncode == status, output
    return output


def assert_nothing_is_left(scratch):
    assert processes_using(scratch) == []
    assert list(scratch.iterdir()) == []


def test_verifies_measures_and_cleans_up(scratch):
    output = finish(start_demo(scratch), 0)
    assert "Wrote 128 MiB, read it back and verified it." in output
    rows = re.findall(r"^4 KiB (\w+) at depth (\d+) +(.+)$", output, re.MULTILINE)
    assert {row[:2] for row in rows} == {
        (pattern, depth) for pattern in ("randread", "randwrite") for depth in ("1", "128")
    }
    for _, _, figures in rows:
        iops, _, mean_us, p99_us = map(float, figures.split())
        assert min(iops, mean_us, p99_us) > 0
    assert_nothing_is_left(scratch)


def test_keep_serves_until_stopped_as_it_says(scratch):
    output = finish(start_demo(scratch, "--keep"), 0)
    address, port, nqn = re.search(
        r"nvme connect -t tcp -a (\S+) -s (\d+) -n (\S+)", output
    ).groups()
    look, stop = output.splitlines()[-2:]
    socket.create_connection((address, int(port))).close()
    assert nqn in subprocess.check_output(["bash", "-c", look], text=True)

    subprocess.run(["bash", "-c", stop], check=True)
    wait_until(lambda: not processes_using(scratch), what="the target to exit")
    assert_nothing_is_left(scratch)


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGTERM])
def test_cleans_up_when_interrupted(scratch, signal_number):
    demo = start_demo(scratch, "--keep")
    wait_until(lambda: any(scratch.glob("*/fio.out")), what="fio to start")
    demo.send_signal(signal_number)
    finish(demo, 128 + signal_number)
    assert_nothing_is_left(scratch)


def test_fails_and_cleans_up_when_fio_fails(scratch, tmp_path):
    (tmp_path / "app").symlink_to(BUILD / "app")
    (tmp_path / "fio_plugin").mkdir()
    (tmp_path / "fio_plugin/keelway_bdev.so").write_text("not a library")
    output = finish(start_demo(scratch, "--keep", build=tmp_path), 1)
    assert "fio failed" in output
    assert "nvme connect" not in output
    assert_nothing_is_left(scratch)
