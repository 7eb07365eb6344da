"""examples/vhost_guests with only its folder changed, in a guest that reboots and is killed."""

import os
import subprocess
import sys

from harness import ROOT, wait_until
from lab import Guest, Machine, vhost
from lab.guest import TIMEOUT_S

EXAMPLE = ROOT / "examples/vhost_guests"
PART = 4 << 20


def find_disks(guest):
    """In the order of their partitions."""
    guest.run(["modprobe", "-a", *vhost.DRIVERS])
    scsi, blk = (vhost.Device(guest, f"0000:00:{slot:02x}.0") for slot in (1, 2))
    return [scsi.disk(0), scsi.disk(1), blk.disk()]


def keep_busy(guest, daemon, disks):
    def reads():
        bdevs = daemon.rpc("bdev_get_iostat")["bdevs"]
        return {each["name"]: each["num_read_ops"] for each in bdevs}

    before = reads()
    for disk in disks:
        guest.start(f"while :; do dd if=/dev/{disk} of=/dev/null iflag=direct status=none; done")
    names = [f"Disk0p{part}" for part in range(len(disks))]
    wait_until(lambda: all(reads()[n] > before[n] + 100 for n in names), TIMEOUT_S, "reads")


def test_a_guest_boots_reboots_and_is_killed(start_outer_target):
    daemon = start_outer_target()

    def example(name):
        return (EXAMPLE / name).read_text().replace("/var/tmp/vhost", str(daemon.folder))

    image = daemon.folder / "disk.img"
    image.write_bytes(bytes(4 * PART))
    rpc = [sys.executable, ROOT / "scripts/rpc.py", "-s", daemon.socket_path]
    subprocess.run(rpc, input=example("target.rpc"), text=True, check=True)
    idle = daemon.idle_holdings()

    with Guest(Machine(qemu_arguments=tuple(example("qemu.args").split()))) as guest:
        disks = find_disks(guest)
        data = [os.urandom(PART) for _ in disks]
        for part, disk in enumerate(disks):
            (guest.shared / f"part{part}").write_bytes(data[part])
            guest.run(f"dd if=part{part} of=/dev/{disk} bs=1M conv=fsync", cwd=guest.shared)
        keep_busy(guest, daemon, disks)
        connected = daemon.holdings()
        assert connected - idle

        guest.reboot()
        disks = find_disks(guest)
        for part, disk in enumerate(disks):
            guest.run(f"cmp part{part} /dev/{disk}", cwd=guest.shared)
        daemon.await_no_more_than(connected)

        keep_busy(guest, daemon, disks)
        guest.kill()
        daemon.await_no_more_than(idle)
    assert daemon.sessions() == []
    is_right = image.read_bytes() == b"".join(data) + bytes(PART)
    assert is_right
