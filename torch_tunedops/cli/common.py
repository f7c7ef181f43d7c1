"""What the commands share: their errors, `--cache-dir`, and how they word a result."""

from __future__ import annotations

import argparse
import contextlib
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

from torch_tunedops._settings import current, settings
from torch_tunedops.tuning.cache import Entry


class CommandError(Exception):
    """Ends a command with one line on stderr."""


def add_cache_dir(parser: argparse.ArgumentParser) -> None:
    # With no default, a parser does not undo the option that was given to its parent.
    parser.add_argument(
        "--cache-dir",
        metavar="FOLDER",
        default=argparse.SUPPRESS,
        help="the cache (default: TUNEDOPS_CACHE_DIR, or else the user's cache folder)",
    )


@contextlib.contextmanager
def configured(args: argparse.Namespace) -> Iterator[None]:
    """Apply `--cache-dir` for a command, and refuse a bad TUNEDOPS_ variable before it starts."""
    with contextlib.ExitStack() as stack:
        try:
            if "cache_dir" in args:
                stack.enter_context(settings(cache_dir=args.cache_dir))
            current()
        except ValueError as error:
            raise CommandError(error) from None
        yield


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """diffusers imports every library that it can work with, and some warn of things that the command does not use."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def cache_root() -> Path:
    root = current().cache_dir
    if root is None:
        raise CommandError("there is no home folder to keep a cache in; pass --cache-dir")
    if root.exists() and not root.is_dir():
        raise CommandError(f"the cache {root} is not a folder")
    return root


def counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def printable(text: str) -> str:
    """Keep text from a file to one line, and its escape codes away from the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def speedup(baseline: float | None, microseconds: float | None) -> float | None:
    """None where a time is missing, or too short to divide by."""
    if baseline is None or microseconds is None or min(baseline, microseconds) < 1e-6:
        return None
    return baseline / microseconds


def gain(entry: Entry) -> str:
    """Compare the winner with PyTorch, or else with the config that would have run untuned."""
    ratio = speedup(entry.native_microseconds, entry.microseconds)
    if entry.native_wins and ratio is not None and ratio > 1:
        return f"PyTorch stays, as ours is only {ratio:.2f}x over it"
    if entry.native_wins:
        return "PyTorch wins" if ratio is None else f"PyTorch wins, {1 / ratio:.2f}x over ours"
    if ratio is not None:
        return f"{ratio:.2f}x over PyTorch"
    ratio = speedup(entry.untuned_microseconds, entry.microseconds)
    return "PyTorch not timed" if ratio is None else f"{ratio:.2f}x over untuned"


def winner(entry: Entry) -> str:
    return "PyTorch's own kernel" if entry.native_wins else str(entry.config)


def winning_microseconds(entry: Entry) -> float | None:
    return entry.native_microseconds if entry.native_wins else entry.microseconds
