"""The settings that are made before the target starts, and what each does."""

import os
from dataclasses import replace

import pytest

from harness import RpcError, free_port
from harness.nvme import DISCOVERY_NQN
from harness.nvmf import OTHER_NQN, add_ram_disk, check_io, listen

pytest_plugins = ["harness.nvmf_fixtures"]


@pytest.fixture
def start_with(start_target):
    def start(method, cpumask="0x1", **params):
        target = start_target("--wait-for-rpc", cpumask=cpumask)
        target.rpc(method, **params)
        target.rpc("framework_start_init")
        return target

    return start


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("transport", {"reached", "other port", "other address"}),
        ("address", {"reached", "other port"}),
        ("svcid", {"reached", "other address"}),
        ("transport,address,svcid", {"reached"}),
    ],
)
def test_discovery_filter(start_with, attach, words, expected):
    target = start_with("nvmf_set_config", discovery_filter=words)
    export = target.export()
    paths = {
        "reached": export,
        "other port": listen(target, replace(export, port=free_port())),
        "other address": listen(target, replace(export, address="127.0.0.2")),
    }
    entries = attach(export, nqn=DISCOVERY_NQN).discover()
    assert {(entry.traddr, int(entry.trsvcid)) for entry in entries} == {
        (paths[name].address, paths[name].port) for name in expected
    }


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs cores 0 and 1")
def test_only_the_reactors_in_poll_groups_mask_serve_hosts(start_with, attach):
    target = start_with("nvmf_set_config", cpumask="0x3", poll_groups_mask="0x2")
    export = target.export(add_ram_disk(target))
    for _ in range(2):
        check_io(attach(export).io_queue())
    groups = target.rpc("nvmf_get_stats")["poll_groups"]
    assert [(group["admin_qpairs"], group["io_qpairs"]) for group in groups] == [(0, 0), (2, 2)]


def test_poll_groups_mask_may_name_only_reactors(start_target):
    with pytest.raises(RpcError, match="poll_groups_mask"):
        start_target("--wait-for-rpc").rpc("nvmf_set_config", poll_groups_mask="0x3")


def test_max_subsystems_counts_those_that_exist_apart_from_discovery(start_with):
    target = start_with("nvmf_set_max_subsystems", max_subsystems=1)
    export = target.export()
    with pytest.raises(RpcError, match="max_subsystems"):
        target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
    target.rpc("nvmf_delete_subsystem", nqn=export.nqn)
    assert target.rpc("nvmf_create_subsystem", nqn=OTHER_NQN)
