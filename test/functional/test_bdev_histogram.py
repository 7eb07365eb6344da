"""Latency histograms, read as SPDK's tools read them."""

import base64
import json
import struct

import pytest

from config_files import saved, write
from harness import RpcError, fio, nvme
from harness.nvmf import KIB, MIB, add_ram_disk, check_io

pytest_plugins = ["harness.nvmf_fixtures"]


def buckets(target, name):
    """The end in microseconds and the count of each bucket that is not empty."""
    reply = target.statistics("bdev_get_histogram", name=name)
    width = 1 << reply["granularity"]
    rows = range(reply["min_range"], reply["max_range"] + 1)
    ends = [(width + n + 1) << (row - 1) if row else n + 1 for row in rows for n in range(width)]
    counts = struct.unpack(f"<{len(ends)}Q", base64.b64decode(reply["histogram"]))
    return [(end * 1e6 / reply["tsc_rate"], n) for end, n in zip(ends, counts, strict=True) if n]


def total(target, name):
    return sum(count for _, count in buckets(target, name))


@pytest.mark.sanitize
def test_every_io_is_counted_once_from_each_start(start_target, attach):
    target = start_target(cpumask="0x3")
    name = add_ram_disk(target)
    export = target.export(name)
    controller = attach(export)
    queues = [controller.io_queue(), controller.io_queue()]
    for params, expected in (
        ({}, 4),
        ({}, 8),
        ({"opc": "write"}, 2),
        ({"granularity": 10, "min_nsec": 0, "max_nsec": 2**64 - 1}, 4),
        ({"granularity": 0, "min_nsec": 0, "max_nsec": 100}, 4),
    ):
        target.rpc("bdev_enable_histogram", name=name, enable=True, **params)
        for queue in queues:
            check_io(queue)
        assert total(target, name) == expected, params
    target.rpc("nvmf_subsystem_remove_ns", nqn=export.nqn, nsid=1)
    assert total(target, name) == 4
    target.rpc("bdev_enable_histogram", name=name, enable=False)
    with pytest.raises(RpcError, match="keeps no histogram"):
        target.rpc("bdev_get_histogram", name=name)
    target.rpc("enable_bdev_histogram", name=name, enable=True)
    assert total(target, name) == 0


def test_the_wait_for_a_limit_shows_in_buckets_and_borders(target, attach):
    name = add_ram_disk(target)
    queue = attach(target.export(name)).io_queue()
    target.rpc("bdev_enable_histogram", name=name, enable=True)
    queue.run_all([nvme.read(0, 4 * KIB)] * 3)
    target.rpc("bdev_set_qos_limit", name=name, r_mbytes_per_sec=8)
    queue.run(nvme.read(0, MIB))
    (_, lent), (slow_us, slow) = buckets(target, name)
    assert (lent, slow) == (3, 1)
    assert slow_us > 100_000
    borders = [1000, int(slow_us * 0.98), int(slow_us) + 1]
    reply = target.rpc("bdev_get_histogram_borders", name=name, borders=borders)
    assert reply == {"borders_count": [3, 3, 4, 4]}


def test_bad_calls_change_nothing_and_the_setting_is_saved(start_target, tmp_path):
    target = start_target("-c", fio.write_config(tmp_path / "first.json", fio.malloc("Ram")))
    target.rpc("bdev_enable_histogram", name="Ram", enable=True, granularity=3)
    for method, params, text in (
        ("bdev_enable_histogram", {"enable": True, "granularity": 11}, "granularity"),
        ("bdev_enable_histogram", {"enable": True, "max_nsec": 1000}, "max_nsec"),
        ("bdev_enable_histogram", {"enable": True, "opc": "dance"}, "opc"),
        ("bdev_get_histogram_borders", {"borders": []}, "1 to 256"),
        ("bdev_get_histogram_borders", {"borders": [2, 1]}, "sort"),
        ("bdev_get_histogram_borders", {"borders": [1, "2"]}, r"borders\[1\]"),
    ):
        with pytest.raises(RpcError, match=text):
            target.rpc(method, name="Ram", **params)
    second = start_target("-c", write(tmp_path, json.dumps(saved(target))))
    assert second.rpc("bdev_get_histogram", name="Ram")["granularity"] == 3
