"""A virtio-blk driver on the vhost-user front end."""

import collections
import struct

from .vhost_user import P_CONFIG, FrontEnd

F_SIZE_MAX = 1 << 1
F_SEG_MAX = 1 << 2
F_RO = 1 << 5
F_BLK_SIZE = 1 << 6
F_FLUSH = 1 << 9
F_TOPOLOGY = 1 << 10
F_CONFIG_WCE = 1 << 11
F_MQ = 1 << 12
F_DISCARD = 1 << 13
F_WRITE_ZEROES = 1 << 14

IN, OUT, FLUSH, GET_ID, DISCARD, WRITE_ZEROES = 0, 1, 4, 8, 11, 13
OK, IOERR, UNSUPP = 0, 1, 2
SECTOR = 512
HEADER = struct.Struct("<I4xQ")
RANGE = struct.Struct("<QII")  # Sector, sector count, flags.
CONFIG = struct.Struct("<QII4xIBBHIBxHIIIIIB3x")
Config = collections.namedtuple(
    "Config",
    "capacity size_max seg_max blk_size physical_block_exp alignment_offset min_io_size "
    "opt_io_size writeback num_queues max_discard_sectors max_discard_seg "
    "discard_sector_alignment max_write_zeroes_sectors max_write_zeroes_seg write_zeroes_may_unmap",
)
Answer = collections.namedtuple("Answer", "status data used_length")


def answer(chain):
    """Waits for the request."""
    chain.wait()
    return Answer(chain.reply[-1], chain.reply[:-1], chain.used_length)


class VirtioBlk(FrontEnd):
    DEVICE_FEATURES = F_SIZE_MAX | F_SEG_MAX | F_RO | F_BLK_SIZE | F_FLUSH | F_TOPOLOGY
    DEVICE_FEATURES |= F_CONFIG_WCE | F_MQ | F_DISCARD | F_WRITE_ZEROES

    def __init__(self, path, queues=1, **options):
        super().__init__(path, queues, **options)

    def probe(self):
        if self.protocol_features & P_CONFIG:
            self.config()

    def config(self):
        return Config(*CONFIG.unpack(self.get_config(CONFIG.size)))

    def submit(self, kind, sector=0, data=b"", read_size=0, queue=0, **layout):
        """Returns the chain. `layout` is for `Ring.send`, and by default is Linux's."""
        layout = {"request_cuts": [HEADER.size], "reply_cuts": [read_size]} | layout
        return self.rings[queue].send(HEADER.pack(kind, sector) + data, read_size + 1, **layout)

    def run(self, *args, **options):
        return answer(self.submit(*args, **options))

    def _succeed(self, *args, **options):
        result = self.run(*args, **options)
        assert result.status == OK, f"status {result.status}"
        return result.data

    def read(self, sector, size, **options):
        return self._succeed(IN, sector, read_size=size, **options)

    def write(self, sector, data, **options):
        self._succeed(OUT, sector, data, **options)

    def flush(self, **options):
        self._succeed(FLUSH, **options)

    def serial(self):
        return self._succeed(GET_ID, read_size=20)

    def discard(self, sector, count, **options):
        self._succeed(DISCARD, data=RANGE.pack(sector, count, 0), **options)

    def write_zeroes(self, sector, count, unmap=False, **options):
        self._succeed(WRITE_ZEROES, data=RANGE.pack(sector, count, unmap), **options)
