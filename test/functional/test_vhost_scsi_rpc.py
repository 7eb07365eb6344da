"""virtio-scsi's RPC methods and configuration files."""

import json
import os
import subprocess

from bdevs import check_refusal
from config_files import as_json, call, null_disk, saved, write
from harness import ROOT
from harness.nvmf import add_ram_disk
from harness.vhost_scsi_fixtures import NAME
from harness.virtio_scsi import VirtioScsi

pytest_plugins = ["harness.vhost_scsi_fixtures"]

CREATE, START = "vhost_create_scsi_controller", "vhost_start_scsi_controller"
ADD, REMOVE = "vhost_scsi_controller_add_target", "vhost_scsi_controller_remove_target"
INVALID_PARAMS = -32602


def saved_calls(server):
    return server.rpc("framework_get_config", name="vhost_scsi")


def test_the_commands_of_spdks_performance_reports(idle_server):
    server = idle_server
    server.start()

    def rpc_py(*words):
        command = [ROOT / "scripts/rpc.py", "-s", server.target.socket_path, *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    for name in "AB":
        add_ram_disk(server.target, name)
    assert rpc_py("construct_vhost_scsi_controller", NAME) == ""
    assert rpc_py("add_vhost_scsi_lun", NAME, "3", "A") == "3\n"
    assert rpc_py(ADD, NAME, "-1", "B") == "0\n"
    assert rpc_py("remove_vhost_scsi_target", NAME, "0") == ""
    luns = [{"id": 0, "bdev_name": "A"}]
    assert server.describe()["backend_specific"] == {
        "scsi": [{"scsi_dev_num": 3, "id": 3, "target_name": "Target 3", "luns": luns}]
    }
    server.rpc("vhost_delete_controller", ctrlr=NAME)
    assert os.listdir(server.directory) == []
    assert not saved_calls(server)
    assert not any(bdev["claimed"] for bdev in server.rpc("bdev_get_bdevs"))


def test_refusals_change_nothing(server):
    def check(method, text, **params):
        check_refusal(server.target, method, {"ctrlr": NAME} | params, INVALID_PARAMS, text)

    for name in ("Spare", "Block"):
        add_ram_disk(server.target, name)
    server.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name="Block")
    check(CREATE, "File exists")
    check(CREATE, "cpumask", ctrlr="new", cpumask="0x0")
    with open(os.path.join(server.directory, "file"), "w"):
        check(CREATE, "file", ctrlr="file")
    assert {each["ctrlr"] for each in server.rpc("vhost_get_controllers")} == {NAME, "blk"}
    for name in ("absent", "blk"):
        check(START, "No such device", ctrlr=name)
        check(ADD, "No such device", ctrlr=name, scsi_target_num=1, bdev_name="Spare")
        check(REMOVE, "No such device", ctrlr=name, scsi_target_num=0)
    check(ADD, "File exists", scsi_target_num=0, bdev_name="Spare")
    check(ADD, "scsi_target_num", scsi_target_num=8, bdev_name="Spare")
    check(ADD, "Absent", scsi_target_num=1, bdev_name="Absent")
    export = server.target.export(add_ram_disk(server.target, "Exported"))
    check(ADD, export.nqn, scsi_target_num=1, bdev_name="Exported")
    check(REMOVE, "No such device", scsi_target_num=1)
    check(REMOVE, "scsi_target_num", scsi_target_num=8)
    assert [server.add_ram_disk(f"Ram{i}") for i in range(1, 8)] == list(range(1, 8))
    check(ADD, "No space left on device", scsi_target_num=-1, bdev_name="Spare")


def test_guests_may_share_a_bdev(server, plug):
    number = server.add("Ram0")
    driver = plug()
    driver.write(0, b"s" * 512)
    server.remove(0)
    assert driver.read(0, 512, target=number) == b"s" * 512


def test_a_saved_controller_listens_only_once_it_has_its_disks(server, tmp_path):
    server.add_ram_disk("Late", 6)
    server.rpc(CREATE, ctrlr="waiting", delay=True)
    assert saved_calls(server) == [
        call(CREATE, ctrlr=NAME, delay=True),
        call(ADD, ctrlr=NAME, scsi_target_num=0, bdev_name="Ram0"),
        call(ADD, ctrlr=NAME, scsi_target_num=6, bdev_name="Late"),
        call(START, ctrlr=NAME),
        call(CREATE, ctrlr="waiting", delay=True),
    ]
    before = saved(server.target)
    assert server.target.stop() == 0
    server.start("-c", write(tmp_path, json.dumps(before)))
    assert saved(server.target) == before
    assert os.listdir(server.directory) == [NAME]
    for _ in range(2):
        server.rpc(START, ctrlr="waiting")
    assert saved_calls(server)[5:] == [call(START, ctrlr="waiting")]
    with VirtioScsi(os.path.join(server.directory, "waiting")) as driver:
        assert not driver.run(b"\0").good


def test_a_file_as_spdk_saves_it(idle_server, plug, tmp_path):
    core = min(os.sched_getaffinity(0))
    calls = [
        call(CREATE, ctrlr=NAME, cpumask=f"{1 << core:x}", delay=True),
        call(ADD, ctrlr=NAME, scsi_target_num=4, bdev_name="Null"),
        call(START, ctrlr=NAME),
        call("vhost_controller_set_coalescing", ctrlr=NAME, delay_base_us=80, iops_threshold=100),
    ]
    text = as_json(bdev=[null_disk("Null")], scsi=None, vhost_scsi=calls, vhost_blk=[])
    idle_server.start("-c", write(tmp_path, text))
    assert plug().capacity(target=4) == (64, 512)
    described = idle_server.describe()
    assert (described["cpumask"], described["delay_base_us"]) == (hex(1 << core), 80)


def test_an_ini_file(idle_server, plug, tmp_path):
    mask = hex(1 << min(os.sched_getaffinity(0)))
    text = f"""
        [VhostScsi0]
          Name {NAME}
          Target 0 Malloc0
          Target 3 Malloc1
          Cpumask {mask}
        [VhostScsi1]
          Name empty
        [Malloc]
          NumberOfLuns 2
          LunSizeInMB 1
    """
    idle_server.start("-c", write(tmp_path, text))
    assert idle_server.disks() == {0: "Malloc0", 3: "Malloc1"}
    assert idle_server.describe()["cpumask"] == mask
    assert sorted(os.listdir(idle_server.directory)) == ["empty", NAME]
    assert plug().capacity(target=3) == (2048, 512)
