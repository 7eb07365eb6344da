"""The table of cases, and the choice among them. A new front end adds its builders to TABLE."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from . import iscsi_cases, limits, peer_cases, upgrade, vhost_cases, workload_cases
from .context import Context
from .model import BenchError, Case
from .settings import Settings, Table

CHOICES = ("transport", "host", "target", "disk")


def _fixed(name: str) -> Callable[[Context], list[Case]]:
    def build(context: Context) -> list[Case]:
        context.require_no_choices(name)
        cases = (*peer_cases.cases(), *limits.cases(), *upgrade.cases())
        return [case for case in cases if _matches(case, name)]

    return build


TABLE = {name: _fixed(name) for name in ("spdk", "ceiling", "limits", "upgrade")}
TABLE |= workload_cases.BUILDERS | vhost_cases.BUILDERS | iscsi_cases.BUILDERS


def _matches(case: Case, name: str) -> bool:
    return case.name == name or case.name.startswith(f"{name}-")


def _build(table: Table, settings: Settings, host_cores: int, target_cores: int) -> list[Case]:
    name = table["name"]
    choices = {key: table[key] for key in CHOICES if key in table}
    context = Context(settings, host_cores, target_cores, choices, table.get("against"))
    if table.get("loads"):
        points = tuple(context.point(load) for load in table["loads"])
        cases = [Case(name, name, "Loads from the settings file.", points)]
    elif name in TABLE:
        cases = TABLE[name](context)
    else:
        raise BenchError(f"the case {name!r} needs loads, or one of the names {', '.join(TABLE)}")
    if any(len(set(point.sides)) < len(point.sides) for case in cases for point in case.points):
        raise BenchError(f"the case {name!r} is set against itself")
    return cases


def build(settings: Settings, host_cores: int, target_cores: int = 1) -> list[Case]:
    cases: dict[str, Case] = {}
    for number, table in enumerate(settings.cases or [{"name": name} for name in TABLE], 1):
        for case in _build(table, settings, host_cores, target_cores):
            name = f"{case.name}-{number}" if case.name in cases else case.name
            cases[name] = replace(case, name=name)
    return list(cases.values())


def select(cases: Sequence[Case], only: Sequence[str]) -> list[Case]:
    """Each of `only` is a name or its first words, and after a colon, part of a point's label."""
    wanted: set[tuple[str, str]] = set()
    for each in only:
        name, _, text = each.partition(":")
        named = [case for case in cases if _matches(case, name)]
        found = {(c.name, p.label) for c in named for p in c.points if text in p.label}
        if not found:
            raise BenchError(f"--only {each!r} matches nothing; --list shows the cases")
        wanted |= found
    narrowed = (
        replace(case, points=tuple(p for p in case.points if (case.name, p.label) in wanted))
        for case in cases
    )
    return [case for case in narrowed if case.points] if only else list(cases)
