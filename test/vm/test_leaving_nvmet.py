"""Linux's host sees the same disks after a move from the kernel's target to nvmf_tgt."""

import json

from harness import Export
from lab import soft_roce
from lab.linux_host import HOST_NQN
from lab.linux_target import CONFIG, LinuxTarget

NQN = "nqn.2016-06.io.keelway:moved"
SUBSYSTEM = f"{CONFIG}/subsystems/{NQN}"
PORT = f"{CONFIG}/ports/9"
NSIDS = (3, 7)


def groups(guest, folder, *names):
    """As nvmetcli saves them: every file <group>_<attribute> that the kernel has."""
    found = {name: {} for name in names}
    for entry in guest.listdir(folder):
        group, _, attribute = entry.partition("_")
        if group in found and entry != "ana_groups":
            found[group][attribute] = guest.read(f"{folder}/{entry}").strip()
    return found


def save(guest):
    namespaces = [
        groups(guest, f"{SUBSYSTEM}/namespaces/{nsid}", "device", "ana", "resv")
        | {"nsid": nsid, "enable": 1}
        for nsid in NSIDS
    ]
    subsystem = {"nqn": NQN, "allowed_hosts": [HOST_NQN], "namespaces": namespaces}
    return {
        "hosts": [groups(guest, f"{CONFIG}/hosts/{HOST_NQN}", "dhchap") | {"nqn": HOST_NQN}],
        "ports": [groups(guest, PORT, "addr", "param") | {"portid": 9, "subsystems": [NQN]}],
        "subsystems": [groups(guest, SUBSYSTEM, "attr") | subsystem],
    }


def look(guest, linux, export):
    controller = linux.connect(export)
    seen = {name: controller.attribute(name) for name in ("subsysnqn", "serial", "model")}
    for nsid in NSIDS:
        disk = controller.disk(nsid)
        for name in ("uuid", "wwid", "size", "queue/logical_block_size"):
            seen[nsid, name] = guest.read(f"/sys/block/{disk}/{name}")
        seen[nsid, "data"] = guest.run(f"md5sum < /dev/{disk}")
    seen["nguid"] = guest.read(f"/sys/block/{controller.disk(7)}/nguid")
    linux.disconnect_all()
    return seen


def test_a_file_and_a_block_device_move(guest, linux, start_target):
    export = Export(NQN, soft_roce.address(), 4429, "TCP")
    LinuxTarget(guest)
    loop = guest.run("""
        modprobe loop
        head -c 1M /dev/urandom > /run/moved-file
        head -c 2M /dev/urandom > /run/moved-loop
        losetup --find --show /run/moved-loop
    """).strip()
    guest.run(f"""
        mkdir {SUBSYSTEM} {PORT} {CONFIG}/hosts/{HOST_NQN}
        ln -s {CONFIG}/hosts/{HOST_NQN} {SUBSYSTEM}/allowed_hosts/
        cd {SUBSYSTEM}/namespaces
        mkdir 3 7
        echo /run/moved-file > 3/device_path
        echo 1 > 3/buffered_io
        echo {loop} > 7/device_path
        echo ef90689c-6c46-d44c-89c1-4067801309a8 > 7/device_nguid
        echo 1 | tee 3/enable 7/enable
        cd {PORT}
        echo tcp > addr_trtype
        echo ipv4 > addr_adrfam
        echo {export.address} > addr_traddr
        echo {export.port} > addr_trsvcid
        ln -s {SUBSYSTEM} subsystems/
    """)
    before = look(guest, linux, export)
    path = guest.shared / "kernel.json"
    path.write_text(json.dumps(save(guest), indent=2))
    guest.run(f"""
        rm {PORT}/subsystems/* {SUBSYSTEM}/allowed_hosts/*
        rmdir {PORT} {SUBSYSTEM}/namespaces/* {SUBSYSTEM} {CONFIG}/hosts/{HOST_NQN}
    """)
    start_target("-c", path)
    # The device goes once the target closes it.
    guest.run(f"losetup --detach {loop}")
    assert look(guest, linux, export) == before
