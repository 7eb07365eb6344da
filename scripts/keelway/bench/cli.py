"""The command line of bench.py."""

import argparse
import contextlib
import json
import math
import shlex
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from keelway.client import Json

from . import cases, hardware, interrupts
from .model import BenchError, NotRunError
from .processes import run
from .report import FORMAT, ReportError, require_matplotlib, write_html
from .rig import Rig
from .runner import UNPAIRED_RUNS, Runner
from .settings import Settings, read_settings

EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bench.py", description="Measures Keelway and its peers. See docs/bench.md."
    )
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="TOML settings; without them, every case on loopback")
    add("--spdk", type=Path, metavar="DIR", help="a built SPDK tree to compare with")
    add("--build", type=Path, metavar="DIR", help="Keelway's build (default: build)")
    add(
        "--only",
        action="append",
        default=[],
        metavar="NAME[:TEXT]",
        help="only this case or group, and only points with TEXT in their label; repeatable",
    )
    add("--pairs", type=int, metavar="N", help="rounds of each comparison (default: 9)")
    add("--seconds", type=float, metavar="S", help="length of a run (default: 0.5)")
    add(
        "--output",
        type=Path,
        default=Path("bench-results"),
        metavar="DIR",
        help="where results.json and report.html go (default: bench-results)",
    )
    add("--no-report", action="store_true", help="write only the JSON")
    add("--emulated", action="store_true", help="label the results as from an emulated machine")
    add("--list", action="store_true", help="print the cases and their points, and run nothing")
    return parser


def _settings(arguments: argparse.Namespace) -> Settings:
    settings = read_settings(arguments.file) if arguments.file else Settings()
    for name in ("pairs", "seconds"):
        if (value := getattr(arguments, name)) is not None:
            if not 0 < value < math.inf:
                raise BenchError(f"--{name} must be above 0")
            setattr(settings, name, value)
    for name in ("spdk", "build"):
        if path := getattr(arguments, name):
            setattr(settings, name, path.resolve())
    if settings.spdk and not (settings.spdk / "build/bin/nvmf_tgt").exists():
        raise BenchError(f"{settings.spdk} is not a built SPDK tree: it has no build/bin/nvmf_tgt")
    if not arguments.list and not (settings.build / "app/nvmf_tgt").exists():
        raise BenchError(f"{settings.build} has no app/nvmf_tgt; run scripts/setup.sh")
    return settings


def _method(rig: Rig) -> list[str]:
    settings = rig.settings
    return [
        f"A run lasts {settings.seconds:g} s, or {math.ceil(settings.seconds)} s with a perf tool, "
        f"after {settings.warmup} s of warm-up.",
        f"The sides of a comparison take turns to go first, for {settings.pairs} rounds. A ratio "
        "is the median of the rounds' ratios, and its spread is their lowest and highest.",
        f"A figure with nothing to compare is the median of {min(settings.pairs, UNPAIRED_RUNS)}.",
        "Hosts and user-space targets are pinned, and a target is stopped while another runs.",
        f"RAM disks and files hold {settings.disk_mib} MiB, and are filled beforehand.",
        "Every side uses the system's TCP congestion control.",
        "Busy time is what a target's reactors count as work; cores used include its polling.",
        *sorted(rig.notes),
    ]


def _describe(rig: Rig) -> Json:
    settings = rig.settings
    role = "target and host" if rig.here in rig.machines else "target"
    machines = [(role, rig.here)]
    machines += [(f"host {each.name}", each) for each in rig.machines if each.host.ssh]
    peers = {}
    if settings.spdk:
        version = run([settings.spdk / "build/bin/nvmf_tgt", "--version"])
        peers["spdk"] = version.strip().removeprefix("SPDK ")
    return {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "keelway": run([settings.build / "app/nvmf_tgt", "--version"]).split()[-1],
        "peers": peers,
        "hardware": [{"role": role, "facts": hardware.facts(each)} for role, each in machines],
    }


def _can_report() -> bool:
    try:
        require_matplotlib()
    except ReportError as error:
        print(f"bench.py: there will be JSON but no report: {error}", file=sys.stderr)
        return False
    return True


def _bench(arguments: argparse.Namespace, command: str) -> int:
    start = time.monotonic()
    with contextlib.closing(Rig(_settings(arguments))) as rig:
        host_cores = min(len(each.cores) for each in rig.machines)
        table = cases.build(rig.settings, host_cores, len(rig.cores))
        chosen = cases.select(table, arguments.only)
        if arguments.list:
            for case in chosen:
                print(f"{case.name}: {case.title}", *(p.label for p in case.points), sep="\n  ")
            return 0
        wants_report = not arguments.no_report and _can_report()
        arguments.output.mkdir(parents=True, exist_ok=True)
        results = _describe(rig) | {"command": command, "emulated": arguments.emulated}
        runner = Runner(rig, chosen)
        try:
            runner.run()
            status = EXIT_FAILED if runner.failed else 0
        except KeyboardInterrupt:
            rig.notes.add("The run was interrupted, so later points are missing.")
            status = EXIT_INTERRUPTED
        results |= {"seconds": round(time.monotonic() - start), "method": _method(rig)}
        results |= {"warnings": sorted(runner.warnings), "cases": runner.results}
        (arguments.output / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    for warning in results["warnings"]:
        print(f"bench.py: warning: {warning}", file=sys.stderr)
    print(f"Wrote {arguments.output / 'results.json'}")
    if wants_report:
        write_html(results, arguments.output / "report.html")
        print(f"Wrote {arguments.output / 'report.html'}")
    return status


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    interrupts.defer()
    try:
        return _bench(arguments, shlex.join(["scripts/bench.py", *argv]))
    except (BenchError, NotRunError, ReportError, OSError) as error:
        print(f"bench.py: {error}", file=sys.stderr)
        return EXIT_USAGE
