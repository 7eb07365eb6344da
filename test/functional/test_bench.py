"""The benchmark suite's plumbing, guards and arithmetic. Nothing here asserts a speed."""

import json
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.paths import BUILD, ROOT
from keelway.bench import cases, hosts, summary
from keelway.bench.model import Load
from keelway.bench.settings import read_settings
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
    only = ["ceiling:write, depth 128", "mix:together", "spdk-fio"]
    flags = [f"--only={each}" for each in only]
    found = finish(tmp_path, start(tmp_path, "", *flags, report=True))

    point = found["ceiling"]["points"][0]
    ours, bare = (side["median"] for side in point["sides"])
    assert point["ratios"][0]["median"] == ours["iops"] / bare["iops"]
    assert ours["p99.999_us"] >= ours["p50_us"] > 0
    assert ours["target_busy_us_per_io"] > 0
    assert found["mix"]["points"][0]["sides"][0]["median"]["iops"] > 0
    assert "--spdk" in found["spdk-fio"]["not_run"]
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


@two_cores
def test_a_host_behind_ssh_runs_fio_as_a_server(tmp_path):
    # The stand-in runs the command here, where the tunnel's two ends are the same port.
    (tmp_path / "ssh").write_text(
        'for line; do :; done; echo "$line" >> ssh.log; exec sh -c "$line"'
    )
    settings = f"""
        [[host]]
        ssh = "stand-in"
        ssh_command = ["sh", "ssh"]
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
