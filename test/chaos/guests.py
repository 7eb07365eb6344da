"""The virtio-blk and virtio-scsi hosts. Their requests outlast a restart, as in QEMU."""

import select
import time

from harness import virtio_blk, virtio_scsi
from harness.virtqueue import MIB, TIMEOUT_S

from . import scsi
from .host import RETRY_PAUSE_S, Host, Op, Outcome

QUEUES = 2
REGIONS = ((0, 8 * MIB), (1 << 32, 8 * MIB))


class Guest(Host):
    """A cut is the death of its QEMU, and a freeze is a pause that stops its queues."""

    driver = None

    def connect(self):
        try:
            self.driver = self.DRIVER(
                self.door.daemon.sockets / self.door.name, QUEUES, regions=REGIONS
            )
        except FileNotFoundError as error:
            raise ConnectionRefusedError(str(error)) from error
        # No queue starts while the last guest has requests in a back end.
        self.wait(self.greet())

    def sockets(self):
        connection = self.driver and self.driver.socket
        return [connection] if connection else []

    def disconnect(self):
        if self.driver:
            self.driver.close()
        self.driver = None

    def wait(self, chain):
        """Only on interrupts, so that a lost one is a failure."""
        self._pause_if_told()
        self.obey()
        while not chain.done:
            poll = select.poll()
            poll.register(chain.ring.call_fd, select.POLLIN)
            poll.register(self.driver.socket, select.POLLIN)
            if not (ready := dict(poll.poll(1000 * TIMEOUT_S))):
                raise TimeoutError(f"no interrupt, and the request is done: {chain.done}")
            chain.ring.interrupts()
            if self.driver.socket.fileno() in ready:
                self._reconnect(ConnectionResetError("the back end closed the socket"))

    def _pause_if_told(self):
        if not self.should_freeze or self.should_cut:
            return
        try:
            self.driver.stop()
            self.obey()
            self.driver.start()
        except ConnectionAbortedError:
            raise
        except ConnectionError as error:
            self._reconnect(error)

    def _reconnect(self, error):
        self.counts["connections resumed"] += 1
        while not (self.was_severed or self.should_stay_away or self.should_stop):
            self.check_loss(error)
            try:
                with self.closing:
                    self.driver.disconnect()
                self.driver.reconnect()
                return
            except (ConnectionError, FileNotFoundError) as next_error:
                error = next_error
                time.sleep(RETRY_PAUSE_S)
        raise ConnectionAbortedError("the guest is gone")

    def _placement(self):
        return {"queue": self.random.randrange(QUEUES), "indirect": self.random.random() < 0.5}


class BlkGuest(Guest):
    PROTOCOL = "virtio-blk"
    DRIVER = virtio_blk.VirtioBlk

    def greet(self):
        return self.driver.submit(virtio_blk.GET_ID, read_size=20)

    def send(self, command):
        sector = command.lba * command.unit.disk.block_size // virtio_blk.SECTOR
        extent = virtio_blk.RANGE.pack(sector, command.size // virtio_blk.SECTOR, 0)
        match command.op:
            case Op.READ:
                request = virtio_blk.IN, sector, b"", command.size
            case Op.WRITE | Op.WRITE_FUA:  # virtio-blk has no FUA.
                request = virtio_blk.OUT, sector, command.data
            case Op.ZERO:
                request = virtio_blk.WRITE_ZEROES, 0, extent
            case Op.UNMAP:
                request = virtio_blk.DISCARD, 0, extent
            case Op.FLUSH:
                request = (virtio_blk.FLUSH,)
        return self.driver.submit(*request, **self._placement())

    def outcome(self, chain):
        if not chain.done:
            return None
        status, data, _ = virtio_blk.answer(chain)
        return Outcome(data) if status == virtio_blk.OK else Outcome(error=f"status {status}")


class ScsiGuest(Guest):
    PROTOCOL = "virtio-scsi"
    DRIVER = virtio_scsi.VirtioScsi

    def greet(self):
        return self.driver.submit(virtio_scsi.TEST_UNIT_READY)

    def send(self, command):
        target = command.unit.number
        return self.driver.submit(*scsi.encode(command), target=target, **self._placement())

    def outcome(self, chain):
        if not chain.done:
            return None
        answer = virtio_scsi.answer(chain)
        return scsi.decode(answer, f"response {answer.response}, status {answer.status:#x}")
