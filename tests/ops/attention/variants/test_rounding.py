"""Packed sequences under `attention_precision`: in 8 bits if they are of one length, and right whatever they are."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import formula, packed
from torch_tunedops.ops.attention.with_lse import WITH_LSE
from torch_tunedops.tuning.contract import Config


def even(device, sequences):
    length = 1024 if device == "cuda" else 10
    return packed(device, [length] * sequences, [length + 2] * sequences, dims=(64, 64), heads=(2, 1))


def attend(call, precision="int8", function=tt.flash_attn_varlen_func):
    with tt.settings(attention_precision=precision, native="never"), tt.trace() as calls:
        return function(**call), [call.implementation for call in calls]


@pytest.mark.parametrize("sequences", [1, 2])
def test_even_sequences_get_the_dense_calls_result(sequences, device):
    call = even(device, sequences)
    dense, [kernel] = attend(
        {name: call[name].unflatten(0, (sequences, -1)) for name in "qkv"}, function=tt.flash_attn_func
    )
    found, kernels = attend(call)
    assert torch.equal(found, dense.flatten(0, 1)) and found.is_contiguous()
    assert kernels[0] == kernel and (device == "cuda" or kernel == "portable_int8")


@pytest.mark.parametrize(("name", "entry", "change"), [("q", 1, -3), ("k", 1, 2), ("q", 0, 2), ("k", 2, -1)])
def test_offsets_that_belie_the_sizes_get_the_exact_result(name, entry, change, device):
    call = even(device, 2)
    call[f"cu_seqlens_{name}"][entry] += change
    call["v"][call["cu_seqlens_k"][-1] :] = torch.nan
    (found, kernels), (wanted, _) = attend(call), attend(call, "exact")
    assert torch.equal(found, wanted) and len(kernels) == 2


@pytest.mark.parametrize("change", [dict(causal=True), dict(max_seqlen_k=2**20), dict(softcap=2.0)], ids=str)
def test_other_calls_run_one_exact_kernel(change, device):
    [kernel] = attend(even(device, 2) | change)[1]
    assert kernel in ("portable", "hopper")


def test_one_compiled_graph_follows_the_setting(device):
    torch.compiler.reset()
    compiled, call = torch.compile(tt.flash_attn_varlen_func, backend="aot_eager", fullgraph=True), even(device, 2)
    for precision in ("exact", "int8"):
        (found, kernels), (wanted, eager_kernels) = attend(call, precision, compiled), attend(call, precision)
        assert torch.equal(found, wanted) and kernels == eager_kernels


@pytest.mark.hopper
def test_hoppers_packed_kernel_ends_without_any_rows(hopper, device):
    call = even(device, 2)
    with WITH_LSE.dispatcher.force(Config.of("hopper", keys=128, q_in_registers=False, warpgroups=3, stages=3)):
        found, kernels = attend(call)
    assert kernels[1] == "hopper"
    torch.testing.assert_close(found, formula(**call)[0], atol=0.06, rtol=0)
