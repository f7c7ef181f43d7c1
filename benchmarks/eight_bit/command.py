"""Measure a denoising step with 8-bit linears at full depth, print tables and write JSON."""

from __future__ import annotations

import argparse
import contextlib
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import runner
from benchmarks.eight_bit import cases, race
from benchmarks.eight_bit.report import REPORT
from benchmarks.timing import Effort
from torch_tunedops.cli.arguments import positive_int


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.eight_bit", description=__doc__)
    runner.add_flags(parser, list(REPORT.sections), Effort(settle_ms=300.0, measure_ms=400.0), "<gpu>-eight-bit.json")
    add = parser.add_argument
    add("--contenders", nargs="+", choices=cases.WAYS, default=cases.USUAL, help=f"default: {' '.join(cases.USUAL)}")
    add("--cache", type=Path, metavar="FOLDER", help="keep compiled code, searches and logs here, for another run")
    add("--timeout", type=positive_int, default=1800, help="seconds for one contender's start (default: %(default)s)")
    add("--profile", action="store_true", help="also list the kernels that take longest")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        print(REPORT.document(runner.saved_results(parser, args.report, REPORT)))
        return 0

    options = runner.options_from(parser, args)
    chosen, effort = [case for case in cases.CASES if options.keeps(case.name)], options.effort
    method = (
        f"random weights, compiled block by block; median of {effort.rounds} rounds, in random orders and their mirror "
        f"images, each running steps for {effort.settle_ms:g} ms to settle and {effort.measure_ms:g} ms to measure; "
        "torchao's linears are dynamic rowwise fp8, without Inductor's coordinate descent"
    )
    with contextlib.ExitStack() as stack:
        # The workers have sessions of their own. Were this process just killed, they would stay on the GPU.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        folder = args.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names, profile = list(dict.fromkeys(args.contenders)), args.profile and options.device == "cuda"
        plan = race.Plan(names, folder.resolve(), args.timeout, profile)
        rows = stack.enter_context(contextlib.closing(race.rows(chosen, options, plan)))
        run = runner.Run(REPORT, options, args.output, "eight-bit")
        return run.measure(parser, ["eight_bit"], lambda _: runner.Section(method, rows))
