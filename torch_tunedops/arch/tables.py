"""The table shipped for each architecture, in `data/<name>.json`. Only a read that succeeds is remembered."""

from __future__ import annotations

import functools
from pathlib import Path

from torch_tunedops._json import BadDocument, inside
from torch_tunedops.arch.table_format import Table, decode

DATA = Path(__file__).parent / "data"


def shipped() -> tuple[str, ...]:
    """Name the architectures that have a file. One whose name starts with "_" is only there to be extended."""
    return _names(DATA)


def load(name: str) -> Table | None:
    """Return the table shipped for the architecture `name`, or None if it has no file.

    Raises:
        OSError: if its file, or one that it extends, cannot be read. The next call tries again.
        ValueError: if one of them is malformed. Likewise.
    """
    return _load(DATA, name)


def parse(text: str | bytes) -> Table:
    """Read a table, which may extend a shipped one. Raises what `load` does."""
    return decode(text, _base)


@functools.cache
def _names(folder: Path) -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in folder.glob("[!_]*.json")))


@functools.cache
def _load(folder: Path, name: str) -> Table | None:
    """Joining a path takes microseconds, and an eager 8-bit linear asks for features on each call."""
    try:
        return _read(folder / f"{name}.json")
    except FileNotFoundError:
        return None


def _read(path: Path, extended_by: tuple[str, ...] = ()) -> Table:
    with inside(f"{path} is not a valid table"):
        return decode(path.read_bytes(), functools.partial(_base, extended_by=(*extended_by, path.stem)))


def _base(name: str, extended_by: tuple[str, ...] = ()) -> Table:
    if name in extended_by:
        raise BadDocument(f"'extends' forms a cycle: {' -> '.join((*extended_by, name))}")
    paths = {path.stem: path for path in sorted(DATA.glob("*.json"))}
    if name not in paths:
        raise BadDocument(f"it extends {name!r}, but there is no such table; the tables are {', '.join(paths)}")
    return _read(paths[name], extended_by)
