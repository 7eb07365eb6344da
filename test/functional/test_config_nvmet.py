"""nvmetcli's JSON as a configuration file."""

import json
import os
import uuid

import pytest

from config_files import NQN, disks, line_of, refusal, saved, write
from harness import Export, ana, free_port, nvme
from harness.nvme_tcp import CommandError, Controller
from harness.nvmf import MIB, OTHER_HOST, OTHER_NQN

UUIDS = {nsid: f"0a1b2c3d-0000-4000-8000-{nsid:012x}" for nsid in (1, 5, 2000)}
NGUID = "ef90689c-6c46-d44c-89c1-4067801309a8"


def kernel_file(directory):
    """Has every attribute that nvmetcli saves, most of them at the kernel's default."""

    def namespace(nsid, enable=1, nguid=None):
        path = directory / f"disk{nsid}"
        if enable:
            path.write_bytes(os.urandom(MIB))
        device = {"nguid": nguid or str(uuid.UUID(int=0)), "path": str(path), "uuid": UUIDS[nsid]}
        groups = {"ana": {"grpid": "1"}, "device": device, "resv": {"enable": str(nsid % 2)}}
        return groups | {"ana_grpid": 1, "enable": enable, "nsid": nsid}

    def port(portid, *subsystems):
        address = {"adrfam": "ipv4", "traddr": "127.0.0.1", "trsvcid": str(free_port())}
        return {
            "addr": address | {"treq": "not specified", "trtype": "tcp", "tsas": "none"},
            "ana_groups": [{"ana": {"state": "optimized"}, "grpid": 1}],
            "param": {"inline_data_size": "16384", "max_queue_size": "32", "pi_enable": "0"},
            "portid": portid,
            "referrals": [{"addr": address, "enable": 0, "name": "elsewhere"}],
            "subsystems": list(subsystems),
        }

    attr = {"allow_any_host": "0", "cntlid_max": "200", "cntlid_min": "100", "firmware": "6.12.0"}
    attr |= {"ieee_oui": "0x000000", "model": "Old model", "pi_enable": "0", "qid_max": "128"}
    timeouts = {"admin_timeout": 0, "io_timeout": 0}
    first = {
        "allowed_hosts": [OTHER_HOST],
        "attr": attr | {"serial": "5c8a0e6f1b2d3c4e9f70", "version": "1.3"},
        "namespaces": [namespace(2000), namespace(1, enable=0), namespace(5, nguid=NGUID)],
        "nqn": NQN,
        "passthru": [{"clear_ids": 0, "device": {"path": "(null)"}, "enable": 0.0} | timeouts],
    }
    return {
        "hosts": [{"nqn": OTHER_HOST}],
        "ports": [port(1, NQN, OTHER_NQN), port(2, OTHER_NQN), port(3)],
        "subsystems": [first, {"nqn": OTHER_NQN, "attr": {"allow_any_host": 1}}],
    }


@pytest.mark.sanitize
def test_hosts_find_what_the_kernel_served(start_target, tmp_path):
    config = kernel_file(tmp_path)
    text = json.dumps(config, indent=2)
    target = start_target("-c", write(tmp_path, text))
    first, second, unused = (
        Export(NQN, "127.0.0.1", int(port["addr"]["trsvcid"]), "TCP") for port in config["ports"]
    )
    block = min(os.statvfs(tmp_path).f_bsize, 4096)
    assert disks(target) == dict.fromkeys(["Nvmet0n5", "Nvmet0n2000"], (MIB // block, block))
    with Controller(first, hostnqn=OTHER_HOST) as controller:
        identity = controller.identify()
        assert (identity.sn, identity.mn.rstrip()) == (b"5c8a0e6f1b2d3c4e9f70", b"Old model")
        assert controller.cntlid == 100
        assert controller.namespaces() == [5, 2000]
        queue = controller.io_queue()
        for nsid, nguid in (5, NGUID), (2000, UUIDS[2000]):
            reply = controller.admin.run(nvme.identify(nvme.Cns(3), nsid))
            ids = nvme.namespace_descriptors(reply.data)
            assert (ids[2], ids[3]) == (uuid.UUID(nguid).bytes, uuid.UUID(UUIDS[nsid]).bytes)
            data = queue.run(nvme.read(1, block, nsid=nsid, block_size=block)).data
            assert data == (tmp_path / f"disk{nsid}").read_bytes()[block : 2 * block]
    with Controller(second, nqn=OTHER_NQN) as controller:
        assert controller.identify().mn.rstrip() == b"Linux"
    with pytest.raises(CommandError):
        Controller(first)
    with pytest.raises(CommandError):
        Controller(second, hostnqn=OTHER_HOST)
    with pytest.raises(ConnectionRefusedError):
        Controller(unused)
    assert f"line {line_of(text, 'max_queue_size')}: ignoring param.max_queue_size" in target.log()
    assert "leaving out a namespace that is disabled" in target.log()

    converted = saved(target)
    assert target.stop() == 0
    assert saved(start_target("-c", write(tmp_path, json.dumps(converted)))) == converted


def test_ana_groups_keep_their_states(start_target, tmp_path):
    config = kernel_file(tmp_path)
    config["subsystems"][0]["namespaces"][0] |= {"ana": {"grpid": "7"}, "ana_grpid": 7.0}
    first, second, _ = config["ports"]
    first["ana_groups"] = [
        {"ana": {"state": "inaccessible"}, "grpid": 1},
        {"ana": {"state": "non-optimized"}, "grpid": 7},
    ]
    second["subsystems"].append(NQN)
    start_target("-c", write(tmp_path, json.dumps(config)))
    for port, states in (
        (first, (ana.INACCESSIBLE, ana.NON_OPTIMIZED)),
        (second, (ana.OPTIMIZED, ana.INACCESSIBLE)),
    ):
        export = Export(NQN, "127.0.0.1", int(port["addr"]["trsvcid"]))
        with Controller(export, hostnqn=OTHER_HOST) as controller:
            assert ana.read_log(controller).groups == {1: (states[0], [5]), 7: (states[1], [2000])}


def test_an_empty_kernel_target(start_target, tmp_path):
    target = start_target("-c", write(tmp_path, '{"hosts": [], "ports": [], "subsystems": []}'))
    assert disks(target) == {}


NS = "subsystems/0/namespaces/0"
REFUSED = [
    ("ports/0/addr/trtype", "fc", "addr.trtype asks for a transport"),
    ("ports/1/addr/trtype", "tcp ", 'correct the value "tcp "'),
    ("ports/0/addr/adrfam", "ib", "addr.adrfam asks for"),
    ("ports/0/addr/treq", "required", "addr.treq asks for TLS"),
    ("ports/1/addr/treq", "not specifed", 'correct the value "not specifed"'),
    ("ports/0/addr/tsas", "tls1.3", "addr.tsas asks for TLS"),
    ("ports/0/addr/trsvcid", "44 20", "addr.trsvcid must be a whole number"),
    ("ports/0/param/pi_enable", "1", "param.pi_enable asks for protection"),
    ("ports/0/ana_groups/0/ana/state", "change", "ana.state asks for"),
    ("ports/0/ana_groups/0/grpid", 0, "grpid must be from 1 to 128"),
    ("ports/0/subsystems/0", "nqn.2016-06.io.spdk:gone", "not the nqn of any subsystem"),
    ("ports/1", 7, "expected an object"),
    ("hosts/0/dhchap", {"key": "DHHC-1:00:secret:"}, "dhchap.key asks for authentication"),
    ("hosts/0/dhchap", {"ctrl_key": 10**20}, "dhchap.ctrl_key asks for authentication"),
    ("subsystems/0/attr/serial", 12345678901234567890, "attr.serial must be a string"),
    ("subsystems/0/attr/pi_enable", True, "attr.pi_enable asks for protection"),
    ("subsystems/0/attr/allow_any_host", "maybe", "must be 0 or 1"),
    ("subsystems/0/attr/allow_any_host", "1", "must be 0 where there are allowed_hosts"),
    ("subsystems/0/attr/novelty", "1", 'unknown attribute "attr.novelty"'),
    ("subsystems/0/attr", [], "attr must be an object"),
    ("subsystems/0/passthru/0/enable", 1, "passing a whole controller"),
    ("subsystems/0/allowed_hosts", "all", "must be an array"),
    ("subsystems/0/allowed_hosts/0", "lap\ttop", "it has control characters"),
    ("subsystems/1/nqn", NQN, "the same nqn"),
    (f"{NS}/ana_grpid", 129, "ana_grpid must be from 1 to 128"),
    (f"{NS}/enabled", 1, 'unknown attribute "enabled"'),
    (f"{NS}/nsid", 0, "nsid must be 1 or more"),
    (f"{NS}/nsid", 1.5, "nsid must be a whole number"),
    (f"{NS}/device/uuid", "1234", "device.uuid must be"),
    (f"{NS}/device/nguid", NGUID + "00", "device.nguid must be"),
    (f"{NS}/device/path", "missing.img", "No such file"),
]


@pytest.mark.parametrize(("place", "value", "reason"), REFUSED, ids=[each[0] for each in REFUSED])
def test_refusals_name_the_attribute_and_its_line(tmp_path, place, value, reason):
    parent = config = kernel_file(tmp_path)
    *steps, last = (int(step) if step.isdigit() else step for step in place.split("/"))
    for step in steps:
        parent = parent[step]
    parent[last] = "@"
    text = json.dumps(config, indent=2)
    message = refusal(tmp_path, write(tmp_path, text.replace('"@"', json.dumps(value))))
    last_line = next(line for line in message.splitlines() if reason in line)
    assert f"line {line_of(text, '@')}" in last_line
    assert "secret" not in message
