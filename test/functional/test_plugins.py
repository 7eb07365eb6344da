"""Loading plugins, and what the public headers promise, through test/plugin/probe.c."""

import json
import os
import subprocess
import uuid

import pytest

from bdevs import check_refusal, describe
from config_files import saved
from harness import BUILD, ROOT, RpcError, nvme, wait_until
from harness.nvme import Status
from harness.nvme_tcp import CommandError
from harness.nvmf import DISK_BLOCKS, KIB, add_disk, add_ram_disk, check_io
from test_nvmf_atomic import DIFFERENT, DONE, check_compare, check_copy, statuses, stored
from test_nvmf_removal import CUT_SHORT, burst, under_load
from test_rpc_py import output, rpc_py

pytest_plugins = ["harness.nvmf_fixtures"]

PROBE = BUILD / "test/plugin/probe.so"
ROUTES = ["inline", "timer", "event", "worker"]
PATH_ERROR = 0x370
MODULE = """
#include <errno.h>
#include <keelway/module.h>
#include <stdio.h>
%s
__attribute__((constructor)) static void announce(void) { fputs("ITS CODE RAN", stderr); }
static json_t *answer(const struct keelway_call *c, struct keelway_error *e) { return json_true(); }
static int refuse(struct keelway_error *e) { return keelway_fail(e, -EIO, "no licence"); }
#define METHODS(...) .methods = (const struct keelway_method[]){__VA_ARGS__, {0}}
#define PARAMS(...) \\
    METHODS({"m", .handler = answer, .params = (const struct keelway_param[]){__VA_ARGS__, {0}}})
static const struct keelway_module module = {.name = "mine", %s};
KEELWAY_MODULE(module);
"""


def build(path, members="", preamble=""):
    command = ["cc", "-shared", "-fPIC", "-I", ROOT / "include", "-o", path, "-xc", "-"]
    subprocess.run(command, input=MODULE % (preamble, members), text=True, check=True)
    return path


def refusal(*args, program=BUILD / "app/nvmf_tgt"):
    """What the daemon says as it fails to start."""
    command = [program, "--no-rpc-server", *args]
    result = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert result.returncode == 1, result.stderr
    return result.stderr


@pytest.fixture
def target(start_target):
    cores = sorted(os.sched_getaffinity(0))[:2]
    return start_target("--plugin", PROBE, cpumask=hex(sum(1 << core for core in cores)))


def add_probe(target, stacked=False, **params):
    base = {"base": add_ram_disk(target)} if stacked else {}
    return target.rpc("probe_create", **base, **params)


def counts(target):
    return describe(target, "Probe0")["driver_specific"]


@pytest.mark.parametrize(("macro", "abi"), [("VERSION", "2.1"), ("REVISION", "1.2")])
def test_another_abi_is_refused_before_its_code_runs(tmp_path, macro, abi):
    preamble = f"#undef KEELWAY_ABI_{macro}\n#define KEELWAY_ABI_{macro} 2"
    said = refusal("--plugin", build(tmp_path / "new.so", preamble=preamble))
    assert f"new.so': it was built for ABI {abi}, but Keelway" in said
    assert "ITS CODE RAN" not in said


def test_a_file_that_is_no_plugin_is_refused(tmp_path):
    whole = build(tmp_path / "whole.so").read_bytes()
    (tmp_path / "short.so").write_bytes(whole[:5000])
    (tmp_path / "foreign.so").write_bytes(whole[:18] + b"\xf3\0" + whole[20:])
    (tmp_path / "text.so").write_text("text " * 100)
    os.mkfifo(tmp_path / "pipe.so")
    build(tmp_path / "plain.so", preamble="#undef KEELWAY_MODULE\n#define KEELWAY_MODULE(m)")
    for name, text in {
        tmp_path / "short.so": "cut short",
        tmp_path / "foreign.so": "another processor",
        tmp_path / "text.so": "not a shared library",
        tmp_path / "pipe.so": "not a shared library",
        tmp_path / "plain.so": "not a Keelway plugin",
        tmp_path / "none.so": "No such file",
        "none": "plugins/none/none.so: No such file",
    }.items():
        said = refusal("--plugin", name)
        assert text in said
        assert "ITS CODE RAN" not in said


@pytest.mark.parametrize(
    ("members", "text"),
    [
        ('METHODS({"get_bdevs", .handler = answer})', "'get_bdevs': the name is taken"),
        ('METHODS({"probe_tour", .handler = answer})', "'probe_tour': the name is taken"),
        ('METHODS({"save_config", .handler = answer})', "the name is taken"),
        ('METHODS({"m", .handler = answer}, {"m", .handler = answer})', "the name is taken"),
        ('METHODS({"m", .aliases = "n get_bdevs"})', "alias 'get_bdevs': the name is taken"),
        ('METHODS({"m", .handler = answer, .aliases = "n o"}, {"o"})', "'o': the name is taken"),
        ('METHODS({"a b", .handler = answer})', "lower-case"),
        ('METHODS({"m"})', "no handler"),
        ('PARAMS({"p"}, {"p"})', "two parameters 'p'"),
        ('PARAMS({"p", 99})', "no type 99"),
        ('PARAMS({"p", .cli = "-h"})', "cli is '-h'"),
        ('PARAMS({"p", .fallback = "word"})', "fallback is not JSON"),
        ('PARAMS({"p", .fallback = "1"})', "must be a string"),
        ('.name = "probe"', "a module named 'probe'"),
        (".start = refuse", "no licence"),
    ],
)
def test_a_faulty_module_is_refused(tmp_path, members, text):
    assert text in refusal("--plugin", PROBE, "--plugin", build(tmp_path / "mine.so", members))


def test_a_plugin_starts_once_and_its_methods_can_be_allowed(start_target):
    allowed = "framework_wait_init,probe_tour"
    args = ["--rpcs-allowed", allowed, "--plugin", PROBE, "--plugin", PROBE.name]
    target = start_target(*args, cwd=PROBE.parent)
    assert target.rpc("probe_tour") is True
    with pytest.raises(RpcError, match="--rpcs-allowed"):
        target.rpc("probe_create")
    assert target.log().count("probe: started") == 1
    assert "does not exist" not in target.log()


def test_rpc_py_offers_the_methods(target):
    assert "It can only read, write and flush" in output(target, "probe_create -h")
    assert output(target, "probe_create Mine --route TIMER --plain") == "Mine\n"
    noted = output(target, "probe_note -t a,b -m k=v=w --pair empty=")
    assert json.loads(noted) == [["a", "b"], {"k": "v=w", "empty": ""}]
    assert rpc_py(target.socket_path, "probe_note -m novalue").returncode == 2
    check_refusal(target, "probe_note", {"map": {"k": 1}}, -32602, "map.k is given, but must be")
    check_refusal(target, "probe_note", {"map": ["k"]}, -32602, "an object of strings")


def test_the_configuration_is_kept(target, start_target, tmp_path):
    given = str(uuid.uuid4())
    target.rpc("probe_note", tags=["old"])
    target.rpc("probe_note", map={"k": "v"})
    target.rpc("probe_create", num_blocks=8)
    assert target.rpc("probe_change", name="Probe0", num_blocks=16) == 16 * 512
    target.rpc("probe_create", name="Random", plain=True)
    target.rpc("probe_create", name="Given", uuid=given)
    target.rpc("probe_create", name="Top", base="Given")
    target.rpc("probe_change", name=target.rpc("probe_create", name="Gone"))
    assert describe(target, "Given")["uuid"] == given
    space = uuid.uuid5(uuid.UUID("6b1e0c52-93d4-4f7a-b835-2ec9710ad648"), "probe")
    assert describe(target, "Probe0")["uuid"] == str(uuid.uuid5(space, "Probe0"))

    check_refusal(target, "probe_create", {}, -17, "name 'Probe0' is taken")
    check_refusal(target, "probe_create", {"base": "Random"}, -17, "name 'Probe0' is taken")
    check_refusal(target, "probe_create", {"name": "B", "base": "Given"}, -16, "claimed")
    check_refusal(target, "probe_change", {"name": "Top", "num_blocks": 9}, -22, "base's size")
    check_refusal(target, "probe_change", {"name": add_ram_disk(target)}, -19, "not 'Probe'")

    path = tmp_path / "saved.json"
    path.write_text(output(target, "save_config"))
    assert "old" not in path.read_text()
    again = start_target("--plugin", PROBE, "-c", path)
    assert again.rpc("bdev_get_bdevs") == target.rpc("bdev_get_bdevs")
    assert saved(again) == saved(target)

    remedy = "if it is a plugin's, load that with --plugin"
    assert remedy in refusal("-c", path)
    assert remedy in rpc_py(start_target().socket_path, f"load_config -j {path}").stderr


@pytest.mark.sanitize
@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_every_kind_of_io(target, attach, stacked, plain):
    export = target.export(add_probe(target, stacked, plain=plain, route="worker"))
    queue = attach(export).io_queue()
    check_compare(queue)
    check_copy(queue)
    old, new = check_io(queue), os.urandom(4 * KIB)
    assert statuses(queue, nvme.compare_and_write(0, old, new)) == DONE
    assert (
        statuses(queue, nvme.compare_and_write(0, new[:-1] + bytes([new[-1] ^ 1]), old))
        == DIFFERENT
    )
    queue.run(nvme.write_zeroes(1, 2, deallocate=True))
    assert stored(queue, 0, 4 * KIB) == new[:512] + bytes(1024) + new[1536:]
    if not plain:
        queue.run(nvme.dataset_management([(0, 8)]))
        assert stored(queue, 0, 4 * KIB) == bytes(4 * KIB)
    assert describe(target, "Probe0")["supported_io_types"]["unmap"] != plain
    queue.run(nvme.write(0, new, fua=True))
    queue.run(nvme.flush())
    able = int(not plain)
    expected = {"fua_writes": able, "unmapping_zeroes": able, "flushes": 1 + plain, "parked": 0}
    assert counts(target) == expected


def test_statuses_reach_the_host(target, attach):
    """Each as the plugin's own, through a bdev stacked on it, and as that bdev's verdict."""
    wanted = {2: 0x280, 3: 0x081, 4: Status.WRITE_PROTECTED, 7: PATH_ERROR, 99: 0x006}
    expected = {}
    for verdict, status in wanted.items():
        low = target.rpc("probe_create", name=f"Low{verdict}", verdict=verdict)
        good = target.rpc("probe_create", name=f"Good{verdict}")
        for name, params in {
            f"Own{verdict}": {"verdict": verdict},
            f"Through{verdict}": {"base": low},
            f"Judged{verdict}": {"base": good, "verdict": verdict},
        }.items():
            expected[target.rpc("probe_create", name=name, **params)] = status
    sealed = target.rpc("probe_create", name="Sealed", read_only=True)
    expected[target.rpc("probe_create", name="OnSealed", base=sealed)] = Status.WRITE_PROTECTED
    queue = attach(target.export(*expected)).io_queue()
    assert expected == {
        name: queue.execute(nvme.write(0, bytes(512), nsid=nsid)).status
        for nsid, name in enumerate(expected, 1)
    }


@pytest.mark.sanitize
@pytest.mark.parametrize("stacked", [False, True])
def test_a_refused_channel_fails_and_leaves_nothing(target, attach, stacked):
    with pytest.raises((RpcError, CommandError)):
        check_io(attach(target.export(add_probe(target, stacked, route="refuse"))).io_queue())
    target.rpc("probe_change", name="Probe0")
    assert "probe: destroyed" in target.log()


def test_a_stacked_bdev_recovers_from_a_refused_channel(start_target, attach):
    target = start_target("--plugin", PROBE)
    queue = attach(target.export(add_probe(target, True, refusals=2))).io_queue()
    assert queue.execute(nvme.flush()).status == PATH_ERROR
    check_io(queue)


def test_a_path_error_stays_one_through_a_late_completion(target, attach):
    target.rpc("bdev_error_create", base_name=add_ram_disk(target))
    queue = attach(target.export(add_probe(target, base="EE_Malloc0", late=True))).io_queue()
    fault = {"io_type": "read", "error_type": "nvme_failure", "nvme_sct": 3, "nvme_sc": 2}
    target.rpc("bdev_error_inject_error", name="EE_Malloc0", **fault)
    assert queue.execute(nvme.read(0, 512)).status == PATH_ERROR
    check_io(queue)


@pytest.mark.sanitize
@pytest.mark.parametrize("route", ["inline", "timer"])
def test_a_stacked_bdev_moves_and_transforms_its_data(target, attach, tmp_path, route):
    base = add_disk(target, "aio", tmp_path)
    moved = add_probe(target, base=base, plain=True, shift=4 * KIB, route=route)
    askew = add_probe(target, True, name="Askew", plain=True, shift=1, route=route)
    queue = attach(target.export(moved, askew)).io_queue()
    data = check_io(queue, 100 * KIB)
    assert statuses(queue, nvme.compare_and_write(0, data[:512], bytes(512))) == DONE
    inverted = bytes(byte ^ 0xFF for byte in bytes(512) + data[512:])
    assert (tmp_path / base).read_bytes()[: 104 * KIB] == bytes(4 * KIB) + inverted
    assert queue.execute(nvme.write(DISK_BLOCKS - 1, bytes(512))).status == Status.LBA_OUT_OF_RANGE
    assert queue.execute(nvme.write(0, bytes(512), nsid=2)).status == 0x280


def test_a_stacked_bdev_grows_and_goes_with_its_base(target, attach, tmp_path):
    base = add_disk(target, "null", tmp_path)
    controller = attach(target.export(target.rpc("probe_create", base=base)))
    target.rpc("bdev_null_resize", name=base, new_size=32)
    assert describe(target, "Probe0")["num_blocks"] == 2 * DISK_BLOCKS
    assert stored(controller.io_queue(), 2 * DISK_BLOCKS - 1) == bytes(512)
    target.rpc("bdev_null_delete", name=base)
    assert target.rpc("bdev_get_bdevs") == []
    assert "probe_create" not in json.dumps(saved(target))
    assert "'Probe0' goes with its base 'Disk0', and is no longer saved" in target.log()


@pytest.mark.sanitize
@pytest.mark.parametrize("victim", ["own", "stacked", "base"])
def test_deletion_under_io(target, attach, tmp_path, victim):
    export = target.export()
    controller = attach(export)
    queues = [controller.io_queue(), controller.io_queue()]
    for number, route in enumerate(ROUTES, 1):
        base = {} if victim == "own" else {"base": add_disk(target, "aio", tmp_path, route)}
        name = target.rpc("probe_create", route=route, **base)
        target.rpc("nvmf_subsystem_add_ns", nqn=export.nqn, namespace={"bdev_name": name})
        check_io(queues[0], 100 * KIB)
        call = ("bdev_aio_delete", route) if victim == "base" else ("probe_change", name)
        seen = under_load(queues, lambda call=call: target.rpc(call[0], name=call[1]))
        assert seen <= {Status.SUCCESS, *CUT_SHORT}
        assert target.log().count("probe: destroyed with 0 parked") == number


@pytest.mark.sanitize
@pytest.mark.parametrize("route", ["never", "worker"])
@pytest.mark.parametrize("stacked", [False, True])
def test_shutdown_under_io(target, attach, stacked, route):
    controller = attach(target.export(add_probe(target, stacked, route=route)))
    for queue in (controller.io_queue(), controller.io_queue()):
        queue.submit_all(burst() * 3)
    wait_until(lambda: route != "never" or counts(target)["parked"], what="parked I/O")
    assert target.stop() == 0
    assert "probe: destroyed with 0 parked" in target.log()
    # The module's `stop` began it, and its line break must not start a line of the log.
    (line,) = [line for line in target.log().splitlines() if "the tour" in line]
    assert "has ended" in line
    assert "yet to answer" not in target.log()
    assert "no longer saved" not in target.log()
