"""I/O commands, and the ways in which their data can travel."""

import os
import random
from dataclasses import replace

import pytest

from harness import nvme
from harness.nvme import Cns, Log, Status
from harness.nvme_pdu import BOTH_DIGESTS, DATA_DIGEST
from harness.nvmf import (
    DISK_BLOCKS,
    KIB,
    MIB,
    NO_NAMESPACE,
    OTHER_HOST,
    OTHER_NQN,
    add_disk,
    add_ram_disk,
    check_io,
    check_refusals,
)

pytest_plugins = ["harness.nvmf_fixtures"]

# A RAM disk completes inline and lends its blocks; the others do neither.
every_back_end = pytest.mark.parametrize("kind", ["malloc", "aio", "uring"])
both_paths = pytest.mark.parametrize("kind", ["malloc", "aio"])
with_and_without_digests = pytest.mark.parametrize("digests", [0, BOTH_DIGESTS])


@pytest.fixture
def export(target, kind, tmp_path):
    return target.export(add_disk(target, kind, tmp_path))


def contents(queue, size):
    reads = [nvme.read(at // 512, min(MIB, size - at)) for at in range(0, size, MIB)]
    return b"".join(request.data for request in queue.run_all(reads))


@every_back_end
def test_every_size_is_written_where_it_belongs(export, attach, kind, tmp_path):
    queue = attach(export).io_queue()
    model = bytearray(2 * MIB)
    sizes = [MIB, MIB - 512, *(k * KIB + d for k in (128, 64, 16, 4) for d in (512, 0, -512)), 512]
    for lba, size in enumerate(sizes, start=1):
        model[lba * 512 : lba * 512 + size] = check_io(queue, size, lba)
    assert contents(queue, len(model)) == model
    check_io(queue, 512, DISK_BLOCKS - 1)
    if kind != "malloc":
        assert (tmp_path / "Disk0").read_bytes()[: len(model)] == model


def test_namespaces_are_apart_and_have_their_own_block_size(target, attach):
    disks = [add_ram_disk(target, f"Malloc{size}", size) for size in (512, 4096)]
    queue = attach(target.export(*disks)).io_queue()
    small, large = os.urandom(8 * KIB), os.urandom(8 * KIB)
    queue.run_all([nvme.write(3, small), nvme.write(3, large, nsid=2, block_size=4096)])
    assert queue.run(nvme.read(3, 8 * KIB)).data == small
    assert queue.run(nvme.read(4, 4 * KIB, nsid=2, block_size=4096)).data == large[4 * KIB :]


def test_block_addresses_have_64_bits(target, attach, tmp_path):
    (tmp_path / "sparse").touch()
    os.truncate(tmp_path / "sparse", (2**32 + 8) * 512)
    target.rpc("bdev_aio_create", name="Big", filename=str(tmp_path / "sparse"), block_size=512)
    controller = attach(target.export("Big"))
    assert controller.namespace().nsze == 2**32 + 8
    queue = controller.io_queue()
    check_io(queue, 4 * KIB, 2**32)
    assert contents(queue, 4 * KIB) == bytes(4 * KIB)


@with_and_without_digests
def test_one_r2t_may_be_answered_in_many_pdus(disk, attach, digests):
    queue = attach(disk, digests=digests).io_queue()
    for size, pdu_size in ((512, 4), (4 * KIB, 1020), (MIB, 4 * KIB), (MIB, 65540), (MIB, None)):
        data = os.urandom(size)
        request = queue.wait_r2t(queue.submit(nvme.write(1, data, in_capsule=False), held=True))
        assert request.r2t[1:] == (0, size)
        queue.wait(queue.release(request, pdu_size))
        assert (request.status, request.r2t_count) == (Status.SUCCESS, 1)
        assert queue.run(nvme.read(1, size)).data == data


@both_paths
def test_the_data_of_several_writes_may_interleave(export, attach):
    queue = attach(export, digests=BOTH_DIGESTS).io_queue()
    data = [os.urandom(32 * KIB) for _ in range(4)]
    writes = queue.submit_all([nvme.write(64 * i, data[i]) for i in range(4)], held=True)
    for request in writes:
        queue.wait_r2t(request)
    for offset in range(0, 32 * KIB, 8 * KIB):
        check_io(queue, lba=1000)
        queue.send(b"".join(queue.data_pdu(request, offset, 8 * KIB) for request in writes[::-1]))
    assert {queue.wait(request).status for request in writes} == {Status.SUCCESS}
    assert contents(queue, 128 * KIB) == b"".join(data)


def test_data_may_be_padded_and_start_at_an_offset_in_the_capsule(disk, attach):
    queue = attach(disk, digests=BOTH_DIGESTS).io_queue()
    data = os.urandom(1024)
    padded = queue.prepare(nvme.write(0, data))
    queue.send(queue.capsule(padded, padding=52))
    assert queue.wait(padded).status == Status.SUCCESS
    assert contents(queue, 1024) == data

    shifted = replace(nvme.write(0, data[:512]), data=data, sgl=(512, 512, nvme.SGL_IN_CAPSULE))
    if queue.execute(shifted).status == Status.SUCCESS:
        assert contents(queue, 512) == data[512:]
    else:
        assert contents(queue, 1024) == data


def test_without_in_capsule_data_only_io_commands_need_an_r2t(target, attach):
    controller = attach(target.export(add_ram_disk(target), in_capsule_data_size=0))
    assert controller.identify().ioccsz == 4
    queue = controller.io_queue()
    check_io(queue, 512)
    large = nvme.Command(0xC1, data=bytes(8 * KIB))
    assert controller.admin.execute(large).status == Status.INVALID_OPCODE


@pytest.mark.sanitize
@both_paths
@with_and_without_digests
def test_the_stream_may_be_cut_anywhere(export, attach, digests):
    controller = attach(export, digests=digests)
    queue, rng = controller.io_queue(), random.Random(digests)
    send_whole = queue.send

    def send_in_pieces(data):
        while data:
            size = rng.choice((1, 2, 3, 7, 23, 71, rng.randrange(1, 600), rng.randrange(1, 9000)))
            send_whole(data[:size])
            data = data[size:]
            # One reactor serves both queues, so by now it has taken that piece by itself.
            controller.admin.run(nvme.keep_alive())

    queue.send = send_in_pieces
    for _ in range(6):
        data = [rng.randbytes(rng.choice((512, 512, 4 * KIB, 16 * KIB))) for _ in range(8)]
        writes = [nvme.write(32 * i, data[i], in_capsule=rng.random() < 0.6) for i in range(8)]
        refused = queue.submit(nvme.write(DISK_BLOCKS, rng.randbytes(1024)))
        queue.run_all(writes)
        assert queue.wait(refused).status == Status.LBA_OUT_OF_RANGE
        reads = queue.run_all([nvme.read(32 * i, len(data[i])) for i in range(8)])
        assert [request.data for request in reads] == data


@pytest.mark.sanitize
@every_back_end
@pytest.mark.parametrize(("digests", "flow_control"), [(0, False), (BOTH_DIGESTS, True)])
def test_a_full_queue_of_mixed_commands(export, attach, digests, flow_control):
    queue = attach(export, digests=digests, flow_control=flow_control).io_queue(depth=127)
    rng, slot = random.Random(1), 128 * KIB
    model = [bytes(slot)] * 127
    for _ in range(4):
        commands, expected = [], []
        for index, old in enumerate(model):
            size = rng.choice((512, 4 * KIB, 4 * KIB, 16 * KIB, 20 * KIB, slot))
            if rng.random() < 0.5:
                data = os.urandom(size)
                model[index] = data + old[size:]
                commands.append(nvme.write(index * slot // 512, data))
            else:
                commands.append(nvme.read(index * slot // 512, size))
            expected.append(old[: commands[-1].length])
        assert [request.data for request in queue.run_all(commands)] == expected
    assert contents(queue, 127 * slot) == b"".join(model)


@pytest.mark.sanitize
def test_a_slow_reader_gets_the_blocks_as_they_were_or_are_but_never_torn(disk, attach):
    controller = attach(disk)
    slow, writer = controller.io_queue(receive_buffer=16 * KIB), controller.io_queue()
    writer.run(nvme.write(0, b"\1" * (64 * KIB)))
    reads = slow.submit_all([nvme.read(0, 64 * KIB)] * 127)
    for value, request in enumerate(reads, start=2):
        writer.run(nvme.write(0, bytes([value]) * (64 * KIB)))
        data = slow.wait(request).data
        for at in range(0, 64 * KIB, 512):
            assert data[at] and data[at : at + 512] == data[at : at + 1] * 512


def test_success_is_folded_into_data_only_without_flow_control(disk, attach):
    for flow_control in (True, False):
        queue = attach(disk, flow_control=flow_control).io_queue()
        assert queue.flow_control == flow_control
        for size in (512, MIB):
            assert queue.run(nvme.read(0, size)).folded != flow_control


def test_folding_can_be_turned_off(target, attach):
    export = target.export(add_ram_disk(target), c2h_success=False)
    assert not attach(export, flow_control=False).io_queue().run(nvme.read(0, 512)).folded


def test_the_head_pointer_wraps_and_any_command_identifier_will_do(controller):
    queue = controller.io_queue(depth=2)
    for cid in (0, 0xFFFE, 0x8000, 0, 3, 0x0103, 0xF003):
        data = os.urandom(20 * KIB)
        assert queue.wait(queue.submit(nvme.write(0, data), cid=cid)).status == Status.SUCCESS
        assert queue.wait(queue.submit(nvme.read(0, len(data)), cid=cid)).data == data


@every_back_end
def test_flush_and_fua(export, attach):
    controller = attach(export)
    queue, data = controller.io_queue(), os.urandom(64 * KIB)
    queue.run_all([nvme.write(0, data[:512], fua=True), nvme.write(1, data[512:], fua=True)])
    queue.run(nvme.flush())
    assert queue.run(nvme.read(0, len(data), fua=True)).data == data
    flushes_all = controller.identify().vwc >> 1 & 3 == 3
    expected = Status.SUCCESS if flushes_all else Status.INVALID_NAMESPACE
    assert queue.execute(nvme.flush(nvme.ALL_NAMESPACES)).status == expected


@every_back_end
def test_write_zeroes_clears_its_range_and_no_more(export, attach):
    queue = attach(export).io_queue()
    model = bytearray(b"".join(check_io(queue, MIB, lba) for lba in (0, 2048, 4096)))
    for lba, blocks, options in (
        (1, 1, {}),
        (7, 10, {"deallocate": True}),
        (64, 64, {"fua": True}),
        (1001, 4099, {"deallocate": True, "fua": True}),
    ):
        queue.run(nvme.write_zeroes(lba, blocks, **options))
        model[lba * 512 : (lba + blocks) * 512] = bytes(blocks * 512)
    assert contents(queue, len(model)) == model
    queue.run(nvme.write_zeroes(0, DISK_BLOCKS))
    assert contents(queue, len(model)) == bytes(len(model))


@pytest.mark.sanitize
@every_back_end
def test_deallocate_touches_only_its_ranges(export, attach):
    controller = attach(export)
    queue = controller.io_queue()
    reads_zeros = controller.namespace().dlfeat & 7 == 1
    many = [(8 * i, 1 + i % 7) for i in range(255)]
    for ranges, in_capsule in (
        ([(3, 21)], True),
        ([(900, 8), (5, 0), (1, 1)], False),
        (many, True),
    ):
        model = bytearray(check_io(queue, MIB))
        queue.run(nvme.dataset_management(ranges, in_capsule=in_capsule))
        after = contents(queue, MIB)
        for lba, blocks in ranges:
            span = slice(lba * 512, (lba + blocks) * 512)
            model[span] = bytes(blocks * 512) if reads_zeros else after[span]
        assert after == model


def test_deallocate_reaches_the_back_end_and_hints_do_not(target, controller, queue):
    data = check_io(queue)
    queue.run(nvme.dataset_management([(0, 8)], attributes=0b011))
    assert contents(queue, len(data)) == data
    queue.run(nvme.dataset_management([(0, 8), (16, 8)]))
    assert target.rpc("bdev_get_iostat")["bdevs"][0]["bytes_unmapped"] == 16 * 512
    assert controller.namespace().dlfeat & 7 == 1


def bad_commands():
    block, large, last = os.urandom(512), os.urandom(64 * KIB), DISK_BLOCKS - 1
    write, read = nvme.write(0, block), nvme.read(0, 512)
    discard = nvme.dataset_management([(0, 1), (1, 1)])
    bad_sgl = {Status.SGL_TYPE_INVALID, Status.SGL_LENGTH_INVALID, Status.INVALID_FIELD}
    bad_offset = {Status.SGL_OFFSET_INVALID, Status.SGL_LENGTH_INVALID}
    groups = {
        Status.INVALID_OPCODE: {
            "unknown opcode": nvme.Command(0x7C, 1),
            "unknown opcode with data": nvme.Command(0x7D, 1, data=large[: 16 * KIB]),
            "unknown opcode offering data": nvme.Command(0x7D, 1, data=large),
            "unknown opcode wanting data": nvme.Command(0x7E, 1, length=512),
        },
        Status.INVALID_NAMESPACE: {
            "namespace 0": replace(write, nsid=0),
            "namespace above NN": replace(read, nsid=1025),
            "flush of namespace 0": nvme.flush(0),
        },
        Status.LBA_OUT_OF_RANGE: {
            "read past the end": nvme.read(DISK_BLOCKS, 512),
            "read over the end": nvme.read(last, 1024),
            "read that wraps": nvme.read(2**64 - 1, 1024),
            "write whose byte offset wraps": nvme.write(2**55, block),
            "write over the end": nvme.write(last, block * 2),
            "large write over the end": nvme.write(last, large),
            "zeroes over the end": nvme.write_zeroes(last, 2),
            "zeroes that wrap": nvme.write_zeroes(2**64 - 1, 2),
            "deallocate over the end": nvme.dataset_management([(last, 2)]),
            "deallocate that wraps": nvme.dataset_management([(2**64 - 1, 2)]),
            "a bad range after a good one": nvme.dataset_management([(0, 1), (DISK_BLOCKS, 1)]),
        },
        Status.INVALID_FIELD: {
            "read above MDTS": nvme.read(0, MIB + 512),
            "write above MDTS": nvme.write(0, bytes(MIB + 512)),
            "fused": replace(write, flags=0x41),
            "PRPs": replace(write, flags=0x00),
        },
        Status.SGL_LENGTH_INVALID: {
            "read into too little": replace(nvme.read(0, 1024), length=512),
            "read into too much": replace(read, length=1024),
            "read into nothing": replace(read, length=0),
            "write of too little": replace(nvme.write(0, block * 2), data=block),
            "write of too much": replace(write, data=block * 2),
            "large write of too little": replace(nvme.write(0, large * 2), data=large),
            "too few ranges": replace(discard, data=discard.data[:16]),
        },
        Status.SGL_TYPE_INVALID: {
            "keyed SGL": replace(read, sgl=(0, 512, 0x40)),
            "SGL segment": replace(write, sgl=(0, 512, 0x21)),
        },
    }
    cases = {name: (cmd, status) for status, group in groups.items() for name, cmd in group.items()}
    return cases | {
        "inactive namespace": (replace(write, nsid=2), NO_NAMESPACE),
        "all namespaces": (replace(write, nsid=nvme.ALL_NAMESPACES), NO_NAMESPACE),
        "less in the capsule": (replace(write, data=block[:256], sgl=(0, 512, 0x01)), bad_offset),
        "nothing in the capsule": (replace(write, data=b"", sgl=(0, 512, 0x01)), bad_offset),
        "offset past the capsule": (replace(write, sgl=(4, 512, 0x01)), bad_offset),
        "offset that wraps": (replace(write, sgl=(2**64 - 256, 512, 0x01)), bad_offset),
        "read into the capsule": (replace(read, data=block), bad_sgl),
        "data in the capsule and by R2T": (replace(write, sgl=(0, 512, 0x5A)), bad_sgl),
        "read of 4 GiB": (replace(read, length=2**32 - 1), bad_sgl),
    }


@pytest.mark.sanitize
@both_paths
def test_a_bad_command_gets_its_status_changes_nothing_and_the_queue_lives_on(export, attach):
    queue = attach(export).io_queue()
    first, last = check_io(queue, 128 * KIB), check_io(queue, 512, DISK_BLOCKS - 1)
    check_refusals(queue, bad_commands())

    mixed = [command for bad, _ in bad_commands().values() for command in (bad, nvme.read(0, 512))]
    requests = [queue.wait(request) for request in queue.submit_all(mixed)]
    assert {request.data for request in requests[1::2]} == {first[:512]}
    assert contents(queue, len(first)) == first
    assert queue.run(nvme.read(DISK_BLOCKS - 1, 512)).data == last


@pytest.mark.sanitize
@both_paths
def test_a_bad_data_digest_fails_that_command_and_writes_nothing(export, attach):
    queue = attach(export, digests=DATA_DIGEST).io_queue()
    before = check_io(queue, 64 * KIB)

    def damaged(pdu):
        return pdu[:-9] + bytes([pdu[-9] ^ 1]) + pdu[-8:]

    def check_failed(request):
        queue.wait(request)
        assert (request.status, request.do_not_retry) == (Status.TRANSIENT_TRANSPORT_ERROR, False)
        assert contents(queue, len(before)) == before

    for command in (nvme.write(0, os.urandom(4 * KIB)), nvme.dataset_management([(0, 8)])):
        request = queue.prepare(command)
        queue.send(damaged(queue.capsule(request)))
        check_failed(request)

    for bad_piece in range(4):
        request = queue.wait_r2t(queue.submit(nvme.write(0, os.urandom(64 * KIB)), held=True))
        pieces = [queue.data_pdu(request, i * 16 * KIB, 16 * KIB) for i in range(4)]
        pieces[bad_piece] = damaged(pieces[bad_piece])
        queue.send(b"".join(pieces))
        check_failed(request)
    check_io(queue, 64 * KIB)


def test_no_reply_shows_bytes_that_an_earlier_command_left(target, attach, tmp_path):
    owner = attach(target.export(add_disk(target, "aio", tmp_path)))
    export = target.export(add_disk(target, "null", tmp_path, "Null0"), nqn=OTHER_NQN)
    other = attach(export, hostnqn=OTHER_HOST, hpda=31)
    discovery = attach(export, nqn=nvme.DISCOVERY_NQN)
    secret_queue, null_queue = owner.io_queue(), other.io_queue()
    sizes = (512, 4 * KIB, 8 * KIB, 16 * KIB, 64 * KIB, 128 * KIB, MIB)
    secret = b"\xa5\x5a\xc3\x3c"

    probes = [(null_queue, nvme.read(0, size)) for size in sizes]
    probes += [(other.admin, nvme.identify(cns, 1)) for cns in Cns if cns != Cns.CONTROLLER]
    probes += [(other.admin, nvme.identify(Cns.NAMESPACE, 2))]
    probes += [(host.admin, nvme.identify(Cns.CONTROLLER)) for host in (other, discovery)]
    for size in (512, 4 * KIB, 128 * KIB):
        probes += [(other.admin, nvme.get_log(page, size)) for page in range(1, 6)]
        probes += [(discovery.admin, nvme.get_log(Log.DISCOVERY, size, nsid=0))]
    for queue, command in probes:
        size = max(command.length, 512)
        secret_queue.run_all([nvme.write(0, secret * (size // 4), in_capsule=False)] * 2)
        owner.admin.execute(nvme.Command(0xC1, data=secret * 2048))
        data = queue.run(command).data
        assert secret not in data, command
        assert queue is not null_queue or data == bytes(size)
