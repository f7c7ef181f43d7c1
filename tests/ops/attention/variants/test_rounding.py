"""Packed sequences under `attention_precision`: which calls reach the 8-bit kernels."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import packed
from torch_tunedops.library import registry
from torch_tunedops.ops.attention.rounding import PACKED
from torch_tunedops.ops.attention.with_lse import WITH_LSE
from torch_tunedops.tuning.calls import load
from torch_tunedops.tuning.contract import Config


def uneven(device):
    length = 1024 if device == "cuda" else 10
    return packed(device, [length, 3], [length + 2, 9], dims=(64, 64), heads=(2, 1))


def attend(call, precision="int8", function=tt.flash_attn_varlen_func):
    with tt.settings(attention_precision=precision, native="never"), tt.trace() as calls:
        return function(**call), [call.implementation for call in calls]


def test_the_setting_reaches_the_8_bit_kernels(device):
    call = uneven(device)
    (found, [kernel]), (exact, [exact_kernel]) = attend(call), attend(call, "exact")
    assert exact_kernel in ("portable", "hopper") and (device == "cuda" or kernel == "portable_int8")
    assert torch.cosine_similarity(found.flatten(), exact.flatten(), 0) > 0.999 and found.is_contiguous()


def test_a_miss_is_tuned_as_the_call_that_it_was(device, tmp_path):
    PACKED.dispatcher.forget()
    with tt.settings(tune="off", cache_dir=tmp_path, misses_file=tmp_path / "misses.json"):
        attend(uneven(device))
    [miss] = load(tmp_path / "misses.json")
    assert registry.op_for(miss) is PACKED and registry.task_for(miss, torch.device(device)).key()["kind"] == "int8"


@pytest.mark.parametrize("change", [dict(causal=True), dict(return_lse=True), dict(softcap=2.0)], ids=str)
def test_other_calls_run_one_exact_kernel(change, device):
    [kernel] = attend(uneven(device) | change)[1]
    assert kernel in ("portable", "hopper")


def test_one_compiled_graph_follows_the_setting(device):
    torch.compiler.reset()
    compiled, call = torch.compile(tt.flash_attn_varlen_func, backend="aot_eager", fullgraph=True), uneven(device)
    for precision in ("exact", "int8"):
        (found, kernels), (wanted, eager_kernels) = attend(call, precision, compiled), attend(call, precision)
        assert torch.equal(found, wanted) and kernels == eager_kernels


@pytest.mark.hopper
def test_hoppers_packed_kernel_ends_without_any_rows(hopper, device):
    call = uneven(device)
    call["cu_seqlens_q"].zero_()
    with WITH_LSE.dispatcher.force(Config.of("hopper", keys=128, q_in_registers=False, warpgroups=3, stages=3)):
        found, kernels = attend(call, "exact")
    assert kernels == ["hopper"] and not found.any()
