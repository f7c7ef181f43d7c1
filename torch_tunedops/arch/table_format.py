"""An architecture's table as objects and as JSON text. `docs/architectures.md` describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

FORMAT = 1
KINDS = ("default", "unequal_dims", "dropout", "fp32")
ORIGINS = ("measured", "published", "inherited")
VENDORS = ("nvidia", "amd", "ascend")
FEATURES = ("matrix_units", "tma", "wgmma", "mfma", "wmma", "cube_units")


@dataclass(frozen=True)
class Facts:
    """What every GPU of one architecture has in common. `shared_memory` is the bytes that one block may use."""

    vendor: str
    family: str
    wave_size: int
    shared_memory: int
    features: tuple[str, ...]


@dataclass(frozen=True)
class Row:
    """A config for the keys of one `kind` that meet every condition in `when`.

    `options` are sorted by name. `note` says where the row was measured or published, or what it is inherited from.
    """

    when: Mapping[str, Any]
    implementation: str
    options: tuple[tuple[str, bool | int | str], ...]
    origin: str
    note: str = ""
    kind: str = "default"

    def matches(self, key: Mapping[str, object]) -> bool:
        """A key that names no kind is of the default one."""
        return key.get("kind", "default") == self.kind and all(
            field in key and _meets(key[field], condition) for field, condition in self.when.items()
        )


@dataclass(frozen=True)
class Table:
    """One file: the architecture's facts, and each op's rows in the order in which they are tried."""

    facts: Facts | None
    ops: Mapping[str, Sequence[Row]]


def _meets(value: object, condition: Any) -> bool:
    if isinstance(condition, dict):
        return isinstance(value, int) and condition.get("min", -math.inf) <= value <= condition.get("max", math.inf)
    return value in (condition if isinstance(condition, list) else [condition])


def parse(text: str | bytes) -> Table:
    """Read a table, whatever its byte order mark and line endings. Raises `ValueError`, which names the cause."""
    try:
        table = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_unique)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    # Before the fields, which another format may name differently.
    if isinstance(table, dict) and table.get("format", FORMAT) != FORMAT:
        raise ValueError(f"its format is {table['format']!r}, not {FORMAT}")
    _check_fields(table, "the table", required=("format", "ops"), optional=("facts",))
    ops = {
        op: tuple(_row(row, f"row {number} of {op}") for number, row in enumerate(_typed(rows, list, op), 1))
        for op, rows in _typed(table["ops"], dict, "ops").items()
    }
    return Table(_facts(table["facts"]) if "facts" in table else None, ops)


def serialise(table: Table) -> str:
    """Write a table with a few short lines for each row. Raises `ValueError` for one that `parse` would refuse."""
    parts = [f'"format": {FORMAT}']
    if table.facts is not None:
        facts = [f'"{name}": {json.dumps(value)}' for name, value in dataclasses.asdict(table.facts).items()]
        parts.append(f'"facts": {_block("{}", facts)}')
    ops = [f"{json.dumps(op)}: {_block('[]', [_row_text(row) for row in rows])}" for op, rows in table.ops.items()]
    text = _block("{}", [*parts, f'"ops": {_block("{}", ops)}']) + "\n"
    parse(text)
    return text


def _block(brackets: str, items: Sequence[str]) -> str:
    body = ",\n".join(items).replace("\n", "\n  ")
    return f"{brackets[0]}\n  {body}\n{brackets[1]}" if items else brackets


def _row_text(row: Row) -> str:
    lines: list[dict[str, Any]] = [
        {"kind": row.kind} | ({"when": dict(row.when)} if row.when else {}),
        {"implementation": row.implementation} | ({"config": dict(row.options)} if row.options else {}),
        {"origin": row.origin} | ({"note": row.note} if row.note else {}),
    ]
    return "{" + ",\n ".join(json.dumps(line)[1:-1] for line in lines) + "}"


def _facts(facts: Any) -> Facts:
    _check_fields(facts, "facts", required=[field.name for field in dataclasses.fields(Facts)])
    for name in ("wave_size", "shared_memory"):
        if _typed(facts[name], int, name) < 0:
            raise ValueError(f"{name} is negative")
    return Facts(
        _one_of(facts["vendor"], VENDORS, "vendor"),
        _typed(facts["family"], str, "family"),
        facts["wave_size"],
        facts["shared_memory"],
        tuple(_one_of(feature, FEATURES, "a feature") for feature in _typed(facts["features"], list, "features")),
    )


def _row(row: Any, place: str) -> Row:
    _check_fields(row, place, required=("implementation", "origin"), optional=("kind", "when", "config", "note"))
    when = _typed(row.get("when", {}), dict, f'"when" in {place}')
    config = _typed(row.get("config", {}), dict, f'"config" in {place}')
    if "kind" in when:
        raise ValueError(f'{place} has "kind" inside "when": it goes beside it, since a row serves one kind')
    for field, condition in when.items():
        _check_condition(condition, f'the condition on "{field}" in {place}')
    for name, value in config.items():
        if not isinstance(value, int | str):
            raise ValueError(f'option "{name}" in {place} must be a boolean, an integer or a string, not {value!r}')
    origin = _one_of(row["origin"], ORIGINS, f'"origin" in {place}')
    note = _typed(row.get("note", ""), str, f'"note" in {place}')
    if origin != "measured" and not note.strip():
        raise ValueError(f'{place} is {origin}, so it needs a "note" that names its source')
    implementation = _typed(row["implementation"], str, f'"implementation" in {place}')
    kind = _one_of(row.get("kind", "default"), KINDS, f'"kind" in {place}')
    return Row(when, implementation, tuple(sorted(config.items())), origin, note, kind)


def _check_condition(condition: Any, place: str) -> None:
    if isinstance(condition, dict):
        _check_fields(condition, place, optional=("min", "max"))
        bounds = [_typed(condition[name], int, f"a bound of {place}") for name in ("min", "max") if name in condition]
        valid = bool(bounds) and bounds == sorted(bounds)
    else:
        values = condition if isinstance(condition, list) else [condition]
        valid = bool(values) and all(isinstance(value, int | str) for value in values)
    if not valid:
        raise ValueError(f"{place} must be a value, a list of values or a range, not {json.dumps(condition)}")


def _check_fields(value: Any, place: str, required: Collection[str] = (), optional: Collection[str] = ()) -> None:
    """A misspelt field is refused, since ignoring it would let a row match calls that it was not meant for."""
    for name in _typed(value, dict, place):
        _one_of(name, (*required, *optional), f"a field of {place}")
    for name in required:
        if name not in value:
            raise ValueError(f'{place} lacks "{name}"')


def _one_of(value: Any, legal: Sequence[str], place: str) -> str:
    if value not in legal:
        raise ValueError(f"{place} must be one of {', '.join(legal)}, not {value!r}")
    return str(value)


def _typed(value: Any, expected: type, place: str) -> Any:
    if type(value) is not expected:
        noun = {dict: "an object", list: "a list", str: "a string", int: "an integer"}[expected]
        raise ValueError(f"{place} must be {noun}, not {json.dumps(value)[:60]}")
    return value


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f'"{name}" appears twice in one object')
        fields[name] = value
    return fields
