"""Subsystems with asymmetric namespace access, and their log as the specification lays it out."""

import struct
from dataclasses import replace
from types import SimpleNamespace

from . import nvme

LOG = 0x0C
EVENT = 1 << 11
NOTICE = LOG << 16 | 0x03 << 8 | 0x2
OPTIMIZED, NON_OPTIMIZED, INACCESSIBLE = 1, 2, 3
STATUS_INACCESSIBLE = 0x302


def create(target, nqn, *namespaces, **options):
    """A namespace is a bdev's name, or the fields that nvmf_subsystem_add_ns takes."""
    target.rpc("nvmf_create_subsystem", nqn=nqn, allow_any_host=True, ana_reporting=True, **options)
    for each in namespaces:
        fields = {"bdev_name": each} if isinstance(each, str) else each
        target.rpc("nvmf_subsystem_add_ns", nqn=nqn, namespace=fields)


def add_path(target, path, **params):
    """Listens on the Export, and makes its transport if need be."""
    if path.trtype not in [each["trtype"] for each in target.rpc("nvmf_get_transports")]:
        target.rpc("nvmf_create_transport", trtype=path.trtype)
    address = path.listen_address
    target.rpc("nvmf_subsystem_add_listener", nqn=path.nqn, listen_address=address, **params)
    return path


def set_state(target, path, state, **params):
    params |= {"nqn": path.nqn, "listen_address": path.listen_address, "ana_state": state}
    return target.rpc("nvmf_subsystem_listener_set_ana_state", **params)


def read_log(controller, length=4096, groups_only=False, **options):
    command = nvme.get_log(LOG, length, **options)
    first, *others = command.dwords
    command = replace(command, dwords=(first | groups_only << 8, *others))
    return parse_log(controller.admin.run(command).data)


def parse_log(data):
    """`groups` maps a group to its state and namespaces, and `counts` to its change count."""
    changes, count = struct.unpack_from("<QH", data)
    log = SimpleNamespace(changes=changes, groups={}, counts={})
    at = 16
    for _ in range(count):
        group, members, changes, state = struct.unpack_from("<IIQB", data, at)
        log.counts[group] = changes
        log.groups[group] = (state, list(struct.unpack_from(f"<{members}I", data, at + 32)))
        at += 32 + 4 * members
    assert list(log.groups) == sorted(log.groups) and len(log.groups) == count
    assert not any(data[at:]), "bytes after the last descriptor"
    return log
