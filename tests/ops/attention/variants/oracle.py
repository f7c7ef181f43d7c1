"""The contract of `flash_attn_func`, one sequence at a time, as plainly as it can be written."""

import itertools
import math
from functools import partial

import torch

import torch_tunedops as tt
from torch_tunedops.ops.attention.problem import dropout_threshold
from torch_tunedops.ops.attention.reference import _random_words

SEED = 11


def noise(*shape, dtype, device, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def qkv(device, q_len, k_len, dtype=torch.float16, batch=(2,), heads=(2, 2), dims=(32, 32)):
    shapes = [(q_len, heads[0], dims[0]), (k_len, heads[1], dims[0]), (k_len, heads[1], dims[1])]
    return {
        name: noise(*batch, *shape, dtype=dtype, device=device, seed=seed)
        for seed, (name, shape) in enumerate(zip("qkv", shapes, strict=True))
    }


def packed(device, q_lens, k_lens, **others):
    def starts(lengths):
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)

    limits = dict(max_seqlen_q=max(q_lens), max_seqlen_k=max(k_lens))
    tensors = qkv(device, sum(q_lens), sum(k_lens), batch=(), **others)
    return tensors | dict(cu_seqlens_q=starts(q_lens), cu_seqlens_k=starts(k_lens)) | limits


def stored_at_random(call, random, stores):
    """Give the query, key and value each one of `layouts`' ways to store it."""
    for name in "qkv":
        x = call[name]
        batched = x if x.dim() == 4 else x[None]
        stored = random.choice(list(stores.values()))(batched.transpose(1, 2)).transpose(1, 2)
        call = call | {name: stored if x.dim() == 4 else stored[0]}
    return call


def ours(**call):
    torch.manual_seed(SEED)
    return (tt.flash_attn_varlen_func if "cu_seqlens_q" in call else tt.flash_attn_func)(**call, return_lse=True)


def _sequence(
    number,
    q,
    k,
    v,
    bias,
    slopes,
    sink,
    seed,
    dropout_p=0.0,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
    softcap=0.0,
):
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(k), 0) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
    heads, rows, keys = (torch.arange(size, device=q.device) for size in scores.shape)
    ahead = keys - (rows[:, None] + len(keys) - len(rows))
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * ahead.abs()).to(scores.dtype)
    if bias is not None:
        scores = scores + bias.to(scores.dtype)
    left, right = (math.inf if side < 0 else side for side in window_size)
    scores = scores.masked_fill((ahead < -left) | (ahead > (0 if causal else right)), -math.inf)
    extra = scores.new_full((len(heads),), -math.inf) if sink is None else sink.to(scores.dtype)
    scores = torch.cat([scores, extra[:, None, None].expand(-1, len(rows), 1)], -1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1)[..., :-1].masked_fill(empty, 0)
    if dropout_p:
        words = _random_words(seed, heads.new_tensor(number), heads[:, None, None], rows[:, None], keys)
        weights = weights * (words >= dropout_threshold(dropout_p)) / (1 - dropout_p)
    return (weights @ v).transpose(0, 1), scores.logsumexp(-1).masked_fill(empty[..., 0], -math.inf)


def formula(
    q,
    k,
    v,
    cu_seqlens_q=None,
    cu_seqlens_k=None,
    max_seqlen_q=0,
    max_seqlen_k=0,
    bias=None,
    alibi_slopes=None,
    sink=None,
    **rest,
):
    """Every step is in the dtype of `q`."""
    torch.manual_seed(SEED)
    seed = torch.randint(2**62, (1,), device=q.device)
    if cu_seqlens_q is not None:
        q, k, v = (
            x.tensor_split(cu.tolist()[1:-1]) for x, cu in [(q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k)]
        )
    results = []
    for i in range(len(q)):
        own_bias = None if bias is None else bias.expand(len(q), q.shape[2], q.shape[1], k.shape[1])[i]
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(q), -1)[i]
        results.append(_sequence(i, q[i], k[i], v[i], own_bias, slopes, sink, seed, **rest))
    outs, lses = zip(*results, strict=True)
    return (torch.stack(outs), torch.stack(lses)) if cu_seqlens_q is None else (torch.cat(outs), torch.cat(lses, -1))


def with_gradients(function, call, dtype=None, through_lse=True):
    """Return the output, the log-sum-exp and every gradient, for a loss that uses both results or only the first."""
    leaves = {name: call[name].detach() for name in ("q", "k", "v", "bias", "sink") if call.get(name) is not None}
    leaves = {name: x.to(dtype or x.dtype).requires_grad_() for name, x in leaves.items()}
    out, lse = function(**call | leaves)
    grads = [noise(*x.shape, dtype=call["q"].dtype, device=x.device, seed=7).to(x.dtype) for x in (out, lse)]
    found = torch.autograd.grad([out, lse][: 1 + through_lse], list(leaves.values()), grads[: 1 + through_lse])
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves, found, strict=True))}


def check(call, native="never", kernels=None, function=ours, through_lse=True, **constants):
    """Hold each result to twice the error of PyTorch's ops in the same dtype, and prove which kernels ran.

    `constants` are further arguments, which get no gradient.
    """
    function, expected = partial(function, **constants), partial(formula, **constants)
    with tt.settings(native=native), tt.trace() as calls:
        found = with_gradients(function, call, through_lse=through_lse)
    assert [x.op for x in calls] == ["flash_attn", "flash_attn_backward"]
    assert all((x.implementation == "native") == (native == "always") for x in calls)
    assert kernels in (None, [x.implementation for x in calls])
    exact, plain = (with_gradients(expected, call, dtype, through_lse) for dtype in (torch.float64, None))
    assert torch.equal(found["lse"].isneginf(), exact["lse"].isneginf())
    eps = torch.finfo(call["q"].dtype).eps
    for name in exact:
        got, wanted, theirs = (x[name].double().nan_to_num(math.nan, math.inf, 0) for x in (found, exact, plain))
        assert got.shape == wanted.shape
        # The floor is for gradients that cancel exactly, as over one key, and for a few numbers that round well.
        floor = eps * max(1.0, float(wanted.abs().max()) if wanted.numel() else 0) * max(4, wanted.numel() ** 0.5 / 8)
        assert (got - wanted).norm() <= 2 * (theirs - wanted).norm() + floor, name
    return found
