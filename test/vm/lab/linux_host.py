"""Linux's NVMe over Fabrics host in a guest, through nvme-cli and sysfs."""

import contextlib
import json
import re

from harness import wait_until

HOST_ID = "6b65656c-7761-4979-8000-000000000001"
HOST_NQN = f"nqn.2014-08.org.nvmexpress:uuid:{HOST_ID}"
# Time-outs are long because a busy outer machine can stall the guest for many seconds.
TIMEOUT_S = 120


class Controller:
    def __init__(self, guest, name, nqn):
        self._guest = guest
        self.name = name
        self.nqn = nqn
        self.device = f"/dev/{name}"

    def attribute(self, name):
        return self._guest.read(f"/sys/class/nvme/{self.name}/{name}")

    def wait_for_state(self, state):
        wait_until(lambda: self.attribute("state") == state, TIMEOUT_S, f"{self.name} {state}")

    def _paths(self):
        """With multipath, nvme0c1n2 is this controller's hidden path to the disk nvme0n2."""
        entries = self._guest.listdir(f"/sys/class/nvme/{self.name}")
        return filter(None, (re.fullmatch(r"(nvme\d+)(?:c\d+)?(n\d+)", each) for each in entries))

    def path_attribute(self, name):
        """Of its path to its only namespace."""
        (path,) = self._paths()
        return self.attribute(f"{path[0]}/{name}")

    def forbid_merges(self):
        """Keeps the kernel from joining neighbouring I/Os into one command."""
        for path in self._paths():
            self._guest.write(f"/sys/class/nvme/{self.name}/{path[0]}/queue/nomerges", 2)

    def disks(self):
        """Maps namespace IDs to names under /dev and /sys/block, whose numbers may differ."""
        found = {}
        for path in self._paths():
            name = path[1] + path[2]
            with contextlib.suppress(OSError):
                found[int(self._guest.read(f"/sys/block/{name}/nsid"))] = name
        return found

    def disk(self, nsid=1):
        """Waits for the namespace, and returns its name."""
        return wait_until(lambda: self.disks().get(nsid), TIMEOUT_S, f"namespace {nsid}")


class LinuxHost:
    def __init__(self, guest):
        self._guest = guest
        if not {"nvme_rdma", "nvme_tcp"} <= set(guest.listdir("/sys/module")):
            guest.run("modprobe -a nvme-rdma nvme-tcp")
        for name in ("admin_timeout", "io_timeout"):
            guest.write(f"/sys/module/nvme_core/parameters/{name}", TIMEOUT_S)

    def query(self, *arguments):
        """Runs an nvme command, and returns its JSON."""
        return json.loads(self._guest.run(["nvme", *arguments, "--output-format=json"]))

    def fabric_flags(self, export):
        where = ["-t", export.trtype.lower(), "-a", export.address, "-s", export.port]
        return [*where, "--hostnqn", HOST_NQN, "--hostid", HOST_ID, "--keep-alive-tmo", TIMEOUT_S]

    def discover(self, export, *flags):
        return self.query("discover", *self.fabric_flags(export), *flags)["records"]

    def connect(self, export, *flags):
        """Returns a Controller. `flags` are those of nvme connect."""
        before = set(self.controllers())
        command = ["nvme", "connect", *self.fabric_flags(export), "-n", export.nqn]
        self._guest.run([*command, "--reconnect-delay=1", *flags])
        (name,) = set(self.controllers()) - before
        return Controller(self._guest, name, export.nqn)

    def controllers(self):
        return self._guest.listdir("/sys/class/nvme")

    def disconnect_all(self):
        for name in self.controllers():
            # A PCIe controller has no such file.
            if "delete_controller" in self._guest.listdir(f"/sys/class/nvme/{name}"):
                self._guest.write(f"/sys/class/nvme/{name}/delete_controller", 1)
