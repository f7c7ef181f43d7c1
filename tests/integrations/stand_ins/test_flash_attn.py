"""flash-attn's functions, called as its users call them."""

import importlib
import inspect

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.variants.oracle import SEED, formula, noise, packed, qkv, with_gradients


def close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=6e-3, rtol=6e-3, check_dtype=False)


def small(device, is_packed, **others):
    return packed(device, [5, 9], [7, 12], **others) if is_packed else qkv(device, 9, 12, batch=(1,), **others)


@pytest.mark.parametrize("stacked", ["", "kv", "qkv"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_each_function_in_flash_attns_order(is_packed, stacked, flash_attn, calls, device):
    call = packed(device, [5, 9], [5, 9]) if is_packed else qkv(device, 9, 9, batch=(1,))
    options = dict(dropout_p=0.0, softmax_scale=0.3, causal=False, window_size=(3, 2), softcap=2.0)
    options["alibi_slopes"] = torch.tensor([0.1, 0.4], device=device)
    args = [call[name] for name in "qkv" if name not in stacked]
    args += [torch.stack([call[name] for name in stacked], -3)] if stacked else []
    args += list(call.values())[3 :: 2 if stacked == "qkv" else 1]
    window = torch.tensor([3, 2])
    args += (options | dict(window_size=window if is_packed else tuple(window))).values()
    name = f"flash_attn_{'varlen_' * is_packed}{stacked and stacked + 'packed_'}func"
    out, lse, weights = getattr(flash_attn, name)(*args, False, True)
    close((out, lse), formula(**call, **options))
    assert not weights.numel() and len(calls) == 1


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_weights_show_what_dropout_dropped(is_packed, calls, device):
    call = small(device, is_packed, heads=(2, 1))
    function = tt.flash_attn_varlen_func if is_packed else tt.flash_attn_func
    out, _, weights = function(**call, dropout_p=0.5, causal=True, return_attn_probs=True)
    assert weights.shape == (1 + is_packed, 2, 128, 128) and len(calls) == 1
    out, v = (out[5:], call["v"][7:]) if is_packed else (out[0], call["v"][0])
    assert not weights[-1, :, 9:].any() and not weights[-1, :, :, 12:].any()
    weights = weights[-1, :, :9, :12].float()
    close(weights.abs().sum(-1), torch.ones(2, 9, device=device))
    close(out, (2 * weights.relu() @ v[:, 0].float()).transpose(0, 1))


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_private_passes(is_packed, flash_attn, calls, device):
    call, interface = small(device, is_packed), flash_attn.flash_attn_interface
    prefix = "_wrapped_flash_attn_varlen" if is_packed else "_wrapped_flash_attn"
    wanted = with_gradients(formula, call | dict(dropout_p=0.2, window_size=(4, 1)), through_lse=False)
    q, k, v, *packing = call.values()
    options = (*packing, 0.2, 32**-0.5, False, 4, 1, 0.0, None, False)
    torch.manual_seed(SEED)
    out, lse, _, state = getattr(interface, f"{prefix}_forward")(q, k, v, *options)
    grad, into = noise(*out.shape, dtype=out.dtype, device=device, seed=7), [torch.empty_like(x) for x in (q, k, v)]
    getattr(interface, f"{prefix}_backward")(grad, q, k, v, out, lse, *into, *options, state)
    close([out, lse, *into], list(wanted.values()))
    assert [call.op for call in calls] == ["flash_attn", "flash_attn_backward"]


@pytest.mark.parametrize(("native", "compiled"), [("never", False), ("always", False), ("always", True)])
def test_the_backward_pass_of_some_of_the_keys_as_in_ring_attention(native, compiled, flash_attn, device):
    call = small(device, False)
    whole = with_gradients(formula, call, torch.float32, through_lse=False)
    grad = noise(*call["q"].shape, dtype=torch.float16, device=device, seed=7)
    k, v = call["k"][:, :5], call["v"][:, :5]
    to_k, to_v = torch.empty_like(k), torch.empty_like(v)
    tensors = (grad, call["q"], k, v, whole["out"].half(), whole["lse"], None, to_k, to_v)
    backward = flash_attn.flash_attn_interface._flash_attn_backward
    backward = torch.compile(backward, backend="aot_eager", fullgraph=True) if compiled else backward
    with tt.settings(tune="off", native=native):
        backward(*tensors, 0.0, 32**-0.5, False, -1, -1, 0.0, None, False)
    close((to_k, to_v), (whole["k"][:, :5], whole["v"][:, :5]))


def test_flash_attn_3(flash_attn, calls, device):
    flash3 = importlib.import_module("flash_attn_interface")
    call = qkv(device, 9, 9, batch=(1,), heads=(2, 1))
    wanted = formula(**call, softmax_scale=0.3, causal=True, softcap=2.0)
    close(flash3.flash_attn_func(*call.values(), 0.3, True, softcap=2.0, return_attn_probs=True), wanted)
    together = torch.cat(list(call.values()), 2)
    close(flash3.flash_attn_qkvpacked_func(together, 0.3, True, softcap=2.0, num_heads_q=2), wanted[0])
    assert len(calls) == 2


@pytest.mark.parametrize("compiled", [False, True])
def test_flash_attn_3_serves_code_for_its_betas_too(compiled, flash_attn, calls, device):
    flash3, call = importlib.import_module("flash_attn_interface"), small(device, True)

    def attend(call):
        found = flash3.flash_attn_varlen_func(**call, seqused_q=None, seqused_k=None)
        return found[0].unflatten(0, (2, 7)), found.unflatten(0, (2, 7)), flash3.flash_attn_varlen_func(**call)[0]

    wanted = formula(**call)[0].unflatten(0, (2, 7))
    found = (torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend)(call)
    close(found, (wanted, wanted, wanted[0, 0]))
    assert len(calls) == 2 and {type(x) for x in found} == {torch.Tensor}


@pytest.mark.parametrize(
    ("module", "function", "names"),
    [
        ("flash_attn", "flash_attn_varlen_func", "block_table"),
        ("flash_attn.flash_attn_interface", "_flash_attn_varlen_forward", "block_table leftpad_k seqused_k"),
        ("flash_attn_interface", "flash_attn_func", "qv q_descale k_descale v_descale attention_chunk"),
        ("flash_attn_interface", "flash_attn_varlen_func", "seqused_q seqused_k qv v_descale attention_chunk"),
    ],
)
def test_an_argument_that_is_not_served_is_named(module, function, names, flash_attn):
    function = getattr(importlib.import_module(module), function)
    required = {name: None for name, x in inspect.signature(function).parameters.items() if x.default is x.empty}
    for name in names.split():
        with pytest.raises(NotImplementedError, match=name):
            function(**required, **{name: 1})


def test_swiglu(flash_attn):
    from flash_attn.ops.activations import swiglu

    x, y = noise(2, 8, dtype=torch.float32, device="cpu")
    close(swiglu(x, y), x * x.sigmoid() * y)


def test_norms(flash_attn):
    from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn

    x, x1, residual = noise(3, 4, 8, dtype=torch.float16, device="cpu")
    weight, bias = noise(2, 8, dtype=torch.float16, device="cpu", seed=1)

    def rms(x):
        return x.float() / x.float().square().mean(-1, keepdim=True).sqrt()

    close(layer_norm_fn(x, weight, bias), rms(x - x.float().mean(-1, keepdim=True)) * weight + bias)
    close(rms_norm_fn(x, weight, None, rowscale=-torch.ones(4)), -rms(x) * weight)
    options = dict(dropout_p=0.5, prenorm=True, return_dropout_mask=True)
    y, y1, total, mask, mask1 = rms_norm_fn(x, weight, None, residual, x1, bias, weight, **options)
    close(total, 2 * (x * mask + x1 * mask1) + residual)
    close((y, y1), (rms(total) * weight, rms(total) * bias + weight))
    norm = RMSNorm(8, dropout_p=0.5, zero_centered_weight=True).eval()
    y, total = norm(x, prenorm=True, residual_in_fp32=True)
    close((y, total), (rms(x), x))
    assert (y.dtype, total.dtype, list(norm.state_dict())) == (torch.float16, torch.float32, ["weight"])


def test_padding():
    from torch_tunedops.integrations.stand_ins import padding

    x, mask = torch.arange(1.0, 7.0).view(2, 3, 1).requires_grad_(), torch.tensor([[0, 1, 1], [1, 0, 0]])
    tokens, indices, starts, longest, lengths = padding.unpad_input(x, mask)
    assert (tokens[:, 0].tolist(), starts.tolist(), longest, lengths.tolist()) == ([2, 3, 4], [0, 2, 3], 2, [2, 1])
    padded = padding.pad_input(tokens, indices, 2, 3)
    assert torch.equal(padded, x * mask[..., None]) and starts.dtype == torch.int32
    assert torch.autograd.grad(padded.sum(), x)[0][..., 0].tolist() == mask.tolist()
    _, _, starts, _, lengths = padding.unpad_input(x, mask, 1 - mask)
    assert (starts.tolist(), lengths.tolist()) == ([0, 3, 6], [2, 1])
    tokens, _, starts, _ = padding.unpad_input_for_concatenated_sequences(x, torch.tensor([[1, 1, 0], [3, 0, 0]]))
    assert (tokens[:, 0].tolist(), starts.tolist()) == ([1, 2, 4, 5, 6], [0, 1, 2, 5])


@pytest.mark.parametrize(("interleaved", "real", "imaginary"), [(False, [0, 1], [2, 3]), (True, [0, 2], [1, 3])])
def test_rotary(interleaved, real, imaginary):
    from torch_tunedops.integrations.stand_ins.rotary import apply_rotary_emb

    x, angles = (noise(*shape, dtype=torch.float32, device="cpu") for shape in [(2, 3, 2, 6), (5, 2)])
    turned = (
        torch.complex(x[..., real], x[..., imaginary]) * (1j * torch.stack([angles[:3], angles[2:]])).exp()[:, :, None]
    )
    wanted, offsets = x.clone(), torch.tensor([0, 2])
    wanted[..., real], wanted[..., imaginary] = turned.real, turned.imag
    tables = (angles.cos(), angles.sin(), interleaved)
    close(apply_rotary_emb(x, *tables, seqlen_offsets=offsets), wanted)
    close(apply_rotary_emb(x[1:], *tables, seqlen_offsets=2), wanted[1:])
    apply_rotary_emb(x.flatten(0, 1), *tables, True, offsets, torch.tensor([0, 3, 6]), 3)
    close(x, wanted)
