"""Measure speed against error under attention_tolerance: on a trained vision transformer's calls, and on noise."""

from __future__ import annotations

import argparse
import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import torch

from benchmarks import runner
from benchmarks.attention.cases import WAN_SELF
from benchmarks.report import Report
from benchmarks.results import Json
from benchmarks.timing import Effort
from benchmarks.tolerance import captures, curve
from torch_tunedops.cli.table import table
from torch_tunedops.ops.attention.skipping import op as skipping

_SIZES = {"8065 tokens": ((112, 72), 8), "32257 tokens": ((224, 144), 2)}
"""The patches across and down, and the most photographs."""

_COLUMNS = {
    "us": ("µs", "{:.0f}"),
    "speedup": ("Speed", "{:.2f}x"),
    "density": ("Density", "{:.1%}"),
    "median": ("Median error", "{:.4f}"),
    "percentile_99": ("99th percentile", "{:.4f}"),
    "worst": ("Worst", "{:.4f}"),
    "within": ("Heads within", "{:.1%}"),
    "kernel": ("Kernel", "{}"),
}


def _table(rows: list[Json]) -> str:
    lines = [
        [row["name"], name, *("" if x.get(key) is None else form.format(x[key]) for key, (_, form) in _COLUMNS.items())]
        for row in rows
        for name, x in row["contenders"].items()
    ]
    return table(["Calls", "Precision, tolerance", *(title for title, _ in _COLUMNS.values())], lines)


_SECTIONS = {"captured": ("A trained model's calls", _table), "noise": ("Nothing to skip", _table)}
REPORT = Report("Attention that skips blocks", _SECTIONS, {}, ("samples_us",))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tolerance", description=__doc__)
    parser.add_argument("--model", default="facebook/dinov2-small", help="a name or a folder (default: %(default)s)")
    parser.add_argument("--photos", nargs="+", type=Path, default=(), metavar="FILE", help="(default: scikit-image's)")
    runner.add_flags(parser, list(_SECTIONS), Effort(), "<gpu>-tolerance.json")
    return parser


def _captured(args: argparse.Namespace, options: runner.Options) -> Iterator[Json]:
    from transformers import AutoModel

    dtype = torch.float16 if options.device == "cuda" else torch.float32
    model = AutoModel.from_pretrained(args.model, attn_implementation="sdpa", dtype=dtype).to(options.device)
    photos = captures.photographs(args.photos)

    def measure(patches: tuple[int, int], count: int) -> Json:
        if options.smoke:
            calls = [tuple(x[:, :1] for x in captures.capture(model, photos[:1], (32, 18))[-1])]
            return curve.measure(calls, {"exact": (0, 0.2)}, options.effort, options.device)
        tolerances = {"exact": (0, 0.02, 0.05, 0.1, 0.2), "fp8": (0, 0.05)}
        return curve.measure(
            captures.capture(model, photos[:count], patches), tolerances, options.effort, options.device
        )

    for name in filter(options.keeps, _SIZES):
        yield runner.measure_row({"name": name}, functools.partial(measure, *_SIZES[name]))


def _noise(options: runner.Options) -> Iterator[Json]:
    def measure() -> Json:
        call = tuple((WAN_SELF.miniature() if options.smoke else WAN_SELF).arguments(options.device).values())[:3]
        return curve.measure([call], {"exact": (0, 0.05), "fp8": (0, 0.05)}, options.effort, options.device)

    if options.keeps(WAN_SELF.name):
        yield runner.measure_row({"name": WAN_SELF.name}, measure)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.report:
        print(REPORT.document(runner.saved_results(parser, args.report, REPORT)))
        return 0
    options = runner.options_from(parser, args)

    def start(name: str) -> runner.Section:
        method = f"{options.effort}. {curve.METHOD}"
        if name == "noise":
            return runner.Section(method, _noise(options))
        photos = ", ".join(path.name for path in args.photos) or "scikit-image's photographs"
        return runner.Section(f"{method}. The model is {Path(args.model).name}, on {photos}", _captured(args, options))

    with mock.patch.multiple(skipping, SHORTEST=0, LEAST_FLOPS=0) if options.smoke else contextlib.nullcontext():
        return runner.Run(REPORT, options, args.output, "tolerance").measure(
            parser, args.sections or list(_SECTIONS), start
        )
