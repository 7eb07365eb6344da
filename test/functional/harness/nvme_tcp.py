"""A raw NVMe/TCP host that shares nothing with our C code and checks all that it receives.

with Controller(target.export("Malloc0")) as controller:
    queue = controller.io_queue()
    queue.run(nvme.write(0, data))
    assert queue.run(nvme.read(0, len(data))).data == data
"""

import struct
from dataclasses import dataclass, field

from . import nvme, nvme_pdu
from .nvme import Cns, Log, Property, Status
from .nvme_pdu import HEADER_DIGEST, LAST, SUCCESS, TRANSFER, Connection, Type
from .waiting import wait_until

HOST_NQN = "nqn.2016-06.io.keelway:test-host"
ADMIN_IN_CAPSULE = 8192


class CommandError(Exception):
    def __init__(self, request):
        super().__init__(f"{request.command} failed with {request.status!r}")
        self.status = request.status
        self.do_not_retry = request.do_not_retry


@dataclass(eq=False)
class Request:
    """A submitted command, and what has come back for it."""

    command: nvme.Command
    cid: int
    in_capsule: bool
    held: bool = False  # Its R2T is left for the test to answer.
    r2t: tuple | None = None  # (tag, offset, length), while unanswered.
    r2t_count: int = 0
    solicited: int = 0
    data: bytes = field(default=b"", repr=False)
    status: Status | int | None = None
    result: int = 0
    do_not_retry: bool = False
    folded: bool = False  # Completed by its last data PDU.


class Queue(Connection):
    """A queue pair. Responses are processed only while a caller waits for one."""

    def __init__(self, address, port, *, digests=0, hpda=0, **socket_options):
        super().__init__(address, port, **socket_options)
        self.qid = 0
        self.size = None  # Until a Connect succeeds.
        self.flow_control = True
        self.in_capsule_size = ADMIN_IN_CAPSULE
        self.outstanding = {}
        self._next_cid = 1
        self._submitted = self._completed = self._consumed = 0
        try:
            self.initialize(digests, hpda)
        except BaseException:
            self.close()
            raise

    def prepare(self, command, *, held=False, cid=None):
        """Counts a command as submitted; the caller sends its capsule()."""
        while cid is None or cid in self.outstanding:
            cid, self._next_cid = self._next_cid, self._next_cid % 0xFFFE + 1
        in_capsule = command.in_capsule
        if in_capsule is None:
            in_capsule = 0 < len(command.data) <= self.in_capsule_size
        self.outstanding[cid] = Request(command, cid, in_capsule, held)
        self._submitted += 1
        return self.outstanding[cid]

    def capsule(self, request, **wrong):
        entry = request.command.pack(request.cid, request.in_capsule)
        data = request.command.data if request.in_capsule else b""
        return self._build(Type.COMMAND, entry, data, **wrong)

    def data_pdu(self, request, offset, length, **wrong):
        """An H2CData PDU for the open R2T. `wrong` may also replace cid, tag, datal and last."""
        tag, start, solicited = request.r2t
        cid, tag = wrong.pop("cid", request.cid), wrong.pop("tag", tag)
        fields = TRANSFER.pack(cid, tag, offset, wrong.pop("datal", length), 0)
        data = request.command.data[offset : offset + length].ljust(length, b"\0")
        wrong.setdefault("last", offset + length == start + solicited)
        return self._build(Type.H2C_DATA, fields, data, **wrong)

    def submit(self, command, **options):
        request = self.prepare(command, **options)
        self.send(self.capsule(request))
        return request

    def submit_all(self, commands, **options):
        """Sends the commands in one write."""
        requests = [self.prepare(command, **options) for command in commands]
        self.send(b"".join(map(self.capsule, requests)))
        return requests

    def wait(self, request):
        while request.status is None:
            self.step()
        return request

    def wait_r2t(self, request):
        """For a held request."""
        while request.r2t is None:
            assert request.status is None, f"{request.status!r} in place of an R2T"
            self.step()
        return request

    def release(self, request, pdu_size=None):
        """Answers a request's R2T, now or when it comes."""
        request.held = False
        if request.r2t:
            _, start, length = request.r2t
            end, step = start + length, pdu_size or self.max_h2c_data
            pdus = [
                self.data_pdu(request, at, min(step, end - at)) for at in range(start, end, step)
            ]
            request.r2t = None
            self.send(b"".join(pdus))
        return request

    def execute(self, command):
        """Returns the completed request, whatever its status."""
        return self.wait(self.submit(command))

    def run(self, command):
        """Returns the completed request, or raises CommandError."""
        return self.run_all([command])[0]

    def run_all(self, commands):
        requests = [self.wait(request) for request in self.submit_all(commands)]
        for request in requests:
            if request.status != Status.SUCCESS:
                raise CommandError(request)
        return requests

    def step(self):
        """Receives and processes one PDU."""
        pdu = self.receive()
        handlers = {
            Type.RESPONSE: self._on_response,
            Type.C2H_DATA: self._on_data,
            Type.R2T: self._on_r2t,
        }
        handlers[pdu.kind](pdu)

    def _build(self, kind, fields, data, **wrong):
        size = 8 + len(fields) + 4 * (self.digests & HEADER_DIGEST)
        wrong.setdefault("padding", -size % (4 * (self.cpda + 1)) if data else 0)
        return nvme_pdu.build(kind, fields, data, self.digests, **wrong)

    def _find(self, cid):
        assert cid in self.outstanding, f"command {cid} is not outstanding"
        return self.outstanding[cid]

    def _on_r2t(self, pdu):
        cid, tag, offset, length, reserved = TRANSFER.unpack(pdu.fields)
        request = self._find(cid)
        assert not request.in_capsule and request.r2t is None, "an R2T too many"
        assert (offset, reserved) == (request.solicited, 0)
        assert 0 < length <= len(request.command.data) - offset
        assert tag not in [other.r2t[0] for other in self.outstanding.values() if other.r2t]
        request.r2t = (tag, offset, length)
        request.r2t_count += 1
        request.solicited += length
        if not request.held:
            self.release(request)

    def _on_data(self, pdu):
        cid, tag, offset, length, reserved = TRANSFER.unpack(pdu.fields)
        request = self._find(cid)
        assert (tag, offset, length, reserved) == (0, len(request.data), len(pdu.data), 0)
        assert offset + length <= request.command.length and length % 4 == 0
        assert bool(pdu.flags & LAST) == (offset + length == request.command.length)
        request.data += pdu.data
        if pdu.flags & SUCCESS:
            assert pdu.flags & LAST and not self.flow_control, "SUCCESS is not allowed here"
            request.folded = True
            self._complete(request, Status.SUCCESS)

    def _on_response(self, pdu):
        result, head, qid, cid, word = struct.unpack("<QHHHH", pdu.fields)
        request = self._find(cid)
        command, code = request.command, word >> 1 & 0x7FF
        request.result, request.do_not_retry = result, bool(word >> 15)
        if code == Status.SUCCESS:
            assert word >> 1 == 0, "a success with DNR, More or a retry delay"
            assert len(request.data) == command.length, "a success without all the data"
            if (command.opcode, command.nsid) == (0x7F, 0x01):
                self._on_connected(command, head)
        self._complete(request, Status(code) if code in list(Status) else code)
        if self.size:
            assert qid in (0, self.qid)  # Reserved in some revisions of Fabrics.
            if self.flow_control:
                self._check_head(head)

    def _on_connected(self, command, head):
        self.qid = command.dwords[0] >> 16
        self.size = (command.dwords[1] & 0xFFFF) + 1
        self.flow_control = head != 0xFFFF
        assert self.flow_control or command.dwords[1] >> 18 & 1, "flow control is off unasked"
        self._submitted, self._completed = len(self.outstanding), 0

    def _check_head(self, head):
        """The head pointer has passed every completed command, and none that was never sent."""
        assert head < self.size
        self._consumed = max(self._consumed, self._completed)
        self._consumed += (head - self._consumed) % self.size
        assert self._consumed <= self._submitted, f"SQHD {head} after {self._submitted} commands"

    def _complete(self, request, status):
        request.status = status
        self._completed += 1
        del self.outstanding[request.cid]


class Controller:
    """An association with `export`, which has an address, a port and an NQN."""

    def __init__(
        self,
        export,
        *,
        nqn=None,
        hostnqn=HOST_NQN,
        kato_ms=600_000,
        enable=True,
        **queue_options,
    ):
        self.export = export
        self.nqn = nqn or export.nqn
        self.hostnqn = hostnqn
        self.queue_options = queue_options
        self.queues = []
        self.cntlid = nvme.ANY_CONTROLLER
        try:
            self.admin, result = self._connect(0, kato_ms=kato_ms, **queue_options)
            self.cntlid = result & 0xFFFF
            if enable:
                self.enable()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        for queue in reversed(self.queues):
            queue.close()

    def io_queue(self, qid=None, depth=127, **options):
        """Connects an I/O queue on which `depth` commands may be outstanding."""
        qid = qid or max(queue.qid for queue in self.queues) + 1
        queue, _ = self._connect(qid, depth, **(self.queue_options | options))
        queue.in_capsule_size = self.identify().ioccsz * 16 - 64
        return queue

    def get(self, offset):
        return self.admin.run(nvme.property_get(offset)).result

    def configure(self, cc, mask, wanted):
        """Writes CC, and polls CSTS until the bits in `mask` are as wanted."""
        self.admin.run(nvme.property_set(Property.CC, cc))
        wait_until(lambda: self.get(Property.CSTS) & mask == wanted, what=f"CSTS {wanted:#x}")

    def enable(self):
        self.configure(nvme.CC_ENABLE, 0x1, 0x1)

    def reset(self):
        self.configure(nvme.CC_ENABLE & ~1, 0x1, 0x0)

    def shut_down(self, abrupt=False):
        self.configure(nvme.CC_ENABLE | (2 if abrupt else 1) << 14, 0xC, 0x8)

    def identify(self):
        return nvme.controller_data(self.admin.run(nvme.identify(Cns.CONTROLLER)).data)

    def namespace(self, nsid=1):
        return nvme.namespace_data(self.admin.run(nvme.identify(Cns.NAMESPACE, nsid)).data)

    def namespaces(self, after=0):
        return nvme.namespace_list(self.admin.run(nvme.identify(Cns.ACTIVE_NAMESPACES, after)).data)

    def log(self, page, length, offset=0, **options):
        return self.admin.run(nvme.get_log(page, length, offset, **options)).data

    def discover(self):
        """Reads the discovery log as Linux does: the header, then the entries by offset."""
        count = nvme.discovery_header(self.log(Log.DISCOVERY, 1024, nsid=0)).numrec
        pages = (self.log(Log.DISCOVERY, 1024, 1024 * (1 + i), nsid=0) for i in range(count))
        return [nvme.discovery_entry(page) for page in pages]

    def _connect(self, qid, sqsize=31, kato_ms=0, flow_control=True, **options):
        queue = Queue(self.export.address, self.export.port, **options)
        self.queues.append(queue)
        command = nvme.connect(
            self.nqn,
            self.hostnqn,
            qid=qid,
            sqsize=sqsize,
            cntlid=self.cntlid,
            kato_ms=kato_ms,
            flow_control=flow_control,
        )
        return queue, queue.run(command).result
