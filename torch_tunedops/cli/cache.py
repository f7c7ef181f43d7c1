"""`tunedops cache`: list, export, import and clear the winners."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from torch_tunedops import _json
from torch_tunedops.cli import common
from torch_tunedops.cli.common import CommandError, cache_root, counted, printable
from torch_tunedops.cli.machine import Machine
from torch_tunedops.cli.table import table
from torch_tunedops.tuning import cache, documents, inventory, transfer
from torch_tunedops.tuning.cache import Entry, Identity


def register(commands: argparse._SubParsersAction) -> None:
    parser = commands.add_parser("cache", help="list, export, import or clear the saved winners")
    common.add_cache_dir(parser)
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(name: str, run: Any, summary: str) -> argparse.ArgumentParser:
        child = actions.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        common.add_cache_dir(child)
        child.set_defaults(run=run)
        return child

    listing = action("list", _list, "show each winner and its gain over PyTorch")
    listing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    exporting = action("export", _export, "write every winner to one file")
    exporting.add_argument("file", metavar="FILE", help="the file to write, or - for standard output")
    importing = action("import", _import, "add the winners in exported files, all of them or none")
    importing.add_argument("files", metavar="FILE", nargs="+", help="an exported file, or - for standard input")
    action("clear", _clear, "remove every winner, and no file of anyone else's")


def _list(args: argparse.Namespace) -> int:
    root, machine = cache_root(), Machine()
    entries = _entries(root)
    if args.json:
        print(json.dumps([_as_json(machine, *pair) for pair in entries], indent=2))
    elif entries:
        header = ["Op", "Gain", "Time, us", "Search", "Status", "Winner", "Key"]
        print(table(header, [_row(machine, *pair) for pair in entries]))
    else:
        print(f"There are no entries in {root}")
    return 0


def _row(machine: Machine, identity: Identity, entry: Entry) -> list[str]:
    microseconds = common.winning_microseconds(entry)
    time = "" if microseconds is None else f"{microseconds:.1f}"
    key = " ".join(f"{name}={value}" for name, value in (*identity.key, *identity.conditions))
    cells = [identity.op, common.gain(entry), time, entry.tune, machine.status(identity), common.winner(entry), key]
    return [printable(cell) for cell in cells]


def _as_json(machine: Machine, identity: Identity, entry: Entry) -> dict[str, Any]:
    return {
        **cache.as_json(identity, entry),
        "speedup_over_pytorch": common.speedup(entry.native_microseconds, entry.microseconds),
        "speedup_over_untuned": common.speedup(entry.untuned_microseconds, entry.microseconds),
        "differs": machine.differences(identity),
        "code_checked": machine.fingerprint(identity) is not None,
    }


def _export(args: argparse.Namespace) -> int:
    root = cache_root()
    entries = _entries(root)
    if not entries:  # Most likely the wrong folder, and an earlier export must not be replaced by nothing.
        raise CommandError(f"there are no entries in {root}")
    with _json.inside("the export"):
        data = transfer.encode(entries)
    if args.file == "-":
        sys.stdout.write(data.decode())
        return 0
    path = Path(os.path.expanduser(args.file))
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # A device or a pipe has to stay what it is.
        else:
            documents.replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from None
    print(f"Exported {counted(len(entries), 'entry', 'entries')} to {path}", file=sys.stderr)
    return 0


def _import(args: argparse.Namespace) -> int:
    root, machine = cache_root(), Machine()
    winners = [winner for name in args.files for winner in _read_export(name)]
    tally = transfer.install(root, winners)
    print(
        f"Imported into {root}: {tally.added} added, {tally.replaced} replaced, {tally.unchanged} already there,"
        f" {tally.kept} left out for a max entry"
    )
    identities = dict.fromkeys(identity for identity, _ in winners)
    for status, count in Counter(machine.status(one) for one in identities if machine.differences(one)).items():
        print(f"{counted(count, 'entry', 'entries')} will not serve here: {printable(status)}")
    return 0


def _read_export(name: str) -> list[transfer.Winner]:
    if name == "-":
        with _json.inside("standard input"):
            return transfer.decode(sys.stdin.buffer.read(transfer.MAX_BYTES + 1))
    with _json.inside(name):
        return transfer.decode(documents.read(Path(os.path.expanduser(name)), transfer.MAX_BYTES))


def _clear(args: argparse.Namespace) -> int:
    root = cache_root()
    print(f"Removed {counted(inventory.clear(root), 'entry', 'entries')} from {root}")
    return 0


def _entries(root: Path) -> list[transfer.Winner]:
    found = inventory.scan(root)
    for path, cause in found.damaged.items():
        print(printable(f"tunedops: ignoring {path}: {cause}"), file=sys.stderr)
    return found.entries
