#!/usr/bin/env python3
"""Rebuilds the HTML report, or the chart of ratios to SPDK, from the results of bench.py."""

import argparse
import sys
from pathlib import Path

from keelway.bench import report


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="With neither option, the report is written beside the results."
    )
    parser.add_argument("results", type=Path, metavar="RESULTS.json")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write the report here")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="write the SVG of ratios here")
    options = parser.parse_args()
    try:
        results = report.load_results(options.results)
        if not options.html and not options.chart:
            options.html = options.results.with_suffix(".html")
        writers = ((options.html, report.write_html), (options.chart, report.write_ratio_chart))
        for path, write in writers:
            if not path:
                continue
            if path.exists() and path.samefile(options.results):
                raise report.ReportError(f"writing {path} would overwrite the results")
            write(results, path)
            print(f"Wrote {path}")
    except report.ReportError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
