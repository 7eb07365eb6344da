"""A make-believe successor, which can stop at any step of a live upgrade."""

import json
import os
import socket
import struct
from dataclasses import dataclass
from enum import IntEnum

from .stream import receive

HEADER = struct.Struct("=4sHHIIQ")
MAGIC = b"KWHO"
VERSION = 1
BATCH = 250
TIMEOUT_S = 60


class Kind(IntEnum):
    OFFER = 1
    READY = 2
    STATE = 3
    COMMIT = 4
    FAILURE = 5


@dataclass(frozen=True)
class Message:
    kind: Kind
    content: dict | None
    data: bytes


def encode(kind, content=None, data=b"", version=VERSION):
    text = json.dumps(content).encode() if content else b""
    return HEADER.pack(MAGIC, version, kind, 0, len(text), len(data)) + text + data


class Successor:
    """Asks for the hand-over. It closes the descriptors that it is sent, unless it `holds` them."""

    def __init__(self, target, holds=False):
        self._held = []
        self._take = self._held.append if holds else os.close
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.settimeout(TIMEOUT_S)
        self.socket.connect(target.socket_path)
        call = {"id": 1, "method": "framework_hand_over", "params": {"versions": [VERSION]}}
        self.socket.sendall(json.dumps(call).encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()
        for descriptor in self._held:
            os.close(descriptor)

    def send(self, kind):
        self.socket.sendall(encode(kind))

    def expect(self, kind):
        magic, version, got, count, text_length, data_length = HEADER.unpack(
            receive(self.socket, HEADER.size)
        )
        assert (magic, version) == (MAGIC, VERSION)
        for _ in range(0, count, BATCH):
            for descriptor in socket.recv_fds(self.socket, 1, BATCH)[1]:
                self._take(descriptor)
        text = receive(self.socket, text_length)
        message = Message(
            Kind(got), json.loads(text) if text else None, receive(self.socket, data_length)
        )
        assert message.kind == kind, message
        return message

    def pause_the_target(self):
        """Returns its state. It resumes when this is closed, or after 2 s."""
        self.expect(Kind.OFFER)
        self.send(Kind.READY)
        return self.expect(Kind.STATE)


def fail_an_upgrade(target):
    """Takes one as far as the pause, and returns once the target has resumed."""
    with Successor(target) as successor:
        successor.pause_the_target()
    target.wait_ready()
