"""Controllers: their methods, their sockets and their place in configuration files."""

import json
import os
import socket
import subprocess

import pytest

from harness import RpcError, sanitizers, wait_until
from harness.virtio_blk import VirtioBlk

TWO_CORES = {0, 1} <= os.sched_getaffinity(0)
INTERRUPT_ONE_WAIT = """
#include <errno.h>
#include <sys/socket.h>
ssize_t recv(int fd, void *data, size_t size, int flags)
{
    static int waits;
    if (flags & MSG_WAITALL && waits++ == 0)
        return errno = EINTR, -1;
    return recvfrom(fd, data, size, flags, 0, 0);
}
"""


def refusal(call, *args, **params):
    with pytest.raises(RpcError) as error:
        call(*args, **params)
    assert error.value.code == -32602
    return error.value.message


@pytest.mark.sanitize
def test_a_controller_is_described_and_deleted_as_in_spdk(vhost):
    vhost.rpc("construct_vhost_blk_controller", ctrlr="disk", dev_name="Ram", readonly=True)
    assert vhost.rpc("get_vhost_controllers") == [
        {
            "ctrlr": "disk",
            "cpumask": "0x1",
            "delay_base_us": 0,
            "iops_threshold": 60000,
            "socket": f"{vhost.directory}/disk",
            "sessions": [],
            "backend_specific": {
                "block": {"readonly": True, "bdev": "Ram", "transport": "vhost_user_blk"}
            },
        }
    ]
    for _ in range(5):
        guest = vhost.connect(queues=2)
        (session,) = vhost.controller()["sessions"]
        assert (session["started"], session["max_queues"]) == (True, 2)
        assert "Device or resource busy" in refusal(
            vhost.rpc, "remove_vhost_controller", ctrlr="disk"
        )
        guest.close()
        vhost.rpc("vhost_delete_controller", ctrlr=vhost.directory / "disk")
        assert os.listdir(vhost.directory) == []
        assert "No such device" in refusal(vhost.rpc, "vhost_delete_controller", ctrlr="disk")
        vhost.serve()
    with pytest.raises(RpcError, match="No such device") as error:
        vhost.controller("other")
    assert error.value.code == -32603


def test_a_refused_controller_leaves_nothing(vhost):
    for name in ("", ".", "..", "../up", "a/b", f"{vhost.directory}/absolute"):
        assert "not a file's name" in refusal(vhost.serve, name=name)
    assert "File name too long" in refusal(vhost.serve, name="n" * 100)
    assert "No such device" in refusal(vhost.serve, "Missing")
    assert "cpumask" in refusal(vhost.serve, cpumask="0x3")
    assert os.listdir(vhost.directory) == []
    assert not vhost.rpc("bdev_get_bdevs")[0]["claimed"]
    assert vhost.rpc("framework_get_config", name="vhost_blk") == []
    vhost.serve()
    assert "File exists" in refusal(vhost.serve)
    with pytest.raises(RpcError):
        vhost.rpc("bdev_split_create", base_bdev="Ram", split_count=2)


@pytest.mark.sanitize
def test_only_a_dead_socket_is_replaced(vhost):
    directory = vhost.directory
    (directory / "file").write_text("precious")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(directory / "dead"))
    (directory / "link").symlink_to("dead")
    with socket.socket(socket.AF_UNIX) as live:
        live.bind(str(directory / "live"))
        live.listen()
        before = {path: path.lstat().st_ino for path in directory.iterdir()}
        assert "not a socket" in refusal(vhost.serve, name="file")
        assert "not a socket" in refusal(vhost.serve, name="link")
        assert "Address already in use" in refusal(vhost.serve, name="live")
        assert {path: path.lstat().st_ino for path in directory.iterdir()} == before
    vhost.guest(name="dead").flush()

    vhost.serve(name="taken")
    (directory / "file").replace(directory / "taken")
    assert vhost.target.stop() == 0
    assert sorted(os.listdir(directory)) == ["link", "live", "taken"]
    assert (directory / "taken").read_text() == "precious"


def test_a_saved_configuration_comes_back(vhost, start_target, tmp_path):
    vhost.serve(cpumask="1", readonly=True, transport="vhost_user_blk")
    for delay in (5, 80):
        vhost.rpc(
            "set_vhost_controller_coalescing", ctrlr="disk", delay_base_us=delay, iops_threshold=900
        )
    before = vhost.rpc("vhost_get_controllers")
    assert (before[0]["delay_base_us"], before[0]["iops_threshold"]) == (80, 900)
    parts = [
        {"subsystem": name, "config": vhost.rpc("framework_get_config", name=name)}
        for name in ("bdev", "vhost_blk")
    ]
    assert len(parts[1]["config"]) == 2
    (tmp_path / "saved.json").write_text(json.dumps({"subsystems": parts}))
    vhost.target.kill()
    again = start_target("-S", f"{vhost.directory}/", "-c", tmp_path / "saved.json")
    assert again.rpc("vhost_get_controllers") == before


def test_an_old_ini_file_loads_into_the_working_directory(vhost, start_target, tmp_path):
    (tmp_path / "vhost.conf").write_text(
        "[VhostBlk0]\n Name vhost.0\n Dev Malloc0\n ReadOnly yes\n Cpumask 0x1\n"
        "[VhostBlk1]\n Name vhost.1\n Dev Malloc1\n"
        "[Malloc]\n NumberOfLuns 2\n LunSizeInMB 1\n"
    )
    target = start_target("-c", tmp_path / "vhost.conf", "-f", "pid", cwd=vhost.directory)
    assert (vhost.directory / "pid").read_text() == f"{target.pid}\n"
    disks = [each["backend_specific"]["block"] for each in target.rpc("vhost_get_controllers")]
    assert [(disk["bdev"], disk["readonly"]) for disk in disks] == [
        ("Malloc0", True),
        ("Malloc1", False),
    ]
    with VirtioBlk(vhost.directory / "vhost.1") as guest:
        assert guest.serial().rstrip(b"\0") == b"Malloc1"


@pytest.mark.skipif(not TWO_CORES, reason="needs cores 0 and 1")
def test_sessions_spread_over_the_cores_that_they_may_use(vhost):
    vhost.start(cpumask="0x3")
    for name, mask in [("a", "0x2"), ("b", "[1]"), ("c", "0x3"), ("d", "0x3"), ("e", "0x3")]:
        vhost.serve(name=name, cpumask=mask)
        vhost.connect(name).flush()
    lines = wait_until(lambda: [x for x in vhost.target.log().splitlines() if "on core" in x])
    assert [line[-1] for line in lines] == list("11000")


def test_the_first_controller_is_made_despite_an_interrupted_wait(vhost, tmp_path):
    """The kernel interrupts one some time after a uring bdev's trial of io_uring."""
    shim = tmp_path / "shim.so"
    command = ["cc", "-shared", "-fPIC", "-o", shim, "-xc", "-"]
    subprocess.run(command, input=INTERRUPT_ONE_WAIT, text=True, check=True)
    vhost.start(env=os.environ | {"LD_PRELOAD": " ".join([*sanitizers.runtimes(), str(shim)])})
    assert vhost.guest().read(0, 512) == bytes(512)
