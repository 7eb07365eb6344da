"""What a target has, gathered from its RPC methods in the form that `keelway ls --json` prints."""

from .client import Json, RpcError
from .daemon import METHOD_NOT_FOUND, Daemon
from .text import endpoint, listener

# Back ends that say nothing under driver_specific.
TYPES = {"Malloc disk": "malloc", "Null disk": "null"}


def _source(details: Json | list[Json]) -> str | None:
    if isinstance(details, list):
        return ", ".join(_drive_path(path["trid"]) for path in details)
    if "rbd_name" in details:
        return f"{details['pool_name']}/{details['rbd_name']}"
    names = ("filename", "base_bdev", "base_bdev_name", "base_name")
    return next((details[name] for name in names if name in details), None)


def _drive_path(trid: Json) -> str:
    where = endpoint(trid["traddr"], trid["trsvcid"]) if trid.get("trsvcid") else trid["traddr"]
    return f"{trid['trtype'].lower()} {where}"


def _disk(bdev: Json) -> Json:
    specific = bdev.get("driver_specific", {}).items()
    kind, details = next(
        ((name, value) for name, value in specific if isinstance(value, dict) or name == "nvme"),
        (TYPES.get(bdev["product_name"], bdev["product_name"]), {}),
    )
    return {
        "name": bdev["name"],
        "type": kind,
        "source": _source(details),
        "uuid": bdev["uuid"],
        "size_bytes": bdev["block_size"] * bdev["num_blocks"],
        "block_size": bdev["block_size"],
        "read_only": not bdev["supported_io_types"]["write"],
    }


def disks(daemon: Daemon, **only: str) -> list[Json]:
    return [_disk(bdev) for bdev in daemon.ask("bdev_get_bdevs", **only)]


def _kept_name(call: Json) -> str:
    params = call["params"]
    if call["method"] == "nvmf_subsystem_add_ns":
        return f"namespace {params['namespace'].get('nsid')} of {params['nqn']}"
    if call["method"] == "nvmf_subsystem_add_listener":
        return f"listener {listener(address(params['listen_address']))} of {params['nqn']}"
    if call["method"].startswith("bdev_") and call["method"].endswith(("_create", "_controller")):
        return f"disk {params.get('name') or _source(params)}"
    owner = next((params[name] for name in ("nqn", "name", "ctrlr") if name in params), "")
    return f"{call['method']} {owner}".strip()


def missing(daemon: Daemon) -> list[Json]:
    """What the state file has, but the target could not make."""
    return [call | {"name": _kept_name(call)} for call in daemon.ask("state_get_kept_calls")]


def subsystems(daemon: Daemon) -> list[Json]:
    """As nvmf_get_subsystems has them, without discovery."""
    return [each for each in daemon.ask("nvmf_get_subsystems") if each["subtype"] == "NVMe"]


def address(listen_address: Json) -> Json:
    return {
        "transport": listen_address["trtype"].lower(),
        "address": listen_address["traddr"],
        "port": int(listen_address["trsvcid"]),
    }


def secure_ports(daemon: Daemon) -> list[Json]:
    """Only the configuration says which they are."""
    return [
        address(call["params"]["listen_address"])
        for call in daemon.ask("framework_get_config", name="nvmf")
        if call["method"] == "nvmf_subsystem_add_listener" and call["params"].get("secure_channel")
    ]


def connections(daemon: Daemon, nqn: str) -> list[Json]:
    """One for each controller."""
    found: dict[int, Json] = {}
    for queue in daemon.ask("nvmf_subsystem_get_qpairs", nqn=nqn):
        entry = {
            "host": queue["hostnqn"],
            "address": queue["peer_address"]["traddr"],
            "listener": address(queue["listen_address"]),
            "io_queues": 0,
        }
        found.setdefault(queue["cntlid"], entry)["io_queues"] += queue["qid"] != 0
    return list(found.values())


def _listeners(daemon: Daemon, subsystem: Json, secure: list[Json]) -> list[Json]:
    if subsystem.get("ana_reporting"):
        entries = daemon.ask("nvmf_subsystem_get_listeners", nqn=subsystem["nqn"])
    else:
        entries = [{"address": each} for each in subsystem["listen_addresses"]]
    found = []
    for entry in entries:
        groups = {each["ana_group"]: each["ana_state"] for each in entry.get("ana_states", [])}
        states = [
            {"nsid": each["nsid"], "state": groups[each["anagrpid"]]}
            for each in subsystem["namespaces"]
            if groups
        ]
        where = address(entry["address"])
        found.append(where | {"tls": where in secure, "ana": states})
    return found


def describe_subsystem(daemon: Daemon, subsystem: Json, secure: list[Json]) -> Json:
    namespaces = [
        {
            "nsid": each["nsid"],
            "disk": each["bdev_name"],
            "only_for": [host["nqn"] for host in each.get("hosts", [])]
            if each.get("no_auto_visible")
            else None,
        }
        for each in subsystem["namespaces"]
    ]
    return {
        "nqn": subsystem["nqn"],
        "namespaces": namespaces,
        "listeners": _listeners(daemon, subsystem, secure),
        "allow_any_host": subsystem["allow_any_host"],
        "allowed_hosts": [host["nqn"] for host in subsystem["hosts"]],
        "connections": connections(daemon, subsystem["nqn"]),
    }


def nvmf(daemon: Daemon) -> list[Json]:
    secure = secure_ports(daemon)
    found = []
    for subsystem in subsystems(daemon):
        try:
            found.append(describe_subsystem(daemon, subsystem, secure))
        except RpcError as error:
            # It may have been deleted since it was listed.
            if error.code == METHOD_NOT_FOUND or subsystem in subsystems(daemon):
                raise
    return found


def iscsi(daemon: Daemon) -> list[Json]:
    portals = {group["tag"]: group["portals"] for group in daemon.ask("iscsi_get_portal_groups")}
    sessions = daemon.ask("iscsi_get_connections")
    return [
        {
            "name": node["name"],
            "luns": [{"lun": each["lun_id"], "disk": each["bdev_name"]} for each in node["luns"]],
            "listeners": [
                {"transport": "tcp", "address": each["host"].strip("[]"), "port": int(each["port"])}
                for tag in sorted({pair["pg_tag"] for pair in node["pg_ig_maps"]})
                for each in portals.get(tag, [])
            ],
            "connections": [
                {"address": each["initiator_addr"]}
                for each in sessions
                if each["target_node_name"] in (node["name"], node["name"].partition(":")[2])
            ],
        }
        for node in daemon.ask("iscsi_get_target_nodes")
    ]


def _vhost_controller(controller: Json) -> Json:
    details = controller["backend_specific"]
    if "block" in details:
        names = [details["block"]["bdev"]]
    else:
        names = [lun["bdev_name"] for target in details["scsi"] for lun in target["luns"]]
    return {
        "name": controller["ctrlr"],
        "type": "blk" if "block" in details else "scsi",
        "socket": controller["socket"],
        "disks": [name for name in names if name],
        "guests": len(controller["sessions"]),
    }


def vhost(daemon: Daemon) -> list[Json]:
    return [_vhost_controller(each) for each in daemon.ask("vhost_get_controllers")]


def gather(daemon: Daemon) -> Json:
    return {
        "disks": disks(daemon),
        "missing": missing(daemon),
        "nvmf": nvmf(daemon),
        "iscsi": iscsi(daemon),
        "vhost": vhost(daemon),
    }


def users(found: Json) -> dict[str, list[str]]:
    """What exports each disk, or is stacked on it."""
    pairs = [(each["disk"], one["nqn"]) for one in found["nvmf"] for each in one["namespaces"]]
    pairs += [(each["disk"], one["name"]) for one in found["iscsi"] for each in one["luns"]]
    pairs += [(disk, one["name"]) for one in found["vhost"] for disk in one["disks"]]
    pairs += [(each["source"], each["name"]) for each in found["disks"]]
    by_disk: dict[str, list[str]] = {each["name"]: [] for each in found["disks"]}
    for disk, user in pairs:
        by_disk.get(disk, []).append(user)
    return by_disk
