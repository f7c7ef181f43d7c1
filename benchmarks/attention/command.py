"""Measure attention beside PyTorch's SDPA, print tables and targets, write JSON and draw the README's chart."""

from __future__ import annotations

import argparse
import datetime
import math
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import results as store
from benchmarks.attention import report, sections
from benchmarks.attention.speed import mean_speedup
from benchmarks.results import Json
from benchmarks.timing import Effort
from torch_tunedops.cli.arguments import positive_int

README_CHART = store.ROOT / "docs" / "attention.svg"


def _milliseconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time of 0 or more, not {text!r}")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attention", description=__doc__)
    add = parser.add_argument
    add("--sections", nargs="+", choices=sections.NAMES, help="what to run, in this order (default: all)")
    add("--only", nargs="+", default=(), metavar="TEXT", help="keep the calls whose name has one of these texts")
    add("--rounds", type=positive_int, default=Effort.rounds, help="timed rounds (default: %(default)s)")
    add("--settle-ms", type=_milliseconds, default=Effort.settle_ms, help="untimed, per round (default: %(default)s)")
    add("--measure-ms", type=_milliseconds, default=Effort.measure_ms, help="timed, per round (default: %(default)s)")
    add("--output", type=Path, help="the JSON file (default: benchmarks/results/<gpu>.json, unless --only or --smoke)")
    add("--chart", type=Path, help="an .svg or .png (default: docs/attention.svg, for a file in benchmarks/results)")
    add("--report", type=Path, metavar="JSON", help="measure nothing: print and draw these results; needs no GPU")
    add("--smoke", action="store_true", help="check the benchmark itself on miniature shapes; needs no GPU")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        try:
            results = store.load(args.report)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {args.report}: {error}")
        print(report.document(results))
        _draw(results, args.report, args.chart)
        return 0

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.smoke:
        parser.exit(
            1, "Measuring needs a GPU. Without one, --report shows saved results and --smoke checks the code.\n"
        )
    environment = store.environment(device) | {"smoke": args.smoke}
    # A run on some of the calls, or on miniatures, must not replace the published figures unasked.
    output = args.output or (None if args.only or args.smoke else store.default_path(environment["gpu"]))
    results = store.resume(output, environment)
    effort = Effort(1, 0, 0) if args.smoke else Effort(args.rounds, args.settle_ms, args.measure_ms)
    options = sections.Options(device, effort, args.only, args.smoke)
    # The search section is one fixed sequence of calls, so --only has nothing to select in it.
    names = args.sections or [name for name in sections.NAMES if name != "search" or not args.only]

    print(f"# Attention on {report.describe(environment)}\n")
    measured = [body for name in names if (body := _measure(name, options, results, output))]
    if not measured:
        parser.error(f"no call's name has any of: {', '.join(args.only)}")
    print(report.verdicts(results), flush=True)
    if output:
        print(f"Wrote {output}", file=sys.stderr)
    _draw(results, output, args.chart)
    return int(any(failure for body in measured for failure in report.failures(body)))


def _measure(name: str, options: sections.Options, results: Json, output: Path | None) -> Json | None:
    """Run and print one section. It is saved after each row, so that a run that is cut short keeps what it had."""
    print(f"Measuring: {name}", file=sys.stderr, flush=True)
    started = time.perf_counter()
    method, rows = sections.start(name, options)
    body: Json = {"date": datetime.date.today().isoformat(), "method": method, "rows": []}

    def keep() -> None:
        results["sections"][name] = body
        body["seconds"] = round(time.perf_counter() - started, 1)
        if output:
            store.save(results, output)

    try:
        for row in rows:
            body["rows"].append(row)
            keep()
    except Exception as error:  # The other sections are still worth running.
        traceback.print_exc()
        body["failure"] = repr(error)
        keep()
    if not body["rows"] and "failure" not in body:
        return None
    print(report.section(name, body), end="\n\n", flush=True)
    return body


def _draw(results: Json, source: Path | None, path: Path | None) -> None:
    if path is None and source and source.resolve().parent == store.RESULTS:
        path = README_CHART
    if path is None:
        return
    if not mean_speedup(results["sections"].get("headline", {}).get("rows", ()), "ours"):
        print("No chart: these results have no times for the headline set.", file=sys.stderr)
        return
    from benchmarks.attention import chart  # Imports matplotlib, which measuring does not need.

    chart.draw(results, path)
    print(f"Wrote {path}", file=sys.stderr)
