import json
import re

import pytest

from torch_tunedops.arch import Arch, Facts, Row, Table, load, lookup, parse, serialise, tables
from torch_tunedops.arch.table_format import KINDS

ARCH = Arch("test", "Card", 1, 0, None)
ROW = {"implementation": "k", "origin": "measured"}
FACTS = {"vendor": "amd", "family": "cdna", "wave_size": 64, "shared_memory": 65536, "features": []}


def with_rows(*rows, **fields):
    return json.dumps({"format": 1, "ops": {"op": rows}, **fields})


def table(*conditions):
    rows = [
        {"when": when, "implementation": f"k{index}", "config": {"b": 2, "a": True}, "origin": "measured"}
        for index, when in enumerate(conditions)
    ]
    return with_rows(*rows)


@pytest.fixture
def path(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "DATA", tmp_path)
    return tmp_path / "test.json"


@pytest.mark.parametrize(
    ("when", "matches"),
    [
        ({}, True),
        ({"dim": 64, "causal": False}, True),
        ({"dim": 64, "causal": True}, False),
        ({"dtype": ["fp16", "bf16"]}, True),
        ({"dtype": ["fp16"]}, False),
        ({"dtype": "bf16 or so"}, False),
        ({"dim": {"min": 64, "max": 64}}, True),
        ({"dim": {"min": 65}}, False),
        ({"dim": {"max": 63}}, False),
        ({"dtype": {"min": 1}}, False),
        ({"absent": 1}, False),
    ],
)
def test_conditions(path, when, matches):
    path.write_text(table(when))
    assert bool(lookup(ARCH, "op", {"dim": 64, "dtype": "bf16", "causal": False})) == matches


def test_every_match_comes_in_file_order_from_one_read(path):
    path.write_text(table({"dim": 64}, {"dim": 128}, {}))
    rows = lookup(ARCH, "op", {"dim": 64})
    assert [row.implementation for row in rows] == ["k0", "k2"]
    assert (rows[0].options, rows[0].origin) == ((("a", True), ("b", 2)), "measured")
    path.unlink()
    assert lookup(ARCH, "op", {"dim": 64}) == rows
    assert lookup(ARCH, "other", {"dim": 64}) == []


def test_no_file_means_no_rows(path):
    assert lookup(ARCH, "op", {}) == []


def test_a_row_serves_one_kind(path):
    rows = [{"kind": kind, "implementation": kind, "origin": "measured"} for kind in KINDS]
    path.write_text(with_rows(*rows, {"implementation": "unnamed", "origin": "measured"}))
    for kind in KINDS[1:]:
        assert [row.implementation for row in lookup(ARCH, "op", {"kind": kind})] == [kind]
    for key in ({}, {"kind": "default"}):
        assert [row.implementation for row in lookup(ARCH, "op", key)] == ["default", "unnamed"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_loads(path, encoding):
    text = serialise(parse(table({"dim": 64})))
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert load("test") == parse(text) == parse("\ufeff" + text)


MALFORMED = {
    "the file is empty": "",
    "not UTF-8": b'{"format": "\xff"}',
    "nested too deeply": "[" * 200_000,
    "expected an object, not []": "[]",
    "written in format 2, but this release reads 1": '{"format": 2, "entries": {}}',
    "'ops' is missing": '{"format": 1}',
    "'op' appears twice": '{"format": 1, "ops": {"op": [], "op": []}}',
    "'op' must be a list": '{"format": 1, "ops": {"op": {}}}',
    "row 2 of op: 'origin' is missing": with_rows(ROW, {"implementation": "k"}),
    "not 'wen'": with_rows(ROW | {"wen": {}}),
    "from min to max, not {'minimum': 1}": table({"dim": {"minimum": 1}}),
    "not {'min': '1'}": table({"dim": {"min": "1"}}),
    "not {'max': 1, 'min': 2}": table({"dim": {"min": 2, "max": 1}}),
    "to max, not []": table({"dim": []}),
    "to max, not None": table({"dim": None}),
    "a row serves one kind": table({"kind": ["dropout", "fp32"]}),
    "not ['dropout', 'fp32']": with_rows(ROW | {"kind": ["dropout", "fp32"]}),
    "measured, published, inherited, not 'guessed'": with_rows(ROW | {"origin": "guessed"}),
    "is published, so it needs a 'note'": with_rows(ROW | {"origin": "published"}),
    "row 1 of op: config: 'block' must be": with_rows(ROW | {"config": {"block": 1.5}}),
    "facts: 'family' is missing": with_rows(facts={"vendor": "amd"}),
    "not ['tensor_cores']": with_rows(facts=FACTS | {"features": ["tensor_cores"]}),
    "'wave_size' must be a whole number": with_rows(facts=FACTS | {"wave_size": True}),
    "0 or more, not -1": with_rows(facts=FACTS | {"shared_memory": -1}),
    "not 'extend'": with_rows(extend="sm80"),
    "'extends' must be a line of text": with_rows(extends=["sm80"]),
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_a_failed_read_names_the_file_and_the_cause_and_leaves_no_memo(path, cause):
    text = MALFORMED[cause]
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"test\.json is not a valid table: .*{re.escape(cause)}"):
            lookup(ARCH, "op", {})
    path.write_text(table({}))
    assert len(lookup(ARCH, "op", {})) == 1


def test_an_unreadable_file_leaves_no_memo(path):
    path.mkdir()
    with pytest.raises(OSError, match=r"test\.json"):
        lookup(ARCH, "op", {})
    path.rmdir()
    path.write_text(table({}))
    assert len(lookup(ARCH, "op", {})) == 1


def test_what_is_written_reads_back_the_same():
    rows = (
        Row({"dim": {"max": 64}, "dtype": ["a", "b"]}, "k", (("a", True), ("b", 2)), "published", 'A "note"\n', "fp32"),
        Row({}, "native", (), "measured"),
    )
    written = Table(Facts("amd", "cdna", 64, 65536, ("matrix_units", "mfma")), {"op": rows, "other": ()})
    assert parse(serialise(written)) == written


def test_a_table_that_would_not_load_is_not_written():
    with pytest.raises(ValueError, match="needs a 'note'"):
        serialise(Table(None, {"op": [Row({}, "k", (), "inherited")]}))
