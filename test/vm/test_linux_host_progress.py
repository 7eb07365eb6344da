"""Many deep queues of Linux's host share a pool that could not fill one of them."""

import itertools

import pytest

from harness import wait_until
from harness.fio import Pattern
from lab.fio import KernelFio

SUBSYSTEMS = 16
DEPTH = 128
BS = 8192
# A file has a part that is read and a part that is written, each as large as a queue is deep.
PART = DEPTH * BS
READ_PASSES = 8
CPUS = (0, 1)
TINY_POOL = {"num_shared_buffers": 4, "in_capsule_data_size": 4096}


@pytest.fixture
def folder(guest):
    guest.run("mkdir /run/disks")
    yield "/run/disks"
    guest.run("rm -r /run/disks")


def test_every_rdma_queue_makes_progress(guest, folder, linux, target):
    """Each processor has a queue for reads and one for writes to every subsystem. It also has a
    namespace of its own there, so the target's counts for that bdev are those of the two queues."""
    old, new = Pattern(), Pattern()
    (guest.shared / "before").write_bytes(old.written(0, 2 * PART, BS))
    (guest.shared / "after").write_bytes(old.written(0, PART, BS) + new.written(PART, PART, BS))
    names = {at: f"{at[0]}-{at[1]}" for at in itertools.product(range(SUBSYSTEMS), CPUS)}
    guest.run(f"tee {' '.join(names.values())} <{guest.shared}/before >/dev/null", cwd=folder)
    for name in names.values():
        target.rpc("bdev_aio_create", name=name, filename=f"{folder}/{name}", block_size=4096)

    target.rpc("nvmf_create_transport", trtype="RDMA", **TINY_POOL)
    jobs = {}
    for index in range(SUBSYSTEMS):
        nqn = f"nqn.2016-06.io.spdk:cnode{index}"
        export = target.export(*(names[index, cpu] for cpu in CPUS), trtype="RDMA", nqn=nqn)
        queues = ["--nr-io-queues=2", "--nr-write-queues=2", f"--queue-size={DEPTH}"]
        controller = linux.connect(export, *queues)
        assert (controller.attribute("queue_count"), controller.attribute("sqsize")) == ("5", "127")
        disks = {cpu: f"/dev/{controller.disk(cpu + 1)}" for cpu in CPUS}
        controller.forbid_merges()
        for cpu, disk in disks.items():
            # fio ends a job that only verifies after one pass, so it gets the disk many times.
            read = {"rw": "read", "filename": ":".join([disk] * READ_PASSES)}
            write = {"rw": "write", "filename": disk, "offset": PART, "do_verify": 0}
            write |= {"size": PART, "time_based": 1, "runtime": "1h"}
            read |= {"size": READ_PASSES * PART}
            jobs[f"read{index}-{cpu}"] = {**read, **old.options, "cpus_allowed": cpu}
            jobs[f"write{index}-{cpu}"] = {**write, **new.options, "cpus_allowed": cpu}

    depth = {"iodepth": DEPTH, "iodepth_batch_submit": DEPTH, "iodepth_batch_complete_max": DEPTH}
    fio = KernelFio(guest, jobs, bs=BS, invalidate=0, **depth)

    def fewest_commands():
        bdevs = target.rpc("bdev_get_iostat")["bdevs"]
        return min(min(each["num_read_ops"], each["num_write_ops"]) for each in bdevs)

    # No writer ends by itself, so a queue has to get its turns while others want theirs.
    wait_until(lambda: fio.is_running() and fewest_commands() > DEPTH // 4, 240, "every queue")
    results = fio.interrupt()
    done = [job["read"]["total_ios"] + job["write"]["total_ios"] for job in results]
    assert len(done) == 4 * SUBSYSTEMS
    assert min(done) >= DEPTH
    digests = guest.run(f"cksum {guest.shared}/after *", cwd=folder).splitlines()
    assert [line.split()[0] for line in digests] == [digests[0].split()[0]] * (len(names) + 1)
