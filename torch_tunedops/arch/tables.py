"""The table shipped for each architecture, in `data/<name>.json`. Only a read that succeeds is remembered."""

from __future__ import annotations

import functools
from pathlib import Path

from torch_tunedops.arch.table_format import Table, parse

DATA = Path(__file__).parent / "data"


def shipped() -> tuple[str, ...]:
    """Name the architectures that have a file."""
    return _names(DATA)


def load(name: str) -> Table | None:
    """Return the table shipped for the architecture `name`, or None if it has no file.

    Raises:
        OSError: if the file cannot be read. The next call tries again.
        ValueError: if it is malformed. Likewise.
    """
    return _read(DATA / f"{name}.json")


@functools.cache
def _names(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in folder.glob("*.json")))


@functools.cache
def _read(path: Path) -> Table | None:
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{path} is not a valid table: {error}") from None
