"""A raw iSCSI initiator, and target nodes for it. It checks the target's numbering and limits."""

import hashlib
import itertools
import os
from dataclasses import dataclass, field, replace
from enum import IntEnum

from . import iscsi_pdu as wire
from .iscsi_pdu import FINAL, NO_TAG, Op, lun_field
from .ports import free_port
from .virtio_scsi import GOOD, read_cdb, sense_code, write_cdb

NODE_BASE = "iqn.2016-06.io.spdk"
INITIATOR = "iqn.2016-06.io.spdk:host1"
SECURITY, OPERATIONAL, FULL_FEATURE = 0, 1, 3
MD5, SHA256 = 5, 7
HASHES = {MD5: hashlib.md5, SHA256: hashlib.sha256}
SERIAL = 1 << 32

# What holds for a key that nobody names (RFC 7143, 13).
DEFAULTS = {
    "HeaderDigest": "None",
    "DataDigest": "None",
    "InitialR2T": "Yes",
    "ImmediateData": "Yes",
    "MaxRecvDataSegmentLength": "8192",
    "FirstBurstLength": "65536",
    "MaxBurstLength": "262144",
}
OFFER = {"HeaderDigest": "None", "DataDigest": "None", "MaxRecvDataSegmentLength": 262144}
NORMAL_OFFER = {
    "InitialR2T": "No",
    "ImmediateData": "Yes",
    "MaxBurstLength": 1 << 20,
    "FirstBurstLength": 65536,
}
DIGESTS = {"HeaderDigest": "CRC32C", "DataDigest": "CRC32C"}
# The keys for each way in which a write's first data can travel.
TRANSFER_MODES = {
    "r2t": {"InitialR2T": "Yes", "ImmediateData": "No"},
    "immediate": {"InitialR2T": "Yes", "ImmediateData": "Yes"},
    "unsolicited": {"InitialR2T": "No", "ImmediateData": "No"},
    "both": {"InitialR2T": "No", "ImmediateData": "Yes"},
}

_isids = itertools.count(0x800000000001)


class Tmf(IntEnum):
    ABORT_TASK = 1
    ABORT_TASK_SET = 2
    CLEAR_ACA = 3
    CLEAR_TASK_SET = 4
    LOGICAL_UNIT_RESET = 5
    TARGET_WARM_RESET = 6
    TARGET_COLD_RESET = 7
    TASK_REASSIGN = 8


class LoginError(Exception):
    """`status` has the class in its high byte: 0x0201 is a failed authentication."""

    def __init__(self, pdu):
        super().__init__(f"login status {pdu.login_status:#06x}")
        self.status = pdu.login_status
        self.pdu = pdu


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    port: int
    tag: int = 1  # Of its portal group and of its initiator group.

    @property
    def portal(self):
        return (
            f"[{self.address}]:{self.port}"
            if ":" in self.address
            else f"{self.address}:{self.port}"
        )


def open_portal(target, address="127.0.0.1", port=None):
    """A new portal group, and an initiator group that admits all. The Node has no name."""
    groups = target.rpc("iscsi_get_portal_groups") + target.rpc("iscsi_get_initiator_groups")
    tag = 1 + max((group["tag"] for group in groups), default=0)
    node = Node("", address, port or free_port(), tag)
    host, _, service = node.portal.rpartition(":")
    target.rpc("iscsi_create_portal_group", tag=tag, portals=[{"host": host, "port": service}])
    target.rpc("iscsi_create_initiator_group", tag=tag, initiators=["ANY"], netmasks=["ANY"])
    return node


def export(target, *bdev_names, name="disk1", beside=None, **options):
    """Serves the bdevs as LUNs 0 and up of a new node, at a new portal or `beside` a Node."""
    node = replace(beside or open_portal(target), name=f"{NODE_BASE}:{name}")
    params = {
        "name": node.name,
        "alias_name": name,
        "luns": [{"bdev_name": bdev, "lun_id": lun} for lun, bdev in enumerate(bdev_names)],
        "pg_ig_maps": [{"pg_tag": node.tag, "ig_tag": node.tag}],
        "queue_depth": 64,
    }
    target.rpc("iscsi_create_target_node", **params | options)
    return node


@dataclass(frozen=True)
class Chap:
    """Mutual if it has `muser`."""

    user: str
    secret: str
    muser: str | None = None
    msecret: str | None = None
    algorithms: tuple = (MD5,)

    @property
    def entry(self):
        """As iscsi_create_auth_group takes it."""
        names = ("user", "secret", "muser", "msecret")
        return {name: getattr(self, name) for name in names if getattr(self, name)}


def chap_response(algorithm, identifier, secret, challenge):
    return "0x" + HASHES[algorithm](bytes([identifier]) + secret.encode() + challenge).hexdigest()


@dataclass
class Task:
    """A SCSI command. `pdus` are all that the target has sent for it."""

    itt: int
    cmd_sn: int
    lun: int
    data_out: bytes = field(repr=False)
    data: bytes = field(default=b"", repr=False)
    status: int | None = None
    sense: bytes = b""
    residual: int = 0  # Negative for an overflow.
    pdus: list = field(default_factory=list, repr=False)

    @property
    def good(self):
        return self.status == GOOD

    @property
    def sense_code(self):
        return sense_code(self.sense)


class Initiator(wire.Connection):
    """One connection, and so one session. `fields` replace those of a PDU's header.

    with Initiator(export(target, "Malloc0")).login(**DIGESTS) as session:
        session.write(0, bytes(4096))
    """

    def __init__(self, node, name=INITIATOR, *, isid=None, cmd_sn=1, **options):
        super().__init__(node.address, node.port, **options)
        self.node = node
        self.name = name
        self.isid = next(_isids) if isid is None else isid
        self.tsih = 0
        self.cmd_sn = self.exp_cmd_sn = self.max_cmd_sn = cmd_sn
        self.exp_stat_sn = None
        self.keys = dict(DEFAULTS)  # With all that the target has said during login.
        self.max_receive = 8192
        self.tasks = {}
        self.events = []  # The asynchronous messages and pings that pump() has met.
        self._itts = itertools.count(1)

    def pdu(self, opcode, data=b"", *, immediate=False, **fields):
        """The bytes of a request. It takes the next CmdSN unless it is immediate or names one."""
        usual = {"flags": FINAL, "itt": next(self._itts), "exp_stat_sn": self.exp_stat_sn or 0}
        if opcode not in (Op.DATA_OUT, Op.SNACK) and "cmd_sn" not in fields:
            usual["cmd_sn"] = self.cmd_sn
            self.cmd_sn = (self.cmd_sn + (not immediate)) % SERIAL
        return wire.build(opcode, data, self.digests, immediate=immediate, **usual | fields)

    def receive(self):
        """The next PDU, whatever it is."""
        pdu = super().receive()
        assert len(pdu.data) <= self.max_receive, pdu
        if pdu.opcode == Op.LOGIN_RESPONSE and pdu.login_status:
            return pdu
        self.exp_cmd_sn, self.max_cmd_sn = pdu.exp_cmd_sn, pdu.max_cmd_sn
        if pdu.opcode == Op.DATA_IN and not pdu.flags & wire.HAS_STATUS:
            return pdu
        assert self.exp_stat_sn in (None, pdu.stat_sn), f"StatSN is not {self.exp_stat_sn}: {pdu}"
        if pdu.opcode != Op.R2T and (pdu.opcode, pdu.itt) != (Op.NOP_IN, NO_TAG):
            self.exp_stat_sn = (pdu.stat_sn + 1) % SERIAL
        return pdu

    def pump(self):
        """Deals with the next PDU if it is a ping, an event or for a task. Else returns it."""
        pdu = self.receive()
        if pdu.opcode in (Op.DATA_IN, Op.R2T, Op.RESPONSE) and pdu.itt in self.tasks:
            self._advance(self.tasks[pdu.itt], pdu)
        elif pdu.opcode == Op.ASYNC or (pdu.opcode, pdu.itt) == (Op.NOP_IN, NO_TAG):
            self.events.append(pdu)
            if pdu.opcode == Op.NOP_IN and pdu.ttt != NO_TAG:
                echo = {"itt": NO_TAG, "ttt": pdu.ttt, "lun": pdu.lun}
                self.send(self.pdu(Op.NOP_OUT, immediate=True, **echo))
        else:
            return pdu
        return None

    def reply(self, opcode=None):
        """The next PDU that pump() does not deal with. It must have `opcode`, if one is given."""
        while not (pdu := self.pump()):
            pass
        assert opcode in (None, pdu.opcode), pdu
        return pdu

    def login_step(self, keys, stage, next_stage=None, **fields):
        """One exchange, with a dict or bytes. Returns the response, or raises LoginError."""
        flags = stage << 2 | (0 if next_stage is None else wire.TRANSIT | next_stage)
        usual = {"flags": flags, "isid": self.isid, "tsih": self.tsih, "itt": 0}
        text = keys if isinstance(keys, bytes) else wire.encode_keys(keys)
        self.send(self.pdu(Op.LOGIN, text, immediate=True, **usual | fields))
        pdu = self.reply(Op.LOGIN_RESPONSE)
        if pdu.login_status:
            raise LoginError(pdu)
        if pdu.flags & wire.CONTINUE:
            rest = self.login_step(b"", stage)
            return wire.Pdu(rest.header, pdu.data + rest.data)
        return pdu

    def login(self, chap=None, *, discovery=False, **keys):
        """Returns itself. `keys` change the offer, and None leaves one out."""
        names = {
            "InitiatorName": self.name,
            "SessionType": "Discovery" if discovery else "Normal",
            "TargetName": None if discovery else self.node.name,
            "AuthMethod": "CHAP" if chap else "None",
        }
        names = {key: keys.pop(key, value) for key, value in names.items()}
        offer = OFFER | ({} if discovery else NORMAL_OFFER) | keys
        try:
            if chap:
                self.keys |= self.login_step(names, SECURITY).keys
                self._authenticate(chap)
            else:
                self._leave_stage(names, SECURITY, OPERATIONAL)
            self.tsih = self._leave_stage(offer, OPERATIONAL, FULL_FEATURE).tsih
        except BaseException:
            self.close()
            raise
        assert self.tsih, "the last login response has no TSIH"
        self.max_receive = int(offer["MaxRecvDataSegmentLength"] or 8192)
        self.digests = wire.HEADER_DIGEST * (self.keys["HeaderDigest"] == "CRC32C")
        self.digests |= wire.DATA_DIGEST * (self.keys["DataDigest"] == "CRC32C")
        return self

    def _leave_stage(self, keys, stage, next_stage):
        """Agrees to whatever the target offers of its own accord."""
        declarations = ("TargetAlias", "TargetPortalGroupTag", "MaxRecvDataSegmentLength")
        for _ in range(4):
            pdu = self.login_step(keys, stage, next_stage)
            self.keys |= pdu.keys
            if pdu.flags & wire.TRANSIT:
                assert pdu.flags & 3 == next_stage, pdu
                return pdu
            offered = pdu.keys.keys() - keys.keys() - set(declarations)
            keys = {key: pdu.keys[key].split(",")[0] for key in offered}
        raise AssertionError(f"the target does not leave stage {stage}")

    def _authenticate(self, chap):
        assert self.keys["AuthMethod"] == "CHAP", self.keys
        offer = {"CHAP_A": ",".join(map(str, chap.algorithms))}
        self.keys |= self.login_step(offer, SECURITY).keys
        algorithm = int(self.keys["CHAP_A"])
        assert algorithm in chap.algorithms
        theirs = bytes.fromhex(self.keys["CHAP_C"][2:])
        proof = chap_response(algorithm, int(self.keys["CHAP_I"]), chap.secret, theirs)
        answer = {"CHAP_N": chap.user, "CHAP_R": proof}
        ours = os.urandom(HASHES[algorithm]().digest_size)
        if chap.muser:
            answer |= {"CHAP_I": 7, "CHAP_C": "0x" + ours.hex()}
        self._leave_stage(answer, SECURITY, OPERATIONAL)
        if chap.muser:
            expected = (chap.muser, chap_response(algorithm, 7, chap.msecret, ours))
            assert (self.keys["CHAP_N"], self.keys["CHAP_R"].lower()) == expected

    def text(self, **keys):
        """The pairs of the whole answer, and the number of PDUs that it took."""
        request, itt, ttt, parts = wire.encode_keys(keys), next(self._itts), NO_TAG, []
        while True:
            self.send(self.pdu(Op.TEXT, b"" if parts else request, itt=itt, ttt=ttt))
            pdu = self.reply(Op.TEXT_RESPONSE)
            parts.append(pdu.data)
            ttt = pdu.ttt
            assert pdu.itt == itt and (ttt == NO_TAG) == bool(pdu.flags & FINAL), pdu
            if pdu.flags & FINAL:
                return wire.decode_pairs(b"".join(parts)), len(parts)

    def send_targets(self, which="All"):
        """Each target's name, with a list of its addresses as in 127.0.0.1:3260,1."""
        targets = {}
        for key, value in self.text(SendTargets=which)[0]:
            if key == "TargetName":
                assert value not in targets
                addresses = targets[value] = []
            else:
                assert key == "TargetAddress", key
                addresses.append(value)
        return targets

    def submit(self, cdb, data=b"", *, read=0, lun=0, attribute=wire.SIMPLE, **fields):
        """Sends a command, and what data may go unasked, once the window has room for it."""
        while "cmd_sn" not in fields and (self.max_cmd_sn - self.cmd_sn) % SERIAL >= SERIAL // 2:
            self._pump_quietly()
        unasked = min(len(data), int(self.keys["FirstBurstLength"]))
        inline = min(unasked, self._segment) if self.keys["ImmediateData"] == "Yes" else 0
        if self.keys["InitialR2T"] == "Yes":
            unasked = inline
        flags = attribute | wire.READ * bool(read) | wire.WRITE * bool(data)
        header = {
            "flags": flags | FINAL * (unasked == inline),
            "itt": next(self._itts),
            "lun": lun_field(lun),
            "expected_length": read or len(data),
            "cdb": cdb,
        } | fields
        task = Task(header["itt"], header.get("cmd_sn", self.cmd_sn), lun, data)
        self.tasks[task.itt] = task
        self.send(self.pdu(Op.COMMAND, data[:inline], **header))
        self.send_data(task, inline, unasked - inline)
        return task

    def send_data(self, task, offset, length, ttt=NO_TAG, **fields):
        """One sequence of Data-Out PDUs."""
        end = offset + length
        for number, start in enumerate(range(offset, end, self._segment)):
            stop = min(start + self._segment, end)
            usual = {"flags": FINAL * (stop == end), "itt": task.itt, "lun": lun_field(task.lun)}
            usual |= {"ttt": ttt, "data_sn": number, "offset": start}
            self.send(self.pdu(Op.DATA_OUT, task.data_out[start:stop], **usual | fields))

    @property
    def _segment(self):
        return int(self.keys["MaxRecvDataSegmentLength"])

    def _advance(self, task, pdu):
        number = len(task.pdus)
        task.pdus.append(pdu)
        if pdu.opcode == Op.R2T:
            assert pdu.r2t_sn == number and pdu.ttt != NO_TAG, pdu
            assert 0 < pdu.desired_length <= int(self.keys["MaxBurstLength"]), pdu
            assert pdu.offset + pdu.desired_length <= len(task.data_out), pdu
            self.send_data(task, pdu.offset, pdu.desired_length, pdu.ttt)
            return
        if pdu.opcode == Op.DATA_IN:
            assert (pdu.data_sn, pdu.offset) == (number, len(task.data)), pdu
            task.data += pdu.data
            if not pdu.flags & wire.HAS_STATUS:
                return
        else:
            assert pdu.response == 0, pdu
            task.sense = pdu.data[2 : 2 + int.from_bytes(pdu.data[:2], "big")]
        assert pdu.flags & FINAL, pdu
        task.status = pdu.status
        if pdu.flags & (wire.UNDERFLOW | wire.OVERFLOW):
            task.residual = -pdu.residual if pdu.flags & wire.OVERFLOW else pdu.residual
        del self.tasks[task.itt]

    def _pump_quietly(self):
        stray = self.pump()
        assert not stray, f"nothing asked for {stray}"

    def wait(self, task):
        while task.status is None:
            self._pump_quietly()
        return task

    def run(self, cdb, data=b"", **options):
        return self.wait(self.submit(cdb, data, **options))

    def ready(self, lun=0):
        """Takes the LUN's unit attentions, and returns their sense codes."""
        codes = []
        while not (task := self.run(bytes(6), lun=lun)).good:
            assert task.sense_code[0] == 6 and len(codes) < 16, task
            codes.append(task.sense_code)
        return codes

    def read(self, lba, blocks, *, block_size=512, **options):
        """This and write() must succeed."""
        task = self.run(read_cdb(lba, blocks), read=blocks * block_size, **options)
        assert task.good and not task.residual, task
        return task.data

    def write(self, lba, data, *, block_size=512, **options):
        task = self.run(write_cdb(lba, len(data) // block_size), data, **options)
        assert task.good and not task.residual, task
        return task

    def nop(self, data=b"", **fields):
        """Pings. This and the next two return the response."""
        self.send(self.pdu(Op.NOP_OUT, data, **{"immediate": True, "ttt": NO_TAG} | fields))
        return self.reply(Op.NOP_IN)

    def manage(self, function, task=None, *, lun=0, **fields):
        usual = {"immediate": True, "flags": FINAL | function, "referenced_itt": NO_TAG}
        usual["lun"] = lun_field(task.lun if task else lun)
        if task:
            usual |= {"referenced_itt": task.itt, "ref_cmd_sn": task.cmd_sn}
        self.send(self.pdu(Op.TASK, **usual | fields))
        return self.reply(Op.TASK_RESPONSE)

    def logout(self, reason=0, **fields):
        self.send(self.pdu(Op.LOGOUT, **{"immediate": True, "flags": FINAL | reason} | fields))
        return self.reply(Op.LOGOUT_RESPONSE)


def discover(node, chap=None, name=INITIATOR, **keys):
    """What send_targets() gives in a discovery session at the node's portal."""
    with Initiator(node, name).login(chap, discovery=True, **keys) as session:
        return session.send_targets()
