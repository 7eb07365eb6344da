"""--state: what reaches the file and when, and what is made of a damaged one."""

import errno
import itertools
import json
import random
import resource
import shutil
import socket
import stat
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import pytest

from config_files import NQN, as_json, call, disks, line_of, null_disk, refusal, saved, write
from harness import BUILD, ROOT, Export, RpcError, Target, free_port, iscsi, wait_until
from harness.nvmf import OTHER_HOST, add_disk, add_ram_disk, check_io
from harness.vhost_daemon import HOUR_US
from harness.virtio_scsi import write_cdb
from keelway.system import read
from state_files import call_set, calls_of

pytest_plugins = ["harness.nvmf_fixtures", "state_files"]
SAMPLE = Path(__file__).with_name("state_v1")


def exercise(state):
    """Changes every part, in each way that the record can change. Yields after each call."""
    target = state.target
    for name in "ABCDE":
        yield add_ram_disk(target, name)
    yield target.rpc("bdev_split_create", base_bdev="A", split_count=2)
    yield target.rpc("bdev_set_qos_limit", name="B", rw_ios_per_sec=20000)
    yield target.export("Ap0", "Ap1", nqn=NQN)
    yield target.rpc("nvmf_subsystem_add_host", nqn=NQN, host=OTHER_HOST)
    yield target.rpc("nvmf_subsystem_allow_any_host", nqn=NQN, allow_any_host=False)
    yield target.rpc("nvmf_subsystem_remove_ns", nqn=NQN, nsid=1)
    yield target.rpc("vhost_create_scsi_controller", ctrlr="scsi")
    yield target.rpc(
        "vhost_scsi_controller_add_target", ctrlr="scsi", scsi_target_num=2, bdev_name="B"
    )
    node = iscsi.export(target, "C", "D")
    yield target.rpc("iscsi_target_node_add_lun", name=node.name, bdev_name="E")
    yield target.rpc("iscsi_target_node_set_auth", name=node.name, disable_chap=True)
    yield target.rpc("bdev_malloc_delete", name="D")


@pytest.mark.sanitize
def test_each_change_is_on_disk_before_its_reply(state):
    state.start()
    copies = []
    for _ in exercise(state):
        configuration = saved(state.target)
        assert state.calls_on_disk() == calls_of(configuration)
        copies.append((state.files(), configuration))
    # Before the first removal, before the last, and at the end.
    for files, configuration in (copies[9], *copies[-2:]):
        state.target.kill()
        for path, content in files.items():
            path.write_bytes(content)
        assert saved(state.start()) == configuration
        assert state.kept() == []


@pytest.mark.sanitize
def test_a_clean_stop_leaves_a_configuration_file(state, start_target):
    state.start(umask=0)
    list(exercise(state))
    before = saved(state.target)
    for path in state.directory.glob("state.json*"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert state.target.stop() == 0
    assert not state.journal.exists()
    assert json.loads(state.path.read_text()) == {"keelway_state_version": 1} | before

    target = start_target("-S", state.directory, "-c", state.path)
    assert saved(target) == before
    target.stop()
    target = start_target("-S", state.directory)
    command = [sys.executable, ROOT / "scripts/rpc.py", "-s", target.socket_path, "load_config"]
    subprocess.run(command, input=state.path.read_bytes(), check=True)
    assert saved(target) == before


def test_a_host_finds_its_disk_again(state, attach, tmp_path):
    target = state.start()
    export = target.export(add_ram_disk(target), add_disk(target, "aio", tmp_path))
    before = attach(export)
    identities = [before.namespace(nsid) for nsid in (1, 2)]
    state.crash()
    after = attach(export)
    assert [after.namespace(nsid) for nsid in (1, 2)] == identities
    check_io(after.io_queue(), nsid=2)


def changes(generator, names):
    """An endless stream of (method, params), which may go on from any state."""
    while True:
        name = f"D{next(names)}"
        nqn = f"{NQN}-{name}"
        yield "bdev_null_create", {"name": name, "num_blocks": 64, "block_size": 512}
        yield "nvmf_create_subsystem", {"nqn": nqn}
        yield "nvmf_subsystem_add_ns", {"nqn": nqn, "namespace": {"bdev_name": name}}
        yield "nvmf_subsystem_add_host", {"nqn": nqn, "host": OTHER_HOST}
        if generator.random() < 0.8:
            yield "nvmf_delete_subsystem", {"nqn": nqn}
            yield "bdev_null_delete", {"name": name}


def anonymous(document):
    """Without the identifiers that a call makes up."""
    drop = {"uuid", "nguid"}
    text = json.dumps(document)
    return json.loads(text, object_hook=lambda item: {k: item[k] for k in item.keys() - drop})


def test_kill_at_random_moments(state, start_target):
    generator = random.Random(1)
    names = itertools.count()
    state.start()
    for _ in range(6):
        before = saved(state.target)
        pending = None
        killer = threading.Timer(generator.uniform(0, 0.08), state.target.process.kill)
        killer.start()
        try:
            for pending in changes(generator, names):
                state.rpc(pending[0], **pending[1])
                before = saved(state.target)
        except ConnectionError:
            killer.join()
        after = saved(state.crash())
        if after == before:
            continue
        # Then the last call, which may have had no reply, is there, and is whole.
        reference = start_target("-c", write(state.directory, json.dumps(before)))
        reference.rpc(pending[0], **pending[1])
        assert anonymous(after) == anonymous(saved(reference))
        assert len(set(call_set(after)) - set(call_set(before))) <= 1
        reference.stop()


@pytest.mark.sanitize
def test_half_of_a_waiting_call_is_never_saved(state):
    lun = {"name": f"{iscsi.NODE_BASE}:disk1", "bdev_name": "Missing", "lun_id": 7}
    state.path.write_text(as_json(iscsi=[call("iscsi_target_node_add_lun", **lun)]))
    target = state.start()
    latencies = {"avg_read_latency": 0, "p99_read_latency": 0}
    latencies |= {"avg_write_latency": HOUR_US, "p99_write_latency": HOUR_US}
    target.rpc("bdev_delay_create", base_bdev_name=add_ram_disk(target), name="Slow", **latencies)
    node = iscsi.export(target, "Slow")
    with iscsi.Initiator(node) as session, socket.socket(socket.AF_UNIX) as client:
        session.login().ready(0)
        session.submit(write_cdb(0, 1), bytes(512), lun=0)
        session.ready(0)
        client.connect(target.socket_path)
        client.sendall(json.dumps(call("iscsi_delete_target_node", name=node.name)).encode())
        wait_until(lambda: "no longer has access" in target.log())
        state.add_null("Meanwhile")
        assert state.crash().rpc("iscsi_get_target_nodes") == []
        assert state.kept() == []


def test_a_large_journal_is_folded(state):
    state.start()
    state.add_null("Disk")
    state.rpc("iscsi_create_initiator_group", tag=1, initiators=["ANY"], netmasks=["ANY"])
    # Each call rewrites the whole group.
    for index in range(60):
        name = f"iqn.2016-06.io.keelway:{index}-{'x' * 180}"
        state.rpc("iscsi_initiator_group_add_initiators", tag=1, initiators=[name])
    assert "Disk" in state.path.read_text()
    before = saved(state.target)
    assert saved(state.crash()) == before


def test_a_thousand_subsystems(state):
    """With -s, it prints the times that docs/state.md gives."""
    target = state.start()
    address = Export(NQN, "127.0.0.1", free_port()).listen_address
    target.rpc("nvmf_create_transport", trtype="TCP")
    began = time.monotonic()
    with socket.socket(socket.AF_UNIX) as client, client.makefile("rb") as replies:
        client.connect(target.socket_path)
        for index in range(1000):
            nqn = f"{NQN}-{index}"
            calls = [
                null_disk(f"D{index}"),
                call("nvmf_create_subsystem", nqn=nqn),
                call("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": f"D{index}"}),
                call("nvmf_subsystem_add_listener", nqn=nqn, listen_address=address),
            ]
            client.sendall("".join(json.dumps(each | {"id": 1}) for each in calls).encode())
            assert all("result" in json.loads(replies.readline()) for _ in calls)
    built = time.monotonic()
    before = saved(target)
    killed = time.monotonic()
    state.crash()
    print(f"build: {built - began:.2f} s, restore: {time.monotonic() - killed:.2f} s")
    assert len(state.rpc("nvmf_get_subsystems")) == 1001
    assert saved(state.target) == before


def test_listeners_wait_for_disks(state, closing):
    export = Export(NQN, "127.0.0.1", free_port())
    slow = closing(socket.create_server(("127.0.0.1", 0)))
    remote = Export(NQN, *slow.getsockname()).listen_address
    nvmf = [
        call("nvmf_create_transport", trtype="TCP"),
        call("nvmf_create_subsystem", nqn=NQN),
        call("nvmf_subsystem_add_listener", nqn=NQN, listen_address=export.listen_address),
    ]
    bdev = [call("bdev_nvme_attach_controller", name="Far", subnqn=NQN, **remote)]
    state.path.write_text(as_json(nvmf=nvmf, bdev=bdev))
    target = Target("--state", state.path)
    try:
        slow.settimeout(30)
        with slow.accept()[0], slow, pytest.raises(ConnectionRefusedError):
            socket.create_connection((export.address, export.port))
        target.wait_ready()
        socket.create_connection((export.address, export.port)).close()
    finally:
        target.close()


@pytest.fixture
def crashed(state):
    """A is in the file, and B, C and D are lines 2 to 4 of the journal."""
    state.start()
    state.add_null("A")
    state.restart()
    for name in "BCD":
        state.add_null(name)
    state.target.kill()
    return state


@pytest.mark.sanitize
@pytest.mark.parametrize("hole", [(-20, None), (-2, None), (-60, -30)])
def test_a_torn_last_line_is_left_out(crashed, hole):
    text = bytearray(crashed.journal.read_bytes().rstrip(b"\0"))
    text[slice(*hole)] = bytes(len(text[slice(*hole)]))
    crashed.journal.write_bytes(text + bytes(100))
    assert list(disks(crashed.start())) == ["A", "B", "C"]
    assert f"{crashed.journal}: line 4 is cut short" in crashed.target.log()


@pytest.mark.sanitize
@pytest.mark.parametrize(("between", "end"), [(b"\n", b""), (b"\n", bytes(9)), (b" \r\n\n", b"\n")])
def test_a_whole_line_counts_however_it_ends(crashed, between, end):
    lines = crashed.journal.read_bytes().rstrip(b"\0").splitlines()
    crashed.journal.write_bytes(between.join(lines) + end)
    assert list(disks(crashed.start())) == list("ABCD")
    assert "cut short" not in crashed.target.log()


@pytest.mark.sanitize
def test_a_damaged_journal_stops_the_start(crashed):
    text = crashed.journal.read_bytes()
    lines = text.splitlines(keepends=True)
    cases = [
        (1, text.replace(b"file_bytes", b"file_bites")),
        (1, b""),
        (2, text.replace(b'"B"', b'"X"')),
        (3, text.replace(b'"C"', bytes(3))),
        (3, b"".join(lines[:2] + lines[3:])),
        (4, text.replace(b'"D"', b'"X"')),
    ]
    for line, damaged in cases:
        crashed.journal.write_bytes(damaged)
        assert f"{crashed.journal}: line {line}: the line is damaged" in crashed.refusal()


@pytest.mark.sanitize
def test_a_damaged_file_stops_the_start(state):
    state.start()
    state.target.export(state.add_null("A"), nqn=NQN)
    state.target.stop()
    text = state.path.read_text()
    for old, new in [
        ('"name": "A"', '"name" "A"'),
        ('"name": "A"', '"name": "\0"'),
        ('"keelway_state_version": 1', '"keelway_state_version": 2'),
    ]:
        state.path.write_text(text.replace(old, new))
        assert f"{state.path}: line {line_of(text, old)}," in state.refusal()
    assert "only version 1" in refusal(state.directory, state.path)
    for old, new, method in [
        ("num_blocks", "num_blicks", "bdev_null_create"),
        ("nvmf_create_subsystem", "nvmf_create_subsistem", "nvmf_create_subsystem"),
        ('"min_cntlid": 1', '"min_cntlid": 65520', "nvmf_create_subsystem"),
    ]:
        state.path.write_text(text.replace(old, new))
        assert f"{state.path}: line {line_of(text, method) - 1}:" in state.refusal()
    state.path.write_text(as_json(iscsi=[call("iscsy_set_options", require_chap=True)]))
    assert "iscsy_set_options" in state.refusal()
    for other in ("", "{}", text[: len(text) // 2], "[Malloc]\nNumberOfLuns 1\n"):
        state.path.write_text(other)
        assert f"{state.path}: line " in state.refusal()


def test_a_crash_between_the_two_renames(crashed):
    old_journal = crashed.journal.read_bytes()
    crashed.start().kill()
    crashed.journal.rename(f"{crashed.journal}.next")
    crashed.journal.write_bytes(old_journal)
    assert list(disks(crashed.start())) == list("ABCD")
    crashed.add_null("E")
    assert list(disks(crashed.crash())) == list("ABCDE")


def test_a_crash_before_the_renames(crashed):
    before = crashed.files()
    crashed.start().kill()
    for path, content in before.items():
        path.rename(f"{path}.next")
        path.write_bytes(content)
    assert list(disks(crashed.start())) == list("ABCD")


def test_edits_while_stopped(crashed):
    text = crashed.path.read_text()
    crashed.path.write_text(text.replace('"A"', '"Z"'))
    assert "has been edited or damaged since" in crashed.refusal()
    crashed.path.unlink()
    assert "has been removed since" in crashed.refusal()

    crashed.path.write_text(text)
    crashed.start().kill()
    crashed.path.write_text(crashed.path.read_text().replace('"A"', '"Z"'))
    assert list(disks(crashed.start())) == list("ZBCD")
    crashed.target.stop()
    crashed.path.write_text(text)
    assert list(disks(crashed.start())) == ["A"]


def test_files_removed_while_running_are_written_again(state):
    state.start()
    for path in (state.journal, state.path):
        path.unlink()
        state.add_null(path.name)
    assert list(disks(state.crash())) == [state.journal.name, state.path.name]


def test_files_overwritten_while_running_are_written_again(state):
    state.start()
    for path in (state.journal, state.path):
        path.write_text("")
        state.add_null(path.name)
        assert path.name in disks(state.crash())


def test_a_journal_removed_during_a_call_is_written_again(state, closing):
    state.start()
    slow = closing(socket.create_server(("127.0.0.1", 0)))
    slow.settimeout(30)
    remote = Export(NQN, *slow.getsockname()).listen_address
    attach = call("bdev_nvme_attach_controller", name="Far", subnqn=NQN, **remote) | {"id": 1}
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(state.target.socket_path)
        client.sendall(json.dumps(attach).encode())
        with slow.accept()[0], slow:
            state.journal.unlink()
        assert client.recv(1)
    assert state.journal.exists()


def test_version_1_opens(state):
    shutil.copytree(SAMPLE, state.directory, dirs_exist_ok=True)
    target = state.start()
    assert disks(target) == {"Ram": (2048, 512), "Later": (64, 512)}
    assert state.kept() == ["bdev_aio_create", "nvmf_subsystem_add_ns"]
    (namespace,) = target.rpc("nvmf_get_subsystems", nqn=NQN)[0]["namespaces"]
    assert (namespace["nsid"], namespace["uuid"]) == (2, "11111111-2222-4333-8444-555555555555")


def test_uuids_that_are_derived_at_each_start_never_change(target, tmp_path):
    def uuid_of(name):
        return target.rpc("bdev_get_bdevs", name=name)[0]["uuid"]

    add_ram_disk(target, "Base", uuid="11111111-2222-4333-8444-555555555555")
    target.rpc("bdev_error_create", base_name="Base")
    latencies = {f"{a}_{b}_latency": 0 for a in ("avg", "p99") for b in ("read", "write")}
    target.rpc("bdev_delay_create", base_bdev_name="EE_Base", name="Slow", **latencies)
    assert uuid_of("EE_Base") == "29ccbb2c-a635-52c1-b1f6-3691c381ea05"
    assert uuid_of("Slow") == "fd82e0da-eb23-5d3a-96c7-34a2908d5b63"

    path = write(tmp_path, bytes(512)).resolve()
    target.rpc("bdev_aio_create", name="File", filename=path, block_size=512)
    machine = read(Path("/etc/machine-id")) or read(Path("/var/lib/dbus/machine-id"))
    files = uuid.uuid5(uuid.UUID("6b1e0c52-93d4-4f7a-b835-2ec9710ad648"), "file")
    assert uuid_of("File") == str(uuid.uuid5(files, f"{machine or socket.gethostname()}:{path}"))


def test_links_and_the_lock(state, tmp_path):
    real = tmp_path / "real.json"
    state.path.symlink_to(real)
    assert "symbolic link to nothing" in state.refusal()
    real.write_text(as_json(bdev=[null_disk("A")]))
    bystander = write(tmp_path, "precious")
    Path(f"{real}.next").symlink_to(bystander)
    state.start()
    state.add_null("B")
    assert "in use by another target" in state.refusal(real)
    state.target.stop()
    assert state.path.is_symlink()
    assert '"B"' in real.read_text()
    assert bystander.read_text() == "precious"
    assert "not a regular file" in state.refusal(tmp_path)
    assert "cannot find the directory" in state.refusal(tmp_path / "absent/state.json")


def test_a_configuration_file_only_seeds(state, tmp_path):
    seed = write(tmp_path, "[Null]\nDev Seed 1\n")
    state.start("-c", seed)
    state.crash()
    state.rpc("bdev_null_delete", name="Seed")
    assert disks(state.crash("-c", seed)) == {}
    assert f"Ignoring {seed}" in state.target.log()


def test_a_seed_that_fails_starts_no_file(state, tmp_path):
    seed = write(tmp_path, as_json(bdev=[null_disk("A"), null_disk("A")]))
    assert "is taken" in refusal(tmp_path, seed, "--state", state.path)
    assert not state.path.exists()


@pytest.mark.sanitize
def test_waiting_for_rpc_loses_nothing(crashed):
    crashed.start("--wait-for-rpc")
    crashed.rpc("nvmf_set_max_subsystems", max_subsystems=7)
    crashed.crash("--wait-for-rpc")
    crashed.rpc("nvmf_set_crdt", crdt1=3)
    crashed.restart("--wait-for-rpc")
    crashed.rpc("framework_start_init")
    before = saved(crashed.target)
    assert list(disks(crashed.target)) == list("ABCD")
    assert call("nvmf_set_max_subsystems", max_subsystems=7) in before["subsystems"][2]["config"]
    assert saved(crashed.crash()) == before


def test_a_saved_configuration_seeds_while_waiting_for_rpc(state, tmp_path):
    bdev = [null_disk("A"), call("bdev_wait_for_examine")]
    seed = write(tmp_path, as_json(bdev=bdev, nvmf=[call("nvmf_create_subsystem", nqn=NQN)]))
    state.start("-c", seed, "--wait-for-rpc")
    state.rpc("framework_start_init")
    before = saved(state.target)
    assert saved(state.crash()) == before


def test_an_auth_file_is_read_again_while_waiting_for_rpc(state, tmp_path):
    auth_file = write(tmp_path, '[AuthGroup1]\nAuth "user" "a-long-secret"\n')
    for finishes in (False, False, True):
        state.start("--wait-for-rpc")
        state.rpc("iscsi_set_options", auth_file=auth_file)
        if finishes:
            state.rpc("framework_start_init")
        state.target.kill()
    assert [group["tag"] for group in state.start().rpc("iscsi_get_auth_groups")] == [1]


def test_a_file_may_outgrow_the_limit_of_a_configuration(state):
    state.path.write_text(as_json(bdev=[null_disk("A")]) + "\n" * (64 << 20))
    assert list(disks(state.start())) == ["A"]


def test_a_full_disk_changes_nothing(state):
    mount = f'mount -t tmpfs -o size=1m none {state.directory} && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*launcher, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user may not mount a tmpfs in a namespace")
    target = state.start(launcher=launcher)
    inside = Path(f"/proc/{target.pid}/root{state.directory}")
    state.add_null("First")
    with pytest.raises(OSError, match="No space left"):
        (inside / "filler").write_bytes(bytes(1 << 20))
    state.rpc("iscsi_create_initiator_group", tag=1, initiators=["ANY"], netmasks=["ANY"])

    def add_initiators():
        for index in range(60):
            before[:] = [saved(target)]
            name = f"iqn.2016-06.io.keelway:{index}-{'x' * 180}"
            state.rpc("iscsi_initiator_group_add_initiators", tag=1, initiators=[name])

    before = []
    with pytest.raises(RpcError, match="nothing was changed") as caught:
        add_initiators()
    assert caught.value.code == -errno.ENOSPC
    assert state.error("bdev_null_delete", name="First").code == -errno.ENOSPC
    assert [saved(target)] == before
    assert list(disks(target)) == ["First"]

    (inside / "filler").unlink()
    state.add_null("Second")
    expected = saved(target)
    for path in (state.path, state.journal):
        shutil.copy(inside / path.name, path)
    assert saved(state.crash()) == expected


@pytest.mark.sanitize
def test_a_write_that_fails_after_the_change(state):
    # The limit would apply to a log in a file too.
    target = state.start(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    state.add_null("A")
    limits = resource.prlimit(target.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(target.pid, resource.RLIMIT_FSIZE, (10, limits[1]))
    error = state.error("bdev_null_create", name="B", num_blocks=64, block_size=512)
    assert error.code == -errno.EIO
    assert "is in effect, but is not saved" in error.message
    assert "nothing was changed" in state.error("bdev_null_delete", name="A").message
    assert list(disks(target)) == ["A", "B"]
    resource.prlimit(target.pid, resource.RLIMIT_FSIZE, limits)
    state.add_null("C")
    assert list(disks(state.crash())) == ["A", "B", "C"]


def test_a_full_disk_does_not_stop_the_start(crashed):
    before = crashed.files()
    silent = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    target = crashed.start(launcher=["prlimit", "--fsize=10"], **silent)
    assert list(disks(target)) == list("ABCD")
    assert "nothing was changed" in crashed.error("bdev_null_delete", name="A").message
    assert target.stop() == 0
    assert crashed.files() == before


@pytest.mark.sanitize
def test_a_successor_goes_on_with_the_file(state):
    shutil.copytree(SAMPLE, state.directory, dirs_exist_ok=True)
    target = state.start()
    kept = state.rpc("state_get_kept_calls")
    for name in "XY":
        state.add_null(name)
        before = call_set(saved(target))
        target.upgrade()
        assert state.rpc("state_get_kept_calls") == kept
        assert call_set(saved(target)) == before
        assert "in use by another target" in state.refusal()
    state.add_null("Z")
    assert list(disks(state.crash())) == ["Ram", "Later", "X", "Y", "Z"]
    assert len(state.kept()) == len(kept)


def test_a_successor_must_have_the_same_file(state, tmp_path):
    target = state.start()
    state.add_null("A")
    before = state.files()
    for count, more in enumerate([[], ["--state", tmp_path / "other.json"]], 1):
        command = [BUILD / "app/nvmf_tgt", "-r", target.socket_path, "--takeover", *more]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
        assert result.returncode == 1
        assert f"keeps its state in {state.path}" in result.stderr
        wait_until(lambda count=count: target.log().count("Carrying on") == count)
    assert state.files() == before
    assert not (tmp_path / "other.json").exists()
    state.add_null("B")


def test_a_successor_starts_a_file(state, target):
    add_ram_disk(target, "A")
    state.path.write_text("precious")
    assert target.start_successor("--state", state.path).wait(60) == 1
    assert state.path.read_text() == "precious"
    wait_until(lambda: "Carrying on" in target.log())
    state.path.unlink()
    target.upgrade("--state", state.path)
    before = saved(target)
    target.kill()
    assert saved(state.start()) == before
