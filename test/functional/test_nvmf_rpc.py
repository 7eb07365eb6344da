"""The nvmf_* methods: their replies, and errors that name the field and change nothing."""

import socket
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from harness import RpcError, free_port, nvme
from harness.nvme import DISCOVERY_NQN
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import (
    OTHER_HOST,
    OTHER_NQN,
    add_namespace,
    add_ram_disk,
    allow_only,
    check_io,
    listen,
    unlisten,
)

pytest_plugins = ["harness.nvmf_fixtures"]

INVALID_PARAMS, INTERNAL, NO_DEVICE = -32602, -32603, -19
EITHER = {INVALID_PARAMS, INTERNAL}


def state(target):
    return [target.rpc(method) for method in ("nvmf_get_transports", "nvmf_get_subsystems")] + [
        bdev["claimed"] for bdev in target.rpc("bdev_get_bdevs")
    ]


def check_errors(target, method, cases, **common):
    """Each case has parameters, the code or codes, and the words that the message must hold."""
    before, wrong = state(target), []
    for params, code, *words in cases:
        try:
            wrong.append((params, "accepted", target.rpc(method, **common | params)))
        except RpcError as error:
            codes = code if isinstance(code, set) else {code}
            if error.code not in codes or not all(word in error.message for word in words):
                wrong.append((params, error.code, error.message))
    assert not wrong, "\n".join(map(str, wrong))
    assert state(target) == before


def subsystem(target, nqn):
    (found,) = target.rpc("nvmf_get_subsystems", nqn=nqn)
    return found


def has(found, **expected):
    assert {key: found.get(key) for key in expected} == expected


def test_transport_defaults(target):
    assert target.rpc("nvmf_get_transports") == []
    check_errors(target, "nvmf_get_transports", [({"trtype": "TCP"}, NO_DEVICE, "TCP")])
    assert target.rpc("nvmf_create_transport", trtype="tcp") is True
    (transport,) = target.rpc("nvmf_get_transports")
    has(
        transport,
        trtype="TCP",
        max_queue_depth=128,
        max_io_qpairs_per_ctrlr=127,
        in_capsule_data_size=16384,
        max_io_size=1048576,
        max_aq_depth=128,
        dif_insert_or_strip=False,
        zcopy=False,
        abort_timeout_sec=1,
        c2h_success=True,
        sock_priority=0,
    )
    assert target.rpc("get_nvmf_transports", trtype="Tcp") == [transport]
    again = (
        {"trtype": "TCP", "max_queue_depth": 8},
        INTERNAL,
        "Transport type 'TCP' already exists",
    )
    check_errors(target, "nvmf_create_transport", [again])


def test_transport_options_are_kept_and_adjusted_as_spdk_does(start_target):
    kept = {"max_queue_depth": 512, "max_io_size": 8192, "c2h_success": False, "sock_priority": 3}
    adjusted = {"max_qpairs_per_ctrlr": 5, "in_capsule_data_size": 16384, "max_aq_depth": 8}
    ignored = {"io_unit_size": 8192, "buf_cache_size": 32, "no_srq": False, "max_srq_depth": 64}
    first, second = start_target(), start_target()
    first.rpc("nvmf_create_transport", trtype="TCP", tgt_name="x", **kept, **adjusted, **ignored)
    (transport,) = first.rpc("nvmf_get_transports")
    has(transport, **kept, max_io_qpairs_per_ctrlr=4, in_capsule_data_size=8192, max_aq_depth=32)
    second.rpc("nvmf_create_transport", **transport)
    assert second.rpc("nvmf_get_transports") == [transport]


def test_bad_transports(target):
    check_errors(target, "nvmf_create_transport", [({}, INVALID_PARAMS, "trtype")])
    cases = [
        ({"trtype": "pigeon"}, INVALID_PARAMS, "trtype", "pigeon"),
        ({"trtype": "VFIOUSER"}, INVALID_PARAMS, "trtype"),
        ({"max_io_size": 12288}, EITHER, "max_io_size", "12288"),
        ({"max_io_size": 4096}, EITHER, "max_io_size", "4096"),
        ({"max_queue_depth": 1}, EITHER, "max_queue_depth"),
        ({"max_queue_depth": 65537}, EITHER, "max_queue_depth"),
        ({"max_queue_depth": "deep"}, INVALID_PARAMS, "max_queue_depth"),
        ({"max_io_qpairs_per_ctrlr": -1}, INVALID_PARAMS, "max_io_qpairs_per_ctrlr"),
        ({"max_io_qpairs_per_ctrlr": 65536}, EITHER, "max_io_qpairs_per_ctrlr"),
        ({"dif_insert_or_strip": True}, EITHER, "dif_insert_or_strip"),
    ]
    check_errors(target, "nvmf_create_transport", cases, trtype="TCP")


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has RDMA")
def test_with_no_rdma_device_the_error_says_how_to_get_one(target):
    case = ({"trtype": "rdma"}, NO_DEVICE, "no RDMA device", "rdma link add rxe0 type rxe")
    check_errors(target, "nvmf_create_transport", [case])


def test_a_max_io_size_above_the_largest_buffer_is_lowered(target, attach):
    export = target.export(add_ram_disk(target), max_io_size=4 << 20)
    assert target.rpc("nvmf_get_transports")[0]["max_io_size"] == 1 << 20
    assert 4096 << attach(export).identify().mdts == 1 << 20


def test_masked_commands_are_hidden_and_refused(target, attach):
    controller = attach(target.export(add_ram_disk(target), masked_oncs=["nvmdsmsv", "nvmwzsv"]))
    assert controller.identify().oncs & 0b1100 == 0
    queue = controller.io_queue()
    for command in (nvme.write_zeroes(0, 1), nvme.dataset_management([(0, 1)])):
        assert queue.execute(command).status == nvme.Status.INVALID_OPCODE


def test_subsystems_are_listed_after_the_discovery_subsystem(target):
    common = {"listen_addresses": [], "hosts": []}
    (discovery,) = target.rpc("nvmf_get_subsystems")
    assert discovery == {
        "nqn": DISCOVERY_NQN,
        "subtype": "Discovery",
        "allow_any_host": True,
        **common,
    }

    given = {
        "serial_number": "S" * 20,
        "model_number": 'a "model" %s',
        "allow_any_host": True,
        "max_namespaces": 7,
        "min_cntlid": 10,
        "max_cntlid": 20,
    }
    assert target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN, max_namespaces=0) is True
    assert target.rpc("nvmf_subsystem_create", nqn=OTHER_NQN + "b", ana_reporting=False, **given)
    first, plain, full = target.rpc("get_nvmf_subsystems")
    assert (first, full) == (discovery, subsystem(target, OTHER_NQN + "b"))
    has(full, **given, **common)
    has(plain, nqn=OTHER_NQN, subtype="NVMe", allow_any_host=False, namespaces=[], **common)
    has(plain, serial_number="0" * 20, max_namespaces=1024, min_cntlid=1, max_cntlid=65519)

    assert target.rpc("nvmf_delete_subsystem", nqn=OTHER_NQN) is True
    assert target.rpc("delete_nvmf_subsystem", nqn=OTHER_NQN + "b") is True
    assert target.rpc("nvmf_get_subsystems") == [discovery]


def test_good_subsystem_names(target):
    names = [
        f"nqn.2014-08.org.nvmexpress:uuid:{uuid.uuid4()}",
        "nqn.2016-06.io.spdk:".ljust(223, "x"),
        "nqn.2016-06.io.spdk:диск:1",
        "nqn.2018-09.my-company.example:a",
    ]
    for name in names:
        target.rpc("nvmf_create_subsystem", nqn=name)
    assert [found["nqn"] for found in target.rpc("nvmf_get_subsystems")[1:]] == names


def test_bad_subsystems(target, disk):
    bad_names = [
        "cnode1",
        "iqn.2016-06.io.spdk:cnode1",
        "nqn.16-06.io.spdk:cnode1",
        "nqn.2016-06.io.spdk:".ljust(224, "x"),
        "nqn.2014-08.org.nvmexpress:uuid:1234",
        "nqn.2016-06.io.spdk:two\nlines",
    ]
    cases = [
        *(({"nqn": name}, INTERNAL, "nqn") for name in bad_names),
        ({"nqn": disk.nqn}, INTERNAL, disk.nqn, "exists"),
        ({"nqn": DISCOVERY_NQN}, INTERNAL, DISCOVERY_NQN),
        ({"nqn": 7}, INVALID_PARAMS, "nqn"),
        ({"serial_number": "S" * 21}, EITHER, "serial_number", "20"),
        ({"serial_number": "série"}, EITHER, "serial_number"),
        ({"model_number": "M" * 41}, EITHER, "model_number", "40"),
        ({"min_cntlid": 9, "max_cntlid": 8}, EITHER, "min_cntlid"),
        ({"max_cntlid": 65520}, EITHER, "max_cntlid"),
        ({"max_namespaces": 2**32 - 1}, EITHER, "max_namespaces"),
        ({"allow_any_host": "yes"}, INVALID_PARAMS, "allow_any_host"),
        ({"allow_any_hosts": True}, INVALID_PARAMS, "allow_any_hosts"),
        *(({name: True}, EITHER, name) for name in ("passthrough", "enable_nssr")),
    ]
    check_errors(target, "nvmf_create_subsystem", cases, nqn=OTHER_NQN)


def test_every_method_names_an_unknown_subsystem(target, disk):
    methods = {
        "nvmf_delete_subsystem": {},
        "nvmf_subsystem_add_ns": {"namespace": {"bdev_name": add_ram_disk(target, "Malloc1")}},
        "nvmf_subsystem_remove_ns": {"nsid": 1},
        "nvmf_subsystem_add_listener": {"listen_address": disk.listen_address},
        "nvmf_subsystem_remove_listener": {"listen_address": disk.listen_address},
        "nvmf_subsystem_add_host": {"host": HOST_NQN},
        "nvmf_subsystem_remove_host": {"host": HOST_NQN},
        "nvmf_subsystem_allow_any_host": {"allow_any_host": True},
        "nvmf_subsystem_get_controllers": {},
        "nvmf_subsystem_get_qpairs": {},
        "nvmf_subsystem_get_listeners": {},
    }
    cases = [
        ({"nqn": OTHER_NQN, "tgt_name": "x"}, INVALID_PARAMS, "Invalid parameters", OTHER_NQN),
        ({}, INVALID_PARAMS, "nqn"),
    ]
    for method, params in methods.items():
        check_errors(target, method, cases, **params)
    check_errors(target, "nvmf_get_subsystems", [({"nqn": OTHER_NQN}, NO_DEVICE, OTHER_NQN)])


def test_namespaces_take_the_lowest_free_identifier(target, disk):
    for name in "ABC":
        add_ram_disk(target, name)
    (bdev,) = target.rpc("bdev_get_bdevs", name="B")
    given = {"nguid": "ab" * 16, "eui64": "0123456789abcdef", "uuid": str(uuid.uuid4())}
    assert add_namespace(target, disk, "A", nsid=3, **given) == 3
    assert add_namespace(target, disk, bdev["uuid"], nsid=0) == 2
    assert add_namespace(target, disk, "C", no_auto_visible=False) == 4

    _, default, chosen, _ = subsystem(target, disk.nqn)["namespaces"]
    nguid = uuid.UUID(bdev["uuid"]).hex.upper()
    assert default == {
        "nsid": 2,
        "bdev_name": "B",
        "name": "B",
        "nguid": nguid,
        "uuid": bdev["uuid"],
    }
    has(chosen, nsid=3, nguid="AB" * 16, eui64="0123456789ABCDEF", uuid=given["uuid"])
    has(target.rpc("bdev_get_bdevs", name="B")[0], claimed=True, claim_type="exclusive_write")

    assert target.rpc("nvmf_subsystem_remove_ns", nqn=disk.nqn, nsid=2) is True
    target.rpc("bdev_malloc_delete", name="Malloc0")
    assert [found["nsid"] for found in subsystem(target, disk.nqn)["namespaces"]] == [3, 4]
    assert add_namespace(target, disk, "B") == 1


def test_bad_namespaces(target, disk):
    add_ram_disk(target, "Free")
    (taken,) = subsystem(target, disk.nqn)["namespaces"]
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN, max_namespaces=1)

    def bad(*words, nqn=disk.nqn, **fields):
        return ({"nqn": nqn, "namespace": {"bdev_name": "Free"} | fields}, INVALID_PARAMS, *words)

    cases = [
        ({"nqn": disk.nqn}, INVALID_PARAMS, "namespace"),
        ({"nqn": disk.nqn, "namespace": {}}, INVALID_PARAMS, "bdev_name"),
        bad("Missing", bdev_name="Missing"),
        bad("Malloc0", disk.nqn, bdev_name="Malloc0", nqn=OTHER_NQN),
        bad("nsid", nsid=1),
        bad("nsid", "1025", nsid=1025),
        bad("nsid", nsid=2**32 - 1),
        bad("nguid", nguid="abc"),
        bad("nguid", nguid="xy" * 16),
        bad("eui64", eui64="00" * 9),
        bad("uuid", uuid="not-a-uuid"),
        bad("uuid", uuid=taken["uuid"], nguid="12" * 16),
        bad("nguid", nguid=taken["nguid"], nqn=OTHER_NQN),
        bad("size", size=1),
        bad(DISCOVERY_NQN, nqn=DISCOVERY_NQN),
    ]
    check_errors(target, "nvmf_subsystem_add_ns", cases)
    add_namespace(target, replace(disk, nqn=OTHER_NQN), add_ram_disk(target, "Only"))
    check_errors(target, "nvmf_subsystem_add_ns", [bad("max_namespaces", nqn=OTHER_NQN)])
    missing = [({"nsid": nsid}, INVALID_PARAMS, "nsid") for nsid in (0, 2, 1025, 2**32 - 1)]
    check_errors(target, "nvmf_subsystem_remove_ns", missing, nqn=disk.nqn)


def test_listeners(target, disk, attach):
    second = replace(disk, port=free_port())
    terse = {"transport": "tcp", "traddr": second.address, "trsvcid": str(second.port)}
    assert target.rpc("nvmf_subsystem_add_listener", nqn=disk.nqn, listen_address=terse) is True
    addresses = [disk.listen_address, second.listen_address]
    assert subsystem(target, disk.nqn)["listen_addresses"] == addresses
    listeners = target.rpc("nvmf_subsystem_get_listeners", nqn=disk.nqn)
    assert listeners == [{"address": address} for address in addresses]

    assert unlisten(target, disk) is True
    assert subsystem(target, disk.nqn)["listen_addresses"] == addresses[1:]
    check_io(attach(second).io_queue())


def test_a_listener_needs_its_transport(target):
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
    address = {"trtype": "TCP", "traddr": "127.0.0.1", "trsvcid": str(free_port())}
    case = ({"listen_address": address}, INVALID_PARAMS, "nvmf_create_transport")
    check_errors(target, "nvmf_subsystem_add_listener", [case], nqn=OTHER_NQN)


def test_bad_listeners(target, disk, closing):
    occupied = str(closing(socket.create_server(("127.0.0.1", 0))).getsockname()[1])
    unused = replace(disk, port=free_port())

    def bad(*words, **fields):
        return ({"listen_address": unused.listen_address | fields}, INVALID_PARAMS, *words)

    cases = [
        bad("trtype", trtype="pigeon"),
        bad("RDMA", trtype="RDMA"),
        bad("adrfam", adrfam="IPX"),
        bad("::1", traddr="::1"),
        bad("127.0.0.1", adrfam="IPv6"),
        bad("traddr", traddr=""),
        *(bad("trsvcid", port, trsvcid=port) for port in ("65536", "-1", "44x20")),
        bad(occupied, "in use", trsvcid=occupied),
        ({"listen_address": {"trtype": "TCP"}}, INVALID_PARAMS, "traddr"),
        ({"secure_channel": True}, INTERNAL, "secure_channel"),
        ({"ana_state": "inaccessible"}, INVALID_PARAMS, "ana_state"),
    ]
    common = {"nqn": disk.nqn, "listen_address": unused.listen_address}
    check_errors(target, "nvmf_subsystem_add_listener", cases, **common)
    check_errors(target, "nvmf_subsystem_remove_listener", [bad(str(unused.port))], **common)
    listen(target, unused)


def test_adding_a_listener_or_host_twice_lists_it_once(target, disk):
    """SPDK accepted the repeat until 26.05, and clients cope with either answer."""
    allow_only(target, disk, HOST_NQN)
    before = state(target)
    listen(target, disk)
    assert target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN) is True
    assert state(target) == before


def test_hosts(target, disk):
    allow_only(target, disk, HOST_NQN, OTHER_HOST)
    hosts = [{"nqn": HOST_NQN}, {"nqn": OTHER_HOST}]
    has(subsystem(target, disk.nqn), allow_any_host=False, hosts=hosts)
    assert target.rpc("nvmf_subsystem_remove_host", nqn=disk.nqn, host=HOST_NQN, timeout_ms=5000)
    assert target.rpc("nvmf_subsystem_allow_any_host", nqn=disk.nqn, allow_any_host=True) is True
    has(subsystem(target, disk.nqn), allow_any_host=True, hosts=hosts[1:])

    cases = [
        *(({"host": name}, EITHER, "host") for name in ("", "laptop", HOST_NQN.ljust(224, "x"))),
        *(({name: "key0"}, EITHER, name) for name in ("psk", "dhchap_key", "dhchap_ctrlr_key")),
    ]
    common = {"nqn": disk.nqn, "host": HOST_NQN}
    check_errors(target, "nvmf_subsystem_add_host", cases, **common)
    check_errors(target, "nvmf_subsystem_remove_host", [({}, INTERNAL, HOST_NQN)], **common)
    unsaid = ({"nqn": disk.nqn}, INVALID_PARAMS, "allow_any_host")
    check_errors(target, "nvmf_subsystem_allow_any_host", [unsaid])


@pytest.mark.sanitize
def test_controllers_and_queues_are_listed(target, disk, controller, attach, dial):
    queues = [controller.admin, controller.io_queue(1), controller.io_queue(5)]
    discovery = attach(disk, nqn=DISCOVERY_NQN, hostnqn=OTHER_HOST)
    dial(disk)

    (found,) = target.rpc("nvmf_subsystem_get_controllers", nqn=disk.nqn)
    assert found == {
        "cntlid": controller.cntlid,
        "cntrltype": "io",
        "hostnqn": HOST_NQN,
        "hostid": str(uuid.uuid5(uuid.NAMESPACE_URL, HOST_NQN)),
        "num_io_qpairs": 2,
    }
    (found,) = target.rpc("nvmf_subsystem_get_controllers", nqn=DISCOVERY_NQN)
    has(found, cntlid=discovery.cntlid, cntrltype="discovery", hostnqn=OTHER_HOST, num_io_qpairs=0)

    listed = target.rpc("nvmf_subsystem_get_qpairs", nqn=disk.nqn)
    assert sorted(listed, key=lambda found: found["qid"]) == [
        {
            "cntlid": controller.cntlid,
            "qid": queue.qid,
            "state": "enabled",
            "thread": "nvmf_tgt_poll_group_000",
            "hostnqn": HOST_NQN,
            "listen_address": disk.listen_address,
            "peer_address": replace(disk, port=queue.local_port).listen_address,
        }
        for queue in queues
    ]


def test_statistics_count_the_buffers_in_use(target, queue):
    def in_use():
        return target.rpc("nvmf_get_stats")["poll_groups"][0]["buffers_in_use"]

    request = queue.wait_r2t(queue.submit(nvme.write(0, bytes(65536)), held=True))
    assert in_use() == 1
    queue.wait(queue.release(request))
    assert in_use() == 0


@pytest.mark.sanitize
def test_statistics(target, disk, queue, dial):
    queue.run_all([nvme.read(0, 512)] * 5)
    dial(disk)
    stats = target.rpc("nvmf_get_stats")
    assert stats["tick_rate"] > 0
    assert stats["poll_groups"] == [
        {
            "name": "nvmf_tgt_poll_group_000",
            "admin_qpairs": 1,
            "io_qpairs": 1,
            "current_admin_qpairs": 1,
            "current_io_qpairs": 1,
            "current_unassociated_qpairs": 1,
            "pending_bdev_io": 0,
            "buffers_in_use": 0,
            "completed_nvme_io": 5,
            "transports": [{"trtype": "TCP"}],
        }
    ]
