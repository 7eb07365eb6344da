"""Turns a results file into one self-contained HTML page, and into the chart for the docs."""

import html
import importlib
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from types import ModuleType

from keelway.client import Json

from .report_data import (
    ENOUGH_PAIRS,
    LEVEL_WITHIN,
    METRICS,
    Ratio,
    factor,
    headline_ratios,
    measured_points,
    median_of,
    metric,
    number,
    plain,
    ratios_of,
    sides_of,
    summary_ratios,
)

FORMAT = 1
MOST_COLUMNS = 8  # With more, latencies get a table of their own.
EMULATED = (
    '<p class="notice"><strong>Emulated run.</strong> These figures come from an emulated machine. '
    "They show that each set-up works, not how fast it is on real hardware.</p>"
)


class ReportError(Exception):
    """The report cannot be made; the message tells the user why."""


def require_matplotlib() -> None:
    """Lets a caller learn before a long run that it could not draw the report."""
    _charts()


def load_results(path: Path) -> Json:
    try:
        results = json.loads(path.read_bytes())
    except OSError as error:
        raise ReportError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ReportError(f"{path} is not JSON: {error}") from error
    if not isinstance(results, dict) or "format" not in results:
        raise ReportError(f"{path} is not a results file of scripts/bench.py")
    if results["format"] != FORMAT:
        raise ReportError(f"{path} has format {results['format']!r}; this version reads {FORMAT}")
    return results


def write_html(results: Json, path: Path) -> None:
    with _explaining_damage():
        page = _page(results)
    _write(path, page)


def write_ratio_chart(results: Json, path: Path) -> None:
    """Writes one SVG of every case's headline ratios of Keelway to SPDK."""
    with _explaining_damage():
        ratios = [
            ratio
            for case in results["cases"]
            for ratio in summary_ratios(case)
            if (ratio.of, ratio.to) == ("Keelway", "SPDK")
        ]
        caption = "Keelway / SPDK: median of paired ratios, with its spread (IOPS unless named)"
        if results.get("warnings"):
            caption = f"UNEQUAL TERMS. {caption}"
        if results.get("emulated"):
            caption = f"EMULATED. {caption}"
        svg = _charts().ratio_chart(ratios, caption)
    if not svg:
        raise ReportError("the results hold no ratio of Keelway to SPDK; run with --spdk DIR")
    _write(path, svg)


def _charts() -> ModuleType:
    try:
        return importlib.import_module(".report_charts", __package__)
    except ImportError as error:
        raise ReportError(
            f"the charts need matplotlib ({error}); run scripts/setup.sh --bench"
        ) from error


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ReportError(f"the results lack the field {error}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ReportError(f"the results hold a value of the wrong kind: {error}") from error


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ReportError(f"cannot write {path}: {error.strerror}") from error


def _text(value: object) -> str:
    return html.escape(plain(value))


def _page(results: Json) -> str:
    tag = ' <span class="tag">emulated</span>' if results.get("emulated") else ""
    title = "Keelway benchmark" + (" (emulated)" if tag else "")
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        '<meta http-equiv="Content-Security-Policy"'
        " content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>{title}</title><style>\n{style}</style></head><body><main>",
        f'<h1>{title}</h1><p class="muted">{_text(_byline(results))}</p>',
        EMULATED if tag else "",
        *(
            f'<p class="notice"><strong>Unequal terms in some points.</strong> {_text(each)}</p>'
            for each in results.get("warnings") or []
        ),
        *_summary(results),
    ]
    for index, case in enumerate(results["cases"]):
        if measured_points(case):
            parts.append(f'<h2 id="case-{index}">{_text(case["title"])}{tag}</h2>')
            parts += _case(case)
    parts += [*_not_run(results), *_hardware(results), *_method(results), "</main></body></html>"]
    return "\n".join(part for part in parts if part) + "\n"


def _byline(results: Json) -> str:
    peers = [
        f"{'SPDK' if name == 'spdk' else name} {version}"
        for name, version in (results.get("peers") or {}).items()
        if version
    ]
    against = f" against {', '.join(peers)}" if peers else ""
    minutes, seconds = divmod(round(results["seconds"]), 60)
    return (
        f"Keelway {results['keelway']}{against}. "
        f"Started {str(results['started']).replace('T', ' ', 1)}; took {minutes} min {seconds} s."
    )


def _summary(results: Json) -> Iterator[str]:
    cases = results["cases"]
    ran = {index: case for index, case in enumerate(cases) if measured_points(case)}
    yield "<h2>Summary</h2>"
    left_out = ' <a href="#not-run">See what was not run.</a>' if _omissions(results) else ""
    partial = sum(len(measured_points(case)) < len(case["points"]) for case in ran.values())
    in_part = f", {partial} of them only in part" if partial else ""
    yield f"<p>Cases run: {len(ran)} of {len(cases)}{in_part}.{left_out}</p>"
    ratios = [ratio for case in cases for ratio in summary_ratios(case)]
    if rough := sum(ratio.pairs < ENOUGH_PAIRS for ratio in ratios):
        yield (
            f'<p class="notice">Ratios from fewer than {ENOUGH_PAIRS} pairs of runs: {rough} of '
            f"{len(ratios)}. They are marked below; the machine's drift may have decided them.</p>"
        )
    for sides in dict.fromkeys(ratio.sides for ratio in ratios):
        group = [ratio for ratio in ratios if ratio.sides == sides]
        counts = Counter(ratio.verdict for ratio in group)
        tally = ", ".join(
            f"{counts[verdict]} {verdict}" for verdict in ("better", "level", "worse")
        )
        yield f"<h3>{_text(sides)}: {tally}</h3>"
        yield _figure(_charts().ratio_chart(group), f"Ratios of {sides}")
    if ratios:
        yield (
            '<p class="muted">A dot is the median of paired ratios, of IOPS unless another measure '
            f"is named, and its bar is their spread. Within {LEVEL_WITHIN:.0%} of 1× is level.</p>"
        )
    if ran:
        yield '<h3>Best figure of each case</h3><div class="table"><table>'
        yield _head(["Case", "Work", "Side", "Measure"], ["Median"])
        yield from (_best_row(index, case) for index, case in ran.items())
        yield "</table></div>"


def _best_row(index: int, case: Json) -> str:
    """The best that the first side, which is the one under test, did in the case."""
    key = case.get("metric") or "iops"
    found = [
        (value, plain(point["label"]), plain(side["name"]))
        for point in measured_points(case)
        for side in sides_of([point])[:1]
        if (value := median_of(side, key)) is not None
    ]
    cells = '<td colspan="4"></td>'
    if found:
        value, label, name = min(found) if metric(key).lower_is_better else max(found)
        cells = _cells([label, name, metric(key).heading], [number(value)])
    link = f'<a href="#case-{index}">{_text(case["title"])}</a>'
    return f'<tbody><tr><th scope="row">{link}</th>{cells}</tr></tbody>'


def _figure(svg: str, description: str) -> str:
    return svg and f'<figure role="img" aria-label="{_text(description)}">{svg}</figure>'


def _head(words: list[str], numbers: list[str]) -> str:
    return f"<thead><tr>{_cells(words, numbers, 'th')}</tr></thead>"


def _cells(words: list[str], numbers: list[str], tag: str = "td") -> str:
    cells = [f"<{tag}>{_text(word)}</{tag}>" for word in words]
    cells += [f'<{tag} class="number">{_text(value)}</{tag}>' for value in numbers]
    return "".join(cells)


def _row_group(label: object, rows: list[str]) -> str:
    heading = f'<th scope="rowgroup" rowspan="{len(rows)}">{_text(label)}</th>'
    return f"<tbody><tr>{heading}{'</tr><tr>'.join(rows)}</tr></tbody>"


def _case(case: Json) -> Iterator[str]:
    if case.get("description"):
        yield f"<p>{_text(case['description'])}</p>"
    if knee := case.get("knee"):
        tail = metric(knee.get("metric") or "p99_us").name
        limit = f"{_text(tail)} latency under {number(knee['ceiling_us'])} µs"
        if knee.get("label"):
            yield f"<p>The knee, with {limit}: <strong>{_text(knee['label'])}</strong>.</p>"
        else:
            yield f"<p>There is no knee: no point kept {limit}.</p>"
    yield _figure(_charts().case_chart(case), f"Chart of {case['title']}; its table follows")
    headline = headline_ratios(case)
    yield from _ratio_table(headline)
    yield from _medians_tables(measured_points(case))
    if others := [ratio for ratio in ratios_of(case) if ratio not in headline]:
        yield "<details><summary>Ratios of the other measures</summary>"
        yield from _ratio_table(others)
        yield "</details>"
    for point in case["points"]:
        if remark := point.get("not_run") or point.get("note"):
            label = _text(point["label"]) + (", not run" if point.get("not_run") else "")
            yield f'<p class="remark"><strong>{label}:</strong> {_text(remark)}</p>'


def _medians_tables(points: list[Json]) -> Iterator[str]:
    sides = sides_of(points)
    known = dict.fromkeys([*METRICS, *(key for side in sides for key in side.get("median") or {})])
    keys = [key for key in known if any(median_of(side, key) is not None for side in sides)]
    latencies = [key for key in keys if key.endswith("_us")] if len(keys) > MOST_COLUMNS else []
    yield from _medians_table(points, [key for key in keys if key not in latencies])
    yield from _medians_table(points, latencies)


def _medians_table(points: list[Json], keys: list[str]) -> Iterator[str]:
    if not keys:
        return
    yield '<div class="table"><table>'
    names = {side["name"] for side in sides_of(points)}
    several = len(names) > 1
    words = ["Median of the runs", "Side"] if several else [f"Medians for {names.pop()}"]
    yield _head(words, [metric(key).heading for key in keys])
    for point in points:
        rows = []
        for side in sides_of([point]):
            values = [median_of(side, key) for key in keys]
            figures = ["–" if value is None else number(value) for value in values]
            rows.append(_cells([side["name"]] if several else [], figures))
        if rows:
            yield _row_group(point["label"], rows)
    yield "</table></div>"


def _ratio_table(ratios: list[Ratio]) -> Iterator[str]:
    if not ratios:
        return
    yield '<div class="table"><table>'
    yield _head(["Paired ratios", "Sides", "Measure"], ["Median", "Spread", "Pairs", "Verdict"])
    for label, group in groupby(ratios, lambda ratio: ratio.point):
        rows = [
            _cells(
                [ratio.sides, metric(ratio.key).name],
                [
                    f"{factor(ratio.median)}×",
                    f"{factor(ratio.low)} to {factor(ratio.high)}",
                    str(ratio.pairs),
                ],
            )
            + f'<td class="number {ratio.verdict}">{ratio.verdict}</td>'
            for ratio in group
        ]
        yield _row_group(label, rows)
    yield "</table></div>"


def _omissions(results: Json) -> list[tuple[str, str]]:
    omissions = []
    for case in results["cases"]:
        if case.get("not_run") or not case.get("points"):
            omissions.append((case["title"], case.get("not_run") or "it has no points"))
            continue
        skipped = [point for point in case["points"] if point.get("not_run")]
        for reason, points in groupby(skipped, lambda point: point["not_run"]):
            labels = "; ".join(point["label"] for point in points)
            omissions.append((f"{case['title']}: {labels}", reason))
    return omissions


def _not_run(results: Json) -> Iterator[str]:
    if omissions := _omissions(results):
        yield f'<h2 id="not-run">Not run</h2><table>{_head(["What", "Why"], [])}'
        yield from (_row_group(what, [_cells([why], [])]) for what, why in omissions)
        yield "</table>"


def _hardware(results: Json) -> Iterator[str]:
    yield "<h2>Hardware</h2>"
    for machine in results["hardware"]:
        role = plain(machine["role"])
        yield f'<h3>{_text(role[:1].upper() + role[1:])}</h3><table class="facts">'
        yield from (
            _row_group(name, [_cells([fact], [])]) for name, fact in machine["facts"].items()
        )
        yield "</table>"


def _method(results: Json) -> Iterator[str]:
    yield "<h2>Method</h2><ul>"
    yield from (f"<li>{_text(sentence)}</li>" for sentence in results["method"])
    yield f"</ul><p>Command: <code>{_text(results['command'])}</code></p>"
