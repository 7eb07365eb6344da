"""The nvme bdev and its RPC methods, with one nvmf_tgt as the host of another."""

import json
import os
import signal
import subprocess
import uuid

import pytest

from harness import BUILD, RpcError, Target, fio, free_port, host, nvme, nvmf, wait_until
from harness.nvme import Status
from harness.nvmf import KIB, MIB, OTHER_HOST, OTHER_NQN

pytest_plugins = ["harness.nvmf_fixtures"]

PATIENT = {"ctrlr_loss_timeout_sec": -1, "reconnect_delay_sec": 1}


@pytest.fixture
def initiator(start_target):
    return start_target()


def check_refused(code, text, call, *args, **params):
    with pytest.raises(RpcError, match=text) as refusal:
        call(*args, **params)
    assert refusal.value.code == code


def serve_file(target, directory, port=None):
    return target.export(nvmf.add_disk(target, "aio", directory), port=port)


@pytest.mark.sanitize
def test_attach_describe_reset_and_detach(target, initiator):
    identity = str(uuid.uuid4())
    export = target.export(
        nvmf.add_ram_disk(target, uuid=identity), nvmf.add_ram_disk(target, "Malloc1", 4096)
    )
    source = {"hostaddr": "127.0.0.2", "hostsvcid": str(free_port())}
    names = host.attach(initiator, export, trtype="tcp", hostnqn=OTHER_HOST, **source)
    assert names == ["Nvme0n1", "Nvme0n2"]

    (remote,) = target.rpc("nvmf_subsystem_get_controllers", nqn=export.nqn)
    assert remote["hostnqn"] == OTHER_HOST
    trid = {**export.listen_address, "subnqn": export.nqn}
    path = {
        "state": "enabled",
        "trid": trid,
        "cntlid": remote["cntlid"],
        "host": {"nqn": OTHER_HOST, "addr": source["hostaddr"], "svcid": source["hostsvcid"]},
    }
    assert initiator.rpc("get_nvme_controllers") == [
        {"name": "Nvme0", "trid": trid, "ctrlrs": [path]}
    ]
    first, second = host.bdevs(initiator).values()
    assert (first["product_name"], first["uuid"]) == ("NVMe disk", identity)
    assert (second["block_size"], second["num_blocks"]) == (4096, nvmf.DISK_BLOCKS // 8)
    (described,) = second["driver_specific"]["nvme"]
    assert (described["trid"], described["ns_data"]["id"]) == (trid, 2)

    assert initiator.rpc("bdev_nvme_reset_controller", name="Nvme0", cntlid=remote["cntlid"])
    assert host.state(initiator) == "enabled"
    assert "reconnected" in initiator.log()
    assert host.bdevs(initiator)["Nvme0n1"]["uuid"] == identity

    detach = "bdev_nvme_detach_controller"
    check_refused(-6, "no path with trsvcid '1'", initiator.rpc, detach, name="Nvme0", trsvcid="1")
    assert initiator.rpc(detach, name="Nvme0", **trid)
    assert (host.bdevs(initiator), host.saved_calls(initiator)) == ({}, [])
    nvmf.wait_for_controllers(target, export, 0)
    check_refused(-19, "No such device", initiator.rpc, detach, name="Nvme0")
    check_refused(-19, "Nvme0", initiator.rpc, "bdev_nvme_reset_controller", name="Nvme0")
    check_refused(-22, "Nvme0", initiator.rpc, "bdev_nvme_get_controllers", name="Nvme0")


@pytest.mark.sanitize
def test_refused_attach_names_the_cause_and_changes_nothing(target, initiator, disk):
    host.attach(initiator, disk, "Taken")
    initiator.rpc("bdev_null_create", name="Nvme0n2", num_blocks=8, block_size=512)
    nvmf.add_namespace(target, disk, nvmf.add_ram_disk(target, "Malloc1"))
    host.wait_for_bdevs(initiator, "Nvme0n2", "Takenn1", "Takenn2")
    closed = target.export(nqn=OTHER_NQN)
    nvmf.allow_only(target, closed)
    before = host.bdevs(initiator), host.saved_calls(initiator)

    for code, text, params in [
        (-17, "'Nvme0n2' is taken", {}),
        (-114, "already has the path", {"name": "Taken"}),
        (-22, "is taken by a controller", {"name": "Taken", "subnqn": OTHER_NQN}),
        (-5, "Connection refused", {"trsvcid": str(free_port())}),
        (-5, "no such subsystem", {"subnqn": "nqn.2016-06.io.spdk:missing"}),
        (-5, "does not allow host", {"subnqn": OTHER_NQN, **closed.listen_address}),
        (-22, "discovery service", {"subnqn": nvme.DISCOVERY_NQN}),
        (-22, "subnqn is missing", {"subnqn": None}),
        (-22, "hostnqn", {"hostnqn": "m\te"}),
        (-22, "control character", {"name": "a\nb"}),
        (-22, "'FC' is not a transport", {"trtype": "FC"}),
        (-22, "17:00", {"trtype": "PCIe", "traddr": "17:00"}),
        (-22, "ctrlr_loss_timeout_sec is 0", {"reconnect_delay_sec": 1}),
        (-22, "must be 1 or more", {"ctrlr_loss_timeout_sec": -1}),
        (-22, "must be at least", {"ctrlr_loss_timeout_sec": 1, "reconnect_delay_sec": 2}),
        (-126, "dhchap_key", {"dhchap_key": "key0"}),
        (-32603, "prchk_guard", {"prchk_guard": True}),
    ]:
        check_refused(code, text, host.attach, initiator, disk, **params)
    check_refused(-1, "is attached", initiator.rpc, "bdev_nvme_set_options", timeout_us=1)
    assert (host.bdevs(initiator), host.saved_calls(initiator)) == before
    nvmf.wait_for_controllers(target, disk, 1)


def test_saved_configuration_attaches_again(start_target, initiator, disk, tmp_path):
    initiator.rpc("bdev_nvme_set_options", timeout_us=7_000_000, keep_alive_timeout_ms=1000)
    initiator.rpc("set_bdev_nvme_options", keep_alive_timeout_ms=9000, **PATIENT)
    host.attach(initiator, disk, hdgst=True)
    calls = host.saved_calls(initiator)
    assert calls == [
        host.options(timeout_us=7_000_000, keep_alive_timeout_ms=9000, **PATIENT),
        fio.attach(disk, hdgst=True),
    ]
    second = start_target("-c", fio.write_config(tmp_path / "host.json", *calls))
    assert host.saved_calls(second) == calls
    assert host.bdevs(second)["Nvme0n1"]["uuid"] == host.bdevs(initiator)["Nvme0n1"]["uuid"]


@pytest.mark.sanitize
def test_exported_again_it_carries_every_command(start_target, target, attach, tmp_path):
    """Sizes above the far target's limit are split, and namespace changes travel both hops."""
    far = target.export(nvmf.add_disk(target, "aio", tmp_path), max_io_size=16 * KIB)
    middle = start_target(cpumask="0x3")
    host.attach(middle, far, hdgst=True, ddgst=True)
    controller = attach(middle.export("Nvme0n1"))
    queue = controller.io_queue()
    data = nvmf.check_io(queue, 128 * KIB)
    nvmf.check_io(controller.io_queue(), lba=1024)
    queue.run(nvme.write_zeroes(8, 64))
    queue.run(nvme.dataset_management([(128, 64)]))
    queue.run(nvme.flush())
    expected = data[: 4 * KIB] + bytes(32 * KIB) + data[36 * KIB : 64 * KIB]
    assert (tmp_path / "Disk0").read_bytes()[: 64 * KIB] == expected
    assert target.rpc("bdev_get_iostat")["bdevs"][0]["bytes_unmapped"] == 32 * KIB
    groups = middle.rpc("bdev_nvme_get_io_paths", name="Nvme0n1")["poll_groups"]
    assert [path["connected"] for group in groups for path in group["io_paths"]] == [True] * 2

    os.truncate(tmp_path / "Disk0", 32 * MIB)
    target.rpc("bdev_aio_rescan", name="Disk0")
    wait_until(lambda: host.bdevs(middle)["Nvme0n1"]["num_blocks"] == 2 * nvmf.DISK_BLOCKS)
    nvmf.check_io(queue, lba=2 * nvmf.DISK_BLOCKS - 8)

    nvmf.add_namespace(target, far, nvmf.add_ram_disk(target))
    target.rpc("nvmf_subsystem_remove_ns", nqn=far.nqn, nsid=1)
    host.wait_for_bdevs(middle, "Nvme0n2")
    assert queue.execute(nvme.read(0, 4 * KIB)).status in nvmf.NO_NAMESPACE


def test_one_namespace_under_two_names(initiator, disk):
    assert host.attach(initiator, disk, "A") + host.attach(initiator, disk, "B") == ["An1", "Bn1"]
    assert "probably one disk" in initiator.log()


def test_two_names_keep_their_uuids_in_any_order(start_target, disk, tmp_path):
    def uuids(process):
        return {name: bdev["uuid"] for name, bdev in host.bdevs(process).items()}

    first = start_target("--state", tmp_path / "state.json")
    host.attach(first, disk, "A")
    host.attach(first, disk, "B")
    before = uuids(first)
    first.rpc("bdev_nvme_detach_controller", name="A")
    host.attach(first, disk, "A")
    first.kill()
    assert uuids(start_target("--state", tmp_path / "state.json")) == before


def wait_for_writes(load, target):
    def count():
        assert load.poll() is None, load.stdout.read()
        return target.rpc("bdev_get_iostat")["bdevs"][0]["num_write_ops"]

    before = count()
    wait_until(lambda: count() > before + 200, what="writes")


@pytest.mark.sanitize
def test_verified_io_outlives_resets_and_restarts(start_target, tmp_path):
    """nvme_perf, which also sees a lost overwrite, reaches the far target through the nvme bdev."""
    far, middle = start_target(), start_target(cpumask="0x3")
    export = serve_file(far, tmp_path)
    host.attach(middle, export, ddgst=True)
    near = middle.export("Nvme0n1")
    trid = f"trtype:TCP traddr:{near.address} trsvcid:{near.port} subnqn:{near.nqn}"
    flags = "-q 32 -P 2 -o 64k -w randrw -M 50 -t 100 --verify --json"
    command = [BUILD / "app/nvme_perf", "-r", trid, *flags.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as load:
        try:
            wait_for_writes(load, far)
            for _ in range(2):
                assert middle.rpc("bdev_nvme_reset_controller", name="Nvme0")
                wait_for_writes(load, far)
            for end in (Target.kill, Target.stop):
                end(far)
                far = start_target()
                serve_file(far, tmp_path, export.port)
                wait_for_writes(load, far)
        finally:
            load.send_signal(signal.SIGINT)
        total = json.load(load.stdout)["total"]
    assert (load.returncode, total["errors"]) == (0, 0)
    assert total["verified_reads"] > 0
    assert middle.log().count("reconnected") >= 4


@pytest.mark.sanitize
def test_io_fails_fast_and_a_lost_controller_is_given_up(start_target, attach, tmp_path):
    far, middle = start_target(), start_target()
    export = serve_file(far, tmp_path)
    timers = {"reconnect_delay_sec": 1, "fast_io_fail_timeout_sec": 1}
    host.attach(middle, export, ctrlr_loss_timeout_sec=-1, **timers)
    host.attach(middle, export, "Brief", ctrlr_loss_timeout_sec=1, **timers)
    queue = attach(middle.export("Nvme0n1")).io_queue()
    data = nvmf.check_io(queue)

    far.kill()
    assert queue.execute(nvme.read(0, len(data))).status != Status.SUCCESS
    check_refused(-5, "keeps trying", middle.rpc, "bdev_nvme_reset_controller", name="Nvme0")
    host.wait_for_bdevs(middle, "Nvme0n1")
    assert host.state(middle, "Brief") == "failed"
    assert len(host.saved_calls(middle)) == 2
    check_refused(-6, "given up", middle.rpc, "bdev_nvme_reset_controller", name="Brief")
    assert middle.rpc("bdev_nvme_detach_controller", name="Brief")

    serve_file(start_target(), tmp_path, export.port)
    host.wait_for_state(middle, "enabled")
    assert queue.run(nvme.read(0, len(data))).data == data


@pytest.mark.sanitize
def test_detach_under_io_to_a_frozen_target(target, initiator, attach, disk):
    host.attach(initiator, disk)
    queue = attach(initiator.export("Nvme0n1")).io_queue()
    nvmf.check_io(queue)
    target.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, target.pid, os.WSTOPPED)
    try:
        request = queue.submit(nvme.write(0, bytes(4 * KIB)))
        assert initiator.rpc("bdev_nvme_detach_controller", name="Nvme0")
        assert queue.wait(request).status != Status.SUCCESS
    finally:
        target.process.send_signal(signal.SIGCONT)
    assert host.bdevs(initiator) == {}
    assert "still open" not in initiator.log()
