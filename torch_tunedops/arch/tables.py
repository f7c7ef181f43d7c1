"""The table shipped for each architecture, in `data/<name>.json`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path

from torch_tunedops.arch.detection import Arch
from torch_tunedops.arch.table_format import Row, Table, parse

DATA = Path(__file__).parent / "data"


def lookup(arch: Arch, op: str, key: Mapping[str, object]) -> list[Row]:
    table = load(arch.name)
    return [row for row in (table.ops.get(op, ()) if table else ()) if row.matches(key)]


def load(name: str) -> Table | None:
    """Return the table shipped for the architecture `name`, or None if it has no file.

    Raises:
        OSError: if the file cannot be read. The next call tries again.
        ValueError: if it is malformed. Likewise.
    """
    return _read(DATA / f"{name}.json")


@functools.cache
def _read(path: Path) -> Table | None:
    try:
        return parse(path.read_bytes())
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise ValueError(f"{path} is not a valid table: {error}") from None
