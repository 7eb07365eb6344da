"""The report's charts. This is the only module that imports matplotlib."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable
from itertools import groupby
from typing import TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from keelway.client import Json

from .report_data import (
    ENOUGH_PAIRS,
    PERCENTILES,
    Ratio,
    factor,
    measured_points,
    median_of,
    metric,
    number,
    plain,
    short_number,
    sides_of,
)

Subject = TypeVar("Subject")

WIDTH_INCHES = 9.0
INK = "#1f2933"
MUTED = "#616e7c"
# Enough for nine pairings of host and target. The markers tell them apart without colour.
COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#7b8794",
    "#332288",
    "#ddcc77",
)
MARKERS = "osD^vPX<>"
VERDICT_COLOURS = {"better": "#0072b2", "level": MUTED, "worse": "#c2410c"}
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "keelway",  # The same results give the same file.
    "text.parse_math": False,  # A dollar sign in a label is a dollar sign.
    "font.size": 9.5,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": "#9aa5b1",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "grid.color": "#e4e7eb",
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
}


def ratio_chart(ratios: list[Ratio], caption: str = "") -> str:
    """Each ratio with its spread, on a white card so that it reads on any background."""
    return _render(lambda figure, rows: _draw_ratios(figure, rows, caption), ratios)


def case_chart(case: Json) -> str:
    """The chart that suits the case's kind, or nothing if it has no figures to draw."""
    drawers = {"curve": _draw_curve, "latency": _draw_latency}
    return _render(drawers.get(case["kind"], _draw_bars), case)


def _render(draw: Callable[[Figure, Subject], None], subject: Subject) -> str:
    with matplotlib.rc_context(), warnings.catch_warnings():
        # The reader's fonts draw the text, so ours need not have every letter.
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        figure = Figure(layout="constrained")
        draw(figure, subject)
        if not figure.axes:
            return ""
        output = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(output, format="svg", metadata=metadata)
    svg = output.getvalue()
    return svg[svg.index("<svg") :]


def _fit(text: object, width: int, lines: int = 1) -> str:
    """Shortens a label; the tables hold it whole."""
    text = plain(text)
    if lines > 1:
        return textwrap.fill(text, width, max_lines=lines, placeholder="…")
    return text if len(text) <= width else text[: width - 1] + "…"


def _side_names(points: list[Json]) -> list[str]:
    return list(dict.fromkeys(side["name"] for side in sides_of(points)))


def _look(index: int) -> Json:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def _legend(axes: Axes, names: list[str]) -> None:
    handles = [axes.plot([], [], linestyle="", **_look(index))[0] for index in range(len(names))]
    legend = axes.legend(handles, ["side"] * len(names), loc="upper left", bbox_to_anchor=(1, 1))
    # Set afterwards, because legend() drops a label that starts with an underscore.
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(_fit(name, 22, lines=3))


def _log_latency_axis(axes: Axes, heading: str) -> None:
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.3, high * 1.3)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 1000 else (1,)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axes.set_ylabel(f"{heading}, log scale")
    axes.grid(axis="y")


def _draw_ratios(figure: Figure, ratios: list[Ratio], caption: str) -> None:
    ratios = [ratio for ratio in ratios if 0 < ratio.median < math.inf]
    if not ratios:
        return
    panels = {
        title: group
        for title, lower in (("Higher is better", False), ("Lower is better", True))
        if (group := [ratio for ratio in ratios if metric(ratio.key).lower_is_better == lower])
    }
    rows = [len(group) + len({ratio.case for ratio in group}) for group in panels.values()]
    figure.set_size_inches(WIDTH_INCHES, 0.215 * sum(rows) + 0.7 * len(rows) + 0.3 * bool(caption))
    grid = figure.subplots(len(rows), squeeze=False, height_ratios=rows)
    for axes, (title, group) in zip(grid[:, 0], panels.items(), strict=True):
        _draw_ratio_rows(axes, group)
        axes.set_title(title, color=MUTED)
    if caption:
        figure.suptitle(_fit(caption, 100), x=0.015, ha="left", fontsize=10.5, weight="bold")


def _draw_ratio_rows(axes: Axes, ratios: list[Ratio]) -> None:
    labels: list[str] = []
    headings = []
    for heading, group in groupby(ratios, lambda ratio: ratio.case):
        headings.append(len(labels))
        labels.append(_fit(heading, 50))
        for ratio in group:
            _draw_ratio(axes, len(labels), ratio)
            suffix = "" if ratio.key == "iops" else f": {_fit(metric(ratio.key).name, 22)}"
            labels.append(_fit(ratio.point, 58 - len(suffix)) + suffix)
    axes.set_yticks(range(len(labels)), labels)
    for row in headings:
        axes.get_yticklabels()[row].set_fontweight("bold")
    axes.set_ylim(len(labels) - 0.4, -0.5)
    axes.tick_params(axis="y", length=0, pad=7)
    axes.spines["left"].set_visible(False)

    ends = [end for ratio in ratios for end in (ratio.low, ratio.median, ratio.high)]
    ends = [end for end in ends if 0 < end < math.inf]
    low, high = min(0.8, *ends) / 1.08, max(1.25, *ends) * 1.08
    ticks: tuple[float, ...] = (0.2, 0.3, 0.5, 0.67, 0.8, 1, 1.25, 1.5, 2, 3, 5)
    if high / low > 10:
        ticks = (0.001, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 1000)
    if high / low > 200:
        ticks = (0.001, 0.01, 0.1, 1, 10, 100, 1000)
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(low, high)
    axes.grid(axis="x")
    axes.axvline(1, color=INK, linewidth=1, zorder=1)


def _draw_ratio(axes: Axes, row: int, ratio: Ratio) -> None:
    colour = VERDICT_COLOURS[ratio.verdict]
    axes.plot([ratio.low, ratio.high], [row, row], color=colour, linewidth=3, alpha=0.4)
    axes.plot([ratio.median], [row], "o", color=colour, markersize=6)
    beside = axes.get_yaxis_transform()
    text = f"{factor(ratio.median)}×"
    if ratio.pairs < ENOUGH_PAIRS:
        text += f" ({ratio.pairs} pair{'s' * (ratio.pairs != 1)})"
    axes.text(1.02, row, text, transform=beside, va="center", color=colour, weight="bold")


def _draw_bars(figure: Figure, case: Json) -> None:
    key = case.get("metric") or "iops"
    points = measured_points(case)
    names = _side_names(points)
    bars: list[tuple[float, Json, float]] = []
    ticks: dict[float, str] = {}
    row = 0.0
    for point in points:
        values = [(side, median_of(side, key)) for side in sides_of([point])]
        group = [(side, value) for side, value in values if value is not None]
        if group:
            ticks[row + (len(group) - 1) / 2] = _fit(point["label"], 40, lines=2)
            bars += [(row + index, side, value) for index, (side, value) in enumerate(group)]
            row += len(group) + 0.7
    if len(bars) < 2:
        return
    figure.set_size_inches(WIDTH_INCHES, 0.22 * row + 0.75)
    axes = figure.subplots()
    for y, side, value in bars:
        axes.barh(y, value, height=0.88, color=_look(names.index(side["name"]))["color"])
        runs = [run[key] for run in side.get("runs") or [] if run.get(key) is not None]
        if len(runs) > 1:
            axes.plot([min(runs), max(runs)], [y, y], color=INK, linewidth=0.9)
        end = (max([value, *runs]), y)
        text = short_number(value) if value >= 10_000 else number(value)
        axes.annotate(text, end, xytext=(5, 0), textcoords="offset points", va="center")
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.tick_params(axis="y", length=0, pad=7)
    axes.set_ylim(row - 0.9, -0.8)
    axes.margins(x=0.14)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    ranges = ": median, with a line over the range of the runs" if axes.lines else ""
    axes.set_xlabel(metric(key).heading + ranges)
    axes.grid(axis="x")
    _legend(axes, names)


def _draw_latency(figure: Figure, case: Json) -> None:
    points = [
        point
        for point in measured_points(case)
        if any(median_of(side, key) for side in sides_of([point]) for key in PERCENTILES)
    ]
    if not points:
        _draw_bars(figure, case)
        return
    names = _side_names(points)
    keys = [key for key in PERCENTILES if any(median_of(side, key) for side in sides_of(points))]
    columns = min(2, len(points))
    rows = math.ceil(len(points) / columns)
    figure.set_size_inches(WIDTH_INCHES, max(2.9, 0.4 * len(names)) * rows)
    for index, point in enumerate(points):
        axes = figure.add_subplot(rows, columns, index + 1)
        for side in sides_of([point]):
            values = [median_of(side, key) or math.nan for key in keys]
            axes.plot(range(len(keys)), values, **_look(names.index(side["name"])))
        axes.set_xticks(range(len(keys)), [metric(key).name for key in keys], fontsize=8.5)
        axes.set_title(_fit(point["label"], 80 // columns, lines=2))
        _log_latency_axis(axes, "Latency (µs)")
    _legend(figure.axes[columns - 1], names)


def _draw_curve(figure: Figure, case: Json) -> None:
    key = case.get("metric") or "iops"
    points = [point for point in measured_points(case) if point.get("x") is not None]
    xs = sorted({point["x"] for point in points})
    knee = case.get("knee")
    if len(xs) < 2 or not any(median_of(side, key) for side in sides_of(points)):
        _draw_bars(figure, case)
        return
    tail = (knee or {}).get("metric") or "p99_us"
    has_tail = bool(knee) and any(median_of(side, tail) for side in sides_of(points))
    figure.set_size_inches(WIDTH_INCHES, 5.2 if has_tail else 3.2)
    panels = figure.subplots(1 + has_tail, squeeze=False, sharex=True)[:, 0]
    top, bottom = panels[0], panels[-1]
    _draw_series(top, points, key, key, knee)
    top.set_ylim(0, top.get_ylim()[1] * 1.12)
    top.yaxis.set_major_formatter(FuncFormatter(lambda value, _: short_number(value)))
    top.set_ylabel(metric(key).heading)
    top.grid(axis="y")
    if knee and has_tail:
        _draw_series(bottom, points, tail, key, knee)
        _draw_ceiling(bottom, knee["ceiling_us"])
        _log_latency_axis(bottom, metric(tail).heading)
    if len(xs) < len(points):
        top.set_title("Pale marks are other ways to reach the same load", color=MUTED)
    _label_x_axis(bottom, xs, _fit(case.get("x_label") or "", 70))
    _legend(top, _side_names(points))


def _draw_series(axes: Axes, points: list[Json], key: str, rank: str, knee: Json | None) -> None:
    """A sweep reaches one x in several ways, so the line joins the points best in `rank`."""
    sign = -1 if metric(rank).lower_is_better else 1
    for index, name in enumerate(_side_names(points)):
        samples = sorted(
            (point["x"], sign * (median_of(side, rank) or 0), value, point["label"])
            for point in points
            for side in sides_of([point])
            if side["name"] == name and (value := median_of(side, key)) is not None
        )
        best = {x: value for x, _, value, _ in samples}
        axes.plot(list(best), list(best.values()), **_look(index))
        for x, _, value, label in samples:
            if value != best[x]:
                axes.plot([x], [value], alpha=0.4, **_look(index))
            if knee and index == 0 and label == knee.get("label"):
                axes.plot([x], [value], "o", markersize=14, fillstyle="none", color=INK)
                axes.axvline(x, color=INK, linestyle=":", linewidth=1)
                axes.text(x, 0.03, " knee", transform=axes.get_xaxis_transform())


def _draw_ceiling(axes: Axes, ceiling_us: float) -> None:
    colour = VERDICT_COLOURS["worse"]
    axes.axhline(ceiling_us, color=colour, linestyle="--", linewidth=1)
    text = f"ceiling, {number(ceiling_us)} µs"
    beside = axes.get_yaxis_transform()
    axes.text(1.02, ceiling_us, text, transform=beside, va="center", color=colour)


def _label_x_axis(axes: Axes, xs: list[float], label: str) -> None:
    logarithmic = xs[0] > 0 and xs[-1] / xs[0] >= 16
    if logarithmic:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    place: Callable[[float], float] = math.log if logarithmic else float
    least_gap = (place(xs[-1]) - place(xs[0])) / 18
    ticks = xs[:1]
    for x in xs:
        if place(x) - place(ticks[-1]) >= least_gap:
            ticks.append(x)
    axes.set_xticks(ticks, [f"{tick:,.10g}" for tick in ticks])
    axes.set_xlabel(f"{label} (log scale)" if logarithmic else label)
