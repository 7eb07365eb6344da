"""Writes a manual page or the completion script, from the options that a program really takes.

A page's source is roff with @SYNOPSIS@, @OPTIONS@, @COMMANDS@ and @VERSION@ in it.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

from keelway import completion, methods, parsers, tool
from keelway.parsers import Parser

OPTION_LINE = re.compile(r" {2,6}(-\S+(?: \S+)*)(?: {2,}(.*))?")


def _escape(text: str) -> str:
    for plain, roff in (("\\", r"\e"), ("-", r"\-"), ("'", r"\(aq"), ("`", "")):
        text = text.replace(plain, roff)
    return r"\&" + re.sub(r"[^\x00-\x7f]", lambda match: rf"\[u{ord(match[0]):04X}]", text)


def _entry(term: str, meaning: str) -> str:
    return f".TP\n\\fB{_escape(term)}\\fR\n{_escape(meaning)}"


def _options(parser: Parser, but: tuple[str, ...] = ()) -> list[str]:
    return [
        _entry(
            f"{', '.join(action.option_strings)} {parsers.operand(action)}".strip(),
            parsers.meaning(action),
        )
        for action in parsers.arguments(parser)
        if action.dest not in but
    ]


def _from_parsers(found: dict[str, Parser]) -> dict[str, list[str]]:
    (_, top), *rest = found.items()
    commands = []
    for name, parser in rest:
        commands += [f'.SS "{_escape(name)}"', _escape(parser.description or "")]
        commands += _options(parser, but=("help", "socket"))
    return {"OPTIONS": _options(top), "COMMANDS": commands}


def _from_help(program: Path) -> dict[str, list[str]]:
    text = subprocess.run([program, "--help"], check=True, capture_output=True, text=True).stdout
    usage, *lines = text.splitlines()
    entries: list[list[str]] = []
    for line in lines:
        if match := OPTION_LINE.fullmatch(line):
            entries.append([match[1], match[2] or ""])
        elif line.startswith(" "):
            entries[-1][1] += " " + line.strip()
    for entry in entries:
        # One that fills its column has a single space before its meaning.
        if not entry[1] and (match := re.fullmatch(r"(.*?) ([a-z].*)", entry[0])):
            entry[:] = match.groups()
    return {
        "SYNOPSIS": [_escape(usage.partition(" ")[2])],
        "OPTIONS": [_entry(term, meaning.strip()) for term, meaning in entries],
    }


def _page(options: argparse.Namespace) -> str:
    if options.program:
        parts = _from_help(options.program.resolve())
    elif options.source.name.startswith("keelway-rpc"):
        parts = _from_parsers(completion.rpc_parsers())
    else:
        parts = _from_parsers(parsers.walk("keelway", tool.make_parser()))
    parts["VERSION"] = [options.version]
    source: str = options.source.read_text()
    return re.sub(r"@([A-Z]+)@", lambda match: "\n".join(parts[match[1]]), source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("depfile", type=Path, help="gets the Python files that were used")
    parser.add_argument("--source", type=Path, help="of a page; without it, write the completion")
    parser.add_argument("--program", type=Path, help="take the options from its --help")
    parser.add_argument("--version")
    options = parser.parse_args()
    options.output.write_text(
        _page(options) if options.source else completion.bash(tool.make_parser())
    )
    used = [str(each.__file__) for name, each in sys.modules.items() if name.startswith("keelway")]
    paths = (re.sub(r"([ #])", r"\\\1", path) for path in [*used, methods.DESCRIPTIONS])
    options.depfile.write_text(f"{options.output}: {' '.join(paths)}\n")


if __name__ == "__main__":
    main()
