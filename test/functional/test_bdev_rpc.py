"""The methods of the local bdevs: what they report, what they record and what they refuse."""

import errno
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from bdevs import EMULATED, MIB, check_refusal, describe, serving
from config_files import disks, saved
from harness import wait_until
from harness.fio import malloc, write_config

UUID = "0a1b2c3d-1111-4222-8333-4d5e6f708192"
SIZE = {"num_blocks": 2048, "block_size": 512}
UNDECODABLE = -32603


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("kind", "product", "operations"),
    [
        ("null", "Null disk", {"read", "write", "write_zeroes"}),
        ("malloc", "Malloc disk", {"read", "write", "write_zeroes", "flush", "unmap"}),
    ],
)
def test_a_bdev_is_described_and_deleted_by_name_or_uuid(target, kind, product, operations):
    assert target.rpc(f"bdev_{kind}_create", name="Disk é", uuid=UUID.upper(), **SIZE) == "Disk é"

    bdev = describe(target, UUID)

    expected = SIZE | {
        "name": "Disk é",
        "aliases": [UUID],
        "uuid": UUID,
        "product_name": product,
        "claimed": False,
        "zoned": False,
        "driver_specific": {},
    }
    assert {key: bdev[key] for key in expected} == expected
    assert {
        key for key, works in bdev["supported_io_types"].items() if works
    } == operations | EMULATED
    assert target.rpc("get_bdevs") == [describe(target, "Disk é")]
    assert target.rpc(f"delete_{kind}_bdev", name=UUID) is True
    assert target.rpc("bdev_get_bdevs") == []
    assert "Disk" not in str(saved(target))
    check_refusal(target, f"bdev_{kind}_delete", {"name": UUID}, -errno.ENODEV, "No such device")


@pytest.mark.sanitize
def test_ram_disks_get_free_names_and_random_uuids_even_when_made_at_once(target):
    target.rpc("bdev_null_create", name="Malloc1", **SIZE)

    with ThreadPoolExecutor(4) as pool:
        names = set(pool.map(lambda _: target.rpc("bdev_malloc_create", **SIZE), range(8)))

    assert names == {f"Malloc{number}" for number in range(9)} - {"Malloc1"}
    uuids = {uuid.UUID(bdev["uuid"]) for bdev in target.rpc("bdev_get_bdevs")}
    assert len(uuids) == 9
    assert {each.version for each in uuids} == {4}


@pytest.mark.sanitize
@pytest.mark.parametrize("kind", ["null", "malloc"])
def test_bad_creations_name_the_field_and_change_nothing(target, kind):
    named_like_a_uuid = str(uuid.uuid4())
    target.rpc("bdev_null_create", name="Taken", uuid=UUID, **SIZE)
    target.rpc("bdev_null_create", name=named_like_a_uuid, **SIZE)
    cases = [
        ({"name": "Taken"}, -errno.EEXIST, "name 'Taken' is taken"),
        ({"name": UUID}, -errno.EEXIST, "is taken"),
        ({"uuid": UUID}, -errno.EEXIST, "belongs to bdev 'Taken'"),
        ({"uuid": named_like_a_uuid}, -errno.EEXIST, "belongs to bdev"),
        ({"uuid": "1234"}, UNDECODABLE, "uuid"),
        ({"name": ""}, -errno.EINVAL, "name has 0 bytes"),
        ({"name": "n" * 256}, -errno.EINVAL, "name has 256 bytes"),
        ({"name": "a\nb"}, -errno.EINVAL, "control character"),
        ({"block_size": 0}, -errno.EINVAL, "block_size 0"),
        ({"block_size": 520}, -errno.EINVAL, "block_size 520"),
        ({"block_size": MIB}, -errno.EINVAL, "block_size 1048576"),
        ({"block_size": 2**32 + 512}, UNDECODABLE, "block_size"),
        ({"physical_block_size": 1000}, -errno.EINVAL, "physical_block_size 1000"),
        ({"num_blocks": 0}, -errno.EINVAL, "num_blocks 0"),
        ({"num_blocks": 2**55 + 1}, -errno.EINVAL, "num_blocks"),
        ({"num_blocks": -1}, UNDECODABLE, "num_blocks"),
        ({"md_size": 8}, None, "md_size"),
        ({"dif_type": 1}, None, "dif_type"),
    ]
    if kind == "malloc":
        cases += [
            ({"num_blocks": 2**50}, -errno.ENOMEM, "make the disk smaller"),
            ({"numa_id": -2}, -errno.EINVAL, "numa_id -2"),
            ({"numa_id": 1024}, -errno.EINVAL, "numa_id 1024"),
        ]

    for params, code, text in cases:
        check_refusal(target, f"bdev_{kind}_create", {"name": "New"} | SIZE | params, code, text)


def test_a_method_for_another_type_leaves_the_bdev_alone(target):
    target.rpc("bdev_malloc_create", name="Ram", **SIZE)

    for method in ["bdev_null_delete", "bdev_aio_delete", "bdev_uring_delete", "bdev_aio_rescan"]:
        check_refusal(target, method, {"name": "Ram"}, -errno.ENODEV, "'Malloc disk'")


def test_a_null_bdev_only_grows_and_is_saved_as_it_now_is(target, start_target, tmp_path):
    target.rpc("bdev_null_create", name="Null", optimal_write_size=32, **SIZE)
    target.rpc("bdev_malloc_create", **SIZE)

    assert target.rpc("bdev_null_resize", name="Null", new_size=2**22) is True

    assert disks(target)["Null"] == (2**33, 512)
    check_refusal(
        target, "bdev_null_resize", {"name": "Null", "new_size": 1}, -errno.EINVAL, "grow"
    )
    too_large = {"name": "Null", "new_size": 2**44}
    check_refusal(target, "bdev_null_resize", too_large, UNDECODABLE, "new_size")
    calls = [
        (c["method"], c.get("params", {})) for c in target.rpc("framework_get_config", name="bdev")
    ]
    successor = start_target("-c", write_config(tmp_path / "saved.json", *calls))
    assert successor.rpc("bdev_get_bdevs") == target.rpc("bdev_get_bdevs")
    assert describe(successor, "Null")["optimal_write_size"] == 32


@pytest.mark.sanitize
def test_get_bdevs_waits_for_a_name_without_holding_up_its_creation(target):
    check_refusal(target, "bdev_get_bdevs", {"name": "Late", "timeout": 20}, -errno.ENODEV, "Late")

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(target.rpc, "bdev_get_bdevs", name="Late", timeout=50_000)
        wait_until(waiting.running)
        target.rpc("bdev_null_create", name="Other", **SIZE)
        assert not waiting.done()
        target.rpc("bdev_null_create", name="Late", **SIZE)

    assert [bdev["name"] for bdev in waiting.result()] == ["Late"]


def counts(stats):
    keys = ["num_read_ops", "bytes_read", "num_write_ops", "bytes_written"]
    return [stats[key] for key in [*keys, "num_unmap_ops", "bytes_unmapped"]]


@pytest.mark.sanitize
def test_statistics_count_each_io_once_and_can_be_reset(tmp_path):
    (tmp_path / "disk").write_bytes(bytes(MIB))
    file = {"name": "File", "filename": "disk", "block_size": 512}
    config = write_config(tmp_path / "c.json", ("bdev_aio_create", file), malloc("Ram", 1))
    jobs = {
        f"{name}-{rw}": {"filename": name, "rw": rw, "bs": bs, "iodepth": 4}
        for name in ["File", "Ram"]
        for rw, bs in [("read", "4k"), ("write", "16k"), ("trim", "512k")]
    }
    expected = [256, MIB, 64, MIB, 2, MIB]

    with serving(config, jobs) as client:

        def stats(**params):
            return {each["name"]: each for each in client.bdev_get_iostat(**params)["bdevs"]}

        wait_until(lambda: all(counts(stats()[name]) == expected for name in ["File", "Ram"]))
        file = stats(name="File")["File"]
        for verb in ["read", "write", "unmap"]:
            mean = file[f"{verb}_latency_ticks"] / file[f"num_{verb}_ops"]
            assert 0 < file[f"min_{verb}_latency_ticks"] <= mean
            assert mean <= file[f"max_{verb}_latency_ticks"]
        assert file["io_error"] == {}

        client.bdev_reset_iostat(name="File", mode="maxmin")
        file = stats()["File"]
        assert (counts(file), file["max_read_latency_ticks"]) == (expected, 0)
        assert list(map(counts, stats(names=["Ram"], reset_mode="all").values())) == [expected]
        assert (counts(stats()["Ram"]), counts(stats()["File"])) == ([0] * 6, expected)
        client.bdev_reset_iostat()
        assert counts(stats()["File"]) == [0] * 6


@pytest.mark.sanitize
def test_statistics_by_channel_tell_the_reactors_apart(tmp_path):
    config = write_config(tmp_path / "c.json", malloc("Ram"))
    endless = {"filename": "Ram", "time_based": 1, "runtime": 600, "rate_iops": 1000}

    with serving(config, {rw: endless | {"rw": rw} for rw in ["read", "write"]}) as client:

        def busy_channels():
            channels = client.bdev_get_iostat(name="Ram", per_channel=True)["channels"]
            busy = [each for each in channels if any(counts(each))]
            return len(busy) == 2 and busy

        writer, reader = sorted(wait_until(busy_channels), key=counts)

    assert writer["thread_id"] != reader["thread_id"]
    assert (writer["num_read_ops"], reader["num_write_ops"]) == (0, 0)


def test_bad_requests_for_statistics(target):
    target.rpc("bdev_null_create", name="Null", **SIZE)

    check_refusal(target, "bdev_get_iostat", {"names": ["Null", "X"]}, -errno.ENODEV, "'X'")
    check_refusal(target, "bdev_get_iostat", {"per_channel": True}, -errno.EINVAL, "per_channel")
    check_refusal(target, "bdev_reset_iostat", {"name": "X"}, -errno.ENODEV, "'X'")
    check_refusal(target, "bdev_reset_iostat", {"mode": "some"}, UNDECODABLE, "maxmin")
