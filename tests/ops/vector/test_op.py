"""The ops as PyTorch sees them: registration, layouts, autocast, errors, fallbacks and higher derivatives."""

import itertools

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_tunedops as tt
from tests.ops.vector.oracle import BF16, FP16, FP32, Call, assert_accurate, channels_last, gradients, randn, typical
from tests.ops.vector.test_conformance import CALLS

tuned = torch.ops.tuned


def test_opcheck(op):
    call = typical(op, FP32, batch=1).leaves()
    checks = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")
    with tt.settings(native="always"):  # What is checked here is the same for any kernel, and this one is quick.
        results = torch.library.opcheck(getattr(tuned, op).default, call.args, call.kwargs, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", CALLS)
def test_the_fake_result_is_laid_out_as_the_real_one(name):
    call = CALLS[name]()
    with tt.settings(native="always"):
        real = call.ours()
    assert_accurate(real, call.pytorch(), call.exact())
    with FakeTensorMode() as mode:
        fake = call.map(mode.from_tensor).ours()
    assert (fake.shape, fake.stride(), fake.dtype, fake.device) == (real.shape, real.stride(), real.dtype, real.device)


def test_add_is_laid_out_as_pytorchs():
    def stored(shape, order):
        return torch.empty_permuted(shape, order, device="meta")

    orders = list(itertools.permutations(range(3)))
    for a, b, ours, theirs in itertools.product([(2, 3, 4), (2, 1, 4)], [(2, 3, 4), (1, 3, 4)], orders, orders):
        expected = torch.add(torch.empty_permuted(a, ours), torch.empty_permuted(b, theirs))
        assert tuned.add(stored(a, ours), stored(b, theirs)).stride() == expected.stride(), (a, b, ours, theirs)


@pytest.mark.parametrize("shape", [(1, 4, 5), (2, 4, 3, 5), (1, 4, 1, 5), (1, 4, 2, 3, 5)])
def test_group_norm_keeps_the_memory_format(shape):
    x = torch.empty(shape, device="meta")
    assert tuned.group_norm(x, 2).is_contiguous()
    assert tuned.group_norm(channels_last(x), 2).movedim(1, -1).is_contiguous()


@pytest.mark.parametrize("wide", ["none", "first", "others"])
def test_autocast_gives_the_dtype_of_pytorchs_expression(op, wide, device):
    call = typical(op, batch=1)
    first, *others = call.tensors
    others = [x.float() if wide == "others" else x for x in others]
    call = call.with_tensors([first.float() if wide == "first" else first, *others])
    x = call.args[0]
    with torch.autocast(device, BF16):
        ours = call.ours()
        if op in ("rms_norm", "rope"):
            expected = torch.nn.functional.rms_norm(x, x.shape[-1:]).dtype
        elif op == "group_norm":
            expected = torch.nn.functional.group_norm(x, 4).dtype
        else:
            expected = call.expression().dtype
    assert ours.dtype == expected
    assert_accurate(ours, call.with_tensors([x.to(expected), *others]).pytorch(), call.exact())


def meta(*shape, dtype=FP16):
    return torch.empty(shape, dtype=dtype, device="meta")


X = torch.zeros(2, 4, 8)
ERRORS = [
    (Call("add", X, X[:, :3]), "other of shape"),
    (Call("add", X, meta(8)), "other must be on the device of input"),
    (Call("add", X, X, alpha=True), "alpha"),
    (Call("gated_residual", X, X, X[..., :3]), "gate of shape"),
    (Call("gated_residual", X.long(), X, X), "residual must have a floating-point dtype"),
    (Call("gated_activation", X, X, "swish"), "activation must be one of"),
    (Call("gated_activation", X, X[:, :3], "silu"), "gate of shape"),
    (Call("rms_norm", X[0, 0, 0]), "input must have 1 or more dims"),
    (Call("rms_norm", X, X[0]), r"weight must have shape \(8,\)"),
    (Call("layer_norm", X, None, X[0, 0, :4]), "bias must have shape"),
    (Call("layer_norm", X, scale=X[:, 0]), "scale of shape"),
    (Call("layer_norm", X, shift=X[None]), "shift of shape"),
    (Call("layer_norm", X, X[0, 0].int()), "weight must have a floating-point dtype"),
    (Call("rope", X[..., :7], X, X), "last dim of input must be even"),
    (Call("rope", X, X[..., :2], X[..., :2]), "last dim of cos"),
    (Call("rope", X, X, X[..., :4]), "last dim of sin"),
    (Call("rope", X, X, X[:, :3]), "sin of shape"),
    (Call("rope", X, X, X, norm_weight=X[0, 0, :4]), "norm_weight must have shape"),
    (Call("group_norm", X, 3), "num_groups"),
    (Call("group_norm", X, 0), "num_groups"),
    (Call("group_norm", X[0, 0], 2), "input must have 2 or more dims"),
    (Call("group_norm", X, 2, X[0, 0]), r"weight must have shape \(4,\)"),
    (Call("group_norm", X, 2, activation="geglu"), "activation must be one of"),
]


@pytest.mark.parametrize(("call", "message"), ERRORS, ids=[f"{call.op}-{message}" for call, message in ERRORS])
@pytest.mark.parametrize("training", [False, True])
def test_errors_name_the_argument(call, message, training):
    call = call.map(lambda x: x.detach().requires_grad_(training and x.is_floating_point()))
    with pytest.raises(RuntimeError, match=message):
        call.ours()


UNCOVERED = {
    "float64": lambda: typical("layer_norm", torch.float64),
    "int64": lambda: Call("add", randn(4).long(), randn(4).long(), alpha=2),
    "complex": lambda: Call("add", *randn(2, 4, dtype=torch.complex64), alpha=1j),
    "three dims": lambda: Call("gated_residual", randn(2, 2, 2, 2, 8), randn(2, 1, 2, 1, 8), randn(8)),
    "viewed as one": lambda: Call("group_norm", randn(1, 4, 6, 6)[..., :5], 2),
    "8192": lambda: Call("rope", *randn(3, 8200)),
}


@pytest.mark.parametrize("reason", UNCOVERED)
def test_what_the_kernels_do_not_cover_goes_to_pytorch_with_a_reason(reason):
    call = UNCOVERED[reason]()
    with tt.trace() as calls:
        torch.testing.assert_close(call.ours(), call.pytorch())
    assert [(record.source, reason in record.reason) for record in calls] == [("fallback", True)]


def test_second_derivatives(op):
    def penalty_gradients(call, run):
        call = call.leaves()
        first = torch.autograd.grad(run(call).square().sum(), call.tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), call.tensors)

    call = typical(op, FP32, batch=1)
    exact = penalty_gradients(call.map(torch.Tensor.double), Call.expression)
    for results in zip(penalty_gradients(call, Call.ours), penalty_gradients(call, Call.pytorch), exact, strict=True):
        assert_accurate(*results)


def test_forward_mode_and_vmap(op):
    call = typical(op, FP32)
    x, *others = call.tensors

    def ours(x):
        return call.with_tensors([x, *others]).ours()

    def theirs(x):
        return call.with_tensors([x, *others]).pytorch()

    stacked = torch.stack([x, x.flip(0)])
    torch.testing.assert_close(torch.vmap(ours)(stacked), torch.vmap(theirs)(stacked))
    torch.testing.assert_close(*(torch.func.jvp(f, (x,), (stacked[1],)) for f in (ours, theirs)))


def test_a_batch_of_gradients(op):
    call = typical(op, FP32, batch=1).leaves()
    grads = randn(2, *call.args[0].shape, dtype=FP32)
    found = torch.autograd.grad(call.ours(), call.tensors, grads, is_grads_batched=True)
    torch.testing.assert_close([x[1] for x in found], list(gradients(call, Call.pytorch, grads[1])))


def test_an_output_of_pytorchs_kernel_may_be_changed_in_place(op):
    call = typical(op, FP32, batch=1, length=1).leaves()
    with tt.settings(native="always"):
        ours = torch.autograd.grad(call.ours().mul_(2).sum(), call.tensors)
    torch.testing.assert_close(ours, torch.autograd.grad(2 * call.pytorch().sum(), call.tensors), atol=1e-4, rtol=1e-4)


def test_the_residual_may_be_changed_after_the_call():
    residual, input, gate = typical("gated_residual", FP32).leaves([1]).args
    out = tuned.gated_residual(residual, input, gate)
    residual.add_(1)
    assert torch.equal(torch.autograd.grad(out.sum(), input)[0], gate.expand_as(input))
