"""nvme-cli's reservation commands between two of Linux's hosts, one on each transport."""

import dataclasses
import json
import os

from harness.nvmf import add_namespace, listen

OTHER_ID = "6b65656c-7761-4979-8000-000000000002"
OTHER_HOST = ("--hostid", OTHER_ID, "--hostnqn", f"nqn.2014-08.org.nvmexpress:uuid:{OTHER_ID}")
CONFLICT = "Reservation Conflict"


class Node:
    """Linux joins both controllers under one disk, so commands go to the controller's device."""

    def __init__(self, guest, controller):
        self._guest = guest
        self.device = controller.device
        controller.disk()

    def _command(self, name, flags):
        return f"nvme {name} {self.device} --namespace-id=1 {flags} 2>&1"

    def run(self, name, flags):
        return self._guest.run(self._command(name, flags))

    def refusal(self, name, flags):
        return self._guest.run(f"! {self._command(name, flags)}")

    def write(self, data, attempt=run):
        (self._guest.shared / "block").write_bytes(data)
        flags = f"--opcode=1 --write --data-len=512 --input-file={self._guest.shared}/block"
        return attempt(self, "io-passthru", flags)

    def read(self):
        flags = f"--opcode=2 --read --data-len=512 --raw-binary >{self._guest.shared}/block"
        self._guest.run(f"nvme io-passthru {self.device} --namespace-id=1 {flags}")
        return (self._guest.shared / "block").read_bytes()


def test_nvme_cli_fences_a_second_host(guest, linux, target):
    guest.expect_warnings("deprecated NVME_IOCTL_IO_CMD ioctl on the char device")
    target.rpc("bdev_malloc_create", name="Ram", num_blocks=2048, block_size=512)
    over_tcp = target.export(trtype="TCP")
    add_namespace(target, over_tcp, "Ram", ptpl_file="/run/reservations.json")
    target.rpc("nvmf_create_transport", trtype="RDMA")
    over_rdma = listen(target, dataclasses.replace(over_tcp, trtype="RDMA"))
    first = Node(guest, linux.connect(over_tcp))
    second = Node(guest, linux.connect(over_rdma, *OTHER_HOST))
    old, new = os.urandom(512), os.urandom(512)

    first.run("resv-register", "--nrkey=0xa --rrega=0 --cptpl=3")
    second.run("resv-register", "--nrkey=0xb --rrega=0")
    second.run("resv-acquire", "--crkey=0xb --rtype=1 --racqa=0")
    second.write(old)
    assert CONFLICT in first.write(new, Node.refusal)
    assert first.read() == old

    first.run("resv-acquire", "--crkey=0xa --prkey=0xb --rtype=2 --racqa=2")
    first.write(new)
    assert CONFLICT in second.write(old, Node.refusal)
    assert CONFLICT in second.refusal("io-passthru", "--opcode=2 --read --data-len=512")
    report = json.loads(second.run("resv-report", "--eds --numd=63 --output-format=json"))
    assert (report["rtype"], report["regctl"], report["ptpls"]) == (2, 1, 1)
    assert [(each["rkey"], each["rcsts"]) for each in report["regctlext"]] == [(0xA, 1)]
    assert linux.query("resv-notif-log", second.device)["rn_log_type"] == 1

    first.run("resv-release", "--crkey=0xa --rtype=2 --rrela=0")
    assert second.read() == new
    guest.run("rm /run/reservations.json*")
