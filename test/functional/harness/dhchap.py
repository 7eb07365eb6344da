"""DH-HMAC-CHAP at both ends, in plain Python arithmetic that shares nothing with our C code."""

import base64
import functools
import hashlib
import hmac
import secrets
import struct
import zlib
from dataclasses import dataclass, field
from enum import IntEnum

from . import nvme

HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
# RFC 7919: each group's bits, and the offset that makes its prime a safe one.
FFDHE = {
    1: (2048, 560316),
    2: (3072, 2625351),
    3: (4096, 5736041),
    4: (6144, 15705020),
    5: (8192, 10965728),
}
GROUPS = {0: "null"} | {group: f"ffdhe{bits}" for group, (bits, _) in FFDHE.items()}
REQUIRED = 1 << 17
PROTOCOL = 0xE9010100
HEAD = struct.Struct("<2s2xHBxBBHI")
NEGOTIATE, FAILURE2, FAILURE1 = b"\0\0", b"\0\xf0", b"\0\xf1"
CHALLENGE, REPLY, SUCCESS1, SUCCESS2 = (bytes([1, step]) for step in range(1, 5))


class Reason(IntEnum):
    FAILED = 1
    PROTOCOL = 2
    SECURE_CHANNEL = 3
    HASH = 4
    GROUP = 5
    PAYLOAD = 6
    MESSAGE = 7


class RefusedError(Exception):
    """Its argument is the Failure's Reason."""

    def __str__(self):
        return self.args[0].name


@dataclass(frozen=True)
class Key:
    transform: int = 0
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    @property
    def text(self):
        encoded = base64.b64encode(self.secret + struct.pack("<I", zlib.crc32(self.secret)))
        return f"DHHC-1:{self.transform:02}:{encoded.decode()}:"

    def bound_to(self, nqn):
        if not self.transform:
            return self.secret
        return hmac.digest(self.secret, f"{nqn}NVMe-over-Fabrics".encode(), HASHES[self.transform])


def key_file(directory, text):
    path = directory / f"key-{secrets.token_hex(4)}"
    path.touch(0o600)
    path.write_text(f"{text}\n")
    return path


def add_key(target, directory, key):
    """Returns its name, or None for no key."""
    if key is None:
        return None
    path = key_file(directory, key.text)
    target.rpc("keyring_file_add_key", name=path.name, path=path)
    return path.name


def key_params(target, directory, key, ctrlr_key=None):
    """Adds the keys, and returns the parameters that name them."""
    keys = {"dhchap_key": key, "dhchap_ctrlr_key": ctrlr_key}
    return {name: add_key(target, directory, each) for name, each in keys.items() if each}


@functools.cache
def prime(group):
    bits, offset = FFDHE[group]
    term, e, n = 1 << bits, 0, 0
    while term:
        e, n = e + term, n + 1
        term //= n
    return (1 << bits) - (1 << bits - 64) + ((e >> 130) + offset << 64) - 1


def send(message):
    return nvme.Command(0x7F, 0x05, (PROTOCOL, len(message)), message)


def receive(length=4096):
    return nvme.Command(0x7F, 0x06, (PROTOCOL, length), length=length)


def fetch(queue):
    message = queue.run(receive()).data
    if message[:2] == FAILURE1:
        assert message[6] == 1
        raise RefusedError(Reason(message[7]))
    return message


class Transaction:
    def __init__(self, hostnqn, subnqn, key, ctrlr_key=None, hash_id=1, group=0):
        self.hostnqn, self.subnqn = hostnqn, subnqn
        self.key, self.ctrlr_key = key, ctrlr_key
        self.id = secrets.randbits(16)
        self.hash_id, self.group = hash_id, group
        self.exponent = secrets.randbits(64) + 2  # Short, to be quick.
        self.shared = b""
        self.to_host = self.to_ctrlr = None  # (sequence number, challenge)

    @property
    def size(self):
        return hashlib.new(HASHES[self.hash_id]).digest_size

    def power(self, base):
        if not self.group:
            return b""
        return pow(base, self.exponent, prime(self.group)).to_bytes(FFDHE[self.group][0] // 8)

    def new_challenge(self):
        return secrets.randbits(31) + 1, secrets.token_bytes(self.size)

    def _response(self, key, challenge, role, own, other):
        name = HASHES[self.hash_id]
        sequence, value = challenge
        if self.group:
            value = hmac.digest(hashlib.new(name, self.shared).digest(), value, name)
        text = value + struct.pack("<IHx", sequence, self.id) + f"{role}{own}\0{other}".encode()
        return hmac.digest(key.bound_to(own), text, name)

    def host_response(self):
        return self._response(self.key, self.to_host, "HostHost", self.hostnqn, self.subnqn)

    def ctrlr_response(self):
        names = self.subnqn, self.hostnqn
        return self._response(self.ctrlr_key, self.to_ctrlr, "Controller", *names)


class Host(Transaction):
    def negotiate(self, hashes=None, groups=None):
        hashes, groups = bytes(hashes or [self.hash_id]), bytes(groups or [self.group])
        offer = struct.pack("<BxBB30s30s", 1, len(hashes), len(groups), hashes, groups)
        return struct.pack("<2s2xHBB", NEGOTIATE, self.id, 0, 1) + offer

    def reply(self, challenge):
        kind, tid, size, self.hash_id, self.group, length, sequence = HEAD.unpack_from(challenge)
        assert (kind, tid, size) == (CHALLENGE, self.id, self.size) and sequence != 0
        self.to_host = sequence, challenge[16 : 16 + size]
        self.shared = self.power(int.from_bytes(challenge[16 + size : 16 + size + length]))
        self.to_ctrlr = self.new_challenge() if self.ctrlr_key else (0, bytes(size))
        value = self.power(2)
        assert len(value) == length
        head = HEAD.pack(REPLY, tid, size, bool(self.ctrlr_key), 0, length, self.to_ctrlr[0])
        return head + self.host_response() + self.to_ctrlr[1] + value

    def begin(self, queue, **offers):
        """Returns the Reply, unsent."""
        queue.run(send(self.negotiate(**offers)))
        return self.reply(fetch(queue))

    def finish(self, queue, reply):
        queue.run(send(reply))
        success = fetch(queue)
        is_mutual = bool(self.ctrlr_key)
        assert success[:16] == HEAD.pack(SUCCESS1, self.id, self.size, is_mutual, 0, 0, 0)
        assert success[16:].rstrip(b"\0") == (
            self.ctrlr_response().rstrip(b"\0") if is_mutual else b""
        )
        if is_mutual:
            queue.run(send(HEAD.pack(SUCCESS2, self.id, 0, 0, 0, 0, 0)))

    def run(self, queue, **offers):
        self.finish(queue, self.begin(queue, **offers))


class Controller(Transaction):
    def challenge(self, negotiate):
        assert (negotiate[:2], len(negotiate), negotiate[6:9]) == (NEGOTIATE, 72, b"\0\1\1")
        (self.id,) = struct.unpack_from("<H", negotiate, 4)
        self.to_host = sequence, nonce = self.new_challenge()
        value = self.power(2)
        choice = self.size, self.hash_id, self.group
        return HEAD.pack(CHALLENGE, self.id, *choice, len(value), sequence) + nonce + value

    def success(self, reply):
        kind, tid, size, is_mutual, _, length, sequence = HEAD.unpack_from(reply)
        assert (kind, tid, size, len(reply)) == (REPLY, self.id, self.size, 16 + 2 * size + length)
        self.shared = self.power(int.from_bytes(reply[16 + 2 * size :]))
        assert reply[16 : 16 + size] == self.host_response()
        assert bool(sequence) == is_mutual == bool(self.ctrlr_key)
        self.to_ctrlr = sequence, reply[16 + size : 16 + 2 * size]
        response = self.ctrlr_response() if is_mutual else b""
        return HEAD.pack(SUCCESS1, tid, size, is_mutual, 0, 0, 0) + response


def patched(message, offset, replacement):
    return message[:offset] + replacement + message[offset + len(replacement) :]
