"""The configs shipped for each architecture, in `data/<name>.json`."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tunedops.arch.detection import Arch

FORMAT = 1
DATA = Path(__file__).parent / "data"


@dataclass(frozen=True)
class Row:
    """A config for the keys that meet every condition in `when`. `options` are sorted by name."""

    when: Mapping[str, Any]
    implementation: str
    options: tuple[tuple[str, bool | int | str], ...]
    origin: str

    def matches(self, key: Mapping[str, object]) -> bool:
        return all(field in key and _meets(key[field], condition) for field, condition in self.when.items())


def lookup(arch: Arch, op: str, key: Mapping[str, object]) -> list[Row]:
    """Return the rows of `arch`'s table that match `key`, in file order. No file means no rows.

    Raises:
        OSError: if the file cannot be read. The next lookup tries again.
        ValueError: if it is malformed.
    """
    return [row for row in _read(DATA / f"{arch.name}.json").get(op, ()) if row.matches(key)]


def _meets(value: object, condition: Any) -> bool:
    if isinstance(condition, dict):
        return isinstance(value, int) and condition.get("min", -math.inf) <= value <= condition.get("max", math.inf)
    return value in (condition if isinstance(condition, list) else [condition])


@functools.cache
def _read(path: Path) -> dict[str, list[Row]]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return {}
    try:
        table = json.loads(data)
        if table["format"] != FORMAT:
            raise ValueError(f"format {table['format']!r} is not {FORMAT}")
        return {op: [_row(row) for row in rows] for op, rows in table["ops"].items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not a valid table: {error!r}") from None


def _row(row: dict[str, Any]) -> Row:
    when, implementation, config = row.get("when", {}), row["implementation"], row.get("config", {})
    if not isinstance(implementation, str) or not all(isinstance(value, int | str) for value in config.values()):
        raise ValueError(f"bad implementation or config in {row}")
    for condition in when.values():
        # A misspelt bound would otherwise match every size.
        if isinstance(condition, dict) and not all(
            name in ("min", "max") and isinstance(bound, int) for name, bound in condition.items()
        ):
            raise ValueError(f"bad range {condition}")
    return Row(when, implementation, tuple(sorted(config.items())), row["origin"])
