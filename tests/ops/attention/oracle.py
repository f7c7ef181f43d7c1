"""Attention calls for tests, their float64 results, and the error that a kernel may make. Uses none of our code."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

pytorch_sdpa = torch._C._nn.scaled_dot_product_attention
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Call(NamedTuple):
    """The fields are in the order that `describe` takes them."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    mask: torch.Tensor | None = None
    causal: bool = False
    scale: float | None = None
    gqa: bool = False

    def through(self, function, dropout_p=0.0):
        return function(*self[:4], dropout_p, self.causal, scale=self.scale, enable_gqa=self.gqa)

    def map(self, change):
        """Apply `change` to the query, the key and the value."""
        return self._replace(q=change(self.q), k=change(self.k), v=change(self.v))


def noise(*shape, dtype=torch.float16, seed=0):
    """The same numbers on every device. Leaves the global generator alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def random_call(q_len=40, kv_len=72, *, lead=(1, 1), dtype=torch.float16, dim=64, v_dim=None, seed=0, **rest):
    shapes = [(q_len, dim), (kv_len, dim), (kv_len, v_dim or dim)]
    return Call(*(noise(*lead, *shape, dtype=dtype, seed=3 * seed + i) for i, shape in enumerate(shapes)), **rest)


def holes(*shape, seed=0):
    """A bool mask that keeps about 70% of the keys."""
    return noise(*shape, dtype=torch.float32, seed=1000 + seed) > -0.5


def as_mask(keep, dtype, dropped=-math.inf):
    if dtype == torch.bool:
        return keep
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, dropped)


def formula(call, rounded=False):
    """With `rounded`, scores are fp32 and the weights and result have the call's dtype, as in any fused kernel.

    In float32 the products' own errors outweigh those roundings, so there every step is in float32.
    """
    in_float32 = rounded and call.q.dtype == torch.float32
    q, k, v = (x if in_float32 else x.double() for x in call[:3])
    if call.gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if call.scale is None else call.scale)
    if call.mask is not None:
        scores = scores.where(call.mask, -math.inf) if call.mask.dtype == torch.bool else scores + call.mask
    if call.causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(), -math.inf)
    if k.shape[-2] == 0:
        return scores @ v
    wide = torch.promote_types(call.q.dtype, torch.float32)
    scores = scores.to(wide).to(q.dtype) if rounded else scores
    top = scores.detach().amax(-1, keepdim=True)
    weights = (scores - top.where(top != -math.inf, 0)).exp()
    total = weights.sum(-1, keepdim=True)
    result = (weights.to(call.q.dtype).to(q.dtype) if rounded else weights) @ v / total.where(total != 0, 1)
    return result.to(call.q.dtype).double() if rounded else result


def assert_right(out, call, floor=0.5, label=""):
    """Allow twice PyTorch's error against float64, or `floor` units in the last place if that is more.

    Half a unit is what rounding the exact result may cost. It decides where PyTorch happens to be exact.
    """
    exact = formula(call).detach()
    assert (out.shape, out.dtype, out.device) == (exact.shape, call.q.dtype, call.q.device), label
    assert torch.equal(out.isnan(), exact.isnan()), f"{label} NaN in the wrong places"
    known = ~exact.isnan()
    if not known.any():
        return

    def errors(result):
        difference = (result.detach().double() - exact)[known]
        return float(difference.norm()), float(difference.abs().max())

    info = torch.finfo(out.dtype)
    unit = info.eps * max(float(exact[known].abs().max()), info.tiny)
    least = floor * info.eps * float(exact[known].norm())
    total, worst = errors(out)
    if total <= least + unit and worst <= unit:
        return  # Within the bound whatever PyTorch does, and cuDNN builds a plan for each new shape.
    baseline = errors(formula(call, rounded=True))
    theirs = _pytorch(call)
    if theirs is not None and theirs.shape == exact.shape and errors(theirs)[0] <= 8 * (baseline[0] + least):
        baseline = errors(theirs)
    # The extra unit is for a result of a few numbers, which PyTorch may happen to round well.
    allowed = max(2 * baseline[0], least) + unit
    assert total <= allowed, f"{label} the L2 error is {total:.3g}, where {allowed:.3g} is allowed"
    allowed = 3 * baseline[1] + unit
    assert worst <= allowed, f"{label} the worst error is {worst:.3g}, where {allowed:.3g} is allowed"


def _pytorch(call):
    """Work on fresh copies, since a misaligned address in one of PyTorch's kernels would end the process."""

    def fresh(x):
        return x.detach().clone(memory_format=torch.contiguous_format)

    call = call.map(fresh)
    if call.mask is not None:
        call = call._replace(mask=fresh(call.mask.expand(*call.mask.shape[:-2], call.q.shape[-2], call.k.shape[-2])))
    try:
        return call.through(pytorch_sdpa)
    except RuntimeError:
        return None


def same_bits(a, b):
    def raw(x):
        return x.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(raw(a), raw(b))
