"""`keelway export` and `unexport`. test/vm/test_tool_export_guest.py has Linux's host."""

import ctypes
import errno
import os
import shlex
import shutil
import socket
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import Export, iscsi, nvme
from harness.nvme import Status
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import MIB, OTHER_HOST, OTHER_NQN, add_namespace, add_ram_disk, check_io
from harness.ports import free_port
from harness.tool import keelway, keelway_json
from keelway import client, export_path, tool
from keelway.daemon import Daemon
from keelway.system import System

pytest_plugins = ["harness.nvmf_fixtures"]

DATA = os.urandom(MIB)
NOBODY = 65534


@pytest.fixture
def image(tmp_path):
    path = tmp_path / "my 'disk' $(id).img"
    path.write_bytes(DATA)
    return path


def flags_of(line):
    """As a shell would pass them."""
    shown = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True)
    program, action, *words = shown.splitlines()
    assert (program, action) == ("nvme", "connect")
    return dict(zip(words[::2], words[1::2], strict=True))


def export(target, path, *words, port=None, **options):
    done = keelway(target, "export", path, "-p", port or free_port(), *words, **options)
    flags = flags_of(done.stdout.splitlines()[0])
    return Export(flags["-n"], flags["-a"], int(flags["-s"]))


def refusal(target, *words):
    before = configuration(target)
    message = keelway(target, *words, status=1).stderr
    assert configuration(target) == before
    return message


def configuration(target):
    calls = [*target.rpc("framework_get_config", name="nvmf"), *target.rpc("bdev_get_bdevs")]
    return [each for each in calls if each.get("method") != "nvmf_create_transport"]


def test_from_a_file_to_a_host_and_back(target, image, attach):
    empty = configuration(target)
    served = export(target, image.name, cwd=image.parent)
    assert served.address == "127.0.0.1"
    assert image.read_bytes() == DATA
    controller = attach(served)
    queue = controller.io_queue()
    assert queue.run(nvme.read(1, 4096)).data == DATA[512:4608]
    written = check_io(queue)

    assert f"{HOST_NQN} is connected from 127.0.0.1" in refusal(target, "unexport", image)
    keelway(target, "unexport", served.nqn, "--force")
    assert configuration(target) == empty
    assert image.read_bytes() == written + DATA[len(written) :]
    assert "is not exported" in refusal(target, "unexport", image)


def test_identity_outlasts_the_daemon_and_tells_files_apart(start_target, image):
    twin = image.parent / "other" / image.name
    twin.parent.mkdir()
    shutil.copy(image, twin)
    first, second = start_target(), start_target()

    def identity(target, path):
        made = keelway_json(target, "export", path, "-p", free_port())
        return made["nqn"], made["disk"]["uuid"]

    known = identity(first, image)
    assert not set(known) & set(identity(first, twin))
    first.stop()
    assert identity(second, image) == known


def test_a_second_export_changes_nothing(target, image):
    port = export(target, image).port
    before = configuration(target)
    os.link(image, image.parent / "hard")
    again = keelway(target, "export", image.parent / "hard", "-p", port)
    assert "already exported" in again.stderr and "nvme connect" in again.stdout
    assert configuration(target) == before
    message = refusal(target, "export", image, "-p", port, "-r", "--host", HOST_NQN)
    assert "is writable and admits any host" in message


def test_a_file_that_was_renamed_or_replaced(target, image):
    port = export(target, image).port
    moved = image.rename(image.parent / "moved")
    assert "under an earlier name" in refusal(target, "export", moved, "-p", port)
    image.write_bytes(DATA)
    assert "was replaced" in refusal(target, "export", image, "-p", port)
    keelway(target, "unexport", image)
    export(target, moved, port=port)


def test_a_loopback_export_is_not_served_on_another_exports_address(target, image, attach):
    other = target.export(add_ram_disk(target), address="127.0.0.2")
    served = export(target, image, port=other.port)
    with pytest.raises(CommandError):
        attach(Export(served.nqn, other.address, other.port))
    assert attach(served).namespaces() == [1]


def test_options_reach_the_host(target, image, attach):
    nqn, host = "nqn.2016-06.io.keelway:it's a `name`", "nqn.2016-06.io.keelway:a $HOME;"
    port = free_port()
    words = ["--nqn", nqn, "--host", host, "-r", "--block-size", 4096, "-p", port]
    flags = flags_of(keelway(target, "export", image, *words).stdout)
    assert (flags["-n"], flags["--hostnqn"]) == (nqn, host)
    served = Export(nqn, "127.0.0.1", port)
    with pytest.raises(CommandError):
        attach(served, hostnqn=OTHER_HOST)
    queue = attach(served, hostnqn=host).io_queue()
    assert queue.run(nvme.read(1, 4096, block_size=4096)).data == DATA[4096:8192]
    assert queue.execute(nvme.write(0, bytes(4096), block_size=4096)).status != Status.SUCCESS
    assert image.read_bytes() == DATA


def test_a_refusal_at_any_step_leaves_nothing(target, image, tmp_path):
    taken = target.export(add_ram_disk(target))
    (tmp_path / "odd").write_bytes(bytes(1000))
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        for words, cause in [
            ([image, "-a", "192.0.2.1"], "--allow-any-host"),
            ([tmp_path / "none"], "truncate -s"),
            ([tmp_path], "neither a regular file"),
            ([tmp_path / "odd"], "another --block-size"),
            ([image, "--nqn", taken.nqn], "already exists"),
            ([image, "--host", "alice"], "'alice' is not an NQN"),
            ([image], "in use\nkeelway: Choose another with --port"),
            ([tmp_path / "a\nb"], "a?b: the name has a line break"),
        ]:
            assert cause in refusal(target, "export", *words, "-p", port)
    assert image.read_bytes() == DATA


@pytest.mark.parametrize("method", ["bdev_uring_create", "nvmf_subsystem_add_listener"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, client.ClosedError])
def test_a_step_whose_reply_is_lost_is_undone(target, image, monkeypatch, method, failure):
    def call(self, name, params):
        result = client.Client.call(self, name, params)
        if name == method:
            raise failure
        return result

    monkeypatch.setattr(Daemon, "call", call)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    before = configuration(target)
    assert tool.main(["-s", target.socket_path, "export", str(image), "-p", str(free_port())]) != 0
    assert configuration(target) == before


def test_undoing_spares_a_subsystem_that_had_the_name(target, image, monkeypatch):
    def call(self, name, params):
        if name == "nvmf_create_subsystem":
            raise KeyboardInterrupt
        return client.Client.call(self, name, params)

    taken = target.export(add_ram_disk(target))
    monkeypatch.setattr(Daemon, "call", call)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    before = configuration(target)
    words = ["export", str(image), "-p", str(free_port()), "--nqn", taken.nqn]
    assert tool.main(["-s", target.socket_path, *words]) != 0
    assert configuration(target) == before


def test_what_others_made_is_left_alone(target, image, tmp_path, attach):
    target.rpc("bdev_aio_create", name="Mine", filename=image, block_size=512)
    by_hand = target.export("Mine")
    assert f"the disk Mine, in {by_hand.nqn}" in refusal(target, "export", image)
    assert "did not make" in refusal(target, "unexport", image, "--force")
    assert "no disk from" in refusal(target, "unexport", by_hand.nqn, "--force")

    other = tmp_path / "other.img"
    other.write_bytes(DATA)
    served = export(target, other)
    add_namespace(target, served, add_ram_disk(target))
    other.unlink()
    assert "subsystem stays" in keelway(target, "unexport", other).stderr
    assert attach(served).namespaces() == [2]
    other.write_bytes(DATA)
    assert "left from an earlier export" in refusal(target, "export", other, "--nqn", OTHER_NQN)


def test_a_disk_that_was_moved_to_another_export_stays(target, image):
    made = keelway_json(target, "export", image, "-p", free_port())
    target.rpc("nvmf_subsystem_remove_ns", nqn=made["nqn"], nsid=1)
    assert "incomplete" in refusal(target, "export", image)
    iscsi.export(target, made["disk"]["name"])
    assert "also used by iqn." in refusal(target, "unexport", image, "--force")


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to start a daemon as another user")
def test_the_daemons_user_is_named(start_target, image):
    # The build may be in a folder that is closed to that user, and so is entered beforehand.
    program = start_target().process.args[0]
    launcher = ["env", "LD_LIBRARY_PATH=lib"]
    options = {"cwd": program.parents[1], "program": "app/nvmf_tgt", "launcher": launcher}
    target = start_target(user=NOBODY, **options)
    message = refusal(target, "export", image, "-p", free_port())
    assert "runs as the user nobody" in message
    assert shlex.join(["setfacl", "-m", "u:nobody:rw", str(image)]) in message


@pytest.mark.parametrize(
    "sandbox",
    [
        "mount -t tmpfs none {0}",
        "mount -t tmpfs none {0} && truncate -s 1M {0}/disk",
        "mount --bind -o ro {0} {0}",
    ],
)
def test_the_daemons_sandbox_is_named(start_target, sandbox):
    if subprocess.run(["unshare", "-rm", "true"]).returncode != 0:
        pytest.skip("no mount namespace can be made")
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "disk").write_bytes(DATA)
        script = sandbox.format(folder) + ' && exec "$@"'
        target = start_target(launcher=["unshare", "-rm", "sh", "-c", script, "-"])
        message = refusal(target, "export", f"{folder}/disk", "-p", free_port())
    assert f"BindPaths={folder}/disk" in message


def test_an_export_whose_file_went_missing(start_target, image, tmp_path, attach):
    state = ("--state", tmp_path / "state.json")
    target = start_target(*state)
    served = export(target, image)
    target.stop()
    away = image.rename(tmp_path / "away")
    target = start_target(*state)
    listing = keelway(target, "ls").stdout
    assert f"namespace 1 of {served.nqn}" in listing and f"'{image}' cannot be opened" in listing
    assert str(image) in keelway(target, "doctor", status=1).stdout
    assert "could not be opened" in refusal(target, "export", image)
    question = ["doctor", "--host", HOST_NQN, "--subsystem", served.nqn]
    with pytest.raises(ConnectionRefusedError):
        attach(served)
    assert "PROBLEM  missing: namespace 1" in keelway(target, *question, status=1).stdout

    away.rename(image)
    target.rpc("state_retry_kept_calls")
    assert attach(served).io_queue().run(nvme.read(0, 512)).data == DATA[:512]
    keelway(target, *question)

    target.stop()
    image.unlink()
    target = start_target(*state)
    keelway(target, "unexport", image)
    assert not any(keelway_json(target, "ls").values())


def test_what_others_made_and_is_missing_stays_too(start_target, image, tmp_path):
    state = ("--state", tmp_path / "state.json")
    target = start_target(*state)
    moved, added = (shutil.copy(image, tmp_path / name) for name in ("moved", "added"))
    served = export(target, image)
    target.rpc("bdev_aio_create", name="Added", filename=added, block_size=512)
    add_namespace(target, served, "Added")
    made = keelway_json(target, "export", moved, "-p", served.port)
    target.rpc("nvmf_subsystem_remove_ns", nqn=made["nqn"], nsid=1)
    target.export(made["disk"]["name"], nqn=OTHER_NQN)
    target.stop()
    os.unlink(moved)
    os.unlink(added)
    target = start_target(*state)
    kept = target.rpc("state_get_kept_calls")
    assert f"also used by namespace 1 of {OTHER_NQN}" in refusal(target, "unexport", moved)
    assert "subsystem stays" in keelway(target, "unexport", image).stderr
    assert target.rpc("state_get_kept_calls") == kept


def test_an_export_whose_port_was_taken_at_the_start(start_target, image, tmp_path):
    state = ("--state", tmp_path / "state.json")
    target = start_target(*state)
    port = export(target, image).port
    target.stop()
    with socket.create_server(("127.0.0.1", port)):
        message = refusal(start_target(*state), "export", image, "-p", port)
    assert "cannot listen" in message and "state_retry_kept_calls" in message


@pytest.mark.parametrize("method", ["nvmf_get_transports", "nvmf_subsystem_add_ns"])
def test_an_upgrade_in_the_middle_is_waited_for(
    start_target, image, monkeypatch, attach, capsys, method
):
    def call(self, name, params):
        if name == method and target.pid == first:
            target.upgrade()
        return client.Client.call(self, name, params)

    target = start_target("--state", image.parent / "state.json")
    first, port = target.pid, free_port()
    monkeypatch.setattr(Daemon, "call", call)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    words = ["export", str(image), "-p", str(port), "--nqn", OTHER_NQN]
    assert tool.main(["-s", target.socket_path, *words]) == 0 and target.pid != first
    assert attach(Export(OTHER_NQN, "127.0.0.1", port)).namespaces() == [1]
    assert "without --state" not in capsys.readouterr().err


def test_an_open_export_on_every_address(start_target, image, monkeypatch, capsys):
    if subprocess.run(["unshare", "-rn", "true"]).returncode != 0:
        pytest.skip("no network namespace can be made")
    target = start_target(launcher=["unshare", "-rn"])
    addresses = dict.fromkeys(["127.0.0.1", "2001:db8::1", "169.254.0.7", "192.0.2.1"], "eth0")
    monkeypatch.setattr(System, "interfaces", lambda _: addresses)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    words = ["export", str(image), "-a", "0.0.0.0", "--allow-any-host"]
    assert tool.main(["-s", target.socket_path, *words]) == 0
    assert flags_of(capsys.readouterr().out)["-a"] == "192.0.2.1"
    (subsystem,) = keelway_json(target, "ls")["nvmf"]
    assert subsystem["allow_any_host"] and subsystem["listeners"][0]["address"] == "0.0.0.0"


def forbid_io_uring():
    """As a container's seccomp profile does."""
    load, jump_if_equal, give, io_uring_setup = 0x20, 0x15, 0x06, 425
    steps = [(load, 0, 0, 0), (jump_if_equal, 0, 1, io_uring_setup)]
    steps += [(give, 0, 0, 0x50000 | errno.EPERM), (give, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    prctl = ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp, by_filter = 38, 22, 2
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(set_seccomp, ctypes.c_ulong(by_filter), program) == 0


def test_without_io_uring(start_target, image, attach):
    target = start_target(preexec_fn=forbid_io_uring)
    check_io(attach(export(target, image)).io_queue())
    assert keelway_json(target, "ls")["disks"][0]["type"] == "aio"
    keelway(target, "unexport", image, "--force")
    assert not configuration(target)


def test_a_device_is_not_named_after_what_a_host_wrote_on_it(tmp_path, monkeypatch):
    monkeypatch.setattr(export_path, "is_device", lambda _: True)
    system = System(tmp_path.resolve())
    device, links = system.dev / "vdb", system.dev / "disk/by-id"
    links.mkdir(parents=True)
    device.touch()
    (links / "lvm-pv-uuid-Xq3f0c").symlink_to(device)
    assert export_path.lasting(system, str(device)) == str(device)
    (links / "virtio-serial1").symlink_to(device)
    assert export_path.lasting(system, str(device)) == str(links / "virtio-serial1")


@pytest.mark.parametrize("wwid", ["eui.002538", "uuid.46c90c71", "nvme.1b36-6472-5145-00000002"])
def test_a_namespace_is_not_named_after_its_drive(tmp_path, monkeypatch, wwid):
    """After a reboot, udev may give the drive's name to another of its namespaces."""
    monkeypatch.setattr(export_path, "is_device", lambda _: True)
    system = System(tmp_path.resolve())
    device, links = system.dev / "nvme0n2", system.dev / "disk/by-id"
    links.mkdir(parents=True)
    device.touch()
    for name in ("Model_Serial", "Model_Serial_2", wwid):
        (links / f"nvme-{name}").symlink_to(device)
    assert export_path.lasting(system, str(device)) == str(links / f"nvme-{wwid}")
