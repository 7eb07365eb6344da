"""Storage with a volatile cache that a test controls, as a file, a device or an NVMe/TCP target."""

import contextlib
import ctypes
import errno
import os
import select
import stat
import struct
import subprocess
import tempfile
import threading

import pytest

from .mock_target import DO_NOT_RETRY, Disk, MockTarget
from .nvme import Status

SIZE = 1 << 20
FUA = 1 << 30


class Medium:
    """`cache` is what reads see, and `stable` what a power cut would leave.

    `errors` maps "read", "write" or "sync" to the errno that each such operation raises.
    """

    def __init__(self):
        self.stable = bytearray(os.urandom(SIZE))
        self.cache = bytearray(self.stable)
        self.errors = {}
        self._changed = threading.Condition()
        self._holds = self._is_held = False

    def _check(self, operation):
        if code := self.errors.get(operation):
            raise OSError(code, operation)

    def read(self, offset, length):
        self._check("read")
        return self.cache[offset : offset + length]

    def write(self, offset, data):
        self._check("write")
        assert offset + len(data) <= SIZE
        self.cache[offset : offset + len(data)] = data

    def sync(self, offset=0, length=SIZE):
        """One that fails drops the cache, so that the next has nothing to complain of."""
        with self._changed:
            self._is_held = self._holds
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._is_held)
            if "sync" in self.errors:
                self.cache[:] = self.stable
            self._check("sync")
            self.stable[offset : offset + length] = self.cache[offset : offset + length]

    @contextlib.contextmanager
    def holding_syncs(self):
        """Meanwhile each sync waits for release()."""
        self._holds = True
        try:
            yield
        finally:
            self._holds = False
            self.release()

    def holds_a_sync(self, timeout):
        with self._changed:
            return self._changed.wait_for(lambda: self._is_held, timeout)

    def release(self):
        with self._changed:
            self._is_held = False
            self._changed.notify_all()

    @contextlib.contextmanager
    def failing(self, operation, code):
        self.errors[operation] = code
        try:
            yield
        finally:
            del self.errors[operation]


# From <linux/fuse.h>, protocol 7.31.
LOOKUP, FORGET, GETATTR, SETATTR, OPEN, READ, WRITE, RELEASE = 1, 2, 3, 4, 14, 15, 16, 18
FSYNC, INIT, INTERRUPT, BATCH_FORGET, FALLOCATE = 20, 26, 36, 42, 43
BIG_WRITES, ASYNC_DIO, WRITEBACK_CACHE = 1 << 5, 1 << 15, 1 << 16
REQUEST = struct.Struct("<IIQQ16x")
REPLY = struct.Struct("<IiQ")
TRANSFER = struct.Struct("<8xQI12xI4x")
MAX_WRITE = 1 << 17
MNT_DETACH = 2
ROOT_NODE, FILE_NODE = 1, 2
VALID_S = 3600


def _attributes(node):
    kind = stat.S_IFDIR if node == ROOT_NODE else stat.S_IFREG
    return struct.pack("<QQ44xII12xI4x", node, SIZE, kind | 0o700, 1, 4096)


class _FileServer:
    """A FUSE file system with one file, which goes by any name."""

    def __init__(self, medium, device, writes_back):
        self._medium = medium
        self._device = device
        self._features = BIG_WRITES | ASYNC_DIO | WRITEBACK_CACHE * writes_back

    def serve(self, stop):
        """Closing the device fails every request, so that none waits for a server that is gone."""
        poller = select.poll()
        poller.register(self._device, select.POLLIN)
        poller.register(stop, select.POLLIN)
        with self._device:
            while stop not in dict(poller.poll()):
                # The kernel may withdraw a request at any time.
                with contextlib.suppress(BlockingIOError, FileNotFoundError):
                    self._answer(os.read(self._device.fileno(), 2 * MAX_WRITE))

    def _answer(self, request):
        _, opcode, unique, node = REQUEST.unpack_from(request)
        if opcode in (FORGET, BATCH_FORGET, INTERRUPT):
            return
        try:
            code, body = 0, self._execute(opcode, node, request[REQUEST.size :])
        except OSError as error:
            code, body = error.errno, b""
        self._device.write(REPLY.pack(REPLY.size + len(body), -code, unique) + body)

    def _execute(self, opcode, node, body):
        if opcode == INIT:
            return struct.pack("<IIII4xI40x", 7, 31, 0, self._features, MAX_WRITE)
        if opcode in (GETATTR, SETATTR):
            return struct.pack("<Q8x", VALID_S) + _attributes(node)
        if opcode == LOOKUP:
            return struct.pack("<Q8xQQ8x", FILE_NODE, VALID_S, VALID_S) + _attributes(FILE_NODE)
        if opcode == OPEN:
            return bytes(16)
        if opcode == READ:
            offset, length, _ = TRANSFER.unpack_from(body)
            return self._medium.read(offset, length)
        if opcode == WRITE:
            offset, length, flags = TRANSFER.unpack_from(body)
            self._medium.write(offset, body[TRANSFER.size :])
            if flags & os.O_DSYNC:
                self._medium.sync(offset, length)
            return struct.pack("<I4x", length)
        if opcode == FALLOCATE:
            offset, length = struct.unpack_from("<8xQQ", body)
            if offset < SIZE:
                self._medium.write(offset, bytes(length))
        elif opcode == FSYNC:
            self._medium.sync()
        elif opcode != RELEASE:
            raise OSError(errno.ENOSYS, "not offered")
        return b""


@contextlib.contextmanager
def as_file(medium, writes_back=False):
    """Gives its path. With `writes_back`, cached writes wait in Linux's page cache.

    This process must not open the file: if it were killed, it might wait for its own answer.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(tempfile.TemporaryDirectory(prefix="keelway-"))
        try:
            number = os.open("/dev/fuse", os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            pytest.skip(f"no FUSE: {error}")
        device = stack.enter_context(open(number, "r+b", buffering=0))
        options = f"fd={number},rootmode={stat.S_IFDIR:o},user_id=0,group_id=0,allow_other"
        if libc.mount(b"medium", path.encode(), b"fuse", ctypes.c_ulong(0), options.encode()):
            pytest.skip(f"FUSE cannot be mounted: {os.strerror(ctypes.get_errno())}")
        stack.callback(libc.umount2, path.encode(), MNT_DETACH)
        stop = os.eventfd(0)
        stack.callback(os.close, stop)
        server = _FileServer(medium, device, writes_back)
        thread = threading.Thread(target=server.serve, args=[stop], daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(os.eventfd_write, stop, 1)
        yield f"{path}/disk"


@contextlib.contextmanager
def as_device(path, sector_size):
    """Gives a loop device on the file, which afterwards lasts for as long as it is open."""
    command = ["losetup", "--find", "--show", "--sector-size", str(sector_size), path]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        pytest.skip(result.stderr)
    device = result.stdout.strip()
    try:
        yield device
    finally:
        subprocess.run(["losetup", "--detach", device], check=True)


def as_target(medium, has_write_zeroes):
    """A MockTarget with blocks of 512 bytes."""
    statuses = {
        ("read", errno.EIO): Status.READ_ERROR,
        ("write", errno.EIO): Status.WRITE_FAULT,
        ("sync", errno.EIO): Status.WRITE_FAULT,
        ("write", errno.ENOSPC): Status.CAPACITY_EXCEEDED,
    }

    def execute(link, command):
        offset, length = command.dwords[0] * 512, ((command.dwords[2] & 0xFFFF) + 1) * 512
        try:
            if command.name == "flush":
                medium.sync()
            elif command.name != "read":
                medium.write(offset, command.data or bytes(length))
            if command.dwords[2] & FUA:
                medium.sync(offset, length)
            if command.name == "read":
                link.answer(command, medium.read(offset, length))
            else:
                link.succeed(command)
        except OSError as error:
            status = statuses[error.strerror, error.errno]
            link.send(link.response_pdu(command, status | DO_NOT_RETRY))

    mock = MockTarget({1: Disk(medium.cache)}, oncs=has_write_zeroes << 3, vwc=1)
    for name in ("read", "write", "write_zeroes", "flush"):
        mock.intercept(name, execute, times=1000)
    return mock
