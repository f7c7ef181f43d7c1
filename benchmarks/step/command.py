"""Measure a denoising step of whole models, print tables and write JSON."""

from __future__ import annotations

import argparse
import dataclasses
from collections.abc import Sequence

from benchmarks import runner
from benchmarks.step import cases, race
from benchmarks.step.report import REPORT
from benchmarks.timing import Effort
from torch_tunedops.cli.arguments import positive_int


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step", description=__doc__)
    runner.add_flags(parser, list(REPORT.sections), Effort(rounds=5, measure_ms=300.0), "<gpu>-step.json")
    add = parser.add_argument
    add("--contenders", nargs="+", choices=cases.LABELS, default=list(cases.LABELS), help="default: all")
    add("--fp8-everywhere", action="store_true", help=f"run {cases.FP8} on the four models, and not only on Wan")
    add("--others", action="store_true", help="also training, steps that the host limits, and the first call")
    add("--together", action="store_true", help="start the contenders side by side; needs many cores and over 100 GiB")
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
    plan = race.Plan(args.contenders, args.together, args.timeout, args.profile and options.device == "cuda")
    steps = cases.STEPS
    if args.fp8_everywhere:
        steps = tuple(dataclasses.replace(case, contenders=tuple(cases.LABELS)) for case in steps)
    chosen = [case for case in steps + cases.OTHERS * args.others if options.keeps(case.name)]
    effort = options.effort
    method = (
        f"median of {effort.rounds} rounds in random order, each running steps for {effort.settle_ms:g} ms to settle "
        f"and {effort.measure_ms:g} ms to measure; the contenders started {'together' if args.together else 'in turn'}"
    )
    run = runner.Run(REPORT, options, args.output, "step")
    return run.measure(parser, ["step"], lambda _: runner.Section(method, race.rows(chosen, options, plan)))
