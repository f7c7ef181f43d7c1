"""An architecture's table as objects and as JSON text. `docs/architectures.md` describes the format."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tunedops import _json
from torch_tunedops._json import BadDocument, check_names, choice_field, field, inside, values_field

FORMAT = 1
KINDS = ("default", "unequal_dims", "dropout", "fp32")
ORIGINS = ("measured", "published", "inherited")
VENDORS = ("nvidia", "amd", "ascend")
FEATURES = ("matrix_units", "tma", "wgmma", "e4m3", "mfma", "wmma", "cube_units")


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
            name in key and _meets(key[name], condition) for name, condition in self.when.items()
        )


@dataclass(frozen=True)
class Table:
    """An architecture's facts, and each op's rows in the order in which they are tried, inherited ones included."""

    facts: Facts | None
    ops: Mapping[str, Sequence[Row]]


def _meets(value: object, condition: Any) -> bool:
    if isinstance(condition, dict):
        return isinstance(value, int) and condition.get("min", -math.inf) <= value <= condition.get("max", math.inf)
    return value in (condition if isinstance(condition, list) else [condition])


def decode(text: str | bytes, load_base: Callable[[str], Table]) -> Table:
    """Read a table. `load_base` returns the one that it extends. Raises `BadDocument`, which names the cause."""
    document = _json.parse(text)
    _json.check_format(document, FORMAT)  # Before the fields, which another format may name differently.
    check_names(document, ("format", "extends", "facts", "ops"))
    base = Table(None, {})
    if "extends" in document:
        base = load_base(_json.text_field(document, "extends"))
        document.setdefault("ops", {})
    with inside("facts"):
        facts = _facts(document["facts"], base.facts) if "facts" in document else base.facts
    ops = field(document, "ops", "an object", lambda x: isinstance(x, dict))
    return Table(facts, {**base.ops, **{op: _rows(ops, op) for op in ops}})


def serialise(table: Table) -> str:
    """Write a table in full, so that it extends no other. Raises `ValueError` for one that `parse` would refuse."""
    parts = [f'"format": {FORMAT}']
    if table.facts is not None:
        facts = [f'"{name}": {json.dumps(value)}' for name, value in dataclasses.asdict(table.facts).items()]
        parts.append(f'"facts": {_block("{}", facts)}')
    ops = [f"{json.dumps(op)}: {_block('[]', [_row_text(row) for row in rows])}" for op, rows in table.ops.items()]
    text = _block("{}", [*parts, f'"ops": {_block("{}", ops)}']) + "\n"
    decode(text, load_base=lambda _: Table(None, {}))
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


def _facts(document: Any, base: Facts | None) -> Facts:
    check_names(document, [fact.name for fact in dataclasses.fields(Facts)])
    facts = document if base is None else dataclasses.asdict(base) | document
    return Facts(
        choice_field(facts, "vendor", VENDORS),
        field(facts, "family", "text", lambda x: isinstance(x, str)),
        field(facts, "wave_size", "a whole number, 0 or more", _is_size),
        field(facts, "shared_memory", "a whole number, 0 or more", _is_size),
        tuple(field(facts, "features", f"a list of any of {', '.join(FEATURES)}", _are_features)),
    )


def _is_size(value: Any) -> bool:
    return type(value) is int and value >= 0


def _are_features(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(feature in FEATURES for feature in value)


def _rows(ops: Mapping[str, Any], op: str) -> tuple[Row, ...]:
    rows = []
    for number, document in enumerate(field(ops, op, "a list of rows", lambda x: isinstance(x, list)), 1):
        with inside(f"row {number} of {op}"):
            rows.append(_row(document))
    return tuple(rows)


def _row(document: Any) -> Row:
    # A misspelt field is refused, since ignoring it would let a row match calls that it was not meant for.
    check_names(document, ("kind", "when", "implementation", "config", "origin", "note"))
    row = {"kind": "default", "when": {}, "config": {}, "note": ""} | document
    when = field(row, "when", "an object", lambda x: isinstance(x, dict))
    if "kind" in when:
        raise BadDocument("'kind' goes beside 'when' and not inside it, since a row serves one kind")
    with inside("when"):
        for name in when:
            field(when, name, "a value, a list of values, or a range of whole numbers from min to max", _is_condition)
    origin = choice_field(row, "origin", ORIGINS)
    note = field(row, "note", "text", lambda x: isinstance(x, str))
    if origin != "measured" and not note.strip():
        raise BadDocument(f"it is {origin}, so it needs a 'note' that names its source")
    implementation = field(row, "implementation", "text", lambda x: isinstance(x, str))
    return Row(when, implementation, values_field(row, "config"), origin, note, choice_field(row, "kind", KINDS))


def _is_condition(condition: Any) -> bool:
    if isinstance(condition, dict):
        bounds = [condition[name] for name in ("min", "max") if type(condition.get(name)) is int]
        return len(bounds) == len(condition) > 0 and bounds == sorted(bounds)
    values = condition if isinstance(condition, list) else [condition]
    return bool(values) and all(isinstance(value, int | str) for value in values)
