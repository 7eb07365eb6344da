"""Referrals, and the events of a persistent discovery connection."""

import json

import pytest

from harness import Export, RpcError, free_port, nvme
from harness.nvme import DISCOVERY_NQN, Feature, Log
from harness.nvmf import OTHER_NQN

pytest_plugins = ["harness.nvmf_fixtures"]

ELSEWHERE = {"trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.2", "trsvcid": "8009"}
OVER_RDMA = {"trtype": "RDMA", "adrfam": "IPv6", "traddr": "::1", "trsvcid": "4420"}
REFERRALS = [
    {"address": ELSEWHERE, "secure_channel": True, "subnqn": DISCOVERY_NQN},
    {"address": OVER_RDMA, "secure_channel": False, "subnqn": OTHER_NQN},
]
RETAIN_EVENT = 1 << 15
MAX_REFERRALS = 256


def refer(target, **changes):
    target.rpc("nvmf_discovery_add_referral", address=ELSEWHERE | changes)


@pytest.mark.sanitize
def test_referrals_are_in_the_log_and_are_saved(target, disk, attach, start_target, tmp_path):
    for referral in REFERRALS * 2:
        target.rpc("nvmf_discovery_add_referral", **referral)
    fields = ("subtype", "trtype", "adrfam", "traddr", "trsvcid", "subnqn", "treq", "sectype")
    _, *entries = attach(disk, nqn=DISCOVERY_NQN).discover()
    assert [tuple(getattr(entry, field) for field in fields) for entry in entries] == [
        (1, 3, 1, "127.0.0.2", "8009", DISCOVERY_NQN, 1, 2),
        (2, 1, 2, "::1", "4420", OTHER_NQN, 2, 1),
    ]
    calls = [c for c in target.rpc("framework_get_config", name="nvmf") if "refer" in c["method"]]
    path = tmp_path / "saved.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "nvmf", "config": calls}]}))
    assert start_target("-c", path).rpc("nvmf_discovery_get_referrals") == REFERRALS
    target.rpc("nvmf_discovery_remove_referral", address=ELSEWHERE)
    assert target.rpc("nvmf_discovery_get_referrals") == REFERRALS[1:]


def test_bad_referrals_and_too_many_are_refused(target):
    cases = {"wildcard": {"traddr": "0.0.0.0"}, "trsvcid": {"trsvcid": "0"}, "FC": {"trtype": "FC"}}
    for words, changes in cases.items():
        with pytest.raises(RpcError, match=words):
            refer(target, **changes)
    with pytest.raises(RpcError, match="no TCP referral"):
        target.rpc("nvmf_discovery_remove_referral", address=ELSEWHERE)
    for port in range(MAX_REFERRALS):
        refer(target, trsvcid=str(8009 + port))
    with pytest.raises(RpcError, match="another secure_channel"):
        target.rpc("nvmf_discovery_add_referral", **REFERRALS[0])
    with pytest.raises(RpcError, match="the most"):
        refer(target, trsvcid="1")


def test_an_event_is_masked_until_the_log_is_read_without_retaining_it(target, disk, attach):
    discovery = attach(disk, nqn=DISCOVERY_NQN)
    admin = discovery.admin

    def generation(retain):
        command = nvme.get_log(Log.DISCOVERY | RETAIN_EVENT * retain, 1024, nsid=0)
        return nvme.discovery_header(admin.run(command).data).genctr

    admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_DISCOVERY))
    first = generation(retain=False)
    refer(target)
    assert admin.run(nvme.async_event()).result >> 16 == Log.DISCOVERY
    request = admin.submit(nvme.async_event())
    assert generation(retain=True) == first + 1
    refer(target, trsvcid="8010")
    assert generation(retain=False) == first + 2 and request.status is None
    target.rpc("nvmf_discovery_remove_referral", address=ELSEWHERE)
    assert admin.wait(request).result >> 16 == Log.DISCOVERY


def test_nvmetcli_referrals_are_imported(start_target, tmp_path):
    own = Export(OTHER_NQN, "127.0.0.1", free_port(), "tcp").listen_address
    address = ELSEWHERE | {"trtype": "tcp", "adrfam": "ipv4", "treq": "required"}
    referrals = [
        {"name": "on", "enable": 1, "addr": address},
        {"name": "off", "enable": 0, "addr": {"traddr": ""}},
    ]
    port = {"addr": own | {"adrfam": "ipv4"}, "subsystems": [OTHER_NQN], "referrals": referrals}
    path = tmp_path / "nvmet.json"
    path.write_text(json.dumps({"subsystems": [{"nqn": OTHER_NQN}], "ports": [port]}))
    assert start_target("-c", path).rpc("nvmf_discovery_get_referrals") == REFERRALS[:1]
