"""Measure attention beside PyTorch's SDPA, print tables, write JSON and draw the chart of docs/benchmarks.md."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import results as store
from benchmarks import runner
from benchmarks.attention import sections
from benchmarks.attention.report import REPORT
from benchmarks.report import mean_speedup
from benchmarks.results import Json
from benchmarks.timing import Effort

DOCS_CHART = store.ROOT / "docs" / "attention.svg"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    runner.add_flags(parser, sections.NAMES, Effort(), "<gpu>.json")
    parser.add_argument(
        "--chart", type=Path, help="an .svg or .png (default: docs/attention.svg, for a file in benchmarks/results)"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        results = runner.saved_results(parser, args.report, REPORT)
        print(REPORT.document(results))
        _draw(results, args.report, args.chart)
        return 0

    options = runner.options_from(parser, args)
    run = runner.Run(REPORT, options, args.output)
    # The search section is one fixed sequence of calls, so --only has nothing to select in it.
    names = args.sections or [name for name in sections.NAMES if name != "search" or not args.only]
    status = run.measure(parser, names, lambda name: sections.start(name, options))
    _draw(run.results, run.output, args.chart)
    return status


def _draw(results: Json, source: Path | None, path: Path | None) -> None:
    if path is None and source and store.is_published(source):
        path = DOCS_CHART
    if path is None:
        return
    if not mean_speedup(results["sections"].get("headline", {}).get("rows", ()), "ours"):
        print("No chart: these results have no times for the headline set.", file=sys.stderr)
        return
    from benchmarks.attention import chart  # Imports matplotlib, which measuring does not need.

    chart.draw(results, path)
    print(f"Wrote {path}", file=sys.stderr)
