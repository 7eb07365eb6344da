"""The discovery service, and listeners on IPv6 and wildcard addresses."""

import socket
from dataclasses import replace

import pytest

from harness import free_port, nvme
from harness.ipv6 import needs_ipv6
from harness.nvme import DISCOVERY_NQN, Cns, Feature, Log, Status
from harness.nvme_tcp import HOST_NQN, CommandError
from harness.nvmf import (
    OTHER_HOST,
    OTHER_NQN,
    add_ram_disk,
    allow_only,
    check_disconnected,
    check_io,
    check_refusals,
    listen,
    unlisten,
)

pytest_plugins = ["harness.nvmf_fixtures"]

NVM_SUBSYSTEM = 2
IPV4, IPV6 = 1, 2
DISCOVERY_CHANGED = Log.DISCOVERY << 16 | 0xF0 << 8 | 0x2


@pytest.fixture
def discovery(attach, disk):
    return attach(disk, nqn=DISCOVERY_NQN)


def listed(controller):
    entries = [entry for entry in controller.discover() if entry.subtype == NVM_SUBSYSTEM]
    return sorted((entry.subnqn, entry.traddr, int(entry.trsvcid)) for entry in entries)


def paths(*exports):
    return sorted((export.nqn, export.address, export.port) for export in exports)


def generation(controller):
    return nvme.discovery_header(controller.log(Log.DISCOVERY, 20, nsid=0)).genctr


def test_an_entry_has_all_that_a_host_needs_to_connect(disk, discovery):
    (entry,) = (entry for entry in discovery.discover() if entry.subtype == NVM_SUBSYSTEM)
    assert (entry.subnqn, entry.traddr, entry.trsvcid) == (disk.nqn, "127.0.0.1", str(disk.port))
    assert (entry.trtype, entry.adrfam, entry.sectype) == (3, IPV4, 0)
    assert (entry.cntlid, entry.asqsz) == (nvme.ANY_CONTROLLER, 128)
    assert entry.treq & 3 != 1, "no secure channel is required"
    assert entry.treq & 4, "SQ flow control can be turned off"


def test_a_discovery_controller_does_only_discovery(discovery):
    data = discovery.identify()
    assert (data.subnqn, data.cntrltype, data.cntlid) == (DISCOVERY_NQN, 2, discovery.cntlid)
    assert (data.nn, data.oncs, data.cmic & 8) == (0, 0, 0)
    assert data.oaes == nvme.EVENT_DISCOVERY
    assert data.lpa & 4 and data.sgls & 1 and data.kas and data.maxcmd
    no_log = {Status.INVALID_LOG_PAGE, Status.INVALID_FIELD}
    cases = {
        "namespace": (
            nvme.identify(Cns.NAMESPACE, 1),
            {Status.INVALID_FIELD, Status.INVALID_NAMESPACE},
        ),
        "SMART": (nvme.get_log(Log.SMART, 512), no_log),
        "queues": (nvme.set_feature(Feature.QUEUES, 0), Status.INVALID_FIELD),
        "past the end": (nvme.get_log(Log.DISCOVERY, 4, 1 << 20, nsid=0), Status.INVALID_FIELD),
    }
    check_refusals(discovery.admin, cases)
    with pytest.raises(CommandError) as raised:
        discovery.io_queue()
    assert raised.value.status == Status.CONNECT_INVALID_PARAMETERS
    discovery.admin.run(nvme.keep_alive())
    discovery.shut_down()


def test_a_long_log_reads_the_same_in_any_pieces(target, disk, discovery):
    others = [target.export(nqn=f"{OTHER_NQN}-{i}", port=disk.port) for i in range(140)]
    assert listed(discovery) == paths(disk, *others)
    header = nvme.discovery_header(discovery.log(Log.DISCOVERY, 1024, nsid=0))
    assert header.recfmt == 0
    size = 1024 * (1 + header.numrec)
    whole = discovery.log(Log.DISCOVERY, size + 4096, nsid=0)
    assert whole[size:] == bytes(4096)
    for step in (1020, 4096, 5000):
        pieces = [discovery.log(Log.DISCOVERY, step, at, nsid=0) for at in range(0, size, step)]
        assert b"".join(pieces)[:size] == whole[:size]


def test_every_port_lists_every_path(target, disk, attach):
    second = listen(target, replace(disk, port=free_port()))
    other = target.export(nqn=OTHER_NQN, port=disk.port)
    for port in (disk, second):
        controller = attach(port, nqn=DISCOVERY_NQN)
        assert listed(controller) == paths(disk, second, other)
    ports = {(entry.trsvcid, entry.portid) for entry in controller.discover()}
    assert len(ports) == len({portid for _, portid in ports}) == 2


def test_a_host_sees_only_what_it_may_use(target, disk, discovery, attach):
    private, closed = target.export(nqn=OTHER_NQN), target.export(nqn=OTHER_NQN + "b")
    allow_only(target, private, OTHER_HOST)
    allow_only(target, closed)
    assert listed(discovery) == paths(disk)
    assert listed(attach(closed, nqn=DISCOVERY_NQN, hostnqn=OTHER_HOST)) == paths(disk, private)


@pytest.mark.sanitize
def test_each_change_is_announced_and_counted(target, disk, discovery):
    other = target.export(nqn=OTHER_NQN)
    second, host = replace(disk, port=free_port()), {"nqn": OTHER_NQN, "host": HOST_NQN}
    changes = [
        (lambda: listen(target, second), [disk, other, second]),
        (lambda: unlisten(target, second), [disk, other]),
        (lambda: allow_only(target, other), [disk]),
        (lambda: target.rpc("nvmf_subsystem_add_host", **host), [disk, other]),
        (lambda: target.rpc("nvmf_subsystem_remove_host", **host), [disk]),
        (lambda: target.rpc("nvmf_subsystem_add_host", **host), [disk, other]),
        (lambda: target.rpc("nvmf_delete_subsystem", nqn=OTHER_NQN), [disk]),
    ]
    discovery.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_DISCOVERY))
    for change, expected in changes:
        before = generation(discovery)
        request = discovery.admin.submit(nvme.async_event())
        assert generation(discovery) == before and request.status is None
        change()
        assert discovery.admin.wait(request).result == DISCOVERY_CHANGED
        assert generation(discovery) > before
        assert listed(discovery) == paths(*expected)


def test_the_discovery_subsystem_may_have_a_port_of_its_own(target, disk, attach):
    own = listen(target, replace(disk, nqn=DISCOVERY_NQN, port=free_port()))
    assert listed(attach(own)) == paths(disk)
    with pytest.raises(CommandError):
        attach(own, nqn=disk.nqn)


def test_discovery_can_be_deleted_and_that_is_saved(target, disk, discovery, attach):
    target.rpc("nvmf_delete_subsystem", nqn=DISCOVERY_NQN)
    check_disconnected(discovery.admin)
    with pytest.raises(CommandError):
        attach(disk, nqn=DISCOVERY_NQN)
    assert [each["nqn"] for each in target.rpc("nvmf_get_subsystems")] == [disk.nqn]
    deletion = {"method": "nvmf_delete_subsystem", "params": {"nqn": DISCOVERY_NQN}}
    assert deletion in target.rpc("framework_get_config", name="nvmf")
    check_io(attach(disk).io_queue())


@needs_ipv6
def test_an_ipv6_listener_however_it_is_spelt(target, attach):
    export = target.export(add_ram_disk(target), address="0000:0000:0000:0000:0000:0000:0000:0001")
    check_io(attach(export).io_queue())
    discovery = attach(export, nqn=DISCOVERY_NQN)
    (entry,) = (entry for entry in discovery.discover() if entry.subtype == NVM_SUBSYSTEM)
    assert entry.adrfam == IPV6
    assert socket.inet_pton(socket.AF_INET6, entry.traddr) == bytes(15) + b"\1"
    assert unlisten(target, replace(export, address="::1"))


@pytest.mark.parametrize(
    ("wildcard", "addresses"),
    [("0.0.0.0", ["127.0.0.1", "127.0.0.9"]), pytest.param("::", ["::1"], marks=needs_ipv6)],
)
def test_a_wildcard_listener_reports_the_address_reached(target, attach, wildcard, addresses):
    export = target.export(add_ram_disk(target), address=wildcard)
    for address in addresses:
        reached = replace(export, address=address)
        assert listed(attach(reached, nqn=DISCOVERY_NQN)) == paths(reached)
        check_io(attach(reached).io_queue())


@needs_ipv6
def test_both_wildcards_share_a_port_and_none_is_listed_as_such(target, attach):
    four = target.export(add_ram_disk(target), address="0.0.0.0")
    listen(target, replace(four, address="::"))
    for address in ("127.0.0.1", "::1"):
        reached = replace(four, address=address)
        check_io(attach(reached).io_queue())
        assert listed(attach(reached, nqn=DISCOVERY_NQN)) == paths(reached)
