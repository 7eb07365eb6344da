"""`keelway pci` against a real kernel, with QEMU's drives."""

import json
import pwd

import pytest

from harness import ROOT, wait_until
from lab import Machine

TOOL = f"{ROOT}/scripts/keelway.py pci"
TIMEOUT_S = 120


@pytest.fixture
def machine():
    return Machine(iommu=True, nvme_drives=2)


def disk_of(guest, address):
    def find():
        pattern = f"/sys/bus/pci/devices/{address}/nvme/nvme*/nvme*n1"
        return guest.run(f"ls -d {pattern} 2>/dev/null | sed 's|.*/||; s/c[0-9]*//'").strip()

    disk = wait_until(find, TIMEOUT_S, f"the disk of {address}")
    wait_until(lambda: disk in guest.listdir("/dev"), TIMEOUT_S, disk)
    return f"/dev/{disk}"


def test_bind_and_unbind(guest, machine):
    free, used = machine.drive_address(0), machine.drive_address(1)
    guest.run("modprobe nvme")
    free_disk, used_disk = disk_of(guest, free), disk_of(guest, used)
    guest.run(f"printf precious > {free_disk}; mkswap {used_disk}; swapon {used_disk}")
    refusal = guest.run(f"exec 7< {free_disk}; ! {TOOL} bind {free} {used}")
    assert f"{free}: in use: {free_disk[5:]} is open in process" in refusal
    assert f"{used}: in use: {used_disk[5:]} is swap space" in refusal

    guest.run(f"swapoff {used_disk}; {TOOL} bind --user nobody --hugepages 8 {free}")
    status = json.loads(guest.run(f"{TOOL} status --json"))
    assert [(drive["address"], drive["driver"]) for drive in status["drives"]] == [
        (free, "vfio-pci"),
        (used, "nvme"),
    ]
    assert status["hugepages"]["total_mib"] == 8
    group = f"/dev/vfio/{status['drives'][0]['iommu_group']}"
    assert int(guest.run(f"stat -c %u {group}")) == pwd.getpwnam("nobody").pw_uid

    assert "is open in process" in guest.run(f"exec 7< {group}; ! {TOOL} unbind {free}")
    guest.run(f"{TOOL} unbind {free}; echo 0 > /proc/sys/vm/nr_hugepages")
    assert guest.run(f"head -c 8 {disk_of(guest, free)}") == "precious"
