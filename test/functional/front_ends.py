"""A host on each front end, behind one interface. Each is a context manager that exports a bdev.

Commands cover one block. They return the protocol's own status, for which each class has names.
`durable_ways` are its ways to make a change last. Each takes a block's number, its present
contents and new ones, and returns a status and what the block must then hold.
"""

import contextlib
import struct
from dataclasses import replace

from bdevs import describe
from harness import iscsi, nvme, virtio_blk, wait_until
from harness.nvme import Status
from harness.nvme_tcp import Controller
from harness.virtio_scsi import TEST_UNIT_READY, VirtioScsi, read_cdb, write_cdb


class Host(contextlib.ExitStack):
    def __init__(self, vhost, bdev):
        super().__init__()
        self.vhost = vhost
        self.rpc = vhost.rpc
        self.bdev = bdev
        self.block_size = describe(vhost.target, bdev)["block_size"]

    def __enter__(self):
        try:
            self.connect()
        except BaseException:
            self.close()
            raise
        return self

    def write_and_flush(self, block, old, new):
        assert self.write(block, new) == self.OK
        return self.flush(), new

    def write_with_fua(self, block, old, new):
        return self.write(block, new, fua=True), new


class NvmeHost(Host):
    OK, FULL = Status.SUCCESS, Status.CAPACITY_EXCEEDED
    READ_ERROR, WRITE_ERROR = Status.READ_ERROR, Status.WRITE_FAULT

    def connect(self):
        export = self.vhost.target.export(self.bdev)
        self.callback(self.rpc, "nvmf_delete_subsystem", nqn=export.nqn)
        self.controller = self.enter_context(Controller(export))
        self.queue = self.controller.io_queue()
        self.durable_ways = [
            self.write_and_flush,
            self.write_with_fua,
            self.write_and_read_with_fua,
            self.zero_with_fua,
            self.deallocate_with_fua,
            self.copy_with_fua,
            self.compare_and_write_with_fua,
            self.write_and_shut_down,
        ]

    def _status(self, command):
        return self.queue.execute(command).status

    def read(self, block, fua=False):
        return self._status(nvme.read(block, self.block_size, block_size=self.block_size, fua=fua))

    def write(self, block, data, fua=False):
        return self._status(nvme.write(block, data, block_size=self.block_size, fua=fua))

    def flush(self):
        return self._status(nvme.flush())

    def write_and_read_with_fua(self, block, old, new):
        assert self.write(block, new) == self.OK
        return self.read(block, fua=True), new

    def zero_with_fua(self, block, old, new):
        return self._status(nvme.write_zeroes(block, 1, fua=True)), bytes(len(new))

    def deallocate_with_fua(self, block, old, new):
        return self._status(nvme.write_zeroes(block, 1, deallocate=True, fua=True)), bytes(len(new))

    def copy_with_fua(self, block, old, new):
        assert self.write(0, new) == self.OK
        return self._status(nvme.copy(block, [(0, 1)], fua=True)), new

    def compare_and_write_with_fua(self, block, old, new):
        compare, write = nvme.compare_and_write(block, old, new, block_size=self.block_size)
        forced = replace(write, dwords=(*write.dwords[:2], 1 << 30))
        pair = self.queue.submit_all([compare, forced])
        return max(self.queue.wait(each).status for each in pair), new

    def write_and_shut_down(self, block, old, new):
        assert self.write(block, new) == self.OK
        self.controller.shut_down()
        return self.OK, new


class ScsiHost(Host):
    OK, FULL = None, (0x7, 0x27, 0x07)
    READ_ERROR, WRITE_ERROR = (0x3, 0x11, 0x00), (0x3, 0x0C, 0x00)
    FUA = 0x08

    @property
    def durable_ways(self):
        return [
            self.write_and_flush,
            self.write_and_flush_with_immed,
            self.write_with_fua,
            self.write_and_verify,
            self.compare_and_write_with_fua,
            self.write_and_stop,
        ]

    def _status(self, cdb, data=b"", read_size=0):
        answer = self.run(cdb, data, read_size)
        assert answer.good or answer.sense_code, answer
        return answer.sense_code

    def read(self, block):
        return self._status(read_cdb(block, 1), read_size=self.block_size)

    def write(self, block, data, fua=False):
        return self._status(bytes([0x2A, self.FUA * fua]) + write_cdb(block, 1)[2:], data)

    def flush(self):
        return self._status(b"\x35" + bytes(9))

    def write_and_flush_with_immed(self, block, old, new):
        assert self.write(block, new) == self.OK
        return self._status(struct.pack(">BBQI2x", 0x91, 0x02, block, 1)), new

    def write_and_verify(self, block, old, new):
        return self._status(b"\x2e" + write_cdb(block, 1)[1:], new), new

    def compare_and_write_with_fua(self, block, old, new):
        return self._status(struct.pack(">BBQI2x", 0x89, self.FUA, block, 1), old + new), new

    def write_and_stop(self, block, old, new):
        assert self.write(block, new) == self.OK
        return self._status(b"\x1b" + bytes(5)), new


class IscsiHost(ScsiHost):
    def connect(self):
        node = iscsi.export(self.vhost.target, self.bdev)
        self.callback(self.rpc, "iscsi_delete_target_node", name=node.name)
        self.session = self.enter_context(iscsi.Initiator(node)).login()
        self.session.ready()

    def run(self, cdb, data=b"", read_size=0):
        return self.session.run(cdb, data, read=read_size)


class VirtioHost(Host):
    def _plug(self, driver, **options):
        self.callback(self._delete_controller)
        self.driver = self.enter_context(driver(self.vhost.directory / "disk", **options))

    def _delete_controller(self):
        wait_until(lambda: not self.vhost.controller()["sessions"], what="the session to end")
        self.rpc("vhost_delete_controller", ctrlr="disk")


class VirtioScsiHost(ScsiHost, VirtioHost):
    def connect(self):
        self.rpc("vhost_create_scsi_controller", ctrlr="disk")
        place = {"ctrlr": "disk", "scsi_target_num": 0}
        self.rpc("vhost_scsi_controller_add_target", bdev_name=self.bdev, **place)
        self._plug(VirtioScsi)
        self.callback(self.rpc, "vhost_scsi_controller_remove_target", **place)
        self.run(TEST_UNIT_READY)

    def run(self, cdb, data=b"", read_size=0):
        return self.driver.run(cdb, data, read_size)


class VirtioBlkHost(VirtioHost):
    OK = virtio_blk.OK
    FULL = READ_ERROR = WRITE_ERROR = virtio_blk.IOERR
    WITHOUT = 0

    @property
    def durable_ways(self):
        return [self.write_and_flush]

    def connect(self):
        self.vhost.serve(self.bdev)
        self._plug(virtio_blk.VirtioBlk, without=self.WITHOUT)
        self.sectors = self.block_size // virtio_blk.SECTOR

    def read(self, block):
        sector = block * self.sectors
        return self.driver.run(virtio_blk.IN, sector, read_size=self.block_size).status

    def write(self, block, data):
        return self.driver.run(virtio_blk.OUT, block * self.sectors, data).status

    def flush(self):
        return self.driver.run(virtio_blk.FLUSH).status


class WriteThroughHost(VirtioBlkHost):
    """A driver that knows of no flush, for which every write must last."""

    WITHOUT = virtio_blk.F_FLUSH

    @property
    def durable_ways(self):
        return [self.write_through, self.zero_through]

    def write_through(self, block, old, new):
        return self.write(block, new), new

    def zero_through(self, block, old, new):
        blocks = virtio_blk.RANGE.pack(block * self.sectors, self.sectors, 0)
        return self.driver.run(virtio_blk.WRITE_ZEROES, data=blocks).status, bytes(len(new))


CACHING_HOSTS = [NvmeHost, IscsiHost, VirtioScsiHost, VirtioBlkHost]
