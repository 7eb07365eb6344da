"""Runs the cases in alternating rounds, and gathers the results."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from keelway.client import Json

from . import summary
from .model import ISCSI, BenchError, Case, Metrics, NotRunError, Point, Side
from .progress import Progress
from .report_data import METRICS
from .rig import Rig

UNPAIRED_RUNS = 3
TRIAL_ROUNDS = 3
UNITS = {"iops": "IOPS", "mib_per_s": "MiB/s", "mean_us": "us", "kib_per_connection": "KiB"}
UNITS |= {"iops_per_core": "IOPS per core", "off_limit_percent": "%", "share_percent": "%"}
UNITS |= {"max_us": "us"}
ALSO_SHOWN = {"p99_us": "p99", "target_busy_us_per_io": "busy time"}


@dataclass
class Plan:
    """What will be run of a point."""

    point: Point
    sides: list[Side] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    not_run: str | None = None


def _line(case: Case, result: Json) -> str:
    if result["not_run"]:
        return f"  {result['label']}: not run: {result['not_run']}"
    figures = [
        f"{side['name']} {value:,.{0 if value >= 1000 else 1}f}"
        for side in result["sides"]
        if (value := side["median"].get(case.metric)) is not None
    ]
    parts = [f"  {result['label']}: {', '.join(figures)} {UNITS[case.metric]}"]
    for ratio in result["ratios"]:
        if ratio["metric"] == case.metric:
            parts.append(f"{ratio['median']:.2f}x ({ratio['low']:.2f} to {ratio['high']:.2f})")
        elif ratio["metric"] in ALSO_SHOWN:
            parts.append(f"{ALSO_SHOWN[ratio['metric']]} {ratio['median']:.2f}x")
    return "; ".join(parts + ([result["note"]] if result["note"] else []))


class Runner:
    def __init__(self, rig: Rig, cases: Sequence[Case]) -> None:
        self.results: list[Json] = []
        self.failed = False
        self.warnings: set[str] = set()
        self._rig = rig
        self._plans = [(case, [self._plan(point) for point in case.points]) for case in cases]
        runnable = [plan for _, plans in self._plans for plan in plans if not plan.not_run]
        self.progress = Progress(sum(self._rounds(plan) * len(plan.sides) for plan in runnable))

    def _plan(self, point: Point) -> Plan:
        plan = Plan(point)
        reasons = []
        for side in point.sides:
            try:
                self._rig.require(point, side)
                plan.sides.append(side)
            except NotRunError as reason:
                reasons.append(str(reason))
                plan.notes.append(f"{side.name} was not run: {reason}.")
        if reasons and (point.needs_all_sides or not plan.sides):
            return Plan(point, not_run=reasons[0])
        return plan

    def _rounds(self, plan: Plan) -> int:
        pairs = self._rig.settings.pairs
        paired = len(plan.sides) > 1 and plan.sides[0].host != "idle"
        return pairs if paired else min(pairs, UNPAIRED_RUNS)

    def _prefers_tuned(self, case: Case, plan: Plan, side: Side) -> bool:
        """Tries SPDK both ways. The trial's runs are not among the results."""
        if side.target != "spdk" or side.transport != "tcp":
            return False
        self.progress.show(f"{case.name}: {plan.point.label}: trying SPDK's settings")
        lower_is_better = METRICS[case.metric].lower_is_better
        metric = case.metric if lower_is_better else "iops"
        scores: dict[bool, list[float]] = {False: [], True: []}
        for number in range(min(TRIAL_ROUNDS, self._rounds(plan))):
            for tuned in (True, False) if number % 2 else (False, True):
                scores[tuned].append(self._rig.measure(plan.point, side, tuned)[metric])
        best = summary.wins(scores[True], scores[False], lower_is_better)
        setting = "--zcopy and 16 KiB in-capsule" if best else "its defaults"
        plan.notes.append(f"{side.name} ran with {setting}.")
        return best

    def _measure(self, case: Case, plan: Plan) -> dict[str, list[Metrics]]:
        # Another of SPDK's programs needs the hugepages that its NVMe targets hold.
        afresh = plan.point.guests or any(side.transport == ISCSI for side in plan.sides)
        self._rig.drop_targets(keep_cores=0 if afresh else plan.point.target_cores)
        tuned = {side: self._prefers_tuned(case, plan, side) for side in plan.sides}
        runs: dict[str, list[Metrics]] = {side.name: [] for side in plan.sides}
        for number in range(self._rounds(plan)):
            for side in plan.sides[::-1] if number % 2 else plan.sides:
                self.progress.show(f"{case.name}: {plan.point.label}: {side.name}")
                runs[side.name].append(self._rig.measure(plan.point, side, tuned[side]))
                self.progress.advance()
        return runs

    def _point(self, case: Case, plan: Plan) -> Json:
        runs: dict[str, list[Metrics]] = {}
        self._rig.warnings.clear()
        try:
            runs = {} if plan.not_run else self._measure(case, plan)
        except NotRunError as reason:
            plan.not_run = str(reason)
        except (BenchError, OSError) as error:
            plan.not_run = f"it failed: {error}"
            self.failed = True
            self._rig.drop_targets()
        if runs:
            plan.notes += sorted(self._rig.warnings)
            self.warnings |= self._rig.warnings
        return {
            "label": plan.point.label,
            "x": plan.point.x,
            "note": " ".join(plan.notes) or None,
            "not_run": plan.not_run,
            "sides": [
                {"name": name, "runs": each, "median": summary.medians(each)}
                for name, each in runs.items()
            ],
            "ratios": summary.ratios(runs) if runs else [],
        }

    def _add_case(self, case: Case, points: list[Json]) -> None:
        reasons = [point["not_run"] for point in points] or ["the run was interrupted"]
        ceiling = case.knee_ceiling_us
        self.results.append(
            {
                "name": case.name,
                "title": case.title,
                "description": case.description,
                "not_run": reasons[0] if all(reasons) else None,
                "kind": case.kind,
                "x_label": case.x_label,
                "metric": case.metric,
                "knee": summary.knee(points, ceiling) if ceiling else None,
                "points": points,
            }
        )

    def run(self) -> None:
        """After an interruption, `results` holds the points that had finished."""
        for case, plans in self._plans:
            self.progress.say(f"{case.name}: {case.title}")
            points: list[Json] = []
            try:
                for plan in plans:
                    points.append(self._point(case, plan))
                    self.progress.say(_line(case, points[-1]))
            finally:
                self.progress.clear()
                self._add_case(case, points)
