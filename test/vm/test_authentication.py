"""DH-HMAC-CHAP between Keelway and Linux, each as host and as target."""

import itertools

import pytest

from harness import RpcError, fio, host, wait_until
from harness.dhchap import GROUPS, HASHES, Key
from harness.nvmf import add_ram_disk
from lab.fio import EngineFio
from lab.linux_host import HOST_NQN, TIMEOUT_S
from lab.linux_target import CONFIG, LinuxTarget

KEY, CTRLR_KEY, WRONG = Key(1), Key(3, bytes(range(64))), Key(1)
PATIENT = {"tcp_connect_timeout_ms": 60_000, "keep_alive_timeout_ms": 60_000}


def key_params(target, **keys):
    """The files are the guest's own, so that they belong to its user."""
    names = {param: f"{key.secret.hex()[:8]}.key" for param, key in keys.items()}
    known = {each["name"] for each in target.rpc("keyring_get_keys")}
    for param, key in keys.items():
        if names[param] not in known:
            path = f"/run/{names[param]}"
            target.guest.run(f"umask 077; echo {key.text} > {path}")
            target.rpc("keyring_file_add_key", name=names[param], path=path)
    return names


def secret_flags(key, ctrlr_key=None):
    flags = ["--dhchap-secret", key.text] if key else []
    return flags + (["--dhchap-ctrl-secret", ctrlr_key.text] if ctrlr_key else [])


@pytest.mark.sanitize
def test_linux_authenticates_to_us(guest, start_target, linux):
    guest.expect_warnings("authentication", "no key", "failed to connect", "Connect command failed")
    target = start_target("--wait-for-rpc")
    target.rpc("nvmf_set_config", dhchap_dhgroups=["ffdhe2048"])
    target.rpc("framework_start_init")
    keys = key_params(target, dhchap_key=KEY, dhchap_ctrlr_key=CTRLR_KEY)

    for trtype, ctrlr_key in ("TCP", None), ("RDMA", CTRLR_KEY):
        nqn = f"nqn.2016-06.io.spdk:{trtype}"
        export = target.export(add_ram_disk(target, trtype), trtype=trtype, nqn=nqn)
        target.rpc("nvmf_subsystem_add_host", nqn=nqn, host=HOST_NQN, **keys)
        connect = ["nvme", "connect", *linux.fabric_flags(export), "-n", nqn]
        for wrong in [(WRONG,), (KEY, WRONG)] if ctrlr_key else [(None,), (WRONG,)]:
            assert guest.start([*connect, *secret_flags(*wrong)]).wait() != 0

        controller = linux.connect(export, *secret_flags(KEY, ctrlr_key))
        disk = controller.disk()
        guest.run(f"echo {nqn} | dd of=/dev/{disk} bs=4k conv=sync oflag=direct")
        assert nqn in guest.run(f"dd if=/dev/{disk} bs=4k count=1 iflag=direct")

        def agreed(nqn=nqn):
            queues = target.rpc("nvmf_subsystem_get_qpairs", nqn=nqn)
            return [each["auth"] for each in queues if each["state"] == "enabled"]

        done = {"state": "completed", "digest": "sha512", "dhgroup": "ffdhe2048"}
        assert agreed() == [done] * int(controller.attribute("queue_count"))
    assert "the host's key differs" in target.log() and "the host refused" in target.log()

    # Linux authenticates every queue again when it is given another key.
    keys |= key_params(target, dhchap_key=WRONG)
    target.rpc("nvmf_subsystem_set_keys", nqn=nqn, host=HOST_NQN, **keys)
    start, failures = guest.mark_kernel_log(), target.log().count("failed to authenticate")
    guest.write(f"/sys/class/nvme/{controller.name}/dhchap_secret", WRONG.text)
    wait_until(lambda: "controller authenticated" in guest.kernel_log()[start:], TIMEOUT_S)
    wait_until(lambda: all(each == done for each in agreed()), TIMEOUT_S)
    assert nqn in guest.run(f"dd if=/dev/{disk} bs=4k count=1 iflag=direct")
    assert target.log().count("failed to authenticate") == failures


def test_we_authenticate_to_linux(guest, target, tmp_path):
    guest.expect_warnings("nvmet.*(failure1|authentication failed|fatal error|mismatch)")
    # After a failure both ends hang up, and Linux warns if they do it at the same moment.
    guest.expect_warnings("nvmet_tcp: queue .* unhandled state")
    linux_target = LinuxTarget(guest)
    path = guest.shared / tmp_path.name
    path.write_bytes(bytes(1 << 20))
    entry = f"{CONFIG}/hosts/{HOST_NQN}"
    guest.run(f"""
        mkdir {entry}
        echo {KEY.text} > {entry}/dhchap_key
        echo {CTRLR_KEY.text} > {entry}/dhchap_ctrl_key
        echo 'hmac(sha384)' > {entry}/dhchap_hash
        echo ffdhe2048 > {entry}/dhchap_dhgroup
    """)
    target.rpc("bdev_nvme_set_options", **PATIENT)

    def attach(export, **keys):
        params = key_params(target, **keys)
        return host.attach(target, export, export.trtype, hostnqn=HOST_NQN, **params)

    both = key_params(target, dhchap_key=KEY, dhchap_ctrlr_key=CTRLR_KEY)
    attaches = []
    for trtype in "TCP", "RDMA":
        export = linux_target.export(path, trtype)
        subsystem = f"{CONFIG}/subsystems/{export.nqn}"
        guest.write(f"{subsystem}/attr_allow_any_host", 0)
        guest.run(["ln", "-s", entry, f"{subsystem}/allowed_hosts/"])
        for cause, keys in {
            "requires authentication": {},
            "a key (is|may be) wrong": {"dhchap_key": WRONG},
            "target's key differs": {"dhchap_key": KEY, "dhchap_ctrlr_key": WRONG},
        }.items():
            with pytest.raises(RpcError, match=cause):
                attach(export, **keys)
        assert attach(export, dhchap_key=KEY) == [f"{trtype}n1"]
        target.rpc("bdev_nvme_detach_controller", name=trtype)
        attaches.append(fio.attach(export, trtype, hostnqn=HOST_NQN, **both))

    hashes = itertools.cycle(HASHES.values())
    for group in reversed(GROUPS.values()):
        guest.write(f"{entry}/dhchap_hash", f"hmac({next(hashes)})")
        guest.write(f"{entry}/dhchap_dhgroup", group)
        assert attach(export, dhchap_key=KEY, dhchap_ctrlr_key=CTRLR_KEY) == ["RDMAn1"]
        target.rpc("bdev_nvme_detach_controller", name="RDMA")

    # The I/O queues, with the keys in the engine's configuration.
    adds = [("keyring_file_add_key", {"name": n, "path": f"/run/{n}"}) for n in both.values()]
    size, pattern = 64 << 10, fio.Pattern()
    jobs = {
        name: {"filename": f"{name}n1", "offset": index * size}
        for index, name in enumerate(("TCP", "RDMA"))
    }
    calls = [*adds, host.options(**PATIENT), *attaches]
    EngineFio(
        guest, calls, jobs, rw="write", bs=4096, size=size, end_fsync=1, **pattern.options
    ).check()
    assert path.read_bytes()[: 2 * size] == pattern.written(0, 2 * size, 4096)
    guest.run(f"rm {CONFIG}/subsystems/*/allowed_hosts/*; rmdir {entry}")
    linux_target.remove_all()
