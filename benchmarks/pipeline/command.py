"""Measure whole pipelines and VAEs, print tables and write JSON."""

from __future__ import annotations

import argparse
import contextlib
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import runner
from benchmarks.eight_bit.race import Plan
from benchmarks.pipeline import cases, race
from benchmarks.pipeline.report import REPORT
from benchmarks.results import Json
from benchmarks.timing import Effort
from torch_tunedops.cli.arguments import positive_int

_METHODS = {
    "pipelines": "diffusers' pipelines with random weights and no text encoders; denoisers in bf16, compiled block by "
    "block; torchao's linears are dynamic rowwise fp8, without Inductor's coordinate descent",
    "vaes": "random weights and empty caches",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    runner.add_flags(parser, list(REPORT.sections), Effort(2, 200.0, 400.0), "<gpu>-pipeline.json")
    add = parser.add_argument
    add("--contenders", nargs="+", choices=cases.LABELS, help="default: eager, compile, exact, and torchao and fp8")
    add("--cache", type=Path, metavar="FOLDER", help="keep compiled code, searches and logs here, for another run")
    add("--timeout", type=positive_int, default=600, help="seconds for one compile (default: %(default)s)")
    add("--profile", action="store_true", help="also list the kernels that take longest")
    add("--chart", type=Path, metavar="SVG", help="also draw the pipelines' times")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        results, status = runner.saved_results(parser, args.report, REPORT), 0
        print(REPORT.document(results))
    else:
        results, status = _measure(parser, args)
    if args.chart:
        if not results["sections"].get("pipelines", {}).get("rows"):
            parser.error("--chart needs results of the section pipelines")
        from benchmarks.pipeline import chart  # Only this needs matplotlib.

        chart.draw(results, args.chart)
    return status


def _measure(parser: argparse.ArgumentParser, args: argparse.Namespace) -> tuple[Json, int]:
    options = runner.options_from(parser, args)
    with contextlib.ExitStack() as stack:
        # The workers have sessions of their own. Were this process just killed, they would stay on the GPU.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        folder = args.cache or Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def section(name: str) -> runner.Section:
            chosen = [case for case in cases.CASES[name] if options.keeps(case.name)]
            contenders = list(dict.fromkeys(args.contenders or cases.USUAL[name]))
            plan = Plan(contenders, folder.resolve(), args.timeout, args.profile and options.device == "cuda")
            method = (
                f"{_METHODS[name]}; torch.compile is given the VAE's decoder; all contenders warm up side by side; "
                f"median of {options.effort.rounds} rounds, in a random order and its mirror image"
            )
            return runner.Section(method, stack.enter_context(contextlib.closing(race.rows(chosen, options, plan))))

        run = runner.Run(REPORT, options, args.output, "pipeline")
        return run.results, run.measure(parser, args.sections or list(REPORT.sections), section)
