"""--metrics: what it counts, the names in its labels, its server, and live upgrades."""

import base64
import concurrent.futures
import contextlib
import os
import re
import socket
import subprocess
import threading

import pytest

from harness import BUILD, iscsi, nvme, wait_until
from harness.handover import fail_an_upgrade
from harness.ipv6 import needs_ipv6
from harness.metrics import Endpoint
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import KIB, OTHER_HOST, add_disk, add_ram_disk, stopped, wait_for_controllers
from harness.paths import ROOT

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

MAX_CLIENTS = 16


@pytest.fixture
def endpoint():
    return Endpoint()


@pytest.fixture
def target(start_target, endpoint):
    return start_target(*endpoint.option)


@pytest.fixture
def scrape(target, endpoint):
    def settled():
        # A lent read is counted after it is sent.
        target.statistics()
        return endpoint.scrape()

    return settled


def move_bytes(queue, writes, reads):
    for size in writes:
        queue.run(nvme.write(0, os.urandom(size)))
    for size in reads:
        queue.run(nvme.read(0, size))


def traffic(page, prefix, **labels):
    names = ("writes_total", "written_bytes_total", "reads_total", "read_bytes_total")
    return [page(f"nvmf_{prefix}_{name}", **labels) for name in names]


def bdev_figures(page, bdev, operation):
    names = ("operations_total", "bytes_total", "errors_total", "latency_seconds_count")
    return [page(f"bdev_{name}", bdev=bdev, operation=operation) for name in names]


@pytest.mark.parametrize("kind", ["malloc", "aio"])
def test_a_bdev_counts_the_bytes_that_moved(target, scrape, attach, tmp_path, kind):
    export = target.export(add_disk(target, kind, tmp_path))
    assert bdev_figures(scrape(), "Disk0", "read") == [0, 0, 0, None]
    queue = attach(export).io_queue()
    move_bytes(queue, [512, 4 * KIB, 128 * KIB], [4 * KIB, 64 * KIB])
    queue.run_all([nvme.flush(), nvme.write_zeroes(8, 16)])
    expected = {
        "write": [3, 512 + 132 * KIB, 0, 3],
        "read": [2, 68 * KIB, 0, 2],
        "flush": [1, 0, 0, 1],
        "write_zeroes": [1, 8 * KIB, 0, 1],
    }

    def counted():
        page = scrape()
        operations = page.values_of("operation", "bdev_operations_total")
        return {each: bdev_figures(page, "Disk0", each) for each in operations}

    assert counted() == expected
    target.rpc("nvmf_delete_subsystem", nqn=export.nqn)
    assert counted() == expected
    target.rpc(f"bdev_{kind}_delete", name="Disk0")
    assert counted() == {}


def test_errors_and_latency(target, scrape, attach):
    delays = {
        f"{kind}_{way}_latency": 20_000 for kind in ("avg", "p99") for way in ("read", "write")
    }
    target.rpc("bdev_delay_create", base_bdev_name=add_ram_disk(target), name="Slow", **delays)
    target.rpc("bdev_error_create", base_name="Slow")
    queue = attach(target.export("EE_Slow")).io_queue()
    target.rpc("bdev_error_inject_error", name="EE_Slow", io_type="read", error_type="failure")
    assert queue.execute(nvme.read(0, 512)).status != nvme.Status.SUCCESS
    move_bytes(queue, [], [512, 512])
    page = scrape()
    assert bdev_figures(page, "EE_Slow", "read") == [2, 1024, 1, 2]
    assert bdev_figures(page, "Malloc0", "read") == [2, 1024, 0, 2]
    reads = {"bdev": "Slow", "operation": "read"}
    assert page("bdev_latency_seconds_bucket", le="0.016384", **reads) == 0
    assert page("bdev_latency_seconds_bucket", le="16.777216", **reads) == 2
    assert page("bdev_latency_seconds_bucket", le="+Inf", **reads) == 2
    assert page("bdev_latency_seconds_sum", **reads) >= 0.039


def test_the_rpc_statistics_are_apart(target, scrape, queue):
    move_bytes(queue, [512] * 3, [])
    target.rpc("bdev_enable_histogram", name="Malloc0", enable=True)
    target.rpc("bdev_reset_iostat")
    move_bytes(queue, [512] * 2, [])
    assert bdev_figures(scrape(), "Malloc0", "write") == [5, 2560, 0, 5]
    assert target.statistics()["bdevs"][0]["num_write_ops"] == 2
    histogram = target.rpc("bdev_get_histogram", name="Malloc0")["histogram"]
    assert sum(memoryview(base64.b64decode(histogram)).cast("Q")) == 2
    target.rpc("bdev_enable_histogram", name="Malloc0", enable=False)
    move_bytes(queue, [512], [])
    assert bdev_figures(scrape(), "Malloc0", "write") == [6, 3072, 0, 6]


def test_subsystems_and_hosts_keep_their_counts(target, scrape, attach, disk):
    first, other = attach(disk), attach(disk, hostnqn=OTHER_HOST)
    move_bytes(first.io_queue(), [4 * KIB], [512])
    move_bytes(first.io_queue(), [16 * KIB], [])
    move_bytes(other.io_queue(), [], [KIB, KIB])
    subsystem = {"subsystem": disk.nqn}
    host = {"host": HOST_NQN, **subsystem}

    def check(page, controllers, connections):
        assert traffic(page, "host", **host) == [2, 20 * KIB, 1, 512]
        assert traffic(page, "host", host=OTHER_HOST, **subsystem) == [0, 0, 2, 2 * KIB]
        assert traffic(page, "subsystem", **subsystem) == [2, 20 * KIB, 3, 2560]
        assert page("nvmf_host_controllers", **host) == controllers
        assert page("nvmf_host_connections", **host) == connections
        assert page("nvmf_subsystem_controllers", **subsystem) == controllers + 1
        assert page("nvmf_subsystem_connections", **subsystem) == connections + 2

    check(scrape(), 1, 3)
    first.close()
    wait_for_controllers(target, disk, 1)
    check(scrape(), 0, 0)
    attach(disk)
    check(page := scrape(), 1, 1)
    assert page("nvmf_host_controllers_created_total", **host) == 2
    target.rpc("nvmf_delete_subsystem", nqn=disk.nqn)
    assert disk.nqn not in scrape().text


def test_load_and_buffer_waits(target, scrape, attach, tmp_path):
    export = target.export(add_disk(target, "aio", tmp_path), num_shared_buffers=4)
    queue = attach(export).io_queue()
    before = scrape()
    queue.run_all([nvme.read(0, 4 * KIB)] * 64)
    after = scrape()
    assert before("reactor_buffer_waits_total", reactor="0") == 0
    assert 0 < after("reactor_buffer_waits_total", reactor="0") < 64
    busy = [page("reactor_busy_seconds_total", reactor="0") for page in (before, after)]
    assert busy[0] < busy[1]
    version = target.rpc("spdk_get_version")["version"]
    (release,) = after.values_of("version", "build_info")
    assert release in version


def test_promtool_accepts_every_metric_and_hostile_names(vhost, endpoint, attach):
    vhost.target.stop()
    vhost.start(*endpoint.option)
    target = vhost.target
    name = 'a"} 1\\n\\ {caf\u00e9}'
    export = target.export(add_ram_disk(target, name))
    hosts = {
        'q"\\n"} 1': 'q"\\n"} 1',
        "\xc2\x9b": "%C2%9B",
        "%C2%9B": "%25C2%259B",
        "caf\xc3\xa9": "caf\u00e9",
    }
    for raw in ("\nforged 1", "\xc0\xaf\xed\xa0\x80\r\xc2\x9b\xe2\x82"):
        with pytest.raises(CommandError):
            attach(export, hostnqn=OTHER_HOST + raw)
    for raw in hosts:
        move_bytes(attach(export, hostnqn=f"{OTHER_HOST}{raw}").io_queue(), [512], [])
    guest = vhost.guest()
    with iscsi.Initiator(iscsi.export(target, add_ram_disk(target))) as initiator:
        initiator.login().ready(0)
        wait_until(lambda: vhost.controller()["sessions"])
        page = endpoint.scrape()
    page.check_with_promtool()
    assert page("bdev_operations_total", bdev=name, operation="write") == len(hosts)
    assert page.values_of("host", "nvmf_host_writes_total") == {
        OTHER_HOST + shown for shown in hosts.values()
    }
    assert (page("iscsi_sessions"), page("vhost_connections", controller="disk")) == (1, 1)
    assert "\ufffd" not in target.log() and "\nforged" not in target.log()
    assert r"\xc0\xaf\xed\xa0\x80\x0d\xc2\x9b\xe2\x82" in target.log()
    documented = re.findall(r"^\| `(\w+)`", (ROOT / "docs/metrics.md").read_text(), re.MULTILINE)
    assert sorted(re.findall(r"^# TYPE (\w+)", page.text, re.MULTILINE)) == sorted(documented)
    guest.close()
    wait_until(lambda: endpoint.scrape()("iscsi_sessions") == 0)
    wait_until(lambda: endpoint.scrape()("vhost_connections", controller="disk") == 0)


# The server


@needs_ipv6
def test_ipv6(start_target):
    endpoint = Endpoint("::1")
    start_target(*endpoint.option)
    assert endpoint.scrape()("scrape_complete") == 1


def test_other_requests(target, endpoint):
    assert endpoint.request(path="/")[0] == 404
    assert endpoint.request("POST")[0] == 405
    assert endpoint.request("HEAD") == (200, b"")
    for request in (b"\xff\0\r\n\r\n", b"GET /" + b"a" * 20_000):
        with socket.create_connection((endpoint.host, endpoint.port), 30) as client:
            client.sendall(request)
            with contextlib.suppress(ConnectionResetError):
                assert b"keelway_" not in client.recv(4096)
    assert endpoint.scrape()("scrape_complete") == 1


def test_silent_clients_lose_their_places(target, endpoint, closing):
    address = (endpoint.host, endpoint.port)
    silent = [closing(socket.create_connection(address, 30)) for _ in range(MAX_CLIENTS)]
    silent[0].sendall(b"GET /metr")
    assert endpoint.scrape()("scrape_complete") == 1
    assert silent[0].recv(1) == b""


def test_clients_beyond_the_limit_wait_their_turn(target, endpoint, closing):
    address = (endpoint.host, endpoint.port)
    with stopped(target):
        clients = [closing(socket.create_connection(address, 30)) for _ in range(3 * MAX_CLIENTS)]
        for client in clients:
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
    for client in clients:
        assert b" 200 " in client.recv(4096)


@pytest.mark.parametrize("text", ["9420", ":9420", "::1:9420", "127.0.0.1:0", "127.0.0.1:x", None])
def test_a_bad_or_busy_address_stops_the_start(endpoint, text):
    text = text or endpoint.option[1]
    command = [BUILD / "app/nvmf_tgt", "--no-rpc-server", "--metrics", text]
    with socket.create_server((endpoint.host, endpoint.port)):
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 1 and f"ERROR: --metrics '{text}': " in result.stderr


# Live upgrades


def is_refused(endpoint):
    with socket.socket() as client:
        return client.connect_ex((endpoint.host, endpoint.port)) != 0


def test_no_scrape_fails_during_upgrades(target, endpoint):
    done = threading.Event()

    def keep_scraping():
        while not done.is_set():
            assert endpoint.request()[1].endswith((b"complete 1\n", b"complete 0\n"))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        scrapers = [pool.submit(keep_scraping) for _ in range(2)]
        try:
            for _ in range(3):
                target.upgrade()
        finally:
            done.set()
        for scraper in scrapers:
            scraper.result()


def test_a_successor_adds_moves_and_drops_the_address(start_target):
    target = start_target()
    first, second = Endpoint(), Endpoint()
    target.upgrade(*first.option)
    assert first.scrape()("scrape_complete") == 1
    target.upgrade(*second.option)
    assert second.scrape()("scrape_complete") == 1 and is_refused(first)
    target.upgrade()
    assert is_refused(second)


def test_a_successor_widens_the_address(target, endpoint):
    other = Endpoint("127.0.0.9", endpoint.port)
    assert is_refused(other)
    target.upgrade(*Endpoint("0.0.0.0", endpoint.port).option)
    assert other.scrape()("scrape_complete") == 1


def test_a_successor_that_cannot_listen_leaves_the_old_one_serving(target, endpoint):
    busy = Endpoint()
    with socket.create_server((busy.host, busy.port)):
        assert target.start_successor(*busy.option).wait(60) == 1
    assert "Address already in use" in target.log()
    assert endpoint.scrape()("scrape_complete") == 1


def test_scrapes_go_on_after_an_upgrade_that_failed(target, endpoint):
    fail_an_upgrade(target)
    assert endpoint.scrape()("scrape_complete") == 1


def test_only_the_counters_of_bdevs_go_on_in_a_successor(target, scrape, disk, queue):
    move_bytes(queue, [4 * KIB] * 3, [512])
    target.upgrade()
    move_bytes(queue, [512], [])
    page = scrape()
    assert traffic(page, "subsystem", subsystem=disk.nqn) == [1, 512, 0, 0]
    assert traffic(page, "host", subsystem=disk.nqn, host=HOST_NQN) == [1, 512, 0, 0]
    assert page("nvmf_host_connections", subsystem=disk.nqn, host=HOST_NQN) == 2
    assert bdev_figures(page, "Malloc0", "write") == [4, 12 * KIB + 512, 0, 4]
