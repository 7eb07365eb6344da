"""`keelway pci`, on a made-up machine. test/vm/test_pci_tool_guest.py has a real kernel."""

import json
import pwd
import subprocess

import pytest

from fake_pci import POOL, FakeSystem
from harness import ROOT
from keelway.pci_device import Device
from keelway.system import read
from keelway.tool import main

A, B, C = "0000:17:00.0", "0000:5e:00.0", "10000:01:00.0"
NVMET = "sys/kernel/config/nvmet/subsystems/nqn"


@pytest.fixture
def system(tmp_path):
    system = FakeSystem(tmp_path)
    system.add_drive(A, 0, group=10)
    system.add_drive(B, 1, group=11, multipath_head=5)
    system.add_device("0000:00:01.0", 10, "pcieport", kind="0x060400")
    return system


@pytest.fixture
def pci(system, capsys):
    def run(*arguments):
        assert main(["pci", *arguments], system) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(system, capsys):
    def run(*arguments, undone=False):
        system.changes.clear()
        assert main(["pci", *arguments], system) == 1
        assert bool(system.changes) == undone
        return capsys.readouterr().err

    return run


def drivers(system, *addresses):
    return [Device(system, address).driver() for address in addresses]


def test_the_script_runs_from_anywhere(tmp_path):
    output = subprocess.check_output([ROOT / "scripts/keelway.py", "pci", "-h"], cwd=tmp_path)
    assert output.startswith(b"usage: keelway pci")


def test_status(system, pci):
    system.add_device(C, None, None)
    system.open_in_process("nvme5n1")
    assert [" ".join(line.split()) for line in pci("status").splitlines()[1:4]] == [
        f"{A} nvme 1 10 Fast Disk S0 nvme0n1 -",
        f"{B} nvme 1 11 Fast Disk S1 nvme5n1 nvme5n1 is open in process 77 (holder)",
        f"{C} - 1 - - - - -",
    ]
    status = json.loads(pci("status", "--json"))
    assert [drive["iommu_group"] for drive in status["drives"]] == [10, 11, None]
    assert status["hugepages"]["total_mib"] == 16
    assert not system.changes


def test_only_named_drives_move_and_a_repeat_is_harmless(system, pci):
    for action, driver, override in ("bind", "vfio-pci", "vfio-pci"), ("unbind", "nvme", ""):
        pci(action, "5E:00.0", B)
        assert drivers(system, A, B) == ["nvme", driver]
        assert Device(system, B).override() == override
        system.changes.clear()
        pci(action, B)
        assert all(isinstance(change, str) for change in system.changes), "only modules load"


USES = {
    "mounted on /a": {"proc/self/mountinfo": "9 1 259:11 / /a rw - xfs /dev/root rw"},
    "mounted on /b": {"proc/self/mountinfo": "9 1 0:40 / /b rw - btrfs /dev/nvme5n1 rw"},
    "is swap": {"proc/swaps": "Filename Type\n/dev/nvme5n1p1 partition"},
    "held by vg-home": {"sys/block/nvme5n1/nvme5n1p1/holders/dm-0/dm/name": "vg-home"},
    "held by md0": {"sys/block/nvme5n1/holders/md0/dev": "9:0"},
    "behind loop3": {"sys/block/loop3/loop/backing_file": "/dev/nvme5n1"},
    "nvme5n1 is exported": {
        f"{NVMET}/namespaces/1/enable": "1",
        f"{NVMET}/namespaces/1/device_path": "/dev/nvme5n1",
    },
    "nvme1 is exported": {
        f"{NVMET}/passthru/enable": "1",
        f"{NVMET}/passthru/device_path": "/dev/nvme1",
    },
    "virtual functions": {f"sys/bus/pci/devices/{B}/sriov_numvfs": "2"},
    "'resetting'": {f"sys/bus/pci/devices/{B}/nvme/nvme1/state": "resetting"},
    "no IOMMU": {"sys/kernel/iommu_groups/11/name": "vfio-noiommu"},
}


@pytest.mark.parametrize("reason", USES)
def test_one_unfit_drive_stops_them_all(system, refusal, pci, reason):
    for name, text in USES[reason].items():
        system.put(name, text)
    first, last = refusal("bind", "--hugepages", "64", A, B).splitlines()
    assert first.startswith(f"keelway: {B}: ")
    assert reason in first
    assert last == "keelway: nothing was changed"
    pci("bind", A)


@pytest.mark.parametrize("node", ["nvme1", "nvme5n1", "nvme5n1p1", "ng5n1"])
def test_an_open_drive_is_refused(system, refusal, node):
    system.open_in_process(node)
    assert f"{node} is open in process 77 (holder)" in refusal("bind", B)


def test_the_kernel_has_the_last_word(system, refusal):
    system.busy.add("nvme0n1")
    assert "nvme0n1 is busy" in refusal("bind", A)
    (system.dev / "nvme5n1").unlink()
    assert "cannot tell whether it is in use" in refusal("bind", B)


def test_wrong_devices_and_users(system, refusal):
    system.add_drive(C, 2, group=None)
    assert "intel_iommu=on" in refusal("bind", A, C)
    assert "0000:99:00.0: no such PCI device" in refusal("bind", A, "99:00.0")
    assert "not an NVMe drive" in refusal("unbind", "00:01.0")
    system.privileged = False
    assert "only root" in refusal("bind", A)


@pytest.mark.parametrize(
    "arguments", [[], ["../17:00.0"], ["--hugepages", "2G", A], ["--user", "no such user", A]]
)
def test_usage_errors(system, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["pci", "bind", *arguments], system)
    assert not system.changes


def test_a_group_moves_whole(system, refusal, pci):
    system.add_drive(C, 2, group=10)
    system.add_device("0000:5e:00.1", 11, "ice", kind="0x020000")
    assert "0000:5e:00.1, which ice drives; move" in refusal("bind", B)
    assert f"{C}, which nvme drives; name that drive too" in refusal("bind", A)
    pci("bind", A, C)
    assert "which the user would get too" in refusal("bind", "--user", "nobody", A)


def test_user_and_hugepages(system, pci):
    assert "nobody - memlock" in pci("bind", "--user", "nobody", "--hugepages", "101", A)
    assert system.owners == {"10": pwd.getpwnam("nobody").pw_uid}
    assert read(system.root / POOL) == "51"
    assert "102 MiB" in pci("bind", "--hugepages", "2", A)


def test_a_failure_is_undone(system, refusal):
    system.rejected_by_vfio.add(B)
    for mib, reason in ("4096", "only 1024 of 4096 MiB"), ("64", "vfio-pci did not take"):
        assert reason in refusal("bind", "--hugepages", mib, A, B, undone=True)
        assert drivers(system, A, B) == ["nvme", "nvme"]
        assert Device(system, A).override() == Device(system, B).override() == ""
        assert read(system.root / POOL) == "8"


def test_unbind_leaves_a_held_drive(system, pci, refusal):
    pci("bind", A, B)
    system.busy.add("11")
    assert "vfio/11 is busy" in refusal("unbind", A, B)
    system.open_in_process("vfio/11")
    assert "vfio/11 is open in process 77" in refusal("unbind", A, B)
    system.add_device(C, 12, "uio_pci_generic")
    assert "bound to uio_pci_generic" in refusal("unbind", C)
