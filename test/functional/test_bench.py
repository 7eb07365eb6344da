"""The benchmark suite's plumbing, guards and arithmetic. Nothing here asserts a speed."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness import iscsi
from harness.paths import BUILD, ROOT
from harness.virtio_scsi import write_cdb
from keelway.bench import cases, disks, hardware, hosts, summary
from keelway.bench.iscsi import IscsiTarget
from keelway.bench.model import ISCSI, BenchError, Load, NotRunError
from keelway.bench.network import Link
from keelway.bench.settings import Device, Settings, read_settings
from keelway.bench.targets import TargetSpec
from keelway.bench.workload_cases import nine_streams

BASE = (
    'seconds = 0.1\npairs = 1\n[target]\naddress = "127.0.0.1"\ndisk_mib = 8\ndirectory = "tmp"\n'
)
two_cores = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def start(folder, settings, *flags, report=False):
    (folder / "tmp").mkdir(exist_ok=True)
    (folder / "bench.toml").write_text(BASE + settings)
    command = [sys.executable, ROOT / "scripts/bench.py", "bench.toml", "--build", BUILD, *flags]
    command += [] if report else ["--no-report"]
    return subprocess.Popen(
        command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def finish(folder, process, status=0):
    output, errors = process.communicate()
    assert process.returncode == status, output + errors
    assert not list((folder / "tmp").iterdir())
    results = json.loads((folder / "bench-results/results.json").read_text())
    return {case["name"]: case for case in results["cases"]}


@two_cores
def test_each_kind_of_host_gives_figures_and_the_rest_say_why_not(tmp_path):
    only = ["ceiling:write, depth 128", "mix:together", "spdk-fio", "vhost-core", "iscsi-core"]
    flags = [f"--only={each}" for each in only]
    found = finish(tmp_path, start(tmp_path, "", *flags, report=True))

    point = found["ceiling"]["points"][0]
    ours, bare = (side["median"] for side in point["sides"])
    assert point["ratios"][0]["median"] == ours["iops"] / bare["iops"]
    assert ours["p99.999_us"] >= ours["p50_us"] > 0
    assert ours["target_busy_us_per_io"] > 0
    assert found["mix"]["points"][0]["sides"][0]["median"]["iops"] > 0
    assert "--spdk" in found["spdk-fio"]["not_run"]
    assert "--spdk" in found["vhost-core"]["not_run"]
    assert "--spdk" in found["iscsi-core"]["not_run"]
    if find_spec("matplotlib"):
        assert "All nine together" in (tmp_path / "bench-results/report.html").read_text()


@two_cores
@pytest.mark.parametrize("disposable", [False, True])
def test_only_a_disposable_device_is_written(tmp_path, disposable):
    disk = tmp_path / "disk.img"
    data = os.urandom(1 << 20)
    disk.write_bytes(data)
    settings = f"""
        [device]
        path = "disk.img"
        disposable = {json.dumps(disposable)}
        [[case]]
        name = "mine"
        loads = [{{ depth = 1 }}, {{ pattern = "write", depth = 1 }}, {{ host_cores = 9999 }}]
    """
    read, write, large = finish(tmp_path, start(tmp_path, settings))["mine"]["points"]
    assert read["sides"][0]["median"]["iops"] > 0
    assert ("not marked disposable" in (write["not_run"] or "")) != disposable
    assert (disk.read_bytes() != data) == disposable
    assert "9999 host cores" in large["not_run"]


@pytest.mark.parametrize("disposable", [False, True])
def test_the_iscsi_target_serves_the_device_anew_for_each_run(tmp_path, disposable):
    disk = tmp_path / "disk.img"
    data = os.urandom(1 << 20)
    disk.write_bytes(data)
    settings = Settings(build=BUILD, directory=tmp_path, device=Device(disk, disposable))
    spec = TargetSpec("keelway", ISCSI, (min(os.sched_getaffinity(0)),), Link("127.0.0.1"))
    with contextlib.ExitStack() as stack:
        target = IscsiTarget(spec, settings, stack, None)
        for lba in (0, 1):
            with target.serving("device") as export:
                node = iscsi.Node(export.nqn, export.address, export.port)
                with iscsi.Initiator(node).login() as session:
                    session.ready()
                    assert session.read(8, 8) == data[4096:8192]
                    assert session.run(write_cdb(lba, 1), bytes(512)).good == disposable
    assert (disk.read_bytes() != data) == disposable


@pytest.mark.parametrize("pattern", ["randread", "randwrite"])
def test_iscsi_load_reports_the_io_that_the_target_served(target, pattern):
    disk = target.rpc("bdev_malloc_create", num_blocks=2048, block_size=512)
    node = iscsi.export(target, disk)
    arguments = [node.address, str(node.port), node.name, pattern, "32", "2", "100"]
    done = subprocess.run([BUILD / "app/iscsi_load", *arguments], capture_output=True, check=True)
    served = target.statistics(name=disk)["bdevs"][0]
    reads, writes = served["bytes_read"] // 4096, served["bytes_written"] // 4096
    assert 0 < float(done.stdout) * 0.1 <= reads + writes
    assert (writes if pattern == "randread" else reads) == 0


def test_the_kernel_s_target_gets_only_a_disposable_device(tmp_path):
    (tmp_path / "disk.img").write_bytes(bytes(1 << 20))
    settings = '[device]\npath = "disk.img"\n[[case]]\nname = "a"\ntarget = "kernel"\nloads = [{}]'
    assert "read-only" in finish(tmp_path, start(tmp_path, settings))["a"]["not_run"]


@pytest.mark.parametrize("name", ["disk#2", "disk;2", "disk${HOME}", "disk\nrw=write", "disk "])
def test_fio_gets_no_path_that_it_would_take_for_another(name):
    with pytest.raises(NotRunError, match="misread"):
        disks.fio_filename(f"/data/{name}")


def test_a_perf_tool_opens_as_many_connections_as_the_label_says():
    built = cases.build(Settings(), host_cores=6)
    loads = [p.load for case in built for p in case.points if p.sides[0].host == "perf"]
    assert max(load.host_cores for load in loads) == 6
    assert not [load for load in loads if load.connections % load.host_cores]


def test_vhost_guests_fill_their_disks_and_points_can_be_told_apart():
    built = cases.select(cases.build(Settings(), host_cores=6, target_cores=4), ["vhost"])
    for case in built:
        assert len({point.label for point in case.points}) == len(case.points)
        assert not [p for p in case.points if p.guests.count % p.guests.per_disk]
    (most,) = cases.select(built, ["vhost-most"])
    assert {(p.target_cores, p.load.host_cores) for p in most.points} == {(4, 6)}


def test_unreadable_output_fails_only_its_point():
    with pytest.raises(BenchError, match="Last login"):
        hosts.parse_perf("Last login: today")


@two_cores
def test_a_host_behind_ssh_runs_fio_as_a_server(tmp_path):
    settings = f"""
        [[host]]
        ssh = "stand-in"
        ssh_command = ["python3", "{ROOT}/test/functional/fake_ssh.py"]
        cores = [{min(os.sched_getaffinity(0))}]
        [[case]]
        name = "mine"
        loads = [{{ depth = 4 }}]
    """
    point = finish(tmp_path, start(tmp_path, settings))["mine"]["points"][0]
    assert point["sides"][0]["median"]["iops"] > 0
    assert "--server" in (tmp_path / "ssh.log").read_text()


@two_cores
def test_ctrl_c_keeps_finished_points_and_leaves_no_process(tmp_path):
    process = start(tmp_path, "", "--only=mix")
    assert process.stdout.readline().startswith("mix:")
    assert "together" in process.stdout.readline()
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    process.send_signal(signal.SIGINT)
    assert finish(tmp_path, process, status=130)["mix"]["points"][0]["sides"]
    assert children
    assert not [pid for pid in children if Path("/proc", pid).exists()]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('[device]\npath = "disk.img"\nprecondition = true', "needs disposable = true"),
        ('[device]\npath = "disk.img"\ndisposable = "no"', "must be true or false"),
        ('[[case]]\nname = "mix"\nhots = "fio"', "has no key 'hots'"),
        ('[[case]]\nname = "mine"\nloads = [{ size = 100 }]', "a multiple of 512"),
        ('[[case]]\nname = "mix"\nagainst = { host = "fio" }', "against itself"),
        ('[[case]]\nname = "mine"', "needs loads"),
        ("cores = [0, 0]", "a core twice"),
        ("[[host]]\nssh_command = []", "a list of words"),
        ("cores = [{0}]\n[[host]]\ncores = [{0}]".format(min(os.sched_getaffinity(0))), "both"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(tmp_path, settings, message):
    process = start(tmp_path, settings)
    assert message in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.parametrize("name", ["kernel.toml", "two_hosts.toml"])
def test_the_examples_build_their_cases(name):
    built = cases.build(read_settings(ROOT / "examples/bench" / name), host_cores=8)
    assert any(side.target == "kernel" for case in built for side in case.points[0].sides)


def test_a_ratio_is_the_median_of_pairs_and_not_a_ratio_of_medians():
    runs = {"a": [{"iops": n} for n in (10, 20, 90)], "b": [{"iops": n} for n in (5, 40, 30)]}
    (ratio,) = summary.ratios(runs)
    assert (ratio["median"], ratio["low"], ratio["high"], ratio["pairs"]) == (2, 0.5, 3, 3)


def test_spdk_s_setting_is_chosen_round_by_round():
    # The machine slows in the second round, between the two runs: the medians would mislead.
    tuned, default = [110, 55, 55], [100, 100, 50]
    assert summary.wins(tuned, default, lower_is_better=False)
    assert not summary.wins(tuned, default, lower_is_better=True)


def test_the_two_ends_get_different_physical_cores():
    assert hardware.halves([[0, 4], [1, 5], [2, 6], [3, 7]]) == ((0, 1, 4, 5), (2, 3, 6, 7))
    assert hardware.halves([[0, 1], [2, 3], [4, 5], [6]]) == ((0, 2, 1, 3), (4, 6, 5))
    assert hardware.halves([[0, 1]]) == ((0,), (1,))


def test_spdk_needs_unreserved_hugepages_and_a_mount():
    meminfo = "HugePages_Free: 300\nHugePages_Rsvd: 44\nHugepagesize: 2048 kB\n"
    assert "hugetlbfs" in hardware.shortfall_in(meminfo, 512)
    assert hardware.shortfall_in(meminfo + "mounted: yes\n", 512) is None
    assert "514 MiB" in hardware.shortfall_in(meminfo + "mounted: yes\n", 514)


@two_cores
def test_a_handicap_of_spdk_s_is_told_with_the_point_and_in_the_report(tmp_path):
    # Keelway's target stands in for SPDK's, whose flags and calls it takes.
    (tmp_path / "spdk/build/bin").mkdir(parents=True)
    (tmp_path / "spdk/build/bin/nvmf_tgt").symlink_to(BUILD / "app/nvmf_tgt")
    (tmp_path / "spdk/mk").mkdir()
    (tmp_path / "spdk/mk/config.mk").write_text("CONFIG_DEBUG?=n\nCONFIG_LTO?=n\n")
    settings = '[[case]]\nname = "mine"\nhost = "perf"\ntarget = "spdk"\nloads = [{ depth = 1 }]'
    found = finish(tmp_path, start(tmp_path, settings, "--spdk=spdk", report=True))

    note = found["mine"]["points"][0]["note"]
    assert "without --enable-lto" in note
    assert "debug" not in note
    assert "without hugepages" in note or hardware.reserves_hugepages()
    if find_spec("matplotlib"):
        page = (tmp_path / "bench-results/report.html").read_text()
        assert "without --enable-lto" in page.partition("<h2>Summary")[0]


def test_the_knee_is_the_fastest_point_within_the_ceiling():
    figures = {"a": (10, 100), "b": (30, 900), "c": (20, 950), "d": (40, 1100)}
    points = [
        {"label": label, "sides": [{"median": {"iops": iops, "p99_us": tail}}]}
        for label, (iops, tail) in figures.items()
    ]
    assert summary.knee(points, 1000)["label"] == "b"
    assert summary.knee(points, 50)["label"] is None


def test_hosts_add_their_rates_and_weigh_their_latency():
    parts = [{"iops": 30, "mean_us": 10, "p99_us": 50}, {"iops": 10, "mean_us": 30, "p99_us": 70}]
    assert hosts.combine(parts) == {"iops": 40, "mean_us": 15, "p99_us": 70}


def test_the_mix_adds_up():
    mix = nine_streams(Load())
    assert (sum(share for _, share in mix.sizes), mix.random_percent) == (100, 31)


@two_cores
def test_a_rival_gets_no_more_than_the_limit(tmp_path):
    only = "--only=limits-sharing:Depth 4 against 128, target cores: 1"
    (point,) = finish(tmp_path, start(tmp_path, "", only))["limits-sharing"]["points"]
    assert 0 < point["sides"][0]["median"]["share_percent"] < 105


@two_cores
def test_an_upgrade_is_measured_without_a_reconnect(tmp_path):
    (point,) = finish(tmp_path, start(tmp_path, "", "--only=upgrade:depth 4,"))["upgrade"]["points"]
    assert [side["median"]["max_us"] > 0 for side in point["sides"]] == [True, True]
