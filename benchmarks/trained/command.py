"""Measure the accuracy of 8-bit linears on small trained models, which it downloads. It needs no GPU."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import runner
from benchmarks.results import Json
from benchmarks.timing import Effort
from benchmarks.trained import comparison
from benchmarks.trained.report import REPORT
from benchmarks.trained.subjects import SUBJECTS


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trained", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=(), metavar="TEXT", help="keep the models whose name has one of these texts")
    add("--output", type=Path, help="the JSON file (default: benchmarks/results/<gpu>-trained.json, unless --only)")
    add("--report", type=Path, metavar="JSON", help="measure nothing: show these results")
    return parser


def _rows(options: runner.Options) -> Iterator[Json]:
    def measure(name: str) -> Json:
        return comparison.measure(SUBJECTS[name](name), options.device)

    for name in filter(options.keeps, SUBJECTS):
        yield runner.measure_row({"name": name}, functools.partial(measure, name))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        print(REPORT.document(runner.saved_results(parser, args.report, REPORT)))
        return 0

    options = runner.Options("cuda" if torch.cuda.is_available() else "cpu", Effort(), args.only)
    section = runner.Section(comparison.method(options.device), _rows(options))
    return runner.Run(REPORT, options, args.output, "trained").measure(parser, ["trained"], lambda _: section)
