"""What an NVMe/TCP host has under way, or can observe, across a live upgrade and a failed one."""

import os
import socket
from dataclasses import replace
from functools import partial

import pytest

from harness import Export, ana, dhchap, free_port, host, nvme, reservations, tls, wait_until
from harness.fio import attach as attach_call
from harness.fio import start_fio, write_config
from harness.handover import Kind, Successor, fail_an_upgrade
from harness.handover_relay import upgrade_with
from harness.nvme import DISCOVERY_NQN, Feature, Log, Property, Status
from harness.nvme_pdu import BOTH_DIGESTS, Connection, Type, ic_req
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import (
    KIB,
    MIB,
    OTHER_HOST,
    OTHER_NQN,
    add_disk,
    add_namespace,
    add_ram_disk,
    check_disconnected,
    check_io,
    complaints,
    is_waiting,
    listen,
    post,
    stopped,
    unlisten,
)

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize

NAMESPACES_CHANGED = Log.CHANGED_NAMESPACES << 16 | 0x2
INTERNAL_PATH_ERROR = 0x300


def upgrade(target):
    """One that fails, and then two, so that what was inherited is handed on untouched too."""
    fail_an_upgrade(target)
    target.upgrade("-m", "0x3")
    target.upgrade()


@pytest.fixture(params=["upgraded", "resumed"])
def interrupt(request, target):
    return lambda: (upgrade if request.param == "upgraded" else fail_an_upgrade)(target)


def handed_over(target):
    """The connections as a successor would get them."""
    with Successor(target) as successor:
        state = successor.pause_the_target()
    target.wait_ready()
    return [queue["connection"] for queue in state.content["parts"]["nvmf"]["queues"]]


def stages(target):
    return [command["stage"] for each in handed_over(target) for command in each["commands"]]


def wait_until_read(*queues):
    """Until the target has taken from its sockets all that these have sent."""

    def unread():
        ports = {f"{queue.local_port:04X}" for queue in queues}
        with open("/proc/net/tcp") as table:
            for _, local, remote, _, waiting, *_ in map(str.split, list(table)[1:]):
                unsent, unreceived = (int(count, 16) for count in waiting.split(":"))
                if (local[-4:] in ports and unsent) or (remote[-4:] in ports and unreceived):
                    return True
        return False

    wait_until(lambda: not unread(), what="the target to read")


def stored(queue, lba, size):
    return queue.run(nvme.read(lba, size)).data


def finish(queue, *requests):
    return [queue.wait(request).status for request in requests]


def test_pdus_may_be_cut_anywhere(target, attach, disk, interrupt):
    controller = attach(disk, digests=BOTH_DIGESTS, hpda=7)
    cases = []
    for size in (4 * KIB, 64 * KIB):
        # In the common header, the header, its digest, the data and the data digest.
        for cut in (3, 20, 26, 74, 76, 2000, -4, -1):
            queue = controller.io_queue()
            lba, data = 128 * len(cases), os.urandom(size)
            if size > queue.in_capsule_size:
                request = queue.wait_r2t(queue.submit(nvme.write(lba, data), held=True))
                queue.send(queue.data_pdu(request, 0, 8 * KIB))
                pdu = queue.data_pdu(request, 8 * KIB, size - 8 * KIB)
            else:
                request = queue.prepare(nvme.write(lba, data))
                pdu = queue.capsule(request)
            queue.send(pdu[:cut])
            cases.append((queue, request, pdu[cut:], lba, data))
    wait_until_read(*controller.queues)
    interrupt()
    for queue, request, rest, lba, data in cases:
        queue.send(rest)
        assert finish(queue, request) == [Status.SUCCESS]
        assert stored(queue, lba, len(data)) == data


def test_commands_that_must_fail_still_do(target, attach, disk, interrupt):
    controller = attach(disk, digests=BOTH_DIGESTS)
    damaged, refused, replaced = (controller.io_queue() for _ in range(3))
    add_namespace(target, disk, add_ram_disk(target, "Old"))
    late = replaced.wait_r2t(replaced.submit(nvme.write(0, b"\1" * MIB, nsid=2), held=True))
    target.rpc("nvmf_subsystem_remove_ns", nqn=disk.nqn, nsid=2)
    add_namespace(target, disk, add_ram_disk(target, "New"), nsid=2)
    first = damaged.prepare(nvme.write(0, b"\1" * 4096))
    second = refused.prepare(nvme.write(1 << 40, bytes(4096)))
    pdus = {damaged: bytearray(damaged.capsule(first)), refused: refused.capsule(second)}
    pdus[damaged][100] ^= 1
    for queue, pdu in pdus.items():
        queue.send(pdu[:1000])
    wait_until_read(*pdus)
    interrupt()
    for queue, pdu in pdus.items():
        queue.send(pdu[1000:])
    assert finish(damaged, first) == [Status.TRANSIENT_TRANSPORT_ERROR]
    assert finish(refused, second) == [Status.LBA_OUT_OF_RANGE]
    assert finish(replaced, replaced.release(late)) == [Status.INVALID_NAMESPACE]
    for nsid in (1, 2):
        assert refused.run(nvme.read(0, 4096, nsid=nsid)).data == bytes(4096)


def test_open_r2ts_and_commands_without_a_buffer(target, attach, interrupt):
    export = target.export(add_ram_disk(target), num_shared_buffers=16)
    queue = attach(export).io_queue()
    blocks = [os.urandom(64 * KIB) for _ in range(40)]
    writes = [nvme.write(128 * i, data) for i, data in enumerate(blocks)]
    requests = queue.submit_all(writes, held=True)
    queue.run(nvme.flush())
    assert {"solicited", "parsed"} == set(stages(target))
    interrupt()
    for request in reversed(requests):
        queue.release(request)
    assert set(finish(queue, *requests)) == {Status.SUCCESS}
    assert [stored(queue, 128 * i, 64 * KIB) for i in range(len(blocks))] == blocks


def test_answers_that_the_host_has_not_taken(target, attach, disk, interrupt):
    controller = attach(disk)
    data = check_io(controller.io_queue(), MIB)
    # Blocks are lent to the first, and copied for the second.
    queues = [controller.io_queue(receive_buffer=4096, digests=each) for each in (0, BOTH_DIGESTS)]
    reads = [nvme.read(i, 120 * KIB) for i in range(100)]
    requests = [queue.submit_all(reads) for queue in queues]
    wait_until_read(*queues)
    wait_until(lambda: sum(bool(each["unsent"]) for each in handed_over(target)) == 2)
    assert {"answered", "parsed"} == set(stages(target))
    interrupt()
    for queue, some in zip(queues, requests, strict=True):
        queue.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MIB)
        for i, request in enumerate(some):
            assert queue.wait(request).data == data[512 * i :][: 120 * KIB]


def test_halves_of_fused_pairs(target, controller, interrupt):
    zeros, ones = bytes(512), b"\1" * 512
    alone, waiting, broken = (controller.io_queue() for _ in range(3))
    compare, write = nvme.compare_and_write(0, zeros, ones)
    first = alone.submit(compare)
    halves = nvme.compare_and_write(1, zeros, ones)
    pair = [waiting.submit(replace(halves[0], in_capsule=False), held=True)]
    pair.append(waiting.submit(halves[1]))
    waiting.wait_r2t(pair[0])
    abandoned = broken.submit(compare)
    wait_until_read(alone, waiting, broken)
    interrupt()
    assert finish(alone, first, alone.submit(write)) == [Status.SUCCESS] * 2
    waiting.release(pair[0])
    assert finish(waiting, *pair) == [Status.SUCCESS] * 2
    assert stored(broken, 0, 1024) == ones * 2
    assert finish(broken, abandoned) == [Status.FUSED_MISSING]


def test_commands_at_a_rate_limit_are_not_waited_for(target, controller, interrupt):
    queue, copier = controller.io_queue(), controller.io_queue()
    model = check_io(queue, MIB, lba=4096)
    target.rpc("bdev_set_qos_limit", name="Malloc0", rw_mbytes_per_sec=1)
    # The second range overwrites the source of the first, so neither may be done twice.
    sources = [(4096 + 8, 8), (4096 + 64, 8), (16384, 8192), (16384, 8192)]
    copy = copier.submit(nvme.copy(4096, sources))
    small, large = os.urandom(4 * KIB), os.urandom(MIB)
    commands = [nvme.read(0, MIB)] * 30 + [nvme.write(0, small), nvme.write(2048, large)]
    requests = queue.submit_all(commands + nvme.compare_and_write(8, bytes(512), b"\1" * 512))
    wait_until_read(queue, copier)
    wait_until(
        lambda: any(c.get("ranges_done") for q in handed_over(target) for c in q["commands"])
    )
    assert stages(target).count("filled") == 4
    interrupt()
    target.rpc("bdev_set_qos_limit", name="Malloc0", rw_mbytes_per_sec=0)
    assert set(finish(queue, *requests) + finish(copier, copy)) == {Status.SUCCESS}
    assert stored(queue, 0, 4 * KIB + 512) == small + b"\1" * 512
    assert stored(queue, 2048, MIB) == large
    assert stored(queue, 4096, 8 * KIB) == model[4 * KIB : 8 * KIB] + model[32 * KIB : 36 * KIB]


def refusal(target):
    with Successor(target) as successor:
        successor.expect(Kind.OFFER)
        successor.send(Kind.READY)
        return successor.expect(Kind.FAILURE).data.decode()


@pytest.mark.parametrize("is_closed", [False, True], ids=["open", "orphaned"])
def test_a_hung_write_fails_the_upgrade_and_loses_nothing(target, start_target, attach, is_closed):
    backing = start_target()
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    controller = attach(target.export(add_ram_disk(target), slow))
    queue, bystander = controller.io_queue(), controller.io_queue()
    check_io(queue, nsid=2)
    with stopped(backing):
        request = queue.submit(nvme.write(0, b"\1" * 512, nsid=2))
        queue.run(nvme.flush(1))
        if is_closed:
            queue.close()
        assert "has not finished its I/O" in refusal(target)
        check_io(bystander)
    assert is_closed or finish(queue, request) == [Status.SUCCESS]
    wait_until(lambda: bystander.run(nvme.read(0, 512, nsid=2)).data == b"\1" * 512)


def test_a_host_s_paths_still_wait_for_each_other_s_old_writes(target, start_target, attach):
    backing = start_target()
    (slow,) = host.attach(target, backing.export(add_ram_disk(backing)))
    export = target.export(slow)
    # Namespaces this far apart count as one, so a RAM disk shows whether a write waits.
    alias = add_namespace(target, export, add_ram_disk(target), nsid=1 + 64)
    controllers = [attach(export, hostnqn=name) for name in (HOST_NQN, OTHER_HOST, HOST_NQN)]
    old, stranger, new = (each.io_queue() for each in controllers)
    target.upgrade()
    check_io(old)

    def states():
        return {each["state"] for each in target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)}

    with stopped(backing):
        old.submit(nvme.write(0, bytes(512)))
        old.run(nvme.flush(alias))
        controllers[0].close()
        wait_until(lambda: "deactivating" in states(), what="the controller to end")
        request = new.submit(nvme.write(0, b"\1" * 512, nsid=alias))
        assert new.run(nvme.read(0, 512, nsid=alias)).data == bytes(512)
        check_io(stranger, nsid=alias)
    assert finish(new, request) == [Status.SUCCESS]


def test_a_controller_under_tls_is_closed_and_can_return(target, attach, disk, closing, tmp_path):
    key = tls.Key()
    other = target.export(add_ram_disk(target, "Secret"), nqn=OTHER_NQN)
    secure = tls.secure(target, other, HOST_NQN, key.write(tmp_path / "psk"))

    def connect():
        return attach(closing(tls.tunnel(secure, key.derive(HOST_NQN, OTHER_NQN), tmp_path)))

    plain, controller = attach(disk).io_queue(), connect()
    data = check_io(controller.io_queue())
    target.upgrade()
    check_disconnected(*controller.queues)
    assert f"uses TLS, so host {HOST_NQN} has to reconnect" in target.log()
    assert stored(connect().io_queue(), 0, len(data)) == data
    check_io(plain)


def test_a_paused_target_leaves_its_sockets_alone(target, controller, queue):
    with Successor(target) as successor:
        successor.pause_the_target()
        request = queue.submit(nvme.write(0, b"\1" * 512))
        successor.send(Kind.COMMIT)
        assert target.wait() == 0
    # Nobody took the socket, so it closes with the command unread.
    check_disconnected(queue)
    assert request.status is None


def test_no_commit_gets_through_once_the_target_has_resumed(target, queue):
    """Here the state is too large for the socket, so the target never came to wait for one."""
    request = queue.wait_r2t(queue.submit(nvme.write(0, bytes(MIB)), held=True))
    pdu = queue.data_pdu(request, 0, MIB)
    queue.send(pdu[:-1])
    wait_until_read(queue)
    with Successor(target) as successor:
        successor.expect(Kind.OFFER)
        successor.send(Kind.READY)
        successor.socket.recv(1, socket.MSG_PEEK)
        queue.send(pdu[-1:])
        assert finish(queue, request) == [Status.SUCCESS]
        with pytest.raises(BrokenPipeError):
            successor.send(Kind.COMMIT)


def observe(controller):
    features = (Feature.ARBITRATION, Feature.TEMPERATURE, Feature.EVENTS, Feature.KEEP_ALIVE)
    return {
        "properties": [controller.get(offset) for offset in Property],
        "identity": controller.identify(),
        "features": [
            controller.admin.run(nvme.get_feature(feature, select=select)).result
            for feature in features
            for select in (0, 1)
        ],
        "smart": controller.log(Log.SMART, 512, retain=True),
        "changed": controller.log(Log.CHANGED_NAMESPACES, 4096, retain=True),
    }


def test_controllers_keep_their_state_and_events(target, attach, disk, interrupt):
    masked, pending, waiting = (attach(disk) for _ in range(3))
    disabled, shut_down = attach(disk, enable=False), attach(disk)
    shut_down.shut_down()
    with attach(disk) as gone:
        last_cntlid = gone.cntlid
    for controller in (masked, pending):
        controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    settings = {Feature.ARBITRATION: 3, Feature.TEMPERATURE: 350, Feature.KEEP_ALIVE: 500_000}
    masked.admin.run_all([nvme.set_feature(*setting) for setting in settings.items()])
    with masked.io_queue() as closed:
        check_io(closed)
    queue = masked.io_queue(qid=2, flow_control=False)
    check_io(queue)
    add_namespace(target, disk, add_ram_disk(target, "Second"))
    masked.admin.run(nvme.async_event())
    waiting.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    requests = [post(masked), post(waiting)]
    before = observe(masked)
    interrupt()
    assert observe(masked) == before
    assert queue.run(nvme.read(0, 512)).folded
    assert (disabled.get(Property.CSTS), shut_down.get(Property.CSTS)) == (0, 0x9)
    assert pending.admin.run(nvme.async_event()).result == NAMESPACES_CHANGED
    assert is_waiting(waiting, requests[1])
    add_namespace(target, disk, add_ram_disk(target, "Third"))
    assert waiting.admin.wait(requests[1]).result == NAMESPACES_CHANGED
    assert is_waiting(masked, requests[0])
    assert attach(disk).cntlid == last_cntlid + 1
    check_io(masked.io_queue(qid=3))


def test_discovery_and_ana_logs_do_not_change(target, attach, interrupt):
    paths = [Export("nqn.2016-06.io.spdk:ana", "127.0.0.1", free_port()) for _ in range(3)]
    ana.create(target, paths[0].nqn, add_ram_disk(target))
    for path in paths:
        ana.add_path(target, path)
    unlisten(target, paths[0])
    controller, discovery = attach(paths[1]), attach(paths[2], nqn=DISCOVERY_NQN)
    ana.set_state(target, paths[1], "inaccessible")
    discovery.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_DISCOVERY))
    request = post(discovery)

    def logs():
        return discovery.log(Log.DISCOVERY, 4096, nsid=0), ana.read_log(controller, retain=True)

    before = logs()
    assert before[1].changes == 1
    interrupt()
    assert logs() == before
    assert controller.io_queue().execute(nvme.read(0, 512)).status == ana.STATUS_INACCESSIBLE
    assert is_waiting(discovery, request)
    listen(target, paths[0])
    assert discovery.admin.wait(request).result >> 16 == Log.DISCOVERY
    assert {entry.portid for entry in discovery.discover()} == {1, 2, 3}


@pytest.mark.parametrize("has_file", [False, True])
def test_reservations_and_their_notices(target, attach, tmp_path, has_file):
    export = target.export()
    file = {"ptpl_file": tmp_path / "reservations"} if has_file else {}
    add_namespace(target, export, add_ram_disk(target), **file)
    holder, victim = (reservations.Host(attach, export, name) for name in ("holder", "victim"))
    key, kind = 2**64 - 1, reservations.WRITE_EXCLUSIVE
    victim.run(reservations.register(2))
    holder.run(reservations.register(key), reservations.acquire(key, kind))
    holder.run(reservations.preempt(key, 2, kind))
    holder.admin.run(nvme.set_feature(reservations.MASK_FEATURE, 0x4, nsid=1))
    before = holder.report()
    upgrade(target)
    assert holder.report() == before
    assert victim.status(nvme.write(0, bytes(512))) == reservations.CONFLICT
    assert victim.notice() == (1, reservations.REGISTRATION_PREEMPTED, 0, 1)
    assert holder.admin.run(nvme.get_feature(reservations.MASK_FEATURE, nsid=1)).result == 0x4
    check_io(holder.queue)


def test_a_namespace_of_another_size_is_announced(target, controller):
    controller.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_NAMESPACES))
    request = post(controller)

    def shrink(parts):
        parts["nvmf"]["subsystems"][0]["namespaces"][0]["block_count"] -= 1

    assert upgrade_with(target, shrink) is None
    assert controller.admin.wait(request).result == NAMESPACES_CHANGED
    assert nvme.namespace_list(controller.log(Log.CHANGED_NAMESPACES, 4096)) == [1]


# Where, the field and its wrong value, and the field that the refusal names if that is another.
DAMAGE = [
    ("command", "tag", 1 << 20),
    ("command", "stage", "lost"),
    ("command", "command", [0, 63]),
    ("command", "data", [0, 1 << 40]),
    ("command", "pdu_data_length", MIB, "data"),
    ("command", "pdu_data_offset", 2**32 - 1, "data"),
    ("command", "status", 0xFFFF),
    ("connection", "socket", 1000),
    ("connection", "alignment", 32),
    ("connection", "fragment", [0, 4]),
    ("queue", "depth", 1 << 20),
    ("queue", "sq_head", 128),
    ("queue", "cntlid", 77),
    ("controller", "cntlid", 0),
    ("controller", "cntlid", 0xFFFF),
    ("controller", "changed_namespaces", [[1 << 20, 1]]),
    ("controller", "ana_group_changes", [[1, 1]]),
    ("controller", "notices", [{}] * 33),
]


def test_a_damaged_state_is_refused(target, queue):
    data = os.urandom(64 * KIB)
    request = queue.wait_r2t(queue.submit(nvme.write(0, data), held=True))
    pdu = queue.data_pdu(request, 0, len(data))
    queue.send(pdu[:1000])
    wait_until_read(queue)

    def damage(place, field, value, parts):
        (packed,) = (each for each in parts["nvmf"]["queues"] if each.get("qid"))
        places = {"queue": packed, "controller": parts["nvmf"]["controllers"][0]}
        places["connection"] = packed["connection"]
        places["command"] = packed["connection"]["commands"][0]
        places[place][field] = value

    for place, field, value, *named in DAMAGE:
        complaint = upgrade_with(target, partial(damage, place, field, value))
        assert f"the field '{(named or [field])[0]}'" in str(complaint)
    queue.send(pdu[1000:])
    assert finish(queue, request) == [Status.SUCCESS]
    assert stored(queue, 0, len(data)) == data


def test_hosts_that_are_still_connecting(target, disk, closing, dial, interrupt):
    silent, greeting = (closing(Connection(disk.address, disk.port)) for _ in range(2))
    greeting.send(ic_req()[:50])
    queue = dial(disk)
    request = queue.prepare(nvme.connect(disk.nqn, HOST_NQN))
    queue.send(queue.capsule(request)[:500])
    wait_until_read(greeting, queue)
    interrupt()
    silent.initialize()
    greeting.send(ic_req()[50:])
    assert greeting.receive().kind == Type.IC_RESP
    queue.send(queue.capsule(request)[500:])
    assert finish(queue, request) == [Status.SUCCESS]
    queue.run(nvme.property_get(Property.CAP))


def test_authentication_is_neither_lost_nor_gained(target, attach, disk, tmp_path):
    key = dhchap.Key(1)
    keys = dhchap.key_params(target, tmp_path, key)
    target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, **keys)
    controller = attach(disk, enable=False)

    def prove(queue):
        dhchap.Host(HOST_NQN, disk.nqn, key, hash_id=2, group=1).run(queue)

    def listed():
        queues = target.rpc("nvmf_subsystem_get_qpairs", nqn=disk.nqn)
        return {queue["qid"]: queue["auth"] for queue in queues}

    prove(controller.admin)
    controller.enable()
    proven, unproven = controller.io_queue(), controller.io_queue()
    prove(proven)
    before = listed()
    target.upgrade()
    assert listed() == before
    check_io(proven)
    assert unproven.execute(nvme.read(0, 512)).status == Status.AUTHENTICATION_REQUIRED
    for queue in (unproven, proven):
        prove(queue)
        check_io(queue)


def test_a_host_may_finish_authenticating(target, attach, disk, tmp_path):
    key = dhchap.Key(1)
    keys = dhchap.key_params(target, tmp_path, key)
    target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, **keys)
    prompt, stuck = (attach(disk, enable=False) for _ in range(2))
    proofs = [dhchap.Host(HOST_NQN, disk.nqn, key) for _ in range(2)]
    reply = proofs[0].begin(prompt.admin)
    proofs[1].begin(stuck.admin)
    with Successor(target) as successor:
        successor.expect(Kind.OFFER)
        successor.send(Kind.READY)
        proofs[0].finish(prompt.admin, reply)
        packed = successor.expect(Kind.STATE).content["parts"]["nvmf"]["controllers"]
    assert [each["cntlid"] for each in packed] == [prompt.cntlid]
    check_disconnected(stuck.admin)
    prompt.enable()


def test_keep_alive_time_runs_on_in_a_pause(target, attach):
    """Or a write could land after its host has sent newer data through another target."""
    export = target.export(add_ram_disk(target), kas=1, min_kato=100)
    controller = attach(export)
    queue = controller.io_queue()
    with Successor(target, holds=True) as successor:
        successor.expect(Kind.OFFER)
        controller.admin.run(nvme.set_feature(Feature.KEEP_ALIVE, 1000))
        successor.send(Kind.READY)
        packed = successor.expect(Kind.STATE).content["parts"]["nvmf"]["controllers"]
        assert all(0 < each["lease_us"] <= 1_000_001 for each in packed)
        queue.submit(nvme.write(0, b"\1" * 512))
        wait_until(lambda: "no Keep Alive for 1000 ms" in target.log(), what="the time-out")
        successor.socket.close()
        # Although the successor still has its socket.
        check_disconnected(controller.admin)
    target.wait_ready()
    assert stored(attach(export).io_queue(), 0, 512) == bytes(512)


def test_a_host_that_expires_in_a_stall_is_not_revived(target, controller, queue):
    request = queue.wait_r2t(queue.submit(nvme.write(0, b"\1" * MIB), held=True))

    def stall(parts):
        parts["nvmf"]["paused_at_us"] -= 600_000
        parts["nvmf"]["controllers"][0]["lease_us"] = 500_000

    assert upgrade_with(target, stall) is None
    assert queue.wait(queue.release(request)).status == INTERNAL_PATH_ERROR


def test_a_silent_host_expires_in_the_successor(target, attach):
    export = target.export(add_ram_disk(target), kas=1, min_kato=100)
    controller = attach(export, kato_ms=2000)
    target.upgrade()
    check_disconnected(controller.admin)
    assert "no Keep Alive for 2000 ms" in target.log()


@pytest.mark.parametrize(("backend", "digests"), [("malloc", False), ("aio", True)])
def test_verifying_fio_through_many_upgrades(target, tmp_path, backend, digests):
    export = target.export(add_disk(target, backend, tmp_path))
    call = attach_call(export, hdgst=digests, ddgst=digests)
    sizes = (4 * KIB, 20 * KIB, 128 * KIB, MIB)
    jobs = {f"bs{bs}": {"bs": bs, "offset": i * 4 * MIB} for i, bs in enumerate(sizes)}
    options = {"filename": "Nvme0n1", "rw": "randwrite", "size": 4 * MIB, "iodepth": 16}
    options |= {"verify": "crc32c", "verify_fatal": 1, "verify_state_save": 0}
    options |= {"verify_backlog": 32, "time_based": 1, "runtime": 600}

    def wait_for_writes():
        def writes():
            return target.rpc("bdev_get_iostat")["bdevs"][0]["num_write_ops"]

        before = writes()
        wait_until(lambda: fio.is_running() and writes() > before + 64, what="writes")

    def queues():
        listed = target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)
        return sorted((queue["cntlid"], queue["qid"]) for queue in listed)

    with start_fio(write_config(tmp_path / "host.json", call), jobs, **options) as fio:
        wait_until(lambda: fio.is_running() and len(queues()) > len(sizes), what="every job")
        before = queues()
        for turn in range(6):
            wait_for_writes()
            target.upgrade("-m", "0x3" if turn % 2 else "0x1")
        wait_for_writes()
        assert queues() == before
        assert not complaints(target)
        fio.interrupt()
    assert not any(job["error"] for job in fio.jobs), fio.output
    assert all(job["read"]["total_ios"] > 0 for job in fio.jobs)
    assert target.log().count("connected over") == 1
