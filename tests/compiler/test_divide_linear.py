"""A projection that is cut into parts, of which one is activated."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.harness import applied, check, check_gradients, declined, tensors
from tests.compiler.test_scaled_linear import K, Linear, run

DIVIDED = "linear + 2 parts"


def swiglu(y):
    half = y.shape[-1] // 2
    return F.silu(y[..., :half]) * y[..., half:]


def single_stream(y):
    """As FLUX.2 writes it, with a product in the place of attention."""
    rest, hidden = torch.split(y, [y.shape[-1] // 3, 2 * y.shape[-1] // 3], dim=-1)
    query, key = (x.unflatten(-1, (2, -1)).transpose(1, 2) for x in rest.chunk(2, -1))
    return (query * key).transpose(1, 2).flatten(2), swiglu(hidden)


def in_thirds(y):
    rest, gate, value = y.chunk(3, -1)
    return rest * 2, F.silu(gate) * value


def cut(read):
    def block(y):
        rest, hidden = y.split([K, 2 * K], -1)
        return read(rest), F.gelu(hidden)

    return block


@pytest.fixture
def args(device):
    return tensors(device, (2, 5, K), (3 * K, K), (3 * K,), dtype=torch.float16)


def projected(steps):
    return lambda x, w, b: steps(F.linear(x, w, b))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (single_stream, [DIVIDED, "linear + gated silu"]),
        (lambda y: (y[..., :K].sin(), F.gelu(y[:, :, K:])), [DIVIDED, "linear + gelu"]),
        (in_thirds, ["linear + 3 parts", "linear + silu + gate"]),
        (lambda y: (y[:, :2].sin(), F.gelu(y[:, 2:])), []),
        (lambda y: (y.sin(), F.gelu(y[..., K:])), []),
        (lambda y: [x.sin() for x in y.chunk(3, -1)], []),
    ],
    ids=["FLUX.2", "slices", "thirds", "rows", "read whole", "no activation"],
)
def test_forms(steps, expected, args):
    check(projected(steps), args, expected)


def test_with_dynamic_shapes(args):
    x, w, b = args[0], *(torch.nn.Parameter(x, requires_grad=False) for x in args[1:])
    check(lambda x: single_stream(F.linear(x, w, b)), [x], [DIVIDED, "linear + gated silu"], dynamic=True)


@pytest.mark.parametrize(
    ("read", "reason"),
    [
        (lambda x: x[0], "returned or changed"),
        (lambda x: x.mul_(2).sin(), "returned or changed"),
        (lambda x: x.contiguous(), "share other memory"),
        (lambda x: x.as_strided((4, 4), (K, 1), 2 * K).sin(), "strides of a part are read"),
    ],
    ids=["returned", "written", "copied", "as_strided"],
)
def test_parts_that_could_be_told_from_views_stay(read, reason, args):
    assert reason in declined(check(projected(cut(read)), args, []))


def test_an_input_that_changes_before_the_cut_is_not_read_again(args):
    def block(x, w, b):
        y = F.linear(x, w, b)
        x.mul_(2)
        return single_stream(y)

    assert "changed in place" in declined(check(block, args, []))


def test_a_projection_with_gradients_stays_whole(args):
    def block(x, w, b):
        return torch.cat(single_stream(F.linear(F.layer_norm(x, (K,)), w, b)), -1)

    check_gradients(block, [x.float() for x in args], ["layer_norm"])


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_the_8_bit_parts_share_one_rounding_in_the_norm(precision, args, device):
    layer = Linear(device, K, 3 * K, precision)
    decisions, ran = run(lambda x: torch.cat(single_stream(layer(F.layer_norm(x, (K,)))), -1), [args[0].bfloat16()])
    assert {DIVIDED, "quantize + linear + gated silu"} < set(applied(decisions))
    assert ran == {"quantize": 1, "scaled_linear": 3}
