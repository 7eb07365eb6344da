"""scripts/rpc.py as users run it, and the files that are generated for it."""

import json
import os
import shlex
import socket
import subprocess
import sys
import threading

import pytest

from harness import ROOT, free_port
from keelway import config, methods, reference
from keelway.client import Client

NQN = "nqn.2018-09.io.spdk:cnode1"
RDMA_LISTENER = {"trtype": "rdma", "traddr": "20.0.0.1", "adrfam": "ipv4", "trsvcid": "4420"}
SUBSYSTEM = {"nqn": NQN, "serial_number": "SPDK001", "allow_any_host": True, "max_namespaces": 8}


def rpc_py(socket_path, line="", script="", **options):
    """-S hides site-packages, which rpc.py must not need."""
    command = [sys.executable, "-S", ROOT / "scripts/rpc.py", "-s", socket_path, *shlex.split(line)]
    return subprocess.run(command, input=script, capture_output=True, text=True, **options)


def output(target, line="", script=""):
    result = rpc_py(target.socket_path, line, script)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def nowhere(tmp_path):
    return tmp_path / "none"


def test_the_generated_files_are_current(target):
    described = target.rpc("rpc_describe_methods")
    for path, text in [
        ("scripts/keelway/methods.json", reference.as_json(described)),
        ("docs/rpc.md", reference.as_markdown(described)),
    ]:
        if (ROOT / path).read_text() != text:
            pytest.fail(f"{path} is stale: build, then run scripts/update_rpc.py", pytrace=False)


def test_every_method_has_help_and_a_name_of_its_own(nowhere):
    listing = rpc_py(nowhere, "-h").stdout
    names = []
    for method in methods.described():
        assert f"  {method['name']} " in listing
        assert method["help"].split()[0] in methods.make_parser(method).format_help()
        names += [method["name"], *method.get("aliases", ()), *method.get("hidden_aliases", ())]
    assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("line", "method", "params"),
    [
        (
            "construct_nvme_bdev -t PCIe -b Nvme0 -a 0000:60:00.0",
            "bdev_nvme_attach_controller",
            {"name": "Nvme0", "trtype": "PCIe", "traddr": "0000:60:00.0"},
        ),
        (
            "construct_null_bdev Nvme0n1 10240 4096",
            "bdev_null_create",
            {"name": "Nvme0n1", "num_blocks": 2621440, "block_size": 4096},
        ),
        (
            "nvme_create_transport -t RDMA -n 8192",
            "nvmf_create_transport",
            {"trtype": "RDMA", "num_shared_buffers": 8192},
        ),
        (
            "nvmf_create_transport --trtype=tcp -o -p 64 --buf-cache 4294967295",
            "nvmf_create_transport",
            {
                "trtype": "tcp",
                "c2h_success": False,
                "max_qpairs_per_ctrlr": 64,
                "buf_cache_size": 4294967295,
            },
        ),
        (f"nvmf_subsystem_create {NQN} -s SPDK001 -a -m 8", "nvmf_create_subsystem", SUBSYSTEM),
        (f"nvme_subsystem_create -a -m 8 {NQN} -s SPDK001", "nvmf_create_subsystem", SUBSYSTEM),
        (
            f"nvme_subsystem_add_ns {NQN} Nvme0n1 --tgt_name a_b",
            "nvmf_subsystem_add_ns",
            {"nqn": NQN, "namespace": {"bdev_name": "Nvme0n1"}, "tgt_name": "a_b"},
        ),
        (
            f"nvme_subsystem_add_listener {NQN} -t rdma -f ipv4 -s 4420 -a 20.0.0.1",
            "nvmf_subsystem_add_listener",
            {"nqn": NQN, "listen_address": RDMA_LISTENER},
        ),
        (
            "nvmf_subsystem_add_listener discovery -t rdma -f ipv4 -s 4420 -a 20.0.0.1",
            "nvmf_subsystem_add_listener",
            {"nqn": methods.DISCOVERY_NQN, "listen_address": RDMA_LISTENER},
        ),
        *[
            (
                f"nvmf_subsystem_allow_any_host {NQN} {flag}",
                "nvmf_subsystem_allow_any_host",
                {"nqn": NQN, "allow_any_host": allowed},
            )
            for flag, allowed in [("", True), ("-e", True), ("-d", False), ("--disable", False)]
        ],
        (
            "bdev_malloc_create 0.5 512 -n -1",
            "bdev_malloc_create",
            {"num_blocks": 1024, "block_size": 512, "numa_id": -1},
        ),
        (
            "bdev_aio_create /dev/x A -r 512",
            "bdev_aio_create",
            {"filename": "/dev/x", "name": "A", "readonly": True, "block_size": 512},
        ),
        ("bdev_uring_create /dev/x U", "bdev_uring_create", {"filename": "/dev/x", "name": "U"}),
        ("bdev_uring_create U /dev/x", "bdev_uring_create", {"filename": "/dev/x", "name": "U"}),
    ],
)
def test_spellings_of_every_release(nowhere, line, method, params):
    result = rpc_py(nowhere, f"--dry_run {line}")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout.removeprefix("Request:\n")) == {
        "method": method,
        "params": params,
    }
    assert len(result.stderr.splitlines()) == (line.split()[0] != method)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("log_get_levle", 2, "did you mean log_get_level?"),
        ("log_set_level", 2, "required: level"),
        ("log_enable_timestamps -e -d", 2, "not allowed with"),
        ("bdev_null_create N big 512", 2, "'big'"),
        ("bdev_null_create N nan 512", 2, "'nan'"),
        ("bdev_null_create N 1 0", 2, "block_size is 0"),
        ("-t 0 log_get_level", 2, "'0'"),
        ("--plugin no_such_module log_get_level", 2, "no_such_module"),
        ("-r 1 log_get_level", 1, "Is nvmf_tgt running"),
    ],
)
def test_mistakes_get_a_message(nowhere, line, status, text):
    result = rpc_py(nowhere, line)
    assert (result.returncode, result.stdout) == (status, "")
    assert text in result.stderr
    assert "Traceback" not in result.stderr


def test_the_reports_commands_build_a_tcp_target(target):
    port = free_port()
    script = f"""
        # Two subsystems on one port, in the spellings of 19.10.
        construct_null_bdev Nvme0n1 10240 4096
        bdev_null_create Nvme1n1 10240 4096
        nvmf_create_transport -t TCP -n 8192
        nvmf_subsystem_create {NQN} -s SPDK001 -a -m 8
        nvmf_subsystem_add_ns {NQN} Nvme0n1
        nvmf_subsystem_add_listener {NQN} -t tcp -f ipv4 -s {port} -a 127.0.0.1
        nvme_subsystem_create {NQN}b -s SPDK002 -a -m 8
        nvme_subsystem_add_ns {NQN}b Nvme1n1
        nvme_subsystem_add_listener {NQN}b -t tcp -f ipv4 -s {port} -a 127.0.0.1
        construct_nvme_bdev -t TCP -b Remote -a 127.0.0.1 -f ipv4 -s {port} -n {NQN}b
    """
    assert output(target, script=script) == "Nvme0n1\nNvme1n1\nRemoten1\n"
    (remote,) = json.loads(output(target, "get_bdevs -b Remoten1"))
    assert (remote["num_blocks"], remote["block_size"]) == (2621440, 4096)
    listed = target.rpc("rpc_get_methods", include_aliases=True)
    assert "nvmf_subsystem_create" in listed
    assert "nvme_subsystem_create" not in listed


def test_an_error_is_printed_as_other_programs_parse_it(target):
    result = rpc_py(target.socket_path, "log_set_flag nope")
    request, response = result.stdout.split("\nGot JSON-RPC error response\nresponse:\n")
    assert result.returncode == 1
    shown = {"flag": "nope", "method": "log_set_flag", "req_id": 1}
    assert request == "request:\n" + json.dumps(shown, indent=2)
    assert json.loads(response)["code"] == -32602


def test_a_script_stops_at_its_first_failure(target):
    script = "\ufefflog_set_level 'INFO'\r\n\n# note\nlog_set_flag nope\nlog_set_level ERROR\n"
    result = rpc_py(target.socket_path, script=script)
    assert result.returncode == 1
    assert result.stdout.startswith("Exception:\nlog_set_level 'INFO'\nlog_set_flag nope <<<\nreq")
    assert output(target, "log_get_level") == '"INFO"\n'


def test_a_scripts_line_for_another_target_is_not_run_on_this_one(target, nowhere):
    assert rpc_py(target.socket_path, script=f"-s {nowhere} log_set_level ERROR").returncode == 2
    assert target.rpc("log_get_level") == "NOTICE"


def test_curly_quotes_in_a_script_do_not_become_part_of_a_name(target):
    result = rpc_py(target.socket_path, script="bdev_null_create “N” 1 512")
    assert result.returncode == 2
    assert "curly quote" in result.stderr
    assert target.rpc("bdev_get_bdevs") == []


def test_batch_mode_prints_every_result(target):
    assert output(target, "-b", "log_set_level INFO\nlog_get_level\n") == 'true\n"INFO"\n'
    assert rpc_py(target.socket_path, "-b", "log_set_flag nope\nlog_get_level\n").returncode == 1


def test_server_mode_answers_each_line_before_the_next(target, nowhere):
    command = [ROOT / "scripts/rpc.py", "-s", nowhere, "--server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, text=True, **pipes) as server:
        for line, expected in [
            ("log_get_level", "**STATUS=1\n"),
            ("log_set_level", "**STATUS=1\n"),
            ("log_set_level 'open", "**STATUS=1\n"),
            (f"-s {target.socket_path} log_get_level", '"NOTICE"\n**STATUS=0\n'),
        ]:
            print(line, file=server.stdin, flush=True)
            assert server.stdout.read(len(expected)) == expected
    assert server.returncode == 0


def test_a_reply_that_does_not_come_times_out(start_target):
    result = rpc_py(start_target("--wait-for-rpc").socket_path, "-v -t 0.2 framework_wait_init")
    assert result.returncode == 1
    assert '"method": "framework_wait_init"' in result.stderr
    assert "within 0.2 s" in result.stderr


def test_killing_the_target_needs_no_reply(target):
    assert output(target, "spdk_kill_instance SIGKILL") == ""
    assert target.wait() == -9


def test_an_ip_address_selects_tcp():
    def answer():
        with bridge.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b'{"jsonrpc":"2.0","id":1,"result":"INFO"}\n')

    with socket.create_server(("127.0.0.1", 0)) as bridge:
        threading.Thread(target=answer, daemon=True).start()
        result = rpc_py("127.0.0.1", f"-p {bridge.getsockname()[1]} log_get_level")
    assert result.stdout == '"INFO"\n'


def test_a_method_that_it_was_not_generated_with_is_described_by_the_target(target, monkeypatch):
    from keelway.cli import main

    monkeypatch.setattr(methods, "described", list)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["-s", target.socket_path, "log_set_level", "ERROR"]) == 0
    assert target.rpc("log_get_level") == "ERROR"


def test_a_plugin_adds_commands(target, tmp_path):
    (tmp_path / "quiet.py").write_text(
        "def spdk_rpc_plugin_initialize(subparsers):\n"
        "    parser = subparsers.add_parser('hush')\n"
        "    parser.set_defaults(func=lambda args: args.client.log_set_level(level='ERROR'))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert rpc_py(target.socket_path, "--plugin quiet hush", env=environment).returncode == 0
    assert target.rpc("log_get_level") == "ERROR"


@pytest.mark.parametrize("args", [(), ("--wait-for-rpc",)])
def test_a_saved_configuration_rebuilds_the_target(start_target, args):
    first = start_target()
    first.rpc("bdev_malloc_create", name="M", num_blocks=2048, block_size=512)
    first.export("M")
    saved = output(first, "save_config")
    subsystems = first.rpc("nvmf_get_subsystems")
    assert first.stop() == 0

    second = start_target(*args)
    output(second, "load_config", "\ufeff// A note.\r\n" + saved)
    assert second.rpc("nvmf_get_subsystems") == subsystems
    assert output(second, "save_config") == saved


@pytest.mark.parametrize("changes", [1, 1000])
def test_a_change_between_two_parts_is_saved_whole(target, monkeypatch, capsys, changes):
    target.export(nqn=NQN)
    names = iter(f"Null{number}" for number in range(changes))
    call = Client.call

    def change_and_call(client, method, params=None):
        if params == {"name": "nvmf"} and (name := next(names, None)):
            target.rpc("bdev_null_create", name=name, num_blocks=8, block_size=512)
            target.rpc("nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": name})
        return call(client, method, params)

    monkeypatch.setattr(Client, "call", change_and_call)
    with Client(target.socket_path) as client:
        config.run(client, "save_config", config.make_parser("save_config").parse_args([]))
    saved, remarks = capsys.readouterr()
    assert '"name": "Null0"' in saved
    assert ("kept changing" in remarks) == (changes > 1)


def test_one_subsystem_is_saved_and_loaded(target, tmp_path):
    target.rpc("bdev_null_create", name="a//b", num_blocks=8, block_size=512)
    saved = output(target, "save_subsystem_config -n bdev -i -1")
    assert saved.count("\n") == 1
    target.rpc("bdev_null_delete", name="a//b")
    (tmp_path / "bdev.json").write_text(saved)
    output(target, f"load_subsystem_config -j {tmp_path}/bdev.json")
    assert [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")] == ["a//b"]

    def saved_names(selection):
        document = json.loads(output(target, f"save_config -s {selection}"))
        return {entry["subsystem"] for entry in document["subsystems"]}

    assert "nvmf" not in saved_names("bdev")
    assert {"bdev", "nvmf"} <= saved_names("nvmf")


def test_a_bad_configuration_changes_nothing(target):
    start = '{"subsystems": [{"subsystem": "x", "config": [\n'
    start += '{"method": "log_set_level", "params": {"level": "ERROR"}},\n'
    for rest, text in [
        ('{"method": "nope"}]}]}', "Unknown method(s): nope"),
        ('{"method": "log_set_flag", "params": {"flg": 1}}]}]}', "Call 2, log_set_flag"),
        ('{"method": "log_get_level", "parms": {}}]}]}', "config[1] must be"),
        ('{"method": "a", "method": "b"}]}]}', "given twice"),
        ("/* x */ {“method”: 1}]}]}", "line 3, column 10: this is a curly quote"),
        ('{"method”: "a"}]}]}', "line 3, column 9: this is a curly quote"),
        ('{"method": "log_get_level"}]}]\n', "closing brace"),
        ('{"method": "a"]}]}', "line 3, column 15: unexpected ']'; a closing brace"),
        ('{"method": "a", {"method": "b"}]}]}', "column 17: unexpected '{'; a closing brace"),
        ("]}]}", "line 2, column 58: trailing comma"),
    ]:
        result = rpc_py(target.socket_path, "load_config", start + rest)
        assert result.returncode == 1
        assert text in result.stderr
    assert target.rpc("log_get_level") == "NOTICE"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r"), ("utf-16", "\r\n")])
def test_load_config_takes_comments_and_other_encodings(target, tmp_path, encoding, newline):
    text = '# one\n{"subsystem": "bdev", // two\n"config": [{"method": "bdev_null_create",\n'
    text += '"params": {"name": "a#\xfc", "num_blocks": 8.0, "block_size": 512}}]}'
    (tmp_path / "conf").write_text(text, encoding, newline=newline)
    output(target, f"load_subsystem_config -j {tmp_path}/conf")
    assert [(b["name"], b["num_blocks"]) for b in target.rpc("bdev_get_bdevs")] == [("a#\xfc", 8)]


@pytest.mark.parametrize(("text", "cause"), [("; a\n[Null]\nDev a 1", "INI"), ("# a\n", "empty")])
def test_load_config_names_what_is_not_json(nowhere, text, cause):
    result = rpc_py(nowhere, "load_config", text)
    assert result.returncode == 1
    assert cause in result.stderr


def test_calls_whose_state_has_passed_are_skipped_with_a_notice(target):
    calls = [{"method": "nvmf_set_max_subsystems", "params": {"max_subsystems": 9}}]
    document = json.dumps({"subsystems": [{"subsystem": "nvmf", "config": calls}]})
    assert "nvmf_set_max_subsystems" in output(target, f"load_config -j '{document}'")
