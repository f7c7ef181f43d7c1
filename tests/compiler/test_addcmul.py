"""Modulation by `addcmul`, and steps that overwrite a temporary."""

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.harness import applied, check, check_gradients, tensors
from tests.compiler.test_scaled_linear import K, Linear, run

BOTH = "layer_norm + scale + shift"


def in_statements(y, scale, shift):
    y.addcmul_(y, scale)
    y.add_(shift)
    return y


FORMS = {
    "norm first": (lambda y, scale, shift: torch.addcmul(shift, y, 1 + scale), BOTH),
    "scale first": (lambda y, scale, shift: shift.addcmul((scale[:, 0] + 1).unsqueeze(1), y), BOTH),
    "added to itself": (lambda y, scale, shift: torch.addcmul(y, y, scale), "layer_norm + scale"),
    "shifted in place": (lambda y, scale, shift: torch.addcmul(y, scale, y).add_(shift), BOTH),
    "statements": (in_statements, BOTH),
    "no one": (lambda y, scale, shift: torch.addcmul(shift, y, scale), "layer_norm"),
    "a value": (lambda y, scale, shift: torch.addcmul(shift, y, 1 + scale, value=2), "layer_norm"),
    "the addend": (lambda y, scale, shift: torch.addcmul(y, shift, 1 + scale), "layer_norm"),
    "squared": (lambda y, scale, shift: torch.addcmul(y, y, y), "layer_norm"),
    "into the shift": (lambda y, scale, shift: shift.addcmul_(y, 1 + scale), "layer_norm"),
}


@pytest.fixture
def args(device):
    return tensors(device, (2, 5, K), (2, 1, K), (2, 5, K), dtype=torch.bfloat16)


def normed(name):
    return lambda x, scale, shift: FORMS[name][0](F.layer_norm(x, (K,)), scale, shift)


@pytest.mark.parametrize("name", FORMS)
def test_after_a_layer_norm(name, args):
    check(normed(name), args, [FORMS[name][1]], dynamic=name == "norm first")


@pytest.mark.parametrize("name", FORMS)
def test_before_an_8_bit_linear(name, args, device):
    layer, covers = Linear(device, K, K), FORMS[name][1]
    decisions, _ = run(lambda *args: layer(normed(name)(*args)), args)
    assert (covers if covers == "layer_norm" else f"{covers} + quantize") in applied(decisions)


@pytest.mark.parametrize("name", ["scale first", "shifted in place"])
def test_gradients(name, args):
    check_gradients(lambda x, scale, shift: normed(name)(x, 2 * scale, shift), [x.float() for x in args], [BOTH])


def test_a_linear_that_is_added_in_place_still_writes_to_the_stream(args):
    def block(x, gate, w):
        return x.addcmul_(F.linear(x, w), gate) * 2

    check(block, (*args[:2], *tensors(args[0].device, (K, K), dtype=torch.bfloat16)), [])


def test_an_earlier_view_of_a_temporary_sees_the_write(args):
    def block(x, scale, shift):
        y = F.layer_norm(x, (K,))
        row = y[0]
        return in_statements(y, scale, shift), row

    check(block, args, ["layer_norm"])


def test_a_write_keeps_the_dtype_of_the_temporary(args):
    check(lambda x, scale, shift: (x * scale).add_(shift.float()), args, [])
