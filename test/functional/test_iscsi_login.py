"""iSCSI logins, discovery, and the configuration that governs them."""

import contextlib
import json
import subprocess
import sys
from dataclasses import replace

import pytest

from harness import ROOT, RpcError, free_port, wait_until
from harness.ipv6 import needs_ipv6
from harness.iscsi import (
    DIGESTS,
    FULL_FEATURE,
    INITIATOR,
    MD5,
    OPERATIONAL,
    SECURITY,
    SHA256,
    Chap,
    Initiator,
    LoginError,
    chap_response,
    discover,
    export,
    open_portal,
)
from harness.iscsi_pdu import CONTINUE, NO_TAG, Op, encode_keys
from harness.virtio_scsi import write_cdb

CHAP = Chap("user", "initiator-secret", "target", "the-target-secret")


@pytest.fixture
def node(target):
    target.rpc("bdev_malloc_create", name="Ram", num_blocks=2048, block_size=512)
    target.rpc("iscsi_create_auth_group", tag=1, secrets=[CHAP.entry])
    return export(target, "Ram")


def require_chap(target, node, **more):
    target.rpc(
        "iscsi_target_node_set_auth", name=node.name, require_chap=True, chap_group=1, **more
    )


def status(node, chap=None, **keys):
    try:
        Initiator(node).login(chap, **keys).close()
    except LoginError as error:
        return error.status
    return 0


def names(node):
    return {"InitiatorName": INITIATOR, "TargetName": node.name}


def test_libiscsi_discovers_and_logs_in_with_chap(target, node):
    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    listing = run("iscsi-ls", "-s", f"iscsi://{node.portal}").stdout
    assert f"Target:{node.name} Portal:{node.portal},1" in listing
    assert "Lun:0" in listing
    require_chap(target, node, mutual_chap=True)
    url = f"iscsi://{CHAP.user}%{CHAP.secret}@{node.portal}/{node.name}/0"
    mutual = f"?target_user={CHAP.muser}&target_password={CHAP.msecret}"
    assert "DIRECT_ACCESS" in run("iscsi-inq", url + mutual).stdout
    assert run("iscsi-inq", url).returncode != 0


def test_keys_are_answered_honestly(node):
    offers_and_answers = {
        "ErrorRecoveryLevel": (2, "0"),
        "MaxConnections": (8, "1"),
        "DefaultTime2Retain": (20, "0"),
        "DataPDUInOrder": ("No", "Yes"),
        "MaxBurstLength": (4096, "4096"),
        "FirstBurstLength": (65536, "4096"),
        "MaxOutstandingR2T": (0, "Reject"),
        "X-com.example.key": (1, "NotUnderstood"),
    }
    offer = {key: pair[0] for key, pair in offers_and_answers.items()}
    with Initiator(node).login(**offer) as session:
        assert {key: (offer[key], session.keys[key]) for key in offer} == offers_and_answers


def test_refusals_name_their_cause(target, node):
    assert status(node, TargetName="iqn.none") == 0x203
    assert status(node, InitiatorName=None) == 0x207
    assert status(node, InitiatorName="i" * 224) == 0x200
    assert status(node, SessionType="Other") == 0x209
    strict = export(target, name="strict", beside=node, data_digest=True)
    assert (status(strict), status(strict, **DIGESTS)) == (0x200, 0)
    for fields, expected in (({"version_min": 1}, 0x205), ({"tsih": 999}, 0x20A)):
        with Initiator(node) as session, pytest.raises(LoginError) as refusal:
            session.login_step(names(node), OPERATIONAL, FULL_FEATURE, **fields)
        assert refusal.value.status == expected


@pytest.mark.sanitize
def test_text_spans_pdus_and_is_bounded(node):
    unknown = {f"X-{number:060}": 1 for number in range(120)}
    text = encode_keys(names(node) | unknown)
    with Initiator(node) as session:
        assert not session.login_step(text[:99], SECURITY, flags=CONTINUE).data
        answer = session.login_step(text[99:], SECURITY)
        assert len(answer.data) > 8192 and unknown.keys() <= answer.keys.keys()
    with Initiator(node) as session, pytest.raises(LoginError):
        for _ in range(3):
            session.login_step(b"a" * 8192, SECURITY, flags=CONTINUE)
    with Initiator(node) as session:
        session.send(session.pdu(Op.LOGIN, data_length=8193))
        session.wait_closed()
    assert status(node) == 0


def test_a_session_reads_text_as_a_login_does(node):
    with Initiator(node).login() as session:
        for size in ("+512", " 512", 512 - 2**64, 511, 2**24):
            answer, _ = session.text(MaxRecvDataSegmentLength=size)
            assert answer == [("MaxRecvDataSegmentLength", "Reject")]
        most, longest = {f"X{number}": 1 for number in range(256)}, "a" * (8192 - 3)
        assert len(session.text(**most)[0]) == 256 and session.text(A=longest)[0]
        too_much = (encode_keys(most | {"A": 1}), encode_keys({"AB": longest}))
        for text in (b"SendTargets\0", b"=1\0", b"A=1\0A=2\0", b"A=1", *too_much):
            session.send(session.pdu(Op.TEXT, text, immediate=True, itt=77, ttt=NO_TAG))
            assert session.reply(Op.REJECT).data[16:20] == (77).to_bytes(4, "big")
        assert list(session.send_targets("")) == [node.name]


@pytest.mark.parametrize("algorithm", [MD5, SHA256])
def test_chap(target, node, algorithm):
    chap = replace(CHAP, algorithms=(99, algorithm))
    require_chap(target, node, mutual_chap=True)
    assert status(node, chap) == 0
    for change in ({"secret": "wrong"}, {"user": "nobody", "secret": ""}, {"muser": None}):
        assert status(node, replace(chap, **change)) == 0x201
    assert status(node) == 0x201
    for stage in (SECURITY, OPERATIONAL):
        with Initiator(node) as session, pytest.raises(LoginError, match="0x0201"):
            session.login_step(names(node), stage, FULL_FEATURE)
    with Initiator(node) as session:
        session.login_step(names(node) | {"AuthMethod": "CHAP"}, SECURITY)
        keys = session.login_step({"CHAP_A": algorithm}, SECURITY).keys
        assert session.login_step({}, SECURITY, FULL_FEATURE).flags == 0
        challenge = bytes.fromhex(keys["CHAP_C"][2:])
        proof = chap_response(algorithm, int(keys.pop("CHAP_I")), CHAP.secret, challenge)
        reflection = {"CHAP_N": CHAP.user, "CHAP_R": proof, "CHAP_I": 1, "CHAP_C": keys["CHAP_C"]}
        with pytest.raises(LoginError, match="0x0201"):
            session.login_step(reflection, SECURITY, OPERATIONAL)
    assert "our own challenge" in target.log()
    assert CHAP.secret not in target.log()


def test_errors_do_not_quote_secrets(target):
    for secrets in ("hidden", ["hidden"], [{"secert": "hidden"}], [{"secret": "hidden" * 50}]):
        with pytest.raises(RpcError) as failure:
            target.rpc("iscsi_create_auth_group", tag=1, secrets=secrets)
        assert "hidden" not in failure.value.message


@pytest.mark.sanitize
def test_discovery_is_filtered_and_spans_pdus(target, node):
    expected = {node.name: [f"{node.portal},1"]}
    groups = [(["ANY"], "127.0.0.0/9", True), (["ANY"], "127.128.0.0/9", False)]
    groups += [(["ANY", f"!{INITIATOR}"], "ANY", False), ([INITIATOR.upper()], "127.0.0.1", True)]
    for tag, (initiators, mask, allowed) in enumerate(groups, 2):
        target.rpc("iscsi_create_initiator_group", tag=tag, initiators=initiators, netmasks=[mask])
        maps = [{"pg_tag": 1, "ig_tag": tag}]
        other = export(target, name=str(tag) * 200, beside=node, pg_ig_maps=maps)
        assert status(other) == (0 if allowed else 0x202)
        if allowed:
            expected[other.name] = expected[node.name]
    assert discover(node, MaxRecvDataSegmentLength=512, **DIGESTS) == expected
    with Initiator(node).login() as session:
        assert list(session.send_targets("")) == [node.name]
    target.rpc("iscsi_set_discovery_auth", require_chap=True, chap_group=1)
    assert status(node, discovery=True) == 0x201
    assert discover(node, CHAP) == expected


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("iscsi_delete_portal_group", {"tag": 1}),
        ("iscsi_delete_initiator_group", {"tag": 1}),
        ("iscsi_initiator_group_add_initiators", {"tag": 1, "initiators": [f"!{INITIATOR}"]}),
        ("iscsi_auth_group_remove_secret", {"tag": 1, "user": CHAP.user}),
        ("iscsi_delete_target_node", {"name": "iqn.2016-06.io.spdk:disk1"}),
    ],
)
def test_taking_access_away_ends_sessions(target, node, method, params):
    require_chap(target, node)
    with Initiator(node).login(CHAP) as session:
        session.ready()
        target.rpc(method, **params)
        assert target.rpc("iscsi_get_connections") == []
        session.wait_closed()


@pytest.mark.sanitize
def test_a_new_login_replaces_its_session_alone(target, node):
    with Initiator(node).login() as old, Initiator(node).login() as other:
        old.ready()
        old.write(0, b"a" * 512)
        with Initiator(node, isid=old.isid).login() as new:
            sessions = {entry["tsih"] for entry in target.rpc("iscsi_get_connections")}
            assert sessions == {other.tsih, new.tsih}
            old.wait_closed()
            new.ready()
            assert new.read(0, 1) == b"a" * 512
        with Initiator(node):
            wait_until(lambda: -1 in [c["tsih"] for c in target.rpc("iscsi_get_connections")])
            assert target.stop() == 0


@pytest.mark.sanitize
def test_a_replaced_session_has_drained_before_the_new_one_runs(target, node):
    target.rpc("bdev_malloc_create", name="Base", num_blocks=2048, block_size=512)
    reads = {"avg_read_latency": 0, "p99_read_latency": 0}
    writes = {"avg_write_latency": 300_000, "p99_write_latency": 300_000}
    target.rpc("bdev_delay_create", base_bdev_name="Base", name="Slow", **reads, **writes)
    slow = export(target, "Slow", name="slow", beside=node)
    with Initiator(slow).login() as old:
        old.ready()
        old.submit(write_cdb(0, 1), b"a" * 512)
        old.nop()
        with Initiator(slow, isid=old.isid).login() as new:
            assert [entry["tsih"] for entry in target.rpc("iscsi_get_connections")] == [new.tsih]


def test_libiscsi_discovers_more_than_8_kib_of_targets(target, node):
    many = [export(target, name=f"{number:0150}", beside=node) for number in range(60)]
    command = ["iscsi-ls", f"iscsi://{node.portal}"]
    listing = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert [each.name for each in many if f"Target:{each.name} " not in listing] == []


def test_only_the_segment_length_may_be_declared_again(node):
    with Initiator(node) as session:
        keys = {"MaxRecvDataSegmentLength": 4096, "MaxBurstLength": 4096}
        session.login_step(names(node) | keys, OPERATIONAL)
        session.login_step({"MaxRecvDataSegmentLength": 8192}, OPERATIONAL)
        with pytest.raises(LoginError, match="0x0200"):
            session.login_step({"MaxBurstLength": 8192}, OPERATIONAL)


def test_a_name_cannot_forge_a_log_line(target, node):
    assert status(node, InitiatorName="a\nforged", TargetName="b\nforged") == 0x203
    assert "forged" in target.log() and "\nforged" not in target.log()


@needs_ipv6
def test_ipv6(target):
    portal = open_portal(target, "::1")
    masks = {"[::1]": 0, "::/127": 0, "[::2]/127": 0x202, "0.0.0.0/0": 0x202}
    expected = {}
    for tag, (mask, outcome) in enumerate(masks.items(), 2):
        target.rpc("iscsi_create_initiator_group", tag=tag, initiators=["ANY"], netmasks=[mask])
        maps = [{"pg_tag": 1, "ig_tag": tag}]
        node = export(target, name=str(tag), beside=portal, pg_ig_maps=maps)
        assert status(node) == outcome
        if outcome == 0:
            expected[node.name] = [f"[::1]:{node.port},1"]
    assert discover(portal) == expected


def test_max_sessions_spares_discovery_and_reinstatement(start_target):
    target = start_target("--wait-for-rpc")
    target.rpc("iscsi_set_options", max_sessions=1)
    target.rpc("framework_start_init")
    node = export(target)
    with Initiator(node).login() as old:
        assert (status(node), list(discover(node))) == (0x302, [node.name])
        Initiator(node, isid=old.isid).login().close()
    wait_until(lambda: not target.rpc("iscsi_get_connections"))
    assert status(node) == 0


@pytest.mark.sanitize
def test_one_host_cannot_hold_every_place_for_a_login(target, node):
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(Initiator(node)) for _ in range(256)]
        idle[0].wait_closed()
        wait_until(lambda: "its host has too many logins" in target.log())
        assert status(node) == 0
        idle[-1].login().ready()


def test_a_session_sees_an_added_lun(target, node):
    for name in ("Second", "Third"):
        target.rpc("bdev_malloc_create", name=name, num_blocks=2048, block_size=512)
    with Initiator(node).login() as session:
        session.ready()
        for bdev, lun in (("Second", 0), ("Absent", 1), ("Second", 256)):
            with pytest.raises(RpcError):
                target.rpc("iscsi_target_node_add_lun", name=node.name, bdev_name=bdev, lun_id=lun)
        target.rpc("iscsi_target_node_add_lun", name=node.name, bdev_name="Second", lun_id=255)
        target.rpc("iscsi_target_node_add_lun", name=node.name, bdev_name="Third")
        for lun in (1, 255):
            session.ready(lun)
            session.write(0, bytes([lun]) * 512, lun=lun)
        assert session.read(0, 1, lun=1) == b"\1" * 512
    target.rpc("bdev_malloc_delete", name="Ram")
    luns = target.rpc("iscsi_get_target_nodes")[0]["luns"]
    assert {lun["lun_id"]: lun["bdev_name"] for lun in luns} == {1: "Third", 255: "Second"}


def second_path(target, node):
    other = replace(open_portal(target), name=node.name)
    maps = [{"pg_tag": other.tag, "ig_tag": other.tag}]
    target.rpc("iscsi_target_node_add_pg_ig_maps", name=node.name, pg_ig_maps=maps)
    return other


@pytest.mark.sanitize
def test_a_logout_is_requested_at_one_portal_group_or_all(target, node):
    other = second_path(target, node)
    with Initiator(node).login() as first, Initiator(other).login() as second:

        def requests(**params):
            first.nop()
            second.nop()
            target.rpc("iscsi_target_node_request_logout", name=node.name, **params)
            first.nop()
            second.nop()
            return [[pdu.async_event for pdu in each.events] for each in (first, second)]

        assert requests(pg_tag=other.tag) == [[], [1]]
        assert requests() == [[1], [1]]
        # Parameter3 has the seconds that are left.
        assert first.events[0].header[38:44] == bytes([0, 0, 0, 0, 0, 30])
        first.logout()
        first.wait_closed()


@pytest.mark.sanitize
def test_a_portal_group_has_its_own_chap_for_discovery(target, node):
    other = second_path(target, node)
    with Initiator(node).login(discovery=True) as session:
        target.rpc("iscsi_portal_group_set_auth", tag=1, require_chap=True, chap_group=1)
        session.wait_closed()
    assert [status(each, discovery=True) for each in (node, other)] == [0x201, 0]
    assert (status(node, CHAP, discovery=True), status(node)) == (0, 0)
    target.rpc("iscsi_set_discovery_auth", require_chap=True, chap_group=1)
    target.rpc("iscsi_portal_group_set_auth", tag=1, disable_chap=True)
    assert [status(each, discovery=True) for each in (node, other)] == [0, 0x201]
    calls = target.rpc("framework_get_config", name="iscsi")
    kept = [call["params"] for call in calls if call["method"] == "iscsi_portal_group_set_auth"]
    assert [params["disable_chap"] for params in kept] == [True]


@pytest.mark.sanitize
def test_connections_are_counted_and_devices_listed(target, node):
    counts = {"invalid": 1, "running": 2, "exiting": 0, "exited": 0}
    with Initiator(node).login(), Initiator(node).login(), Initiator(node):
        wait_until(lambda: target.rpc("iscsi_get_stats") == counts)
    for name in ("A", "B"):
        target.rpc("bdev_null_create", name=name, num_blocks=64, block_size=512)
    kept = export(target, "A", name="kept", beside=node)
    target.rpc("iscsi_delete_target_node", name=node.name)
    new = export(target, "B", name="new", beside=node)
    devices = [{"id": 0, "device_name": new.name}, {"id": 1, "device_name": kept.name}]
    assert target.rpc("scsi_get_devices") == devices


def test_saved_files_load(start_target, target, node, tmp_path):
    require_chap(target, node)
    saved = target.rpc("framework_get_config", name="iscsi")
    assert saved[-1] == {"method": "iscsi_start_portal_group", "params": {"tag": 1}}
    bdevs = target.rpc("framework_get_config", name="bdev")
    # As SPDK saves it: the portal group first, and with no `wait`.
    calls = json.loads(json.dumps(saved[:-1]))
    group = next(call["params"] for call in calls if "portals" in call["params"])
    del group["wait"]
    node = replace(node, port=free_port())
    group["portals"][0]["port"] = str(node.port)
    parts = [{"subsystem": "bdev", "config": bdevs}, {"subsystem": "iscsi", "config": calls}]
    (tmp_path / "saved.json").write_text(json.dumps({"subsystems": parts}))
    second = start_target("-c", str(tmp_path / "saved.json"))
    second.rpc("framework_wait_init")
    assert second.rpc("iscsi_get_target_nodes") == target.rpc("iscsi_get_target_nodes")
    assert (status(node), status(node, CHAP)) == (0x201, 0)


def test_load_config_opens_portals_after_their_targets(target):
    portals = [{"host": "127.0.0.1", "port": str(free_port())}]
    calls = [
        {"method": "iscsi_create_portal_group", "params": {"tag": 1, "portals": portals}},
        {"method": "iscsi_delete_target_node", "params": {"name": "missing"}},
    ]
    command = [sys.executable, ROOT / "scripts/rpc.py", "-s", target.socket_path, "load_config"]
    text = json.dumps({"subsystems": [{"subsystem": "iscsi", "config": calls}]})
    assert subprocess.run(command, input=text, text=True, capture_output=True).returncode != 0
    assert len(target.rpc("iscsi_get_portal_groups")) == 1
    assert "Listening for iSCSI" not in target.log()
    target.rpc("iscsi_start_portal_group", tag=1)
    assert "Listening for iSCSI" in target.log()
