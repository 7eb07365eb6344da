"""The aio and uring back ends, on regular files and on loop devices."""

import contextlib
import errno
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from bdevs import EMULATED, MIB, check_refusal, describe, serving
from harness import RpcError, wait_until
from harness.fio import Pattern, run_fio, write_config
from keelway import client as rpc_client

UUID = "0a1b2c3d-1111-4222-8333-4d5e6f708192"
OLD_DATA = b"\xff" * MIB
# Columns of /sys/block/*/stat.
DISCARDS, FLUSHES = 11, 15


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "disk"
    path.write_bytes(OLD_DATA)
    return path


@pytest.fixture(params=["aio", "uring"])
def engine(request, target, file):
    try:
        create(target, request.param, file)
    except RpcError as error:
        if request.param == "uring" and "is not available" in error.message:
            pytest.skip(error.message)
        raise
    target.rpc(f"bdev_{request.param}_delete", name="Disk")
    return request.param


@pytest.fixture
def loop(file):
    """Makes a loop device on the file, with these options of losetup."""
    with contextlib.ExitStack() as stack:

        def attach(*options):
            command = ["losetup", "--find", "--show", *options, file]
            if not os.access("/dev/loop-control", os.W_OK):
                pytest.skip("this user cannot make loop devices")
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode != 0:
                pytest.skip(result.stderr)
            device = Path(result.stdout.strip())
            # Detached while open, it goes when it is closed, even if the test is killed.
            stack.enter_context(device.open("rb"))
            subprocess.run(["losetup", "--detach", device], check=True)
            return device

        yield attach


def creation(engine, path, **params):
    return f"bdev_{engine}_create", {"name": "Disk", "filename": path, "block_size": 512} | params


def create(target, engine, path, **params):
    method, params = creation(engine, path, **params)
    return describe(target, target.rpc(method, **params))


def run_job(tmp_path, call, **job):
    return run_fio(write_config(tmp_path / "bdev.json", call), {"job": job}, filename="Disk")


def operations(bdev):
    return {key for key, works in bdev["supported_io_types"].items() if works}


def device_count(device, column):
    return int(Path("/sys/block", device.name, "stat").read_text().split()[column])


def holds(path, data):
    """Keeps pytest from printing megabytes."""
    return path.read_bytes() == data


def test_a_file_is_described_and_left_as_it_was(target, engine, file):
    bdev = create(target, engine, file, block_size=4096)

    assert bdev["product_name"] == {"aio": "AIO disk", "uring": "URING bdev"}[engine]
    assert (bdev["num_blocks"], bdev["block_size"]) == (256, 4096)
    assert bdev["driver_specific"][engine]["filename"] == str(file)
    assert operations(bdev) == {"read", "write", "flush", "unmap", "write_zeroes"} | EMULATED
    target.rpc(f"bdev_{engine}_delete", name="Disk")
    assert file not in {Path(f"/proc/{target.pid}/fd/{n}").resolve() for n in target.descriptors()}
    assert "unmap" not in operations(create(target, engine, file, fallocate=False))
    assert holds(file, OLD_DATA)


@pytest.mark.sanitize
def test_bad_files_are_refused_with_the_cause(target, engine, file, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "empty").touch()
    (tmp_path / "ragged").write_bytes(bytes(1000))
    cases = [
        ({"filename": tmp_path / "missing"}, -errno.ENOENT, "create the file first"),
        ({"filename": ""}, -errno.ENOENT, "filename ''"),
        ({"filename": "/" + "x" * 5000}, -errno.ENAMETOOLONG, "filename"),
        ({"filename": tmp_path}, -errno.EINVAL, "neither a regular file nor a block device"),
        ({"filename": tmp_path / "fifo"}, -errno.EINVAL, "neither a regular file"),
        ({"filename": tmp_path / "empty"}, -errno.EINVAL, "has 0 bytes"),
        ({"filename": tmp_path / "ragged"}, -errno.EINVAL, "has 1000 bytes"),
        ({"block_size": 0}, -errno.EINVAL, "block_size cannot be detected"),
        ({"block_size": 256}, -errno.EINVAL, "block_size 256"),
        ({"name": ""}, -errno.EINVAL, "name has 0 bytes"),
    ]

    for params, code, text in cases:
        check_refusal(target, *creation(engine, file, **params), code, text)

    assert not (tmp_path / "missing").exists()


def test_a_file_keeps_its_uuid_however_it_is_named(start_target, target, engine, file, tmp_path):
    link, other = tmp_path / "link", tmp_path / "other"
    link.symlink_to(file)
    other.write_bytes(OLD_DATA)
    uuid = create(target, "aio", file)["uuid"]
    check_refusal(target, *creation(engine, link, name="Again"), -errno.EEXIST, "the same disk")
    assert create(target, engine, other, name="Other")["uuid"] != uuid
    assert create(target, engine, file, name="Meant", uuid=UUID)["uuid"] == UUID

    successor = start_target(cwd=tmp_path)

    assert create(successor, engine, "./link", name="Renamed", block_size=4096)["uuid"] == uuid
    calls = successor.rpc("framework_get_config", name="bdev")
    (params,) = (call["params"] for call in calls if call["method"] == f"bdev_{engine}_create")
    assert (params["filename"], params["uuid"]) == (str(file.resolve()), uuid)


def test_rescan_follows_an_unused_file(target, engine, file):
    rescan = f"bdev_{engine}_rescan"
    create(target, engine, file)

    for size in [3 * MIB, 3 * MIB + 511, 512]:
        os.truncate(file, size)
        assert target.rpc(rescan, name="Disk") is True
        assert describe(target, "Disk")["num_blocks"] == size // 512

    os.truncate(file, 0)
    check_refusal(target, rescan, {"name": "Disk"}, -errno.EINVAL, "now has 0 bytes")


def test_a_file_that_grew_by_part_of_a_block_comes_back(start_target, target, engine, file):
    create(target, engine, file, block_size=4096)
    os.truncate(file, MIB + 10**6)
    target.rpc(f"bdev_{engine}_rescan", name="Disk")
    before = describe(target, "Disk")
    calls = target.rpc("framework_get_config", name="bdev")
    (call,) = (call for call in calls if call["method"] == f"bdev_{engine}_create")
    assert target.stop() == 0

    successor = start_target()

    assert describe(successor, successor.rpc(call["method"], **call["params"])) == before
    assert file.stat().st_size == MIB + 10**6
    successor.rpc(f"bdev_{engine}_delete", name="Disk")
    os.truncate(file, 4095)
    check_refusal(successor, call["method"], call["params"], -errno.EINVAL, "has 4095 bytes")


@pytest.mark.sanitize
def test_a_file_in_use_may_grow_but_not_shrink(engine, file, tmp_path):
    config = write_config(tmp_path / "bdev.json", creation(engine, file))
    job = {"filename": "Disk", "iodepth": 4, "time_based": 1, "runtime": 600, "rate_iops": 2000}

    with serving(config, {"job": job}) as client:
        wait_until(lambda: client.bdev_get_iostat()["bdevs"][0]["num_read_ops"])
        os.truncate(file, 3 * MIB)
        client.call(f"bdev_{engine}_rescan", {"name": "Disk"})
        os.truncate(file, 2 * MIB)
        with pytest.raises(rpc_client.RpcError, match="would shrink") as refusal:
            client.call(f"bdev_{engine}_rescan", {"name": "Disk"})
        assert refusal.value.code == -errno.EBUSY
        assert client.bdev_get_bdevs()[0]["num_blocks"] == 3 * MIB // 512
        assert client.bdev_get_iostat()["bdevs"][0]["io_error"] == {}

        os.truncate(file, 0)
        wait_until(lambda: client.bdev_get_iostat()["bdevs"][0]["io_error"].get("failed"))
        assert client.bdev_get_iostat(reset_mode="error")["bdevs"][0]["num_read_ops"] > 0


def test_a_read_only_bdev_gives_its_data_and_takes_none(target, engine, file, tmp_path):
    pattern = Pattern()
    data = pattern.written(0, MIB, 4096)
    file.write_bytes(data)
    call = creation(engine, file, readonly=True)

    assert operations(create(target, engine, file, readonly=True)) == {"read", "flush", "compare"}
    run_job(tmp_path, call, rw="read", iodepth=8, **pattern.options).check()
    for rw in ["write", "trim"]:
        assert run_job(tmp_path, call, rw=rw).status != 0
    assert holds(file, data)


@pytest.mark.sanitize
def test_a_file_without_direct_io_goes_through_the_page_cache(target, engine, tmp_path):
    pattern = Pattern()
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.truncate(MIB)
        assert create(target, engine, file.name)["driver_specific"][engine]["direct"] is False
        assert "goes through the page cache" in target.log()

        job = {"rw": "randwrite", "bs": 512, "iodepth": 32, "fsync": 100, **pattern.options}
        run_job(tmp_path, creation(engine, file.name), **job).check()

        assert holds(Path(file.name), pattern.written(0, MIB, 512))


def test_unmap_frees_a_files_space(engine, file, tmp_path):
    run_job(tmp_path, creation(engine, file), rw="trim", bs="64k", offset=MIB // 4).check()

    assert holds(file, OLD_DATA[: MIB // 4].ljust(MIB, b"\0"))
    assert file.stat().st_blocks * 512 < MIB // 2


def test_a_device_gives_its_geometry_and_is_held_exclusively(target, engine, loop, file):
    device = loop("--sector-size", "4096")

    bdev = create(target, engine, device, block_size=0)

    assert (bdev["num_blocks"], bdev["block_size"]) == (256, 4096)
    assert bdev["driver_specific"][engine]["direct"] is True
    again = creation(engine, device, name="Again", uuid=UUID)
    check_refusal(target, *again, -errno.EBUSY, "Device or resource busy")
    os.truncate(file, 2 * MIB)
    subprocess.run(["losetup", "--set-capacity", device], check=True)
    target.rpc(f"bdev_{engine}_rescan", name="Disk")
    assert describe(target, "Disk")["num_blocks"] == 512
    target.rpc(f"bdev_{engine}_delete", name="Disk")
    assert create(target, engine, device)["uuid"] == bdev["uuid"]


def test_a_devices_uuid_follows_the_link_that_names_it(target, engine, loop, tmp_path):
    link = tmp_path / "by-id"
    uuids = set()

    for device in [loop(), loop()]:
        link.unlink(missing_ok=True)
        link.symlink_to(device)
        uuids.add(create(target, engine, link)["uuid"])
        target.rpc(f"bdev_{engine}_delete", name="Disk")

    assert len(uuids) == 1


def test_a_read_only_device_needs_the_flag(target, engine, loop):
    device = loop("--read-only")

    check_refusal(target, *creation(engine, device), None, "set readonly")
    assert operations(create(target, engine, device, readonly=True)) == {"read", "flush", "compare"}


@pytest.mark.parametrize("sector_size", ["512", "4096"], ids=["direct", "cached"])
@pytest.mark.parametrize("durability", ["sync", "fsync"], ids=["fua", "flush"])
def test_flush_and_fua_reach_the_device(engine, loop, file, tmp_path, sector_size, durability):
    device = loop("--sector-size", sector_size)
    pattern = Pattern()
    writes, size = 8, 1536
    before = device_count(device, FLUSHES)

    job = {"rw": "write", "bs": size, "size": writes * size, durability: 1, "end_fsync": 1}
    run_job(tmp_path, creation(engine, device), **job, **pattern.options).check()

    # A loop device has no FUA, so the kernel flushes it instead.
    assert device_count(device, FLUSHES) - before >= writes
    assert holds(file, pattern.written(0, writes * size, size).ljust(MIB, b"\xff"))


def test_unmap_discards_only_a_devices_whole_sectors(engine, loop, file, tmp_path):
    device = loop("--sector-size", "4096")
    before = device_count(device, DISCARDS)

    job = {"rw": "trim", "offset": 512, "bs": 3 * 4096, "size": 3 * 4096}
    run_job(tmp_path, creation(engine, device), **job).check()

    assert device_count(device, DISCARDS) > before
    assert holds(file, (b"\xff" * 4096 + bytes(2 * 4096)).ljust(MIB, b"\xff"))
