"""The NVMe/TCP and iSCSI hosts. Each connection has settings of its own."""

import errno
import itertools

from harness import RpcError, iscsi, nvme, wait_until
from harness.nvme import Status
from harness.nvme_pdu import BOTH_DIGESTS
from harness.nvme_tcp import CommandError, Controller

from . import scsi
from .host import Host, Op, Outcome


class TcpHost(Host):
    def __init__(self, name, door, listener, *args):
        super().__init__(name, door, *args)
        self.listener = listener
        self.streams = []

    def sockets(self):
        return [stream.socket for stream in self.streams]

    def disconnect(self):
        while self.streams:
            self.streams.pop().close(reset=self.random.random() < 0.5)


class NvmeHost(TcpHost):
    PROTOCOL = "NVMe/TCP"

    def connect(self):
        hostnqn = f"nqn.2016-06.io.keelway:{self.name}"
        # Connect waits for a lost connection's writes, but only if the target knows of the loss.
        wait_until(lambda: self._is_forgotten(hostnqn), what="the old controller to go")
        while not self.streams:
            try:
                self._associate(hostnqn)
            except CommandError as error:
                if error.status != Status.CONNECT_CONTROLLER_BUSY:
                    raise ConnectionRefusedError(str(error)) from error

    def _is_forgotten(self, hostnqn):
        try:
            listed = self.door.daemon.rpc("nvmf_subsystem_get_controllers", nqn=self.door.nqn)
        except (ConnectionError, FileNotFoundError):
            return self.should_stop
        except RpcError as error:
            if error.code == -errno.EAGAIN:
                return False
            raise ConnectionRefusedError(str(error)) from error
        return all(each["hostnqn"] != hostnqn for each in listed)

    def _associate(self, hostnqn):
        choice = self.random.choice
        controller = Controller(self.listener, hostnqn=hostnqn, digests=choice([0, BOTH_DIGESTS]))
        try:
            for _ in range(2):
                queue = controller.io_queue(depth=31, flow_control=choice([False, True]))
                self.interrupt_sends(queue)
            controller.admin.submit(nvme.async_event())
        except BaseException:
            controller.close()
            raise
        self._queues = itertools.cycle(controller.queues[1:])
        self.streams = controller.queues

    def send(self, command):
        # In turns, so that a sweep has each reactor open its channel to each disk.
        queue = next(self._queues)
        return queue, queue.submit(self._encode(command))

    @staticmethod
    def _encode(command):
        nsid = command.unit.number
        where = {"nsid": nsid, "block_size": command.unit.disk.block_size}
        match command.op:
            case Op.READ:
                return nvme.read(command.lba, command.size, **where)
            case Op.WRITE | Op.WRITE_FUA:
                return nvme.write(
                    command.lba, command.data, fua=command.op is Op.WRITE_FUA, **where
                )
            case Op.ZERO:
                return nvme.write_zeroes(command.lba, command.count, nsid=nsid)
            case Op.UNMAP:
                return nvme.dataset_management([(command.lba, command.count)], nsid=nsid)
            case Op.FLUSH:
                return nvme.flush(nsid)

    def wait(self, ticket):
        queue, request = ticket
        queue.wait(request)

    def outcome(self, ticket):
        _, request = ticket
        if request.status is None:
            return None
        if request.status == Status.SUCCESS:
            return Outcome(request.data)
        return Outcome(error=f"status {request.status:#x}")


class IscsiHost(TcpHost):
    PROTOCOL = "iSCSI"

    def connect(self):
        keys = self.random.choice(list(iscsi.TRANSFER_MODES.values()))
        keys = keys | self.random.choice([{}, iscsi.DIGESTS])
        keys["MaxRecvDataSegmentLength"] = self.random.choice([8192, 262144])
        # With the same ISID, a login is answered only when the old session's I/O has ended.
        session = iscsi.Initiator(self.listener, f"{iscsi.NODE_BASE}:{self.name}", isid=1 << 47)
        try:
            session.login(**keys)
        except iscsi.LoginError as error:
            raise ConnectionRefusedError(str(error)) from error
        self.interrupt_sends(session)
        self.streams = [session]

    def send(self, command):
        cdb, data, read_size = scsi.encode(command)
        return self.streams[0].submit(cdb, data, read=read_size, lun=command.unit.number)

    def wait(self, ticket):
        self.streams[0].wait(ticket)

    def outcome(self, ticket):
        return None if ticket.status is None else scsi.decode(ticket, f"status {ticket.status:#x}")
