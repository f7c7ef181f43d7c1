"""The `tunedops` command. Each subcommand is a module with a `register` function."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from torch_tunedops._version import __version__
from torch_tunedops.cli import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tunedops", description="Autotuned Triton kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    demo.register(commands)
    args = parser.parse_args(argv)
    return args.run(args)
