"""Writes the methods' descriptions out: as rpc.py's data, and as the reference page."""

import json

from . import config
from .client import Json
from .methods import Field, fields

_INTRODUCTION = """\
# RPC reference

`scripts/update_rpc.py` generates this page from the method tables in the C source.
[nvmf_tgt.md](nvmf_tgt.md) covers `rpc.py`, the protocol, its limits and its error codes.

- `a.b` is the member `b` of the object `a`. In a result, `?` marks what is not always there.
- In the `rpc.py` column, `#1` is the first positional argument. A `bool` flag takes no value, and
  `strings` and `uints` are separated by commas. A parameter with no entry can be sent only as JSON.
- A parameter with no default shown is false, 0 or unset.
- **Ignored** parameters tune something that Keelway does not have. **Refused** ones ask for a
  feature that it lacks, and are an error unless they are at their default.
"""

_STATES = {
    "runtime": "",
    "startup": "Only before `framework_start_init`.",
    "any": "Also before `framework_start_init`.",
}
_USES = {None: "", "ignored": "**Ignored.** ", "unsupported": "**Refused.** "}


def _by_name(methods: list[Json]) -> list[Json]:
    return sorted(methods, key=lambda method: method["name"])


def as_json(methods: list[Json]) -> str:
    """A line for each method and each parameter, which keeps differences readable."""
    entries = []
    for method in _by_name(methods):
        head = json.dumps({name: value for name, value in method.items() if name != "params"})
        params = ",".join(f"\n  {json.dumps(param)}" for param in method["params"])
        entries.append(f'{head[:-1]}, "params": [{params}]}}')
    return "[\n" + ",\n".join(entries) + "\n]\n"


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _type(param: Json) -> str:
    unit = " bytes" if param["type"].startswith("string") else ""
    if "max" in param:
        low = f"{param['min']} to" if "min" in param else "up to"
        return f"{param['type']}, {low} {param['max']}{unit}"
    return str(param["type"]) + (f", {param['min']} or more{unit}" if "min" in param else "")


def _field_row(field: Field) -> str:
    plain, negating = field.flags()
    forms = [f"#{field.position}"] if field.position else [f"`{flag}`" for flag in plain]
    forms += [f"`{flag}` (false)" for flag in negating]
    default = f"`{json.dumps(field.param['default'])}`" if "default" in field.param else ""
    return _row(
        f"`{field.name}`",
        _type(field.param),
        ", ".join(forms),
        "required" if field.required else default,
        _USES[field.use] + field.meaning(),
    )


def _section(method: Json) -> list[str]:
    aliases = ", ".join(f"`{alias}`" for alias in method.get("aliases", ()))
    summary = [
        method.get("help", "").removesuffix(".") + ".",
        _STATES[method["state"]],
        f"Older name: {aliases}." if aliases else "",
    ]
    lines = [f"## {method['name']}", "", " ".join(filter(None, summary)), ""]
    if rows := [_field_row(field) for field in fields(method["params"])]:
        lines += [_row("Parameter", "Type", "`rpc.py`", "Default", "Meaning"), "|---" * 5 + "|"]
        lines += [*rows, ""]
    return [*lines, f"Result: {method.get('result', '`true`')}", ""]


def as_markdown(methods: list[Json]) -> str:
    methods = _by_name(methods)
    families: dict[str, list[str]] = {}
    for name in (method["name"] for method in methods):
        families.setdefault(name.split("_")[0], []).append(f"[{name}](#{name})")
    lines = [_INTRODUCTION, _row("Family", "Methods"), "|---|---|"]
    lines += [_row(family, ", ".join(links)) for family, links in families.items()]
    lines += [_row("`rpc.py` only", ", ".join(f"`{name}`" for name in config.COMMANDS)), ""]
    for method in methods:
        lines += _section(method)
    return "\n".join(lines)
