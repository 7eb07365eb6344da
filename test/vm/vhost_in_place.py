"""Run in a guest: writes and reads through two vhost sockets, from buffers at telling addresses.

usage: vhost_in_place.py DATA BLK_SOCKET SCSI_SOCKET

Each disk gets half of the file DATA, again and again until that file is removed.
"""

import sys
from pathlib import Path

from harness import virtio_blk, virtio_scsi
from harness.virtqueue import MIB, Buffer

REGIONS = ((0, 4 * MIB),)
ADDED = (1 << 32, 2 * MIB)  # Reads go here.
# Where the data starts in its page. No buffer of the daemon's own starts there.
SKEWS = {"blk": (516, 1028), "scsi": (2052, 3076)}


def blk_command(device, buffer):
    kind = virtio_blk.IN if buffer.writable else virtio_blk.OUT
    header = device.memory.readable(virtio_blk.HEADER.pack(kind, 0))
    chain = device.rings[0].post([header, buffer, device.memory.writable(1)])
    assert virtio_blk.answer(chain).status == virtio_blk.OK


def scsi_command(device, buffer):
    cdb = virtio_scsi.read_cdb if buffer.writable else virtio_scsi.write_cdb
    fields = (virtio_scsi.address(0), 1, cdb(0, buffer.size // 512))
    request = device.memory.readable(virtio_scsi.REQUEST.pack(*fields))
    response = device.memory.writable(virtio_scsi.RESPONSE.size)
    rest = [response, buffer] if buffer.writable else [buffer, response]
    chain = device.rings[virtio_scsi.FIRST_REQUEST_RING].post([request, *rest])
    assert virtio_scsi.answer(chain).good


def round_trip(device, command, data, skews):
    source, destination = skews[0], ADDED[0] + skews[1]
    device.memory.write(source, data)
    device.memory.write(destination, bytes(len(data)))
    command(device, Buffer(source, len(data)))
    command(device, Buffer(destination, len(data), writable=True))
    assert device.memory.read(destination, len(data)) == data


def main(data_path, blk_socket, scsi_socket):
    data = Path(data_path).read_bytes()
    half = len(data) // 2
    with (
        virtio_blk.VirtioBlk(blk_socket, regions=REGIONS) as blk,
        virtio_scsi.VirtioScsi(scsi_socket, regions=REGIONS) as scsi,
    ):
        for device in (blk, scsi):
            device.memory.add_region(*ADDED)
            device.set_mem_table()
        while Path(data_path).exists():
            round_trip(blk, blk_command, data[:half], SKEWS["blk"])
            round_trip(scsi, scsi_command, data[half:], SKEWS["scsi"])


if __name__ == "__main__":
    main(*sys.argv[1:])
