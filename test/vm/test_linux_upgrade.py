"""Linux's host through live upgrades."""

from harness import wait_until
from lab.fio import KernelFio

KIB = 1 << 10
MIB = 1 << 20
UPGRADES = 5


def test_verifying_fio_sees_no_reconnect(guest, linux, target):
    target.rpc("bdev_malloc_create", name="Disk", num_blocks=16 * MIB // 512, block_size=512)
    controller = linux.connect(target.export("Disk"), "--hdr-digest", "--data-digest")
    disk = controller.disk()
    cntlid = controller.attribute("cntlid")
    sizes = (4 * KIB, 128 * KIB)
    jobs = {f"bs{bs}": {"bs": bs, "offset": i * 8 * MIB} for i, bs in enumerate(sizes)}
    options = {"filename": f"/dev/{disk}", "rw": "randwrite", "size": 4 * MIB, "iodepth": 8}
    options |= {"verify": "crc32c", "verify_fatal": 1, "verify_state_save": 0}
    options |= {"verify_backlog": 16, "time_based": 1, "runtime": 600}
    log_start = guest.mark_kernel_log()
    fio = KernelFio(guest, jobs, **options)

    def writes():
        return target.rpc("bdev_get_iostat")["bdevs"][0]["num_write_ops"]

    def wait_for_writes():
        goal = writes() + 64
        wait_until(lambda: fio.is_running() and writes() >= goal, 120, "fio's writes")

    for _ in range(UPGRADES):
        wait_for_writes()
        target.upgrade()
    wait_for_writes()
    assert all(job["read"]["total_ios"] > 0 for job in fio.interrupt())
    assert (controller.attribute("state"), controller.attribute("cntlid")) == ("live", cntlid)
    guest.mark_kernel_log()
    assert "nvme" not in guest.kernel_log()[log_start:]
    assert target.log().count("connected over") == 1
