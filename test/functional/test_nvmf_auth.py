"""The target's end of DH-HMAC-CHAP, against the host in harness/dhchap.py."""

import itertools
import json
import os
from dataclasses import replace

import pytest

from config_files import saved, write
from harness import RpcError, dhchap, nvme, reservations
from harness.dhchap import GROUPS, HASHES, Key, Reason, RefusedError, patched
from harness.nvme import Cns, Property, Status
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import OTHER_HOST, add_ram_disk, check_disconnected, check_io, check_refusals

pytest_plugins = ["harness.nvmf_fixtures"]

KEY, CTRLR_KEY = Key(1), Key(2, os.urandom(48))


def proof(export, key=KEY, ctrlr_key=None, **choice):
    return dhchap.Host(HOST_NQN, export.nqn, key, ctrlr_key, **choice)


@pytest.fixture
def guarded(target, disk, tmp_path):
    """It stays open to any host, which must not excuse the one that has a key."""
    keys = dhchap.key_params(target, tmp_path, KEY, CTRLR_KEY)
    target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, **keys)
    return disk


@pytest.fixture
def proven(attach, guarded):
    controller = attach(guarded, enable=False)
    proof(guarded).run(controller.admin)
    controller.enable()
    return controller


def queues(target, export):
    return target.rpc("nvmf_subsystem_get_qpairs", nqn=export.nqn)


@pytest.mark.sanitize
def test_every_hash_group_and_kind_of_key(target, guarded, proven, tmp_path):
    kinds = itertools.cycle(itertools.product(range(4), (32, 48, 64)))
    for index, (hash_id, group) in enumerate(itertools.product(HASHES, GROUPS)):
        key, ctrlr_key = (Key(kind, os.urandom(size)) for kind, size in itertools.islice(kinds, 2))
        key, ctrlr_key = (key, ctrlr_key) if index < 12 else (ctrlr_key, key)
        keys = dhchap.key_params(target, tmp_path, key, ctrlr_key)
        target.rpc("nvmf_subsystem_set_keys", nqn=guarded.nqn, host=HOST_NQN, **keys)
        queue = proven.io_queue()
        proof(guarded, key, ctrlr_key, hash_id=hash_id, group=group).run(queue)
        check_io(queue)
        shown = {"state": "completed", "digest": HASHES[hash_id], "dhgroup": GROUPS[group]}
        assert queues(target, guarded)[-1]["auth"] == shown


def test_nothing_runs_until_the_last_message(target, guarded, proven, attach, dial):
    early = dial(guarded)
    assert early.execute(dhchap.receive()).status == Status.COMMAND_SEQUENCE_ERROR
    assert early.run(nvme.connect(guarded.nqn, HOST_NQN)).result >> 16 == dhchap.REQUIRED >> 16
    commands = {
        early: [nvme.identify(Cns.CONTROLLER), nvme.property_get(Property.CAP), nvme.Command(0x18)],
        proven.io_queue(): [nvme.read(0, 512), nvme.write(0, bytes(512))],
    }
    assert [each["state"] for each in queues(target, guarded)].count("authenticating") == 2
    for queue, barred in commands.items():
        cases = {each.opcode: (each, Status.AUTHENTICATION_REQUIRED) for each in barred}
        check_refusals(queue, cases)
        queue.run(dhchap.send(proof(guarded, KEY, CTRLR_KEY).begin(queue)))
        check_refusals(queue, cases)
        dhchap.fetch(queue)
        check_refusals(queue, cases)
    check_io(attach(guarded, hostnqn=OTHER_HOST).io_queue())


def value(number):
    return lambda host, reply: reply[:-256] + number.to_bytes(256)


def at(offset, replacement):
    return lambda host, message: patched(message, offset, replacement)


BAD_NEGOTIATES = [
    (lambda host, message: message[:-4], Reason.PAYLOAD),
    (lambda host, message: message[:4], Reason.PAYLOAD),
    (at(0, dhchap.REPLY), Reason.MESSAGE),
    (at(6, b"\1"), Reason.SECURE_CHANNEL),
    (at(7, b"\xff"), Reason.PAYLOAD),
    (at(8, b"\2"), Reason.PROTOCOL),
    (at(10, b"\x1f"), Reason.PAYLOAD),
    (at(11, b"\x1f"), Reason.PAYLOAD),
    (at(12, b"\0"), Reason.HASH),
    (at(12, b"\xff"), Reason.HASH),
    (at(42, b"\6"), Reason.GROUP),
]
BAD_REPLIES = [
    (at(16, bytes(32)), Reason.FAILED),
    (lambda host, reply: patched(reply, 48, host.to_host[1]), Reason.FAILED),
    (lambda host, reply: patched(reply, 4, bytes([reply[4] ^ 1])), Reason.PAYLOAD),
    (lambda host, reply: host.negotiate(), Reason.MESSAGE),
    (lambda host, reply: reply[:-4], Reason.PAYLOAD),
    (lambda host, reply: patched(reply, 10, bytes(2))[:-256], Reason.PAYLOAD),
    (at(6, b"\x40"), Reason.PAYLOAD),
    (at(8, b"\2"), Reason.PAYLOAD),
    (at(12, bytes(4)), Reason.PAYLOAD),
    *((value(n), Reason.PAYLOAD) for n in (0, 1, dhchap.prime(1) - 1, dhchap.prime(1))),
]


@pytest.mark.sanitize
def test_bad_messages_end_only_their_own_queue(target, guarded, proven):
    good = proven.io_queue()
    proof(guarded).run(good)
    failed = []
    for cases in BAD_NEGOTIATES, BAD_REPLIES:
        for index, (spoil, reason) in enumerate(cases):
            queue, host = proven.io_queue(2), proof(guarded, KEY, CTRLR_KEY, group=1)
            message = host.begin(queue) if cases is BAD_REPLIES else host.negotiate()
            queue.run(dhchap.send(spoil(host, message)))
            with pytest.raises(RefusedError) as refusal:
                dhchap.fetch(queue)
            assert refusal.value.args == (reason,), index
            failed.append(queue)
    check_disconnected(*failed)
    check_io(good)


def test_bad_commands(guarded, proven):
    queue = proven.io_queue()
    cases = {
        "protocol": replace(dhchap.receive(), dwords=(0xEA010100, 4096)),
        "length": replace(dhchap.receive(), dwords=(dhchap.PROTOCOL, 512)),
        "huge": dhchap.receive(65536),
    }
    check_refusals(queue, {name: (each, Status.INVALID_FIELD) for name, each in cases.items()})
    with pytest.raises(RefusedError, match="MESSAGE"):
        dhchap.fetch(queue)


def test_an_unproven_queue_does_not_own_its_id(guarded, proven):
    stranger, real = proven.io_queue(1), proven.io_queue(1)
    late = proof(guarded)
    reply = late.begin(stranger)
    proof(guarded).run(real)
    stranger.run(dhchap.send(reply))
    stranger.submit(dhchap.receive())
    check_disconnected(stranger)
    check_io(real)


def test_an_unproven_queue_does_not_fix_the_number_of_queues(guarded, proven):
    ask_for_queues = nvme.set_feature(0x07, 0x00030003)
    queue = proven.io_queue()
    assert proven.admin.execute(ask_for_queues).status == Status.SUCCESS
    proof(guarded).run(queue)
    assert proven.admin.execute(ask_for_queues).status == Status.COMMAND_SEQUENCE_ERROR


def test_an_unproven_controller_is_not_reported_as_its_host(target, guarded, attach):
    early = attach(guarded, enable=False)
    real = attach(guarded, enable=False)
    proof(guarded).run(real.admin)
    real.enable()
    queue = real.io_queue()
    proof(guarded).run(queue)
    queue.run(reservations.register(7))
    observer = reservations.Host(attach, guarded, "observer")
    assert list(observer.report().registrants.values()) == [(7, 0, real.cntlid)]
    proof(guarded).run(early.admin)
    assert list(observer.report().registrants.values()) == [(7, 0, early.cntlid)]


def test_an_unproven_queue_has_a_time_limit(start_target, attach, tmp_path):
    target = start_target()
    export = target.export(add_ram_disk(target), kas=1, min_kato=100)
    keys = dhchap.key_params(target, tmp_path, KEY)
    target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=HOST_NQN, **keys)
    check_disconnected(attach(export, enable=False, kato_ms=300).admin)
    assert "it has not authenticated" in target.log()


def test_authenticating_again(target, guarded, proven, tmp_path):
    queue, first, second = proven.io_queue(), proof(guarded), proof(guarded)
    first.run(queue)
    reply = second.begin(queue)
    check_io(queue)
    second.finish(queue, reply)
    assert second.to_host[0] == first.to_host[0] + 1 and second.to_host[1] != first.to_host[1]

    keys = dhchap.key_params(target, tmp_path, Key())
    target.rpc("nvmf_subsystem_set_keys", nqn=guarded.nqn, host=HOST_NQN, **keys)
    check_io(queue)
    event = proven.admin.submit(nvme.Command(0x0C))
    with pytest.raises(RefusedError, match="FAILED"):
        proof(guarded).run(proven.admin)
    check_disconnected(proven.admin, queue)
    assert event.status != Status.SUCCESS


def test_a_removed_key_admits_nobody_until_it_is_back(target, guarded, proven):
    key = target.rpc("keyring_get_keys")[0]
    target.rpc("keyring_file_remove_key", name=key["name"])
    shown = target.rpc("keyring_get_keys")[0]
    assert (shown["removed"], shown["refcnt"], "path" in shown) == (True, 1, False)
    with pytest.raises(RefusedError, match="FAILED"):
        proof(guarded).run(proven.io_queue())
    target.rpc("keyring_file_add_key", name=key["name"], path=key["path"])
    proof(guarded).run(proven.io_queue())
    target.rpc("nvmf_subsystem_remove_host", nqn=guarded.nqn, host=HOST_NQN)
    assert [each["refcnt"] for each in target.rpc("keyring_get_keys")] == [1, 1]


@pytest.mark.sanitize
def test_keys_and_host_go_while_workers_compute(target, guarded, proven):
    waiting = [proven.io_queue() for _ in range(12)]
    for queue in waiting:
        queue.submit(dhchap.send(proof(guarded, group=5).negotiate()))
    for key in target.rpc("keyring_get_keys"):
        target.rpc("keyring_file_remove_key", name=key["name"])
    target.rpc("nvmf_subsystem_remove_host", nqn=guarded.nqn, host=HOST_NQN)
    check_disconnected(proven.admin, *waiting)
    assert target.rpc("keyring_get_keys") == []


def test_host_entries(target, guarded, tmp_path):
    entry = {"nqn": guarded.nqn, "host": HOST_NQN}
    (listed,) = target.rpc("nvmf_get_subsystems", nqn=guarded.nqn)[0]["hosts"]
    keys = {name: listed[name] for name in ("dhchap_key", "dhchap_ctrlr_key")}
    assert target.rpc("nvmf_subsystem_add_host", **entry, **keys)
    for method, params, cause in [
        ("add_host", {}, "other keys"),
        ("add_host", {"dhchap_key": keys["dhchap_ctrlr_key"]}, "other keys"),
        ("set_keys", {"dhchap_key": "absent"}, "no key 'absent'"),
        ("set_keys", {"dhchap_key": KEY.text}, "a secret goes in a file"),
        ("set_keys", {"dhchap_ctrlr_key": keys["dhchap_key"]}, "needs dhchap_key"),
        ("set_keys", {"host": OTHER_HOST}, "was not added"),
    ]:
        with pytest.raises(RpcError, match=cause) as error:
            target.rpc(f"nvmf_subsystem_{method}", **entry | params)
        assert KEY.text[10:30] not in error.value.message + target.log()
    assert target.rpc("nvmf_get_subsystems", nqn=guarded.nqn)[0]["hosts"] == [listed]


def test_keys_and_policy_survive_a_restart(start_target, attach, tmp_path):
    target = start_target("--wait-for-rpc")
    for names in [], ["md5"]:
        with pytest.raises(RpcError, match="dhchap_digests"):
            target.rpc("nvmf_set_config", dhchap_digests=names)
    policy = {"dhchap_digests": ["sha256", "sha384"], "dhchap_dhgroups": ["ffdhe3072", "ffdhe2048"]}
    target.rpc("nvmf_set_config", **policy)
    target.rpc("framework_start_init")
    export = target.export(add_ram_disk(target))
    entry = {"nqn": export.nqn, "host": HOST_NQN}
    target.rpc("nvmf_subsystem_add_host", **entry)
    target.rpc("nvmf_subsystem_set_keys", **entry, **dhchap.key_params(target, tmp_path, KEY))
    config = saved(target)
    assert KEY.text[10:30] not in json.dumps(config)
    assert target.stop() == 0

    assert saved(start_target("-c", write(tmp_path, json.dumps(config)))) == config
    host = proof(export)
    host.run(attach(export, enable=False).admin, hashes=HASHES, groups=GROUPS)
    assert (host.hash_id, host.group) == (2, 2)
    for refused, reason in (proof(export), "GROUP"), (proof(export, KEY, KEY, group=1), "FAILED"):
        with pytest.raises(RefusedError, match=reason):
            refused.run(attach(export, enable=False).admin)


def test_key_files(target, disk, tmp_path):
    good = dhchap.key_file(tmp_path, KEY.text)
    exposed = dhchap.key_file(tmp_path, KEY.text)
    exposed.chmod(0o640)
    os.mkfifo(tmp_path / "fifo", 0o600)
    target.rpc("keyring_file_add_key", name="taken", path=good)
    for name, path, code in [
        ("key", good.name, -1),
        ("key", exposed, -1),
        ("key", tmp_path / "absent", -2),
        ("key", tmp_path / "fifo", -22),
        ("key", dhchap.key_file(tmp_path, "x" * 300), -27),
        (":taken", good, -17),
    ]:
        with pytest.raises(RpcError) as error:
            target.rpc("keyring_file_add_key", name=name, path=path)
        assert error.value.code == code
    with pytest.raises(RpcError) as error:
        target.rpc("keyring_file_remove_key", name="key")
    assert error.value.code == -126

    text = Key(0, bytes(32)).text
    for cause, bad in {
        "begins otherwise": text.replace("DHHC", "NVMeTLSkey"),
        "hash is unknown": text.replace(":00:", ":04:"),
        "end with a colon": text[:-1],
        "length": Key(0, bytes(16)).text,
        "base64 is malformed": text.replace("A", "=", 1),
        "CRC is wrong": text.replace("A", "B", 1),
    }.items():
        target.rpc("keyring_file_add_key", name="key", path=dhchap.key_file(tmp_path, bad))
        with pytest.raises(RpcError, match=cause):
            target.rpc("nvmf_subsystem_add_host", nqn=disk.nqn, host=HOST_NQN, dhchap_key="key")
        target.rpc("keyring_file_remove_key", name="key")
    assert [each["name"] for each in target.rpc("keyring_get_keys")] == ["taken"]
