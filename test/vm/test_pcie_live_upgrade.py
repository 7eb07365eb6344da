"""A PCIe drive and a block device, which only one process can have, across live upgrades."""

import pytest

from harness import RpcError, wait_until
from harness.nvmf import add_namespace, add_ram_disk
from harness.paths import BUILD
from lab.fio import KernelFio
from pcie_machine import FORMATS, MACHINE, PLAIN
from test_pcie import KIB, MIB, attach, round_trip, serve

UPGRADES = 2


@pytest.fixture
def machine():
    return MACHINE


def writes(target, name):
    return target.rpc("bdev_get_iostat", name=name)["bdevs"][0]["num_write_ops"]


def wait_for_writes(target, job, name):
    enough = writes(target, name) + 50
    wait_until(lambda: job.is_running() and writes(target, name) > enough, 120, f"I/O to {name}")


@pytest.mark.sanitize
def test_verifying_io_goes_on_through_upgrades(guest, drives, start_target, target, linux):
    device = f"/dev/{drives.give_to_kernel(FORMATS).disk()}"
    names = [
        *attach(target, drives.bind(PLAIN)),
        target.rpc("bdev_aio_create", name="Device", filename=device),
    ]
    export = target.export(*names)
    keys = guest.shared / "upgrade-keys"
    add_namespace(target, export, add_ram_disk(target), ptpl_file=keys)
    controller = linux.connect(export)
    disks = [f"/dev/{controller.disk(nsid)}" for nsid in (1, 2)]
    options = {"rw": "randwrite", "iodepth": 8, "size": MIB // 2, "bs": 8 * KIB, "verify": "crc32c"}
    options |= {"verify_state_save": 0}
    jobs = {name: {"filename": disk} for name, disk in zip(names, disks, strict=True)}
    job = KernelFio(guest, jobs, time_based=1, runtime=600, **options)
    with drives.trace("pci_nvme_mmio_shutdown_set") as trace:
        # This successor has made its bdevs by the time that it fails.
        keys.write_text("damaged")
        assert target.start_successor().wait() == 1
        keys.unlink()
        for _ in range(UPGRADES):
            for name in names:
                wait_for_writes(target, job, name)
            target.upgrade()
        for name in names:
            wait_for_writes(target, job, name)
    assert trace.text().count("shutdown bit set") == UPGRADES
    assert all(result["read"]["io_bytes"] > 0 for result in job.interrupt())
    for disk, index in zip(disks, (PLAIN, FORMATS), strict=True):
        round_trip(guest, disk, index)
    assert "PCIe drives are shut down and attached again (1)" in target.log()
    with pytest.raises(RpcError, match="held by another"):
        start_target().rpc("bdev_aio_create", name="Rival", filename=device)


def test_a_successor_that_could_not_open_the_drive_does_not_commit(guest, drives, target, linux):
    disk = serve(target, linux, drives.bind(PLAIN), "TCP")
    command = [BUILD / "app/nvmf_tgt", "--takeover", "-r", target.socket_path, "-m", "0x2"]
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/vfio && exec "$@"', "-"]
    limit = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=16384"]
    for launcher, cause in ((hide, "could not open /dev/vfio/"), (limit, "ulimit -l")):
        successor = guest.start([*launcher, *command])
        assert successor.wait() == 1
        assert cause in successor.output
        round_trip(guest, disk, PLAIN)
