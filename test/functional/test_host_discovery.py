"""Attaching by discovery."""

import socket
import struct
import subprocess
from dataclasses import replace

import pytest

from harness import ROOT, Export, RpcError, fio, free_port, host, wait_until
from harness.mock_target import DO_NOT_RETRY, MockTarget
from harness.nvme import DISCOVERY_NQN, Status
from harness.nvmf import OTHER_NQN, add_ram_disk, listen, unlisten

pytest_plugins = ["harness.nvmf_fixtures"]

THIRD_NQN = OTHER_NQN + "b"


@pytest.fixture
def client(start_target):
    return start_target()


@pytest.fixture
def service(target, disk):
    return listen(target, replace(disk, nqn=DISCOVERY_NQN, port=free_port()))


def start_call(service, **params):
    return "bdev_nvme_start_discovery", {"name": "Found", **service.listen_address, **params}


def start(client, service, **params):
    method, params = start_call(service, **params)
    client.rpc(method, **params)


def ports(client):
    return {
        each["name"]: {int(path["trid"]["trsvcid"]) for path in each["ctrlrs"]}
        for each in client.rpc("bdev_nvme_get_controllers")
    }


def wait_for_ports(client, **expected):
    wait_until(lambda: ports(client) == expected, what=f"paths {expected}")


def failure(client):
    return client.rpc("bdev_nvme_get_discovery_info")[0].get("failure")


def refer(target, export, method="nvmf_discovery_add_referral", **params):
    target.rpc(method, address=export.listen_address, subnqn=export.nqn, **params)


@pytest.mark.sanitize
def test_paths_follow_the_events_of_the_log(target, disk, service, client):
    # No poll comes within the test's time.
    client.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=200_000)
    start(client, service, wait_for_attach=True)
    assert list(host.bdevs(client)) == ["Found0n1"]
    assert host.saved_calls(client)[1:] == [start_call(service, wait_for_attach=True)]

    second = listen(target, replace(disk, port=free_port()))
    other = target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN)
    wait_for_ports(client, Found0={disk.port, second.port}, Found1={other.port})
    host.wait_for_bdevs(client, "Found0n1", "Found1n1")
    unlisten(target, disk)
    unlisten(target, other)
    wait_for_ports(client, Found0={second.port})
    assert list(host.bdevs(client)) == ["Found0n1"]

    client.rpc("bdev_nvme_stop_discovery", name="Found")
    assert not ports(client) and not host.bdevs(client) and len(host.saved_calls(client)) == 1
    wait_until(lambda: not target.rpc("nvmf_subsystem_get_controllers", nqn=DISCOVERY_NQN))


def test_the_users_controllers_are_left_alone(target, disk, service, client):
    host.attach(client, disk, "Found0")
    other = target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN)
    start(client, service, wait_for_attach=True)
    assert ports(client) == {"Found0": {disk.port}, "Found1": {other.port}}
    assert client.log().count("attached as 'Found0' already") == 1
    client.rpc("bdev_nvme_detach_controller", name="Found1")
    host.attach(client, other, "Found1")
    client.rpc("bdev_nvme_stop_discovery", name="Found")
    assert sorted(host.bdevs(client)) == ["Found0n1", "Found1n1"]


@pytest.mark.sanitize
def test_an_outage_and_a_partial_log_after_it_remove_nothing(target, disk, client, start_target):
    def serve_log(export):
        directory = start_target()
        directory.rpc("nvmf_create_transport", trtype="TCP")
        refer(directory, export)
        listen(directory, service)
        return directory

    service = replace(disk, nqn=DISCOVERY_NQN, port=free_port())
    other = target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN)
    client.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=200_000)
    start(client, service)
    wait_until(lambda: failure(client))
    directory = serve_log(disk)
    host.wait_for_bdevs(client, "Found0n1")
    directory.kill()
    wait_until(lambda: failure(client))
    serve_log(other)
    host.wait_for_bdevs(client, "Found0n1", "Found1n1")


@pytest.mark.sanitize
def test_referrals_are_followed_once_and_dropped_with_their_loop(
    target, disk, service, client, start_target
):
    far = start_target()
    far_disk = far.export(add_ram_disk(far), nqn=OTHER_NQN)
    entrance = replace(far_disk, nqn=DISCOVERY_NQN)
    refer(target, entrance)
    refer(far, entrance)
    refer(far, service)
    start(client, service, wait_for_attach=True)
    assert sorted(host.bdevs(client)) == ["Found0n1", "Found1n1"]
    (info,) = client.rpc("bdev_nvme_get_discovery_info")
    assert info["referrals"] == [{"trid": entrance.listen_address | {"subnqn": DISCOVERY_NQN}}]
    refer(target, entrance, "nvmf_discovery_remove_referral")
    wait_for_ports(client, Found0={disk.port})
    for _ in range(9):
        refer(target, replace(service, port=free_port()))
    wait_until(lambda: "8 logs are the most" in client.log())
    assert len(client.rpc("bdev_nvme_get_discovery_info")[0]["referrals"]) == 7


def test_entries_that_cannot_be_attached_delay_nothing(target, disk, service, client, closing):
    silent = closing(socket.create_server(("127.0.0.1", 0)))
    client.rpc("bdev_nvme_set_options", tcp_connect_timeout_ms=200_000)
    refer(target, Export(THIRD_NQN, *silent.getsockname()))
    refer(target, replace(disk, nqn=THIRD_NQN + "tls"), secure_channel=True)
    late = replace(disk, nqn=OTHER_NQN)
    refer(target, late)
    start(client, service)
    host.wait_for_bdevs(client, "Found0n1")
    wait_until(lambda: "no such subsystem" in client.log())
    target.export(add_ram_disk(target, "Malloc1"), nqn=late.nqn, port=late.port)
    host.wait_for_bdevs(client, "Found0n1", "Found2n1")
    assert client.log().count("requires TLS") == 1


def record(export, **wrong):
    fields = {"nqn": export.nqn, "address": export.address, "port": export.port} | wrong
    texts = (str(fields[name]).encode() for name in ("port", "nqn", "address"))
    return struct.pack("<BBB29x32s192x256s256s256x", 3, 1, 2, *texts)


@pytest.mark.sanitize
def test_a_target_that_refuses_a_lasting_connection_is_polled(disk, client, closing):
    mistakes = [{"address": "localhost"}, {"port": "44x"}, {"port": 65536}, {"nqn": "n" * 256}]
    bad = [record(replace(disk, nqn=OTHER_NQN), **wrong) for wrong in [*mistakes, {"nqn": "a\nb"}]]
    log = {}

    def publish(*records, count=None):
        header = struct.pack("<QQ1008x", len(log) and log["generation"] + 1, count or len(records))
        log.update(generation=header[0], data=header + b"".join(records))

    def connect(link, command):
        if command.dwords[2]:
            link.send(link.response_pdu(command, Status.INVALID_FIELD | DO_NOT_RETRY))
        else:
            link.connect(command)

    def get_log(link, command):
        link.answer(command, log["data"][command.dwords[2] :][: command.length])

    peer = closing(MockTarget())
    peer.intercept("connect", connect, times=10_000)
    peer.intercept("get_log", get_log, times=10_000)
    client.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=400)
    publish(*bad, record(disk), record(disk, address="0.0.0.0"))
    start(client, peer.export, wait_for_attach=True)
    assert ports(client) == {"Found0": {disk.port}} and "skips" not in client.log()
    publish(count=1 << 40)
    assert "at most 1024" in wait_until(lambda: failure(client))
    assert list(host.bdevs(client)) == ["Found0n1"]
    publish(*bad)
    wait_for_ports(client)
    client.stop()


def test_errors_name_their_cause(service, client):
    with pytest.raises(RpcError, match=r"no discovery log came.*in 100 ms"):
        start(client, replace(service, port=free_port()), attach_timeout_ms=100)
    assert client.rpc("bdev_nvme_get_discovery_info") == host.saved_calls(client) == []
    start(client, service)
    for export, name in ((service, "Other"), (replace(service, port=free_port()), "Found")):
        with pytest.raises(RpcError, match="'Found' already follows"):
            start(client, export, name=name)
    with pytest.raises(RpcError, match="no discovery is named 'Other'"):
        client.rpc("bdev_nvme_stop_discovery", name="Other")


def test_fio_sees_the_bdevs_of_a_configuration_that_waits(service, tmp_path):
    config = fio.write_config(tmp_path / "bdev.json", start_call(service, wait_for_attach=True))
    job = {"filename": "Found0n1", "rw": "write", "size": "1m", "verify": "crc32c"}
    (result,) = fio.run_fio(config, {"job": job}, verify_state_save=0).check()
    assert result["read"]["io_bytes"] == 1 << 20


@pytest.mark.sanitize
def test_disks_with_one_uuid_keep_their_identities_in_any_order(
    target, disk, service, start_target, tmp_path
):
    def uuids(process):
        return {
            bdev["driver_specific"]["nvme"][0]["trid"]["subnqn"]: bdev["uuid"]
            for bdev in process.rpc("bdev_get_bdevs")
        }

    clone = start_target()
    shared_uuid = host.bdevs(target)["Malloc0"]["uuid"]
    other = clone.export(add_ram_disk(clone, uuid=shared_uuid), nqn=OTHER_NQN)
    first = start_target("--state", tmp_path / "state.json")
    start(first, service, wait_for_attach=True)
    host.wait_for_bdevs(first, "Found0n1")
    refer(target, other)
    host.wait_for_bdevs(first, "Found0n1", "Found1n1")
    before = uuids(first)
    assert before[disk.nqn] == shared_uuid != before[other.nqn]
    first.export("Found0n1")
    first.kill()

    unlisten(target, disk)
    second = start_target("--state", tmp_path / "state.json")
    host.wait_for_bdevs(second, "Found0n1")
    assert uuids(second) == {other.nqn: before[other.nqn]}
    listen(target, disk)
    host.wait_for_bdevs(second, "Found0n1", "Found1n1")
    assert uuids(second) == before


def test_a_saved_export_keeps_its_disk_when_the_numbering_changes(
    target, disk, service, client, start_target, tmp_path
):
    other = target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN)
    second = listen(target, replace(other, port=free_port()))
    start(client, service)
    host.wait_for_bdevs(client, "Found0n1", "Found1n1")
    identity = host.bdevs(client)["Found1n1"]["uuid"]
    client.rpc("bdev_nvme_set_multipath_policy", name="Found1n1", policy="active_active")
    client.export("Found1n1")
    config = tmp_path / "saved.json"
    script = [ROOT / "scripts/rpc.py", "-s"]
    config.write_bytes(subprocess.check_output([*script, client.socket_path, "save_config"]))
    client.stop()
    unlisten(target, disk)

    def check(restarted):
        assert ports(restarted) == {"Found0": {other.port, second.port}}
        bdev = host.bdevs(restarted)["Found0n1"]
        assert (bdev["uuid"], bdev["claimed"]) == (identity, True)
        assert bdev["driver_specific"]["mp_policy"] == "active_active"
        restarted.stop()

    check(start_target("-c", config))
    by_client = start_target()
    command = [*script, by_client.socket_path, "load_config"]
    subprocess.run(command, input=config.read_bytes(), check=True, timeout=60)
    check(by_client)


def test_a_path_that_was_given_up_comes_back_under_its_name(target, disk, client, start_target):
    directory = start_target()
    service = directory.export(nqn=OTHER_NQN)
    refer(directory, disk)
    start(client, service, wait_for_attach=True, ctrlr_loss_timeout_sec=1, reconnect_delay_sec=1)
    assert list(host.bdevs(client)) == ["Found1n1"]
    unlisten(target, disk)
    wait_until(lambda: "given up" in client.log())
    listen(target, disk)
    wait_until(lambda: client.log().count("as 'Found1'") > 1)
    host.wait_for_bdevs(client, "Found1n1")


def test_a_target_that_is_stopped_in_order_takes_no_bdev_with_it(target, disk, service, client):
    start(client, service, wait_for_attach=True)
    target.stop()
    wait_until(lambda: failure(client))
    assert (list(host.bdevs(client)), ports(client)) == (["Found0n1"], {"Found0": {disk.port}})
