"""The daemon as a process: its command line, socket, signals, log and reactors."""

import os
import re
import resource
import signal
import socket
import stat
import subprocess
from pathlib import Path

import pytest

from harness import BUILD, RpcError, wait_until

pytestmark = pytest.mark.sanitize

PROGRAM = BUILD / "app/nvmf_tgt"
CPUS = sorted(os.sched_getaffinity(0))[:2]


def run(*args, cwd=None):
    return subprocess.run([PROGRAM, *args], capture_output=True, text=True, timeout=60, cwd=cwd)


def reactors(target):
    return target.rpc("framework_get_reactors")["reactors"]


@pytest.mark.parametrize(("flag", "text"), [("-h", "--always-poll"), ("--version", "Keelway")])
def test_help_and_version(flag, text):
    result = run(flag)
    assert result.returncode == 0
    assert text in result.stdout


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--nope", "--nope"),
        ("-m", "requires an argument"),
        ("-m zz", "zz"),
        ("-m 0x1 --lcores 0", "only one"),
        ("--lcores 0@", "0@"),
        ("--lcores (0", "(0"),
        ("-L nope", "one of: all"),
        ("a.json", "follows -c"),
        ("-c a --json b", "second configuration"),
        ("--always-poll --interrupt-mode", "contradict"),
        ("--no-rpc-server --wait-for-rpc", "for ever"),
    ],
)
def test_a_bad_command_line_exits_2_and_creates_nothing(line, text, tmp_path):
    result = run("-r", "rpc.sock", *line.split(), cwd=tmp_path)
    assert result.returncode == 2
    assert text in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("args", "text"),
    [
        (["-r", "missing/rpc.sock"], "No such file"),
        (["-r", "x" * 108], "1 to 107"),
        (["-r", "127.0.0.1:5260"], "not served over TCP"),
        (["-r", "data"], "not a socket"),
        (["-r", "rpc.sock", "-m", "[1023]"], "1023"),
        (["-r", "rpc.sock", "-c", "missing.json"], "missing.json"),
    ],
)
def test_a_failed_start_exits_1_and_leaves_files_as_they_were(args, text, tmp_path):
    (tmp_path / "data").write_text("precious")
    result = run(*args, cwd=tmp_path)
    assert result.returncode == 1
    assert text in result.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"data": "precious"}


def test_the_options_of_spdk_that_mean_nothing_here_are_accepted(start_target):
    line = (
        "-p 0 --master-core 0 -s 512 -u -B 0000:60:00.0 -i 0 -n 4 -e 0xFFFF -d -g -R --no-huge "
        "--huge-dir /nowhere --iova-mode va --disable-cpumask-locks --interrupt-mode"
    )
    assert [reactor["in_interrupt"] for reactor in reactors(start_target(*line.split()))] == [True]


def test_the_socket_is_private_and_has_one_owner(start_target):
    target = start_target(umask=0)
    assert stat.S_IMODE(os.stat(target.socket_path).st_mode) == 0o600
    second = run("-r", target.socket_path)
    assert second.returncode == 1
    assert "in use by another process" in second.stderr
    assert target.rpc("log_get_level") == "NOTICE"


def test_a_stale_socket_is_replaced(target):
    target.kill()
    with subprocess.Popen([PROGRAM, "-r", target.socket_path]) as successor:
        try:
            with socket.socket(socket.AF_UNIX) as probe:
                wait_until(lambda: probe.connect_ex(target.socket_path) == 0)
            assert target.rpc("framework_get_reactors")["pid"] == successor.pid
        finally:
            successor.terminate()
    assert successor.returncode == 0


def test_no_rpc_server_opens_no_socket(tmp_path):
    command = [PROGRAM, "-r", "rpc.sock", "--no-rpc-server"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("is ready" in line for line in process.stderr)
        files = list(tmp_path.iterdir())
        process.terminate()
        process.communicate()
    assert (process.returncode, files) == (0, [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_repeated_signals_end_it_in_order(target, number):
    for _ in range(3):
        target.process.send_signal(number)
    assert target.wait() == 0
    assert not list(Path(target.socket_path).parent.glob("rpc.sock*"))


def test_a_signal_is_heard_while_the_configuration_is_being_read(tmp_path):
    os.mkfifo(tmp_path / "config")
    command = [PROGRAM, "-r", "rpc.sock", "-c", "config"]
    with subprocess.Popen(command, cwd=tmp_path) as process, (tmp_path / "config").open("w"):
        process.terminate()
        assert process.wait(30) == 0
    assert [path.name for path in tmp_path.iterdir()] == ["config"]


def test_kill_instance_answers_and_then_stops(target):
    with pytest.raises(RpcError, match='sig_name is "SIGSTOP"'):
        target.rpc("spdk_kill_instance", sig_name="SIGSTOP")
    assert target.rpc("spdk_kill_instance", sig_name="15") is True
    assert target.wait() == 0


def test_the_descriptor_limit_is_raised(start_target):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    target = start_target(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    )
    assert resource.prlimit(target.pid, resource.RLIMIT_NOFILE) == (hard, hard)


@pytest.mark.parametrize("form", ["-m [{}]", "--lcores {}", "--lcores (7-8)@({})"])
def test_each_chosen_core_has_a_pinned_reactor(start_target, form):
    args = form.format(",".join(map(str, CPUS))).split()
    target = start_target(*args, "--always-poll", cpumask=None)
    assert [
        (reactor["lcore"], os.sched_getaffinity(reactor["tid"]), reactor["in_interrupt"])
        for reactor in reactors(target)
    ] == [(cpu, {cpu}, False) for cpu in CPUS]

    def threads():
        return target.rpc("thread_get_stats")["threads"]

    before = threads()
    assert [(thread["name"], int(thread["cpumask"], 16)) for thread in before] == [
        (f"nvmf_tgt_poll_group_{index:03}", 1 << cpu) for index, cpu in enumerate(CPUS)
    ]
    wait_until(lambda: threads()[0]["idle"] > before[0]["idle"], what="idle ticks to be counted")


def test_the_default_core_is_the_first_allowed(start_target):
    target = start_target(cpumask=None, preexec_fn=lambda: os.sched_setaffinity(0, CPUS[-1:]))
    assert [reactor["lcore"] for reactor in reactors(target)] == CPUS[-1:]


def test_only_allowed_methods_can_be_called_or_listed(start_target):
    target = start_target("--rpcs-allowed", "framework_wait_init,get_rpc_methods")
    assert sorted(target.rpc("rpc_get_methods")) == ["framework_wait_init", "rpc_get_methods"]
    for method in ("spdk_get_version", "get_spdk_version"):
        with pytest.raises(RpcError, match="--rpcs-allowed") as failure:
            target.rpc(method)
        assert failure.value.code == -32601


def test_the_log_follows_its_options_and_methods(start_target):
    target = start_target("--silence-noticelog")
    assert target.rpc("log_get_print_level") == "WARNING"
    assert "is ready" not in target.log()

    target.rpc("log_set_print_level", level="debug")
    target.rpc("log_set_flag", flag="rpc")
    assert target.rpc("log_get_flags")["rpc"] is True
    target.rpc("log_enable_timestamps", enabled=False)
    target.rpc("spdk_get_version")
    target.rpc("log_clear_flag", flag="all")
    target.rpc("log_get_level")
    assert re.search(r"^\[.*RPC log_get_flags", target.log(), re.MULTILINE)
    assert re.search(r"^DEBUG.*RPC spdk_get_version", target.log(), re.MULTILINE)
    assert "log_get_level" not in target.log()


def test_a_log_flag_on_the_command_line_shows_its_lines(start_target):
    assert "RPC framework_wait_init" in start_target("-L", "rpc").log()
