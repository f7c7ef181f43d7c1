"""Gradients, against float64 and beside PyTorch's own."""

import pytest
import torch

import torch_tunedops as tt
from tests.ops.attention.oracle import noise
from tests.ops.matmul.oracle import FUNCTIONS, Linear, Matmul, assert_close, fresh, linear, mapped, matmul

pytestmark = pytest.mark.usefixtures("ours_only")
FP32 = torch.float32


def leaves(call, only=None):
    wanted = [name for name, x in call._asdict().items() if isinstance(x, torch.Tensor) and name in (only or [name])]
    return call._replace(**{name: getattr(call, name).detach().requires_grad_() for name in wanted})


def gradients(call, run, order=1):
    inputs = [x for x in call if isinstance(x, torch.Tensor) and x.requires_grad]
    out = run(call)
    upstream = noise(*out.shape or (1,), dtype=torch.bfloat16, seed=9).to(out.dtype).reshape(out.shape)
    found = torch.autograd.grad(out, inputs, upstream, create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(sum(x.square().sum() for x in found), inputs, materialize_grads=True)
    return [out, *found]


def check(call, only=None, order=1, run=None):
    """Return the ops that ran."""
    with tt.trace() as calls:
        ours = gradients(leaves(call, only), run or type(call).ours, order)
    assert calls and all(record.implementation != "native" for record in calls)
    theirs = gradients(leaves(mapped(call, fresh), only), type(call).theirs, order)
    exact = gradients(leaves(mapped(call, torch.Tensor.double), only), type(call).theirs, order)
    for number, results in enumerate(zip(ours, exact, theirs, strict=True)):
        assert_close(results[0], results[1].detach(), results[2], f"result {number}:", eps=None if order == 1 else 1e-5)
    return [record.op for record in calls]


@pytest.mark.parametrize("activation", FUNCTIONS)
def test_each_activation(activation):
    ops = check(linear((2, 24), 40, 32, activation))
    assert ops == ["linear", *["linear_backward"] * (activation is not None), "matmul", "matmul"]


@pytest.mark.parametrize(
    "terms",
    [
        dict(gate=(2, 1), residual=(2, 24)),
        dict(gate=(2, 24, FP32), residual=(24,), activation="geglu"),
        dict(gate=(), residual=(2, 24, FP32), activation="silu"),
    ],
    ids=str,
)
def test_gates_and_residuals(terms):
    check(linear((2, 24), 40, 32, **terms))


@pytest.mark.parametrize(
    ("only", "expected"),
    [
        ("input", ["linear", "linear_backward", "matmul"]),
        ("weight", ["linear", "linear_backward", "matmul"]),
        ("bias", ["linear", "linear_backward"]),
        ("gate", ["linear", "linear_backward"]),
        ("residual", ["linear"]),
    ],
)
def test_only_what_is_needed_is_computed(only, expected):
    assert check(linear((2, 24), 40, 32, "geglu", gate=(2, 24, FP32), residual=(24,)), [only]) == expected


def test_a_frozen_gate():
    assert check(linear((2, 24), 40, 32, gate=(2, 1), residual=(2, 24)), ["input"]) == ["linear", "matmul"]


def test_a_frozen_weight_keeps_neither_the_input_nor_the_residual():
    call, kept = leaves(linear((2, 24), 40, 32, "gelu", residual=(2, 24)), ["input", "residual"]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(tuple(x.shape)) or x, lambda x: x):
        call.ours()
    assert kept == [(40, 32), (2, 24, 40)]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((24, 16), (16, 8)),
        ((2, 24, 16), (16, 8)),
        ((24, 16), (2, 16, 8)),
        ((2, 1, 24, 16), (3, 16, 8)),
        ((16,), (2, 16, 8)),
        ((2, 24, 16), (16,)),
        ((16,), (16,)),
    ],
    ids=str,
)
def test_matmul(a, b):
    assert check(matmul(a, b)) == ["matmul"] * 3


def test_a_gradient_is_laid_out_like_its_parameter():
    call = matmul((24, 16), (8, 16))
    call = leaves(Matmul(call.a, call.b.t()))
    assert [x.stride() for x in gradients(call, Matmul.ours)[1:]] == [x.stride() for x in call]


def test_second_derivatives():
    check(linear((2, 8), 16, 16, "swiglu", dtype=FP32, gate=(2, 1), residual=(2, 8)), order=2)
    check(matmul((2, 8, 16), (16, 16), FP32), order=2)


def test_the_output_and_the_residual_may_be_changed_in_place():
    def run(call):
        residual = call.residual.clone()
        out = call._replace(residual=residual).ours()
        residual.zero_()
        return out.mul_(1)

    check(linear((2, 24), 40, 32, gate=(2, 1), residual=(2, 24)), run=run)


@pytest.mark.parametrize(
    "call", [lambda: linear((2, 5), 8, 8), lambda: linear((), 8, 8, "gelu"), lambda: matmul((8,), (2, 8, 8))]
)
def test_so_may_an_output_that_pytorchs_kernel_gave(call):
    call = leaves(call())
    with tt.settings(native="always"):
        ours = gradients(call, lambda c: c.ours().relu_())
    torch.testing.assert_close(ours, gradients(call, lambda c: c.theirs().relu()))


def test_compiled_with_a_size_that_depends_on_the_data():
    def run(x, w):
        return torch.ops.tuned.matmul(x[x[:, 0] > 0], w.t())

    torch.compiler.reset()
    call = leaves(matmul((24, 16), (8, 16)))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = gradients(call, lambda c: torch.compile(run, backend="aot_eager", fullgraph=True)(*c))
    torch.testing.assert_close(compiled, gradients(call, lambda c: run(*c)))


def test_under_checkpointing():
    check(
        linear((2, 24), 40, 32, "geglu"), run=lambda c: torch.utils.checkpoint.checkpoint(c.ours, use_reentrant=False)
    )


def test_compiled_with_dynamic_shapes():
    torch.compiler.reset()
    compiled = torch.compile(lambda *args: Linear(*args).ours(), backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (24, 56):
        with torch.compiler.set_stance("default" if tokens == 24 else "fail_on_recompile"):
            call = linear((2, tokens), 40, 32, "geglu", gate=(2, tokens, FP32), residual=(tokens,))
            assert check(call, run=lambda c: compiled(*c)) == ["linear", "linear_backward", "matmul", "matmul"]
