"""What NVMe/TCP and iSCSI share: a TCP connection to a target, and CRC-32C digests."""

import ctypes
import select
import socket
import struct

TIMEOUT_S = 30
IP_BIND_ADDRESS_NO_PORT = 24

_crc = ctypes.CDLL("libisal.so.2").crc32_iscsi
_crc.argtypes = (ctypes.c_char_p, ctypes.c_int, ctypes.c_uint32)
_crc.restype = ctypes.c_uint32


def digest(data):
    return struct.pack("<I", _crc(bytes(data), len(data), 0xFFFFFFFF) ^ 0xFFFFFFFF)


assert digest(bytes(32)) == bytes.fromhex("aa36918a"), "RFC 3720, B.4"


class ClosedError(ConnectionError):
    """The target closed or reset the connection."""


def receive(connection, size):
    """Exactly `size` bytes, from a blocking socket."""
    data = bytearray()
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionResetError("the peer closed the connection")
        data += more
    return bytes(data)


class Stream:
    def __init__(self, address, port, *, receive_buffer=None, source=None):
        self.socket = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        self._input = bytearray()
        self._ended = False
        try:
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if receive_buffer:
                self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            if source:
                # A port that bind() picks is denied to every connect() until TIME_WAIT is over.
                self.socket.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
                self.socket.bind((source, 0))
            self.socket.settimeout(TIMEOUT_S)
            self.socket.connect((address, int(port)))
        except OSError:
            self.socket.close()
            raise
        self.socket.setblocking(False)
        self.local_port = self.socket.getsockname()[1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self, reset=False):
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.socket.close()

    def send(self, data):
        """Takes in what arrives while the socket is full, so that a pipeline cannot deadlock."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except BlockingIOError:
                self._wait(select.POLLIN | select.POLLOUT)
            except ConnectionError as error:
                raise ClosedError(str(error)) from None

    def wait_closed(self):
        """Waits for the target to close, and returns the bytes that were not parsed."""
        while not self._ended:
            self._wait(select.POLLIN)
        return bytes(self._input)

    def _fill(self, size):
        while len(self._input) < size:
            if self._ended:
                raise ClosedError(f"closed by the target, {len(self._input)} bytes into a PDU")
            self._wait(select.POLLIN)

    def _take(self, size):
        self._fill(size)
        taken = bytes(self._input[:size])
        del self._input[:size]
        return taken

    def _wait(self, events):
        poller = select.poll()
        poller.register(self.socket, events)
        if not poller.poll(TIMEOUT_S * 1000):
            raise TimeoutError(f"the target did nothing for {TIMEOUT_S} s")
        try:
            chunk = self.socket.recv(1 << 18)
        except BlockingIOError:
            return
        except ConnectionError:
            chunk = b""
        self._input += chunk
        self._ended = not chunk
