"""A real Ceph cluster of one monitor and one OSD, on loopback, with its data in memory."""

import base64
import contextlib
import os
import secrets
import struct
import subprocess
import uuid

from . import ports
from .paths import BUILD
from .waiting import frozen

PLUGIN = BUILD / "plugins/rbd/rbd.so"
POOL = "rbd"
TIMEOUT_S = 60

# Every path and address is given, so that nothing looks in /etc/ceph or asks DNS for monitors.
CONFIG = """\
[global]
fsid = {fsid}
mon host = {monitor}
public addr = {address}
cluster addr = {address}
ms bind msgr1 = false
# The OSD finds free ports here: below those of free_port() and of outgoing connections.
ms bind port min = 10000
ms bind port max = 19999
keyring = {directory}/keyring
run dir = {directory}
crash dir = {directory}
admin socket =
pid file =
log file =
mon cluster log file =
osd pool default size = 1
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
[mon]
mon data = {directory}/mon
log file = {directory}/mon.log
mon data avail crit = 0
paxos propose interval = 0.02
paxos min wait = 0.01
[osd]
osd data = {directory}/osd
log file = {directory}/osd.log
osd objectstore = memstore
# A fast one would not save the data.
osd fast shutdown = false
osd class update on start = false
"""
CAPS = "".join(f'caps {service} = "allow *"\n' for service in ("mon", "osd", "mgr"))


def new_key():
    """An AES key as Ceph encodes it: type, creation time, length and bytes."""
    return base64.b64encode(struct.pack("<HIIH", 1, 0, 0, 16) + secrets.token_bytes(16)).decode()


class Ceph:
    """Lives in `directory`. As a context manager it starts the daemons, and ends them."""

    def __init__(self, directory):
        self.directory = directory
        self.config_file = directory / "ceph.conf"
        self.key_file = directory / "keyring"
        self.key = new_key()
        self._daemons = {}
        self._teardown = contextlib.ExitStack()

    def __enter__(self):
        try:
            self._start()
        except BaseException:
            self._teardown.close()
            raise
        return self

    def __exit__(self, *_):
        self._teardown.close()

    def _start(self):
        port, claim = ports.claim_port()
        self._teardown.enter_context(claim)
        # The OSD picks its own ports, so no other cluster may have this address.
        address = f"127.1.{port >> 8}.{port & 0xFF}"
        self.monitor = f"[v2:{address}:{port}]"
        fsid, osd_id, osd_key = uuid.uuid4(), uuid.uuid4(), new_key()
        self.config_file.write_text(
            CONFIG.format(
                fsid=fsid, address=address, monitor=self.monitor, directory=self.directory
            )
        )
        keys = {"mon.": new_key(), "client.admin": self.key, "osd.0": osd_key}
        self.key_file.write_text("".join(f"[{n}]\nkey = {k}\n{CAPS}" for n, k in keys.items()))
        monmap = self.directory / "monmap"
        self.run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", self.monitor, monmap)
        self.run("ceph-mon", "-i", "a", "--mkfs", "--monmap", monmap)
        self._spawn("ceph-mon", "a")
        (self.directory / "osd").mkdir()
        self.run("ceph", "osd", "new", osd_id)
        self.run("ceph-osd", "-i", "0", "--mkfs", "--osd-uuid", osd_id)
        self.start_osd()
        self.run("ceph", "osd", "pool", "create", POOL, 4)
        # Without a manager Ceph reports nothing about its state, so wait for a real write.
        self.run("rbd", "pool", "init", POOL)

    def _spawn(self, program, name):
        with (self.directory / f"{program}.out").open("ab") as output:
            # It dies with the test run, however that ends.
            command = ["setpriv", "--pdeathsig", "KILL", program, "-f", "-i", name]
            daemon = subprocess.Popen(command, env=self.environment(), stdout=output, stderr=output)
        self._daemons[program] = daemon
        self._teardown.callback(daemon.wait)
        self._teardown.callback(daemon.kill)

    def start_osd(self):
        self._spawn("ceph-osd", "0")

    def stop_osd(self):
        """In good order, which saves its data."""
        self._daemons["ceph-osd"].terminate()
        self._daemons["ceph-osd"].wait(TIMEOUT_S)

    def frozen_osd(self):
        return frozen(self._daemons["ceph-osd"])

    def environment(self):
        """Makes this cluster's file the default one."""
        inherited = {name: value for name, value in os.environ.items() if "CEPH_" not in name}
        return inherited | {"CEPH_CONF": str(self.config_file)}

    def run(self, *command):
        """The output of one of Ceph's tools, as bytes."""
        result = subprocess.run(
            list(map(str, command)), env=self.environment(), capture_output=True, timeout=TIMEOUT_S
        )
        assert result.returncode == 0, f"{command}: {result.stderr.decode(errors='replace')}"
        return result.stdout

    def create_image(self, mib=16, features="layering", options=()):
        name = f"image-{secrets.token_hex(4)}"
        self.run("rbd", "create", name, "--size", mib, "--image-feature", features, *options)
        return name

    def read_image(self, name):
        return self.run("rbd", "export", "--no-progress", name, "-")
