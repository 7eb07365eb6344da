"""Bdevs of remote NVMe subsystems across a live upgrade, and across one that fails."""

import time
from dataclasses import replace

import pytest

from harness import dhchap, fio, free_port, host, nvme, nvmf, shortest, tls, wait_until
from harness.handover import fail_an_upgrade
from harness.handover_relay import upgrade_with
from harness.mock_target import Disk, MockTarget
from harness.nvme import DISCOVERY_NQN, Status
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import (
    KIB,
    MIB,
    OTHER_NQN,
    add_disk,
    add_namespace,
    add_ram_disk,
    check_io,
    listen,
    unlisten,
)
from test_host_discovery import ports, start, wait_for_ports
from test_host_multipath import serve

pytest_plugins = ["harness.nvmf_fixtures"]
pytestmark = pytest.mark.sanitize


@pytest.fixture
def middle(start_target):
    """Attaches to `target`, and is upgraded."""
    return start_target()


def identities(middle):
    bdevs = host.bdevs(middle).items()
    return {name: bdev | {"driver_specific": None} for name, bdev in bdevs}


def test_the_same_host_comes_back_to_the_same_disk(middle, attach, closing):
    peer = closing(MockTarget({1: Disk(), 3: Disk(identity=None, block_shift=12)}))
    export = middle.export(*host.attach(middle, peer.export))
    before = identities(middle)
    data = check_io(attach(export).io_queue())
    fail_an_upgrade(middle)
    assert peer.shutdowns == 0
    check_io(attach(export).io_queue(), lba=8)
    for _ in range(2):
        middle.upgrade()
        assert attach(export).io_queue().run(nvme.read(0, len(data))).data == data
    assert identities(middle) == before
    assert peer.disks[1].data.startswith(data)
    assert len(peer.hosts) == 1
    assert "Paths to remote NVMe subsystems are connected again (1)" in middle.log()


def test_verifying_io_goes_on_through_upgrades_and_failures(disk, middle, tmp_path):
    names = [*host.attach(middle, disk), add_disk(middle, "aio", tmp_path)]
    export = middle.export(*names)
    keys = tmp_path / "keys"
    add_namespace(middle, export, add_ram_disk(middle), ptpl_file=keys)
    config = fio.write_config(tmp_path / "host.json", fio.attach(export))
    jobs = {name: {"filename": f"Nvme0n{nsid}"} for nsid, name in enumerate(names, 1)}
    load = {"rw": "randwrite", "bs": 4 * KIB, "size": MIB // 4, "iodepth": 16, "loops": 10**6}

    def fewest_reads():
        counts = middle.rpc("bdev_get_iostat")["bdevs"]
        return min(each["num_read_ops"] for each in counts if each["name"] in names)

    def fail_after_making_the_bdevs():
        keys.write_text("damaged")
        assert middle.start_successor().wait(60) == 1
        keys.unlink()

    def wait_for_a_pass():
        enough = fewest_reads() + 128
        wait_until(lambda: job.is_running() and fewest_reads() > enough, what="verifying reads")

    with fio.start_fio(config, jobs, verify="crc32c", verify_state_save=0, **load) as job:
        wait_for_a_pass()
        for step in [fail_after_making_the_bdevs, *[middle.upgrade] * 3]:
            step()
            wait_for_a_pass()
        assert not any(result["error"] for result in job.interrupt().jobs), job.output
    assert "reconnect" not in job.output


def test_io_that_waits_for_a_target_fails_only_the_upgrade(target, disk, middle, attach):
    queue = attach(middle.export(*host.attach(middle, disk))).io_queue()
    data = check_io(queue)
    with nvmf.stopped(target):
        read = queue.submit(nvme.read(0, len(data)))
        assert queue.execute(nvme.read(1 << 40, 512)).status != Status.SUCCESS
        assert middle.start_successor().wait(60) == 1
    assert queue.wait(read).data == data


def test_a_disk_outlives_an_upgrade_while_its_target_is_away(target, disk, middle, attach):
    export = middle.export(*host.attach(middle, disk))
    data = check_io(attach(export).io_queue())
    unlisten(target, disk)
    for _ in range(2):
        middle.upgrade()
    queue = attach(export).io_queue()
    read = queue.submit(nvme.read(0, len(data)))
    listen(target, disk)
    assert queue.wait(read).data == data


def test_io_fails_in_time_if_the_target_stays_away(target, disk, middle, attach):
    timers = {"ctrlr_loss_timeout_sec": 1, "reconnect_delay_sec": 1}
    export = middle.export(*host.attach(middle, disk, **timers))
    with nvmf.stopped(target):
        middle.upgrade()
        assert attach(export).io_queue().execute(nvme.read(0, 512)).status != Status.SUCCESS


def test_another_disk_in_its_place_is_not_written(middle, attach, closing):
    peer = closing(MockTarget())
    export = middle.export(*host.attach(middle, peer.export))
    peer.disks = {1: Disk()}
    middle.upgrade()
    write = attach(export).io_queue().execute(nvme.write(0, b"x" * 512))
    assert write.status != Status.SUCCESS
    assert not any(peer.disks[1].data)
    wait_until(lambda: "is now a different disk" in middle.log())


def test_paths_keep_their_order_and_a_dead_one_comes_back(start_target, middle, attach, tmp_path):
    first, second, third = (serve(start_target(), tmp_path, cntlid) for cntlid in (1, 101, 201))
    for side in (first, second, third):
        host.attach(middle, side.export)
    middle.rpc("bdev_nvme_set_preferred_path", name="Nvme0n1", cntlid=201)
    export = middle.export("Nvme0n1")
    for side in (first, third):
        unlisten(side.target, side.export)
    middle.upgrade()
    queue = attach(export).io_queue()
    data = check_io(queue)
    assert (tmp_path / "Disk0").read_bytes().startswith(data)
    assert second.count("write") == 1
    paths = host.bdevs(middle)["Nvme0n1"]["driver_specific"]["nvme"]
    order = [int(path["trid"]["trsvcid"]) for path in paths]
    assert order == [side.export.port for side in (third, first, second)]
    listen(third.target, third.export)
    wait_until(lambda: check_io(queue) and third.count("write"), what="the preferred path")


def test_a_write_that_may_still_land_holds_back_the_successor_s(middle, attach, closing):
    keep_alive_s = 0.7
    peer = closing(MockTarget())
    middle.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=int(keep_alive_s * 1000))
    export = middle.export(*host.attach(middle, peer.export))
    peer.intercept("write", lambda link, command: None)
    with attach(export) as controller:
        controller.io_queue().submit(nvme.write(0, bytes(512)))
        wait_until(lambda: "write" in peer.seen)
        unanswered_at = time.monotonic()
        peer.intercept("keep_alive", lambda link, command: None)
    wait_until(lambda: "reconnected" in middle.log())
    # This cancels the write, so the pause has nothing to wait for.
    middle.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
    add_namespace(middle, export, "Nvme0n1")
    middle.upgrade()
    check_io(attach(export).io_queue())
    # One period to notice the silence, and two for the target to notice ours.
    assert time.monotonic() - unanswered_at >= shortest(3 * keep_alive_s)


def test_a_hold_on_a_path_that_the_successor_lacks_fails_the_upgrade(disk, middle):
    host.attach(middle, disk)

    def add_path(parts):
        parts["nvme"]["Nvme0\nTCP\n127.0.0.1\n1\n\n"] = {"fence_ms": 700}

    assert "controller 'Nvme0' that is unknown here" in upgrade_with(middle, add_path)


@pytest.mark.parametrize("kind", ["dhchap", "psk", "psk_by_path"])
def test_keys_carry_over_unless_their_file_has_changed(
    target, disk, middle, attach, tmp_path, kind
):
    if kind == "dhchap":
        path = dhchap.key_file(tmp_path, dhchap.Key().text)
        other = dhchap.key_file(tmp_path, dhchap.Key().text)
    else:
        path, other = tmp_path / "psk", tmp_path / "other"
        for each in (path, other):
            tls.Key().write(each)
    target.rpc("keyring_file_add_key", name="key0", path=path)
    if kind != "psk_by_path":
        middle.rpc("keyring_file_add_key", name="key0", path=path)
    if kind == "dhchap":
        keys = {"dhchap_key": "key0"}
        target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, **keys)
    else:
        keys = {"psk": "key0" if kind == "psk" else path}
        tls.secure(target, disk, HOST_NQN, "key0")
    queue = attach(middle.export(*host.attach(middle, disk, hostnqn=HOST_NQN, **keys))).io_queue()
    data = check_io(queue)

    text = path.read_text()
    path.write_text(other.read_text())
    with pytest.raises(AssertionError, match=f"the key file '{path}' has changed"):
        middle.upgrade()
    path.write_text(text)
    middle.upgrade()
    assert queue.run(nvme.read(0, len(data))).data == data


def test_discovered_disks_keep_their_names_without_the_service(target, disk, middle, attach):
    service = listen(target, replace(disk, nqn=DISCOVERY_NQN, port=free_port()))
    start(middle, service, wait_for_attach=True)
    other = target.export(add_ram_disk(target, "Malloc1"), nqn=OTHER_NQN)
    host.wait_for_bdevs(middle, "Found0n1", "Found1n1")
    middle.rpc("bdev_nvme_detach_controller", name="Found0")
    export = middle.export("Found1n1")
    data = check_io(attach(export).io_queue())
    unlisten(target, service)
    fail_an_upgrade(middle)
    for _ in range(2):
        middle.upgrade()
        assert attach(export).io_queue().run(nvme.read(0, len(data))).data == data
        assert ports(middle) == {"Found1": {other.port}}
    second = listen(target, replace(other, port=free_port()))
    listen(target, service)
    wait_for_ports(middle, Found1={other.port, second.port})
