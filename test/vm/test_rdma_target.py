"""The target's RDMA transport against hosts that are wrong or die, and devices that go away."""

import itertools
import json
import os
import signal
import struct
from dataclasses import replace

import pytest

from harness import BUILD, RpcError, nvme, wait_until
from harness.nvme import DISCOVERY_NQN, Log, Status
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import KIB, MIB, add_ram_disk, complaints, listen, wait_for_controllers
from lab import soft_roce
from lab.rdma_probe import Probe, ask, controller, io_queue, request, send

RECEIVE_MODES = {"shared": {"max_srq_depth": 8}, "own": {"no_srq": True}}
either_receive_mode = pytest.mark.parametrize("options", RECEIVE_MODES.values(), ids=RECEIVE_MODES)
queue_ids = itertools.cycle(range(1, 100))


def serve(target, **options):
    return target.export(add_ram_disk(target), trtype="RDMA", **options)


def resources(guest, target):
    devices = json.loads(guest.run("rdma -j resource"))
    return devices, len(target.descriptors())


def device_stats(target):
    (group,) = target.rpc("nvmf_get_stats")["poll_groups"]
    (transport,) = (each for each in group["transports"] if each["trtype"] == "RDMA")
    return {device["name"]: device for device in transport["devices"]}


def check_io(guest, export, admin):
    small, large = os.urandom(4 * KIB), os.urandom(16 * KIB)
    steps = ask(nvme.write(0, small), in_capsule=True) + ask(nvme.write(8, large))
    steps += [*ask(nvme.read(0, 20 * KIB)), f"show={20 * KIB}"]
    queue = io_queue(guest, export, admin, *steps, qid=next(queue_ids))
    assert (queue.statuses, queue.memory) == ([0] * 4, [small + large])


@pytest.mark.sanitize
def test_bad_connect_requests_are_rejected_with_their_reason(guest, target):
    export = serve(target, max_io_qpairs_per_ctrlr=4, max_queue_depth=16)
    baseline = resources(guest, target)
    answers = {
        request(recfmt=1): "rejected 2",
        request(qid=5): "rejected 3",
        request(entries=1): "rejected 4",
        request(hrqsize=0): "rejected 5",
        request(qid=4, entries=1024): "accepted 16",
        request(reserved=b"\xff" * 24): "accepted 32",
    }
    assert {data: Probe(guest, export, data).lines[0] for data in answers} == answers
    assert len(complaints(target)) == 4

    connects = [
        (request(entries=8), {"sqsize": 8}),
        (request(qid=1), {"qid": 0, "sqsize": 7}),
    ]
    for data, fields in connects:
        probe = Probe(guest, export, data, *ask(nvme.connect(export.nqn, HOST_NQN, **fields)))
        assert probe.statuses == [Status.CONNECT_INVALID_PARAMETERS]
    wait_until(lambda: resources(guest, target) == baseline)


@either_receive_mode
def test_a_bad_command_is_refused_and_a_bad_capsule_ends_its_queue(guest, target, options):
    export = serve(target, **options)
    admin = controller(guest, export)
    write = nvme.write(0, bytes(512))
    refusals = [
        (replace(write, sgl=(0, 512, 0x5A)), Status.SGL_TYPE_INVALID),
        (replace(write, sgl=(4, 512, 0x01)), Status.SGL_LENGTH_INVALID),
        (replace(write, sgl=(2**64 - 4, 512, 0x01)), Status.SGL_OFFSET_INVALID),
        (replace(nvme.read(0, 512), data=bytes(512)), Status.SGL_TYPE_INVALID),
    ]
    steps = [step for command, _ in refusals for step in ask(command, in_capsule=True)]
    queue = io_queue(
        guest, export, admin, *steps, *ask(nvme.read(0, 2 * MIB)), *ask(write), qid=100
    )
    assert queue.statuses == [0, *(status for _, status in refusals), Status.INVALID_FIELD, 0]

    guest.expect_warnings("rxe0: qp#.* error status")
    fatal = [
        ["send=" + "00" * 63],
        send(nvme.write(0, bytes(4 * KIB + 512)), in_capsule=True),
        send(nvme.read(0, 512), key=0xBAD),
        send(nvme.write(0, bytes(512)), key=0xBAD),
    ]
    for qid, steps in enumerate(fatal, start=101):
        queue = io_queue(guest, export, admin, *steps, "receive", qid=qid)
        assert (queue.statuses, queue.lines[-1]) == ([0], "closed")

    # It takes no answers, so they cannot make room for more.
    flood = io_queue(guest, export, admin, *send(nvme.read(0, 512)) * 9, "hang", qid=110, entries=4)
    wait_until(lambda: "more commands than the queue holds" in target.log())
    flood.kill()
    check_io(guest, export, admin)


@pytest.mark.sanitize
@either_receive_mode
def test_hosts_that_stall_and_die_in_mid_transfer_leave_nothing_behind(guest, target, options):
    export = serve(target, num_shared_buffers=8, kas=1, min_kato=100, **options)
    baseline = resources(guest, target)
    guest.expect_warnings("rxe0: qp#.* error status")
    survivor = controller(guest, export)
    transfers = send(nvme.read(0, 128 * KIB)) * 8 + send(nvme.write(1024, bytes(512))) * 8

    # The pool would be empty after three of these, if they kept their buffers.
    for _ in range(4):
        admin = controller(guest, export)
        stalled = io_queue(guest, export, admin, *transfers, "hang")
        check_io(guest, export, survivor)
        stalled.kill()
        admin.kill()
        wait_for_controllers(target, export, 1)

    silent = controller(guest, export, kato_ms=5000)
    wait_for_controllers(target, export, 1)
    assert "Keep Alive" in complaints(target)[-1]
    check_io(guest, export, survivor)
    silent.kill()
    survivor.kill()
    wait_until(lambda: resources(guest, target) == baseline)


@pytest.mark.sanitize
def test_two_devices_and_tcp_serve_one_subsystem_and_a_device_may_leave(guest, target):
    first = serve(target)
    second = listen(target, replace(first, address=soft_roce.add(guest, 1)))
    wildcard = listen(target, replace(first, address="0.0.0.0", port=4421))
    target.rpc("nvmf_create_transport", trtype="TCP")
    listen(target, replace(first, trtype="TCP"))
    through_wildcard = replace(second, port=wildcard.port)

    steps = ask(nvme.get_log(Log.DISCOVERY, 5 * KIB, nsid=0))
    enable = ask(nvme.connect(DISCOVERY_NQN, HOST_NQN))
    enable += ask(nvme.property_set(nvme.Property.CC, nvme.CC_ENABLE))
    (log,) = Probe(guest, second, request(), *enable, *steps, f"show={5 * KIB}").memory
    entries = [struct.unpack_from("<B31x32s448x256s3s", log, at * KIB) for at in range(1, 5)]
    assert [
        (kind, int(port), host.decode().strip(), tsas) for kind, port, host, tsas in entries
    ] == [
        (1, 4420, first.address, b"\1\1\1"),
        (1, 4420, second.address, b"\1\1\1"),
        (1, 4421, second.address, b"\1\1\1"),
        (3, 4420, first.address, bytes(3)),
    ]

    survivor = controller(guest, first)
    for _ in range(2):
        doomed = [controller(guest, second), controller(guest, through_wildcard)]
        check_io(guest, second, doomed[0])
        doomed.append(
            io_queue(guest, second, doomed[0], *send(nvme.read(0, MIB)) * 4, "hang", qid=120)
        )
        assert set(device_stats(target)) == {"rxe0", "rxe1"}

        # The kernel finishes only when every process has let go of the device.
        removal = guest.start("rdma link delete rxe1")
        wait_for_controllers(target, first, 1)
        for probe in doomed:
            probe.kill()
        removal.check()
        assert set(device_stats(target)) == {"rxe0"}
        check_io(guest, first, survivor)

        soft_roce.add(guest, 1)
        wait_until(lambda: "rxe1" in device_stats(target))
    check_io(guest, second, controller(guest, second))


def test_the_only_device_may_leave_and_come_back(guest, target):
    export = serve(target)
    baseline = len(target.descriptors())
    soft_roce.remove(guest)
    with pytest.raises(RpcError, match="no RDMA device has that address"):
        listen(target, replace(export, port=4421))
    soft_roce.add(guest)
    wait_until(lambda: "rxe0" in device_stats(target))
    assert len(target.descriptors()) == baseline
    check_io(guest, export, controller(guest, export))


@pytest.mark.sanitize
def test_an_upgrade_keeps_a_listener_that_cannot_listen(guest, target):
    first = serve(target)
    second = listen(target, replace(first, address=soft_roce.add(guest, 1)))
    guest.run("rdma link delete rxe1")
    target.upgrade()
    assert f"upgrade: cannot listen for RDMA on {second.address}" in target.log()
    check_io(guest, first, controller(guest, first))
    soft_roce.add(guest, 1)
    wait_until(lambda: "rxe1" in device_stats(target))
    check_io(guest, second, controller(guest, second))


@pytest.mark.parametrize("batching", [True, False])
def test_work_requests_share_doorbells_unless_told_not_to(guest, target, batching):
    export = serve(
        target, no_wr_batching=not batching, num_cqe=1, max_srq_depth=16, ack_timeout=2000
    )
    admin = controller(guest, export)
    before = device_stats(target)["rxe0"]
    queue = io_queue(guest, export, admin, *ask(nvme.read(0, 512)) * 10, "hang")
    after = device_stats(target)["rxe0"]
    grown = {name: after[name] - before[name] for name in after if name != "name"}

    # Connect is a READ and a response; a read is a WRITE and a response.
    assert (queue.statuses, grown["requests"], grown["total_send_wrs"]) == ([0] * 11, 11, 22)
    assert grown["send_doorbell_updates"] == (12 if batching else 22)
    assert grown["total_recv_wrs"] == 16 + 11
    assert grown["recv_doorbell_updates"] == (1 if batching else 16) + 11
    assert len(json.loads(guest.run("rdma -j resource show srq"))) == 1


def test_the_commands_of_one_pass_ring_each_doorbell_once(guest, target):
    export = serve(target, max_srq_depth=64)
    (read,) = send(nvme.read(0, 4 * KIB))
    reads = [read.replace("send=", "deliver=")] * 12
    queue = io_queue(guest, export, controller(guest, export), "pause", *reads, "hang")
    before = device_stats(target)["rxe0"]

    def grown(name):
        return device_stats(target)["rxe0"][name] - before[name]

    def is_stopped():
        tasks = f"/proc/{target.pid}/task"
        return all(") T " in guest.read(f"{tasks}/{each}/stat") for each in guest.listdir(tasks))

    # The device takes the commands meanwhile, so the target finds them all when it goes on.
    target.process.send_signal(signal.SIGSTOP)
    try:
        wait_until(is_stopped, what="the target to stop")
        queue.process.send_signal(signal.SIGUSR1)
        wait_until(lambda: queue.process.output.count("hanging") == 2, what="the commands")
    finally:
        target.process.send_signal(signal.SIGCONT)

    wait_until(lambda: grown("total_send_wrs") == 24, what="a WRITE and a response for each")
    assert grown("send_doorbell_updates") == 1
    assert (grown("total_recv_wrs"), grown("recv_doorbell_updates")) == (12, 1)


def test_too_low_a_memlock_limit_is_named(guest, start_target):
    target = start_target(
        launcher=["prlimit", "--memlock=1048576", "setpriv", "--bounding-set=-ipc_lock"]
    )
    guest.expect_warnings("rxe_reg_user_mr")
    with pytest.raises(RpcError, match=r"1024 KiB .*ulimit -l"):
        serve(target)


def test_a_driver_that_cannot_invalidate_or_resize_serves_linux(guest, start_target, linux):
    preload = 'export LD_PRELOAD="$0" ASAN_OPTIONS="$ASAN_OPTIONS:verify_asan_link_order=0"'
    driver = BUILD / "test/vm/plain_driver.so"
    target = start_target(launcher=["sh", "-c", f'{preload}; exec "$@"', driver])
    disk = linux.connect(serve(target, num_cqe=1), "--nr-io-queues", 1).disk()
    guest.run(
        f"""head -c {MIB} /dev/urandom > /run/written
        dd if=/run/written of=/dev/{disk} bs=64k oflag=direct
        dd if=/dev/{disk} bs=64k count=16 iflag=direct | cmp - /run/written"""
    )
    # Once for each completion queue: the admin queue's, and the I/O queue's.
    assert target.log().count("refuses to invalidate") == 2
    assert not complaints(target)


@pytest.mark.sanitize
def test_writes_keep_their_data_when_more_wait_for_a_limit_than_there_are_receives(guest, target):
    export = serve(target, **RECEIVE_MODES["shared"])
    target.rpc("bdev_set_qos_limit", name="Malloc0", w_mbytes_per_sec=1)
    admin = controller(guest, export)
    check_io(guest, export, admin)

    # The writes wait behind three copies, of a second each.
    copies = send(nvme.copy(16384, [(8192, 2048)]), in_capsule=True) * 3
    pages = [os.urandom(4 * KIB) for _ in range(12)]
    writes = [send(nvme.write(8 * n, page), in_capsule=True)[0] for n, page in enumerate(pages)]
    steps = [step.replace("send=", "deliver=") for step in copies + writes]
    steps += ["pause", *["receive"] * 15, *ask(nvme.read(0, 48 * KIB)), f"show={48 * KIB}"]
    queue = io_queue(guest, export, admin, *steps, qid=next(queue_ids))
    other = io_queue(guest, export, admin, *ask(nvme.read(0, 512)), qid=next(queue_ids))
    assert other.statuses == [0, 0]
    target.rpc("bdev_set_qos_limit", name="Malloc0", w_mbytes_per_sec=0)
    queue.finish()
    assert (queue.statuses, queue.memory) == ([0] * 17, [b"".join(pages)])
