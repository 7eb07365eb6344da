"""Linux's iSCSI initiator, with six LUNs and four sessions to each."""

import hashlib
import itertools
import os
import signal

from harness import ROOT, iscsi, wait_until
from lab.fio import KernelFio
from lab.open_iscsi import PATIENCE_S, OpenIscsi

LUNS = 6
PATHS = 4
SHARE = 256 << 10  # What one path writes in one run.
RUNS = 3
CHAP = iscsi.Chap("host", "the-hosts-secret", "target", "the-targets-secret")
SETTINGS = {
    "node.session.nr_sessions": PATHS,
    "node.session.auth.authmethod": "CHAP",
    "node.session.auth.chap_algs": "SHA256",
    "node.session.auth.username": CHAP.user,
    "node.session.auth.password": CHAP.secret,
    "node.session.auth.username_in": CHAP.muser,
    "node.session.auth.password_in": CHAP.msecret,
    "node.conn[0].iscsi.HeaderDigest": "CRC32C",
    "node.conn[0].iscsi.DataDigest": "CRC32C",
}
# Through Linux's ioctls: each path registers, and then reserves for all registrants.
RESERVE = """
import fcntl, os, struct, sys
for name in sys.argv[1:]:
    disk = os.open(f"/dev/{name}", os.O_RDWR)
    assert fcntl.ioctl(disk, 0x401870C8, bytearray(struct.pack("QQII", 0, 0xABC, 0, 0))) == 0
    assert fcntl.ioctl(disk, 0x401070C9, bytearray(struct.pack("QII", 0xABC, 5, 0))) == 0
"""


def serve(guest, target):
    """Returns the portal, and the file behind each node."""
    target.rpc("scsi_set_ptpl_dir", path=guest.run("mktemp -d -p /run").strip())
    target.rpc("iscsi_create_auth_group", tag=1, secrets=[CHAP.entry])
    guarded = {"require_chap": True, "mutual_chap": True, "chap_group": 1}
    guarded |= {"header_digest": True, "data_digest": True}
    portal = iscsi.open_portal(target, port=3260)
    files = {f"disk{number}": f"/dev/shm/iscsi-{number}" for number in range(LUNS)}
    guest.run(["truncate", "-s", RUNS * PATHS * SHARE, *files.values()])
    for name, path in files.items():
        target.rpc("bdev_aio_create", name=name, filename=path, block_size=512)
        target.rpc("bdev_error_create", base_name=name)
        iscsi.export(target, f"EE_{name}", name=name, beside=portal, **guarded)
    return portal.portal, {f"{iscsi.NODE_BASE}:{name}": path for name, path in files.items()}


def start_fio(guest, paths, run, patterns):
    """Each path writes and verifies a share of its own, with a pattern that nothing else has."""
    jobs = {}
    for node, disks in paths.items():
        for number, disk in enumerate(disks):
            patterns[node].append(os.urandom(8))
            jobs[disk] = {
                "filename": f"/dev/{disk}",
                "offset": (run * PATHS + number) * SHARE,
                "bs": ("4k", "16k", "64k", "256k")[number],
                "verify_pattern": "0x" + patterns[node][-1].hex(),
            }
    checked = {"verify": "pattern", "verify_fatal": 1, "verify_state_save": 0}
    return KernelFio(guest, jobs, rw="randwrite", size=SHARE, iodepth=8, **checked)


def check_fio(fio):
    moved = [(job["write"]["io_bytes"], job["read"]["io_bytes"]) for job in fio.check()]
    assert moved == [(SHARE, SHARE)] * LUNS * PATHS


def wwids(guest, paths):
    """What multipathd groups paths by, read from the target anew."""
    found = {}
    for node, disks in paths.items():
        for disk in disks:
            guest.write(f"/sys/block/{disk}/device/rescan", 1)
        (found[node],) = {guest.read(f"/sys/block/{disk}/device/wwid") for disk in disks}
    return found


def await_writes_in_flight(guest, fio, paths):
    for disk in itertools.chain(*paths.values()):
        wait_until(
            lambda disk=disk: (
                fio.is_running() and int(guest.read(f"/sys/block/{disk}/inflight").split()[1])
            ),
            PATIENCE_S,
            what=f"a write to {disk}",
        )


def hold_writes(target):
    """Those that come from now on wait in the target, until their session ends."""
    for number in range(LUNS):
        hold = {"io_type": "write", "error_type": "pending", "num": 1 << 20}
        target.rpc("bdev_error_inject_error", name=f"EE_disk{number}", **hold)


def release_writes(target):
    for number in range(LUNS):
        name = f"EE_disk{number}"
        target.rpc("bdev_error_inject_error", name=name, io_type="clear", error_type="pending")
        target.rpc("bdev_error_resume_pending", name=name)


def test_sessions_share_disks_and_ride_out_a_kill_and_an_upgrade(guest, start_target):
    guest.expect_warnings("Power-on or device reset occurred")  # Each new session is told so.
    # Linux may get an answer before it has put its request away. It then logs in afresh.
    guest.expect_warnings("Login/Text in progress")
    target = start_target(cpumask="0x3")
    portal, files = serve(guest, target)
    config = guest.shared / "iscsi.json"
    save = guest.start([ROOT / "scripts/rpc.py", "-s", target.socket_path, "save_config"])

    linux = OpenIscsi(guest, SETTINGS)
    assert linux.discover(portal) == sorted(files)
    linux.log_in()
    paths = {node: [] for node in files}
    for session in linux.sessions():
        paths[linux.session_value(session, "targetname")].append(linux.disk(session))
        for digest in ("header_digest", "data_digest"):
            assert linux.connection_value(session, digest) == "1", digest
    assert [len(disks) for disks in paths.values()] == [PATHS] * LUNS
    log_start = guest.mark_kernel_log()
    names = wwids(guest, paths)
    assert len(set(names.values())) == LUNS
    assert all(name.startswith("naa.") for name in names.values())

    reserved = paths[min(paths)]
    guest.run(["python3", "-S", "-c", RESERVE, *reserved])

    patterns = {node: [] for node in files}
    check_fio(start_fio(guest, paths, 0, patterns))
    config.write_text(save.check())

    # A stopped target answers nothing, so the kill finds writes in flight on every path.
    target.process.send_signal(signal.SIGSTOP)
    fio = start_fio(guest, paths, 1, patterns)
    await_writes_in_flight(guest, fio, paths)
    # Linux hides a broken connection by logging in again.
    assert "conn error" not in guest.kernel_log()[log_start:]
    target.kill()
    target = start_target("-c", config, cpumask="0x3")
    check_fio(fio)

    hold_writes(target)
    fio = start_fio(guest, paths, 2, patterns)
    await_writes_in_flight(guest, fio, paths)
    target.upgrade()
    assert f"iSCSI sessions closed: {LUNS * PATHS}." in target.log()
    release_writes(target)
    check_fio(fio)
    assert wwids(guest, paths) == names
    status = guest.run(["sg_persist", "--no-inquiry", "--read-full-status", f"/dev/{reserved[0]}"])
    assert status.count("Key=0xabc") == status.count("Write Exclusive, all registrants") == PATHS
    assert status.count(iscsi.INITIATOR) == PATHS
    linux.close()

    sums = guest.run(["md5sum", *files.values()]).split()[::2]
    guest.run(["rm", *files.values()])
    for node, found in zip(files, sums, strict=True):
        written = b"".join(pattern * (SHARE // 8) for pattern in patterns[node])
        assert found == hashlib.md5(written).hexdigest(), f"{node} does not hold what was written"
