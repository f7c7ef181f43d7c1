"""Each op written out from its formula, and the checks that hold our kernels to it."""

import contextlib
import math

import torch
import torch.nn.functional as F

import torch_tunedops as tt
from torch_tunedops.library import registry

_NAMES = [op.name for op in registry.OPS if type(op).__module__.startswith("torch_tunedops.ops.vector.")]
OPERATIONS = {name: next(op for op in registry.OPS if op.name == name) for name in _NAMES}

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def _norm(function, x, *parameters):
    """PyTorch's kernels want one dtype, and a model with fp32 parameters casts its activations up for them."""
    if any(p is not None and p.dtype != x.dtype for p in parameters):
        return function(*(t if t is None else t.float() for t in (x, *parameters)))
    return function(x, *parameters)


def _rms_norm(x, weight=None, eps=1e-6):
    return _norm(lambda x, w: F.rms_norm(x, x.shape[-1:], w, eps), x, weight)


def _layer_norm(x, weight=None, bias=None, eps=1e-5, *, scale=None, shift=None):
    x = _norm(lambda x, w, b: F.layer_norm(x, x.shape[-1:], w, b, eps), x, weight, bias)
    x = x if scale is None else x * (1 + scale)
    return x if shift is None else x + shift


def _rope(x, cos, sin, *, interleaved=True, norm_weight=None, eps=1e-6):
    x = x if norm_weight is None else _rms_norm(x, norm_weight, eps)
    half = x.shape[-1] // 2
    index = torch.arange(2 * half, device=x.device)
    pair, partner = (index // 2, index ^ 1) if interleaved else (index % half, (index + half) % (2 * half))
    if cos.shape[-1] == half:
        cos, sin = cos[..., pair], sin[..., pair]
    return x * cos + torch.where(partner > index, -x[..., partner], x[..., partner]) * sin


def _group_norm(x, groups, weight=None, bias=None, eps=1e-5, *, activation=None):
    if weight is None and bias is not None:  # PyTorch's backward cannot do without a weight.
        weight = torch.ones_like(bias)
    normed = _norm(lambda x, w, b: torch.group_norm(x.contiguous(), groups, w, b, eps), x, weight, bias)
    return ACTIVATIONS[activation](normed)


EXPRESSIONS = {
    "add": torch.add,
    "gated_residual": lambda residual, x, gate: residual + gate * x,
    "gated_activation": lambda value, gate, activation: value * ACTIVATIONS[activation](gate),
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "rope": _rope,
    "group_norm": _group_norm,
}


def randn(*shape, dtype=BF16, mean=0.0):
    return (torch.randn(shape, device=DEVICE) + mean).to(dtype)


def among_nan(x, offset=0, gap=8):
    """Copy `x` into a buffer of NaN, `offset` elements in and with `gap` more after each row."""
    shape = (*x.shape[:-1], x.shape[-1] + gap)
    buffer = torch.full((math.prod(shape) + offset,), math.nan, dtype=x.dtype, device=x.device)
    return buffer[offset:].view(shape)[..., : x.shape[-1]].copy_(x)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class Call:
    def __init__(self, op, *args, **kwargs):
        self.op, self.args, self.kwargs = op, args, kwargs

    @property
    def tensors(self):
        return [x for x in (*self.args, *self.kwargs.values()) if torch.is_tensor(x)]

    def map(self, function):
        def apply(x):
            return function(x) if torch.is_tensor(x) else x

        return Call(self.op, *map(apply, self.args), **{name: apply(x) for name, x in self.kwargs.items()})

    def with_tensors(self, tensors):
        remaining = iter(tensors)
        return self.map(lambda _: next(remaining))

    def leaves(self, needed=None):
        """Let the tensors with these numbers, or else all, require gradients."""
        numbered = enumerate(self.tensors)
        return self.with_tensors(x.detach().requires_grad_(needed is None or i in needed) for i, x in numbered)

    def ours(self):
        return getattr(torch.ops.tuned, self.op)(*self.args, **self.kwargs)

    def expression(self):
        return EXPRESSIONS[self.op](*self.args, **self.kwargs)

    def pytorch(self):
        result = self.expression()
        return result if self.op == "add" else result.to(self.args[0].dtype)

    def exact(self):
        return self.map(torch.Tensor.double).expression()

    def positional(self):
        """Return the arguments as the op's dispatcher gets them."""
        schema = getattr(torch.ops.tuned, self.op).default._schema.arguments
        return (*self.args, *(self.kwargs.get(a.name, a.default_value) for a in schema[len(self.args) :]))

    def configs(self):
        return OPERATIONS[self.op].task(*self.positional()).candidates(False)


def assert_accurate(ours, theirs, exact):
    """At most twice PyTorch's error. The floor is one rounding, or 16 in float32, where the order of a sum shows."""
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if exact.numel():
        floor = max(torch.finfo(ours.dtype).eps / 2, 2**-20) * exact.abs().max()
        assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max() + floor


def forced(op, config):
    return contextlib.nullcontext() if config is None else OPERATIONS[op].dispatcher.force(config)


def check(call, config=None):
    """Hold the call to float64, with `config` or else the untuned choice, and prove that our kernel ran."""
    with tt.settings(tune="off", native="never"), forced(call.op, config), tt.trace() as calls:
        ours = call.ours()
    assert [record.op for record in calls] == [call.op]
    assert calls[0].implementation != "native"
    assert config is None or calls[0].config == config.as_dict()
    assert_accurate(ours, call.pytorch(), call.exact())
    return ours


def _result_and_gradients(call, run, grad, needed=None):
    call = call.leaves(needed)
    out = run(call)
    return out.detach(), *torch.autograd.grad(out, [x for x in call.tensors if x.requires_grad], grad.to(out.dtype))


def gradients(call, run, grad):
    return _result_and_gradients(call, run, grad)[1:]


def check_gradients(call, config=None, needed=None, grad=None, native="never"):
    """Likewise for the result and the gradients. `config` is the backward kernel's. Returns the trace."""
    grad = torch.randn_like(call.pytorch()) if grad is None else grad
    backward = forced(f"{call.op}_backward", config)
    with tt.settings(tune="off", native=native), backward, tt.trace() as calls:
        ours = _result_and_gradients(call, Call.ours, grad, needed)
    theirs = _result_and_gradients(call, Call.pytorch, grad, needed)
    exact = _result_and_gradients(call.map(torch.Tensor.double), Call.expression, grad, needed)
    for results in zip(ours, theirs, exact, strict=True):
        assert_accurate(*results)
    assert calls[0].op == call.op
    if call.op.endswith("norm") and native == "never":
        assert [record.op for record in calls] == [call.op, f"{call.op}_backward"]
    return calls


def typical(op, dtype=BF16, batch=2, length=5):
    """A small call with every optional tensor."""
    x, width = randn(batch, length, 32, dtype=dtype), 32

    def like(*shape):
        return randn(*shape, dtype=dtype)

    if op == "rope":
        cos, sin = randn(2, length, 1, 16, dtype=torch.promote_types(dtype, FP32))
        return Call(op, x.unflatten(-1, (2, 16)), cos, sin, norm_weight=like(16))
    return {
        "add": Call(op, x, like(length, width), alpha=0.5),
        "gated_residual": Call(op, x, like(*x.shape), like(batch, 1, width)),
        "gated_activation": Call(op, x, like(*x.shape), "silu"),
        "rms_norm": Call(op, x, like(width)),
        "layer_norm": Call(op, x, like(width), like(width), scale=like(batch, 1, width), shift=like(batch, 1, width)),
        "group_norm": Call(op, x.mT, 4, like(width), like(width), activation="silu"),
    }[op]
