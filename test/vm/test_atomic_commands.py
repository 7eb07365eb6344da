"""Compare and Copy from nvme-cli, and fused commands over RDMA."""

import os

import pytest

from harness import nvme
from harness.nvme import Status
from harness.nvmf import add_ram_disk, wait_for_controllers
from lab.rdma_probe import ask, controller, io_queue, send


def test_nvme_cli_compares_and_copies(guest, linux, target):
    disk = linux.connect(target.export(add_ram_disk(target), trtype="RDMA")).disk()
    data = os.urandom(4096)
    (guest.shared / "data").write_bytes(data)
    (guest.shared / "swapped").write_bytes(data[1024:] + data[:1024])
    script = f"""
        nvme write /dev/{disk} --start-block=0 --block-count=7 --data-size=4096 --data=data &&
        nvme copy /dev/{disk} --sdlba=100 --slbs=2,0 --blocks=5,1 &&
        compare="nvme compare /dev/{disk} --start-block=100 --block-count=7 --data-size=4096" &&
        $compare --data=swapped && ! $compare --data=data 2>&1
    """
    assert "Compare Failure" in guest.run(script, cwd=guest.shared)


@pytest.mark.sanitize
def test_fused_commands_over_rdma(guest, target):
    export = target.export(add_ram_disk(target), trtype="RDMA", max_srq_depth=8)
    admin = controller(guest, export)
    zeros, first, second = bytes(512), os.urandom(512), os.urandom(512)

    def pair(old, new, *in_capsule):
        halves = zip(nvme.compare_and_write(0, old, new), in_capsule, strict=True)
        return [step for half, how in halves for step in send(half, in_capsule=how)]

    steps = []
    for each in [
        pair(zeros, first, True, False),
        pair(first, second, False, True),
        pair(second, second, False, False),
        pair(first, zeros, True, True),
    ]:
        steps += [*each, "receive", "receive"]
    steps += [*ask(nvme.read(0, 512)), "show=512"]
    lone_half = send(nvme.compare_and_write(0, second, zeros)[0], in_capsule=True)
    queue = io_queue(guest, export, admin, *steps, lone_half[0].replace("send", "deliver"))
    assert queue.statuses == [0] * 7 + [Status.COMPARE_FAILURE, Status.FUSED_FAILED, 0]
    assert queue.memory == [second]
    admin.kill()
    wait_for_controllers(target, export, 0)
