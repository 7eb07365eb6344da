"""What the figures in a results file mean, and how they are written for a reader."""

import math
import unicodedata
from dataclasses import dataclass, replace

from keelway.client import Json

from . import model

# A ratio this close to 1 is within the noise of alternating runs.
LEVEL_WITHIN = 0.05
# With fewer pairs than this, a machine's drift can decide a ratio.
ENOUGH_PAIRS = 9


@dataclass(frozen=True)
class Metric:
    name: str
    unit: str = ""
    lower_is_better: bool = False

    @property
    def heading(self) -> str:
        return f"{self.name} ({self.unit})" if self.unit else self.name


PERCENTILES = tuple(f"p{each}_us" for each in model.PERCENTILES)
METRICS = {
    "iops": Metric("IOPS"),
    "mib_per_s": Metric("MiB/s"),
    "iops_per_core": Metric("IOPS per core"),
    "mean_us": Metric("Mean latency", "µs", True),
    **{key: Metric(key.removesuffix("_us"), "µs", True) for key in PERCENTILES},
    "max_us": Metric("Greatest latency", "µs", True),
    "target_cores": Metric("Target cores used", "", True),
    "host_cores": Metric("Host cores used", "", True),
    "target_busy_us_per_io": Metric("Target time per I/O", "µs", True),
    "kib_per_connection": Metric("Memory per connection", "KiB", True),
    "off_limit_percent": Metric("Furthest from its limit", "%", True),
    "share_percent": Metric("Share of the limit", "%"),
    "slowest_guest_percent": Metric("Slowest guest, of the mean", "%"),
}


def metric(key: str) -> Metric:
    return METRICS.get(key) or Metric(plain(key), lower_is_better=key.endswith("_us"))


def plain(text: object) -> str:
    """One line, without the characters that XML or UTF-8 cannot hold."""
    return "".join(
        "\ufffd" if unicodedata.category(character) in ("Cc", "Cs", "Cn") else character
        for character in " ".join(str(text).split())
    )


def number(value: float) -> str:
    """Three significant digits, or all those before the point."""
    if abs(value) >= 100 or value == 0 or not math.isfinite(value):
        return f"{value:,.0f}"
    return f"{value:.{2 - math.floor(math.log10(abs(value)))}f}"


def factor(value: float) -> str:
    return f"{value:.3f}" if value < 0.1 else f"{value:.2f}"


def short_number(value: float) -> str:
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= scale * 0.9995:
            return f"{value / scale:.3g}{suffix}"
    return f"{value:.3g}"


def median_of(side: Json, key: str) -> float | None:
    value = (side.get("median") or {}).get(key)
    return float(value) if value is not None and math.isfinite(value) else None


def measured_points(case: Json) -> list[Json]:
    if case.get("not_run"):
        return []
    return [point for point in case.get("points") or [] if not point.get("not_run")]


def sides_of(points: list[Json]) -> list[Json]:
    return [side for point in points for side in point.get("sides") or []]


@dataclass(frozen=True)
class Ratio:
    case: str
    point: str
    key: str
    of: str
    to: str
    median: float
    low: float
    high: float
    pairs: int

    @property
    def sides(self) -> str:
        return f"{self.of} / {self.to}"

    @property
    def verdict(self) -> str:
        if round(abs(self.median - 1), 9) <= LEVEL_WITHIN:
            return "level"
        return "better" if (self.median < 1) == metric(self.key).lower_is_better else "worse"


def ratios_of(case: Json) -> list[Ratio]:
    return [
        Ratio(
            case=plain(case["title"]),
            point=plain(point["label"]),
            key=ratio["metric"],
            of=plain(ratio["of"]),
            to=plain(ratio["to"]),
            median=float(ratio["median"]),
            low=float(ratio["low"]),
            high=float(ratio["high"]),
            pairs=int(ratio["pairs"]),
        )
        for point in measured_points(case)
        for ratio in point.get("ratios") or []
    ]


def headline_ratios(case: Json) -> list[Ratio]:
    """The ratios of the metric that the case is about; all of them if it has none of those."""
    keys = {case.get("metric")}
    if case["kind"] == "latency":
        keys |= {"mean_us", "p99_us"}
    if case["kind"] == "cost":
        keys.add("target_busy_us_per_io")
    ratios = ratios_of(case)
    return [ratio for ratio in ratios if ratio.key in keys] or ratios


def summary_ratios(case: Json) -> list[Ratio]:
    """A sweep is represented by its knee, or its many points would swamp the other cases."""
    ratios = headline_ratios(case)
    knee = (case.get("knee") or {}).get("label")
    at_knee = [ratio for ratio in ratios if knee and ratio.point == plain(knee)]
    return [replace(ratio, point=f"At the knee: {ratio.point}") for ratio in at_knee] or ratios
