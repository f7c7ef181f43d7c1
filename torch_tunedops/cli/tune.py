"""`tunedops tune`: search recorded misses, or a named model's calls, before they are served."""

from __future__ import annotations

import argparse
import contextlib
import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_tunedops import workloads
from torch_tunedops._settings import current, settings
from torch_tunedops.arch import detect
from torch_tunedops.cli import common
from torch_tunedops.cli.common import CommandError, printable
from torch_tunedops.cli.machine import devices
from torch_tunedops.library import registry
from torch_tunedops.tuning import cache, calls, conditions
from torch_tunedops.tuning.calls import RecordedCall
from torch_tunedops.tuning.contract import Unsupported
from torch_tunedops.tuning.progress import logger, summarise

_OUTCOMES = ("tuned", "cached", "skipped", "failed")


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser(
        "tune",
        help="search recorded misses, or a model's calls, ahead of time",
        description="Search for winners on the first visible GPU, and save them in the cache.",
    )
    parser.add_argument(
        "files",
        metavar="FILE",
        nargs="*",
        help="recorded misses (default: TUNEDOPS_MISSES_FILE, unless a model is named)",
    )
    parser.add_argument(
        "--model",
        metavar="NAME",
        nargs="+",
        action="extend",
        default=[],
        help=f"models whose calls to search: {', '.join(workloads.names())}",
    )
    parser.add_argument(
        "--op",
        metavar="NAME",
        type=str.lower,
        nargs="+",
        action="extend",
        default=[],
        help="search the calls of these ops alone, such as flash_attn or linear (default: all)",
    )
    parser.add_argument(
        "--mode",
        type=str.lower,
        choices=("quick", "max"),
        help="a search of seconds, or the whole space (default: quick, unless TUNEDOPS_TUNE is max)",
    )
    common.add_cache_dir(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm  # Slow to import, for the commands that have no bar.

    wanted, root, device = _wanted(args), common.cache_root(), devices()[0]
    arch = detect(device)
    if arch.name == "cpu":
        raise CommandError("no GPU was found, and winners hold only for the GPU that they were timed on")
    mode = args.mode or ("max" if current().tune == "max" else "quick")
    print(f"Tuning {common.counted(len(wanted), 'call', 'calls')} on {arch.gpu} ({mode}), into {root}", flush=True)
    tally: Counter[str] = Counter()
    with settings(tune=mode), tqdm(wanted, unit="call", file=sys.stderr, disable=None, leave=False) as bar:
        for number, call in enumerate(bar, 1):
            outcome, detail = _tune(call, device, root)
            tally[outcome] += 1
            bar.write(printable(f"[{number}/{len(wanted)}] {call}: {outcome}: {detail}"), file=sys.stdout)
            sys.stdout.flush()
    print(", ".join(f"{tally[outcome]} {outcome}" for outcome in _OUTCOMES))
    if tally["failed"]:
        raise CommandError(f"{tally['failed']} of {len(wanted)} calls could not be tuned")
    return 0


def _wanted(args: argparse.Namespace) -> list[RecordedCall]:
    """Read everything first, so that a mistake in the last name does not surface after an hour's searching."""
    files = [Path(os.path.expanduser(name)) for name in args.files]
    if not files and not args.model:
        if (recorded := current().misses_file) is None:
            raise CommandError("nothing to tune: give a file of recorded misses, or --model NAME")
        files = [recorded]
    try:
        lists = [*map(calls.load, files), *map(workloads.load, args.model)]
    except LookupError as error:
        raise CommandError(error) from None
    found = list(dict.fromkeys(call for some in lists for call in some))
    return _of_ops(found, args.op) if args.op else found


def _of_ops(found: list[RecordedCall], ops: list[str]) -> list[RecordedCall]:
    present = f"the calls' ops are {', '.join(sorted({call.op for call in found}))}" if found else "there are no calls"
    for op in ops:
        try:
            registry.dispatcher_for(op)
        except Unsupported as unknown:
            raise CommandError(f"{unknown}; {present}") from None
    if not (kept := [call for call in found if call.op in ops]):
        raise CommandError(f"nothing to tune for {', '.join(ops)}: {present}")
    return kept


def _tune(call: RecordedCall, device: torch.device, root: Path) -> tuple[str, str]:
    """Return one of `_OUTCOMES`, and the winner or the reason."""
    try:
        dispatcher = registry.op_for(call).dispatcher
    except Unsupported as unknown:
        return "skipped", str(unknown)
    # A miss is tuned as it was met. A workload follows this process's setting.
    precision = call.precision or (current().attention_precision if call.key is None else "exact")
    try:
        switches = conditions.imposed(dispatcher.conditions, call.switches, device)
        with _search_log() as log, settings(attention_precision=precision), switches:
            tuned = dispatcher.tune(registry.task_for(call, device))
    except Unsupported as unsupported:
        return "skipped", f"PyTorch serves it, since {unsupported}"
    except Exception as error:
        return "failed", summarise(error)
    entry = tuned.entry
    if entry is None or not entry.satisfies(current().tune):
        causes = [*log[-1:], *(f"{config} failed with {why}" for config, why in tuned.rejected.items())]
        return "failed", "; ".join(causes[:2]) or "the search did not finish"
    if tuned.searched and cache.read(root, tuned.identity) is None:
        raise CommandError(f"cannot save winners in {root}, so there is no point in going on")
    return "tuned" if tuned.searched else "cached", f"{common.winner(entry)}, {common.gain(entry)}"


@contextlib.contextmanager
def _search_log() -> Iterator[list[str]]:
    """Collect what searches log. It repeats this command's own lines, but is the only record of why one gave up."""
    lines: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append(record.getMessage().removeprefix("torch_tunedops: "))

    handler, level = Collector(logging.INFO), logger.level
    logger.addHandler(handler)
    logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
    try:
        yield lines
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
