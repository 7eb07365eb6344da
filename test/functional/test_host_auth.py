"""The host's end of DH-HMAC-CHAP, against the controller in harness/dhchap.py and our target."""

import contextlib
import itertools
import json
import subprocess
from dataclasses import replace

import pytest

from config_files import saved, write
from harness import BUILD, RpcError, dhchap, free_port, host, tls, wait_until
from harness.dhchap import GROUPS, HASHES, Key, patched
from harness.mock_target import MockTarget
from harness.nvme import DISCOVERY_NQN
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import add_ram_disk, listen

KEY, CTRLR_KEY = Key(3), Key(0)


def play(mock, ctrlr_key=CTRLR_KEY, spoil=lambda message: message, hang_up_at=(), **choice):
    """Makes the mock authenticate one queue. Returns the messages that the host will send."""
    ctrlr = dhchap.Controller(HOST_NQN, mock.export.nqn, KEY, ctrlr_key, **choice)
    sent = []

    def take(link, command):
        sent.append(bytes(command.data))
        if sent[-1].startswith(hang_up_at):
            link.hang_up()
        else:
            link.succeed(command)

    def give(link, command):
        message = (ctrlr.challenge if len(sent) == 1 else ctrlr.success)(sent[-1])
        # Less than was asked for, as SPDK sends.
        link.send(link.data_pdu(command, spoil(message)))

    mock.intercept("connect", lambda link, command: link.succeed(command, 1 | dhchap.REQUIRED))
    mock.intercept("auth_send", take, times=3)
    mock.intercept("auth_receive", give, times=2)
    return sent


@pytest.mark.sanitize
def test_every_hash_and_group(target, tmp_path):
    keys = dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)
    with MockTarget() as mock:
        for hash_id, group in itertools.product(HASHES, GROUPS):
            sent = play(mock, hash_id=hash_id, group=group)
            assert host.attach(target, mock.export, hostnqn=HOST_NQN, **keys) == ["Nvme0n1"]
            assert [each[:2] for each in sent] == [dhchap.NEGOTIATE, dhchap.REPLY, dhchap.SUCCESS2]
            target.rpc("bdev_nvme_detach_controller", name="Nvme0")
    wait_until(lambda: all(each["refcnt"] == 1 for each in target.rpc("keyring_get_keys")))


def at(kind, offset, replacement):
    return lambda message: patched(message, offset, replacement) if message[:2] == kind else message


@pytest.mark.sanitize
def test_a_target_that_does_not_prove_its_key(target, tmp_path):
    target.rpc("bdev_nvme_set_options", dhchap_digests=["sha256"], dhchap_dhgroups=["ffdhe2048"])
    params = {"hostnqn": HOST_NQN, **dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)}
    with MockTarget() as mock:
        for cause, spoil in {
            "not in dhchap_digests": at(dhchap.CHALLENGE, 8, b"\2"),
            "not in dhchap_dhgroups": at(dhchap.CHALLENGE, 9, b"\0"),
            "Challenge has a wrong length": at(dhchap.CHALLENGE, 10, b"\xff\xff"),
            "no sequence number": at(dhchap.CHALLENGE, 12, bytes(4)),
            "out of range": at(dhchap.CHALLENGE, 48, (1).to_bytes(256)),
            "out of turn": at(dhchap.CHALLENGE, 0, dhchap.SUCCESS1),
            "did not answer our challenge": at(dhchap.SUCCESS1, 8, b"\0"),
            "Success1 has a wrong length": at(dhchap.SUCCESS1, 6, b"\0"),
            "target's key differs": at(dhchap.SUCCESS1, 16, bytes(32)),
        }.items():
            sent = play(mock, spoil=spoil, group=1)
            with pytest.raises(RpcError, match=cause):
                host.attach(target, mock.export, **params)
            assert sent[0][10:13] + sent[0][42:43] == b"\1\1\1\1"
            assert sent[-1][:2] == dhchap.FAILURE2

        # It does not ask for authentication, and knows nothing of it.
        mock.intercept("auth_send", lambda link, command: link.unknown(command))
        with pytest.raises(RpcError, match="authentication failed"):
            host.attach(target, mock.export, **params)
        assert "get_property" not in mock.seen


@pytest.mark.parametrize(
    ("kind", "cause"), [(dhchap.REPLY, "a key may be wrong"), (dhchap.FAILURE2, "key differs")]
)
def test_a_target_that_hangs_up_as_linux_does(target, tmp_path, kind, cause):
    keys = dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)
    with MockTarget() as mock:
        play(mock, ctrlr_key=Key(), hang_up_at=kind)
        with pytest.raises(RpcError, match=cause):
            host.attach(target, mock.export, hostnqn=HOST_NQN, **keys)


def guard(target, tmp_path):
    export = target.export(add_ram_disk(target))
    keys = dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)
    target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=HOST_NQN, **keys)
    return export, keys


def check_nvme_perf(target, where, keys, directory, *flags):
    command = [BUILD / "app/nvme_perf", "-r", f"{where} hostnqn:{HOST_NQN}", *flags]
    for param, name in keys.items():
        command += [f"--{param.replace('_', '-')}", directory / name]
    load = ["-q8", "-P4", "-o4k", "-wwrite", "-d64", "--verify"]
    subprocess.run([*command, *load], timeout=60, check=True)
    assert target.rpc("bdev_get_iostat")["bdevs"][0]["num_write_ops"] == 64


def test_each_reconnect_reads_the_keyring(target, start_target, tmp_path):
    export, _ = guard(target, tmp_path)
    client = start_target()
    keys = dhchap.key_params(client, tmp_path, KEY, CTRLR_KEY)
    with pytest.raises(RpcError, match="needs dhchap_key"):
        host.attach(client, export, hostnqn=HOST_NQN, dhchap_ctrlr_key=keys["dhchap_ctrlr_key"])
    host.attach(client, export, hostnqn=HOST_NQN, **keys)
    assert keys.items() <= host.saved_calls(client)[-1][1].items()

    name = keys["dhchap_key"]
    client.rpc("keyring_file_remove_key", name=name)
    with contextlib.suppress(RpcError):
        client.rpc("bdev_nvme_reset_controller", name="Nvme0")
    wait_until(lambda: "it was removed from the keyring" in client.log())
    client.rpc("keyring_file_add_key", name=name, path=tmp_path / name)
    host.wait_for_state(client, "enabled")


def paths(client):
    ctrlrs = client.rpc("bdev_nvme_get_controllers")[0]["ctrlrs"]
    return [(each["state"], each["cntlid"]) for each in ctrlrs]


@pytest.mark.sanitize
def test_changing_the_keys_of_two_paths(target, start_target, tmp_path):
    export, _ = guard(target, tmp_path)
    client = start_target()
    old = dhchap.key_params(client, tmp_path, KEY, CTRLR_KEY)
    for each in export, listen(target, replace(export, port=free_port())):
        host.attach(client, each, hostnqn=HOST_NQN, **old)
    before, calls = paths(client), host.saved_calls(client)
    assert [state for state, _ in before] == ["enabled"] * 2

    key = Key(2)
    new = dhchap.key_params(client, tmp_path, key)
    for cause, keys in {
        "target refused": new,
        "requires authentication": {},
        "target's key differs": old | {"dhchap_ctrlr_key": new["dhchap_key"]},
        "no key 'absent'": {"dhchap_key": "absent"},
    }.items():
        with pytest.raises(RpcError, match=cause):
            client.rpc("bdev_nvme_set_keys", name="Nvme0", **keys)
    assert (paths(client), host.saved_calls(client)) == (before, calls)

    entry = {"nqn": export.nqn, "host": HOST_NQN}
    target.rpc("nvmf_subsystem_set_keys", **entry, **dhchap.key_params(target, tmp_path, key))
    client.rpc("bdev_nvme_set_keys", name="Nvme0", **new)
    assert paths(client) == before
    kept = [{name: params.get(name) for name in old} for _, params in host.saved_calls(client)]
    assert kept[-2:] == [new | {"dhchap_ctrlr_key": None}] * 2
    client.rpc("bdev_nvme_reset_controller", name="Nvme0")

    # Paths that are down for want of the key come back with it.
    target.rpc("nvmf_subsystem_set_keys", **entry, **dhchap.key_params(target, tmp_path, KEY))
    with pytest.raises(RpcError, match="target refused"):
        client.rpc("bdev_nvme_reset_controller", name="Nvme0")
    client.rpc("bdev_nvme_set_keys", name="Nvme0", dhchap_key=old["dhchap_key"])
    wait_until(lambda: [state for state, _ in paths(client)] == ["enabled"] * 2)


@pytest.mark.parametrize("param", ["psk", "dhchap_ctrlr_key"])
def test_a_further_path_may_not_be_weaker(target, start_target, tmp_path, param):
    weak = strong = target.export(add_ram_disk(target))
    psk = tls.Key().write(tmp_path / "psk")
    if param == "psk":
        strong = tls.secure(target, strong, HOST_NQN, psk)
    else:
        target.rpc("nvmf_subsystem_add_host", nqn=weak.nqn, host=HOST_NQN)
    weak = listen(target, replace(weak, port=free_port()))
    keys = dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)
    target.rpc("nvmf_subsystem_set_keys", nqn=weak.nqn, host=HOST_NQN, **keys)
    client = start_target()
    keys = dhchap.key_params(client, tmp_path, KEY, CTRLR_KEY)
    less = {"hostnqn": HOST_NQN, "dhchap_key": keys["dhchap_key"]}
    more = less | {param: keys.get(param, psk)}

    host.attach(client, strong, **more)
    for wait_for in "this", "none":
        with pytest.raises(RpcError, match=f"has a path with {param}"):
            host.attach(client, weak, wait_for=wait_for, **less)
    assert len(paths(client)) == 1
    client.rpc("bdev_nvme_detach_controller", name="Nvme0")

    # The other order is how a name gains protection without a pause.
    host.attach(client, weak, **less)
    host.attach(client, strong, **more)
    restarted = start_target("-c", write(tmp_path, json.dumps(saved(client))))
    assert len(paths(restarted)) == 2


@pytest.mark.sanitize
def test_inside_tls(target, start_target, tmp_path):
    psk = tls.Key().write(tmp_path / "psk")
    export = tls.secure(target, target.export(add_ram_disk(target)), HOST_NQN, psk)
    keys = dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)
    target.rpc("nvmf_subsystem_set_keys", nqn=export.nqn, host=HOST_NQN, **keys)
    with pytest.raises(RpcError, match="requires authentication"):
        host.attach(start_target(), export, hostnqn=HOST_NQN, psk=psk)
    where = f"trtype:TCP traddr:{export.address} trsvcid:{export.port} subnqn:{export.nqn}"
    check_nvme_perf(target, where, keys, tmp_path, "--psk-path", psk)


def test_nvme_perf_through_discovery(target, tmp_path):
    export, keys = guard(target, tmp_path)
    where = f"trtype:TCP traddr:{export.address} trsvcid:{export.port}"
    check_nvme_perf(target, where, keys, tmp_path)


@pytest.mark.sanitize
def test_attaching_by_discovery(target, start_target, tmp_path):
    export, keys = guard(target, tmp_path)
    target.rpc("nvmf_subsystem_add_host", nqn=DISCOVERY_NQN, host=HOST_NQN, **keys)
    client = start_target()
    params = {"name": "Found", "hostnqn": HOST_NQN, **export.listen_address}
    client.rpc("bdev_nvme_start_discovery", **params)
    wait_until(lambda: "requires authentication" in str(client.rpc("bdev_nvme_get_discovery_info")))
    client.rpc("bdev_nvme_stop_discovery", name="Found")

    params |= dhchap.key_params(client, tmp_path, KEY, CTRLR_KEY)
    client.rpc("bdev_nvme_start_discovery", **params)
    host.wait_for_bdevs(client, "Found0n1")
    client.rpc("bdev_nvme_stop_discovery", name="Found")
    wait_until(lambda: all(each["refcnt"] == 1 for each in client.rpc("keyring_get_keys")))
