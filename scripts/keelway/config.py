"""The commands that exist only in rpc.py: saving and loading a whole configuration."""

import argparse
import json
import sys
from itertools import takewhile

from . import config_file, methods
from .client import Client, CommandError, Json, RpcError

COMMANDS = {
    "save_config": "Print the configuration, as nvmf_tgt -c and load_config read it",
    "load_config": "Apply a saved configuration",
    "save_subsystem_config": "Print the configuration of one subsystem, such as bdev or nvmf",
    "load_subsystem_config": "Apply the saved configuration of one subsystem",
}
SAVE_ATTEMPTS = 20


def make_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"{methods.PROGRAM} {command}", description=COMMANDS[command])
    add = parser.add_argument
    if command.startswith("load"):
        add("-j", "--json-conf", help="A path, or the JSON itself (default: standard input)")
        add("-i", "--include-aliases", action="store_true", help="Ignored: aliases always work")
        return parser
    add("-i", "--indent", type=int, default=2, help="Negative for one line (default: 2)")
    add("--with-batches", action="store_true", help="Let the target group calls into batches")
    if command == "save_config":
        add("-s", "--subsystems", help="Only these, separated by commas, and what they need")
    else:
        add("-n", "--name", required=True, help="The subsystem")
    return parser


def run(client: Client, command: str, args: argparse.Namespace) -> None:
    if command.startswith("load"):
        whole = command == "load_config"
        _load(client, config_file.read_calls(args.json_conf, whole), start_framework=whole)
        return
    if command == "save_config":
        names = _subsystem_names(client, args.subsystems)
        saved = {"subsystems": _save_together(client, names, args.with_batches)}
    else:
        saved = _save(client, args.name, args.with_batches)
    print(json.dumps(saved, indent=args.indent if args.indent >= 0 else None))


def _save(client: Client, name: str, with_batches: bool) -> Json:
    params = {"name": name} | ({"with_batches": True} if with_batches else {})
    return {"subsystem": name, "config": client.call("framework_get_config", params)}


def _save_together(client: Client, names: list[str], with_batches: bool) -> list[Json]:
    """Each part takes a call, so a change in between could leave a namespace without its bdev."""
    parts: list[Json] = []
    for _ in range(SAVE_ATTEMPTS):
        earlier, parts = parts, [_save(client, name, with_batches) for name in names]
        if parts == earlier:
            return parts
    print("The configuration kept changing, so this copy may not load.", file=sys.stderr)
    return parts


def _subsystem_names(client: Client, selection: str | None) -> list[str]:
    subsystems = client.call("framework_get_subsystems") or []
    needs = {entry["subsystem"]: entry["depends_on"] for entry in subsystems}
    wanted = set(selection.split(",") if selection else needs)
    if unknown := sorted(wanted - needs.keys()):
        raise CommandError(f"--subsystems names {unknown[0]!r}; choose from {', '.join(needs)}.")
    # Each is listed after what it needs.
    for name in reversed(needs):
        if name in wanted:
            wanted.update(needs[name])
    return [name for name in needs if name in wanted]


def _methods(client: Client, current: bool) -> set[str]:
    return set(client.call("rpc_get_methods", {"current": current, "include_aliases": True}) or ())


def _check(client: Client, calls: list[Json]) -> None:
    """Finds what can be found before anything is changed, and prepares the calls for Keelway."""
    known = _methods(client, current=False)
    # Asked for a method of the rbd plugin, the target loads that.
    unlisted = sorted({call["method"] for call in calls} - known)
    answers = {name: methods.ask_target(client, name) for name in unlisted}
    if unknown := {name: why for name, why in answers.items() if isinstance(why, str)}:
        reason = next(iter(unknown.values()))
        raise CommandError(
            f"Unknown method(s): {', '.join(unknown)}. Nothing was loaded. {reason}".rstrip()
        )
    if "rpc_check_call" not in known:
        return
    _mark_paths(calls)
    for number, call in enumerate(calls, 1):
        try:
            client.call("rpc_check_call", call)
        except RpcError as error:
            raise CommandError(
                f"Call {number}, {call['method']}: {error.message}. Nothing was loaded."
            ) from None
    _open_portals_last(calls)


def _attached_name(call: Json) -> object:
    attaches = call["method"] in ("bdev_nvme_attach_controller", "construct_nvme_bdev")
    return (call.get("params") or {}).get("name") if attaches else None


def _mark_paths(calls: list[Json]) -> None:
    """So that a path that is down holds nothing up. nvmf_tgt -c follows the same rule."""
    names = [_attached_name(call) for call in calls]
    for index, name in enumerate(names):
        if name is None:
            continue
        if name in takewhile(bool, names[index + 1 :]):
            calls[index]["params"].setdefault("wait_for", "none")
        elif name in names[:index]:
            calls[index]["params"].setdefault("wait_for", "any")


def _open_portals_last(calls: list[Json]) -> None:
    """An initiator may not retry a login that came before its target. nvmf_tgt -c does the same."""
    for call in list(calls):
        creates = call["method"] in ("iscsi_create_portal_group", "add_portal_group")
        if creates and not call["params"].get("wait"):
            call["params"]["wait"] = True
            tag = call["params"]["tag"]
            calls.append({"method": "iscsi_start_portal_group", "params": {"tag": tag}})


def _load(client: Client, calls: list[Json], start_framework: bool) -> None:
    _check(client, calls)
    while True:
        current = _methods(client, current=True)
        for call in calls:
            if call["method"] in current:
                client.call(call["method"], call.get("params"))
        calls = [call for call in calls if call["method"] not in current]
        if not start_framework or "framework_start_init" not in current:
            break
        client.call("framework_start_init")
    if calls:
        skipped = ", ".join(dict.fromkeys(call["method"] for call in calls))
        print(f"Skipped, because the target's state does not allow them now: {skipped}")
