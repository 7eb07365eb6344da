"""Linux's iSCSI initiator, through open-iscsi."""

import contextlib

from harness import wait_until
from harness.iscsi import INITIATOR

SESSIONS = "/sys/class/iscsi_session"
# A busy outer machine must not look like a dead target.
PATIENCE_S = 300
SETTINGS = {
    "node.session.timeo.replacement_timeout": PATIENCE_S,
    "node.conn[0].timeo.login_timeout": PATIENCE_S,
    "node.conn[0].timeo.logout_timeout": PATIENCE_S,
    "node.conn[0].timeo.noop_out_interval": 0,
    "node.conn[0].timeo.noop_out_timeout": 0,
    "node.session.iscsi.FastAbort": "Yes",
}


class OpenIscsi:
    """Runs iscsid. `settings` are those of iscsid.conf."""

    def __init__(self, guest, settings):
        self._guest = guest
        guest.run("""
            modprobe -a crc32c_generic iscsi_tcp sd_mod
            mkdir -p /run/lock
            mount -t tmpfs tmpfs /etc/iscsi
        """)
        lines = (f"{key} = {value}\n" for key, value in (SETTINGS | settings).items())
        guest.write("/etc/iscsi/iscsid.conf", "".join(lines))
        guest.write("/etc/iscsi/initiatorname.iscsi", f"InitiatorName={INITIATOR}\n")
        self.daemon = guest.start(["iscsid", "--foreground"])
        wait_until(self._listens, what="iscsid to listen")

    def _listens(self):
        assert self.daemon.poll() is None, self.daemon.output
        return "@ISCSIADM" in self._guest.read("/proc/net/unix")

    def discover(self, portal):
        """The names of the nodes there."""
        found = self._guest.run(["iscsiadm", "-m", "discovery", "-t", "sendtargets", "-p", portal])
        return sorted(line.split()[1] for line in found.splitlines())

    def log_in(self):
        """To every node that it has discovered."""
        self._guest.run(["iscsiadm", "-m", "node", "--loginall=all"])

    def sessions(self):
        return self._guest.listdir(SESSIONS)

    def session_value(self, session, name):
        return self._guest.read(f"{SESSIONS}/{session}/{name}")

    def connection_value(self, session, name):
        number = session.removeprefix("session")
        return self._guest.read(f"/sys/class/iscsi_connection/connection{number}:0/{name}")

    def disk(self, session):
        """The name of its LUN 0."""

        def find():
            with contextlib.suppress(FileNotFoundError, ValueError):
                folder = f"{SESSIONS}/{session}/device"
                (target,) = (each for each in self._guest.listdir(folder) if "target" in each)
                lun = f"{folder}/{target}/{target.removeprefix('target')}:0"
                (name,) = self._guest.listdir(f"{lun}/block")
                # This link is among the last things that the kernel makes for a new disk.
                if "bdi" in self._guest.listdir(f"/sys/block/{name}"):
                    self._guest.write(f"{lun}/timeout", PATIENCE_S)
                    return name
            return None

        return wait_until(find, PATIENCE_S, what=f"the disk of {session}")

    def close(self):
        self._guest.run("iscsiadm -m node --logoutall=all; umount /etc/iscsi")
        assert not self.sessions()
