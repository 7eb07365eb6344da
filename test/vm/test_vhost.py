"""Linux's virtio-blk and virtio-scsi drivers, through QEMU, on a daemon outside the guest."""

import os
import re
import subprocess
import sys

import pytest

from harness import ROOT, Target, wait_until
from harness.fio import Pattern
from harness.handover import fail_an_upgrade
from lab import vhost
from lab.fio import KernelFio
from lab.guest import TIMEOUT_S

KIB = 1 << 10
MIB = 1 << 20
PART = 8 * MIB
PARTS = 5
# The others are their neighbours.
BLK, SCSI = 1, 3
HELD = 5


@pytest.fixture
def machine():
    return vhost.MACHINE


class Image:
    """A file of random bytes, and what it should hold by now."""

    def __init__(self, path, size):
        self.path = path
        self.expected = bytearray(os.urandom(size))
        path.write_bytes(self.expected)

    def expect(self, part, offset, data):
        start = part * PART + offset
        self.expected[start : start + len(data)] = data

    def part(self, number):
        return self.path.read_bytes()[number * PART : (number + 1) * PART]

    def allocated(self):
        return self.path.stat().st_blocks * 512

    def check(self):
        found = self.path.read_bytes()
        assert len(found) == len(self.expected)
        sectors = range(0, len(found), 512)
        wrong = [at for at in sectors if found[at : at + 512] != self.expected[at : at + 512]]
        assert not wrong[:8], f"{len(wrong)} sectors differ"


@pytest.fixture
def daemon(start_outer_target):
    return start_outer_target()


@pytest.fixture
def image(tmp_path, daemon):
    """Is the bdev Disk, split into Diskp0 and up."""
    image = Image(tmp_path / "disk.img", PARTS * PART)
    daemon.rpc("bdev_aio_create", name="Disk", filename=image.path, block_size=512)
    daemon.rpc("bdev_split_create", base_bdev="Disk", split_count=PARTS)
    return image


@pytest.fixture
def devices(daemon, image, ports):
    blk = ports.plug("blk", daemon.add_blk("blk", f"Diskp{BLK}"))
    return blk, ports.plug("scsi", daemon.add_scsi("scsi", f"Diskp{SCSI}"))


def disks_of(devices):
    """Their names in the guest, by partition."""
    blk, scsi = devices
    return {BLK: blk.disk(), SCSI: scsi.disk(0)}


def write_and_verify(guest, image, disks, shapes):
    """A shape is an offset, a size, the size of an I/O, and the processor that sends it."""
    jobs = {}
    for part, disk in disks.items():
        for offset, size, bs, cpu in shapes:
            pattern = Pattern()
            job = {"filename": f"/dev/{disk}", "offset": offset, "size": size, "bs": bs}
            jobs[f"{disk}-{offset}"] = job | {"cpus_allowed": cpu, **pattern.options}
            image.expect(part, offset, pattern.written(offset, size, bs))
    results = KernelFio(guest, jobs, rw="randwrite", iodepth=32).check()
    assert [each["read"]["io_bytes"] for each in results] == [j["size"] for j in jobs.values()]


def start_load(guest, disks, **options):
    """Writes and verifies the first MiB of each disk until it is interrupted."""
    pattern = Pattern()
    jobs = {disk: {"filename": f"/dev/{disk}"} for disk in disks}
    shape = {"rw": "randwrite", "size": MIB, "bs": 4 * KIB, "iodepth": 16, "loops": 1 << 20}
    return KernelFio(guest, jobs, **shape | pattern.options | options), pattern


def await_writes(daemon, load, bdevs, count=2 * MIB // (4 * KIB)):
    goals = {bdev: daemon.writes(bdev) + count for bdev in bdevs}

    def reached():
        return load.is_running() and all(daemon.writes(bdev) >= goals[bdev] for bdev in bdevs)

    wait_until(reached, TIMEOUT_S, "the guest to write")


def interrupts(guest, queue):
    """The count of each queue whose name matches."""
    lines = re.findall(rf"^ *\d+: +(\d+) +(\d+) .*{queue}$", guest.read("/proc/interrupts"), re.M)
    return [int(first) + int(second) for first, second in lines]


@pytest.mark.sanitize
def test_fio_on_every_queue_leaves_the_right_bytes(guest, image, devices):
    disks = disks_of(devices)
    before = interrupts(guest, r"-req(?:\.\d|uest)")
    # Both ends of each partition are written.
    shapes = [(0, 64 * KIB, 512, 0), (MIB, MIB, 4 * KIB, 1), (2 * MIB, 6 * MIB, 1536 * KIB, 0)]
    write_and_verify(guest, image, disks, shapes)
    image.check()
    after = interrupts(guest, r"-req(?:\.\d|uest)")
    assert [late > early for early, late in zip(before, after, strict=True)] == [True] * 4


def test_file_systems(guest, image, devices, tmp_path):
    data = os.urandom(MIB + 123)
    (guest.shared / "original").write_bytes(data)
    for part, disk in disks_of(devices).items():
        script = f"""
            mkfs.ext4 -q /dev/{disk}
            mount -t ext4 /dev/{disk} /mnt
            cp original /mnt/copy
            umount /mnt
            mount -t ext4 -o ro /dev/{disk} /mnt
            cmp original /mnt/copy
            umount /mnt
        """
        guest.run(script, cwd=guest.shared)
        copy = tmp_path / "partition"
        copy.write_bytes(image.part(part))
        subprocess.run(["/sbin/e2fsck", "-fn", copy], check=True)
        assert subprocess.check_output(["/sbin/debugfs", "-R", "cat copy", copy]) == data
        image.expect(part, 0, image.part(part))
    image.check()


def test_discard_write_zeroes_and_read_only(guest, daemon, image, devices, ports):
    read_only = ports.plug("blk", daemon.add_blk("ro", "Diskp0", readonly=True))
    for part, disk in disks_of(devices).items():
        assert int(guest.read(f"/sys/block/{disk}/queue/write_zeroes_max_bytes")) > 0
        assert guest.read(f"/sys/block/{disk}/queue/write_cache") == "write back"
        full = image.allocated()
        guest.run(f"""
            blkdiscard -f -o {PART - 2 * MIB} /dev/{disk}
            blkdiscard -f -z -o 1536 -l 5120 /dev/{disk}
        """)
        assert image.allocated() < full - MIB
        image.expect(part, PART - 2 * MIB, bytes(2 * MIB))
        image.expect(part, 1536, bytes(5120))

    disk = read_only.disk()
    assert guest.read(f"/sys/block/{disk}/ro") == "1"
    guest.run(f"dd if=/dev/{disk} of=start bs=64k count=1 iflag=direct", cwd=guest.shared)
    assert (guest.shared / "start").read_bytes() == image.expected[: 64 * KIB]
    assert guest.start(f"dd if=/dev/zero of=/dev/{disk} count=1 oflag=direct").wait() != 0
    image.check()


def test_sg3_utils(guest, daemon, image, devices):
    disk = f"/dev/{devices[1].disk(0)}"
    serial = daemon.rpc("bdev_get_bdevs", name=f"Diskp{SCSI}")[0]["uuid"].replace("-", "")

    def sg(command):
        return guest.run(f"sg_{command} {disk}", cwd=guest.shared)

    answers = {
        "inq": ["Peripheral device type: disk", "CmdQue=1", f"serial number: {serial}"],
        "vpd --all": ["Block limits", r"Maximum unmap LBA count: [1-9]", r"\(LBPU\): 1"],
        "luns": ["Lun list length = 8 ", "0000000000000000"],
        "readcap": [f"Number of logical blocks={PART // 512}\n", "block length=512 bytes"],
        "readcap --16": [f"Number of logical blocks={PART // 512}\n", "lbpme=1"],
        "modes --all": ["WP=0, DpoFua=1", ">> Caching", ">> Control"],
        "modes --all --six": ["WP=0, DpoFua=1", ">> Caching", ">> Control"],
        "opcodes": [r"Read\(16\)", "Unmap", r"Write same\(16\)", "Compare and write"],
    }
    for command, patterns in answers.items():
        output = sg(command)
        assert not [each for each in patterns if not re.search(each, output)], output

    old, new = os.urandom(512), os.urandom(512)
    for name, data in {"old": old, "new": new, "both": old + new}.items():
        (guest.shared / name).write_bytes(data)
    sg("write_same --16 --in=old --lba=8 --num=100")
    image.expect(SCSI, 8 * 512, old * 100)
    sg("unmap --force --lba=16,64 --num=8,16")
    image.expect(SCSI, 16 * 512, bytes(8 * 512))
    image.expect(SCSI, 64 * 512, bytes(16 * 512))
    swap = "compare_and_write --in=both --lba=9 --num=1 --xferlen=1024"
    sg(swap)
    image.expect(SCSI, 9 * 512, new)
    sg("verify --lba=0 --count=256")
    sg("verify --ndo=512 --in=new --lba=9")

    miscompare, out_of_range, bad_opcode = 14, 22, 9
    refusals = {
        f"{swap} {disk}": miscompare,
        f"verify --ndo=512 --in=old --lba=9 {disk}": miscompare,
        f"write_same --16 --in=old --lba={PART // 512 - 1} --num=2 {disk}": out_of_range,
        f"raw {disk} 1d 0 0 0 0 0": bad_opcode,
    }
    for command, status in refusals.items():
        process = guest.start(f"sg_{command}", cwd=guest.shared)
        assert process.wait() == status, process.output

    guest.expect_warnings("Power-on or device reset occurred")
    sg("reset --device --no-esc")
    unit_attention = 6
    assert guest.start(f"sg_turs {disk}").wait() == unit_attention
    sg("turs")
    image.check()


@pytest.mark.sanitize
def test_scsi_targets_come_and_go_under_io(guest, daemon, image, devices):
    scsi = devices[1]
    load, pattern = start_load(guest, [scsi.disk(0)])
    await_writes(daemon, load, [f"Diskp{SCSI}"])
    guest.expect_warnings("Synchronize Cache.* failed", "LUN assignments")
    # The same number comes back with another disk.
    for part in (0, 4):
        daemon.add_scsi_target("scsi", 7, f"Diskp{part}")
        data = os.urandom(4 * KIB)
        (guest.shared / "data").write_bytes(data)
        guest.run(f"dd if=data of=/dev/{scsi.disk(7)} bs=4k oflag=direct", cwd=guest.shared)
        image.expect(part, 0, data)
        daemon.rpc("vhost_scsi_controller_remove_target", ctrlr="scsi", scsi_target_num=7)
        wait_until(lambda: not scsi.has_disk(7), TIMEOUT_S, "the guest to drop the target")
    await_writes(daemon, load, [f"Diskp{SCSI}"])
    load.interrupt()
    image.expect(SCSI, 0, pattern.written(0, MIB, 4 * KIB))
    image.check()


@pytest.mark.parametrize("kind", ["blk", "scsi"])
def test_a_disk_grows(guest, daemon, ports, tmp_path, kind):
    path = tmp_path / "disk.img"
    path.write_bytes(bytes(MIB))
    daemon.rpc("bdev_aio_create", name="Disk", filename=path, block_size=4096)
    add = daemon.add_blk if kind == "blk" else daemon.add_scsi
    disk = ports.plug(kind, add("grows", "Disk")).disk(None if kind == "blk" else 0)
    assert guest.read(f"/sys/block/{disk}/queue/logical_block_size") == "4096"
    assert guest.read(f"/sys/block/{disk}/size") == str(MIB // 512)

    guest.expect_warnings("Capacity data has changed")
    os.truncate(path, 3 * MIB)
    daemon.rpc("bdev_aio_rescan", name="Disk")
    size = f"/sys/block/{disk}/size"
    wait_until(lambda: guest.read(size) == str(3 * MIB // 512), TIMEOUT_S, "the new size")
    data = os.urandom(MIB)
    (guest.shared / "data").write_bytes(data)
    guest.run(f"dd if=data of=/dev/{disk} bs=1M seek=2 oflag=direct", cwd=guest.shared)
    assert path.read_bytes() == bytes(2 * MIB) + data


def write_until_held(guest, daemon, disk, pattern):
    """Each block is written once, so no later write can make up for a lost one."""
    bdev = f"Diskp{BLK}"
    hold = {"io_type": "write", "error_type": "pending", "num": HELD}
    daemon.rpc("bdev_error_inject_error", name=f"EE_{bdev}", **hold)
    jobs = {f"cpu{n}": {"cpus_allowed": n, "offset": n * MIB} for n in range(2)}
    shape = {"rw": "randwrite", "size": MIB, "bs": 4 * KIB, "iodepth": 16}
    goal = daemon.writes(bdev) + 2 * MIB // (4 * KIB) - HELD
    load = KernelFio(guest, jobs, filename=f"/dev/{disk}", **shape, **pattern.options)
    # Later requests overtake those that are held, so the ring's indices cannot tell which.
    wait_until(lambda: daemon.writes(bdev) == goal, TIMEOUT_S, "the other writes")
    inflight = f"/sys/block/{disk}/inflight"
    wait_until(lambda: guest.read(inflight).split()[1] == str(HELD), what="the held writes")
    return load


@pytest.mark.sanitize
def test_a_restart_loses_no_blk_request(guest, start_outer_target, daemon, image, ports, tmp_path):
    daemon.rpc("bdev_error_create", base_name=f"Diskp{BLK}")
    disk = ports.plug("blk", daemon.add_blk("blk", f"EE_Diskp{BLK}")).disk()
    config = tmp_path / "config.json"
    save = [sys.executable, ROOT / "scripts/rpc.py", "-s", daemon.socket_path, "save_config"]
    config.write_bytes(subprocess.check_output(save))

    guest.write(f"/sys/block/{disk}/queue/nomerges", 2)

    for end in (Target.kill, Target.stop):
        pattern = Pattern()
        load = write_until_held(guest, daemon, disk, pattern)
        assert not end(daemon)

        daemon = start_outer_target("-c", config)
        load.check()
        assert daemon.writes(f"Diskp{BLK}") == HELD
        image.expect(BLK, 0, pattern.written(0, 2 * MIB, 4 * KIB))
        image.check()


@pytest.mark.sanitize
def test_an_upgrade_loses_no_blk_request(guest, daemon, image, ports):
    bdevs = [f"Diskp{BLK}"]
    load, pattern = start_load(guest, [ports.plug("blk", daemon.add_blk("blk", *bdevs)).disk()])
    await_writes(daemon, load, bdevs)
    for upgrade in (fail_an_upgrade, Target.upgrade, Target.upgrade):
        upgrade(daemon)
        await_writes(daemon, load, bdevs)
    load.interrupt()
    image.expect(BLK, 0, pattern.written(0, MIB, 4 * KIB))
    image.check()


@pytest.mark.sanitize
def test_a_scsi_guest_is_not_left_to_hang_by_an_upgrade(guest, daemon, image, devices):
    disks = disks_of(devices)
    assert daemon.start_successor().wait(TIMEOUT_S) == 1
    assert "a virtio-scsi guest is connected" in daemon.log()
    # This one stops both devices' queues, and starts them again.
    fail_an_upgrade(daemon)
    write_and_verify(guest, image, disks, [(0, MIB, 16 * KIB, 0)])
    image.check()


@pytest.mark.sanitize
def test_added_memory_and_resets_leave_nothing_behind(guest, daemon, image, ports):
    sockets = daemon.add_blk("blk", f"Diskp{BLK}"), daemon.add_scsi("scsi", f"Diskp{SCSI}")
    idle = daemon.idle_holdings()
    devices = ports.plug("blk", sockets[0]), ports.plug("scsi", sockets[1])
    bdevs = [f"Diskp{BLK}", f"Diskp{SCSI}"]
    load, pattern = start_load(guest, disks_of(devices).values())
    await_writes(daemon, load, bdevs)

    dimm = guest.shared / "dimm"
    backend = {"qom-type": "memory-backend-file", "mem-path": str(dimm), "share": True}
    guest.qmp("object-add", id="more", size=128 * MIB, **backend)
    guest.qmp("device_add", driver="pc-dimm", id="dimm", memdev="more")
    online = r"zone +Movable\n(?:.*\n)*? +managed +[1-9]"
    wait_until(lambda: re.search(online, guest.read("/proc/zoneinfo")), what="the new memory")
    await_writes(daemon, load, bdevs)
    load.interrupt()
    for part in (BLK, SCSI):
        image.expect(part, 0, pattern.written(0, MIB, 4 * KIB))

    connected = daemon.holdings()
    for device in devices:
        device.reset()
    write_and_verify(guest, image, disks_of(devices), [(MIB, MIB, 16 * KIB, 1)])
    image.check()
    # Both devices have moved data in the new memory.
    assert [kib > 0 for kib in daemon.resident_kib(dimm)] == [True, True]
    daemon.await_no_more_than(connected)
    ports.unplug_all()
    daemon.await_no_more_than(idle)
