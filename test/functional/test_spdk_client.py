"""SPDK's own Python client, which we did not write, against our target and our rpc.py."""

import contextlib
import json
import shlex
import subprocess
import sys

import pytest
from spdk import spdk_rpc
from spdk.rpc.client import JSONRPCClient, JSONRPCException

from harness import free_port
from keelway import methods

NQN = "nqn.2016-06.io.spdk:cnode1"
HOST = "nqn.2016-06.io.spdk:host1"


def spdk_rpc_output(target, line="", script=""):
    program = [sys.executable, "-c", "from spdk.spdk_rpc import main; main()"]
    command = [*program, "-s", target.socket_path, *shlex.split(line)]
    result = subprocess.run(command, input=script, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_spdk_rpc_configures_saves_and_loads(start_target, tmp_path):
    (tmp_path / "disk").write_bytes(bytes(1 << 20))
    port = free_port()
    first = start_target()
    script = f"""bdev_malloc_create 1 512
        bdev_null_create Null0 1024 4096
        bdev_aio_create {tmp_path}/disk Aio0 512
        nvmf_create_transport -t tcp -u 8192 -b 4294967295
        nvmf_create_subsystem {NQN} -s SPDK001 -m 8 -r
        nvmf_subsystem_add_host {NQN} {HOST}
        nvmf_subsystem_add_ns {NQN} Malloc0
        nvmf_subsystem_add_ns {NQN} Aio0 -n 5 -a 2 -i
        nvmf_ns_add_host {NQN} 5 {HOST}
        nvmf_subsystem_set_ns_ana_group {NQN} 5 3
        nvmf_subsystem_add_listener {NQN} -t tcp -a 127.0.0.1 -s {port}
        nvmf_subsystem_listener_set_ana_state {NQN} -t tcp -a 127.0.0.1 -s {port} \
            -n non_optimized -g 3"""
    assert spdk_rpc_output(first, script=script).split() == ["Malloc0", "Null0", "Aio0"]
    subsystems = json.loads(spdk_rpc_output(first, "nvmf_get_subsystems"))
    assert [namespace["nsid"] for namespace in subsystems[1]["namespaces"]] == [1, 5]
    saved = spdk_rpc_output(first, "save_config")
    assert first.stop() == 0

    second = start_target("--wait-for-rpc")
    spdk_rpc_output(second, "load_config", saved)
    assert second.rpc("nvmf_get_subsystems") == subsystems
    assert spdk_rpc_output(second, "save_config") == saved
    attach = f"bdev_nvme_attach_controller -b R -t tcp -f ipv4 -a 127.0.0.1 -s {port} -n {NQN}"
    assert spdk_rpc_output(second, f"{attach} -q {HOST}") == "Rn1 Rn5\n"


def test_spdk_rpc_sends_a_batch(target):
    spdk_rpc_output(target, "-b", "bdev_null_create A 1 512\nbdev_null_create B 1 512\n")
    assert [bdev["name"] for bdev in target.rpc("bdev_get_bdevs")] == ["A", "B"]


def test_the_package_calls_methods_and_reads_errors(target):
    with JSONRPCClient(target.socket_path) as client:
        assert client.bdev_malloc_create(num_blocks=8, block_size=512, name="M") == "M"
        with pytest.raises(JSONRPCException) as failure:
            client.bdev_get_bdevs(name="missing")
    assert '"code": -19' in failure.value.message
    assert "No such device" in failure.value.message


class SentError(Exception):
    """Carries the parameters out of SPDK's command, before it looks for a result."""


class Recorder(JSONRPCClient):
    def __init__(self):
        pass

    def call(self, method, params=None):
        raise SentError(
            {name: value for name, value in (params or {}).items() if value is not None}
        )

    add_request = call


def flatten(params, prefix=""):
    flat = {}
    for name, value in params.items():
        is_object = isinstance(value, dict)
        flat |= flatten(value, f"{prefix}{name}.") if is_object else {prefix + name: value}
    return flat


# SPDK checks these after parsing, so its parser does not list their choices.
CHECKED_WORDS = {
    "masked_oncs": "nvmdsmsv",
    "masked_fuses": "fcws",
    "luns": "A:0 B:3",
    "pg_ig_maps": "1:2 3:4",
    "portals": "127.0.0.1:3260 127.0.0.2:3261",
    "secrets": "user:a secret:b,user:c secret:d muser:e msecret:f",
}
# It can only ask for a feature that we lack, and rpc.py refuses it as unknown.
UNSUPPORTED_FLAG = "--passthru-admin-cmds"


def sample_words(action, flag):
    choices = action.choices or [CHECKED_WORDS.get(action.dest, "512")]
    value = [] if action.nargs == 0 else [str(next(iter(choices)))]
    return [flag, *value] if flag else value


def command_lines(parser):
    """The least that SPDK's parser takes, and then that with each of its flags in turn."""
    actions = [action for action in parser._actions if action.dest != "help"]

    def least(without=None):
        return [
            word
            for action in actions
            if action is not without and (action.required or not action.option_strings)
            for word in sample_words(action, next(iter(action.option_strings), None))
        ]

    yield least()
    for action in actions:
        if UNSUPPORTED_FLAG in action.option_strings:
            continue
        for flag in action.option_strings:
            yield [*least(without=action), *sample_words(action, flag)]


def differences(method, parser, words):
    args = parser.parse_args(words)
    args.client = Recorder()
    with pytest.raises(SentError) as sent:
        args.func(args)
    theirs = flatten(sent.value.args[0])
    ours = None
    with contextlib.suppress(SystemExit):
        ours = flatten(methods.parse(method, words))
    if ours is None:
        yield f"we refuse {' '.join(words)}"
        return
    defaults = {f.name: f.param.get("default", False) for f in methods.fields(method["params"])}
    for name in ours.keys() | theirs.keys():
        if name not in defaults:
            yield f"they send {name}, which we lack"
        elif name not in ours and theirs[name] is False:
            continue  # They send the switches that were not given; we leave those to the target.
        elif ours.get(name, defaults[name]) != theirs.get(name, defaults[name]):
            yield f"{name} is {ours.get(name)!r} here and {theirs.get(name)!r} there"


def test_every_flag_of_spdk_rpc_makes_the_same_request_here():
    _, commands = spdk_rpc.create_parser()
    shared = [method for method in methods.described() if method["name"] in commands.choices]
    found = {
        f"{method['name']}: {difference}"
        for method in shared
        for words in command_lines(commands.choices[method["name"]])
        for difference in differences(method, commands.choices[method["name"]], words)
    }
    assert len(shared) > 40
    assert not found, "\n".join(sorted(found))
