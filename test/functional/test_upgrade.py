"""A live upgrade as a whole: what the new process inherits, and each way in which it can fail."""

import errno
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import RpcError, nvme, wait_until
from harness.handover import HEADER, MAGIC, VERSION, Kind, Successor, encode
from harness.nvmf import add_ram_disk, check_io, listen, unlisten
from harness.paths import BUILD
from harness.target import UPGRADE_TIMEOUT_S

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

NOBODY = 65534


def configuration(target):
    parts = target.rpc("framework_get_subsystems")
    return [target.rpc("framework_get_config", name=part["subsystem"]) for part in parts]


def test_configuration_listeners_and_ram_disks_are_inherited(target, attach):
    export = target.export(add_ram_disk(target))
    with attach(export) as controller:
        data = check_io(controller.io_queue())
    before = configuration(target)
    for _ in range(2):
        target.upgrade()
        assert configuration(target) == before
        with attach(export) as controller:
            assert controller.io_queue().run(nvme.read(0, len(data))).data == data


def test_more_descriptors_than_one_message_takes(target):
    for number in range(300):
        target.rpc("bdev_malloc_create", name=f"Ram{number}", num_blocks=1, block_size=512)
    before = target.rpc("bdev_get_bdevs")
    descriptors = len(target.descriptors())
    target.upgrade()
    assert target.rpc("bdev_get_bdevs") == before
    assert len(target.descriptors()) == descriptors


def test_the_successor_owns_the_socket_and_the_pid_file(start_target, tmp_path):
    target = start_target("-f", tmp_path / "pid")
    target.upgrade()
    assert int((tmp_path / "pid").read_text()) == target.pid
    rival = run_daemon("-r", target.socket_path)
    assert (rival.returncode, "in use by another process" in rival.stderr) == (1, True)
    assert target.stop() == 0
    assert not Path(target.socket_path).exists()


def run_daemon(*args):
    command = [BUILD / "app/nvmf_tgt", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


# The old process carries on


def check_carries_on(target, attach, disk, cause):
    wait_until(lambda: "Carrying on" in target.log(), what="the upgrade to fail")
    assert cause in target.log()
    check_io(attach(disk).io_queue())
    target.upgrade()


@pytest.mark.parametrize("step", ["asked", "offered", "ready", "paused"])
def test_a_successor_that_dies_changes_nothing(target, disk, queue, attach, step):
    with Successor(target) as successor:
        if step == "paused":
            successor.pause_the_target()
        elif step != "asked":
            successor.expect(Kind.OFFER)
            check_io(queue)
        if step == "ready":
            successor.send(Kind.READY)
    check_io(queue)
    check_carries_on(target, attach, disk, "the new process has ended")


def test_a_successor_that_is_too_late_cannot_commit(target, disk, queue, attach):
    with Successor(target) as successor:
        successor.pause_the_target()
        successor.expect(Kind.FAILURE)
        check_io(queue)
        with pytest.raises(BrokenPipeError):
            successor.send(Kind.COMMIT)
    check_carries_on(target, attach, disk, "did not answer within")


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (bytes(HEADER.size), "no part of a hand-over"),
        (encode(Kind.COMMIT), "out of turn"),
        (encode(Kind.READY, version=VERSION + 1), f"speaks version {VERSION + 1}"),
        (HEADER.pack(MAGIC, VERSION, Kind.READY, 0, 0, 1 << 60), "too large"),
        (HEADER.pack(MAGIC, VERSION, Kind.READY, 1, 0, 0) + b"x", "without its descriptors"),
        (HEADER.pack(MAGIC, VERSION, Kind.READY, 0, 1, 0) + b"{", "not JSON"),
        (encode(Kind.FAILURE), "gave up: it did not say why"),
        (encode(Kind.FAILURE, data=b"no\nroom"), "gave up: no\\x0aroom"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_ends_only_the_upgrade(target, disk, attach, message, cause):
    with Successor(target) as successor:
        successor.expect(Kind.OFFER)
        successor.socket.sendall(message)
        successor.expect(Kind.FAILURE)
    check_carries_on(target, attach, disk, cause)


def test_a_real_successor_that_fails_leaves_the_sockets_alone(target, disk, queue, attach):
    for number in range(100):
        target.rpc("bdev_malloc_create", name=f"Ram{number}", num_blocks=1, block_size=512)
    launcher = ["prlimit", "--nofile=64", BUILD / "app/nvmf_tgt"]
    command = [*launcher, "--takeover", "-r", target.socket_path]
    failed = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (failed.returncode, "raise the limit on open files" in failed.stderr) == (1, True)
    check_io(queue)
    check_carries_on(target, attach, disk, "raise the limit on open files")


def test_a_successor_that_hangs_keeps_no_port(target, disk, attach):
    with Successor(target, holds=True) as successor:
        successor.expect(Kind.OFFER)
        successor.send(Kind.FAILURE)
        unlisten(target, disk)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((disk.address, disk.port))
        check_io(attach(listen(target, disk)).io_queue())


def test_hosts_connect_while_a_successor_leaves_its_offer_unread(target, disk, attach):
    # More than a socket holds.
    hosts = [f"iqn.2026-01.test:{number:0200}" for number in range(1000)]
    for tag in (1, 2):
        target.rpc("iscsi_create_initiator_group", tag=tag, initiators=hosts, netmasks=["ANY"])
    with Successor(target) as successor:
        successor.socket.recv(1, socket.MSG_PEEK)
        check_io(attach(disk).io_queue())
        successor.expect(Kind.OFFER)
    check_carries_on(target, attach, disk, "the new process has ended")


def test_successors_that_start_together_leave_one_process(target, queue):
    data = check_io(queue)
    processes = [target.process, *(target.start_successor() for _ in range(3))]

    def running():
        return [each for each in processes if each.poll() is None]

    try:
        wait_until(lambda: len(running()) <= 1, UPGRADE_TIMEOUT_S, what="the others to exit")
        (target.process,) = running()
        target.pid = target.process.pid
    finally:
        for each in set(processes) - {target.process}:
            each.kill()
    assert processes[0].returncode == 0
    target.wait_ready()
    assert queue.run(nvme.read(0, len(data))).data == data


def test_calls_wait_or_are_refused_meanwhile(target):
    call = json.dumps({"id": 1, "method": "spdk_get_version"}).encode()
    with socket.socket(socket.AF_UNIX) as early, ThreadPoolExecutor() as pool:
        early.connect(target.socket_path)
        replies = early.makefile()
        early.sendall(call)
        assert "result" in json.loads(replies.readline())
        with Successor(target) as successor:
            successor.expect(Kind.OFFER)
            late = pool.submit(add_ram_disk, target)
            early.sendall(call)
            assert json.loads(replies.readline())["error"]["code"] == -errno.EAGAIN
            assert not late.done()
        assert late.result() == "Malloc0"
        replies.close()


def test_a_signal_ends_the_upgrade_and_then_the_target(target):
    with Successor(target) as successor:
        successor.expect(Kind.OFFER)
        assert target.stop() == 0
        assert b"a signal" in successor.expect(Kind.FAILURE).data


# Who may ask


def test_an_unknown_version_is_refused(target):
    with pytest.raises(RpcError, match=f"versions lacks {VERSION}"):
        target.rpc("framework_hand_over", versions=[VERSION + 1])


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_not_even_root_takes_over_another_user_s_target(start_target):
    target = start_target(user=NOBODY)
    with pytest.raises(RpcError, match=f"runs as user 0, not {NOBODY}"):
        target.rpc("framework_hand_over", versions=[VERSION])
    refused = run_daemon("--takeover", "-r", target.socket_path)
    assert (refused.returncode, f"runs as user {NOBODY}, not 0" in refused.stderr) == (1, True)


def test_the_list_of_allowed_methods_applies(start_target):
    target = start_target("--rpcs-allowed", "framework_wait_init")
    refused = run_daemon("--takeover", "-r", target.socket_path)
    assert (refused.returncode, "--rpcs-allowed" in refused.stderr) == (1, True)


def test_there_must_be_a_target(tmp_path):
    refused = run_daemon("--takeover", "-r", tmp_path / "s")
    assert (refused.returncode, "cannot reach a running target" in refused.stderr) == (1, True)
    assert not list(tmp_path.glob("s*"))
