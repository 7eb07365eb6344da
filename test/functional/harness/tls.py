"""NVMe/TCP's TLS keys worked out in Python, and OpenSSL's command line as the other end."""

import base64
import contextlib
import dataclasses
import hmac
import os
import socket
import subprocess
import threading
import zlib

from .nvmf import allow_only, unlisten
from .waiting import wait_until

# By the key's length: NVMe's number for the hash, its name, and the suite's name and code.
SUITES = {
    32: (1, "sha256", "TLS_AES_128_GCM_SHA256", b"\x13\x01"),
    48: (2, "sha384", "TLS_AES_256_GCM_SHA384", b"\x13\x02"),
}


@dataclasses.dataclass(frozen=True)
class Psk:
    identity: str
    key: bytes

    def openssl_flags(self, directory):
        """OpenSSL takes a key for SHA-384 only as a session, in ASN.1."""
        _, _, suite, code = SUITES[len(self.key)]
        fields = ((2, b"\1"), (2, b"\3\4"), (4, code), (4, b""), (4, self.key))
        body = b"".join(bytes([tag, len(value)]) + value for tag, value in fields)
        text = base64.encodebytes(bytes([0x30, len(body)]) + body).decode()
        mark = "-----{} SSL SESSION PARAMETERS-----\n".format
        path = directory / f"session-{os.urandom(4).hex()}.pem"
        path.write_text(mark("BEGIN") + text + mark("END"))
        key = ["-psk_identity", self.identity, "-psk_session", path]
        return ["-tls1_3", "-ciphersuites", suite, *key]


def _transform(key, label, context, old):
    name, label, context = SUITES[len(key)][1], f"tls13 {label}".encode(), context.encode()
    if old:
        info = bytes([len(key), 0]) + label + context
    else:
        info = bytes([0, len(key), len(label)]) + label + bytes([len(context)]) + context
    return hmac.digest(hmac.digest(b"", key, name), info + b"\1", name)


class Key:
    """A configured key. `hashed` is false for one that is the retained key already."""

    def __init__(self, secret=None, hashed=True):
        self.secret = secret or os.urandom(32)
        self.hashed = hashed
        self.hash = SUITES[len(self.secret)][0]
        self.encoded = base64.b64encode(
            self.secret + zlib.crc32(self.secret).to_bytes(4, "little")
        ).decode()

    def write(self, path):
        path.touch(0o600)
        path.write_text(f"NVMeTLSkey-1:{self.hash * self.hashed:02}:{self.encoded}:\n")
        return str(path)

    def derive(self, hostnqn, subnqn, version=1, old=False):
        """`old` is the way of libnvme up to 1.15."""
        key = _transform(self.secret, "HostNQN", hostnqn, old) if self.hashed else self.secret
        identity = context = f"NVMe{version}R{self.hash:02} {hostnqn} {subnqn}"
        if version == 1:
            message = f"{hostnqn} {subnqn} NVMe-over-Fabrics".encode()
            digest = base64.b64encode(hmac.digest(key, message, SUITES[len(key)][1])).decode()
            identity, context = f"{identity} {digest}", f"{self.hash:02} {digest}"
        return Psk(identity, _transform(key, "nvme-tls-psk", context, old))


def listen_securely(target, export):
    where = {"nqn": export.nqn, "listen_address": export.listen_address}
    target.rpc("nvmf_subsystem_add_listener", **where, secure_channel=True)
    return export


def secure(target, export, hostnqn, psk):
    """Turns an open export into one that only this host reaches, and only under TLS."""
    unlisten(target, export)
    allow_only(target, export)
    target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=hostnqn, psk=psk)
    return listen_securely(target, export)


@contextlib.contextmanager
def tunnel(export, psk, directory, *flags):
    """Yields a plain Export, each connection to which an `openssl s_client` carries under TLS."""
    command = ["openssl", "s_client", "-connect", f"{export.address}:{export.port}"]
    command += ["-quiet", "-no_ign_eof", "-nocommands", *psk.openssl_flags(directory), *flags]
    clients = []

    def serve(listener):
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    clients.append(subprocess.Popen(command, stdin=connection, stdout=connection))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=serve, args=(listener,))
        thread.start()
        try:
            yield dataclasses.replace(export, port=listener.getsockname()[1])
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            for client in clients:
                client.kill()
                client.wait()


def wait_for_log(target, text):
    wait_until(lambda: text in target.log(), what=f"'{text}' in the log")
