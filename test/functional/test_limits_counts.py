"""How many of each thing there may be: the last one works, and the next is refused by name."""

import contextlib
import json
import socket
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from harness import BUILD, Export, RpcError, dhchap, free_port, host, iscsi, nvme, wait_until
from harness.iscsi import Initiator, LoginError
from harness.limits import allow_open_files, call_all, memory
from harness.metrics import Endpoint
from harness.nvme import DISCOVERY_NQN, Status
from harness.nvme_tcp import HOST_NQN, CommandError, Controller, Queue
from harness.nvmf import (
    KIB,
    MIB,
    OTHER_HOST,
    OTHER_NQN,
    add_namespace,
    add_ram_disk,
    check_io,
    listen,
)
from harness.tls import wait_for_log
from harness.vhost_user import RefusedError

pytest_plugins = ["harness.nvmf_fixtures"]

NULL_DISK = {"num_blocks": 8, "block_size": 512}


def start_with(start_target, method, **params):
    target = start_target("--wait-for-rpc")
    target.rpc(method, **params)
    target.rpc("framework_start_init")
    return target


def check_busy(target, connect, cause):
    with pytest.raises(CommandError) as refusal:
        connect()
    assert refusal.value.status == Status.CONNECT_CONTROLLER_BUSY
    assert not refusal.value.do_not_retry
    wait_for_log(target, cause)


def eventually(connect):
    def attempt():
        with contextlib.suppress(CommandError, LoginError):
            return connect()

    return wait_until(attempt, what="the freed place to be given out")


def check_count(target, method, params, most, cause):
    """`params` makes those of each call from its number."""
    call_all(target, method, map(params, range(most)))
    with pytest.raises(RpcError, match=cause):
        target.rpc(method, **params(most))


@pytest.mark.timeout(600)
def test_ten_thousand_connections_are_held_and_served(start_target, attach, closing):
    hosts, queues_of_host = 100, 99
    total = hosts * (1 + queues_of_host)
    allow_open_files(total + 1000)
    target = start_with(start_target, "nvmf_set_config", max_connections=total)
    disk = target.export(add_ram_disk(target))
    before = memory(target)

    def connect_host(number):
        controller = attach(disk, hostnqn=f"{HOST_NQN}-{number}")
        for qid in range(1, 1 + queues_of_host):
            queue = Queue(disk.address, disk.port)
            controller.queues.append(queue)
            # So that no ports stay in TIME_WAIT.
            queue.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            queue.run(nvme.connect(disk.nqn, controller.hostnqn, qid=qid, cntlid=controller.cntlid))
        return controller

    # Several at once, since on a busy machine most of the time goes on waiting to be woken.
    with ThreadPoolExecutor(16) as pool:
        controllers = list(pool.map(connect_host, range(hosts)))
    check_busy(target, lambda: attach(disk), "max_connections")
    check_busy(target, controllers[0].io_queue, "max_connections")

    queues = [
        queue for controller in controllers for queue in controller.queues[1 : 1 + queues_of_host]
    ]
    blocks = [b"%512d" % lba for lba in range(len(queues))]
    writes = [queue.submit(nvme.write(lba, blocks[lba])) for lba, queue in enumerate(queues)]
    assert {each.status for each in map(Queue.wait, queues, writes)} == {Status.SUCCESS}
    reads = [queue.submit(nvme.read(lba, 512)) for lba, queue in enumerate(reversed(queues))]
    assert [each.data for each in map(Queue.wait, reversed(queues), reads)] == blocks
    for controller in controllers:
        controller.admin.run(nvme.keep_alive())
    assert memory(target) - before < total * 32 * KIB

    controllers[0].close()
    check_io(eventually(lambda: attach(disk).io_queue()))


def test_inherited_connections_count(start_target, attach):
    target = start_with(start_target, "nvmf_set_config", max_connections=2)
    disk = target.export(add_ram_disk(target))
    controller = attach(disk)
    controller.io_queue()
    target.upgrade()
    check_busy(target, lambda: attach(disk), "max_connections")
    controller.close()
    eventually(lambda: attach(disk))


def test_discovery_controllers_of_one_address(target, disk, attach):
    def discover(**options):
        return attach(disk, nqn=DISCOVERY_NQN, enable=False, **options)

    with ThreadPoolExecutor(16) as pool:
        held = list(pool.map(lambda _: discover(), range(256)))
    check_busy(target, discover, "its address has too many discovery controllers")
    discover(source="127.0.0.2")
    attach(disk)
    held[0].close()
    eventually(discover)


def test_controllers_of_a_subsystem(target, disk):
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN, allow_any_host=True, min_cntlid=65518)
    small = listen(target, Export(OTHER_NQN, disk.address, disk.port))
    with Controller(small) as first, Controller(small) as last:
        assert (first.cntlid, last.cntlid) == (65518, 65519)
        check_busy(target, lambda: Controller(small), "every controller ID")
    eventually(lambda: Controller(small)).close()


def test_subsystems(target):
    def params(number):
        return {"nqn": f"{OTHER_NQN}-{number}", "max_namespaces": 1}

    check_count(target, "nvmf_create_subsystem", params, 16384, "16384 subsystems already")
    target.rpc("nvmf_delete_subsystem", nqn=params(0)["nqn"])
    target.rpc("nvmf_create_subsystem", **params(16384))


def test_namespaces(target, attach):
    disk = target.export()
    call_all(target, "bdev_null_create", ({"name": f"N{i}"} | NULL_DISK for i in range(1025)))

    def params(number):
        return {"nqn": disk.nqn, "namespace": {"bdev_name": f"N{number}"}}

    check_count(target, "nvmf_subsystem_add_ns", params, 1024, "max_namespaces")
    assert attach(disk).io_queue().run(nvme.read(0, 512, nsid=1024)).data == bytes(512)

    with pytest.raises(RpcError, match="max_namespaces.*65536"):
        target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN, max_namespaces=65537)
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN, max_namespaces=65536, allow_any_host=True)
    large = listen(target, Export(OTHER_NQN, disk.address, disk.port))
    with pytest.raises(RpcError, match="65536"):
        add_namespace(target, large, "N1024", nsid=65537)
    add_namespace(target, large, "N1024", nsid=65536)
    assert attach(large).namespaces() == [65536]


@pytest.mark.parametrize("owner", ["subsystem", "ns"])
def test_hosts(target, attach, owner):
    disk = target.export()
    add_namespace(target, disk, add_ram_disk(target), no_auto_visible=owner == "ns")
    target.rpc("nvmf_subsystem_allow_any_host", nqn=disk.nqn, allow_any_host=owner == "ns")
    where = {"nqn": disk.nqn} | ({"nsid": 1} if owner == "ns" else {})

    def params(number):
        return where | {"host": f"{OTHER_HOST}-{number}"}

    check_count(target, f"nvmf_{owner}_add_host", params, 4096, "4096 hosts already")
    target.rpc(f"nvmf_{owner}_add_host", **params(1))
    target.rpc(f"nvmf_{owner}_remove_host", **params(0))
    target.rpc(f"nvmf_{owner}_add_host", **params(4096))
    check_io(attach(disk, hostnqn=params(4096)["host"]).io_queue())


def test_listening_addresses(target, attach):
    port = free_port()
    exports = [Export(OTHER_NQN, f"127.1.{i // 250}.{1 + i % 250}", port) for i in range(1025)]
    target.rpc("nvmf_create_transport", trtype="TCP")
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN, allow_any_host=True)

    def params(number):
        return {"nqn": OTHER_NQN, "listen_address": exports[number].listen_address}

    check_count(target, "nvmf_subsystem_add_listener", params, 1024, "1024 addresses already")
    attach(exports[1023])
    attach(target.export(address=exports[0].address, port=port))
    target.rpc("nvmf_subsystem_remove_listener", **params(1))
    attach(listen(target, exports[1024]))


def test_bdevs(target):
    def params(number):
        return {"name": f"N{number}"} | NULL_DISK

    check_count(target, "bdev_null_create", params, 65536, "65536 bdevs already")
    target.rpc("bdev_null_delete", name="N0")
    target.rpc("bdev_null_create", **params(65536))


def test_keys(target, tmp_path):
    name = dhchap.add_key(target, tmp_path, dhchap.Key(1))
    path = target.rpc("keyring_get_keys")[0]["path"]
    target.rpc("keyring_file_remove_key", name=name)

    def params(number):
        return {"name": f"{number}", "path": path}

    check_count(target, "keyring_file_add_key", params, 16384, "16384 keys already")
    target.rpc("keyring_file_remove_key", name="0")
    target.rpc("keyring_file_add_key", **params(16384))


def test_iscsi_sessions(target, closing):
    node = iscsi.export(target, add_ram_disk(target))

    def log_in(_=None):
        return closing(Initiator(node)).login()

    with ThreadPoolExecutor(16) as pool:
        sessions = list(pool.map(log_in, range(128)))
    with pytest.raises(LoginError, match="0x0302"):
        log_in()
    wait_for_log(target, "the limit of 128 in max_sessions")
    for session in sessions:
        session.nop()
    sessions[0].close()
    eventually(log_in).ready()


def test_iscsi_luns(target):
    names = [f"N{number}" for number in range(257)]
    call_all(target, "bdev_null_create", ({"name": name} | NULL_DISK for name in names))
    node = iscsi.export(target, *names[:256])
    with pytest.raises(RpcError, match="25[56]"):
        target.rpc("iscsi_target_node_add_lun", name=node.name, bdev_name=names[256])
    with Initiator(node).login() as session:
        session.ready(255)
        assert session.read(0, 1, lun=255) == bytes(512)


def test_iscsi_nodes(target):
    portal = iscsi.open_portal(target)
    disk = add_ram_disk(target)
    first = iscsi.export(target, disk, beside=portal)
    maps = [{"pg_tag": portal.tag, "ig_tag": portal.tag}]

    def params(number):
        name = f"{first.name}-{number}"
        return {"name": name, "alias_name": "", "luns": [], "pg_ig_maps": maps, "queue_depth": 1}

    check_count(target, "iscsi_create_target_node", params, 4095, "made 4096 already")
    with Initiator(first).login() as session:
        session.ready()
    target.rpc("iscsi_delete_target_node", name=first.name)
    target.rpc("iscsi_create_target_node", **params(4095))


def test_iscsi_groups_and_their_lists(target):
    def group(number):
        return {"tag": 1 + number}

    check_count(target, "iscsi_create_auth_group", group, 4096, "made 4096 already")
    target.rpc("iscsi_delete_auth_group", tag=1)
    target.rpc("iscsi_create_auth_group", **group(4096))

    names = [f"{iscsi.INITIATOR}-{number}" for number in range(1025)]
    target.rpc("iscsi_create_initiator_group", tag=1, initiators=names[1:], netmasks=["ANY"])
    with pytest.raises(RpcError, match="longer than 1024"):
        target.rpc("iscsi_initiator_group_add_initiators", tag=1, initiators=names[:1])

    port = str(free_port())
    portals = [{"host": f"127.1.0.{1 + number}", "port": port} for number in range(65)]
    with pytest.raises(RpcError, match="64"):
        target.rpc("iscsi_create_portal_group", tag=1, portals=portals)
    target.rpc("iscsi_create_portal_group", tag=1, portals=portals[:64])


def test_connections_to_a_vhost_controller(vhost):
    vhost.serve()
    guests = [vhost.connect() for _ in range(32)]
    with socket.socket(socket.AF_UNIX) as extra:
        extra.settimeout(30)
        extra.connect(str(vhost.directory / "disk"))
        assert extra.recv(1) == b""
    vhost.wait_for_log("has 32 sessions")
    guests[-1].flush()


def test_queues_and_memory_of_a_guest(vhost):
    vhost.serve()
    vhost.connect(queues=256, ring_size=4).flush(queue=255)
    vhost.connect(ring_size=1024).flush()
    regions = [(number * 4 * MIB, 4 * MIB) for number in range(9)]
    vhost.connect(regions=regions[:8]).flush()
    for too_much in ({"queues": 257, "ring_size": 4}, {"ring_size": 2048}, {"regions": regions}):
        with pytest.raises((RefusedError, ConnectionError)):
            vhost.connect(**too_much)
    vhost.wait_for_log("are not 1 to 256 of at most 1024")


def test_paths_of_a_controller(target, start_target, disk):
    client = start_target()
    paths = [listen(target, replace(disk, address=f"127.1.0.{1 + i}")) for i in range(33)]
    for path in paths[:32]:
        host.attach(client, path, multipath="multipath")
    with pytest.raises(RpcError, match="32 paths, which is the most"):
        host.attach(client, paths[32], multipath="multipath")


def test_discoveries(target):
    port = str(free_port())

    def params(number):
        where = {"trtype": "TCP", "adrfam": "IPv4", "traddr": f"127.1.0.{1 + number}"}
        return {"name": f"D{number}x", "trsvcid": port} | where

    check_count(target, "bdev_nvme_start_discovery", params, 64, "64 discoveries are the most")


@pytest.mark.parametrize(("option", "mib"), [("-c", 64), ("--state", 1024)])
def test_the_size_of_a_file_to_start_from(tmp_path, option, mib):
    path = tmp_path / "holes.json"
    command = [BUILD / "app/nvmf_tgt", "--no-rpc-server", option, path]
    # At the limit it is read whole, and refused only for what it holds.
    for size, cause in ((mib * MIB, "NUL byte"), (mib * MIB + 1, f"larger than {mib} MiB")):
        with path.open("wb") as file:
            file.truncate(size)
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
        assert path.stat().st_size == size


def test_the_deepest_request_and_the_longest_batch(target):
    def ask(text):
        with socket.socket(socket.AF_UNIX) as wire, wire.makefile("rb") as lines:
            wire.connect(target.socket_path)
            wire.sendall(text.encode())
            return json.loads(lines.readline())

    def nested(levels):
        lists = "[" * (levels - 2) + "]" * (levels - 2)
        return ask(f'{{"id": 1, "method": "log_get_level", "params": {{"x": {lists}}}}}')["error"]

    assert nested(32)["code"] != -32700 == nested(33)["code"]
    replies = ask(json.dumps([{"id": 1, "method": "log_get_level"}] * 16384))
    assert [reply["result"] for reply in replies] == ["NOTICE"] * 16384

    replies = ask(json.dumps([{"id": 1, "method": "rpc_get_methods"}] * 16384))
    served = [len(json.dumps(each, separators=",:")) + 1 for each in replies if "result" in each]
    assert sum(served[:-1]) < 32 << 20 <= sum(served)
    assert "replies exceed" in replies[len(served)]["error"]["message"]


@pytest.mark.parametrize(("size", "status"), [(15 * KIB, b"200"), (17 * KIB, b"431")])
def test_the_size_of_a_request_for_metrics(start_target, size, status):
    endpoint = Endpoint()
    start_target(*endpoint.option)
    with socket.create_connection((endpoint.host, endpoint.port), 30) as client:
        client.sendall(b"GET /metrics HTTP/1.0\r\nX: " + b"x" * size + b"\r\n\r\n")
        assert client.recv(64).split()[1] == status


def test_keys_of_a_login(target):
    node = iscsi.export(target)

    def log_in(count):
        names = {"InitiatorName": iscsi.INITIATOR, "SessionType": "Discovery"}
        with Initiator(node) as initiator:
            initiator.login_step(names | {f"X-{i}": 1 for i in range(count - 2)}, iscsi.OPERATIONAL)

    log_in(256)
    with pytest.raises(LoginError, match="0x0200"):
        log_in(257)
    wait_for_log(target, "its text has too many keys")


def test_plugins():
    command = [BUILD / "app/nvmf_tgt", "--no-rpc-server", *["--plugin", "/absent.so"] * 64]
    assert b"more than 64" not in subprocess.run(command, capture_output=True, check=False).stderr
    command += command[-2:]
    assert b"more than 64" in subprocess.run(command, capture_output=True, check=False).stderr
