"""`keelway export`: makes a disk for hosts of a file or block device."""

import argparse
import contextlib
import ipaddress
import json
import os
import shlex
import signal
from collections.abc import Callable
from functools import partial
from typing import Any

from . import export_path, exports, inventory, text
from .client import CommandError, Json, RpcError
from .daemon import Daemon, Process, reason, rpc_command
from .system import RefusalError, System
from .text import printable, tell

NQN_PREFIX = "nqn.2016-06.io.keelway:"
# What partition tables in disk images nearly always assume.
FILE_BLOCK_SIZE = 512


def _ip_address(word: str) -> str:
    try:
        return str(ipaddress.ip_address(word))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{word!r} is not an IP address; `ip -brief address` lists this machine's"
        ) from None


def _port(word: str) -> int:
    if not (word.isascii() and word.isdecimal() and 0 < int(word) < 1 << 16):
        raise argparse.ArgumentTypeError(f"{word!r} is not a port, from 1 to 65535")
    return int(word)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a file or block device; its contents are left as they are")
    add(
        "-a",
        "--address",
        type=_ip_address,
        default="127.0.0.1",
        help="listen here (default %(default)s); beyond loopback, give --host or --allow-any-host",
    )
    add("-p", "--port", type=_port, default=4420, help="listen on this port (default %(default)s)")
    add(
        "-t",
        "--transport",
        choices=["tcp", "rdma"],
        default="tcp",
        help="the fabric (default %(default)s)",
    )
    access = parser.add_mutually_exclusive_group().add_argument
    access(
        "--host",
        action="append",
        default=[],
        metavar="NQN",
        help="admit this host, as its /etc/nvme/hostnqn names it; may be repeated",
    )
    access("--allow-any-host", action="store_true", help="admit whoever reaches the address")
    add("-r", "--read-only", action="store_true", help="refuse writes")
    add(
        "--block-size",
        type=int,
        choices=[512, 4096],
        help=f"in bytes (default: a device's own, or {FILE_BLOCK_SIZE} for a file)",
    )
    add("--nqn", help="name the subsystem (default: from the machine and the path)")
    add("--json", action="store_true", help="print JSON")
    parser.set_defaults(run=_run)


def _is_open(options: argparse.Namespace) -> bool:
    return not options.host


def _listen_address(options: argparse.Namespace) -> Json:
    return {
        "trtype": options.transport.upper(),
        "adrfam": "IPv6" if ":" in options.address else "IPv4",
        "traddr": options.address,
        "trsvcid": str(options.port),
    }


class _Steps(contextlib.ExitStack):
    """Changes that are taken back, last first, unless pop_all() is reached."""

    def make(self, daemon: Daemon, method: str, params: Json, undo: Callable[[], None]) -> None:
        try:
            daemon.change(method, **params)
        except RpcError:
            raise
        except BaseException:
            # With no reply, it may have taken effect, or have met another's of the same name.
            self.callback(_take_back, undo)
            raise
        self.callback(_take_back, undo)


def _take_back(undo: Callable[[], None]) -> None:
    try:
        undo()
    except CommandError as error:
        tell(f"keelway: cannot undo a step, so see `keelway ls` for what is left: {reason(error)}")


def _drop_disk(daemon: Daemon, name: str) -> None:
    found = inventory.gather(daemon)
    for disk in found["disks"]:
        if disk["name"] == name and exports.is_ours(disk) and not inventory.users(found)[name]:
            daemon.ask(f"bdev_{disk['type']}_delete", name=name)


def _drop_subsystem(daemon: Daemon, disk: Json, nqn: str) -> None:
    if (subsystem := exports.find_subsystem(daemon, disk)) and subsystem["nqn"] == nqn:
        daemon.ask("nvmf_delete_subsystem", nqn=nqn)


def _create_disk(steps: _Steps, daemon: Daemon, path: str, options: argparse.Namespace) -> Json:
    params: Json = {"name": export_path.bdev_name(path), "filename": path}
    params["readonly"] = options.read_only
    if options.block_size or not export_path.is_device(path):
        params["block_size"] = options.block_size or FILE_BLOCK_SIZE
    undo = partial(_drop_disk, daemon, params["name"])
    try:
        steps.make(daemon, "bdev_uring_create", params, undo)
    except RpcError as error:
        # Containers often forbid io_uring.
        if "the kernel refused to set up a ring" not in error.message:
            raise
        steps.make(daemon, "bdev_aio_create", params, undo)
    return inventory.disks(daemon, name=params["name"])[0]


def _create(
    daemon: Daemon, process: Process | None, path: str, options: argparse.Namespace
) -> tuple[Json, str]:
    with _Steps() as steps:
        try:
            disk = _create_disk(steps, daemon, path, options)
        except RpcError as error:
            raise RefusalError(
                export_path.explain(error, path, process, options.read_only)
            ) from None
        nqn = options.nqn or f"{NQN_PREFIX}{export_path.label(path)}-{exports.serial(disk)[:12]}"
        if earlier := exports.find_subsystem(daemon, disk):
            raise RefusalError(
                f"{earlier['nqn']} is left from an earlier export of {path}\n"
                "Move any disks that were added to it, and then: "
                + rpc_command(options, "nvmf_delete_subsystem", earlier["nqn"])
            )
        params = {"nqn": nqn, "model_number": exports.MODEL, "serial_number": exports.serial(disk)}
        params["allow_any_host"] = _is_open(options)
        steps.make(
            daemon, "nvmf_create_subsystem", params, partial(_drop_subsystem, daemon, disk, nqn)
        )
        daemon.change("nvmf_subsystem_add_ns", nqn=nqn, namespace={"bdev_name": disk["name"]})
        for host in options.host:
            daemon.change("nvmf_subsystem_add_host", nqn=nqn, host=host)
        # Last, because a transport cannot be deleted, and a listener lets hosts in.
        _ensure_transport(daemon, options.transport.upper())
        _listen(daemon, nqn, options)
        steps.pop_all()
    return disk, nqn


def _listen(daemon: Daemon, nqn: str, options: argparse.Namespace) -> None:
    wanted = _listen_address(options)
    try:
        daemon.change("nvmf_subsystem_add_listener", nqn=nqn, listen_address=wanted)
    except RpcError as error:
        if "in use" not in error.message:
            raise
        raise RefusalError(
            f"port {options.port} of {options.address} is in use\nChoose another with --port. "
            "Exports share a port only if they have the same --address; see `keelway ls`."
        ) from None


def _ensure_transport(daemon: Daemon, trtype: str) -> None:
    def exists() -> bool:
        return any(each["trtype"] == trtype for each in daemon.ask("nvmf_get_transports"))

    try:
        if not exists():
            daemon.change("nvmf_create_transport", trtype=trtype)
    except RpcError:
        # Another export may have been quicker.
        if not exists():
            raise


def _check_existing(
    daemon: Daemon, process: Process | None, disk: Json, options: argparse.Namespace
) -> str:
    """Returns its NQN, if it is the export that is asked for."""
    if not exports.is_ours(disk):
        raise exports.foreign(daemon, disk)
    again = f"Run `keelway unexport {shlex.quote(disk['source'])}` first."
    retry = f"To try again: {rpc_command(options, 'state_retry_kept_calls')}"
    if "missing" in disk:
        raise RefusalError(
            f"{disk['source']} is already exported, but could not be opened: {disk['missing']}\n"
            + retry
        )
    if export_path.is_held(disk["source"], process) is False:
        raise RefusalError(
            f"{disk['source']} was replaced after its export, and hosts still get the earlier "
            f"file\n{again}"
        )
    subsystem = exports.find_subsystem(daemon, disk)
    if subsystem and (
        kept := exports.kept_calls(daemon, "nvmf_subsystem_add_listener", subsystem["nqn"])
    ):
        raise RefusalError(
            f"{disk['source']} is already exported, but cannot listen: {kept[0]['reason']}\n{retry}"
        )
    served = [each["bdev_name"] for each in subsystem["namespaces"]] if subsystem else []
    if not subsystem or disk["name"] not in served or not subsystem["listen_addresses"]:
        raise RefusalError(f"the export of {disk['source']} is incomplete\n{again}")
    hosts = sorted(host["nqn"] for host in subsystem["hosts"])
    listeners = [inventory.address(each) for each in subsystem["listen_addresses"]]
    agrees = {
        f"is named {subsystem['nqn']}": options.nqn in (None, subsystem["nqn"]),
        f"is {'read-only' if disk['read_only'] else 'writable'}": disk["read_only"]
        == options.read_only,
        f"has {disk['block_size']}-byte blocks": options.block_size in (None, disk["block_size"]),
        f"listens on {', '.join(map(text.listener, listeners))}": listeners
        == [inventory.address(_listen_address(options))],
        f"admits {'any host' if subsystem['allow_any_host'] else ', '.join(hosts) or 'no host'}": (
            subsystem["allow_any_host"] == _is_open(options) and hosts == sorted(set(options.host))
        ),
    }
    if differences := [fact for fact, is_wanted in agrees.items() if not is_wanted]:
        raise RefusalError(
            f"{disk['source']} is already exported, but it {' and '.join(differences)}\n{again}"
        )
    return str(subsystem["nqn"])


def _connect_lines(nqn: str, options: argparse.Namespace) -> list[str]:
    listener = inventory.address(_listen_address(options)) | {"address": options.address_for_hosts}
    hosts = dict.fromkeys(options.host or [None])
    return [shlex.join(text.connect_words(listener, nqn, host)) for host in hosts]


def _report(
    disk: Json, nqn: str, is_new: bool, options: argparse.Namespace, *warnings: str
) -> None:
    lines = _connect_lines(nqn, options)
    if options.json:
        result = {"nqn": nqn, "disk": disk, "created": is_new, "connect": lines}
        print(json.dumps(result | {"warnings": warnings}, indent=2))
        return
    facts = f"{text.size(disk['size_bytes'])}, {disk['block_size']}-byte blocks"
    facts += ", read-only" * disk["read_only"]
    tell(f"{disk['source']} is {'now' if is_new else 'already'} exported ({facts}).")
    if ipaddress.ip_address(options.address).is_loopback:
        tell("Only this machine can reach it; --address with --host serves others.")
    if options.address_for_hosts != options.address:
        tell("Any other address of this machine will do as well as the one below.")
    for warning in warnings:
        tell(warning)
    tell(f"To connect, as root, after `modprobe nvme-{options.transport}`:")
    print(*lines, sep="\n", flush=True)


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def _process(system: System, daemon: Daemon) -> Process | None:
    return Process.of(system, daemon.ask("framework_get_reactors"))


def _run(system: System, options: argparse.Namespace) -> None:
    is_local = ipaddress.ip_address(options.address).is_loopback
    if not (is_local or options.host or options.allow_any_host):
        raise RefusalError(
            f"other machines can reach {options.address}, so say who may use the disk: --host NQN "
            "for each host (see its /etc/nvme/hostnqn), or --allow-any-host"
        )
    if is_local and options.transport == "rdma":
        raise RefusalError("RDMA has no loopback; give --address of an RDMA interface")
    options.address_for_hosts = system.address_for_hosts(options.address)
    path = export_path.lasting(system, options.path)
    if "\n" in path:
        raise RefusalError(f"{printable(path)}: the name has a line break; rename it")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _interrupt)
    with Daemon(options.socket) as daemon:
        process = _process(system, daemon)
        if disk := exports.find_disk(exports.known_disks(daemon), path):
            _report(disk, _check_existing(daemon, process, disk, options), False, options)
            return
        export_path.check(path, process)
        try:
            disk, nqn = _create(daemon, process, path, options)
        except RpcError as error:
            raise RefusalError(f"cannot export {path}: {error.message}") from None
        # A live upgrade may have brought another.
        process = _process(system, daemon)
    warnings = []
    if export_path.is_device(path) and not os.path.islink(path):
        warnings.append("It has no name in /dev/disk/by-id, and may be another after a reboot.")
    if process and not process.has_state_file():
        warnings.append("The daemon runs without --state, so the export lasts until it stops.")
    _report(disk, nqn, True, options, *warnings)
