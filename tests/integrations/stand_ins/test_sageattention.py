"""SageAttention's functions: 8 bits for their calls alone, and no argument dropped."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.integrations.checks import distance
from tests.ops.attention.variants.oracle import formula, packed, qkv
from torch_tunedops._settings import current
from torch_tunedops.ops.attention.op import dispatcher

DIMS = dict(dims=(64, 64), heads=(2, 1))


def rounded(calls):
    """Say of each call whether it could use 8 bits. On a GPU these are too short for them, and the trace says so."""
    return ["8" in call.implementation or call.reason is not None for call in calls]


@pytest.mark.parametrize("compiled", [False, True])
def test_8_bits_are_for_these_calls_alone(compiled, sageattention, calls, device):
    def attend(q, k, v):
        dense = sageattention.sageattn(q, k, v, "NHD", False, 0.1)
        return dense, tt.flash_attn_func(q, k, v, softmax_scale=0.1)

    call = qkv(device, 9, 12, batch=(1,), **DIMS)
    found = (torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend)(**call)
    assert rounded(calls) == [True, False] and distance(*found) < 0.03 and found[0].is_contiguous()


@pytest.mark.parametrize(
    ("name", "setting", "precision"),
    [
        ("sageattn", "exact", "fp8"),
        ("sageattn", "int8", "int8"),
        ("sageattn_qk_int8_pv_fp8_cuda", "exact", "fp8"),
        ("sageattn_qk_int8_pv_fp16_cuda", "fp8", "int8"),
        ("sageattn_qk_int8_pv_fp16_triton", "exact", "int8"),
    ],
)
def test_the_precision_of_each(name, setting, precision, sageattention, monkeypatch, device):
    seen, q = [], qkv(device, 4, 4)["q"]
    monkeypatch.setattr(type(dispatcher), "__call__", lambda *_: seen.append(current().attention_precision) or q)
    with tt.settings(attention_precision=setting):
        getattr(sageattention, name)(q, q, q, smooth_k=False)
    assert seen == [precision]


@pytest.mark.parametrize("option", ["attn_mask", "is_causal", "scale"])
@pytest.mark.parametrize("return_lse", [False, True])
def test_sdpas_arguments(option, return_lse, sageattention, calls, device):
    q, k, v = (x.transpose(1, 2) for x in qkv(device, 9, 12, batch=(1,), **DIMS).values())
    value = dict(attn_mask=torch.arange(12, device=device)[None] < 5, is_causal=True, scale=0.02)[option]
    found = sageattention.sageattn(q, k, v, return_lse=return_lse, enable_gqa=True, **{option: value})
    wanted = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **{option: value})
    assert distance(found[0] if return_lse else found, wanted) < 0.03 and len(calls) == 1
    assert not return_lse or found[1].shape == (1, 2, 9)


def test_packed_sequences(sageattention, calls, device):
    call = packed(device, [9, 4], [12, 20], **DIMS)
    found = sageattention.sageattn_varlen(*call.values(), False, 0.1)
    assert distance(found, formula(**call, softmax_scale=0.1)[0]) < 0.03 and rounded(calls)[0]


def test_bad_arguments_are_named(sageattention, device):
    call, many = qkv(device, 4, 4), packed(device, [4], [4])
    with pytest.raises(TypeError, match="window_size"):
        sageattention.sageattn(**call, window_size=(1, 1))
    with pytest.raises(TypeError, match="return_lse"):
        sageattention.sageattn_varlen(**many, return_lse=True)
    with pytest.raises(ValueError, match="tensor_layout"):
        sageattention.sageattn(**call, tensor_layout="BHSD")
    with pytest.raises(NotImplementedError, match="attn_mask"):
        sageattention.sageattn_varlen(**many, attn_mask=many["q"])
