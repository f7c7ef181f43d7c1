"""What the benchmarks made of sections share: their flags, and a run that saves each row and outlives a failure."""

from __future__ import annotations

import argparse
import datetime
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import results as store
from benchmarks.report import Report
from benchmarks.results import Json
from benchmarks.timing import Effort
from torch_tunedops.cli.arguments import positive_int


@dataclass(frozen=True)
class Options:
    device: str
    effort: Effort
    only: Sequence[str] = ()
    smoke: bool = False

    def keeps(self, name: str) -> bool:
        return not self.only or any(text.lower() in name.lower() for text in self.only)


class Section(NamedTuple):
    method: str
    rows: Iterator[Json]
    """Measures as it is read."""


def add_flags(parser: argparse.ArgumentParser, sections: Sequence[str], effort: Effort, file: str) -> None:
    add = parser.add_argument
    add("--sections", nargs="+", choices=sections, help="what to run, in this order (default: all)")
    add("--only", nargs="+", default=(), metavar="TEXT", help="keep the calls whose name has one of these texts")
    add("--rounds", type=positive_int, default=effort.rounds, help="timed rounds (default: %(default)s)")
    add("--settle-ms", type=_milliseconds, default=effort.settle_ms, help="untimed, per round (default: %(default)s)")
    add("--measure-ms", type=_milliseconds, default=effort.measure_ms, help="timed, per round (default: %(default)s)")
    add("--output", type=Path, help=f"the JSON file (default: benchmarks/results/{file}, unless --only or --smoke)")
    add("--report", type=Path, metavar="JSON", help="measure nothing: show these results; needs no GPU")
    add("--smoke", action="store_true", help="check the benchmark itself on miniature shapes; needs no GPU")


def _milliseconds(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time of 0 or more, not {text!r}")
    return float(text)


def saved_results(parser: argparse.ArgumentParser, path: Path, report: Report) -> Json:
    try:
        results = store.load(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")
    if not isinstance(results, dict) or not {"environment", "sections"} <= results.keys():
        parser.error(f"{path} is not a benchmark's results file")
    if foreign := [name for name in results["sections"] if name not in report.sections]:
        parser.error(f"{path} comes from another benchmark: this one has no section {foreign[0]!r}")
    return results


def options_from(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Options:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not args.smoke:
        parser.exit(
            1, "Measuring needs a GPU. Without one, --report shows saved results and --smoke checks the code.\n"
        )
    effort = Effort(1, 0, 0) if args.smoke else Effort(args.rounds, args.settle_ms, args.measure_ms)
    return Options(device, effort, args.only, args.smoke)


def measure_row(row: Json, measure: Callable[[], Json]) -> Json:
    """Add the figures to `row`, or else the failure: one call must not cost the rest of the run."""
    print(f"  {row['name']}", file=sys.stderr, flush=True)
    try:
        with torch.no_grad():
            return row | measure()
    except Exception as error:
        traceback.print_exc()
        return row | {"failure": repr(error)}


class Run:
    """The results so far, and the file that holds them. `suffix` follows the GPU's name in the default file's."""

    def __init__(self, report: Report, options: Options, output: Path | None, suffix: str = "") -> None:
        environment = store.environment(options.device) | {"smoke": options.smoke}
        # A run on some of the calls, or on miniatures, must not replace the published figures unasked.
        partial = options.only or options.smoke
        self.output = output or (None if partial else store.default_path(f"{environment['gpu']} {suffix}"))
        self.results = store.resume(self.output, environment)
        self._report, self._only = report, options.only

    def measure(self, parser: argparse.ArgumentParser, names: Sequence[str], start: Callable[[str], Section]) -> int:
        """Run and print the sections. Returns the exit status."""
        print(self._report.heading(self.results))
        measured = [body for name in names if (body := self._section(name, start))]
        if not measured:
            parser.error(f"no call's name has any of: {', '.join(self._only)}")
        if self.output:
            print(f"Wrote {self.output}", file=sys.stderr)
        return int(any(failure for body in measured for failure in self._report.failures(body)))

    def _section(self, name: str, start: Callable[[str], Section]) -> Json | None:
        """It is saved after each row, so that a run that is cut short keeps what it had."""
        print(f"Measuring: {name}", file=sys.stderr, flush=True)
        method, rows = start(name)
        body: Json = {"date": datetime.date.today().isoformat(), "method": method, "rows": []}

        def keep() -> None:
            self.results["sections"][name] = body
            if self.output:
                store.save(self.results, self.output, self._report.details)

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
        print(f"\n{self._report.section(name, body)}", flush=True)
        return body
