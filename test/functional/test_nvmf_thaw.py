"""A target that was frozen past the keep-alive time runs nothing that it finds in its sockets."""

import os
import signal
import time

import pytest

from harness import nvme
from harness.nvmf import KIB, add_disk, wait_for_controllers

pytest_plugins = ["harness.nvmf_fixtures"]

KEEP_ALIVE_MS = 2000
OLD = b"\x01" * 4 * KIB


@pytest.mark.sanitize
def test_neither_old_writes_nor_an_old_keep_alive_count(start_target, attach, tmp_path):
    cores = sorted(os.sched_getaffinity(0))[:2]
    target = start_target(cpumask=str(cores).replace(" ", ""))
    disks = [add_disk(target, kind, tmp_path, kind) for kind in ("aio", "malloc")]
    export = target.export(*disks, min_kato=100, kas=1)
    controller = attach(export, kato_ms=KEEP_ALIVE_MS)
    # With two reactors, one of these is not beside the admin queue and its timer.
    queues = [controller.io_queue() for _ in cores]
    controller.admin.run(nvme.keep_alive())

    target.process.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(target.pid, os.WUNTRACED)
        controller.admin.submit(nvme.keep_alive())
        for lba, queue in enumerate(queues):
            queue.submit_all([nvme.write(lba, OLD, nsid=nsid) for nsid in (1, 2)])
        # The target's clock is calibrated only roughly.
        time.sleep(1.1 * KEEP_ALIVE_MS / 1000)
    finally:
        target.process.send_signal(signal.SIGCONT)

    wait_for_controllers(target, export, 0)
    queue = attach(export).io_queue()
    for nsid in (1, 2):
        assert queue.run(nvme.read(0, 8 * KIB, nsid=nsid)).data == bytes(8 * KIB)
