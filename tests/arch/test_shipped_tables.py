"""The shipped files: what they serve, and what the compiler makes of every row."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch

from tests.arch.compile_tables import OP, config_of, heaviest_calls, our_rows
from tests.ops.attention.cross_compile import ARCHES, task_for
from tests.subprocesses import ROOT, run_compiling
from torch_tunedops.arch import Row, load, lookup, shipped
from torch_tunedops.arch.table_format import KINDS
from torch_tunedops.ops.attention.with_lse import BACKWARD
from torch_tunedops.tuning.benchmarker import HARMLESS_SPILL

NVIDIA = ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120"]
AMD = ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1101", "gfx1151", "gfx1201"]
LITTLE = 128
"""Spilled bytes for each thread: 32 registers. A table that has been timed is held to the search's own limit."""

RDNA3 = ["gfx1100", "gfx1101", "gfx1151"]
"""Here the widest heads spill more than that with every tiling tried, and are left to PyTorch."""

UNMEASURED = [name for name in ARCHES if all(row.origin != "measured" for row in load(name).ops[OP])]


def calls(arch):
    dims = [(dim, dim) for dim in (40, 64, 72, 128, 160, 256)] + [(64, 32), (64, 128), (192, 128)]
    for (dim, v_dim), mask, q_len in itertools.product(dims, (None, "key-bool", "dense-additive"), (1, 4096)):
        yield task_for(arch, dim, v_dim=v_dim, mask=mask, q_len=q_len)


def usable_rows(task):
    rows = lookup(task.arch, OP, task.key())
    return [row for row in rows if row.implementation == "native" or task.accepts(config_of(row))]


def test_every_architecture_has_a_file():
    assert set(shipped()) >= {*NVIDIA, *AMD, "ascend910b"}
    assert set(ARCHES) >= {*NVIDIA, *AMD}


@pytest.mark.parametrize("name", shipped())
def test_each_kind_has_entries_and_those_that_nobody_timed_name_pytorch(name):
    forward, backward = load(name).ops[OP], load(name).ops["flash_attn_backward"]
    assert {row.kind for row in forward} == set(KINDS)
    others = [*(row for row in forward if row.kind in ("dropout", "fp32") or name not in ARCHES), *backward]
    assert {row.implementation for row in others if row.origin != "measured"} == {"native"}


@pytest.mark.parametrize("name", ARCHES)
def test_no_entry_serves_another_kind(name):
    for task, kind in itertools.product(calls(ARCHES[name]), ("dropout", "fp32")):
        assert {row.kind for row in lookup(task.arch, OP, {**task.key(), "kind": kind})} == {kind}


def test_hoppers_table_has_a_kernel_for_each_listed_backward_call():
    for region in BACKWARD.table_shapes(ARCHES["sm90"], torch.device("meta")):
        for task in region.tasks:
            rows = lookup(task.arch, "flash_attn_backward", task.key())
            assert any(row.origin == "measured" and task.accepts(config_of(row)) for row in rows), task.key()


@pytest.mark.parametrize("name", ARCHES)
def test_conditions_name_fields_of_the_key(name):
    fields = task_for(ARCHES[name], 64, mask="dense-bool").key().keys()
    assert all(row.when.keys() <= fields for row in load(name).ops[OP])


@pytest.mark.parametrize("name", ARCHES)
def test_a_call_keeps_some_row_on_this_triton(name):
    arch = ARCHES[name]
    served = [task for task in calls(arch) if lookup(arch, OP, task.key())]
    served += [next(heaviest_calls(arch, row)) for row in our_rows(name).values()]
    assert [task.key() for task in served if not usable_rows(task)] == []


@pytest.mark.parametrize("name", UNMEASURED)
def test_an_unmeasured_table_covers_every_call_and_puts_pytorch_before_inherited_configs(name):
    for task in calls(ARCHES[name]):
        rows = usable_rows(task)
        assert rows[0].implementation == "native" or rows[0].origin == "published"
        p = task.problem
        if name not in RDNA3 or max(p.qk_dim, p.v_dim) <= (128 if p.mask_kind == "dense" else 160):
            assert any(row.implementation == "portable" for row in rows), task.key()
            unfused = task.with_problem(replace(p, fusable=False))
            assert usable_rows(unfused)[0].implementation == "portable"


@pytest.fixture(scope="module")
def compiled(request):
    """One process compiles the rows of all the selected tests, and no others."""
    tests = [test for test in request.session.items if test.path == request.path and "compiled" in test.fixturenames]
    return json.loads(run_compiling("tests.arch.compile_tables", *(test.callspec.params["part"] for test in tests)))


@pytest.mark.parametrize("part", [f"{name}:{third}" for name in ARCHES for third in range(3)])
def test_every_row_fits_uses_matrix_instructions_and_spills_little(compiled, part):
    kernels, name = compiled[part], part.partition(":")[0]
    assert any(kernels.values())
    for number, kernel in kernels.items():
        row = our_rows(name)[int(number)]
        if kernel is None:
            # What the Hopper kernel takes depends on Triton's release. What the portable one takes does not.
            assert row.implementation == "hopper", f"row {number} can serve no call"
            continue
        described = f"row {number}: {kernel}"
        assert kernel["shared"] <= kernel["limit"], described
        assert kernel["matrix"], described
        assert kernel["spilled_bytes"] <= (LITTLE if name in UNMEASURED else HARMLESS_SPILL), described


@pytest.mark.parametrize(
    ("when", "kind", "expected"),
    [
        ({}, "default", (512, 512, "dense", "float32", True)),
        ({"qk_dim": {"max": 96}, "mask": "none", "causal": False}, "default", (96, 96, "none", "none", False)),
        ({"kernels": "hopper+portable", "v_dim": {"max": 128}}, "unequal_dims", (512, 128, "dense", "bool", True)),
        ({"qk_dim": {"max": 64}}, "fp32", (64, 64, "dense", "float32", True)),
        ({"v_dim": {"max": 128}, "mask": "none"}, "dropout", (128, 128, "none", "none", True)),
    ],
)
def test_a_row_is_compiled_for_the_heaviest_call_that_it_serves(when, kind, expected):
    key = next(heaviest_calls(ARCHES["sm90"], Row(when, "portable", (), "measured", kind=kind))).key()
    assert tuple(key[field] for field in ("qk_dim", "v_dim", "mask", "mask_dtype", "causal")) == expected


@pytest.mark.parametrize("name", shipped())
def test_the_docs_list_the_facts(name):
    facts, page = load(name).facts, (ROOT / "docs" / "architectures.md").read_text("utf-8")
    assert re.search(rf"^\| `{name}` \|[^|]*\| {facts.wave_size} \| {facts.shared_memory // 1024} \|", page, re.M)
