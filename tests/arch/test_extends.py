"""Tables that extend another."""

import itertools
import json
import re
from dataclasses import replace

import pytest

from tests.subprocesses import ROOT
from torch_tunedops.arch import Row, load, parse, serialise, shipped, tables

ROW = {"implementation": "k", "origin": "measured"}


def extending(base, **fields):
    return json.dumps({"format": 1, "extends": base, **fields})


def source(name):
    return json.loads((tables.DATA / f"{name}.json").read_text())


def test_a_table_that_adds_nothing_equals_its_base():
    assert parse(extending("sm90")) == load("sm90")


def test_facts_are_replaced_one_by_one_and_rows_op_by_op():
    base = load("sm89")
    ops = {"flash_attn": [ROW], "rope": [], "new": [ROW]}
    table = parse(extending("sm89", facts={"shared_memory": 1, "features": ["tma"]}, ops=ops))
    rows = (Row({}, "k", (), "measured"),)
    assert table.facts == replace(base.facts, shared_memory=1, features=("tma",))
    assert table.ops == {**base.ops, "flash_attn": rows, "rope": (), "new": rows}


def test_a_base_without_facts_supplies_none():
    assert "_common" not in shipped()
    with pytest.raises(ValueError, match="facts: 'vendor' is missing"):
        parse(extending("_common", facts={"family": "next"}))


@pytest.mark.parametrize("name", shipped())
def test_a_table_is_written_in_full(name):
    text = serialise(load(name))
    assert "extends" not in json.loads(text)
    assert parse(text) == load(name)


@pytest.mark.parametrize("base", ["sm7", "sm80.json", "../data/sm80"])
def test_a_missing_base_is_named_beside_those_that_exist(base):
    with pytest.raises(ValueError, match=rf"extends '{re.escape(base)}', but there is no such table.* sm80, "):
        parse(extending(base))


def test_a_base_that_was_missing_is_looked_for_again(data):
    (data / "a.json").write_text(extending("b"))
    assert load("b") is None
    with pytest.raises(ValueError, match=r"a\.json is not a valid table: it extends 'b'"):
        load("a")
    (data / "b.json").write_text(extending("sm80"))
    assert load("a") == load("sm80")


@pytest.mark.parametrize("chain", ["aa", "aba", "abcb"])
def test_a_cycle_is_spelt_out(data, chain):
    for name, base in itertools.pairwise(chain):
        (data / f"{name}.json").write_text(extending(base))
    with pytest.raises(ValueError, match=f"forms a cycle: {' -> '.join(chain)}$"):
        load("a")


def test_a_malformed_base_is_named_with_the_file_that_extends_it(data):
    (data / "sm86.json").write_text("{}")
    with pytest.raises(ValueError, match=r"sm89\.json is not .*sm86\.json is not .*'format' is missing"):
        load("sm89")


@pytest.mark.parametrize("name", shipped())
def test_no_shipped_table_inherits_another_gpus_measurements(name):
    own = source(name).get("ops", {})
    assert {op for op, rows in load(name).ops.items() if any(row.origin == "measured" for row in rows)} <= own.keys()


def test_the_examples_in_the_docs_load():
    page = (ROOT / "docs" / "architectures.md").read_text("utf-8")
    whole, short = re.findall(r"```json\n(.*?)```", page, re.S)
    assert [row.implementation for row in parse(whole).ops["flash_attn"]] == ["portable", "native"]
    assert json.loads(short) == source("sm89")
