"""A daemon with a RAM disk and a socket directory, and the virtio-blk guests connected to it."""

import contextlib
import os
from pathlib import Path

from .virtio_blk import VirtioBlk
from .waiting import wait_until

DISK_SECTORS = 8192
HOUR_US = 3_600_000_000


class VhostDaemon:
    """Get one from the `vhost` fixture."""

    def __init__(self, start_target, directory, teardown):
        self.directory = Path(directory)
        self._start_target = start_target
        self._teardown = teardown
        self.start()

    def start(self, *args, **options):
        self.target = self._start_target("-S", self.directory, *args, **options)
        self.rpc = self.target.rpc
        self.rpc("bdev_malloc_create", name="Ram", num_blocks=DISK_SECTORS, block_size=512)

    def serve(self, bdev="Ram", name="disk", **params):
        self.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=bdev, **params)

    def connect(self, name="disk", **options):
        return self._teardown.enter_context(VirtioBlk(self.directory / name, **options))

    def guest(self, bdev="Ram", name="disk", readonly=False, packed_ring=False, **options):
        self.serve(bdev, name, readonly=readonly, packed_ring=packed_ring)
        return self.connect(name, **options)

    def add_slow_disk(self, base="Ram"):
        """Its reads are prompt, and its writes are not answered until the test is long over."""
        latencies = {"avg_read_latency": 0, "p99_read_latency": 0}
        latencies |= {"avg_write_latency": HOUR_US, "p99_write_latency": HOUR_US}
        return self.rpc("bdev_delay_create", base_bdev_name=base, name="Slow", **latencies)

    def controller(self, name="disk"):
        return self.rpc("vhost_get_controllers", name=name)[0]

    def wait_for_requests(self, count, name="disk"):
        def counted():
            return sum(each["inflight_task_cnt"] for each in self.controller(name)["sessions"])

        wait_until(lambda: counted() == count, what=f"{count} requests to be in flight")

    def wait_for_log(self, text):
        wait_until(lambda: text in self.target.log(), what=f"the log to say '{text}'")

    def descriptor_count(self):
        """Leaves out RPC connections, which it closes a moment after its last reply."""
        sockets = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
        rpc = {f"socket:[{row[6]}]" for row in sockets if row[-1] == self.target.socket_path}
        count = 0
        for entry in Path(f"/proc/{self.target.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                count += os.readlink(entry) not in rpc
        return count

    def shared_mappings(self):
        """How many mappings it has of guests' memory and of in-flight areas."""
        maps = Path(f"/proc/{self.target.pid}/maps").read_text()
        return maps.count("guest-memory") + maps.count("vhost-inflight")
