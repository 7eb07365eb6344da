"""Admin commands: Identify, features, log pages and Abort."""

import os
import struct
import uuid
from dataclasses import replace

import pytest

from harness import Export, free_port, nvme
from harness.nvme import Cns, Feature, Log, Status
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    MIB,
    NO_NAMESPACE,
    OTHER_NQN,
    add_disk,
    add_namespace,
    add_ram_disk,
    check_io,
    check_refusals,
    listen,
)

pytest_plugins = ["harness.nvmf_fixtures"]

LOG_SIZES = {Log.ERROR: 64, Log.SMART: 512, Log.FIRMWARE: 512, Log.EFFECTS: 4096}
ONCS_DATASET_MANAGEMENT, ONCS_WRITE_ZEROES, ONCS_SELECT = 1 << 2, 1 << 3, 1 << 4
ONCS_RESERVATIONS = 1 << 5
ONCS_COMPARE, ONCS_COPY = 1 << 0, 1 << 8


def identify(controller, cns, nsid=0):
    return controller.admin.run(nvme.identify(cns, nsid)).data


def feature(controller, which, value=0, **options):
    return controller.admin.run(nvme.get_feature(which, value, **options)).result


def test_identify_controller_has_what_linux_needs(disk, controller):
    data = controller.identify()
    assert (data.subnqn, data.cntlid, data.cntrltype) == (disk.nqn, controller.cntlid, 1)
    assert data.sn == b"0" * 20
    for text in (data.mn, data.fr):
        assert text.strip() and text.decode("ascii").isprintable()
    assert data.cmic & 0b1010 == 0b0010, "several controllers, no ANA"
    assert 4 * KIB << data.mdts == MIB
    assert (data.ioccsz * 16, data.iorcsz, data.icdoff) == (64 + 16 * KIB, 1, 0)
    assert (data.sqes, data.cqes, data.maxcmd) == (0x66, 0x44, 128)
    assert (data.nn, data.aerl, data.fcatt, data.msdbd) == (1024, 3, 0, 1)
    assert data.mnan <= data.nn
    assert data.kas > 0
    assert data.ctratt & 1, "128-bit host identifiers"
    assert data.oaes & nvme.EVENT_NAMESPACES
    assert data.lpa & 0b110 == 0b110, "the effects log, and offsets"
    assert data.frmw >> 1 & 7 >= 1
    assert data.sgls & 3 == 1 and data.sgls >> 20 & 1
    assert data.vwc & 1, "without it, hosts send neither Flush nor FUA"
    assert (
        data.oncs & ~ONCS_SELECT
        == ONCS_DATASET_MANAGEMENT
        | ONCS_WRITE_ZEROES
        | ONCS_COMPARE
        | ONCS_COPY
        | ONCS_RESERVATIONS
    )
    assert (data.oacs, data.fuses) == (0, 1)


def test_identify_controller_follows_the_configuration(target, attach):
    target.rpc("nvmf_create_transport", trtype="TCP", max_io_size=65536, in_capsule_data_size=4096)
    names = {"serial_number": "SN 1", "model_number": "M" * 40}
    target.rpc(
        "nvmf_create_subsystem", nqn=OTHER_NQN, allow_any_host=True, max_namespaces=5, **names
    )
    data = attach(listen(target, Export(OTHER_NQN, "127.0.0.1", free_port()))).identify()
    assert (data.sn, data.mn) == (b"SN 1".ljust(20), b"M" * 40)
    assert (data.mdts, data.ioccsz * 16, data.nn) == (4, 64 + 4096, 5)


def test_identify_namespace(target, attach):
    identity = uuid.uuid4()
    export = target.export(add_ram_disk(target, block_size=4096, uuid=str(identity)))
    controller = attach(export)
    data = controller.namespace(1)
    assert data.nsze == data.ncap == DISK_BLOCKS // 8 >= data.nuse
    assert (data.nlbaf, data.flbas, data.lbads, data.ms, data.dps) == (0, 0, 12, 0, 0)
    assert (data.nmic, data.rescap, data.nsattr) == (1, 0xFE, 0)
    assert (data.nguid, data.eui64) == (identity.bytes, bytes(8))
    descriptors = nvme.namespace_descriptors(identify(controller, Cns.DESCRIPTORS, 1))
    assert descriptors == {2: identity.bytes, 3: identity.bytes, 4: b"\0"}


def test_given_identifiers_reach_the_host(target, disk, controller):
    nguid, eui64, identity = os.urandom(16), os.urandom(8), uuid.uuid4()
    given = {"nguid": nguid.hex(), "eui64": eui64.hex(), "uuid": str(identity)}
    add_namespace(target, disk, add_ram_disk(target, "Malloc1"), nsid=9, **given)
    data = controller.namespace(9)
    assert (data.nguid, data.eui64) == (nguid, eui64)
    descriptors = nvme.namespace_descriptors(identify(controller, Cns.DESCRIPTORS, 9))
    assert descriptors == {1: eui64, 2: nguid, 3: identity.bytes, 4: b"\0"}


def test_namespace_lists_are_sorted_and_start_after_the_given_one(target, disk, controller):
    for nsid in (1024, 3, 40):
        target.rpc("bdev_null_create", name=f"Null{nsid}", num_blocks=8, block_size=512)
        add_namespace(target, disk, f"Null{nsid}", nsid=nsid)
    assert controller.namespaces() == [1, 3, 40, 1024]
    assert controller.namespaces(after=3) == controller.namespaces(after=39) == [40, 1024]
    assert controller.namespaces(after=1024) == controller.namespaces(after=0xFFFFFFFD) == []
    assert nvme.namespace_list(identify(controller, Cns.SET_ACTIVE_NAMESPACES, 1)) == [3, 40, 1024]
    assert identify(controller, Cns.NAMESPACE, 2) == bytes(4096), "an inactive namespace"


def test_command_set_specific_identify(controller):
    assert identify(controller, Cns.SET_NAMESPACE, 1) == bytes(4096)
    independent = identify(controller, Cns.INDEPENDENT_NAMESPACE, 1)
    assert (independent[1], independent[8], independent[14]) == (1, 0, 1), "shared, writable, ready"
    limits = nvme.nvm_controller_data(identify(controller, Cns.SET_CONTROLLER))
    assert bool(limits.dmrl) == bool(limits.dmrsl) == bool(limits.dmsl), "all limits or none"


def test_bad_admin_commands(controller):
    smart = nvme.get_log(Log.SMART, 512)
    no_log = {Status.INVALID_LOG_PAGE, Status.INVALID_FIELD}
    bad_length = {Status.SGL_LENGTH_INVALID, Status.INVALID_FIELD}
    cases = {
        "unknown opcode": (nvme.Command(0xC0), Status.INVALID_OPCODE),
        "with data": (nvme.Command(0xC1, data=os.urandom(8 * KIB)), Status.INVALID_OPCODE),
        "wanting data": (nvme.Command(0xC2, length=4096), Status.INVALID_OPCODE),
        "Create I/O Submission Queue": (nvme.Command(0x01), Status.INVALID_OPCODE),
        "Format NVM": (nvme.Command(0x80, 1), Status.INVALID_OPCODE),
        "fused": (replace(nvme.keep_alive(), flags=0x41), Status.INVALID_FIELD),
        "unknown CNS": (nvme.identify(0x7F), Status.INVALID_FIELD),
        "namespace 0": (nvme.identify(Cns.NAMESPACE, 0), Status.INVALID_NAMESPACE),
        "namespace above NN": (nvme.identify(Cns.NAMESPACE, 1025), Status.INVALID_NAMESPACE),
        "descriptors of none": (nvme.identify(Cns.DESCRIPTORS, 2), NO_NAMESPACE),
        "list past the end": (
            nvme.identify(Cns.ACTIVE_NAMESPACES, 0xFFFFFFFE),
            Status.INVALID_NAMESPACE,
        ),
        "zoned command set": (nvme.identify(Cns.SET_NAMESPACE, 1, 2), Status.INVALID_FIELD),
        "short Identify": (replace(nvme.identify(Cns.CONTROLLER), length=512), bad_length),
        "Identify without data": (replace(nvme.identify(Cns.CONTROLLER), length=0), bad_length),
        "unknown log": (nvme.get_log(0xC0, 512), no_log),
        "discovery log": (nvme.get_log(Log.DISCOVERY, 1024, nsid=0), no_log),
        "offset not in dwords": (nvme.get_log(Log.SMART, 4, 2), Status.INVALID_FIELD),
        "offset past the end": (nvme.get_log(Log.SMART, 4, 516), Status.INVALID_FIELD),
        "offset that wraps": (nvme.get_log(Log.SMART, 8, 2**64 - 4), Status.INVALID_FIELD),
        "log above MDTS": (nvme.get_log(Log.SMART, 2 * MIB), bad_length),
        "log longer than its buffer": (replace(smart, length=256), bad_length),
        "log of 16 GiB": (replace(smart, dwords=(0xFFFF0002, 0xFFFF)), bad_length),
        "log of 4 GiB and 512": (replace(smart, dwords=(0x007F0002, 0x4000)), bad_length),
        "get unknown feature": (nvme.get_feature(0xC0), Status.INVALID_FIELD),
        "set unknown feature": (nvme.set_feature(0xC0, 1), Status.INVALID_FIELD),
        "feature 0": (nvme.get_feature(0), Status.INVALID_FIELD),
        "interrupt coalescing": (nvme.get_feature(0x08), Status.INVALID_FIELD),
        "power state 5": (nvme.set_feature(Feature.POWER, 5), Status.INVALID_FIELD),
        "65536 queues": (nvme.set_feature(Feature.QUEUES, 0xFFFFFFFF), Status.INVALID_FIELD),
        "save": (
            nvme.set_feature(Feature.EVENTS, 0, save=True),
            {Status.FEATURE_NOT_SAVEABLE, Status.INVALID_FIELD},
        ),
    }
    check_refusals(controller.admin, cases)
    assert controller.namespaces() == [1]


def test_features_keep_what_is_set_for_each_controller(disk, controller, attach):
    bystander = attach(disk)
    values = {
        Feature.ARBITRATION: 0x3,
        Feature.TEMPERATURE: 350,
        Feature.WRITE_ATOMICITY: 1,
        Feature.KEEP_ALIVE: 300_000,
    }
    for which, value in values.items():
        before = feature(bystander, which)
        assert before != value
        controller.admin.run(nvme.set_feature(which, value))
        assert (feature(controller, which), feature(bystander, which)) == (value, before)
    for events in (0, nvme.EVENT_NAMESPACES):
        controller.admin.run(nvme.set_feature(Feature.EVENTS, events))
        assert feature(controller, Feature.EVENTS) == events
    assert feature(controller, Feature.POWER) == 0
    assert feature(controller, Feature.WRITE_CACHE) == 1
    assert feature(controller, Feature.ERROR_RECOVERY, nsid=1) == 0
    assert feature(bystander, Feature.KEEP_ALIVE) == 600_000


def test_the_two_temperature_thresholds_are_apart(controller):
    under = 1 << 20
    controller.admin.run(nvme.set_feature(Feature.TEMPERATURE, 360))
    controller.admin.run(nvme.set_feature(Feature.TEMPERATURE, under | 200))
    assert feature(controller, Feature.TEMPERATURE) & 0xFFFF == 360
    assert feature(controller, Feature.TEMPERATURE, under) & 0xFFFF == 200


def test_host_identifier_is_the_one_from_connect(controller):
    data = controller.admin.run(nvme.get_feature(Feature.HOST_ID, 1, length=16)).data
    assert data == uuid.uuid5(uuid.NAMESPACE_URL, controller.hostnqn).bytes
    change = replace(nvme.set_feature(Feature.HOST_ID, 1), data=os.urandom(16))
    assert controller.admin.execute(change).status == Status.COMMAND_SEQUENCE_ERROR


def test_number_of_queues(target, attach):
    controller = attach(target.export(add_ram_disk(target), max_io_qpairs_per_ctrlr=3))
    granted = controller.admin.run(nvme.set_feature(Feature.QUEUES, 63 << 16 | 63)).result
    assert granted == feature(controller, Feature.QUEUES) == 2 << 16 | 2
    check_io(controller.io_queue(3))
    too_late = controller.admin.execute(nvme.set_feature(Feature.QUEUES, 0))
    assert too_late.status == Status.COMMAND_SEQUENCE_ERROR


def test_logs_can_be_read_in_pieces_and_past_their_end(controller):
    for page, size in LOG_SIZES.items():
        whole = controller.log(page, size)
        for offset, length in ((0, 4), (4, 8), (8, size - 8), (size - 4, 4)):
            assert controller.log(page, length, offset) == whole[offset : offset + length]
    firmware = controller.log(Log.FIRMWARE, 512)
    assert controller.log(Log.FIRMWARE, 256 * KIB + 4, 8) == firmware[8:].ljust(
        256 * KIB + 4, b"\0"
    )


def test_error_log_starts_empty(controller):
    size = 64 * (controller.identify().elpe + 1)
    assert controller.log(Log.ERROR, size) == bytes(size)


def test_firmware_log_names_the_running_version(controller):
    log = controller.log(Log.FIRMWARE, 512)
    assert (log[0], log[8:16]) == (1, controller.identify().fr)


def test_smart_log_shows_a_healthy_disk_and_its_traffic(controller, queue):
    for _ in range(3):
        queue.run(nvme.write(0, bytes(500 * KIB)))
    queue.run_all([nvme.read(0, 250 * KIB)] * 4)
    log = nvme.smart_log(controller.log(Log.SMART, 512))
    assert log.critical_warning == 0
    assert 273 < log.temperature < 343
    assert log.spare_threshold < log.spare <= 100
    assert (log.writes, log.reads) == (3, 4)
    assert (log.units_written, log.units_read) == (3, 2), "in thousands of 512 bytes"


def test_effects_log_lists_exactly_the_commands_that_exist(controller, queue):
    effects = struct.unpack("<512I2048x", controller.log(Log.EFFECTS, 4096))
    for served, table in ((controller.admin, effects[:256]), (queue, effects[256:])):
        listed = {opcode for opcode, effect in enumerate(table) if effect & 1} - {0x7F}
        # An Asynchronous Event Request would not come back.
        known = {0x0C} if served is controller.admin else set()
        for opcode in set(range(256)) - known - {0x7F}:
            if served.execute(nvme.Command(opcode, 1)).status != Status.INVALID_OPCODE:
                known.add(opcode)
        assert listed == known
    changing_blocks = {opcode for opcode, effect in enumerate(effects[256:]) if effect & 2}
    assert changing_blocks - {0x00} == {0x01, 0x08, 0x09, 0x19}


def test_a_read_only_disk_is_write_protected(target, attach, tmp_path):
    controller = attach(target.export(add_disk(target, "aio", tmp_path, readonly=True)))
    assert controller.namespace().nsattr & 1
    queue = controller.io_queue()
    changes = {
        "write": nvme.write(0, os.urandom(512)),
        "large write": nvme.write(0, os.urandom(64 * KIB)),
        "zeroes": nvme.write_zeroes(0, 8),
        "deallocate": nvme.dataset_management([(0, 8)]),
    }
    check_refusals(queue, {name: (cmd, Status.WRITE_PROTECTED) for name, cmd in changes.items()})
    queue.run(nvme.flush())
    assert queue.run(nvme.read(0, 64 * KIB)).data == bytes(64 * KIB)


def test_abort_of_nothing_says_so(controller, queue):
    for qid, cid in ((0, 0x1234), (1, 0x1234), (99, 1)):
        assert controller.admin.run(nvme.abort(qid, cid)).result & 1


@pytest.mark.sanitize
def test_abort_tells_the_truth(controller, queue):
    data = os.urandom(64 * KIB)
    victim = queue.wait_r2t(queue.submit(nvme.write(0, data), held=True))
    aborted = not controller.admin.run(nvme.abort(queue.qid, victim.cid)).result & 1
    queue.wait(queue.release(victim))
    assert victim.status == (Status.ABORT_REQUESTED if aborted else Status.SUCCESS)
    assert queue.run(nvme.read(0, len(data))).data == (bytes(len(data)) if aborted else data)

    event = controller.admin.submit(nvme.async_event())
    aborted = not controller.admin.run(nvme.abort(0, event.cid)).result & 1
    assert event.status == (Status.ABORT_REQUESTED if aborted else None)
