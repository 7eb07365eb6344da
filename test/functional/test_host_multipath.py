"""Several paths to one disk: two nvmf_tgt processes over one file, or two mock targets."""

import contextlib
import struct
import subprocess
import time
import uuid
from dataclasses import dataclass

import pytest

from harness import (
    ROOT,
    Export,
    RpcError,
    Target,
    fio,
    free_port,
    host,
    nvme,
    nvmf,
    shortest,
    wait_until,
)
from harness.mock_target import DO_NOT_RETRY, Disk, MockTarget
from harness.nvme import Status
from harness.nvmf import KIB, MIB, OTHER_HOST
from harness.target import DEFAULT_NQN

pytest_plugins = ["harness.nvmf_fixtures"]

IDENTITY = str(uuid.uuid4())
SIZE = MIB
BLOCKS = SIZE // (4 * KIB)
KEEP_ALIVE_S = 1
SHORT = {"keep_alive_timeout_ms": KEEP_ALIVE_S * 1000}
MULTI_CONTROLLER, ANA = 0x02, 0x08
INTERNAL_PATH_ERROR = 0x300
RESERVATION_CONFLICT, PERSISTENT_LOSS, TRANSITION = 0x083, 0x301, 0x303


@dataclass
class Side:
    """One of the targets that serve the file."""

    target: Target
    export: Export

    def count(self, kind="read"):
        return self.target.statistics()["bdevs"][0][f"num_{kind}_ops"]

    def set_ana(self, state):
        address = self.export.listen_address
        method = "nvmf_subsystem_listener_set_ana_state"
        self.target.rpc(method, nqn=DEFAULT_NQN, listen_address=address, ana_state=state)


def serve(target, directory, first_cntlid, **transport):
    target.rpc("nvmf_create_transport", trtype="TCP", kas=1, min_kato=100, **transport)
    ids = {"min_cntlid": first_cntlid, "max_cntlid": first_cntlid + 99}
    target.rpc(
        "nvmf_create_subsystem", nqn=DEFAULT_NQN, allow_any_host=True, ana_reporting=True, **ids
    )
    export = Export(DEFAULT_NQN, "127.0.0.1", free_port())
    nvmf.add_namespace(target, export, nvmf.add_disk(target, "aio", directory, uuid=IDENTITY))
    return Side(target, nvmf.listen(target, export))


@pytest.fixture
def sides(start_target, tmp_path):
    """The second takes smaller commands than the first."""
    return (
        serve(start_target(), tmp_path, 1),
        serve(start_target(), tmp_path, 101, max_io_size=16 * KIB),
    )


@pytest.fixture
def mocks():
    with contextlib.ExitStack() as stack:
        yield lambda *args, **traits: stack.enter_context(MockTarget(*args, **traits))


def io_paths(middle, field):
    (group,) = middle.rpc("bdev_nvme_get_io_paths", name="Nvme0n1")["poll_groups"]
    return [path.get(field) for path in group["io_paths"]]


def wait_for_paths(middle, field, *values):
    wait_until(lambda: io_paths(middle, field) == list(values), what=f"{field} to be {values}")


def controllers(middle, field):
    return [path[field] for path in middle.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]]


def details(middle):
    return host.bdevs(middle)["Nvme0n1"]["driver_specific"]


def open_queue(middle, attach, *exports, **params):
    """Attaches the paths, and exports the disk again to a host of the test's own."""
    for export in exports:
        assert host.attach(middle, export, **params) == ["Nvme0n1"]
    queue = attach(middle.export("Nvme0n1")).io_queue()
    wait_for_paths(middle, "connected", *[True] * len(exports))
    return queue


def spread(queue, sides, count=8):
    """How many of so many reads, one after the other, each side serves."""
    before = [side.count() for side in sides]
    for _ in range(count):
        queue.run(nvme.read(0, 4 * KIB))
    return [side.count() - earlier for side, earlier in zip(sides, before, strict=True)]


def fails(status):
    return lambda link, command: link.send(link.response_pdu(command, status))


def detach(middle, export):
    return middle.rpc("bdev_nvme_detach_controller", name="Nvme0", **export.listen_address)


@pytest.mark.sanitize
def test_policies_ana_states_and_changing_paths(target, sides, attach):
    first, second = sides
    queue = open_queue(target, attach, first.export)
    assert host.attach(target, second.export) == ["Nvme0n1"]
    wait_for_paths(target, "connected", True, True)
    assert (controllers(target, "cntlid"), spread(queue, sides)) == ([1, 101], [8, 0])

    target.rpc("bdev_nvme_set_preferred_path", name="Nvme0n1", cntlid=101)
    wait_for_paths(target, "cntlid", 101, 1)
    assert (io_paths(target, "current"), spread(queue, sides)) == ([True, False], [0, 8])
    nvmf.check_io(queue, 128 * KIB)
    second.set_ana("non_optimized")
    wait_for_paths(target, "current", False, True)
    assert spread(queue, sides) == [8, 0]
    first.set_ana("inaccessible")
    assert spread(queue, sides) == [0, 8]
    wait_for_paths(target, "accessible", True, False)
    states = [path["ns_data"]["ana_state"] for path in details(target)["nvme"]]
    assert states == ["non_optimized", "inaccessible"]

    second.set_ana("inaccessible")
    waiting = queue.submit(nvme.write(0, bytes(4 * KIB)))
    wait_for_paths(target, "accessible", False, False)
    for side in sides:
        side.set_ana("optimized")
    assert queue.wait(waiting).status == Status.SUCCESS

    policy = {"name": "Nvme0n1", "policy": "active_active"}
    target.rpc("bdev_nvme_set_multipath_policy", **policy)
    wait_for_paths(target, "current", True, True)
    assert spread(queue, sides, 2) == [1, 1]
    target.rpc("bdev_nvme_set_multipath_policy", **policy, rr_min_io=3)
    turns = [spread(queue, sides, 1)[0] for _ in range(9)]
    assert turns[3:6] == [1 - turn for turn in turns[:3]] == [1 - turn for turn in turns[6:]]

    # A path that is stuck keeps its one command, and the other gets the rest.
    target.rpc("bdev_nvme_set_multipath_policy", **policy, selector="queue_depth")
    assert details(target)["selector"] == "queue_depth"
    before = first.count(), second.count()
    with nvmf.stopped(first.target):
        pair = queue.submit_all([nvme.read(0, 4 * KIB)] * 2)
        while not any(request.status is not None for request in pair):
            queue.step()
        assert spread(queue, [second]) == [8]
    assert [queue.wait(request).status for request in pair] == [Status.SUCCESS] * 2
    assert (first.count() - before[0], second.count() - before[1]) == (1, 9)

    target.rpc("bdev_nvme_reset_controller", name="Nvme0", cntlid=101)
    assert controllers(target, "cntlid") == [1, 102]
    first.target.rpc("nvmf_subsystem_remove_ns", nqn=DEFAULT_NQN, nsid=1)
    nvmf.check_io(queue)
    wait_for_paths(target, "cntlid", 102)
    nvmf.add_namespace(first.target, first.export, "Disk0")
    wait_for_paths(target, "cntlid", 102, 1)
    assert detach(target, second.export)
    nvmf.wait_for_controllers(second.target, second.export, 0)
    assert spread(queue, sides) == [8, 0]
    assert detach(target, first.export)
    assert (host.bdevs(target), host.saved_calls(target)) == ({}, [])


@pytest.mark.parametrize(
    ("options", "mode", "goes_back"),
    [
        ({}, "multipath", True),
        ({"disable_auto_failback": True}, None, False),
        ({}, "failover", False),
    ],
)
def test_failback(target, sides, attach, options, mode, goes_back):
    first, second = sides
    target.rpc("bdev_nvme_set_options", **options)
    queue = open_queue(target, attach, first.export, second.export, multipath=mode)
    assert spread(queue, sides) == [8, 0]
    nvmf.unlisten(first.target, first.export)
    wait_for_paths(target, "connected", False, True)
    assert spread(queue, sides) == [0, 8]
    nvmf.listen(first.target, first.export)
    wait_for_paths(target, "connected", True, True)
    assert spread(queue, sides) == ([8, 0] if goes_back else [0, 8])


def load(tmp_path, sides, jobs, **params):
    calls = [host.options(**SHORT), *(fio.attach(side.export, **params) for side in sides)]
    config = fio.write_config(tmp_path / "host.json", *calls)
    return fio.start_fio(config, jobs, filename="Nvme0n1", bs=4 * KIB, size=SIZE, iodepth=16)


def endless_writes(pattern):
    return {"rw": "randwrite", "loops": 10**6, **pattern.options}


def wait_for_io(job, side, kind, count):
    before = side.count(kind)
    wait_until(lambda: job.is_running() and side.count(kind) >= before + count, what=f"{kind}s")


def end_after_a_whole_pass(job, survivor):
    wait_for_io(job, survivor, "read", 2 * BLOCKS)
    results = job.interrupt().jobs
    assert not any(result["error"] for result in results), job.output
    return results


@pytest.mark.sanitize
def test_fio_gains_a_path_and_outlives_a_killed_target(tmp_path, sides):
    first, second = sides
    active = {"multipath_opts": {"policy": "active_active"}}
    with contextlib.ExitStack() as stack:
        with nvmf.stopped(second.target):
            jobs = {"job": endless_writes(fio.Pattern())}
            job = stack.enter_context(load(tmp_path, sides, jobs, **active))
            wait_for_io(job, first, "write", 1)
        wait_for_io(job, second, "write", 1)
        first.target.kill()
        end_after_a_whole_pass(job, second)


@pytest.mark.sanitize
def test_fio_outlives_a_frozen_target_whose_thaw_changes_nothing(tmp_path, sides):
    first, second = sides
    old, new = fio.Pattern(), fio.Pattern()
    # The second job only writes, so that the freeze is sure to catch some.
    blind = {**endless_writes(old), "do_verify": 0, "offset": SIZE, "rate_iops": 2000}
    whole = {"size": 2 * SIZE, **new.options}
    with load(tmp_path, sides, {"verifying": endless_writes(old), "blind": blind}) as job:
        wait_for_io(job, first, "read", BLOCKS)
        wait_until(lambda: any((tmp_path / "Disk0").read_bytes()[SIZE : 2 * SIZE]))
        with nvmf.stopped(first.target):
            _, caught = end_after_a_whole_pass(job, second)
            with load(tmp_path, [second], {"new": {"rw": "write", **whole}}) as overwrite:
                overwrite.wait().check()
    assert caught["write"]["clat_ns"]["max"] >= shortest(2 * KEEP_ALIVE_S) * 10**9
    nvmf.wait_for_controllers(first.target, first.export, 0)
    is_right = (tmp_path / "Disk0").read_bytes()[: 2 * SIZE] == new.written(0, 2 * SIZE, 4 * KIB)
    assert is_right


@pytest.mark.sanitize
def test_write_on_a_silent_path_waits_though_the_path_is_detached(target, sides, attach):
    first, second = sides
    timers = {"ctrlr_loss_timeout_sec": 1, "reconnect_delay_sec": 1, "fast_io_fail_timeout_sec": 1}
    target.rpc("bdev_nvme_set_options", **SHORT, **timers)
    queue = open_queue(target, attach, first.export, second.export)
    with nvmf.stopped(first.target):
        frozen_at = time.monotonic()
        write, read = queue.submit_all([nvme.write(8, bytes(4 * KIB)), nvme.read(0, 4 * KIB)])
        # The exporting target answers this itself, so by then it has passed the others on.
        assert queue.execute(nvme.read(1 << 40, 512)).status != Status.SUCCESS
        assert detach(target, first.export)
        assert queue.wait(read).status == Status.SUCCESS
        nvmf.check_io(queue)
        assert write.status is None
        assert queue.wait(write).status == Status.SUCCESS
        assert time.monotonic() - frozen_at >= shortest((1 + 2) * KEEP_ALIVE_S)


def test_io_waits_for_the_most_patient_path(target, sides, attach):
    first, second = sides
    host.attach(target, first.export, ctrlr_loss_timeout_sec=1, reconnect_delay_sec=1)
    host.attach(target, second.export, ctrlr_loss_timeout_sec=-1, reconnect_delay_sec=1)
    queue = attach(target.export("Nvme0n1")).io_queue()
    data = nvmf.check_io(queue)
    for side in sides:
        nvmf.unlisten(side.target, side.export)
    wait_for_paths(target, "connected", False, False)
    waiting = queue.submit(nvme.read(0, len(data)))
    wait_until(lambda: controllers(target, "state")[0] == "failed")
    nvmf.listen(second.target, second.export)
    assert queue.wait(waiting).data == data


def test_saved_paths_load_while_one_is_down(start_target, target, sides, tmp_path):
    first, second = sides
    shared = {"hostnqn": OTHER_HOST, "multipath_opts": {"policy": "active_active", "min_io": 4}}
    policy = {"name": "Nvme0n1", "policy": "active_active", "selector": "queue_depth"}
    target.rpc("bdev_nvme_set_options", tcp_connect_timeout_ms=10**6)
    host.attach(target, first.export, **shared)
    target.rpc("bdev_nvme_set_multipath_policy", **policy)
    host.attach(target, second.export)
    calls = host.saved_calls(target)
    attaches = [fio.attach(side.export, **shared) for side in sides]
    assert calls[1:] == [*attaches, ("bdev_nvme_set_multipath_policy", policy)]

    config = fio.write_config(tmp_path / "host.json", *calls)
    with nvmf.stopped(first.target):
        by_file, by_client = start_target("-c", config), start_target()
        command = [ROOT / "scripts/rpc.py", "-s", by_client.socket_path, "load_config"]
        subprocess.run(command, input=config.read_bytes(), check=True, timeout=60)
        for middle in (by_file, by_client):
            assert controllers(middle, "state") == ["resetting", "enabled"]
            assert (host.saved_calls(middle), details(middle)["selector"]) == (calls, "queue_depth")
    wait_until(lambda: len(details(by_file)["nvme"]) == 2)


def test_what_is_not_the_same_disk_is_refused(target, mocks):
    def peer(cntlid=2, cmic=MULTI_CONTROLLER, oncs=0x08, **fields):
        disk = Disk(**{"identity": uuid.UUID(IDENTITY), **fields})
        return mocks({1: disk}, cntlid=cntlid, cmic=cmic, oncs=oncs).export

    first, good = peer(cntlid=1), peer()
    host.attach(target, first, multipath="multipath")
    before = host.bdevs(target), host.saved_calls(target), controllers(target, "trid")
    for code, text, export, params in [
        (-114, "already has the path", first, {}),
        (-114, "'disable'", good, {"multipath": "disable"}),
        (-22, "another value of multipath", good, {"multipath": "failover"}),
        (-22, "hostnqn", good, {"hostnqn": OTHER_HOST}),
        (-22, "other multipath_opts", good, {"multipath_opts": {"policy": "active_active"}}),
        (-22, "min_io is 0", good, {"multipath_opts": {"policy": "active_active", "min_io": 0}}),
        (-22, "both have cntlid 1", peer(cntlid=1), {}),
        (-22, "CMIC", peer(cmic=0), {}),
        (-22, "NMIC", peer(is_shared=False), {}),
        (-22, "EUI-64 differs", peer(identity=uuid.uuid4()), {}),
        (-22, "has no UUID", peer(identity=None), {}),
        (-22, "size differs", peer(blocks=8), {}),
        (-22, "size differs", peer(block_shift=12, blocks=2048), {}),
        (-22, "Write Zeroes", peer(oncs=0), {}),
    ]:
        with pytest.raises(RpcError, match=text) as refusal:
            host.attach(target, export, **params)
        assert refusal.value.code == code
    assert (host.bdevs(target), host.saved_calls(target), controllers(target, "trid")) == before
    assert host.attach(target, good) == ["Nvme0n1"]


@pytest.mark.sanitize
def test_statuses_that_move_a_command_and_those_that_do_not(target, mocks, attach):
    def overstates(link, command):
        group = struct.pack("<II8xB15xI", 1, 2**32 - 1, 1, 1)
        link.answer(command, struct.pack("<8xH6x", 0xFFFF) + group)

    disks = {1: Disk()}
    peers = [mocks(disks, cntlid=cntlid, cmic=MULTI_CONTROLLER | ANA) for cntlid in (1, 2)]
    first, second = peers
    first.intercept("get_log", overstates)
    queue = open_queue(target, attach, first.export, second.export)
    assert io_paths(target, "ana_state") == ["optimized", None]

    first.intercept("read", fails(RESERVATION_CONFLICT))
    assert queue.execute(nvme.read(0, 512)).status == RESERVATION_CONFLICT
    assert [peer.seen.count("read") for peer in peers] == [1, 0]

    first.intercept("read", fails(PERSISTENT_LOSS))
    queue.run(nvme.read(0, 512))
    assert [peer.seen.count("read") for peer in peers] == [2, 1]
    wait_until(lambda: first.seen.count("get_log") == 2, what="the ANA log to be read again")

    # More often than any count of retries allows.
    for peer in peers:
        peer.intercept("read", fails(TRANSITION), times=6)
    queue.run(nvme.read(0, 512))


@pytest.mark.sanitize
def test_io_for_a_namespace_that_left_one_path_waits_for_another_to_connect(target, mocks, attach):
    def refuse(link, command):
        link.send(link.response_pdu(command, Status.INVALID_NAMESPACE | DO_NOT_RETRY))

    disk, connects = Disk(), []
    first, second = (mocks({1: disk}, cntlid=cntlid, cmic=MULTI_CONTROLLER) for cntlid in (1, 2))
    for peer in (first, second):
        host.attach(target, peer.export, fabrics_connect_timeout_us=10**9)
    second.intercept("connect", lambda *call: connects.append(call))
    queue = attach(target.export("Nvme0n1")).io_queue()
    wait_for_paths(target, "connected", True, False)

    # The namespace is still there, so the path is used again once the host has looked.
    first.intercept("read", refuse)
    queue.run(nvme.read(0, 512))

    first.disks.clear()
    first.intercept("read", refuse, times=99)
    read = queue.submit(nvme.read(0, 512))
    wait_for_paths(target, "cntlid", 2)
    ((link, connect),) = wait_until(lambda: connects)
    link.connect(connect)
    assert queue.wait(read).status == Status.SUCCESS


@pytest.mark.sanitize
def test_a_command_tries_every_path_before_any_twice(target, mocks, attach):
    disks = {1: Disk()}
    peers = [mocks(disks, cntlid=cntlid, cmic=MULTI_CONTROLLER) for cntlid in (1, 2, 3)]
    queue = open_queue(target, attach, *[peer.export for peer in peers])
    for peer in peers[:2]:
        peer.intercept("read", fails(INTERNAL_PATH_ERROR), times=99)
    queue.run(nvme.read(0, 512))
    assert [peer.seen.count("read") for peer in peers] == [1, 1, 1]

    peers[2].intercept("read", fails(INTERNAL_PATH_ERROR))
    queue.run(nvme.read(0, 512))
    assert [peer.seen.count("read") for peer in peers] == [3, 3, 3]


def test_queue_depth_passes_over_a_short_queue_that_is_full(start_target, target, attach, tmp_path):
    short = serve(start_target(), tmp_path, 1, max_queue_depth=4)
    long = serve(start_target(), tmp_path, 101)
    policy = {"policy": "active_active", "selector": "queue_depth"}
    queue = open_queue(target, attach, short.export, long.export, multipath_opts=policy)
    with nvmf.stopped(short.target):
        reads = queue.submit_all([nvme.read(0, 4 * KIB)] * 24)
        while sum(read.status is None for read in reads) > 4:
            queue.step()
        assert io_paths(target, "connected") == [True, True]
    assert {queue.wait(read).status for read in reads} == {Status.SUCCESS}


def test_round_robin_keeps_a_job_going_beside_a_silent_path(target, sides, attach):
    policy = {"policy": "active_active", "selector": "round_robin"}
    queue = open_queue(target, attach, *(side.export for side in sides), multipath_opts=policy)
    reads = []
    with nvmf.stopped(sides[0].target):
        while len(reads) < 200:
            if sum(read.status is None for read in reads) < 16:
                reads.append(queue.submit(nvme.read(0, 4 * KIB)))
            else:
                queue.step()
        assert io_paths(target, "connected") == [True, True]
    assert {queue.wait(read).status for read in reads} == {Status.SUCCESS}


def test_saved_failover_paths_load_in_either_order(start_target, target, mocks, tmp_path):
    disks = {1: Disk()}
    first, second = (mocks(disks, cmic=MULTI_CONTROLLER) for _ in range(2))
    host.attach(target, first.export)
    host.attach(target, second.export, multipath="failover")
    first.intercept("greet", lambda link, _: link.hang_up(), times=10**4)
    middle = start_target("-c", fio.write_config(tmp_path / "host.json", *host.saved_calls(target)))
    first.intercept("greet", None, times=0)
    wait_until(lambda: len(details(middle)["nvme"]) == 2, what="the first path to join")


def test_a_transition_that_never_ends_fails_the_io(target, mocks, attach):
    peer = mocks(cmic=ANA)
    peer.intercept("read", fails(TRANSITION), 999)
    timers = {"ctrlr_loss_timeout_sec": 1, "reconnect_delay_sec": 1}
    queue = open_queue(target, attach, peer.export, **timers)
    assert queue.execute(nvme.read(0, 512)).status != Status.SUCCESS
    assert peer.seen.count("read") > 1
