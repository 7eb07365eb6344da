"""The lab as one command, and the hardware that it can add."""

import subprocess

from harness import ROOT, wait_until
from lab import Guest, Machine


def test_run_returns_output_status_and_kernel_log(tmp_path):
    log = tmp_path / "kernel.log"
    script = "ls /sys/class/net; echo '<6>last words' >/dev/kmsg; exit 7"
    command = [ROOT / "test/vm/run", "--roce=0", "--kernel-log", log, "sh", "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "lo\n"), done.stderr
    assert "Linux version 6.12" in log.read_text()
    assert "last words" in log.read_text()


def test_drives_behind_an_iommu_can_be_written_and_unplugged():
    machine = Machine(iommu=True, nvme_drives=2, shared_memory=True)
    with Guest(machine) as guest:
        device = f"/sys/bus/pci/devices/{machine.drive_address(1)}"
        assert machine.drive_address(0) not in guest.listdir(f"{device}/iommu_group/devices")
        guest.run("modprobe nvme")
        (name,) = guest.listdir(f"{device}/nvme")
        wait_until(lambda: f"{name}n1" in guest.listdir("/dev"), what="the disk")
        guest.run(f"echo marker | dd of=/dev/{name}n1 conv=fsync")
        assert guest.drive_image(1).read_bytes().startswith(b"marker\n")
        guest.qmp("device_del", id="nvme1")
        wait_until(lambda: name not in guest.listdir("/dev"), what="the drive to go")
