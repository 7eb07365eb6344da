"""Medians, paired ratios and the knee."""

from collections.abc import Sequence
from statistics import median

from keelway.client import Json

from .model import Metrics

COMPARED = (
    "iops",
    "mib_per_s",
    "mean_us",
    "p99_us",
    "max_us",
    "iops_per_core",
    "target_busy_us_per_io",
    "kib_per_connection",
)


def medians(runs: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for run in runs for name in run)
    return {name: median(run[name] for run in runs if name in run) for name in names}


def ratios(runs: dict[str, list[Metrics]]) -> list[Json]:
    """The first side to each other one, round by round, so that the machine's drift cancels."""
    first, *others = runs
    found = []
    for other in others:
        for metric in COMPARED:
            pairs = zip(runs[first], runs[other], strict=True)
            each = [a[metric] / b[metric] for a, b in pairs if metric in a and b.get(metric, 0) > 0]
            if each:
                spread = {"median": median(each), "low": min(each), "high": max(each)}
                found.append(
                    {"metric": metric, "of": first, "to": other, **spread, "pairs": len(each)}
                )
    return found


def wins(ours: Sequence[float], theirs: Sequence[float], lower_is_better: bool) -> bool:
    """Judged round by round, as the ratios are."""
    lead = median(a - b for a, b in zip(ours, theirs, strict=True))
    return lead < 0 if lower_is_better else lead > 0


def knee(points: Sequence[Json], ceiling_us: float) -> Json:
    """The fastest point whose 99th percentile stays within the ceiling."""
    measured = [(each["sides"][0]["median"], each["label"]) for each in points if each["sides"]]
    within = [(m["iops"], label) for m, label in measured if m["p99_us"] <= ceiling_us]
    return {"label": max(within)[1] if within else None, "ceiling_us": ceiling_us}
