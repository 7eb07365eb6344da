"""`keelway doctor`. Each verdict on a host is compared with what that host gets."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from fake_pci import POOL, FakeSystem
from harness import Export, ana, dhchap, nvme, tls
from harness.nvme_pdu import ClosedError
from harness.nvme_tcp import HOST_NQN, CommandError, Controller
from harness.nvmf import OTHER_NQN, add_namespace, add_ram_disk, allow_only, unlisten
from harness.ports import free_port
from harness.tool import keelway, keelway_json
from keelway import doctor_machine, tool
from keelway.daemon import Process
from keelway.doctor_machine import Usage

pytest_plugins = ["harness.nvmf_fixtures"]

DRIVE = "0000:17:00.0"


@pytest.fixture
def system(tmp_path):
    system = FakeSystem(tmp_path / "root")
    system.put("etc/nvme/hostnqn", HOST_NQN)
    system.interfaces = lambda: {"192.0.2.1": "eth0"}
    return system


@pytest.fixture
def doctor(target, system, capsys):
    """Returns the findings that are not ok, by their status and check."""

    def run(nqn):
        words = ["doctor", "-s", target.socket_path, "--json", "--host", HOST_NQN]
        status = tool.main([*words, "--subsystem", nqn], system)
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert status == any(each["status"] == "problem" for each in findings)
        return {f"{f['status']} {f['check']}": f for f in findings if f["status"] != "ok"}

    return run


def can_read(export, key=None):
    with contextlib.ExitStack() as stack:
        try:
            controller = stack.enter_context(Controller(export, enable=not key))
            if key:
                dhchap.Host(HOST_NQN, export.nqn, key).run(controller.admin)
                controller.enable()
                return bool(controller.namespaces())
            return bool(controller.io_queue().run(nvme.read(0, 512)).data)
        except (CommandError, ClosedError, ConnectionError, dhchap.RefusedError):
            return False


def check_remedy(doctor, export, check, **blanks):
    """The host fails, for the one reason given, and succeeds after the suggested command."""
    assert not can_read(export)
    findings = doctor(export.nqn)
    assert list(findings) == [f"problem {check}"]
    command = findings[f"problem {check}"]["command"]
    for blank, value in blanks.items():
        command = command.replace(blank, value)
    # An installed keelway-rpc may be of another release.
    command = command.replace("keelway-rpc ", f"{tool.__file__}/../../rpc.py ")
    program, _, words = command.partition(" ")
    subprocess.run(f"{sys.executable} {os.path.normpath(program)} {words}", shell=True, check=True)
    assert not doctor(export.nqn) and can_read(export)


def test_a_wrong_name(doctor, disk):
    assert not doctor(disk.nqn) and can_read(disk)
    for name in (disk.nqn.upper(), disk.nqn[:-1], "cnode1", "nqn.2016-06.io.spdk:archive"):
        assert not can_read(dataclasses.replace(disk, nqn=name))
        remedy = doctor(name)["problem subsystem"]["remedy"]
        assert (disk.nqn in remedy) != name.endswith("archive")


def test_no_listener(doctor, target, disk):
    unlisten(target, disk)
    check_remedy(doctor, disk, "listener", **{"ADDRESS -s 4420": f"127.0.0.1 -s {disk.port}"})


def test_loopback_is_no_use_to_another_machine(doctor, system, disk, attach):
    system.put("etc/nvme/hostnqn", "nqn.2016-06.io.keelway:this-machine")
    assert "loopback" in doctor(disk.nqn)["problem listener"]["message"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", disk.port))
    attach(disk)
    assert not doctor(disk.nqn)


def test_a_host_that_is_not_allowed(doctor, target, disk):
    allow_only(target, disk, HOST_NQN + "x")
    assert f"though {HOST_NQN}x is" in doctor(disk.nqn)["problem access"]["message"]
    check_remedy(doctor, disk, "access")


def test_no_namespace_and_a_hidden_one(doctor, target):
    export = target.export()
    check_remedy(doctor, export, "namespaces", DISK=add_ram_disk(target))
    target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
    add_namespace(target, export, "Malloc0", no_auto_visible=True)
    check_remedy(doctor, export, "namespaces")


def test_ana(doctor, target):
    ana.create(target, OTHER_NQN, {"bdev_name": add_ram_disk(target), "anagrpid": 3})
    path, spare = (ana.add_path(target, Export(OTHER_NQN, "127.0.0.1", free_port())) for _ in "ab")
    ana.set_state(target, path, "inaccessible", anagrpid=3)
    assert list(doctor(OTHER_NQN)) == ["note ana"] and can_read(spare)
    unlisten(target, spare)
    check_remedy(doctor, path, "ana")


def test_no_controller_id_is_left(doctor, target, disk, attach):
    ana.create(target, OTHER_NQN, add_ram_disk(target, "Other"), max_cntlid=1)
    path = ana.add_path(target, dataclasses.replace(disk, nqn=OTHER_NQN))
    attach(path, hostnqn=HOST_NQN + "x")
    assert list(doctor(OTHER_NQN)) == ["problem controllers"] and not can_read(path)


@pytest.mark.parametrize("lost", ["dhchap_key", "dhchap_ctrlr_key"])
def test_authentication(doctor, target, disk, tmp_path, lost):
    key = dhchap.Key()
    names = dhchap.key_params(target, tmp_path, key, dhchap.Key())
    target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, **names)
    assert list(doctor(disk.nqn)) == ["note authentication"]
    assert not can_read(disk) and can_read(disk, key)
    target.rpc("keyring_file_remove_key", name=names[lost])
    assert ("problem authentication" in doctor(disk.nqn)) != can_read(disk, key)
    assert names[lost] in str(doctor(disk.nqn))


def test_tls(doctor, target, disk, tmp_path):
    def can_read_securely():
        with tls.tunnel(disk, key.derive(HOST_NQN, disk.nqn), tmp_path) as plain:
            return can_read(plain)

    key = tls.Key()
    target.rpc("keyring_file_add_key", name="psk", path=key.write(tmp_path / "psk"))
    tls.secure(target, disk, HOST_NQN, None)
    assert list(doctor(disk.nqn)) == ["problem tls"] and not can_read_securely()
    target.rpc("nvmf_subsystem_remove_host", nqn=disk.nqn, host=HOST_NQN)
    target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, psk="psk")
    assert list(doctor(disk.nqn)) == ["note tls"] and can_read_securely() and not can_read(disk)
    target.rpc("keyring_file_remove_key", name="psk")
    assert list(doctor(disk.nqn)) == ["problem tls"] and not can_read_securely()


def test_without_a_daemon(tmp_path):
    absent = SimpleNamespace(socket_path=str(tmp_path / "none"))
    checks = [each["check"] for each in keelway_json(absent, "doctor")["findings"]]
    assert list(dict.fromkeys(checks)) == [
        "daemon",
        "hugepages",
        "iommu",
        "memlock",
        "rdma",
        "numa",
    ]
    for command in ("ls", "top"):
        assert "Is nvmf_tgt running" in keelway(absent, command, status=1).stderr


def test_a_daemon_that_has_yet_to_start(start_target):
    shown = keelway(start_target("--wait-for-rpc"), "doctor").stdout
    assert "WARNING  daemon" in shown and "hugepages" in shown


def test_the_limit_is_the_daemons_own(start_target):
    launcher = ["setpriv", "--bounding-set=-ipc_lock"] * (os.geteuid() == 0)
    target = start_target(launcher=[*launcher, "prlimit", "--memlock=61440"])
    assert "memlock: the daemon's limit is 60 KiB" in keelway(target, "doctor").stdout


def alarms(system, **usage):
    process = Process(system.proc / "self")
    usage = Usage(process, [{"numa_id": 0}], **usage)
    findings = doctor_machine.examine(system, usage)
    return {f"{f.status} {f.check}": f for f in findings if f.status in ("warning", "problem")}


def test_only_what_the_configuration_needs_raises_an_alarm(system):
    system.put(POOL, "0")
    system.put("proc/self/limits", "Max locked memory   8388608   8388608   bytes")
    system.put("sys/devices/system/node/node0/cpulist", "0-7")
    system.put("sys/devices/system/node/node1/cpulist", "8-15")
    system.add_device(DRIVE, 10, "vfio-pci")
    port = "sys/class/infiniband/mlx5_0/ports/1"
    system.put(f"{port}/state", "1: DOWN")
    system.put(f"{port}/gid_attrs/ndevs/0", "eth0")
    system.put("sys/class/net/eth0/mtu", "1500")
    assert not alarms(system)

    found = alarms(system, pcie=[DRIVE])
    assert list(found) == ["warning memlock", "warning numa"]
    assert "LimitMEMLOCK=infinity" in found["warning memlock"].remedy
    assert "[8-15]" in found["warning numa"].remedy

    system.put("proc/self/limits", "Max locked memory   unlimited   unlimited   bytes")
    rdma = {"rdma": True, "listeners": [{"transport": "rdma", "address": "192.0.2.1"}]}
    assert alarms(system, **rdma)["problem rdma"].message == "mlx5_0 port 1 is down"
    system.put(f"{port}/state", "4: ACTIVE")
    found = alarms(system, **rdma)
    assert found["problem rdma"].command == "modprobe rdma_ucm"
    assert found["warning rdma"].command == "ip link set eth0 mtu 4200"

    system.put("sys/class/net/eth0/device/numa_node", "1")
    tcp = [{"transport": "tcp", "address": "192.0.2.1"}]
    assert "eth0 is on node 1" in alarms(system, listeners=tcp)["warning numa"].message
    system.put(f"sys/bus/pci/devices/{DRIVE}/iommu_group/name", "vfio-noiommu")
    assert "intel_iommu=on" in alarms(system)["problem iommu"].remedy
