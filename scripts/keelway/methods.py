"""Turns a method's description into a command line, and a command line into its parameters."""

import argparse
import functools
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .client import Client, CommandError, Json, RpcError

DESCRIPTIONS = os.path.join(os.path.dirname(__file__), "methods.json")
# Help and errors name the command that the user has.
PROGRAM = "keelway-rpc" if os.path.basename(sys.argv[0]) == "keelway-rpc" else "rpc.py"
DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
MIB = 1 << 20

_USES = {None: "", "ignored": "Ignored. ", "unsupported": "Not supported. "}


@functools.cache
def described() -> list[Json]:
    """What rpc_describe_methods said when scripts/update_rpc.py last ran."""
    with open(DESCRIPTIONS, encoding="utf-8") as file:
        methods: list[Json] = json.load(file)
    return methods


def find(name: str) -> Json | None:
    for method in described():
        if name in (method["name"], *method.get("aliases", ()), *method.get("hidden_aliases", ())):
            return method
    return None


def ask_target(client: Client, name: str) -> Json | str:
    """For a plugin's method or a newer target's. Text is the target's reason for lacking it."""
    try:
        method: Json = client.call("rpc_describe_methods", {"name": name})[0]
    except RpcError as error:
        return error.message.partition("Method not found: ")[2]
    except CommandError:
        return ""
    return method


def hyphenate(word: str) -> str:
    """Older releases spelt some long flags with underscores, so either spelling is taken."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _member_types(param: Json) -> dict[str, str]:
    return {each["name"]: each["type"] for each in param["members"] if "use" not in each}


class Field:
    """A parameter, or a member of one, and its forms on the command line."""

    def __init__(self, param: Json, parent: "Field | None") -> None:
        self.param = param
        self.forms: list[str] = param.get("cli", [])
        self.path: tuple[str, ...] = (*(parent.path if parent else ()), param["name"])
        self.name = ".".join(self.path)
        self.required: bool = param.get("required", False) and (not parent or parent.required)
        self.use: str | None = param.get("use") or (parent.use if parent else None)
        self.wire_only: bool = "wire" in self.forms or bool(parent and parent.wire_only)
        self.position = next((int(form[1:]) for form in self.forms if form[0] == "#"), 0)

    def flags(self) -> tuple[list[str], list[str]]:
        """The flags that send a value or true, and those that send false."""
        if self.position or self.wire_only:
            return [], []
        plain = [hyphenate(form) for form in self.forms if form[0] == "-"]
        negating = [hyphenate(form[1:]) for form in self.forms if form[0] == "!"]
        own = negating if negating and not plain else plain
        if not any(flag.startswith("--") for flag in own):
            own.append(hyphenate("--" + self.param["name"]))
        return list(dict.fromkeys(plain)), list(dict.fromkeys(negating))

    def meaning(self) -> str:
        notes = [self.param.get("help", "").removesuffix(".")]
        if "mib" in self.forms:
            notes.append("rpc.py takes it in MiB")
        if "nqn" in self.forms:
            notes.append("rpc.py takes `discovery` for the discovery NQN")
        if self.param["type"] == "objects":
            names = list(_member_types(self.param))
            named = " ".join(f"{name}:{name.upper()}" for name in names) + ",..."
            form = named if "named" in self.forms else ":".join(names) + " ..."
            notes.append(f"Each is `{{{', '.join(names)}}}`; rpc.py takes `{form}`")
        if choices := self.param.get("choices"):
            notes.append("One of " + ", ".join(choices))
        return ". ".join(filter(None, notes))


def fields(params: list[Json], parent: Field | None = None) -> Iterator[Field]:
    for param in params:
        field = Field(param, parent)
        if "members" in param and param["type"] == "object":
            yield from fields(param["members"], field)
        else:
            yield field


def integer(text: str) -> int:
    return int(text, 16 if text.lower().startswith("0x") else 10)


def integers(text: str) -> list[int]:
    return [integer(word) for word in text.replace(",", " ").split()]


def mebibytes(text: str) -> int:
    """Returns bytes."""
    size = int(text) * MIB if text.isdecimal() else float(text) * MIB
    if not 0 <= size < 1 << 64:
        raise ValueError(text)
    return int(size)


def key_value(text: str) -> tuple[str, str]:
    key, value = text.split("=", 1)
    return key, value


def _converter(field: Field) -> Callable[[str], Any]:
    def words(text: str) -> list[str]:
        choices: list[str] = field.param.get("choices", [])
        if text == "all" and choices and text not in choices:
            return choices
        return text.replace(",", " ").split()

    def objects(text: str) -> list[Json]:
        types = _member_types(field.param)
        if "named" in field.forms:
            entries = [entry.split() for entry in text.split(",") if entry.strip()]
            return [dict(word.split(":", 1) for word in entry) for entry in entries]
        # From the right, as an IPv6 address has colons of its own.
        rows = [zip(types, word.rsplit(":", len(types) - 1), strict=True) for word in text.split()]
        return [
            {name: value if types[name] == "string" else integer(value) for name, value in row}
            for row in rows
        ]

    if "mib" in field.forms:
        return mebibytes
    if "nqn" in field.forms:
        return lambda text: DISCOVERY_NQN if text == "discovery" else text
    by_type: dict[str, Callable[[str], Any]] = {
        "uint": integer,
        "int": integer,
        "strings": words,
        "uints": integers,
        "string_map": key_value,
        "object": json.loads,
        "objects": objects,
    }
    return by_type.get(field.param["type"], str)


def _add_switch(parser: argparse.ArgumentParser, field: Field, text: str) -> None:
    plain, negating = field.flags()
    group = parser.add_mutually_exclusive_group()
    for flags, value in ((plain, True), (negating, False)):
        if flags:
            group.add_argument(
                *flags,
                dest=field.name,
                action="store_const",
                const=value,
                # A required switch with a flag that turns it off is on otherwise.
                default=bool(negating) if field.required else None,
                help=text
                if value
                else f"Sends false for {field.name}"
                if plain
                else f"Off: {text}",
            )
    if not negating:
        flag = hyphenate("--no-" + field.path[-1])
        group.add_argument(
            flag, dest=field.name, action="store_const", const=False, help=argparse.SUPPRESS
        )


def _add_field(parser: argparse.ArgumentParser, field: Field) -> None:
    text = _USES[field.use] + field.meaning()
    if "default" in field.param:
        text += f" (default: {json.dumps(field.param['default'])})"
    text = text.replace("%", "%%")
    name = "size_mib" if "mib" in field.forms else field.path[-1]
    options: Json = {"type": _converter(field), "help": text}
    is_map = field.param["type"] == "string_map"
    if field.position:
        nargs: Json = {} if field.required else {"nargs": "?"}
        if is_map:
            nargs = {"nargs": "+" if field.required else "*"}
        parser.add_argument(field.name, metavar=name, **options | nargs)
    elif field.param["type"] == "bool":
        _add_switch(parser, field, text)
    else:
        options |= {"dest": field.name, "metavar": name.upper(), "required": field.required}
        if is_map:
            options |= {"action": "append", "metavar": "KEY=VALUE"}
        parser.add_argument(*field.flags()[0], **options)


def make_parser(method: Json) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"{PROGRAM} {method['name']}", description=method.get("help"))
    for field in sorted(fields(method["params"]), key=lambda field: field.position):
        if not field.wire_only:
            _add_field(parser, field)
    return parser


def _is_path(text: str) -> bool:
    return "/" in text or os.path.exists(text)


def parse(method: Json, words: list[str]) -> Json:
    """Returns the parameters to send. Exits with 2 on a mistake, as argparse does."""
    parser = make_parser(method)
    values = vars(parser.parse_intermixed_args([hyphenate(word) for word in words]))
    params: Json = {}
    for field in fields(method["params"]):
        if (value := values.get(field.name)) is None:
            continue
        if "mib" in field.forms:
            if (block_size := values.get("block_size") or 0) <= 0:
                parser.error(f"block_size is {block_size}, but must be a multiple of 512")
            value //= block_size
        if field.param["type"] == "string_map" and not (value := dict(value)):
            continue
        owner = params
        for name in field.path[:-1]:
            owner = owner.setdefault(name, {})
        owner[field.path[-1]] = value

    # Release 19.10 took the name before the file.
    if (
        method["name"] == "bdev_uring_create"
        and "/" in params["name"]
        and not _is_path(params["filename"])
    ):
        params["name"], params["filename"] = params["filename"], params["name"]
    return params
