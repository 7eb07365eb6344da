"""A target that is out of descriptors or memory refuses new work, serves its hosts and recovers."""

import contextlib
import http.client
import json
import os
import resource
import socket
import tempfile

import pytest

from config_files import saved
from harness import RpcError, dhchap, free_port, iscsi, tls, vhost_user, wait_until
from harness.iscsi import Chap, Initiator, LoginError
from harness.iscsi_pdu import NO_TAG, Op
from harness.limits import (
    FailingAllocator,
    check_no_spin,
    lowered,
    lowest_free_descriptor,
    memory,
)
from harness.metrics import Endpoint, Page
from harness.nvme import DISCOVERY_NQN
from harness.nvme_tcp import HOST_NQN, CommandError, Controller, Queue
from harness.nvmf import MIB, OTHER_HOST, OTHER_NQN, add_disk, add_ram_disk, check_io
from harness.tls import wait_for_log
from harness.virtio_blk import VirtioBlk
from state_files import Stateful, call_set

REFUSALS = (ConnectionError, http.client.HTTPException, RpcError, CommandError, LoginError)
REFUSALS += (dhchap.RefusedError, vhost_user.RefusedError)
CHAP = Chap("user", "initiator-secret")
KEY = dhchap.Key(1)
# With this set, the sweep fails every allocation of each kind of work in turn. That takes minutes.
FULL_SWEEP = "KEELWAY_FULL_SWEEP" in os.environ
SAMPLES = 12
PASSES = 3


class Site:
    """A target with a state file and a host on each front end. Its methods are new work."""

    def __init__(self, start_target, directory, teardown, **options):
        self.directory = directory
        self.sockets = teardown.enter_context(tempfile.TemporaryDirectory(prefix="keelway-"))
        self.endpoint = Endpoint()
        self.args = ("-S", self.sockets, "--state", directory / "state.json")
        self.target = target = start_target(*self.args, *self.endpoint.option, **options)
        self.disk = target.export(add_ram_disk(target))
        keys = dhchap.key_params(target, directory, KEY)
        target.rpc("nvmf_subsystem_add_host", nqn=self.disk.nqn, host=OTHER_HOST, **keys)
        target.rpc("iscsi_create_auth_group", tag=1, secrets=[CHAP.entry])
        self.node = iscsi.export(target, add_ram_disk(target, "Lun"), chap_group=1)
        target.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=add_ram_disk(target, "Blk"))
        self.queue = teardown.enter_context(Controller(self.disk)).io_queue()
        self.session = teardown.enter_context(Initiator(self.node)).login()
        self.session.ready()
        self.guest = teardown.enter_context(VirtioBlk(f"{self.sockets}/blk"))

    def check_served(self, size=4096):
        data = check_io(self.queue, size)
        self.session.write(0, data)
        assert self.session.read(0, size // 512) == data
        self.guest.write(0, data[:4096])
        assert self.guest.read(0, 4096) == data[:4096]

    def connect(self):
        with Controller(self.disk) as controller:
            check_io(controller.io_queue())

    def authenticate(self):
        with Controller(self.disk, hostnqn=OTHER_HOST, enable=False) as controller:
            dhchap.Host(OTHER_HOST, self.disk.nqn, KEY).run(controller.admin)

    def discover(self):
        with Controller(self.disk, nqn=DISCOVERY_NQN) as controller:
            assert self.disk.nqn in [entry.subnqn for entry in controller.discover()]

    def log_in(self):
        with Initiator(self.node).login(CHAP) as session:
            session.ready()

    def send_targets(self):
        assert list(iscsi.discover(self.node)) == [self.node.name]

    def plug(self):
        with VirtioBlk(f"{self.sockets}/blk") as guest:
            guest.flush()

    def scrape(self):
        status, page = self.endpoint.request()
        if status == http.HTTPStatus.SERVICE_UNAVAILABLE:
            raise http.client.HTTPException(page)
        assert Page(page.decode())("scrape_complete") == 1

    def call(self):
        self.target.rpc("bdev_null_create", name="New", num_blocks=8, block_size=512)
        self.target.rpc("bdev_null_delete", name="New")

    def work(self):
        return (self.connect, self.log_in, self.plug, self.scrape, self.call)


@pytest.fixture
def open_site(start_target, tmp_path):
    with contextlib.ExitStack() as teardown:
        yield lambda **options: Site(start_target, tmp_path, teardown, **options)


def test_hosts_leave_descriptors_for_the_operator(open_site):
    site = open_site()
    site.target.descriptors()  # An RPC connection that closed later would make room for a host.
    with lowered(site.target, resource.RLIMIT_NOFILE, 128), contextlib.ExitStack() as crowd:
        with pytest.raises(ConnectionError):
            for _ in range(128):
                crowd.enter_context(Queue(site.disk.address, site.disk.port))
        wait_for_log(site.target, "too few descriptors are free")
        for work in (site.connect, site.log_in, site.plug):
            with pytest.raises(ConnectionError):
                work()
        site.call()
        site.scrape()
        site.check_served()
        crowd.close()
        wait_until(lambda: lowest_free_descriptor(site.target) < 80)
        wait_until(lambda: len(site.target.descriptors()) < 80)
        for work in site.work():
            work()


@pytest.mark.parametrize("first", range(5), ids=["nvme", "iscsi", "vhost", "metrics", "rpc"])
def test_with_no_descriptor_left_peers_are_still_refused(open_site, first):
    """The first to come finds the spare descriptor still held."""
    site = open_site()
    before = len(site.target.descriptors())
    with lowered(site.target, resource.RLIMIT_NOFILE, lowest_free_descriptor(site.target)):
        with pytest.raises(REFUSALS):
            site.work()[first]()
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(30)
            client.connect(site.target.socket_path)
            assert b"Too many open files" in client.recv(4096)
        site.check_served()
        check_no_spin(site.target)
    for work in site.work():
        work()
    wait_until(lambda: len(site.target.descriptors()) == before)


def test_a_change_that_needs_a_descriptor_to_be_saved_is_refused(open_site):
    site = open_site()
    with socket.socket(socket.AF_UNIX) as client, client.makefile("rb") as replies:

        def ask(method, **params):
            client.sendall(json.dumps({"id": 1, "method": method, "params": params}).encode())
            return json.loads(replies.readline())

        client.connect(site.target.socket_path)
        ask("log_get_level")
        (site.directory / "state.json.journal").unlink()
        with lowered(site.target, resource.RLIMIT_NOFILE, 6):
            refusal = ask("bdev_null_create", name="New", num_blocks=8, block_size=512)
            assert "Too many open files: nothing was changed" in refusal["error"]["message"]
            site.check_served()
    site.call()


def test_peers_that_cannot_even_be_refused_wait_without_a_spin(open_site):
    site = open_site()
    target = site.target
    with contextlib.ExitStack() as stack:
        # Below the spare descriptor, but poll() takes no more descriptors than the limit.
        with lowered(target, resource.RLIMIT_NOFILE, 6):
            for port in (site.disk.port, site.endpoint.port):
                stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            initiator = stack.enter_context(Initiator(site.node))
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(target.socket_path)
            wait_for_log(target, "for now: Too many open files")
            site.check_served()
            check_no_spin(target)
        initiator.login()


@pytest.mark.parametrize(
    ("kind", "figure"), [(resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")]
)
def test_with_no_memory_left_hosts_are_served_and_new_ones_refused(open_site, kind, figure):
    site = open_site()
    with lowered(site.target, kind, memory(site.target, figure) // 2):
        for work in (site.connect, site.log_in):
            with pytest.raises(REFUSALS):
                work()
        # These may find room in the heap.
        for work in (site.plug, site.scrape, lambda: saved(site.target)):
            with contextlib.suppress(*REFUSALS):
                work()
        site.check_served(MIB)
        check_no_spin(site.target)
    wait_for_log(site.target, "Cannot allocate memory")
    site.authenticate()
    for work in site.work():
        work()


def sweep(site, allocator, work, undo=lambda has_worked: None, counts_blocks=True):
    """Fails one allocation of the work, and then that one and all after it."""

    def settle():
        site.target.descriptors()
        return allocator.blocks

    def fail_in_turn():
        refused = 0
        for nth in range(1, calls + 1, 1 if FULL_SWEEP else 1 + calls // SAMPLES):
            for count in (1, 1 << 40):
                print(f"Failing {count} from allocation {nth} of {calls}")
                has_worked = False
                with allocator.failing(nth, count):
                    with contextlib.suppress(*REFUSALS):
                        work()
                        has_worked = True
                    site.check_served()
                refused += not has_worked
                undo(has_worked)
        assert refused
        work()
        undo(True)

    def returns_to(blocks):
        # A thread that has ended keeps a block until the next one ends.
        with contextlib.suppress(AssertionError):
            return wait_until(lambda: settle() <= blocks + 1, 3)
        return False

    for _ in range(2):
        calls = allocator.calls
        work()
        calls = allocator.calls - calls
        undo(True)
    # Threads and tables grow as timing has them, up to a bound. A leak grows with every pass.
    for _ in range(PASSES):
        blocks = settle()
        fail_in_turn()
        if not counts_blocks or returns_to(blocks):
            return
    pytest.fail(f"each pass kept blocks, and the last kept {settle() - blocks}")


@pytest.fixture
def allocator(tmp_path):
    return FailingAllocator(tmp_path / "allocator")


@pytest.mark.timeout(3600 if FULL_SWEEP else 120)
@pytest.mark.parametrize(
    "work", ["connect", "authenticate", "discover", "log_in", "send_targets", "plug", "scrape"]
)
def test_any_allocation_for_a_peer_may_fail(open_site, allocator, work):
    site = open_site(launcher=allocator.launcher)
    # OpenSSL keeps blocks for each crypto worker, and those start as they are needed.
    sweep(site, allocator, getattr(site, work), counts_blocks=work != "authenticate")


@pytest.mark.parametrize("nth", [20, 60, 150])
def test_a_failed_first_use_of_a_secret_spoils_no_later_one(open_site, allocator, nth):
    site = open_site(launcher=allocator.launcher)
    for work in (site.log_in, site.authenticate):
        with allocator.failing(nth, 1 << 40), contextlib.suppress(*REFUSALS):
            work()
        work()


def test_a_session_gets_its_whole_list_of_targets_or_a_reject(open_site, allocator):
    site = open_site(launcher=allocator.launcher)
    session, opcodes = site.session, set()
    calls = allocator.calls
    session.send_targets("")
    for nth in range(1, allocator.calls - calls + 1):
        with allocator.failing(nth, 1):
            session.send(session.pdu(Op.TEXT, b"SendTargets=\0", immediate=True, ttt=NO_TAG))
            answer = session.reply()
        assert answer.opcode == Op.REJECT or answer.keys.get("TargetName") == site.node.name
        opcodes.add(answer.opcode)
    assert Op.REJECT in opcodes
    site.check_served()


def test_reactors_are_described_with_no_memory_for_their_nodes(open_site, allocator):
    site = open_site(launcher=allocator.launcher)
    calls = allocator.calls
    site.target.rpc("framework_get_reactors")
    for nth in range(1, allocator.calls - calls):
        with allocator.failing(nth, 1), contextlib.suppress(*REFUSALS):
            site.target.rpc("framework_get_reactors")
    site.check_served()


@pytest.mark.timeout(3600 if FULL_SWEEP else 120)
def test_any_allocation_for_a_tls_handshake_may_fail(open_site, allocator, tmp_path):
    site, key = open_site(launcher=allocator.launcher), tls.Key()
    site.target.rpc("keyring_file_add_key", name="psk", path=key.write(tmp_path / "psk"))
    export = tls.secure(site.target, site.target.export(nqn=OTHER_NQN), HOST_NQN, "psk")
    with tls.tunnel(export, key.derive(HOST_NQN, OTHER_NQN), tmp_path) as tunnel:
        sweep(
            site, allocator, lambda: Controller(tunnel, enable=False).close(), counts_blocks=False
        )


def changes(site):
    """Calls, each with the one that undoes it."""
    nqn, node = {"nqn": site.disk.nqn}, {"name": site.node.name}
    address = site.disk.listen_address | {"trsvcid": str(free_port())}
    listener = {"nqn": OTHER_NQN, "listen_address": address}
    disk = {
        "name": "New",
        "num_blocks": 8,
        "block_size": 512,
        "uuid": "1" * 8 + "-1111" * 4 + "1" * 8,
    }
    key = site.target.rpc("keyring_get_keys")[0]["name"]
    new_node = {
        "name": f"{iscsi.NODE_BASE}:new",
        "alias_name": "new",
        "luns": [{"bdev_name": "Spare", "lun_id": 0}],
        "pg_ig_maps": [{"pg_tag": 1, "ig_tag": 1}],
        "queue_depth": 8,
        "require_chap": True,
        "chap_group": 1,
    }
    return {
        "bdev": (("bdev_malloc_create", disk), ("bdev_malloc_delete", {"name": "New"})),
        "subsystem": (
            ("nvmf_create_subsystem", {"nqn": f"{OTHER_NQN}-new", "ana_reporting": True}),
            ("nvmf_delete_subsystem", {"nqn": f"{OTHER_NQN}-new"}),
        ),
        "namespace": (
            (
                "nvmf_subsystem_add_ns",
                nqn | {"namespace": {"bdev_name": "Spare", "no_auto_visible": True}},
            ),
            ("nvmf_subsystem_remove_ns", nqn | {"nsid": 2}),
        ),
        "host": (
            ("nvmf_subsystem_add_host", nqn | {"host": f"{HOST_NQN}-new", "dhchap_key": key}),
            ("nvmf_subsystem_remove_host", nqn | {"host": f"{HOST_NQN}-new"}),
        ),
        "listener": (
            ("nvmf_subsystem_add_listener", listener | {"secure_channel": True}),
            ("nvmf_subsystem_remove_listener", listener),
        ),
        "node": (
            ("iscsi_create_target_node", new_node),
            ("iscsi_delete_target_node", {"name": new_node["name"]}),
        ),
        "chap": (
            ("iscsi_target_node_set_auth", node | {"chap_group": 1, "disable_chap": True}),
            ("iscsi_target_node_set_auth", node | {"chap_group": 1}),
        ),
        "vhost": (
            (
                "vhost_create_blk_controller",
                {"ctrlr": "new", "dev_name": "Spare", "readonly": True},
            ),
            ("vhost_delete_controller", {"ctrlr": "new"}),
        ),
    }


@pytest.mark.timeout(3600 if FULL_SWEEP else 120)
@pytest.mark.parametrize(
    "change", ["bdev", "subsystem", "namespace", "host", "listener", "node", "chap", "vhost"]
)
def test_a_change_is_made_whole_or_not_at_all(open_site, allocator, change):
    site = open_site(launcher=allocator.launcher)
    rpc = site.target.rpc
    add_ram_disk(site.target, "Spare")
    rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
    (method, params), (opposite, its_params) = changes(site)[change]
    state = Stateful(None, site.directory)
    before = saved(site.target)
    rpc(method, **params)
    after = saved(site.target)
    rpc(opposite, **its_params)

    def undo(has_worked):
        now = saved(site.target)
        assert now == after or (now == before and not has_worked)
        if has_worked:
            assert call_set({"subsystems": [{"config": state.calls_on_disk()}]}) == call_set(now)
        if now == after:
            rpc(opposite, **its_params)

    sweep(site, allocator, lambda: rpc(method, **params), undo)


@pytest.mark.timeout(3600 if FULL_SWEEP else 120)
@pytest.mark.parametrize(
    "method", ["iscsi_get_target_nodes", "nvmf_get_subsystems", "bdev_get_bdevs"]
)
def test_an_answer_is_whole_or_an_error(open_site, allocator, method):
    site = open_site(launcher=allocator.launcher)
    whole = site.target.rpc(method)

    def ask():
        assert site.target.rpc(method) == whole

    sweep(site, allocator, ask)


def with_each_allocation_failing(allocator, work):
    """Yields whether the work succeeded, first undisturbed and then once for each allocation."""

    def attempt():
        with contextlib.suppress(*REFUSALS):
            work()
            return True
        return False

    calls = allocator.calls
    has_worked = attempt()
    calls = allocator.calls - calls
    yield has_worked
    for nth in range(1, calls + 1):
        with allocator.failing(nth, 1):
            has_worked = attempt()
        yield has_worked


@pytest.mark.parametrize("change", ["group", "state"])
def test_an_edit_of_a_saved_call_is_whole_or_not_made(start_target, allocator, change):
    target = start_target(launcher=allocator.launcher)
    address = target.export().listen_address
    nqn = {"nqn": OTHER_NQN}
    target.rpc("nvmf_create_subsystem", **nqn, ana_reporting=True, max_namespaces=2)
    namespace = {"bdev_name": add_ram_disk(target), "eui64": "12" * 8}
    target.rpc("nvmf_subsystem_add_ns", **nqn, namespace=namespace)
    target.rpc("nvmf_subsystem_add_listener", **nqn, listen_address=address)

    def edit(is_on):
        if change == "group":
            target.rpc("nvmf_subsystem_set_ns_ana_group", **nqn, nsid=1, anagrpid=1 + is_on)
        else:
            state = {"anagrpid": 1, "ana_state": "inaccessible" if is_on else "optimized"}
            target.rpc(
                "nvmf_subsystem_listener_set_ana_state", **nqn, listen_address=address, **state
            )

    def calls_after(is_on):
        edit(is_on)
        return target.rpc("framework_get_config", name="nvmf")

    after, before = calls_after(True), calls_after(False)
    for has_worked in with_each_allocation_failing(allocator, lambda: edit(True)):
        now = target.rpc("framework_get_config", name="nvmf")
        assert now == after or (now == before and not has_worked)
        edit(False)


def test_a_kept_call_keeps_its_place_with_no_memory(start_target, allocator, tmp_path):
    state = Stateful(start_target, tmp_path)
    export = state.start().export(add_disk(state.target, "aio", tmp_path, "File"))
    namespace = {"bdev_name": state.add_null("Other"), "nsid": 1}
    state.target.kill()
    (tmp_path / "File").unlink()
    state.start(launcher=allocator.launcher)
    kept = state.kept()

    def usurp():
        state.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace=namespace)

    assert not any(with_each_allocation_failing(allocator, usurp))
    assert state.rpc("nvmf_get_subsystems", nqn=export.nqn)[0]["namespaces"] == []
    assert state.kept() == kept
