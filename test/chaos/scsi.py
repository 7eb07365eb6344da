"""The hosts' commands in SCSI, for iSCSI and virtio-scsi."""

import struct

from .host import Op, Outcome

UNIT_ATTENTION = 6
FUA = 0x08


def encode(command):
    """The CDB, the data to send, and the size of the data to receive."""

    def cdb(opcode, flags=0):
        return struct.pack(">BBIxHx", opcode, flags, command.lba, command.count)

    match command.op:
        case Op.READ:
            return cdb(0x28), b"", command.size
        case Op.WRITE | Op.WRITE_FUA:
            return cdb(0x2A, FUA * (command.op is Op.WRITE_FUA)), command.data, 0
        case Op.ZERO:
            return cdb(0x41), bytes(command.unit.disk.block_size), 0
        case Op.UNMAP:
            ranges = struct.pack(">HH4xQI4x", 22, 16, command.lba, command.count)
            return struct.pack(">B6xHx", 0x42, len(ranges)), ranges, 0
        case Op.FLUSH:
            return cdb(0x35), b"", 0


def decode(answer, status):
    """Takes iSCSI's Task or virtio-scsi's Answer, and its status in words."""
    if answer.good:
        assert not answer.residual, f"a good command left {answer.residual} bytes"
        return Outcome(answer.data)
    sense = answer.sense_code
    is_attention = bool(sense) and sense[0] == UNIT_ATTENTION
    return Outcome(error=f"{status}, sense {sense}", is_attention=is_attention)
