"""`tunedops run`: become a Python that has the patches on, as have all the Pythons that it starts."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path

_USAGE = "tunedops run [--no-flash] [--no-sage] (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
_DETAILS = """Run a program with patch_sdpa(), patch_flash_attn() and patch_sageattention() on, in its child processes
too. It takes Python's own command line, or a command such as torchrun. --no-flash leaves out the second patch, for a
program that wants more of flash-attn than we serve once it finds it. --no-sage leaves out the last, so that a program
that uses SageAttention if it can does not change to 8 bits."""
_OPTIONAL = {"--no-flash": "flash_attn", "--no-sage": "sageattention"}


def register(commands: argparse._SubParsersAction) -> None:
    summary = "run a program with the patches on, and no edit"
    # No word can start with NUL, so argparse takes none for an option, and all reach the program as they are.
    parser = commands.add_parser(
        "run", help=summary, description=_DETAILS, usage=_USAGE, prefix_chars="\0", add_help=False
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=partial(run, parser))


def run(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    flags = list(takewhile(_OPTIONAL.__contains__, args.words))
    words = args.words[len(flags) :]
    patches = ["sdpa", *(patch for flag, patch in _OPTIONAL.items() if flag not in flags)]
    if not words:
        parser.error("name a script, a module or a command")
    if words[0] in ("-h", "--help"):
        parser.print_help()
        return 0
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]))
    return _become(_command(words), {**os.environ, "PYTHONPATH": path, "TUNEDOPS_RUN_PATCHES": " ".join(patches)})


def _command(words: Sequence[str]) -> list[str]:
    """A bare name that no file here has may be a command. Anything else is Python's to run, or to complain of."""
    first = words[0]
    program = None if os.path.exists(first) or first.endswith(".py") else shutil.which(first)
    return [sys.executable, *words] if program is None else [program, *words[1:]]


def _become(command: list[str], environment: dict[str, str]) -> int:
    if os.name == "posix":
        os.execve(command[0], command, environment)
    # Windows cannot replace a process. Ctrl-C reaches both, and is for the program to handle.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=environment)
