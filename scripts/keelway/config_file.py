"""Reads a saved configuration as a list of calls, and says where it is wrong."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from .client import CommandError, Json

_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|((?://|#)[^\n]*|/\*.*?\*/)', re.DOTALL)
CURLY_QUOTE = re.compile("[\u2018\u2019\u201c\u201d\u201e]")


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


def read_calls(source: str | None, whole: bool) -> list[Json]:
    """`source` is a path, the JSON itself, or None for standard input."""
    return _calls(_read(source), whole)
