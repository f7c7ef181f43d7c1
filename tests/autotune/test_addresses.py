"""A search copies and checks the memory that a kernel reaches through addresses, and leaves the caller's alone."""

import gc

import pytest
import torch
import triton
import triton.language as tl

import torch_tunedops as tt
from tests.autotune import kernel
from tests.autotune.kernel import OFF_BY_ONE, blocks, tuned
from tests.autotune.test_checks import search

pytestmark = pytest.mark.filterwarnings("error:torch_tunedops:RuntimeWarning")


@triton.jit
def as_floats(address):
    return address.to(tl.pointer_type(tl.float32))


@triton.jit
def by_table(table, n, BLOCK: tl.constexpr, BUG: tl.constexpr = 0):
    kernel.double(as_floats(tl.load(table)), as_floats(tl.load(table + 1)), n, BLOCK, BUG)


@triton.jit
def by_nested_table(tables, n, BLOCK: tl.constexpr):
    by_table(tl.load(tables).to(tl.pointer_type(tl.int64)), n, BLOCK)


@triton.jit
def by_scalar(address, n, BLOCK: tl.constexpr):
    kernel.double(as_floats(address), as_floats(address), n, BLOCK)


@triton.jit
def by_borrowed_type(table, like, n, BLOCK: tl.constexpr):
    x = tl.load(table).to(like.dtype)
    kernel.double(x, x, n, BLOCK)


def addresses(*tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors], device=tensors[0].device)


@pytest.mark.parametrize("way", ["table", "nested", "scalar", "borrowed type", "unrelated restore_value"])
def test_an_update_in_place_happens_once(device, way):
    whole = torch.ones(48, device=device)
    x, other = whole[4:], torch.ones(1, device=device)
    table = addresses(x, x)
    tuner, *arguments = {
        "table": (tuned(by_table), table),
        "nested": (tuned(by_nested_table), addresses(table)),
        "scalar": (tuned(by_scalar), x.data_ptr()),
        "borrowed type": (tuned(by_borrowed_type), table, other),
        "unrelated restore_value": (tuned(kernel.increment_by_address, restore_value=["x"]), table, other),
    }[way]
    search(tuner, blocks(40), *arguments, 40)
    assert whole.tolist() == [1] * 4 + [2] * 40 + [1] * 4
    assert table.tolist() == [x.data_ptr()] * 2


def test_a_config_that_is_wrong_behind_a_table_is_outvoted(device):
    x, out = torch.randn(40, device=device), torch.zeros(40, device=device)
    configs = [{"BLOCK": 128, "BUG": OFF_BY_ONE}, {"BLOCK": 32}, {"BLOCK": 64}]
    assert "BUG" not in search(tuned(by_table, configs), blocks(40), addresses(x, out), 40)
    assert torch.equal(out, 2 * x)


@triton.jit
def by_given_type(address, TYPE: tl.constexpr, n, BLOCK: tl.constexpr):
    kernel.double(tl.cast(address, TYPE), tl.cast(address, TYPE), n, BLOCK)


@triton.jit
def by_reused_name(x, like, n, BLOCK: tl.constexpr):
    x = tl.load(x).to(like.dtype)
    kernel.double(x, x, n, BLOCK)


@pytest.mark.parametrize("way", ["table", "borrowed type", "given type", "reused name"])
def test_there_is_no_search_if_an_address_leads_to_no_known_tensor(device, monkeypatch, way):
    monkeypatch.setattr(gc, "get_objects", list)
    x, other = torch.ones(40, device=device), torch.ones(1, device=device)
    jitted, *arguments = {
        "table": (by_table, addresses(x, x)),
        "borrowed type": (by_borrowed_type, addresses(x), other),
        "given type": (by_given_type, x.data_ptr(), tl.pointer_type(tl.float32)),
        "reused name": (by_reused_name, addresses(x), other),
    }[way]
    with pytest.warns(RuntimeWarning, match="restore_value"), tt.trace() as calls:
        tuned(jitted)[blocks(40)](*arguments, 40)
    assert (x.tolist(), calls[0].source) == ([2] * 40, "default")


@triton.jit
def by_offset(base, table, n, BLOCK: tl.constexpr):
    if tl.load(table) != -1:
        kernel.increment(base + tl.load(table), n, BLOCK)


@pytest.mark.parametrize("options", [{}, {"restore_value": ["base"]}])
def test_there_is_no_search_if_an_offset_leads_to_another_tensor(device, options):
    base, x = torch.zeros(40, device=device), torch.zeros(40, device=device)
    with pytest.warns(RuntimeWarning, match="table holds offsets that lead outside base"):
        tuned(by_offset, **options)[blocks(40)](base, (addresses(x) - base.data_ptr()) // 4, 40)
    assert (base.tolist(), x.tolist()) == ([0] * 40, [1] * 40)


@triton.jit
def count_padded(index, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(index + at, at < n, -1)
    tl.atomic_add(out + slot, 1, slot >= 0)


@triton.jit
def count_bounded(index, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slot = tl.load(index + at, at < n, n)
    tl.atomic_add(out + slot, 1, slot < n)


@triton.jit
def count_hashes(index, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out + tl.load(index + at, at < n) % n, 1, at < n)


@pytest.mark.parametrize(
    ("jitted", "odd"), [(count_padded, -1), (count_padded, -100), (count_bounded, 1 << 40), (count_hashes, 1 << 40)]
)
def test_tables_of_indices_are_searched(device, jitted, odd):
    index, out = torch.tensor([odd, 3, 2, 3], device=device), torch.zeros(4, dtype=torch.int32, device=device)
    search(tuned(jitted), blocks(4), index, out, 4)
    assert out[1:].tolist() == [0, 1, 2]
