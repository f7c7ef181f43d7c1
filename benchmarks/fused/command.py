"""Measure the linear and the vector ops beside PyTorch's, print tables and write JSON."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Sequence

from benchmarks import runner
from benchmarks.fused import precompile, sections
from benchmarks.fused.report import REPORT
from benchmarks.timing import Effort
from torch_tunedops.cli.arguments import positive_int
from torch_tunedops.tuning.benchmarker import usable_cpus


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused", description=__doc__)
    runner.add_flags(parser, sections.NAMES, Effort(measure_ms=100.0), "<gpu>-fused.json")
    add = parser.add_argument
    add("--every", type=positive_int, default=1, metavar="N", help="take one in N of the recorded section's calls")
    add("--skip-max-autotune", action="store_true", help="leave out the contender that is slowest to compile")
    add(
        "--precompile",
        type=positive_int,
        nargs="?",
        const=min(usable_cpus(), 8),
        metavar="PROCESSES",
        help="measure nothing: fill Inductor's cache for a later run (default: %(const)s processes)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        print(REPORT.document(runner.saved_results(parser, args.report, REPORT)))
        return 0

    options = runner.options_from(parser, args)
    names, max_autotune = args.sections or sections.NAMES, not args.skip_max_autotune
    if args.precompile:
        if not (jobs := sections.compiles(names, options, max_autotune=max_autotune)):
            parser.error("none of these calls is compiled; those of the epilogues and vector sections are")
        return int(not precompile.run(jobs, args.precompile, options))
    start = functools.partial(sections.start, options=options, every=args.every, max_autotune=max_autotune)
    return runner.Run(REPORT, options, args.output, "fused").measure(parser, names, start)
