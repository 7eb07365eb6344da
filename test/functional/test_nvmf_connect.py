"""Setting up an association: ICReq, Connect and its refusals, properties, reset and shutdown."""

import uuid
from dataclasses import replace

import pytest

from harness import Export, free_port, nvme, wait_until
from harness.nvme import Cns, Feature, Property, Status
from harness.nvme_pdu import BOTH_DIGESTS, DATA_DIGEST, HEADER_DIGEST
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import (
    KIB,
    OTHER_HOST,
    OTHER_NQN,
    add_ram_disk,
    allow_only,
    check_disconnected,
    check_io,
    check_refusals,
    listen,
    wait_for_controllers,
)

pytest_plugins = ["harness.nvmf_fixtures"]

# Where Connect Invalid Parameters points: an offset in the command, or with bit 16 in the data.
AT_QID, AT_SQSIZE = 42, 44
AT_HOSTID, AT_CNTLID, AT_SUBNQN, AT_HOSTNQN = (1 << 16 | at for at in (0, 16, 256, 512))


@pytest.fixture
def refusal(dial):
    """Sends a Connect on a new connection, and returns the status and the field it blames."""

    def attempt(export, nqn=None, hostnqn=HOST_NQN, **fields):
        nqn = export.nqn if nqn is None else nqn
        request = dial(export).execute(nvme.connect(nqn, hostnqn, **fields))
        if request.status == Status.CONNECT_INVALID_PARAMETERS:
            return request.result
        return request.status

    return attempt


@pytest.mark.parametrize("digests", [0, HEADER_DIGEST, DATA_DIGEST, BOTH_DIGESTS])
def test_digests_and_alignment_are_as_the_host_asks(disk, attach, digests):
    for hpda in (0, 1, 2, 7, 30, 31):
        queue = attach(disk, digests=digests, hpda=hpda).io_queue()
        assert queue.cpda == 0
        for size in (512, 16 * KIB, 260 * KIB):
            check_io(queue, size)


def test_each_connection_negotiates_for_itself(disk, attach):
    controller = attach(disk, digests=HEADER_DIGEST)
    data = check_io(controller.io_queue(digests=DATA_DIGEST, hpda=3))
    assert controller.io_queue(digests=0).run(nvme.read(0, len(data))).data == data


def test_controllers_get_distinct_identifiers(disk, attach):
    controllers = [attach(disk) for _ in range(8)]
    identifiers = [controller.cntlid for controller in controllers]
    assert len(set(identifiers)) == 8
    assert all(1 <= cntlid <= 0xFFEF for cntlid in identifiers)
    assert [controller.identify().cntlid for controller in controllers] == identifiers


def test_controller_identifiers_stay_in_their_range(target, attach, refusal):
    target.rpc("nvmf_create_transport", trtype="TCP")
    target.rpc(
        "nvmf_create_subsystem", nqn=OTHER_NQN, allow_any_host=True, min_cntlid=7, max_cntlid=8
    )
    export = listen(target, Export(OTHER_NQN, "127.0.0.1", free_port()))
    first, second = attach(export), attach(export)
    assert {first.cntlid, second.cntlid} == {7, 8}
    assert refusal(export) == Status.CONNECT_CONTROLLER_BUSY

    first.close()
    wait_for_controllers(target, export, 1)
    assert attach(export).cntlid == first.cntlid


def test_connect_data_may_come_by_r2t(disk, dial):
    queue = dial(disk, digests=BOTH_DIGESTS)
    request = queue.submit(replace(nvme.connect(disk.nqn, HOST_NQN), in_capsule=False), held=True)
    queue.wait(queue.release(queue.wait_r2t(request), pdu_size=256))
    assert request.status == Status.SUCCESS
    assert queue.run(nvme.property_get(Property.CSTS)).result == 0


def test_host_names_of_windows_and_esxi_are_accepted(target, disk, attach):
    names = [
        "nqn.2008-08.com.starwind",
        "nqn.2014-08.local:nvme:esx1",
        f"nqn.2014-08.org.nvmexpress:uuid:{uuid.uuid4()}",
        "nqn.2016-06.io.keelway:".ljust(223, "x"),
    ]
    allow_only(target, disk, *names)
    for name in names:
        check_io(attach(disk, hostnqn=name).io_queue())


def test_a_host_without_a_name_may_use_only_an_open_subsystem(target, disk, attach, refusal):
    check_io(attach(disk, hostnqn="").io_queue())
    allow_only(target, disk, HOST_NQN)
    assert refusal(disk, hostnqn="") == Status.CONNECT_INVALID_HOST


def test_free_form_names_are_served_and_saved_when_asked_for(target, disk, attach):
    target.rpc("nvmf_create_subsystem", nqn="testnqn", free_form_nqn=True)
    target.rpc("nvmf_subsystem_add_host", nqn="testnqn", host="laptop", free_form_nqn=True)
    export = listen(target, replace(disk, nqn="testnqn"))
    assert attach(export, hostnqn="laptop").identify().subnqn == "testnqn"
    saved = target.rpc("framework_get_config", name="nvmf")
    marked = [call["method"] for call in saved if call["params"].get("free_form_nqn")]
    assert marked == ["nvmf_create_subsystem", "nvmf_subsystem_add_host"]


def test_admin_connect_refusals(target, disk, refusal):
    assert refusal(disk, nqn=OTHER_NQN) == AT_SUBNQN
    assert refusal(disk, nqn=disk.nqn[:-1]) == AT_SUBNQN
    assert refusal(disk, nqn="") == AT_SUBNQN
    assert refusal(disk, nqn=disk.nqn.ljust(256, "x")) == AT_SUBNQN
    assert refusal(disk, hostnqn="lap\ttop") == AT_HOSTNQN
    assert refusal(disk, hostnqn=HOST_NQN.ljust(256, "x")) == AT_HOSTNQN
    assert refusal(disk, sqsize=0) == AT_SQSIZE
    assert refusal(disk, sqsize=128) == AT_SQSIZE
    assert refusal(disk, sqsize=0xFFFF) == AT_SQSIZE
    assert refusal(disk, cntlid=1) == AT_CNTLID
    assert refusal(disk, recfmt=1) == Status.CONNECT_INCOMPATIBLE_FORMAT
    assert target.rpc("nvmf_subsystem_get_controllers", nqn=disk.nqn) == []
    assert refusal(disk, sqsize=127) == Status.SUCCESS


def test_connect_with_the_wrong_amount_of_data(disk, dial):
    good = nvme.connect(disk.nqn, HOST_NQN)
    allowed = {Status.SGL_LENGTH_INVALID, Status.INVALID_FIELD}
    for data in (b"", good.data[:512], good.data * 2):
        check_refusals(dial(disk), {len(data): (replace(good, data=data), allowed)})


def test_names_from_the_wire_cannot_forge_log_lines(target, disk, refusal):
    allow_only(target, disk)
    assert refusal(disk, nqn=f"{OTHER_NQN}\nforged %s%n") != Status.SUCCESS
    assert refusal(disk, hostnqn=f"{HOST_NQN}\nforged\x1b[2J") != Status.SUCCESS
    assert "\nforged" not in target.log()
    assert "\x1b" not in target.log()


def test_bytes_that_are_not_utf8_in_a_host_name_do_not_break_the_listings(target, disk, refusal):
    connected = refusal(disk, hostnqn=f"{HOST_NQN}\xff\xfe") == Status.SUCCESS
    for method in ("nvmf_subsystem_get_controllers", "nvmf_subsystem_get_qpairs"):
        assert len(target.rpc(method, nqn=disk.nqn)) == connected


def test_a_subsystem_is_closed_until_opened(target, refusal):
    target.rpc("nvmf_create_transport", trtype="TCP")
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
    export = listen(target, Export(OTHER_NQN, "127.0.0.1", free_port()))
    assert refusal(export) == Status.CONNECT_INVALID_HOST

    target.rpc("nvmf_subsystem_add_host", nqn=OTHER_NQN, host=HOST_NQN)
    assert refusal(export) == Status.SUCCESS
    for stranger in (OTHER_HOST, HOST_NQN[:-1], HOST_NQN + "2", HOST_NQN.replace("host", "HOST")):
        assert refusal(export, hostnqn=stranger) == Status.CONNECT_INVALID_HOST
    assert OTHER_HOST in target.log()

    target.rpc("nvmf_subsystem_allow_any_host", nqn=OTHER_NQN, allow_any_host=True)
    assert refusal(export, hostnqn=OTHER_HOST) == Status.SUCCESS


def test_a_subsystem_is_reached_only_through_its_own_listeners(target, disk, controller, refusal):
    elsewhere = target.export(nqn=OTHER_NQN)
    refused = (AT_SUBNQN, Status.CONNECT_INVALID_HOST)
    assert refusal(elsewhere, nqn=disk.nqn) in refused
    assert refusal(elsewhere, nqn=disk.nqn, qid=1, cntlid=controller.cntlid) in refused


def test_io_connect_refusals(target, disk, controller, refusal):
    mine = {"qid": 1, "cntlid": controller.cntlid}
    assert refusal(disk, qid=1, cntlid=controller.cntlid + 1) == AT_CNTLID
    assert refusal(disk, qid=1, cntlid=nvme.ANY_CONTROLLER) == AT_CNTLID
    assert refusal(disk, qid=128, cntlid=controller.cntlid) == AT_QID
    assert refusal(disk, qid=0xFFFF, cntlid=controller.cntlid) == AT_QID
    assert refusal(disk, sqsize=0, **mine) == AT_SQSIZE
    assert refusal(disk, sqsize=128, **mine) == AT_SQSIZE
    assert refusal(disk, recfmt=1, **mine) == Status.CONNECT_INCOMPATIBLE_FORMAT
    assert len(target.rpc("nvmf_subsystem_get_qpairs", nqn=disk.nqn)) == 1
    check_io(controller.io_queue(1, depth=1))
    check_io(controller.io_queue(127, depth=127))


def test_an_io_queue_joins_only_its_own_hosts_controller(disk, controller, refusal):
    mine = {"qid": 1, "cntlid": controller.cntlid}
    my_hostid = uuid.uuid5(uuid.NAMESPACE_URL, HOST_NQN)
    assert refusal(disk, hostnqn=OTHER_HOST, hostid=my_hostid, **mine) in (AT_HOSTNQN, AT_CNTLID)
    assert refusal(disk, hostid=uuid.uuid4(), **mine) in (AT_HOSTID, AT_CNTLID)
    assert refusal(disk, **mine) == Status.SUCCESS


def test_a_queue_identifier_is_used_once_at_a_time(target, disk, controller, queue, refusal):
    assert refusal(disk, qid=1, cntlid=controller.cntlid) == Status.COMMAND_SEQUENCE_ERROR
    check_io(queue)

    queue.close()
    wait_until(lambda: len(target.rpc("nvmf_subsystem_get_qpairs", nqn=disk.nqn)) == 1)
    check_io(controller.io_queue(1))


def test_a_connected_queue_cannot_connect_again(disk, controller, queue):
    again = nvme.connect(disk.nqn, HOST_NQN, qid=2, cntlid=controller.cntlid)
    for connected in (controller.admin, queue):
        for command in (again, nvme.connect(disk.nqn, HOST_NQN)):
            assert connected.execute(command).status == Status.COMMAND_SEQUENCE_ERROR
    check_io(queue)


@pytest.mark.sanitize
def test_two_connects_in_one_write_make_one_controller(target, disk, dial):
    queue = dial(disk)
    queue.flow_control = False
    requests = queue.submit_all([nvme.connect(disk.nqn, HOST_NQN, flow_control=False)] * 2)
    statuses = [queue.wait(request).status for request in requests]
    assert statuses == [Status.SUCCESS, Status.COMMAND_SEQUENCE_ERROR]
    wait_for_controllers(target, disk, 1)


def test_only_connect_is_served_before_connect(disk, dial):
    queue = dial(disk)
    early = [
        nvme.identify(Cns.CONTROLLER),
        nvme.property_get(Property.CAP),
        nvme.keep_alive(),
        nvme.write(0, bytes(4 * KIB)),
        nvme.write(0, bytes(64 * KIB)),
    ]
    for command in early:
        assert queue.execute(command).status == Status.COMMAND_SEQUENCE_ERROR
    queue.run(nvme.connect(disk.nqn, HOST_NQN))


def test_only_fabrics_commands_are_served_before_enable(disk, attach, refusal):
    controller = attach(disk, enable=False)
    assert (controller.get(Property.CC), controller.get(Property.CSTS)) == (0, 0)
    for command in (nvme.identify(Cns.CONTROLLER), nvme.get_feature(Feature.QUEUES)):
        assert controller.admin.execute(command).status == Status.COMMAND_SEQUENCE_ERROR
    assert refusal(disk, qid=1, cntlid=controller.cntlid) in (AT_QID, AT_CNTLID)

    controller.enable()
    assert (controller.get(Property.CC), controller.get(Property.CSTS)) == (nvme.CC_ENABLE, 1)
    check_io(controller.io_queue())


def test_capabilities(target, attach):
    controller = attach(target.export(add_ram_disk(target), max_queue_depth=64))
    capabilities = controller.get(Property.CAP)
    assert capabilities & 0xFFFF == 63
    assert capabilities >> 16 & 1, "Fabrics queues are contiguous"
    assert capabilities >> 24 & 0xFF, "a time-out of zero leaves no time to become ready"
    assert capabilities >> 37 & 1, "the NVM command set"
    assert capabilities >> 48 & 0xF == 0, "4 KiB pages"
    assert controller.get(Property.VS) == controller.identify().ver >= 0x10300
    with pytest.raises(CommandError):
        controller.io_queue(1, depth=64)
    check_io(controller.io_queue(1, depth=63))


def test_bad_property_commands(controller, queue):
    unknown = {Status.INVALID_OPCODE, Status.INVALID_FIELD}
    cases = {
        "unknown property": (nvme.property_get(0x1000), Status.INVALID_FIELD),
        "misaligned": (nvme.property_get(Property.CC + 1), Status.INVALID_FIELD),
        "CC as 8 bytes": (nvme.property_get(Property.CC, wide=True), Status.INVALID_FIELD),
        "reserved size": (nvme.property_get(Property.CAP, wide=2), Status.INVALID_FIELD),
        "set CAP": (nvme.property_set(Property.CAP, 0, wide=True), Status.INVALID_FIELD),
        "set VS": (nvme.property_set(Property.VS, 0), Status.INVALID_FIELD),
        "set CC as 8 bytes": (nvme.property_set(Property.CC, 0, wide=True), Status.INVALID_FIELD),
        "unknown Fabrics command": (nvme.Command(0x7F, 0x3C), unknown),
    }
    check_refusals(controller.admin, cases)
    check_refusals(queue, {"on an I/O queue": (nvme.property_set(Property.CC, 0), unknown)})
    assert controller.get(Property.CSTS) == 1
    check_io(queue)


def test_a_configuration_that_cannot_work_does_not_become_ready(disk, attach):
    for unsupported in (1 << 4, 15 << 7, 7 << 11):  # Command set, page size, arbitration.
        controller = attach(disk, enable=False)
        controller.admin.execute(nvme.property_set(Property.CC, nvme.CC_ENABLE | unsupported))
        assert controller.get(Property.CSTS) & 1 == 0


@pytest.mark.sanitize
def test_reset_deletes_the_io_queues_and_keeps_the_data(controller, queue):
    for _ in range(3):
        data = check_io(queue)
        queue.wait_r2t(queue.submit(nvme.write(0, bytes(64 * KIB)), held=True))
        controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
        default = controller.admin.run(nvme.get_feature(Feature.ARBITRATION, select=1)).result

        controller.reset()
        check_disconnected(queue)
        refused = controller.admin.execute(nvme.identify(Cns.CONTROLLER))
        assert refused.status == Status.COMMAND_SEQUENCE_ERROR

        controller.enable()
        assert controller.admin.run(nvme.get_feature(Feature.ARBITRATION)).result == default
        controller.admin.run(nvme.set_feature(Feature.ARBITRATION, default ^ 1))
        queue = controller.io_queue(1)
        assert queue.run(nvme.read(0, len(data))).data == data


@pytest.mark.sanitize
@pytest.mark.parametrize("abrupt", [False, True])
def test_shutdown_completes_and_a_reset_undoes_it(controller, queue, abrupt):
    data = check_io(queue)
    controller.shut_down(abrupt)
    controller.reset()
    controller.enable()
    assert controller.get(Property.CSTS) == 1
    assert controller.io_queue(1).run(nvme.read(0, len(data))).data == data


def test_a_shutdown_flushes_again_until_that_has_succeeded(target, attach):
    fatal = 0x2
    base = add_ram_disk(target)
    target.rpc("bdev_error_create", base_name=base)
    name = f"EE_{base}"
    controller = attach(target.export(name))
    check_io(controller.io_queue())
    target.rpc("bdev_error_inject_error", name=name, io_type="flush", error_type="failure", num=2)
    for expected in (fatal, fatal, 0):
        controller.shut_down()
        assert controller.get(Property.CSTS) & fatal == expected
        controller.reset()
        assert controller.get(Property.CSTS) == 0
        controller.enable()


@pytest.mark.sanitize
def test_losing_the_admin_queue_ends_the_controller(target, disk, controller, queue, refusal):
    controller.admin.close()
    check_disconnected(queue)
    wait_for_controllers(target, disk, 0)
    assert refusal(disk, qid=2, cntlid=controller.cntlid) == AT_CNTLID


def test_a_host_whose_controller_ended_while_it_connected_may_try_again(
    target, disk, controller, dial
):
    controller.admin.close()
    wait_for_controllers(target, disk, 0)
    late = dial(disk).execute(nvme.connect(disk.nqn, HOST_NQN, qid=1, cntlid=controller.cntlid))
    assert (late.status, late.do_not_retry) == (Status.CONNECT_INVALID_PARAMETERS, False)
