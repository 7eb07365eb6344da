"""TLS at both ends: against OpenSSL's command line, and our host against our target."""

import base64
import contextlib
import dataclasses
import json
import os
import pathlib
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from config_files import saved
from harness import BUILD, Export, RpcError, fio, free_port, host, nvme, nvme_pdu, tls, wait_until
from harness.nvme import DISCOVERY_NQN, Status
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import (
    KIB,
    MIB,
    OTHER_HOST,
    OTHER_NQN,
    add_ram_disk,
    check_io,
    complaints,
    listen,
    unlisten,
)

pytest_plugins = ["harness.nvmf_fixtures"]


@pytest.fixture
def key():
    return tls.Key()


@pytest.fixture
def key_path(key, tmp_path):
    return key.write(tmp_path / "psk")


@pytest.fixture
def secure(target, disk, key_path):
    target.rpc("keyring_file_add_key", name="key0", path=key_path)
    return tls.secure(target, disk, HOST_NQN, "key0")


@pytest.fixture
def tunnel(closing, tmp_path):
    return lambda export, psk, *flags: closing(tls.tunnel(export, psk, tmp_path, *flags))


def refused(target, method, text, **params):
    with pytest.raises(RpcError, match=text):
        target.rpc(method, **params)


@pytest.mark.parametrize("length", [32, 48])
def test_keys_that_nvme_cli_derived(target, tunnel, attach, tmp_path, length):
    key = tls.Key(bytes(range(length)))
    export = tls.secure(target, target.export(nqn=OTHER_NQN), HOST_NQN, key.write(tmp_path / "psk"))
    lines = pathlib.Path(__file__).with_name("tls_keys.txt").read_text().splitlines()
    rows = [line.split() for line in lines if f"R{key.hash:02} " in line]
    assert len(rows) == 4
    for release, *identity, text in rows:
        psk = tls.Psk(" ".join(identity), base64.b64decode(text.split(":")[2])[:-4])
        assert psk == key.derive(HOST_NQN, OTHER_NQN, int(psk.identity[4]), release == "2.13")
        assert attach(tunnel(export, psk)).namespaces() == []


@pytest.mark.sanitize
@pytest.mark.parametrize(("length", "hashed"), [(48, True), (32, False)])
def test_every_form_of_a_key_is_accepted(target, disk, tunnel, attach, tmp_path, length, hashed):
    key = tls.Key(os.urandom(length), hashed)
    export = tls.secure(target, disk, HOST_NQN, key.write(tmp_path / "psk"))
    for version in (0, 1):
        for old in (False, True):
            psk = key.derive(HOST_NQN, export.nqn, version, old)
            assert attach(tunnel(export, psk)).namespaces() == [1]
    assert not complaints(target)


@pytest.mark.sanitize
def test_io_through_openssl(secure, key, tunnel, attach):
    # The specification's mandatory group, and records that cut every PDU.
    flags = ("-groups", "ffdhe3072", "-max_send_frag", "517")
    export = tunnel(secure, key.derive(HOST_NQN, secure.nqn), *flags)
    queue = attach(export, receive_buffer=4096).io_queue()
    for size in (512, 16 * KIB):
        check_io(queue, size)
    data = check_io(queue, 128 * KIB)
    # More than the sockets hold, so that sends stop amid borrowed blocks.
    assert all(read.data == data for read in queue.run_all([nvme.read(0, len(data))] * 100))


@pytest.mark.sanitize
def test_bad_handshakes_are_refused(target, secure, key, tunnel, dial, attach):
    right = key.derive(HOST_NQN, secure.nqn)
    cases = {
        "its key is not the one": dataclasses.replace(right, key=os.urandom(32)),
        f"no psk for '{OTHER_HOST} ": key.derive(OTHER_HOST, secure.nqn),
        "is not NVMe's": dataclasses.replace(right, identity="psk.spdk.io"),
        "is malformed": dataclasses.replace(right, identity="x" * 601),
    }
    for cause, psk in cases.items():
        with pytest.raises(ConnectionError):
            dial(tunnel(secure, psk))
        tls.wait_for_log(target, cause)
    with pytest.raises(ConnectionError):
        dial(secure)
    tls.wait_for_log(target, "does not speak TLS")
    # Half a record keeps nobody else waiting, nor the target from stopping.
    with socket.create_connection((secure.address, secure.port)) as slow:
        slow.sendall(bytes.fromhex("16030100f801"))
        assert attach(tunnel(secure, right)).namespaces() == [1]
        shown = json.dumps([saved(target), target.rpc("nvmf_get_subsystems")])
        assert target.stop() == 0
    assert key.encoded not in shown + target.log()


def test_a_session_serves_only_its_identity(target, secure, key, key_path, tunnel, attach, dial):
    target.rpc("nvmf_subsystem_add_host", nqn=secure.nqn, host=OTHER_HOST, psk="key0")
    target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
    target.rpc("nvmf_subsystem_add_host", nqn=OTHER_NQN, host=HOST_NQN, psk="key0")
    tls.listen_securely(target, dataclasses.replace(secure, nqn=OTHER_NQN))
    export = tunnel(secure, key.derive(HOST_NQN, secure.nqn))
    for names in ({"hostnqn": OTHER_HOST}, {"nqn": OTHER_NQN}, {"nqn": DISCOVERY_NQN}):
        with pytest.raises(CommandError) as error:
            attach(export, **names)
        assert error.value.status == Status.CONNECT_INVALID_HOST

    plain = listen(target, dataclasses.replace(secure, port=free_port()))
    intruder = nvme.connect(secure.nqn, HOST_NQN, qid=1, cntlid=attach(export).cntlid)
    assert dial(plain).execute(intruder).status != Status.SUCCESS
    assert "all under TLS" in target.log()

    before_the_new_key = dial(export)
    target.rpc("nvmf_subsystem_remove_host", nqn=secure.nqn, host=HOST_NQN)
    target.rpc("nvmf_subsystem_add_host", nqn=secure.nqn, host=HOST_NQN, psk=key_path)
    connect = nvme.connect(secure.nqn, HOST_NQN)
    assert before_the_new_key.execute(connect).status == Status.CONNECT_INVALID_HOST


def test_a_plain_connection_does_not_outlast_its_port(target, disk, key_path, dial):
    early = dial(disk)
    tls.secure(target, disk, HOST_NQN, key_path)
    assert early.execute(nvme.connect(disk.nqn, HOST_NQN)).status == Status.CONNECT_INVALID_HOST


def test_listener_rules_and_discovery(target, secure, key, tunnel, attach):
    add, opening = "nvmf_subsystem_add_listener", "nvmf_subsystem_allow_any_host"
    refused(target, opening, "secure_channel", nqn=secure.nqn, allow_any_host=True)
    plain = target.export(nqn=OTHER_NQN)
    elsewhere = dataclasses.replace(plain, port=free_port()).listen_address
    for way in ({"secure_channel": True}, {"sock_impl": "ssl"}):
        refused(target, add, "allow_any_host", nqn=OTHER_NQN, listen_address=elsewhere, **way)
    for nqn in (secure.nqn, OTHER_NQN):
        refused(target, add, "listens with ", nqn=nqn, listen_address=secure.listen_address)
    where = {"nqn": secure.nqn, "listen_address": plain.listen_address}
    refused(target, add, "listens without", **where, secure_channel=True)

    target.rpc("nvmf_subsystem_add_host", nqn=DISCOVERY_NQN, host=HOST_NQN, psk="key0")
    for export in (plain, tunnel(secure, key.derive(HOST_NQN, DISCOVERY_NQN))):
        entries = attach(export, nqn=DISCOVERY_NQN).discover()
        found = {entry.subnqn: (entry.treq & 3, entry.sectype) for entry in entries}
        assert found == {secure.nqn: (1, 2), OTHER_NQN: (2, 0)}
    unlisten(target, secure)
    assert target.rpc(opening, nqn=secure.nqn, allow_any_host=True)


def test_a_key_file_is_read_again_when_its_host_is(target, disk, key_path, tunnel, attach):
    export = tls.secure(target, disk, HOST_NQN, key_path)
    params = {"nqn": export.nqn, "host": HOST_NQN}
    assert target.rpc("nvmf_subsystem_add_host", **params, psk=key_path)
    newer = tls.Key()
    newer.write(pathlib.Path(key_path))
    refused(target, "nvmf_subsystem_add_host", "other keys", **params, psk=key_path)
    target.rpc("nvmf_subsystem_remove_host", **params)
    target.rpc("nvmf_subsystem_add_host", **params, psk=key_path)
    assert attach(tunnel(export, newer.derive(HOST_NQN, export.nqn))).namespaces() == [1]
    assert target.rpc("keyring_get_keys") == []


# Our host


@pytest.mark.sanitize
def test_fio_verifies(secure, key_path, tmp_path):
    calls = [
        ("keyring_file_add_key", {"name": "key0", "path": key_path}),
        fio.attach(secure, hostnqn=HOST_NQN, psk="key0"),
    ]
    sizes = (4 * KIB, 16 * KIB, MIB)
    jobs = {f"bs{bs}": {"bs": bs, "offset": i * 4 * MIB} for i, bs in enumerate(sizes)}
    options = {"filename": "Nvme0n1", "rw": "randwrite", "size": 4 * MIB, "iodepth": 128}
    config = fio.write_config(tmp_path / "bdev.json", *calls)
    for job in fio.run_fio(config, jobs, **options, **fio.Pattern().options).check():
        assert job["read"]["io_bytes"] == 4 * MIB


def test_nvme_perf_verifies(target, disk, tmp_path):
    path = tls.Key(os.urandom(48)).write(tmp_path / "psk")
    export = tls.secure(target, disk, HOST_NQN, path)
    fields = export.listen_address | {"subnqn": export.nqn, "hostnqn": HOST_NQN}
    where = " ".join(f"{name}:{value}" for name, value in fields.items())
    flags = ["-S", "ssl", "--psk-path", "psk", "-H", "-I", "--verify"]
    flags += ["-q", "96", "-o", "128k", "-w", "randrw", "-M", "50", "-d", "400"]
    command = [BUILD / "app/nvme_perf", "-r", where, *flags]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=90)


@pytest.mark.sanitize
def test_both_ends_are_saved_and_the_host_reconnects(start_target, target, secure, key_path):
    first = start_target()
    first.rpc("keyring_file_add_key", name="key1", path=key_path)
    host.attach(first, secure, hostnqn=HOST_NQN, psk="key1")
    files = {each: pathlib.Path(f"{key_path}.{each.pid}.json") for each in (first, target)}
    for each, path in files.items():
        path.write_text(json.dumps(saved(each)))
    assert first.stop() == 0
    second = start_target("-c", files[first])
    host.wait_for_state(second, "enabled")
    assert target.stop() == 0
    wait_until(lambda: host.state(second) != "enabled", what="the host to notice")
    restarted = start_target("-c", files[target])
    host.wait_for_state(second, "enabled")
    assert saved(restarted) == json.loads(files[target].read_text())


@pytest.mark.sanitize
def test_io_moves_between_secure_paths(start_target, target, secure, key, key_path, attach):
    other = tls.listen_securely(target, dataclasses.replace(secure, port=free_port()))
    middle = start_target()
    middle.rpc("keyring_file_add_key", name="key1", path=key_path)
    for export, psk in ((secure, "key1"), (other, key_path)):
        assert host.attach(middle, export, hostnqn=HOST_NQN, psk=psk) == ["Nvme0n1"]
    calls = [params for method, params in host.saved_calls(middle) if "attach" in method]
    assert [params["psk"] for params in calls] == ["key1", key_path]

    queue = attach(middle.export("Nvme0n1")).io_queue()
    data = check_io(queue, 128 * KIB)
    # The second round needs the first path to have made new sessions.
    for lost in (secure, other):
        reads = [queue.submit(nvme.read(0, len(data))) for _ in range(16)]
        unlisten(target, lost)
        assert all(queue.wait(read).data == data for read in reads)
        data = check_io(queue, 128 * KIB)
        tls.listen_securely(target, lost)

    shown = ("bdev_nvme_get_controllers", "bdev_get_bdevs", "keyring_get_keys")
    text = json.dumps([saved(middle), *map(middle.rpc, shown)]) + middle.log() + target.log()
    for secret in (key.secret, key.derive(HOST_NQN, secure.nqn).key):
        assert base64.b64encode(secret[:30]).decode() not in text
        assert secret.hex() not in text.lower()


@pytest.mark.sanitize
def test_the_host_explains_a_failure(start_target, target, secure, key_path, tmp_path):
    plain = target.export(add_ram_disk(target, "Plain"), nqn=OTHER_NQN)
    initiator = start_target()
    cases = [
        (secure, {}, "give a psk"),
        (secure, {"psk": tls.Key().write(tmp_path / "wrong")}, "has this psk"),
        (secure, {"psk": "missing"}, "no key 'missing'"),
        (plain, {"psk": key_path}, "TLS handshake failed"),
    ]
    for export, params, text in cases:
        with pytest.raises(RpcError, match=text):
            host.attach(initiator, export, hostnqn=HOST_NQN, **params)
    assert target.rpc("nvmf_subsystem_get_controllers", nqn=plain.nqn) == []


@contextlib.contextmanager
def openssl_server(export, *flags):
    """Yields the process, whose output ends with what a client sent."""
    command = ["openssl", "s_server", "-accept", f"{export.address}:{export.port}", *flags]
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **streams) as server:
        try:
            assert any(line.startswith(b"ACCEPT") for line in server.stdout)
            yield server
        finally:
            server.kill()


def test_the_host_finds_the_form_that_a_server_knows(target, key, key_path, tmp_path):
    export = Export(OTHER_NQN, "127.0.0.1", free_port())
    psk = key.derive(HOST_NQN, export.nqn, version=0, old=True)
    # With a group that the host has sent no share of, the server asks it to try again.
    flags = ["-nocert", "-groups", "P-384", *psk.openssl_flags(tmp_path)]
    with openssl_server(export, *flags) as server:
        response = nvme_pdu.build(nvme_pdu.Type.C2H_TERM, bytes([6]) + bytes(15))
        server.stdin.write(response)
        with ThreadPoolExecutor() as pool:
            attaching = pool.submit(host.attach, target, export, hostnqn=HOST_NQN, psk=key_path)
            output = b""
            while nvme_pdu.ic_req() not in output:
                output += server.stdout.read1() or pytest.fail(repr(output))
            server.stdin.flush()
            with pytest.raises(RpcError, match="fatal error 6"):
                attaching.result()


def test_the_host_takes_no_certificate_for_its_key(target, key_path, tmp_path):
    export, pem = Export(OTHER_NQN, "127.0.0.1", free_port()), tmp_path / "server.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=target"]
    subprocess.run([*request, "-keyout", pem, "-out", pem], check=True)
    with openssl_server(export, "-cert", pem), pytest.raises(RpcError, match="certificate"):
        host.attach(target, export, psk=key_path)
