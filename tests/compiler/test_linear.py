"""The chains that follow a linear, and the concatenations before it."""

import pytest
import torch
import torch.nn.functional as F

import torch_tunedops as tt
from tests.compiler.harness import applied, check, declined, rewritten, tensors


def geglu(y, activation=F.gelu):
    value, gate = y.chunk(2, dim=-1)
    return value * activation(gate)


def first_half_activated(y):
    return F.silu(y[..., :8]) * y[..., 8:]


def in_place(y, g, r):
    y = F.relu(y, inplace=True)
    y *= g
    y += r
    return y


def halves_read_twice(y):
    value, gate = y.chunk(2, -1)
    return value * F.gelu(gate), value


EPILOGUES = {
    "gelu": (lambda y, g, r: F.gelu(y), "gelu"),
    "tanh gelu, eval dropout": (lambda y, g, r: F.dropout(F.gelu(y, approximate="tanh"), 0.1, False), "gelu_tanh"),
    "everything": (lambda y, g, r: r + g * F.silu(y), "silu + gate + residual"),
    "methods": (lambda y, g, r: y.relu().mul(g).add(r), "relu + gate + residual"),
    "in place": (in_place, "relu + gate + residual"),
    "addcmul": (lambda y, g, r: torch.addcmul(r, g, y), "gate + residual"),
    "divided by one": (lambda y, g, r: y / 1.0 + r, "residual"),
    "geglu": (lambda y, g, r: geglu(y) + r[..., :8], "gated gelu + residual"),
    "swiglu": (lambda y, g, r: geglu(y, F.silu), "gated silu"),
    "reglu": (lambda y, g, r: geglu(y, F.relu), "gated relu"),
    "first half activated": (lambda y, g, r: first_half_activated(y), "gated silu"),
    "stops at alpha": (lambda y, g, r: torch.add(r, y * g, alpha=2), "gate"),
    "stops at a second reader": (lambda y, g, r: ((z := F.gelu(y)) + r, z), "gelu"),
    "stops at a wider broadcast": (lambda y, g, r: F.gelu(y) * g[None].expand(3, -1, -1, -1), "gelu"),
    "stops at a mask": (lambda y, g, r: F.gelu(y) * (g > 0), "gelu"),
    "stops at a gate after the residual": (lambda y, g, r: (y + r) * g, "residual"),
    "a shape is no reader": (lambda y, g, r: (F.gelu(y), r.type_as(y) + torch.zeros_like(y)), "gelu"),
    "plain": (lambda y, g, r: y, None),
    "squared": (lambda y, g, r: y * y, None),
    "added to itself": (lambda y, g, r: y + y, None),
    "halved": (lambda y, g, r: y / 2 + r, None),
    "subtracted": (lambda y, g, r: r - y, None),
    "through integers": (lambda y, g, r: y.to(torch.int32).float() + r, None),
    "into the residual": (lambda y, g, r: r.add_(y), None),
    "a half is read twice": (lambda y, g, r: halves_read_twice(y), None),
    "halves of rows": (lambda y, g, r: y.chunk(2, 0)[0] * F.gelu(y.chunk(2, 0)[1]), None),
    "neighbours": (lambda y, g, r: y[..., ::2] * F.gelu(y[..., 1::2]), None),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_epilogue(name, device):
    epilogue, covers = EPILOGUES[name]
    args = tensors(device, (2, 5, 16), (16, 16), (16,), (2, 1, 16), (2, 5, 16))
    decisions = check(
        lambda x, w, b, g, r: epilogue(F.linear(x, w, b), g, r), args, [f"linear + {covers}"] * bool(covers)
    )
    assert [decision.rewrite for decision in decisions].count("linear") == 1


def test_a_float32_gate_between_casts_is_fused(device):
    def block(x, w, r, g):
        return (r.float() + F.linear(x, w).float() * g).type_as(r)

    args = *tensors(device, (2, 5, 16), (16, 16), (2, 5, 16), dtype=torch.float16), *tensors(device, (2, 1, 16))
    check(block, args, ["linear + gate + residual"])


def test_a_result_that_stays_in_float32_is_not_rounded(device):
    args = *tensors(device, (5, 16), (16, 16), dtype=torch.float16), *tensors(device, (16,))
    assert "would round it" in declined(check(lambda x, w, g: F.linear(x, w) * g, args, []))


def test_the_layout_of_a_transposed_residual_is_kept(device):
    args = tensors(device, (5, 16), (8, 16), (8, 5))
    check(lambda x, w, r: (r.t() + F.linear(x, w)).t().view(-1), args, ["linear + residual"])


@pytest.mark.parametrize("shape", [(1,), (1, 16), (2, 1)])
def test_a_bias_that_is_broadcast_is_not_halved(shape, device):
    check(lambda x, w, b: first_half_activated(F.linear(x, w, b)), tensors(device, (2, 16), (16, 16), shape), [])


def test_two_linears_of_a_gated_unit_share_the_work(device):
    args = tensors(device, (5, 16), (8, 16), (8, 16))
    check(lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b), args, ["linear + silu + gate"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [4.0, 128.0])
def test_a_linear_of_a_concatenation_rounds_no_partial_sum(size, dtype, device):
    """The first part sums to 4096, or to more than float16 holds."""

    def block(a, b, w, bias, r):
        return r + F.linear(torch.cat([a, b], -1), w, bias)

    values = [((4, 1024), size), ((4, 1024), -size), ((8, 2048), 1.0), ((8,), 0.75), ((4, 8), 1.0)]
    args = [torch.full(shape, value, dtype=dtype, device=device) for shape, value in values]
    check(block, args, ["cat + linear + residual"])


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_concatenation_is_split_and_frees_the_activation_before_it(device, dynamic):
    def block(x, up, down, b, g):
        return x + g * F.linear(torch.cat([x, F.gelu(F.linear(x, up))], dim=2), down, b)

    args = tensors(device, (2, 5, 64), (24, 64), (64, 88), (64,), (2, 1, 64))
    check(block, args, ["linear + gelu", "cat + linear + gate + residual"], dynamic=dynamic)


def test_only_a_concatenation_of_features_is_split(device):
    def block(x, y, w, v):
        return F.gelu(F.linear(torch.cat([x, y.t()], -1), w)), F.linear(torch.cat([x, y.t()]), v)

    check(block, tensors(device, (5, 8), (8, 5), (16, 16), (16, 8)), ["cat + linear + gelu"])


def test_a_concatenation_is_split_under_autocast(device):
    def block(x, y, w, b):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(torch.cat([x, y], -1), w, b)

    check(block, tensors(device, (5, 64), (5, 8), (16, 72), (16,)), ["cat + linear"])


@pytest.mark.parametrize("trained", range(4))
def test_a_concatenation_is_not_split_while_gradients_are_recorded(trained, device):
    args = tensors(device, (5, 64), (5, 8), (16, 72), (5, 16))
    leaf = args[trained].requires_grad_()

    def block(x, y, w, r):
        return r + F.linear(torch.cat([x, y], -1), w)

    compiled, decisions = rewritten(block)
    with tt.settings(tune="off"):
        torch.testing.assert_close(*(torch.autograd.grad(run(*args).square().sum(), leaf) for run in (compiled, block)))
    assert applied(decisions) == ["linear + residual"] and "gradients are recorded" in declined(decisions)


@pytest.mark.parametrize(
    ("join", "rejoined"),
    [
        (lambda x: torch.cat([x[:, :2], x[:, 2:]], 1), True),
        (lambda x: torch.cat([x[..., :3], x[..., 3:]], -1).add_(1), True),
        (lambda x: torch.cat([x[:, 2:], x[:, :2]], 1), False),
        (lambda x: torch.cat([x[:, :2], x[:, 3:]], 1), False),
        (lambda x: torch.cat([x[:, :2], x[:, 2:5]], 1), False),
        (lambda x: torch.cat([x[:, :3], x[:, 3:]], 0), False),
        (lambda x: torch.cat([x[:, :2:2], x[:, 2:]], 1), False),
    ],
)
def test_slices_are_rejoined_only_if_they_make_up_the_whole(join, rejoined, device):
    check(lambda x: join(x) + 1, tensors(device, (2, 6, 4)), ["two slices + cat"] * rejoined)
