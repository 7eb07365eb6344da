"""Opens NVMe/TCP queues and leaves them idle, to see what each costs the target."""

import contextlib
import socket
import struct
import uuid

from .model import BenchError, Metrics
from .targets import Export, RpcTarget

QUEUE_ENTRIES = 128
ADMIN_ENTRIES = 32
ANY_CONTROLLER = 0xFFFF
FABRICS, PROPERTY_SET, CONNECT = 0x7F, 0, 1
CC_OFFSET, CC_ENABLED = 0x14, 0x460001
IC_BYTES, CAPSULE_BYTES, RESPONSE_BYTES = 128, 72, 24
CAPSULE_PDU, USES_SGL, IN_CAPSULE_SGL = 4, 0x40, 0x01


def _receive(connection: socket.socket, size: int) -> bytes:
    with connection.makefile("rb") as stream:
        data = stream.read(size)
    if len(data) < size:
        raise BenchError("the target closed an idle connection")
    return data


def _fabrics(connection: socket.socket, kind: int, fields: bytes, data: bytes = b"") -> int:
    offset = CAPSULE_BYTES if data else 0
    header = struct.pack("<4BI", CAPSULE_PDU, 0, CAPSULE_BYTES, offset, CAPSULE_BYTES + len(data))
    command = struct.pack("<BBHB27xI3xB", FABRICS, USES_SGL, 0, kind, len(data), IN_CAPSULE_SGL)
    connection.sendall(header + command + fields.ljust(24, b"\0") + data)
    result, status = struct.unpack("<8xH12xH", _receive(connection, RESPONSE_BYTES))
    if status >> 1:
        raise BenchError(f"the target refused an idle connection with status {status >> 1:#x}")
    return int(result)


def kib_per_connection(target: RpcTarget, export: Export, count: int) -> Metrics:
    host = uuid.uuid4()
    names = export.nqn.encode(), f"nqn.2014-08.org.nvmexpress:uuid:{host}".encode()
    with contextlib.ExitStack() as stack:

        def connect(queue: int, entries: int, controller: int) -> tuple[socket.socket, int]:
            connection = socket.create_connection((export.address, export.port), timeout=30)
            stack.enter_context(connection)
            connection.sendall(struct.pack("<4BI120x", 0, 0, IC_BYTES, 0, IC_BYTES))
            _receive(connection, IC_BYTES)
            data = struct.pack("<16sH238x256s256s256x", host.bytes, controller, *names)
            fields = struct.pack("<3H", 0, queue, entries - 1)
            return connection, _fabrics(connection, CONNECT, fields, data)

        admin, controller = connect(0, ADMIN_ENTRIES, ANY_CONTROLLER)
        _fabrics(admin, PROPERTY_SET, struct.pack("<4xIQ", CC_OFFSET, CC_ENABLED))
        # The first queue also pays for what all of them share.
        connect(1, QUEUE_ENTRIES, controller)
        before = target.resident_kib()
        for queue in range(2, count + 2):
            connect(queue, QUEUE_ENTRIES, controller)
        return {"kib_per_connection": (target.resident_kib() - before) / count}
