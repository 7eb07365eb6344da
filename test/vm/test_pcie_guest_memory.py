"""vhost over a PCIe drive. The daemon is in the guest, and a Python front end stands for QEMU."""

import os

import pytest

import vhost_in_place
from harness import ROOT, wait_until
from lab.guest import TIMEOUT_S
from pcie_machine import MACHINE, PLAIN

SIZE = 64 << 10


@pytest.fixture
def machine():
    return MACHINE


@pytest.mark.sanitize
def test_the_drive_reads_and_writes_the_front_end_s_own_buffers(guest, drives, start_target):
    target = start_target("-S", "/run")
    address = drives.bind(PLAIN)
    target.rpc("bdev_nvme_attach_controller", name="Nvme0", trtype="PCIe", traddr=address)
    target.rpc("bdev_split_create", base_bdev="Nvme0n1", split_count=2)
    target.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name="Nvme0n1p0")
    target.rpc("vhost_create_scsi_controller", ctrlr="scsi")
    scsi_target = {"scsi_target_num": 0, "bdev_name": "Nvme0n1p1"}
    target.rpc("vhost_scsi_controller_add_target", ctrlr="scsi", **scsi_target)
    data = os.urandom(2 * SIZE)
    (guest.shared / "data").write_bytes(data)

    def pinned_kib():
        status = guest.read(f"/proc/{target.pid}/status")
        return int(status.partition("VmLck:")[2].split()[0])

    idle_kib = pinned_kib()
    command = ["python3", vhost_in_place.__file__, guest.shared / "data", "/run/blk", "/run/scsi"]
    with drives.trace("pci_nvme_map_addr") as trace:
        front_end = guest.start(command, env={"PYTHONPATH": ROOT / "test/functional"})

        def drive_has_used_every_buffer():
            assert front_end.poll() is None, front_end.output
            skews = {address % 4096 for address in trace.numbers(r"map_addr addr (\w+) ")}
            return skews >= {skew for each in vhost_in_place.SKEWS.values() for skew in each}

        # Memory is pinned in the background, and data is copied until then.
        wait_until(drive_has_used_every_buffer, TIMEOUT_S)
    assert pinned_kib() > idle_kib
    (guest.shared / "data").unlink()
    front_end.check()
    image = guest.drive_image(PLAIN).read_bytes()
    is_right = image[:SIZE] + image[len(image) // 2 :][:SIZE] == data
    assert is_right
    wait_until(lambda: pinned_kib() == idle_kib, what="VFIO to let go of the front end's memory")
