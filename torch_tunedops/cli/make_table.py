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
from torch_tunedops.library import registry
from torch_tunedops.tuning import tabulate
from torch_tunedops.tuning.contract import Config
from torch_tunedops.tuning.tabulate import Region


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "table",
        help="measure the table of configs for this GPU's architecture",
        description="Measure every entry of a table on the first visible GPU, across the calls that the entry serves.",
    )
    parser.add_argument("--output", metavar="FILE", help="where to write it (default: <architecture>.json)")
    parser.add_argument(
        "--op",
        metavar="NAME",
        type=str.lower,
        nargs="+",
        action="extend",
        choices=_names(),
        help="measure these ops alone, and keep the others' rows: %(choices)s",
    )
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

    # The facts, and the rows of the ops and kinds that are not measured, come from the table that serves this GPU now.
    base = load(arch.donor or arch.name) or Table(None, {})
    facts = base.facts and dataclasses.replace(base.facts, wave_size=arch.wave_size, shared_memory=arch.shared_memory)
    ops = {op: list(rows) for op, rows in base.ops.items()}

    wanted = {name: registry.table_shapes(name, arch, device) for name in args.op or _names()}
    total, done, failures = sum(map(len, wanted.values())), 0, 0
    print(f"Measuring {total} entries for {arch.name} on {arch.gpu} ({args.mode})", flush=True)
    for op, regions in wanted.items():
        rows: list[Row] = []
        for region in regions:
            done += 1
            print(f"[{done}/{total}] {op} {region.kind} {dict(region.when)}", flush=True)
            measured = _measure(op, region, args.mode)
            failures += not measured
            rows += measured
        kinds = {region.kind for region in regions}
        ops[op] = rows + [row for row in ops.get(op, ()) if row.kind not in kinds]
        # After each op, so that a run that is cut short keeps the ops that it finished.
        path.write_text(serialise(Table(facts, ops)), encoding="utf-8")
    print(f"Wrote {path}. To ship it, put it in torch_tunedops/arch/data/ as {arch.name}.json.")
    if failures:
        raise CommandError(f"{failures} of {total} entries could not be measured, and are not in the file")
    return 0


def _names() -> list[str]:
    return list(dict.fromkeys(op.name for op in registry.OPS))


def _measure(op: str, region: Region, mode: str) -> list[Row]:
    """Print the entry's rows and return them, or say why there are none."""
    try:
        rows = tabulate.measure(op, region, mode)
    except (RuntimeError, TimeoutError) as error:
        print(f"    left out: {error}", file=sys.stderr, flush=True)
        return []
    for row in rows:
        print(f"    {Config(row.implementation, row.options)}  {row.note}", flush=True)
    return rows
