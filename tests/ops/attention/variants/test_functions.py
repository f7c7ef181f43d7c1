"""The two functions as part of PyTorch: arguments, routes, searches, compilers and transforms."""

import functools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_tunedops as tt
from tests.ops.attention.cross_compile import ARCHES
from tests.ops.attention.variants.oracle import check, formula, noise, ours, packed, qkv, with_gradients
from torch_tunedops.library import registry
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.with_lse import BACKWARD, WITH_LSE
from torch_tunedops.tuning import calls as recorded


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: dict(q=c["q"][0]), RuntimeError, "q must be"),
        (lambda c: dict(k=None), TypeError, "k must be a tensor"),
        (lambda c: dict(v=c["v"].float()), RuntimeError, "dtype of q"),
        (lambda c: dict(v=c["v"][:, 1:]), RuntimeError, "v may differ"),
        (lambda c: dict(k=c["k"][..., :8]), RuntimeError, "head dim of q"),
        (lambda c: dict(q=c["q"][:, :, :1]), RuntimeError, "must divide"),
        (lambda c: dict(q=c["q"][:1]), RuntimeError, "batch size"),
        (lambda c: dict(k=c["k"].to("meta")), RuntimeError, "device of q"),
        (lambda c: dict(dropout_p=1.5), RuntimeError, "dropout_p"),
        (lambda c: dict(softcap=-1.0), RuntimeError, "softcap"),
        (lambda c: dict(window_size=(-2, 0)), RuntimeError, "window_size"),
        (lambda c: dict(window_size=(1.5, 0)), RuntimeError, "window_size"),
        (lambda c: dict(window_size=4), RuntimeError, "window_size"),
        (lambda c: dict(bias=c["q"].new_zeros(5, 5)), RuntimeError, "bias of shape"),
        (lambda c: dict(bias=c["q"].new_zeros(5, 9).bool()), RuntimeError, "bias must be floating"),
        (lambda c: dict(alibi_slopes=c["q"].new_zeros(3)), RuntimeError, "alibi_slopes must have shape"),
        (lambda c: dict(sink=c["q"].new_zeros(2, 2)), RuntimeError, "sink must have shape"),
        (lambda c: dict(num_splits=2), TypeError, "num_splits"),
    ],
)
def test_bad_arguments_are_named(change, error, message, device):
    call = qkv(device, 5, 9)
    with pytest.raises(error, match=message):
        tt.flash_attn_func(**call | change(call))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: dict(cu_seqlens_q=c["cu_seqlens_q"].float()), RuntimeError, "cu_seqlens_q must be torch.int32"),
        (lambda c: dict(cu_seqlens_k=c["cu_seqlens_k"][1:]), RuntimeError, "cu_seqlens_k must have 3 entries"),
        (lambda c: dict(cu_seqlens_q=[0, 2, 5]), TypeError, "cu_seqlens_q must be a tensor"),
        (lambda c: dict(max_seqlen_k=None), TypeError, "max_seqlen_k must be an integer"),
        (lambda c: dict(bias=c["q"]), NotImplementedError, "bias"),
    ],
)
def test_bad_packing_is_named(change, error, message, device):
    call = packed(device, [2, 3], [4, 5])
    with pytest.raises(error, match=message):
        tt.flash_attn_varlen_func(**call | change(call))


@pytest.mark.parametrize(("q_len", "k_len", "causal"), [(20, 20, True), (9, 20, True), (20, 9, True), (9, 20, False)])
def test_the_route_through_sdpas_op_changes_no_result(q_len, k_len, causal, device):
    call = qkv(device, q_len, k_len, heads=(4, 2)) | dict(causal=causal, softmax_scale=0.1)
    with tt.settings(native="never"):
        out = tt.flash_attn_func(**call)
    assert out.is_contiguous()
    torch.testing.assert_close(out, formula(**call)[0], atol=4e-3, rtol=0)


def test_deterministic_gradients_are_ours_and_repeat(device):
    def gradient():
        q = qkv(device, 150, 150, dims=(64, 64))["q"].requires_grad_()
        return torch.autograd.grad(tt.flash_attn_func(q, q, q, deterministic=True).square().sum(), q)[0]

    with tt.settings(native="never"), tt.trace() as calls:
        assert torch.equal(gradient(), gradient())
    assert [x.implementation for x in calls if x.op == "flash_attn_backward"] == 2 * ["portable"]


@pytest.mark.parametrize(("q_len", "k_len", "batch"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_calls(q_len, k_len, batch, device):
    with tt.settings(native="never"):
        found = with_gradients(ours, qkv(device, q_len, k_len, batch=(batch,)) | dict(dropout_p=0.5))
    assert found["out"].shape == (batch, q_len, 2, 32) and found.pop("lse").isneginf().all()
    assert not any(x.any() for x in found.values())


def test_the_slopes_of_no_sequences_have_a_gradient(device):
    call = packed(device, [5], [5])
    call |= {name: call[name][:1] for name in ("cu_seqlens_q", "cu_seqlens_k")}
    slopes = torch.ones(0, 2, device=device, requires_grad=True)
    out, _ = ours(**call, alibi_slopes=slopes)
    assert not out.any() and torch.autograd.grad(out.sum(), slopes)[0].shape == (0, 2)


def test_other_dtypes_take_the_reference_and_every_order_of_derivative(device):
    call = qkv(device, 3, 4, torch.float64, batch=(1,), heads=(2, 1), dims=(3, 2))
    bias = noise(3, 4, dtype=torch.float64, device=device)

    def attend(q, k, v, bias):
        return ours(q=q, k=k, v=v, bias=bias, softcap=2.0, window_size=(1, 1), dropout_p=0.2)

    leaves = [x.requires_grad_() for x in (*call.values(), bias)]
    with tt.trace() as calls:
        assert torch.autograd.gradcheck(attend, leaves, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True)
    assert "float64" in calls[0].reason


def test_the_slopes_get_their_gradient(device):
    call, slopes = qkv(device, 9, 20, torch.float32), torch.tensor([0.1, 0.3], device=device, requires_grad=True)
    found, wanted = (
        torch.autograd.grad(f(**call, alibi_slopes=slopes)[0].square().sum(), slopes) for f in (ours, formula)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_per_sample_gradients(device):
    q = qkv(device, 9, 9, torch.float32)["q"][:, None]

    def loss(function, q):
        return function(q=q, k=q, v=q, softcap=2.0)[0].square().sum()

    found = torch.vmap(torch.func.grad(functools.partial(loss, ours)))(q)
    wanted = torch.stack([torch.func.grad(functools.partial(loss, formula))(x) for x in q])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_autocast(device):
    call = qkv(device, 9, 20, torch.float32)
    with torch.autocast(device, torch.float16), tt.settings(native="never"):
        out, lse = ours(**call)
    assert torch.equal(out, ours(**{name: x.half() for name, x in call.items()})[0]) and lse.dtype == torch.float32


@pytest.mark.parametrize("is_packed", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_compiled_graph_serves_every_length(is_packed, device):
    function = tt.flash_attn_varlen_func if is_packed else tt.flash_attn_func
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(
        functools.partial(function, return_lse=True), backend=backend, fullgraph=True, dynamic=True
    )
    for a, b in [(9, 21), (70, 35)]:
        call = packed(device, [a, 5], [b, 6]) if is_packed else qkv(device, a, b)
        call |= dict(max_seqlen_q=call["cu_seqlens_q"].diff().max()) if is_packed else dict(window_size=(a + 2, -1))
        check(
            call | dict(causal=True, softcap=3.0, sink=noise(2, dtype=torch.float32, device=device)), function=compiled
        )


def test_compiled_dropout_has_one_mask_for_both_passes(device):
    torch.compiler.reset()
    compiled = torch.compile(
        functools.partial(tt.flash_attn_func, return_lse=True), backend="aot_eager", fullgraph=True
    )

    def seeded(**call):
        torch.manual_seed(11)
        return compiled(**call)

    check(qkv(device, 20, 30) | dict(dropout_p=0.3), function=seeded)


@pytest.mark.parametrize(
    ("arch", "change", "fused"),
    [
        ("sm90", lambda q: {}, True),
        ("sm90", lambda q: dict(key=q[:1].expand(q.shape)), False),
        ("sm80", lambda q: dict(value=q[..., :32]), False),
        ("sm80", lambda q: dict(query=q[:, :, :9], bottom_right=False, right=0), False),
        ("gfx942", lambda q: {}, False),
    ],
)
def test_pytorch_is_a_default_only_where_it_has_a_fused_kernel(arch, change, fused):
    q = torch.empty(2, 4, 512, 64, dtype=torch.float16, device="meta")
    described = WITH_LSE.task_on(ARCHES[arch], q.device, *AttentionArgs(q, q, q)._replace(**change(q)))
    assert described.defaults()[0].is_native == fused == (described.key()["native"] == "any")


def test_a_batch_of_gradients_of_the_log_sum_exp(device):
    call = {name: x.requires_grad_() for name, x in qkv(device, 5, 9, torch.float32).items()}
    grads = noise(3, 2, 2, 5, dtype=torch.float32, device=device)
    found, wanted = (
        torch.autograd.grad(f(**call)[1], call["q"], grads, is_grads_batched=True) for f in (ours, formula)
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_opcheck(device):
    q, k, v = (x.transpose(1, 2).requires_grad_() for x in qkv(device, 9, 20, heads=(4, 2)).values())
    torch.library.opcheck(
        WITH_LSE.opaque, tuple(AttentionArgs(q, k, v, left=5, right=0)), test_utils=("test_schema", "test_faketensor")
    )
    out, lse = (x.detach() for x in WITH_LSE.opaque(*AttentionArgs(q, k, v)))
    call = AttentionArgs(q.detach(), k.detach(), v.detach(), lse.new_zeros(9, 20))
    torch.library.opcheck(
        BACKWARD.opaque, (out, lse, out, lse, True, *call), test_utils=("test_schema", "test_faketensor")
    )


def test_flops(device):
    with FlopCounterMode(display=False) as counter:
        with_gradients(ours, qkv(device, 9, 20, dims=(32, 16)))
    assert counter.get_total_flops() == 2 * (2 * 2 * 9 * 20) * ((32 + 16) + (3 * 32 + 2 * 16))


@pytest.mark.parametrize("is_packed", [False, True])
def test_each_pass_is_searched_and_cached_by_itself_and_can_be_tuned_offline(is_packed, device, tmp_path):
    call = (
        packed(device, [9, 70], [33, 20])
        if is_packed
        else qkv(device, 70, 40) | dict(bias=noise(70, 40, dtype=torch.float16, device=device))
    )
    call |= dict(dropout_p=0.1, window_size=(30, 5), softcap=9.0)

    def sources(**settings):
        WITH_LSE.dispatcher.forget()
        BACKWARD.dispatcher.forget()
        with tt.settings(cache_dir=tmp_path, **settings), tt.trace() as calls:
            check(call)
        return [x.source for x in calls]

    assert sources(misses_file=tmp_path / "misses.json") == ["default", "default"]
    assert sources(tune="quick") == ["search", "search"]
    assert sources() == ["cache", "cache"]
    with tt.settings(cache_dir=tmp_path, tune="quick"):
        for miss in recorded.load(tmp_path / "misses.json"):
            tuned = registry.op_for(miss).dispatcher.tune(registry.task_for(miss, torch.device(device)))
            assert tuned.entry and not tuned.searched and not tuned.rejected
