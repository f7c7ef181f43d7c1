"""The `tunedops` command. Each subcommand is a module with a `register` function."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence

from torch_tunedops._json import BadDocument
from torch_tunedops._version import __version__
from torch_tunedops.cli import cache, compare, demo, info, make_table, run, tune
from torch_tunedops.cli.common import CommandError, configured, printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tunedops", description="Autotuned Triton kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, run, compare, info, tune, cache, make_table):
        command.register(commands)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Paths and kernels' names need not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with configured(args):
            status = args.run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As after `| head`. Python flushes once more at exit, which must not fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (CommandError, BadDocument) as error:
        return _fail(str(error))


def _fail(message: str, status: int = 1) -> int:
    print(f"tunedops: {printable(message)}", file=sys.stderr)
    return status
