"""Flush and FUA, and full and failing disks, from each front end down to a medium of our own."""

import concurrent.futures
import contextlib
import errno
import itertools
import os
import resource

import pytest

from bdevs import describe
from front_ends import CACHING_HOSTS, IscsiHost, NvmeHost, VirtioBlkHost, WriteThroughHost
from harness import BUILD, RpcError, host, nvme, virtio_blk
from harness.medium import Medium, as_device, as_file, as_target
from harness.nvme import Feature, Property, Status
from harness.nvmf import add_disk

# How long a wrong answer has to show itself. A right one does not depend on this.
GRACE_S = 0.005
ENGINES = ["aio", "uring"]
FILES = [f"{engine}-{caching}-file" for engine in ENGINES for caching in ("direct", "cached")]
DEVICES = [name.replace("file", "device") for name in FILES]
FABRICS = ["nvme", "nvme-without-zeroes"]
CONTROLLER_FATAL = 1 << 1


@pytest.fixture
def medium():
    return Medium()


@pytest.fixture
def outlasting():
    """Closes what it is given once the daemon has ended, if named before `vhost`."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


def create_or_skip(target, engine, path, block_size):
    try:
        return target.rpc(
            f"bdev_{engine}_create", name="Disk", filename=path, block_size=block_size
        )
    except RpcError as error:
        if engine == "uring" and "is not available" in error.message:
            pytest.skip(error.message)
        raise


def open_file(target, kind, path):
    engine, caching, _ = kind.split("-")
    # Direct I/O needs blocks of 4 KiB on FUSE, and on a device with such sectors.
    name = create_or_skip(target, engine, path, 4096 if caching == "direct" else 512)
    assert describe(target, name)["driver_specific"][engine]["direct"] == (caching == "direct")
    return name


@pytest.fixture
def create(medium, outlasting, vhost):
    """Makes a bdev of that kind on the medium."""

    def create(kind, writes_back=False):
        if kind in FABRICS:
            mock = outlasting(as_target(medium, has_write_zeroes=kind == "nvme"))
            return host.attach(vhost.target, mock.export)[0]
        path = outlasting(as_file(medium, writes_back))
        if kind in FILES:
            return open_file(vhost.target, kind, path)
        with as_device(path, sector_size=4096) as device:
            return open_file(vhost.target, kind, device)

    return create


def each_host(vhost, bdev, kinds=CACHING_HOSTS):
    for kind in kinds:
        with kind(vhost, bdev) as connected:
            yield connected


def stable_block(medium, user, block):
    return bytes(medium.stable[block * user.block_size : (block + 1) * user.block_size])


def check_way(medium, user, way, block):
    """Cuts the power, in effect, at the moment of the answer. Only this thread lets a sync end."""
    old, new = stable_block(medium, user, block), os.urandom(user.block_size)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, medium.holding_syncs():
        answer = pool.submit(way, block, old, new)
        while not answer.done():
            if medium.holds_a_sync(GRACE_S) and not concurrent.futures.wait([answer], GRACE_S).done:
                medium.release()
        survivor = stable_block(medium, user, block)
    status, expected = answer.result()
    assert status == user.OK, way
    assert survivor == expected, f"{way} was answered before the medium had the data"


def check_every_way(medium, vhost, bdev):
    # A page apart, so that writing one back does not take another along.
    blocks = itertools.count(8, 8)
    for user in each_host(vhost, bdev, [*CACHING_HOSTS, WriteThroughHost]):
        if not isinstance(user, WriteThroughHost):
            data = os.urandom(user.block_size)
            assert user.write(0, data) == user.OK
            assert stable_block(medium, user, 0) != data, "a plain write must be at risk"
        for way in user.durable_ways:
            check_way(medium, user, way, next(blocks))


@pytest.mark.parametrize("kind", FILES + DEVICES + FABRICS)
def test_an_answer_waits_for_the_medium(medium, create, vhost, kind):
    check_every_way(medium, vhost, create(kind, writes_back=True))


@pytest.mark.sanitize
def test_an_answer_waits_through_stacked_bdevs(medium, create, vhost):
    vhost.rpc("bdev_error_create", base_name=create("uring-direct-file"))
    latencies = {
        f"{share}_{op}_latency": 100 for share in ("avg", "p99") for op in ("read", "write")
    }
    vhost.rpc("bdev_delay_create", base_bdev_name="EE_Disk", name="Late", **latencies)
    (part,) = vhost.rpc("bdev_split_create", base_bdev="Late", split_count=1)
    check_every_way(medium, vhost, part)


@pytest.mark.parametrize("plain", [False, True], ids=["with-fua", "without-fua"])
def test_an_answer_waits_through_a_plugin(medium, create, vhost, plain):
    """For a plugin without FUA and Write Zeroes, the layer that cuts I/O stands in."""
    assert vhost.target.stop() == 0
    vhost.start("--plugin", BUILD / "test/plugin/probe.so")
    probe = vhost.rpc("probe_create", base=create("aio-cached-file"), plain=plain)
    check_every_way(medium, vhost, probe)


def test_a_cache_is_announced_and_cannot_be_turned_off(create, vhost):
    """A host that believed it off would stop flushing."""
    bdev = create("nvme")
    with NvmeHost(vhost, bdev) as user:
        turn_off = nvme.set_feature(Feature.WRITE_CACHE, 0)
        assert user.controller.admin.execute(turn_off).status == Status.FEATURE_NOT_CHANGEABLE
    with IscsiHost(vhost, bdev) as user:
        page = bytearray(caching_page(user))
        assert page[2] & 0x04
        page[2] &= ~0x04
        select = bytes([0x15, 0x10, 0, 0, 4 + len(page), 0])
        assert user.run(select, bytes(4) + page).sense_code == (0x5, 0x26, 0x00)
    with VirtioBlkHost(vhost, bdev) as user:
        assert user.driver.features & virtio_blk.F_FLUSH
        assert not user.driver.features & virtio_blk.F_CONFIG_WCE


def caching_page(user):
    return user.run(b"\x1a\x08\x08\x00\x18\x00", read_size=24).data[4:]


@pytest.mark.parametrize("kind", ["malloc", "null"])
def test_a_disk_without_a_medium_takes_every_way_of_asking(vhost, tmp_path, kind):
    bdev = add_disk(vhost.target, kind, tmp_path)
    blocks = itertools.count(1)
    for user in each_host(vhost, bdev, [*CACHING_HOSTS, WriteThroughHost]):
        for way in user.durable_ways:
            assert way(next(blocks), bytes(512), os.urandom(512))[0] == user.OK, way


# Full and failing disks


def check_recovery(medium, user, block):
    data = os.urandom(user.block_size)
    assert user.read(block) == user.OK
    assert user.write_and_flush(block, None, data) == (user.OK, data)
    assert stable_block(medium, user, block) == data


# A cached device meets the errors of its writes only at a sync.
@pytest.mark.parametrize("kind", [*FILES, "aio-direct-device", "uring-direct-device", "nvme"])
def test_a_failed_read_or_write_is_named_and_spoils_nothing(medium, create, vhost, kind):
    write_errors = [errno.EIO, errno.ENOSPC] + [errno.EDQUOT] * (kind in FILES)
    blocks = itertools.count(8, 8)
    for user in each_host(vhost, create(kind)):
        block, data = next(blocks), os.urandom(user.block_size)
        with medium.failing("read", errno.EIO):
            assert user.read(block) == user.READ_ERROR
        for code in write_errors:
            expected = user.WRITE_ERROR if code == errno.EIO else user.FULL
            with medium.failing("write", code):
                assert user.write(block, data) == expected, errno.errorcode[code]
                if not isinstance(user, VirtioBlkHost):
                    assert user.write(block, data, fua=True) == expected
        check_recovery(medium, user, block)


def check_that_no_sync_succeeds(vhost, bdev):
    for user in each_host(vhost, bdev):
        data = os.urandom(user.block_size)
        assert user.flush() == user.WRITE_ERROR
        assert user.write(0, data) == user.read(0) == user.OK
        if not isinstance(user, VirtioBlkHost):
            assert user.write(0, data, fua=True) == user.WRITE_ERROR
    assert vhost.target.log().count("may be lost") == 1


@pytest.mark.parametrize("finder", ["write_and_flush", "write_with_fua"])
@pytest.mark.parametrize("kind", [*FILES, "uring-cached-device"])
def test_no_sync_vouches_for_what_a_failed_one_lost(medium, create, vhost, kind, finder):
    bdev = create(kind)
    with NvmeHost(vhost, bdev) as user:
        lost = os.urandom(user.block_size)
        assert user.write(8, lost) == user.OK
        with medium.failing("sync", errno.EIO):
            assert getattr(user, finder)(16, None, lost)[0] == user.WRITE_ERROR
    check_that_no_sync_succeeds(vhost, bdev)


@pytest.mark.sanitize
@pytest.mark.parametrize("engine", ENGINES)
def test_a_disk_that_fills_under_the_page_cache(medium, outlasting, vhost, engine):
    """The write is taken. Linux meets the error later, reports it once, and drops the data."""
    kind, path = f"{engine}-cached-file", outlasting(as_file(medium, writes_back=True))
    bdev = open_file(vhost.target, kind, path)
    with NvmeHost(vhost, bdev) as user, medium.failing("write", errno.ENOSPC):
        assert user.write_and_flush(8, None, os.urandom(512))[0] == user.FULL
    check_that_no_sync_succeeds(vhost, bdev)

    vhost.rpc(f"bdev_{engine}_delete", name=bdev)
    with NvmeHost(vhost, open_file(vhost.target, kind, path)) as user:
        check_recovery(medium, user, 8)


@pytest.mark.parametrize("kind", ["aio-direct-device", "uring-direct-device", "nvme"])
def test_a_drives_own_answer_to_each_flush_is_passed_on(medium, create, vhost, kind):
    for user in each_host(vhost, create(kind)):
        with medium.failing("sync", errno.EIO):
            assert user.write_and_flush(8, None, bytes(user.block_size))[0] == user.WRITE_ERROR
        check_recovery(medium, user, 8)


def test_a_shutdown_that_cannot_flush_ends_with_a_fatal_status(medium, create, vhost):
    with NvmeHost(vhost, create("nvme")) as user:
        with medium.failing("sync", errno.EIO):
            user.write_and_shut_down(8, None, bytes(512))
        assert user.controller.get(Property.CSTS) & CONTROLLER_FATAL
        user.controller.reset()
        assert not user.controller.get(Property.CSTS) & CONTROLLER_FATAL


@pytest.mark.parametrize("engine", ENGINES)
def test_a_file_size_limit_and_a_truncation(vhost, tmp_path, engine):
    """Under the limit the kernel also sends SIGXFSZ, which ends a process by default."""
    path, limit, block_size = tmp_path / "disk", 1 << 20, 4096
    path.write_bytes(bytes(2 * limit))
    bdev = create_or_skip(vhost.target, engine, path, block_size)
    usual = resource.prlimit(vhost.target.pid, resource.RLIMIT_FSIZE)
    block, data = limit // block_size, os.urandom(block_size)
    for user in each_host(vhost, bdev):
        resource.prlimit(vhost.target.pid, resource.RLIMIT_FSIZE, (limit, usual[1]))
        assert user.write(block, data) == user.FULL
        resource.prlimit(vhost.target.pid, resource.RLIMIT_FSIZE, usual)
        os.truncate(path, limit)
        assert user.read(block) == user.READ_ERROR
        os.truncate(path, 2 * limit)
        assert user.write_and_flush(block, None, data)[0] == user.OK
        assert path.read_bytes()[limit : limit + block_size] == data
