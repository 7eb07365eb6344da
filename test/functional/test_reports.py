"""The log's limits, and the reports of stalled reactors."""

import concurrent.futures
import json
import os
import re
import resource
import select
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from harness import BUILD, nvme, wait_until
from harness.metrics import Endpoint
from harness.nvmf import add_disk, complaints, stopped

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

PLUGIN = BUILD / "test/plugin/stall.so"
LINES_PER_WINDOW = 100
# Long enough for the watchdog to report a stall.
WATCHDOG_PATIENCE_S = 2.5


@pytest.fixture
def endpoint():
    return Endpoint()


@pytest.fixture
def target(start_target, endpoint):
    return start_target("--plugin", PLUGIN, *endpoint.option)


@pytest.fixture
def obstacle(target, tmp_path):
    """The plugin hangs while this file exists."""
    path = tmp_path / "obstacle"
    path.touch()
    yield path
    path.unlink(missing_ok=True)


def flood_counts(log):
    """How many lines of the flood are there, and how many are said to be left out."""
    return log.count("WARNING: flood"), sum(map(int, re.findall(r"Left out (\d+) lines", log)))


def test_a_flood_is_cut_and_counted_and_hides_no_error(target, endpoint):
    assert target.rpc("stall_flood", lines=5000, on_reactor=True)
    assert "ERROR: the flood is over" in target.log()
    wait_until(lambda: sum(flood_counts(target.log())) == 5000, what="the count")
    shown, omitted = flood_counts(target.log())
    assert LINES_PER_WINDOW <= shown < omitted
    assert endpoint.scrape()("log_omitted_lines_total") == omitted
    target.rpc("stall_flood", lines=1, on_reactor=True)
    assert flood_counts(target.log()) == (shown + 1, omitted)


def test_the_count_is_not_lost_at_an_exit(target):
    target.rpc("stall_flood", lines=1000, on_reactor=True)
    target.upgrade()
    target.rpc("stall_flood", lines=1000, on_reactor=True)
    assert target.stop() == 0
    assert sum(flood_counts(target.log())) == 2000


def test_what_the_operator_causes_is_all_logged(start_target, tmp_path):
    calls = [{"method": "bdev_null_delete", "params": {"name": f"N{n}"}} for n in range(300)]
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": calls}]}))
    target = start_target("--plugin", PLUGIN, "-c", config, "--json-ignore-init-errors")
    assert target.log().count("carrying on") == len(calls)
    target.rpc("stall_flood", lines=1000)
    assert flood_counts(target.log()) == (1000, 0)


def test_a_log_that_nobody_reads_stalls_nothing(start_target):
    target = start_target("--plugin", PLUGIN, stderr=subprocess.PIPE)
    target.rpc("stall_flood", lines=10_000)
    assert target.rpc("stall_flood", lines=10, on_reactor=True)
    log = ""
    with target.process.stderr as pipe:
        while log.count("the flood is over") < 2:
            log += os.read(pipe.fileno(), 1 << 20).decode()
        target.process.terminate()
        log += pipe.read().decode()
    shown, omitted = flood_counts(log)
    assert omitted > 0 and shown + omitted == 10_010


def test_a_log_that_nobody_reads_does_not_prevent_the_exit(start_target):
    target = start_target("--plugin", PLUGIN, stderr=subprocess.PIPE)
    with target.process.stderr:
        target.rpc("stall_flood", lines=1000)
        assert target.stop() == 0


def test_a_log_that_nobody_reads_does_not_prevent_giving_up(start_target, tmp_path):
    target = start_target("--plugin", PLUGIN, stderr=subprocess.PIPE)
    status = Path(f"/proc/{target.pid}/status")

    def has_set_its_alarm():
        caught = re.search(r"SigCgt:\s*(\w+)", status.read_text())[1]
        return int(caught, 16) >> (signal.SIGALRM - 1) & 1

    with target.process.stderr:
        target.rpc("stall_flood", lines=1000)
        # What the queue's thread has left of the pipe's last page.
        with open(f"/proc/{target.pid}/fd/2", "wb", buffering=0) as pipe:
            os.set_blocking(pipe.fileno(), False)
            while pipe.write(b"."):
                continue
        target.rpc("stall_service", obstacle=tmp_path)
        target.process.terminate()
        wait_until(has_set_its_alarm)
        target.process.send_signal(signal.SIGALRM)
        assert target.wait() == 0


def test_a_log_that_does_not_block_loses_nothing(start_target):
    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    target = start_target("--plugin", PLUGIN, stderr=theirs)
    os.close(theirs)
    target.rpc("stall_flood", lines=2000)
    log = ""
    with open(ours, "rb"):
        while "the flood is over" not in log:
            assert select.select([ours], [], [], 30)[0]
            log += os.read(ours, 1 << 20).decode()
    assert flood_counts(log) == (2000, 0)


@pytest.mark.parametrize("name", ["SIGABRT", "SIGSEGV", "SIGILL"])
def test_the_lines_before_a_crash_are_kept(start_target, name):
    number = signal.Signals[name]
    target = start_target("--plugin", PLUGIN, stderr=subprocess.PIPE)
    if re.search(r"lib[at]san", Path(f"/proc/{target.pid}/maps").read_text()):
        target.process.stderr.close()
        pytest.skip("a sanitizer handles crashes itself")
    resource.prlimit(target.pid, resource.RLIMIT_CORE, (0, 0))
    with pytest.raises(ConnectionError):
        target.rpc("stall_crash", signal=int(number))
    with target.process.stderr as pipe:
        assert pipe.read().endswith(b"ERROR: the flood is over\n")
    assert target.wait() == -number


def test_a_syslog_that_nobody_reads_stalls_nothing(start_target):
    unshare = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run(
        [*unshare, "mount", "--bind", "/tmp", "/dev"], capture_output=True, check=False
    ).returncode:
        pytest.skip("this machine allows no mount namespace, in which to replace /dev/log")
    with (
        tempfile.TemporaryDirectory(prefix="keelway-") as devices,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog,
    ):
        syslog.bind(f"{devices}/log")
        launcher = [*unshare, "sh", "-c", 'mount --bind "$0" /dev && exec "$@"', devices]
        target = start_target("--plugin", PLUGIN, launcher=launcher)
        target.rpc("stall_flood", lines=2000)
        assert target.rpc("stall_flood", lines=10, on_reactor=True)
        assert flood_counts(target.log()) == (2010, 0)
        syslog.settimeout(30)
        shown = 0
        while shown < 2010:
            shown += b": flood" in syslog.recv(4096)


def stall_reports(target):
    return re.findall(r"WARNING: (The .* is stalled in .*)", target.log())


def function_at(report):
    offset = report.rpartition("+")[2]
    command = ["addr2line", "--functions", "--inlines", "--exe", PLUGIN, offset]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-2]


def test_each_kind_of_callback_is_named_during_its_stall(start_target, tmp_path):
    obstacle = tmp_path / "obstacle"
    obstacle.touch()
    targets = {kind: start_target("--plugin", PLUGIN) for kind in ("task", "timer", "watch")}
    try:
        for kind, target in targets.items():
            target.rpc("stall_service", obstacle=obstacle, kind=kind, spin=kind == "timer")
        for kind, target in targets.items():
            (report,) = wait_until(lambda target=target: stall_reports(target), what="a report")
            assert report.startswith(
                f"The service reactor is stalled in the {kind} of a plugin, inside {PLUGIN}+0x"
            )
            assert function_at(report) == f"hang_in_{kind}"
    finally:
        obstacle.unlink()


def test_a_scrape_does_not_wait_for_a_stalled_reactor(target, endpoint, obstacle, attach):
    queue = attach(target.export(target.rpc("stall_create", obstacle=obstacle))).io_queue()
    request = queue.submit(nvme.flush())
    (report,) = wait_until(lambda: stall_reports(target), what="a report")
    assert re.match(
        r"The reactor on core 0 .* the watch \S+ of lib/nvmf/tcp/\w+\.c, inside ", report
    )
    page = endpoint.scrape()
    assert page("scrape_complete") == page("reactor_stalled", reactor="0") == 1
    with concurrent.futures.ThreadPoolExecutor() as pool:
        # This call waits for the reactor, with the control lock.
        call = pool.submit(target.rpc, "nvmf_get_stats")
        try:
            wait_until(lambda: endpoint.scrape()("scrape_complete") == 0)
            assert endpoint.scrape()("reactor_stalled", reactor="0") == 1
        finally:
            obstacle.unlink()
        call.result()
    queue.wait(request)
    wait_until(lambda: "The reactor on core 0 runs again" in target.log())
    # After a scrape that failed, the next waits only a moment for the lock.
    wait_until(lambda: endpoint.scrape()("scrape_complete") == 1)
    page = endpoint.scrape()
    assert page("reactor_stalls_total", reactor="0") == 1
    assert page("reactor_stalled", reactor="0") == 0
    assert page("reactor_stalls_total", reactor="service") == 0


def test_a_poller_is_named_without_symbols(start_target, attach, tmp_path):
    for path in (PLUGIN, BUILD / "lib/libkeelway.so.1"):
        subprocess.run(["strip", "-o", tmp_path / path.name, path], check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    target = start_target("--plugin", tmp_path / PLUGIN.name, env=environment)
    assert str(tmp_path / "libkeelway") in Path(f"/proc/{target.pid}/maps").read_text()
    obstacle = tmp_path / "obstacle"
    disk = target.rpc("stall_create", obstacle=obstacle, base=add_disk(target, "aio", tmp_path))
    queue = attach(target.export(disk)).io_queue()
    queue.run(nvme.write(0, bytes(4096)))
    obstacle.touch()
    try:
        queue.submit(nvme.read(0, 4096))
        (report,) = wait_until(lambda: stall_reports(target), what="a report")
    finally:
        obstacle.unlink()
    assert re.search(
        rf"the poller \S+ of lib/bdev/file/queue.c, inside {tmp_path}/stall.so", report
    )


def test_sleeping_polling_and_being_stopped_are_no_stalls(start_target):
    idle, polling, halted = (
        start_target(),
        start_target("--always-poll"),
        start_target("--always-poll"),
    )
    with stopped(halted):
        # There is no event to wait for: the test is that none comes.
        time.sleep(WATCHDOG_PATIENCE_S)
    for target in (idle, polling, halted):
        target.rpc("nvmf_get_stats")
        assert target.stop() == 0 and not complaints(target)
