"""The commands that exist only in rpc.py: saving and loading a whole configuration."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from .client import Client, CommandError, Json, RpcError

COMMANDS = {
    "save_config": "Print the configuration, as nvmf_tgt -c and load_config read it",
    "load_config": "Apply a saved configuration",
    "save_subsystem_config": "Print the configuration of one subsystem, such as bdev or nvmf",
    "load_subsystem_config": "Apply the saved configuration of one subsystem",
}

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|((?://|#)[^\n]*|/\*.*?\*/)', re.DOTALL)
CURLY_QUOTE = re.compile("[\u2018\u2019\u201c\u201d\u201e]")


def make_parser(command: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"rpc.py {command}", description=COMMANDS[command])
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
        _load(client, _calls(_read(args.json_conf), whole), start_framework=whole)
        return
    if command == "save_config":
        names = _subsystem_names(client, args.subsystems)
        saved = {"subsystems": [_save(client, name, args.with_batches) for name in names]}
    else:
        saved = _save(client, args.name, args.with_batches)
    print(json.dumps(saved, indent=args.indent if args.indent >= 0 else None))


def _save(client: Client, name: str, with_batches: bool) -> Json:
    params = {"name": name} | ({"with_batches": True} if with_batches else {})
    return {"subsystem": name, "config": client.call("framework_get_config", params)}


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


def _refuse_repeats(pairs: list[tuple[str, Any]]) -> Json:
    members: Json = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"{name!r} is given twice in one object; keep one")
        members[name] = value
    return members


def _blank_comment(match: re.Match[str]) -> str:
    """Keeps every position, so that errors point into the file as it is."""
    return re.sub(r"[^\n]", " ", match[0]) if match[1] else match[0]


def _explain(error: json.JSONDecodeError) -> json.JSONDecodeError:
    """Python says what it expected. This finds the usual mistakes behind that."""
    text, at = error.doc, error.pos
    before = text[:at].rstrip()
    # A curly quote that was meant to close a string only trips the parser further along the line.
    curly = CURLY_QUOTE.search(text, text.rfind("\n", 0, at) + 1, at + 1)
    if not text.strip():
        cause = "it is empty, or all comments"
    elif re.match(r"(\s|;.*\n)*\[ *[A-Za-z]", text):
        cause = "this is the INI format; give it to nvmf_tgt -c"
    elif curly:
        cause, at = 'this is a curly quote; use a straight one (")', curly.start()
    elif not text[at:].strip():
        cause = "it ends too early; a closing brace or bracket may be missing"
    elif text[at] in "}]" and before.endswith(","):
        cause, at = "trailing comma; remove it", len(before) - 1
    elif text[at] in "}]" and error.msg.startswith("Expecting ','"):
        cause = f"unexpected '{text[at]}'; a closing brace or bracket is missing before here"
    elif text[at] in "{[" and error.msg.startswith("Expecting property"):
        cause = f"unexpected '{text[at]}'; a closing brace is missing before here"
    else:
        cause = error.msg.removesuffix(" at")
    return json.JSONDecodeError(cause, text, at)


def _decode(data: bytes) -> str:
    """UTF-8, or the UTF-16 that PowerShell writes, with any line ending."""
    return re.sub(r"\r\n?", "\n", data.decode(json.detect_encoding(data)))


def _read(source: str | None) -> Any:
    name = "The configuration"
    try:
        if source in (None, "-"):
            text = _decode(sys.stdin.buffer.read())
        elif source.lstrip().startswith("{"):
            text = source
        else:
            name = source
            with open(source, "rb") as file:
                text = _decode(file.read())
        text = _STRING_OR_COMMENT.sub(_blank_comment, text)
        return json.loads(text, object_pairs_hook=_refuse_repeats)
    except json.JSONDecodeError as error:
        found = _explain(error)
        place = f"line {found.lineno}, column {found.colno}"
        raise CommandError(f"{name}, {place}: {found.msg}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise CommandError(f"{name} cannot be read: {error}") from None


def _flatten(entries: Any, where: str) -> Iterator[Json]:
    if not isinstance(entries, list):
        raise CommandError(f"{where} must be an array of calls.")
    for index, entry in enumerate(entries):
        if isinstance(entry, list):
            yield from _flatten(entry, f"{where}[{index}]")
        elif (
            isinstance(entry, dict)
            and isinstance(entry.get("method"), str)
            and isinstance(entry.get("params"), dict | None)
            and entry.keys() <= {"method", "params"}
        ):
            yield entry
        else:
            raise CommandError(f'{where}[{index}] must be {{"method": "...", "params": {{...}}}}.')


def _calls(document: Any, whole: bool) -> list[Json]:
    subsystems: object = [document]
    if whole:
        subsystems = document.get("subsystems") if isinstance(document, dict) else None
    if not isinstance(subsystems, list):
        raise CommandError('The configuration must be an object with the array "subsystems".')
    calls: list[Json] = []
    for index, subsystem in enumerate(subsystems):
        where = f"subsystems[{index}]" if whole else "The subsystem"
        if not isinstance(subsystem, dict) or "config" not in subsystem:
            raise CommandError(f'{where} must be an object with "subsystem" and "config".')
        if subsystem["config"] is not None:
            calls += _flatten(subsystem["config"], f"{where}.config")
    return calls


def _methods(client: Client, current: bool) -> set[str]:
    return set(client.call("rpc_get_methods", {"current": current, "include_aliases": True}) or ())


def _check(client: Client, calls: list[Json]) -> None:
    """Finds what can be found before anything is changed."""
    known = _methods(client, current=False)
    if unknown := sorted({call["method"] for call in calls} - known):
        raise CommandError(f"Unknown method(s): {', '.join(unknown)}. Nothing was loaded.")
    if "rpc_check_call" not in known:
        return
    for number, call in enumerate(calls, 1):
        try:
            client.call("rpc_check_call", call)
        except RpcError as error:
            raise CommandError(
                f"Call {number}, {call['method']}: {error.message}. Nothing was loaded."
            ) from None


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
