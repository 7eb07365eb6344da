"""The line that `keelway export` prints, run by a shell on Linux's host."""

import json
import shlex

from harness import ROOT, wait_until
from lab import soft_roce
from lab.linux_host import HOST_ID, HOST_NQN, TIMEOUT_S, Controller


def test_a_file_and_a_block_device(guest, linux, target):
    tool = f"{ROOT}/scripts/keelway.py -s {target.socket_path}"

    def connect(arguments):
        line = guest.run(f"{tool} export {arguments} 2>/dev/null").strip()
        guest.run(f"{line} --hostid {HOST_ID} --keep-alive-tmo {TIMEOUT_S}")
        (name,) = linux.controllers()
        disk = Controller(guest, name, None).disk()
        wait_until(lambda: disk in guest.listdir("/dev"), TIMEOUT_S, disk)
        return disk

    image = shlex.quote("/run/an image")
    guest.run(f"head -c 1M /dev/urandom > {image}; head -c 1M /dev/urandom > /run/new-data")
    disk = connect(image)
    guest.run(f"""
        cmp {image} /dev/{disk}
        dd if=/run/new-data of=/dev/{disk} bs=64k oflag=direct conv=nocreat,fsync
    """)
    assert "is connected" in guest.run(f"! {tool} unexport {image} 2>&1")
    linux.disconnect_all()
    guest.run(f"{tool} unexport {image} --force; cmp {image} /run/new-data")

    loop = guest.run(f"modprobe loop; losetup --find --show --sector-size 4096 {image}").strip()
    link = "/dev/disk/by-id/wwn-0x1234"
    guest.run(f"mkdir -p /dev/disk/by-id; ln -s {loop} {link}")
    disk = connect(f"{loop} --read-only -t rdma -a {soft_roce.address()} --host {HOST_NQN}")
    assert guest.read(f"/sys/block/{disk}/queue/logical_block_size") == "4096"
    assert guest.read(f"/sys/block/{disk}/ro") == "1"
    guest.run(f"cmp /run/new-data /dev/{disk}")
    assert json.loads(guest.run(f"{tool} ls --json"))["disks"][0]["source"] == link
    assert "port 1 is active" in guest.run(f"{tool} doctor")
    linux.disconnect_all()
    guest.run(f"{tool} unexport {loop} --force; losetup -d {loop}; rm {link} {image} /run/new-data")
