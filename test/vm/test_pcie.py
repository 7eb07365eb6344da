"""Our PCIe driver on QEMU's emulated drives, through VFIO."""

import contextlib
import json
import os
import re
import time

import pytest

from harness import BUILD, RpcError, fio, host, wait_until
from lab.fio import EngineFio, KernelFio
from pcie_machine import BAD_SECTOR, FAULTY, FORMATS, MACHINE, PLAIN

KIB = 1 << 10
MIB = 1 << 20
WRITE = 0x01
FUA = 1 << 30
FAILED_IO_WARNINGS = (
    "I/O error",
    "I/O Cmd",
    "no (usable|available) path",
    "(critical target|critical medium|operation not supported) error",
)


@pytest.fixture
def machine():
    return MACHINE


def attach_call(address, name="Nvme0"):
    return "bdev_nvme_attach_controller", {"name": name, "trtype": "PCIe", "traddr": address}


def attach(target, address, name="Nvme0"):
    method, params = attach_call(address, name)
    return target.rpc(method, **params)


def serve(target, linux, address, trtype="RDMA"):
    """Returns the drive's path on a Linux host that reaches it through the target."""
    export = target.export(*attach(target, address), trtype=trtype)
    return f"/dev/{linux.connect(export).disk()}"


def nvme_io(guest, verb, disk, sector, size, *flags):
    """Starts one command, which Linux does not retry. Its data is in the shared file `verb`."""
    extent = ["-s", sector, "-c", size // 512 - 1, "-z", size]
    return guest.start(["nvme", verb, disk, *extent, "-d", guest.shared / verb, *flags])


def write(guest, disk, sector, data, *flags):
    (guest.shared / "write").write_bytes(data)
    return nvme_io(guest, "write", disk, sector, len(data), *flags)


def read(guest, disk, sector, size):
    (guest.shared / "read").unlink(missing_ok=True)
    nvme_io(guest, "read", disk, sector, size).check()
    return (guest.shared / "read").read_bytes()


def round_trip(guest, disk, index):
    data = os.urandom(16 * KIB)
    write(guest, disk, 0, data).check()
    assert guest.drive_image(index).read_bytes().startswith(data)
    assert read(guest, disk, 0, len(data)) == data


def failure(process):
    """The NVMe status of a failed nvme command, without Do Not Retry and More."""
    assert process.wait() != 0
    status = re.search(r"NVMe status: .*\((0x\w+)\)", process.output)
    assert status, process.output
    return int(status[1], 16) & 0x7FF


def assert_written(image, pattern, offset, size, bs, **_):
    is_right = image.read_bytes()[offset : offset + size] == pattern.written(offset, size, bs)
    assert is_right, f"{image.name} at {offset}, in blocks of {bs}"


@pytest.mark.sanitize
def test_fio_with_unaligned_buffers_of_many_pages(guest, drives):
    # Sizes, and offsets in a page. The last takes more than one command.
    shapes = [(512, 3588), (4 * KIB, 512), (8 * KIB + 512, 1), (128 * KIB, 2052), (MIB, 4092)]
    jobs = {
        f"bs{bs}": {"bs": bs, "iomem_align": skew, "offset": index * 2 * MIB}
        | {"size": min(32, 2 * MIB // bs) * bs}
        for index, (bs, skew) in enumerate(shapes)
    }
    pattern = fio.Pattern()
    options = {"filename": "Nvme0n1", "rw": "randwrite", "iodepth": 4, **pattern.options}
    with drives.trace("pci_nvme_map_addr") as trace:
        results = EngineFio(guest, [attach_call(drives.bind(PLAIN))], jobs, **options).check()
    for job, result in zip(jobs.values(), results, strict=True):
        assert result["read"]["io_bytes"] == job["size"]
        assert_written(guest.drive_image(PLAIN), pattern, **job)
    # So the drive was given fio's own buffers, and no aligned copy.
    skews = {address % 4096 for address in trace.numbers(r"map_addr addr (\w+)")}
    assert skews >= {skew for _, skew in shapes}


def test_nvme_perf_verifies_on_queues_that_wrap(guest, drives):
    where = f"trtype:PCIe traddr:{drives.bind(PLAIN)}"
    load = ["-q", 16, "--io-queue-size", 7, "-o", 4096, "-w", "randrw", "-M", 50, "-d", 1500]
    command = [BUILD / "app/nvme_perf", "-r", where, "-c", "0x3", *load, "--verify", "--json"]
    with drives.trace(
        "pci_nvme_create_sq", "pci_nvme_io_cmd", "pci_nvme_mmio_shutdown_set"
    ) as trace:
        output = guest.run(command)
    report, _ = json.JSONDecoder().raw_decode(output, output.index("{"))
    assert (report["total"]["errors"], report["read_back"]) == (0, True)
    assert report["total"]["verified_reads"] > 0
    queues = dict(re.findall(r"sqid=(\d+), cqid=\d+, qsize=(\d+)", trace.text()))
    assert len(queues) == 2
    for queue, last_slot in queues.items():
        assert trace.text().count(f" sqid {queue} opc") > 100 * (int(last_slot) + 1)
    assert "shutdown bit set" in trace.text()


def test_namespaces_and_formats(guest, drives, linux, target):
    names = attach(target, drives.bind(FORMATS))
    block_sizes = {name: bdev["block_size"] for name, bdev in host.bdevs(target).items()}
    assert block_sizes == {"Nvme0n1": 512, "Nvme0n3": 4096, "Nvme0n5": 512}
    assert re.search(r"(namespace |Nvme0n)2\b.*metadata", target.log())
    assert re.search(r"(namespace |Nvme0n)4\b.*zoned", target.log())

    controller = linux.connect(target.export(*names, trtype="TCP"))
    patterns = {nsid: fio.Pattern() for nsid in (1, 3, 5)}
    jobs = {
        f"n{nsid}": {"filename": f"/dev/{controller.disk(exported)}", **patterns[nsid].options}
        for exported, nsid in enumerate(patterns, 1)
    }
    # More than the drive takes in a command, and no multiple of that.
    shape = {"offset": 4 * KIB, "size": 800 * KIB, "bs": 100 * KIB}
    KernelFio(guest, jobs, rw="randwrite", iodepth=4, **shape).check()
    for nsid, pattern in patterns.items():
        assert_written(guest.drive_image(FORMATS, nsid), pattern, **shape)


def test_flush_fua_deallocate_and_write_zeroes_reach_the_drive(guest, drives, linux, target):
    disk = serve(target, linux, drives.bind(PLAIN))
    data = os.urandom(128 * KIB)
    with drives.trace(*drives.COMMANDS) as trace:
        write(guest, disk, 0, data).check()
        write(guest, disk, 256, data, "--force-unit-access").check()
    # QEMU ignores FUA, so only the command shows it.
    writes = {each.lba: each.dword12 for each in trace.queued_commands() if each.opcode == WRITE}
    assert writes == {0: 255, 256: FUA | 255}

    # QEMU's block statistics count neither flushes nor deallocations of an NVMe drive.
    with drives.trace("pci_nvme_flush_ns", "pci_nvme_dsm_deallocate", "pci_nvme_write") as trace:
        guest.run(f"""
            nvme write-zeroes {disk} --start-block=3 --block-count=9
            nvme dsm {disk} --ad --slbs=256 --blocks=128
            nvme flush {disk}
        """)
    assert re.findall(r"opname '(\w+)' nsid 1 nlb (\d+) .* lba (\w+)", trace.text()) == [
        ("NVME_NVM_CMD_WRITE_ZEROES", "10", "0x3")
    ]
    assert re.findall(r"deallocate (.*)", trace.text()) == ["slba 256 nlb 128"]
    assert trace.numbers(r"flush_ns nsid (\w+)") == [1]
    expected = bytearray(data + data)
    expected[3 * 512 : 13 * 512] = bytes(10 * 512)
    expected[128 * KIB : 192 * KIB] = bytes(64 * KIB)
    assert guest.drive_image(PLAIN).read_bytes().startswith(expected)


def test_a_media_error_reaches_the_host_and_smart_is_the_drives(guest, drives, linux, target):
    address = drives.bind(FAULTY)
    disk = serve(target, linux, address)
    guest.expect_warnings(*FAILED_IO_WARNINGS)
    write_fault, unrecovered_read_error = 0x280, 0x281
    assert failure(nvme_io(guest, "read", disk, BAD_SECTOR - 1, 4 * KIB)) == unrecovered_read_error
    assert failure(write(guest, disk, BAD_SECTOR, bytes(512))) == write_fault
    round_trip(guest, disk, FAULTY)

    spare_is_low = 1
    device = f"/machine/peripheral/nvme{FAULTY}"
    guest.qmp("qom-set", path=device, property="smart_critical_warning", value=spare_is_low)
    health = target.rpc("bdev_nvme_get_controller_health_info", name="Nvme0")
    counts = drives.statistics(FAULTY)
    assert (health["serial_number"], health["traddr"]) == (f"drive{FAULTY}", address)
    assert (health["critical_warning"], health["temperature_celsius"]) == (spare_is_low, 50)
    assert health["host_read_commands"] == counts["rd_operations"]
    assert health["host_write_commands"] == counts["wr_operations"] > 0


@pytest.mark.sanitize
def test_a_drive_leaves_under_io_and_comes_back(guest, drives, linux, target):
    def unplug():
        drives.unplug(PLAIN)
        drives.plug(PLAIN)

    def writes():
        return drives.statistics(PLAIN)["wr_operations"]

    export = target.export(trtype="RDMA")
    controller = linux.connect(export)
    guest.expect_warnings(*FAILED_IO_WARNINGS)

    def add():
        (name,) = attach(target, drives.bind(PLAIN))
        target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": name})
        disk = f"/dev/{controller.disk()}"
        round_trip(guest, disk, PLAIN)
        return disk

    def remove_under_io(disk, remove):
        job = {"filename": disk, "rw": "randwrite", "bs": 16 * KIB, "iodepth": 16}
        goal = writes() + 50
        load = KernelFio(guest, {"load": job}, time_based=1, runtime=600)
        wait_until(lambda: load.is_running() and writes() > goal, 120, "fio's writes")
        remove()
        assert load.process.wait() != 0
        assert "io_u error" in load.process.output
        host.wait_for_bdevs(target)
        wait_until(lambda: not controller.disks(), what="the host's disk to go")
        host.wait_for_state(target, "failed")

    remove_under_io(add(), unplug)
    remove_under_io(add(), lambda: drives.unbind(PLAIN))
    add()


def test_a_silent_drive_is_aborted_then_reset_then_io_fails(guest, drives, linux, target):
    target.rpc("bdev_nvme_set_options", timeout_us=500_000, timeout_admin_us=60_000_000)
    disk = serve(target, linux, drives.bind(PLAIN))
    guest.expect_warnings(*FAILED_IO_WARNINGS)
    round_trip(guest, disk, PLAIN)

    drives.throttle(PLAIN, KIB)
    read(guest, disk, 0, 64 * KIB)
    with drives.trace("pci_nvme_admin_cmd", "pci_nvme_mmio_stopped") as trace:
        assert failure(nvme_io(guest, "read", disk, 0, 64 * KIB))
    drives.throttle(PLAIN, 0)
    assert trace.text().index("NVME_ADM_CMD_ABORT") < trace.text().index("pci_nvme_mmio_stopped")
    # That would freeze QEMU until the throttle let the read through.
    assert "NVME_ADM_CMD_DELETE_SQ" not in trace.text()

    host.wait_for_state(target, "enabled")
    round_trip(guest, disk, PLAIN)


def test_idle_reactors_sleep(guest, drives, linux, start_target):
    target = start_target(cpumask="0x3")
    disk = serve(target, linux, drives.bind(PLAIN))
    # A queue on each reactor.
    guest.run(f"for cpu in 0 1; do taskset -c $cpu head -c 1 {disk} > /dev/null; done")

    def is_asleep(thread):
        return guest.read(f"/proc/{target.pid}/task/{thread}/stat").rpartition(") ")[2][0] == "S"

    def all_sleep():
        # A thread that polls is always runnable, however busy the machine is.
        for _ in range(10):
            time.sleep(0.02)
            if not all(map(is_asleep, guest.listdir(f"/proc/{target.pid}/task"))):
                return False
        return True

    wait_until(all_sleep, what="every thread to sleep")
    round_trip(guest, disk, PLAIN)


def refusal(target, address):
    with pytest.raises(RpcError) as error:
        attach(target, address)
    assert target.rpc("bdev_nvme_get_controllers") == []
    return error.value.message


def test_a_wrong_address_the_kernels_driver_and_memlock_are_explained(guest, drives, start_target):
    target = start_target()
    assert re.search(r"0000:7f:00\.0.*pci status", refusal(target, "0000:7f:00.0"))
    host_bridge = "0000:00:00.0"
    assert "no NVMe drive" in refusal(target, host_bridge)

    drives.give_to_kernel(PLAIN).disk()
    address = drives.address(PLAIN)
    assert re.search(f"nvme.*pci bind {address}", refusal(target, address))
    drives.bind(PLAIN)

    guest.expect_warnings("RLIMIT_MEMLOCK")
    limit = ["setpriv", "--bounding-set=-ipc_lock", "prlimit", "--memlock=16384"]
    limited = start_target(launcher=limit)
    assert re.search("memlock.*ulimit -l", refusal(limited, address))

    def attaches():
        with contextlib.suppress(RpcError):
            return attach(target, address)

    # A drive is closed in the background.
    assert wait_until(attaches, what="the refusal to let go of the drive") == ["Nvme0n1"]
