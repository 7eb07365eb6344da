"""
The hand-over is a format: a later release reads what this one sends. Many of its names come from
C members and from messages, so a harmless-looking rename would change it. A line may be added to
handover_v1.txt only for something that a successor can do without, and none may be removed.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

from harness import free_port, host, iscsi
from harness.handover import Kind, Successor
from harness.nvme import DISCOVERY_NQN
from harness.nvmf import add_disk, add_namespace, add_ram_disk, check_io, listen
from harness.virtio_blk import VirtioBlk
from test_host_discovery import start
from test_scsi_reservations import KEY, REGISTER, change

pytest_plugins = ["harness.nvmf_fixtures"]

SAMPLE = Path(__file__).with_name("handover_v1.txt")
# test_upgrade_format_nvmf.py pins this part.
NVMF_PART = "state/parts/nvmf/"


def outline(value, path):
    """A line for each leaf, with its type."""
    if isinstance(value, dict):
        return {line for key, each in value.items() for line in outline(each, f"{path}/{key}")}
    if isinstance(value, list):
        return {line for each in value for line in outline(each, f"{path}[]")}
    return {f"{path}: {type(value).__name__}"}


def test_names_and_types_stay(start_target, target, disk, attach, closing, tmp_path):
    old = start_target("-S", Path(target.socket_path).parent, "--state", tmp_path / "state")
    start(old, listen(target, replace(disk, nqn=DISCOVERY_NQN, port=free_port())))
    host.wait_for_bdevs(old, "Found0n1")
    old.rpc("bdev_error_create", base_name=add_disk(old, "aio", tmp_path))
    old.rpc("bdev_enable_histogram", name="EE_Disk0", enable=True)
    export = old.export("EE_Disk0")
    add_namespace(old, export, "Found0n1", ptpl_file=tmp_path / "keys")
    check_io(attach(export).io_queue())
    session = closing(iscsi.Initiator(iscsi.export(old, add_ram_disk(old))).login())
    session.ready()
    change(session, REGISTER, 0, KEY)
    old.rpc("vhost_create_blk_controller", ctrlr="disk", dev_name=add_ram_disk(old, "Guest"))
    closing(VirtioBlk(Path(target.socket_path).with_name("disk"))).flush()

    with Successor(old) as successor:
        offer = successor.expect(Kind.OFFER).content
        successor.send(Kind.READY)
        state = successor.expect(Kind.STATE).content
    lines = outline(offer, "offer") | outline(state, "state")
    lines = {json.dumps(line)[1:-1].replace(str(tmp_path), "DIR") for line in lines}
    lines = {re.sub(r"(127\.0\.0\.1(:|\\n))\d+", r"\1PORT", line) for line in lines}
    sent = sorted(line for line in lines if not line.startswith(NVMF_PART))
    assert sent == SAMPLE.read_text().splitlines()
