"""Rotary embeddings in the forms that models use, and near misses that are no rotations."""

import math

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from diffusers.models.transformers.transformer_ltx2 import apply_split_rotary_emb

from tests.compiler.harness import check, check_gradients, tensors


def rotate_half(x, cos, sin, sign=-1):
    half = x.shape[-1] // 2
    first, second = x[..., :half], x[..., half:]
    return x * cos[:, None] + torch.cat((-second, first) if sign < 0 else (second, -first), dim=-1) * sin[:, None]


def assigned(x, cos, sin, slots=(0, 1), between=lambda out: None):
    first, second = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[:, None, 0::2], sin[:, None, 1::2]
    out = torch.empty_like(x)
    out[..., slots[0] :: 2] = first * cos - second * sin
    between(out)
    out[..., slots[1] :: 2] = first * sin + second * cos
    return out.type_as(x)


def by_halves(x, cos, sin, crossed=False):
    first, second = x.float().chunk(2, -1)
    cos, sin = cos[:, None, :8], sin[:, None, :8]
    other = first * cos + second * sin if crossed else second * cos + first * sin
    return torch.cat([first * cos - second * sin, other], -1).to(x.dtype)


def stacked(x, cos, sin):
    first, second, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None, :8], sin[:, None, :8]
    return torch.stack([cos * first - sin * second, sin * first + cos * second], -1).flatten(-2).type_as(x)


def by_complex(x, cos, sin, conjugate=False):
    table = torch.complex(cos[None, :, :8], sin[None, :, :8])
    return apply_rotary_emb(x, table.conj() if conjugate else table, use_real=False)


def by_wide_complex(x, cos, sin, dtype=torch.float32):
    table = torch.complex(cos[:, None, :8].double(), sin[:, None, :8].double())
    numbers = torch.view_as_complex(x.to(dtype).unflatten(-1, (-1, 2)))
    return torch.view_as_real(numbers * table).flatten(3).type_as(x)


def moved(move, dtype=torch.float32):
    def rotated(x, cos, sin):
        numbers = torch.view_as_complex(x.to(dtype).unflatten(-1, (-1, 2)))
        return move(torch.view_as_real(numbers * torch.complex(cos[:, None, :8], sin[:, None, :8])).flatten(3), x)

    return rotated


def updated(x, cos, sin, signs=(-1, 1), sources=(1, 0), between=lambda y: None):
    halves, cos, sin = x.unflatten(-1, (2, 8)).float(), *(t[:, None, :8].unsqueeze(-2) for t in (cos, sin))
    y = halves * cos
    y[..., :1, :].addcmul_(-sin if signs[0] < 0 else sin, halves[..., sources[0] : sources[0] + 1, :])
    seen = between(y)
    y[..., 1:, :].addcmul_(-sin if signs[1] < 0 else sin, halves[..., sources[1] : sources[1] + 1, :])
    return y.flatten(-2).type_as(x), *[seen] * torch.is_tensor(seen)


def by_split_heads(x, cos, sin):
    tables = (table[None, :, None, :8].expand(2, 5, 3, 8).swapaxes(1, 2) for table in (cos, sin))
    return apply_split_rotary_emb(x.flatten(2), tuple(tables))


def sliced_twice(x, cos, sin):
    first, second, cos, sin = x[..., ::2], x[..., 1::2], cos[:, None], sin[:, None]
    results = first * cos[..., ::2] - second * sin[..., 1::2], first * sin[..., 1::2] + second * cos[..., ::2]
    return torch.stack(results, -1).flatten(-2).type_as(x)


def by_matrices(product, shape=(8, 2, 2)):
    def rotated(x, cos, sin):
        matrices = torch.cat([cos, sin], -1)[:, : math.prod(shape)].unflatten(-1, shape)[:, None]
        return product(matrices, x.float().reshape(*x.shape[:-1], -1, 1, 2)).reshape(x.shape).type_as(x)

    return rotated


def by_columns(m, x):
    return m[..., 0] * x[..., 0] + m[..., 1] * x[..., 1]


def accumulated(m, x, between=lambda out: None):
    out = m[..., 0] * x[..., 0]
    between(out)
    out.addcmul_(m[..., 1], x[..., 1])
    return out


FORMS = {
    "FLUX": lambda x, cos, sin: apply_rotary_emb(x, (cos, sin), sequence_dim=1),
    "Cosmos": lambda x, cos, sin: apply_rotary_emb(x, (cos, sin), sequence_dim=1, use_real_unbind_dim=-2),
    "Llama": lambda x, cos, sin: rotate_half(x, cos, sin).to(x.dtype),
    "Wan": assigned,
    "halves": by_halves,
    "stacked": stacked,
    "complex": by_complex,
    "conjugate": lambda x, cos, sin: by_complex(x, cos, sin, conjugate=True),
    "Lumina 2": by_wide_complex,
    "all in float64": lambda x, cos, sin: by_wide_complex(x, cos, sin, torch.float64),
    "tables in float64": lambda x, cos, sin: assigned(x, cos.double(), sin.double()),
    "SANA-WM": moved(lambda y, x: y.permute(0, 1, 3, 2).type_as(x)),
    "viewed in float64": moved(lambda y, x: y.transpose(1, 2).flatten(2).type_as(x), torch.float64),
    "LTX-2": by_split_heads,
    "updated in place": updated,
    "Helios": sliced_twice,
    "HiDream": by_matrices(by_columns),
    "ComfyUI": by_matrices(accumulated),
    "Kandinsky": by_matrices(lambda m, x: (m * x).sum(dim=-1)),
    "commuted": by_matrices(lambda m, x: torch.addcmul(x[..., 1] * m[..., 1], x[..., 0], m[..., 0])),
}
NEAR_MISSES = {
    "the other half negated": lambda x, cos, sin: rotate_half(x, cos, sin, sign=1),
    "slots swapped": lambda x, cos, sin: assigned(x, cos, sin, slots=(1, 0)),
    "changed between the assignments": lambda x, cos, sin: assigned(x, cos, sin, between=lambda out: out.mul_(2)),
    "tables crossed": lambda x, cos, sin: by_halves(x, cos, sin, crossed=True),
    "one angle for a row": lambda x, cos, sin: rotate_half(x, cos[:, :1], sin[:, :1]),
    "left in float64": lambda x, cos, sin: rotate_half(x, cos.double(), sin.double()),
    "moved and left wide": moved(lambda y, x: y.transpose(1, 2)),
    "moved and cast to another range": moved(lambda y, x: y.transpose(1, 2).bfloat16().type_as(x)),
    "moved and read twice": moved(lambda y, x: ((z := y.transpose(1, 2)).type_as(x), z * 2)),
    "scaled before the cast": moved(lambda y, x: (y.transpose(1, 2) * 2).type_as(x)),
    "updated with the signs swapped": lambda *args: updated(*args, signs=(1, -1)),
    "each half updated from itself": lambda *args: updated(*args, sources=(0, 1)),
    "changed between the updates": lambda *args: updated(*args, between=lambda y: y.mul_(2).dim()),
    "read between the updates": lambda *args: updated(*args, between=torch.clone),
    "the input changed between the updates": lambda x, *tables: updated(
        y := x.float(), *tables, between=lambda _: y.neg_().dim()
    ),
    "columns crossed": by_matrices(lambda m, x: m[..., 0] * x[..., 1] + m[..., 1] * x[..., 0]),
    "one column twice": by_matrices(lambda m, x: m[..., 0] * x[..., 0] + m[..., 0] * x[..., 0]),
    "one matrix for a row": by_matrices(by_columns, (1, 2, 2)),
    "summed over rows": by_matrices(lambda m, x: (m * x).sum(-2)),
    "changed between the columns": by_matrices(lambda m, x: accumulated(m, x, lambda out: out.neg_())),
    "matrices changed between": by_matrices(lambda m, x: accumulated(m, x, lambda out: m.neg_())),
}


@pytest.fixture
def args(device):
    """The tables hold no true cosines and sines, and differ within a pair, so that no mix-up goes unseen."""
    return *tensors(device, (2, 5, 3, 16), dtype=torch.float16), *tensors(device, (5, 16), (5, 16))


@pytest.mark.parametrize("name", FORMS)
def test_rotation(name, args):
    check(FORMS[name], args, ["rope"])


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name, args):
    check(NEAR_MISSES[name], args, [])


@pytest.mark.parametrize("name", ["FLUX", "Wan", "complex", "Lumina 2", "ComfyUI"])
def test_the_norm_before_it_is_absorbed_at_any_size(name, args, device):
    def block(x, cos, sin, w):
        return FORMS[name](F.rms_norm(x, (16,), w, 1e-2), cos, sin)

    args = *args, *tensors(device, (16,), dtype=torch.float16)
    for tensor, dim in zip(args, (1, 0, 0), strict=False):
        torch._dynamo.mark_dynamic(tensor, dim)
    check(block, args, ["rms_norm + rope"], dynamic=None)


@pytest.mark.parametrize("is_on", [False, True])
def test_a_block_that_turns_autocast_off_divides_a_chain_only_if_it_was_on(is_on, args, device):
    def block(x, cos, sin, w):
        x = F.rms_norm(x, (16,), w, 1e-2).half()
        with torch.autocast(device, enabled=False):
            return by_complex(x, cos, sin)

    with torch.autocast(device, torch.float16, enabled=is_on):
        expected = ["rms_norm", "rope"] if is_on else ["rms_norm + rope"]
        check(block, (*args, *tensors(device, (16,), dtype=torch.float16)), expected)


def test_updated_halves_at_any_size_and_with_gradients(args):
    def block(x, cos, sin):
        return apply_split_rotary_emb(x.flatten(2), (cos.swapaxes(1, 2), sin.swapaxes(1, 2)))

    tables = [table[None, :, None, :8].repeat(2, 1, 3, 1) for table in args[1:]]
    check(block, (args[0], *tables), ["rope"], dynamic=True)
    check_gradients(block, (args[0].float(), *tables), ["rope"])


def test_a_norm_that_is_read_elsewhere_stays(args, device):
    def block(x, cos, sin, w):
        x = F.rms_norm(x, (16,), w, 1e-2)
        return FORMS["FLUX"](x, cos, sin), x

    check(block, (*args, *tensors(device, (16,), dtype=torch.float16)), ["rms_norm", "rope"])


@pytest.mark.parametrize("normed", [False, True])
def test_matrices_on_transposed_heads_keep_their_layout(normed, args, device):
    def block(x, matrices, w):
        x = x.transpose(1, 2)
        x = F.rms_norm(x, (16,), w, 1e-2) if normed else x
        return by_columns(matrices, x.float().reshape(*x.shape[:-1], -1, 1, 2)).reshape(x.shape).type_as(x)

    more = *tensors(device, (2, 1, 5, 8, 2, 2)), *tensors(device, (16,), dtype=torch.float16)
    check(block, (args[0], *more), ["rms_norm + rope" if normed else "rope"], dynamic=True)


@pytest.mark.parametrize("name", ["Lumina 2", "ComfyUI"])
def test_gradients_reach_the_tables(name, args, device):
    def block(x, cos, sin, w):
        return FORMS[name](F.rms_norm(x, (16,), w, 1e-2), cos, sin)

    check_gradients(block, (args[0].float(), *args[1:], *tensors(device, (16,))), ["rms_norm + rope"])


@pytest.mark.parametrize(("joined", "expected"), [("... (d r)", ["rms_norm + rope"]), ("... (r d)", ["rms_norm"])])
def test_einops_is_a_reshape_if_it_keeps_the_order(joined, expected, args, device, monkeypatch):
    def rearrange(x, pattern, r=None):
        return x.unflatten(-1, (-1, r)) if r else (x.mT if pattern.endswith("(r d)") else x).flatten(-2)

    def block(x, cos, sin, w):
        x = F.rms_norm(x, (16,), w, 1e-2)
        first, second = rearrange(x, "... (d r) -> ... d r", r=2).unbind(-1)
        swapped = rearrange(torch.stack((-second, first), -1), f"... d r -> {joined}")
        return x * cos[:, None] + swapped * sin[:, None]

    rearrange.__module__ = "einops.einops"  # A stand-in, which Dynamo leaves as one call, as torch 2.11 leaves einops.
    monkeypatch.setattr("torch._dynamo.trace_rules._lazy_module_init", {})  # Or Dynamo would import the real one.
    torch.compiler.allow_in_graph(rearrange)
    check(block, (args[0].float(), *args[1:], *tensors(device, (16,))), expected)
