"""Linux's native multipath over one TCP and one RDMA path."""

import pytest

from harness import Export, ana, wait_until
from harness.fio import Pattern
from lab import soft_roce
from lab.fio import KernelFio
from lab.linux_host import HOST_NQN, TIMEOUT_S

NQN = "nqn.2016-06.io.spdk:shared"
BURST = 8
# What Linux says when a path goes away, and while it has none.
PATH_WARNINGS = (
    "starting error recovery",
    "no usable path - requeuing I/O",
    "failed to connect socket: -111",
    "Connect rejected: status 8 ",
    "Failed to get ANA log",
)


class Path:
    def __init__(self, linux, target, trtype, state):
        self._target = target
        self.export = Export(NQN, soft_roce.address(), 4420, trtype)
        self.listen(state)
        self.controller = linux.connect(self.export)

    def listen(self, state):
        ana.add_path(self._target, self.export, ana_state=state)

    def unlisten(self):
        address = self.export.listen_address
        self._target.rpc("nvmf_subsystem_remove_listener", nqn=NQN, listen_address=address)
        self.controller.wait_for_state("connecting")

    def set(self, state):
        ana.set_state(self._target, self.export, state)
        self.wait_for(state)

    def wait_for(self, state):
        shown = state.replace("_", "-")
        wait_until(lambda: self.controller.path_attribute("ana_state") == shown, TIMEOUT_S, state)

    def writes(self):
        return int(self.controller.path_attribute("stat").split()[4])


class Load:
    """Writes bursts and reads each back. No block is written twice until the disk is full."""

    def __init__(self, guest, disk):
        job = {"filename": f"/dev/{disk}", "rw": "write", "bs": "20k", "iodepth": BURST}
        job |= {"verify_backlog": BURST, "time_based": 1, "runtime": 3600}
        self._fio = KernelFio(guest, {"load": job}, **Pattern().options)

    def _wait_for_writes(self, path):
        goal = path.writes() + 2 * BURST
        wait_until(lambda: self._fio.is_running() and path.writes() >= goal, TIMEOUT_S, "writes")

    def check_moves(self, *, to, away_from):
        self._wait_for_writes(to)
        before = away_from.writes()
        self._wait_for_writes(to)
        assert away_from.writes() == before

    def finish(self):
        (result,) = self._fio.interrupt()
        assert result["read"]["total_ios"] >= result["write"]["total_ios"] - 2 * BURST > 0


@pytest.fixture
def file(guest):
    guest.run("truncate --size 256M /run/multipath")
    yield {"name": "File", "filename": "/run/multipath", "block_size": 512}
    guest.run("rm /run/multipath")


@pytest.mark.sanitize
def test_fio_verifies_while_states_flip_and_listeners_come_and_go(guest, file, linux, target):
    ana.create(target, NQN, target.rpc("bdev_aio_create", **file))
    tcp = Path(linux, target, "TCP", "optimized")
    rdma = Path(linux, target, "RDMA", "non_optimized")
    disk = tcp.controller.disk()
    assert rdma.controller.disk() == disk
    load = Load(guest, disk)
    load.check_moves(to=tcp, away_from=rdma)

    guest.expect_warnings(*PATH_WARNINGS)
    for old, new in (tcp, rdma), (rdma, tcp):
        old.set("inaccessible")
        load.check_moves(to=new, away_from=old)
        new.set("inaccessible")
        old.set("non_optimized")
        load.check_moves(to=old, away_from=new)
        new.set("optimized")
        load.check_moves(to=new, away_from=old)

        new.unlisten()
        load.check_moves(to=old, away_from=new)
        new.listen("optimized")
        new.controller.wait_for_state("live")
        load.check_moves(to=new, away_from=old)
    load.finish()


def test_a_second_process_takes_the_disk_over(guest, file, linux, start_target):
    def serve(trtype, state, lowest):
        target = start_target()
        namespace = {"bdev_name": target.rpc("bdev_aio_create", **file), "no_auto_visible": True}
        ana.create(target, NQN, namespace, min_cntlid=lowest, max_cntlid=lowest + 99)
        path = Path(linux, target, trtype, state)
        assert path.controller.disks() == {}
        target.rpc("nvmf_ns_add_host", nqn=NQN, nsid=1, host=HOST_NQN)
        return path, path.controller.disk()

    active, disk = serve("TCP", "optimized", 1)
    standby, same_disk = serve("RDMA", "inaccessible", 101)
    assert same_disk == disk
    load = Load(guest, disk)
    load.check_moves(to=active, away_from=standby)
    guest.expect_warnings(*PATH_WARNINGS)
    active.set("inaccessible")
    standby.set("optimized")
    load.check_moves(to=standby, away_from=active)
    load.finish()
