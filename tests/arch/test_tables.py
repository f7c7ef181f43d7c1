import json

import pytest

from torch_tunedops.arch import Arch, lookup, tables

ARCH = Arch("test", "Card", 1, 0, None)


def table(*conditions):
    rows = [
        {"when": when, "implementation": f"k{index}", "config": {"b": 2, "a": True}, "origin": "measured"}
        for index, when in enumerate(conditions)
    ]
    return json.dumps({"format": 1, "ops": {"op": rows}})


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


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2, "ops": {}}', table({"dim": {"minimum": 1}})])
def test_a_failed_read_names_the_file_and_leaves_no_memo(path, text):
    path.write_text(text)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"test\.json is not a valid table"):
            lookup(ARCH, "op", {})
    path.write_text(table({}))
    assert len(lookup(ARCH, "op", {})) == 1


def test_shipped_tables_open():
    assert all(tables._read(path) for path in tables.DATA.glob("*.json"))
