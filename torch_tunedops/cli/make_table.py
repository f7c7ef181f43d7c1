"""`tunedops table`: measure this GPU's table file."""

from __future__ import annotations

import argparse
import dataclasses
import os
import sys
from pathlib import Path

from torch_tunedops.arch import Row, Table, detect, load, serialise
from torch_tunedops.cli.common import CommandError
from torch_tunedops.cli.machine import devices
from torch_tunedops.ops.attention import op, survey
from torch_tunedops.tuning import tabulate
from torch_tunedops.tuning.contract import Config


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "table",
        help="measure the table of configs for this GPU's architecture",
        description="Measure every entry of a table on the first visible GPU, across the calls that the entry serves.",
    )
    parser.add_argument("--output", metavar="FILE", help="where to write it (default: <architecture>.json)")
    parser.add_argument(
        "--mode",
        type=str.lower,
        choices=("quick", "max"),
        default="quick",
        help="each kernel's short list of configs, or its whole space (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    device = devices()[0]
    arch = detect(device)
    if arch.obstacle is not None:
        raise CommandError(f"a table cannot be measured here: {arch.obstacle}")
    path = Path(os.path.expanduser(args.output or f"{arch.name}.json"))
    if path.is_dir() or not os.access(path.parent, os.W_OK):  # Before the minutes of measuring, not after them.
        raise CommandError(f"cannot write to {path}")

    regions, rows, failures = survey.regions(arch, device), [], 0
    print(f"Measuring {len(regions)} entries for {arch.name} on {arch.gpu} ({args.mode})", flush=True)
    for number, region in enumerate(regions, 1):
        print(f"[{number}/{len(regions)}] {region.kind} {dict(region.when)}", flush=True)
        try:
            measured = tabulate.measure(op.NAME, region, args.mode)
        except (RuntimeError, TimeoutError) as error:
            print(f"    left out: {error}", file=sys.stderr, flush=True)
            failures += 1
            continue
        for row in measured:
            print(f"    {Config(row.implementation, row.options)}  {row.note}", flush=True)
        rows += measured

    # The facts, and the entries that there is no kernel to measure for, come from the table that serves this GPU now.
    base = load(arch.donor or arch.name) or Table(None, {})
    facts = base.facts and dataclasses.replace(base.facts, wave_size=arch.wave_size, shared_memory=arch.shared_memory)
    surveyed = {region.kind for region in regions}
    ops: dict[str, list[Row]] = {name: list(kept) for name, kept in base.ops.items()}
    ops[op.NAME] = rows + [row for row in ops.get(op.NAME, ()) if row.kind not in surveyed]
    path.write_text(serialise(Table(facts, ops)), encoding="utf-8")
    print(f"Wrote {path}. To ship it, put it in torch_tunedops/arch/data/ as {arch.name}.json.")
    if failures:
        raise CommandError(f"{failures} of {len(regions)} entries could not be measured, and are not in the file")
    return 0
