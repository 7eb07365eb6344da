"""Drives rdma_probe, a bare RDMA host, in a guest."""

import signal
import struct

from harness import BUILD, nvme, wait_until
from harness.nvme_tcp import HOST_NQN

KEYED = 0x40


def request(qid=0, entries=32, *, recfmt=0, hrqsize=None, reserved=b""):
    """The private data of a connect request."""
    hrqsize = entries if hrqsize is None else hrqsize
    return struct.pack("<4H24s", recfmt, qid, hrqsize, entries - 1, reserved)


def send(command, *, key=0, in_capsule=False):
    """The steps that send a command. The probe puts its own key in place of 0."""
    if in_capsule:
        return [f"send={(command.pack(1, True) + command.data).hex()}"]
    capsule = bytearray(command.pack(1, False))
    length = len(command.data) or command.length
    capsule[32:40] = length.to_bytes(3, "little") + struct.pack("<IB", key, KEYED)
    return [f"memory={command.data.hex()}"] * bool(command.data) + [f"send={capsule.hex()}"]


def ask(command, **how):
    return [*send(command, **how), "receive"]


class Probe:
    """One connection. Its results are read once it has ended or hangs."""

    def __init__(self, guest, export, private_data, *steps):
        program = BUILD / "test/vm/rdma_probe"
        self.process = guest.start(
            [program, export.address, str(export.port), private_data.hex(), *steps]
        )
        wait_until(lambda: "hanging" in self.process.output or self.process.poll() is not None, 90)
        assert not self.process.poll(), self.process.output
        self.lines = self.process.output.splitlines()

    def _bytes(self, label):
        return [bytes.fromhex(line.split()[1]) for line in self.lines if line.startswith(label)]

    @property
    def statuses(self):
        return [
            int.from_bytes(each[14:], "little") >> 1 & 0x7FF for each in self._bytes("response")
        ]

    @property
    def cntlid(self):
        return int.from_bytes(self._bytes("response")[0][:2], "little")

    @property
    def memory(self):
        return self._bytes("memory")

    def finish(self):
        """Goes on after a pause, and reads the results at the end."""
        self.process.send_signal(signal.SIGUSR1)
        self.process.check()
        self.lines = self.process.output.splitlines()

    def kill(self):
        self.process.kill()
        self.process.wait()


def controller(guest, export, **connect):
    """An admin queue that has enabled its controller, and stays."""
    steps = ask(nvme.connect(export.nqn, HOST_NQN, **connect))
    steps += ask(nvme.property_set(nvme.Property.CC, nvme.CC_ENABLE))
    admin = Probe(guest, export, request(), *steps, "hang")
    assert admin.statuses == [0, 0], admin.lines
    return admin


def io_queue(guest, export, admin, *steps, qid=1, entries=32):
    """The first status is that of its Connect."""
    connect = nvme.connect(export.nqn, HOST_NQN, qid=qid, cntlid=admin.cntlid, sqsize=entries - 1)
    return Probe(guest, export, request(qid, entries), *ask(connect), *steps)
