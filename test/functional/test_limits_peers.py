"""Peers that crowd, stall, trickle or never read: each holds little, and not for ever."""

import contextlib
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import dhchap, host, iscsi, nvme, nvme_pdu, tls, wait_until
from harness.iscsi import Initiator, LoginError
from harness.limits import allow_open_files, call_all, is_cut_off, memory
from harness.metrics import Endpoint
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import KIB, MIB, OTHER_HOST, OTHER_NQN, add_ram_disk, check_io, stopped
from harness.stream import Stream
from harness.tls import wait_for_log
from harness.virtio_scsi import read_cdb, write_cdb

pytest_plugins = ["harness.nvmf_fixtures", "harness.iscsi_fixtures"]

CROWDER = "127.0.0.2"
KEY = dhchap.Key(1)


@pytest.fixture
def silent(closing):
    """Connects, and sends nothing."""
    return lambda where, **options: closing(Stream(where.address, where.port, **options))


def require_key(target, export, directory, hostnqn=HOST_NQN):
    keys = dhchap.key_params(target, directory, KEY)
    target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=hostnqn, **keys)


def secure_export(target, directory):
    key = tls.Key()
    target.rpc("keyring_file_add_key", name="psk", path=key.write(directory / "psk"))
    export = tls.secure(target, target.export(nqn=OTHER_NQN), HOST_NQN, "psk")
    return export, key.derive(HOST_NQN, OTHER_NQN)


def in_parallel(make, count):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda _: make(), range(count)))


def test_one_address_cannot_hold_every_place_before_connect(target, disk, silent, attach):
    allow_open_files(5000)
    # The kernel takes them meanwhile, so that none runs out of time on a slow machine.
    with stopped(target):
        modest = silent(disk)
        crowd = [silent(disk, source=CROWDER) for _ in range(4095)]
    check_io(attach(disk).io_queue())
    crowd[2046].wait_closed()
    wait_for_log(target, "its host has too many that have yet to send Connect")
    assert not is_cut_off(modest.socket) and not is_cut_off(crowd[2047].socket)


def test_many_addresses_wait_for_a_place_before_connect(target, disk, silent):
    allow_open_files(5000)
    with stopped(target):
        crowd = [silent(disk, source=f"127.0.1.{1 + i % 8}") for i in range(4096)]
    with nvme_pdu.Connection(disk.address, disk.port) as late:
        wait_for_log(target, "for now: too many have yet to send their Connect")
        assert not any(is_cut_off(each.socket) for each in crowd)
        crowd[0].close()
        late.initialize()


def test_one_address_cannot_hold_every_tls_handshake(target, silent, attach, tmp_path):
    allow_open_files(2000)
    export, psk = secure_export(target, tmp_path)
    with stopped(target):
        crowd = [silent(export, source=CROWDER) for _ in range(512)]
    with tls.tunnel(export, psk, tmp_path) as tunnel:
        attach(tunnel).close()
    crowd[0].wait_closed()
    wait_for_log(target, "its host has too many TLS handshakes")


def test_one_address_cannot_hold_every_place_for_authentication(
    target, disk, silent, attach, tmp_path
):
    allow_open_files(2000)
    require_key(target, disk, tmp_path)
    entry = nvme.connect(disk.nqn, HOST_NQN)
    connect = nvme_pdu.build(nvme_pdu.Type.COMMAND, entry.pack(1, True), entry.data)
    # Their time runs from the accept, so none of it is spent on making the others.
    with stopped(target):
        for _ in range(1024):
            silent(disk, source=CROWDER).send(nvme_pdu.ic_req() + connect)
    wait_for_log(target, "its host has too many queues that have yet to authenticate")
    wait_until(lambda: len(target.rpc("nvmf_subsystem_get_qpairs", nqn=disk.nqn)) <= 512)
    controller = attach(disk, enable=False)
    dhchap.Host(HOST_NQN, disk.nqn, KEY).run(controller.admin)
    controller.enable()


@pytest.mark.sanitize
def test_a_crowd_of_logins_is_thinned_whoever_takes_the_last_place(target, iscsi_node, silent):
    with stopped(target):
        crowd = [silent(iscsi_node, source=CROWDER) for _ in range(255)]
        last = Initiator(iscsi_node)
    with last:
        crowd[0].wait_closed()
        wait_for_log(target, "its host has too many logins")
        last.login().ready()


def test_one_address_cannot_hold_every_discovery_session(target, iscsi_node, closing):
    def discovery(source=CROWDER):
        return closing(Initiator(iscsi_node, source=source)).login(discovery=True)

    modest, oldest = discovery("127.0.0.1"), discovery()
    in_parallel(discovery, 253)
    assert oldest.send_targets()
    newest = discovery()
    oldest.wait_closed()
    wait_for_log(target, "its host has too many discovery sessions")
    assert modest.send_targets() == newest.send_targets() == iscsi.discover(iscsi_node)


@pytest.mark.sanitize
def test_nothing_waits_for_ever_for_a_hung_disk(target, start_target, closing):
    def log_in(**options):
        session = closing(Initiator(node, **options)).login()
        session.ready()
        return session

    def reserve_out(session, action, key, other_key):
        cdb = bytes([0x5F, action, 5, 0, 0, 0, 0, 0, 24, 0])
        return session.run(cdb, struct.pack(">QQ8x", key, other_key))

    register, preempt_and_abort = 0, 5
    # Or on a slow machine our host would give up on the disk before the target does.
    target.rpc("bdev_nvme_set_options", timeout_us=120_000_000, keep_alive_timeout_ms=120_000)
    backing = start_target()
    node = iscsi.export(target, *host.attach(target, backing.export(add_ram_disk(backing))))
    victim, survivor = log_in(), log_in()
    assert reserve_out(victim, register, 0, 1).good and reserve_out(survivor, register, 0, 2).good
    victim.write(0, bytes(512))
    with stopped(backing), ThreadPoolExecutor(1) as pool:
        victim.submit(write_cdb(0, 1), bytes(512))
        victim.nop()
        fence = pool.submit(reserve_out, survivor, preempt_and_abort, 2, 1)
        wait_until(victim.ready)
        with pytest.raises(LoginError, match="0x0301"):
            log_in(isid=victim.isid)
        assert fence.result().sense_code == (4, 0x44, 0)
    wait_for_log(target, "so PREEMPT AND ABORT fails")
    wait_for_log(target, "a disk still has I/O of the session that it replaces")
    wait_until(lambda: len(target.rpc("iscsi_get_connections")) == 1)
    log_in(isid=victim.isid)


def test_the_kernel_watches_for_hosts_that_vanish(disk, attach, log_in):
    def seconds_to_probe(port, peer_port):
        for row in map(str.split, Path("/proc/net/tcp").read_text().splitlines()):
            if row[1:4] == [f"0100007F:{port:04X}", f"0100007F:{peer_port:04X}", "01"]:
                timer, hundredths = row[5].split(":")
                return timer == "02" and int(hundredths, 16) / 100
        return None

    admin, session = attach(disk, kato_ms=0).admin, log_in()
    assert wait_until(lambda: seconds_to_probe(disk.port, admin.local_port)) <= 60
    assert wait_until(lambda: seconds_to_probe(session.node.port, session.local_port)) <= 60


def test_hosts_that_never_read_hold_bounded_memory(target, disk, attach, log_in):
    controller, steady = attach(disk), log_in()
    queue = controller.io_queue()
    check_io(queue, MIB)
    steady.write(0, bytes(MIB))
    before = memory(target)
    # They ask for 2 GiB.
    for _ in range(8):
        deaf = controller.io_queue(receive_buffer=4 * KIB, digests=nvme_pdu.BOTH_DIGESTS)
        deaf.submit_all([nvme.read(0, MIB)] * 127)
    for _ in range(16):
        deaf = log_in({"receive_buffer": 4 * KIB})
        for _ in range(64):
            deaf.submit(read_cdb(0, 2048), read=MIB)
    for _ in range(8):
        check_io(queue, MIB)
        assert steady.read(0, 2048) == bytes(MIB)
    pools, own = 2 * 48 * MIB, 24 * 2 * MIB
    assert memory(target) - before < pools + own


def test_scrapers_that_never_read_lose_their_places(start_target, closing):
    endpoint = Endpoint()
    target = start_target(*endpoint.option)
    names = (f"{OTHER_NQN}-{number:0190}" for number in range(300))
    call_all(target, "nvmf_create_subsystem", ({"nqn": n, "max_namespaces": 1} for n in names))
    deaf = [closing(socket.socket()) for _ in range(16)]
    # The one that takes the last place has only a second to send its request.
    with stopped(target):
        for client in deaf:
            # Small segments keep the target's socket from growing to hold the whole page.
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * KIB)
            client.connect((endpoint.host, endpoint.port))
            client.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
    assert endpoint.scrape()("scrape_complete") == 1
    # It was served because some lost their places, and while others still had theirs.
    pages = [closing(client.makefile("rb")).read() for client in deaf]
    assert {page.endswith(b"scrape_complete 1\n") for page in pages} == {False, True}


@pytest.mark.early
@pytest.mark.timeout(300)
def test_peers_that_stall_or_trickle_run_out_of_time(start_target, attach, dial, silent, tmp_path):
    """All at once, since the limits cannot be shortened. The test mostly sleeps."""
    endpoint = Endpoint()
    target = start_target(*endpoint.option)
    disk = target.export(add_ram_disk(target))
    secure, _ = secure_export(target, tmp_path)
    node = iscsi.export(target, add_ram_disk(target, "Lun"))
    require_key(target, disk, tmp_path, OTHER_HOST)
    controller = attach(disk)
    steady, mute = controller.io_queue(), controller.io_queue()

    start = time.monotonic()
    mute.wait_r2t(mute.submit(nvme.write(0, bytes(MIB)), held=True))
    scraper = Stream(endpoint.host, endpoint.port)
    tls_record = bytes([22, 3, 1, 0x10, 0]) + bytes(4000)
    # Each has its least time in seconds, and what it sends, a byte at a time and never all.
    peers = {
        "ICReq": (30, silent(disk), nvme_pdu.ic_req()[:-1]),
        "Connect": (30, dial(disk), b""),
        "TLS": (10, silent(secure), tls_record),
        "authentication": (15, attach(disk, hostnqn=OTHER_HOST, enable=False).admin, b""),
        "login": (15, silent(node), b"\x43\x87\0\0\0\0\x10\0" + bytes(4000)),
        "metrics": (5, scraper, b"GET /" + b"x" * 4000),
        "data": (30, mute, b""),
    }
    with scraper, socket.socket(socket.AF_UNIX) as slow_client:
        slow_client.connect(target.socket_path)
        slow_client.sendall(b'{"id": 1, "method": "log_get_level"')
        for sent in range(400):
            for name, (least_s, peer, message) in list(peers.items()):
                if is_cut_off(peer.socket):
                    # The target's clock rate is an estimate.
                    assert time.monotonic() - start > 0.9 * least_s, name
                    del peers[name]
                with contextlib.suppress(ConnectionError):
                    peer.send(message[sent : sent + 1])
            if not peers:
                break
            check_io(steady, lba=8192)
            slow_client.sendall(b" ")
            time.sleep(0.5)
        assert not peers
        slow_client.sendall(b"}")
        assert b"NOTICE" in slow_client.recv(4096)
    for cause in (
        "did not connect to a subsystem within 30000 ms",
        "its TLS handshake failed: Connection timed out",
        "it has not authenticated",
        "its time is up",
        "it has not sent or taken a command's data in 30000 ms",
    ):
        wait_for_log(target, cause)
