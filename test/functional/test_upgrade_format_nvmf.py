"""
The names in NVMe-oF's part of the hand-over, which every later release has to keep.

A reader takes a missing number for zero, so a renamed field would lose state without a word, and
only between two releases. Add new fields to handover_v1_nvmf.txt, and never remove one.
"""

import os
from dataclasses import replace
from pathlib import Path

from harness import Export, ana, dhchap, free_port, nvme, reservations, wait_until
from harness.handover import Kind, Successor
from harness.nvme import DISCOVERY_NQN, Feature, Property
from harness.nvme_pdu import BOTH_DIGESTS
from harness.nvme_tcp import HOST_NQN
from harness.nvmf import KIB, MIB, OTHER_NQN, add_namespace, add_ram_disk, check_io, listen, post

pytest_plugins = ["harness.nvmf_fixtures"]

RECORDED = Path(__file__).with_name("handover_v1_nvmf.txt")
# Their texts are part of the format too.
CHOICES = ("stage", "pending_events", "masked_events")


def fields(value, path):
    """Each as its path and its type. A list's entries share its path."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield from fields(member, f"{path}.{name}")
    elif isinstance(value, list):
        for entry in value:
            yield from fields(entry, path)
    else:
        yield f"{path} {value if path.endswith(CHOICES) else type(value).__name__}"


def change_controllers(target, attach, directory):
    export = Export(OTHER_NQN, "127.0.0.1", free_port())
    ana.create(target, export.nqn, add_ram_disk(target, "First"))
    ana.add_path(target, export)
    holder, victim = (reservations.Host(attach, export, name) for name in ("holder", "victim"))
    discovery = attach(export, nqn=DISCOVERY_NQN)
    discovery.admin.run(nvme.set_feature(Feature.EVENTS, nvme.EVENT_DISCOVERY))
    listen(target, replace(export, port=free_port()))
    settings = [
        (Feature.ARBITRATION, 3),
        (Feature.ERROR_RECOVERY, 1),
        (Feature.WRITE_ATOMICITY, 1),
        (Feature.EVENTS, 0x902),
        (Feature.TEMPERATURE, 1 << 20 | 300),
    ]
    holder.admin.run_all([nvme.set_feature(*setting) for setting in settings])
    holder.admin.run(nvme.set_feature(reservations.MASK_FEATURE, 0x4, nsid=1))
    holder.admin.run(nvme.async_event())
    with holder.controller.io_queue() as closed:
        check_io(closed)
    check_io(holder.queue)
    victim.run(reservations.register(2))
    kind = reservations.WRITE_EXCLUSIVE
    holder.run(reservations.register(1), reservations.acquire(1, kind))
    holder.run(reservations.preempt(1, 2, kind))
    add_namespace(target, export, add_ram_disk(target, "Kept"), ptpl_file=directory / "kept")
    holder.admin.run(nvme.set_feature(reservations.PERSIST_FEATURE, 1, nsid=2))
    ana.set_state(target, export, "non_optimized")
    attach(export, enable=False).admin.run(nvme.property_set(Property.CC, nvme.CC_ENABLE | 1 << 7))


def authenticate(target, attach, directory):
    export, key = target.export(nqn=f"{OTHER_NQN}-keys"), dhchap.Key(1)
    keys = dhchap.key_params(target, directory, key)
    target.rpc("nvmf_subsystem_add_host", nqn=export.nqn, host=HOST_NQN, **keys)
    proven, _ = (attach(export, enable=False) for _ in range(2))
    dhchap.Host(HOST_NQN, export.nqn, key, hash_id=2, group=1).run(proven.admin)


def leave_commands_under_way(target, attach, export):
    controller = attach(export, digests=BOTH_DIGESTS, hpda=7)
    post(controller)
    solicited, refused, cut, fused = (controller.io_queue() for _ in range(4))
    request = solicited.wait_r2t(solicited.submit(nvme.write(0, os.urandom(64 * KIB)), held=True))
    solicited.send(solicited.data_pdu(request, 0, KIB))
    solicited.send(solicited.data_pdu(request, KIB, KIB)[:500])
    refused.send(refused.capsule(refused.prepare(nvme.write(1 << 40, bytes(512))))[:500])
    damaged = bytearray(cut.capsule(cut.prepare(nvme.write(0, bytes(512)))))
    damaged[100] ^= 1
    cut.send(damaged + damaged[:20])
    halves = nvme.compare_and_write(0, bytes(512), bytes(512))
    fused.submit(replace(halves[0], in_capsule=False), held=True)
    fused.submit_all([halves[1], halves[0]])
    controller.io_queue(receive_buffer=4096).submit_all([nvme.read(0, 120 * KIB)] * 100)
    add_namespace(target, export, add_ram_disk(target, "Slow"))
    target.rpc("bdev_set_qos_limit", name="Slow", rw_mbytes_per_sec=1)
    sources = [(8, 8), *[(16384, 4 * MIB // 512)] * 3]
    controller.io_queue().submit(nvme.copy(0, sources, nsid=2))


def test_every_field_of_version_1_is_still_sent(target, attach, disk, tmp_path):
    change_controllers(target, attach, tmp_path)
    authenticate(target, attach, tmp_path)
    leave_commands_under_way(target, attach, disk)
    missing = set(RECORDED.read_text().splitlines())

    def look():
        with Successor(target) as successor:
            successor.expect(Kind.OFFER)
            successor.send(Kind.READY)
            state = successor.expect(Kind.STATE).content["parts"]["nvmf"]
        target.wait_ready()
        missing.difference_update(fields(state, "nvmf"))
        return not missing

    wait_until(look, what=missing)
