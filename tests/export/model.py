"""A model that calls every op, with each optional argument both given and left out."""

import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_tunedops as tt

tuned = torch.ops.tuned
HEADS, HEAD_DIM = 2, 16
WIDTH = HEADS * HEAD_DIM

_TOKENS = Dim("tokens", min=2, max=4096)
_BATCH = Dim("batch", min=2, max=64)
DYNAMIC_SHAPES = ({0: _BATCH, 1: _TOKENS}, {0: _BATCH}, {0: _TOKENS}, {0: _BATCH, 1: _TOKENS})


def inputs(device, batch=3, tokens=12):
    """Return hidden states, their modulation, rotary angles and a padding mask."""
    generator = torch.Generator().manual_seed(tokens)
    x, modulation = (torch.randn(batch, rows, WIDTH, generator=generator).half() for rows in (tokens, 1))
    angles = torch.randn(tokens, HEAD_DIM // 2, generator=generator)
    keep = torch.arange(tokens).repeat(batch, 1) < tokens - 2
    return tuple(tensor.to(device) for tensor in (x, modulation, angles, keep))


class EveryOp(torch.nn.Module):
    """Each op reads the inputs and has an output of its own, so that no error hides in or behind another's."""

    def __init__(self):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.weight = torch.nn.Parameter((torch.randn(WIDTH, WIDTH, generator=generator) / WIDTH**0.5).half())
        self.gain = torch.nn.Parameter(torch.randn(WIDTH, generator=generator).half())
        self.bias = torch.nn.Parameter(torch.randn(WIDTH, generator=generator).half())
        for name, dtype in [("e4m3", torch.float8_e4m3fn), ("int8", torch.int8)]:
            self.register_buffer(name, (20 * torch.randn(WIDTH, WIDTH, generator=generator)).to(dtype))
        self.register_buffer("scales", torch.rand(WIDTH, generator=generator) / 100)

    def forward(self, x, modulation, angles, keep):
        heads = x.unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2)
        wide = heads.to(torch.promote_types(x.dtype, torch.float32))
        mask, cos, sin = keep[:, None, None], angles.cos(), angles.sin()
        q, shared, per_head = heads.transpose(1, 2), heads[:, :1].transpose(1, 2), self.gain[:HEADS]
        windowed = tt.flash_attn_func(
            q, shared, shared, 0.0, 0.3, True, (3, 0), softcap=2.0, bias=mask.to(x.dtype), alibi_slopes=per_head.abs()
        )
        tokens, starts, longest = q.flatten(0, 1), F.pad(keep.sum(1).cumsum(0), (1, 0)), x.shape[1]
        packed, lse = tt.flash_attn_varlen_func(
            tokens, tokens, tokens, starts, starts, longest, longest, causal=True, sink=per_head, return_lse=True
        )
        few = heads[:, :, :2]
        return (
            # A compiled negation reads its input by the strides that the fake kernel promised.
            -tuned.flash_attn(heads, heads, heads),
            tuned.flash_attn(heads, heads[:, :1], heads[:, :1], mask, is_causal=True, scale=0.3, enable_gqa=True),
            tuned.flash_attn(wide, wide, wide),
            F.scaled_dot_product_attention(heads, heads, heads, mask),
            -tuned.block_sparse_attn(few, few, few, mask[..., :1], block_size=64),
            -windowed,
            -packed,
            lse.to(x.dtype),
            tuned.matmul(x, self.weight),
            tuned.linear(x, self.weight),
            tuned.linear(x, self.weight, self.bias, activation="geglu"),
            tuned.linear(x, self.weight, self.bias, activation="silu", gate=modulation, residual=x.float()),
            -tuned.scaled_linear(x, self.e4m3, self.scales),
            tuned.scaled_linear(
                x, self.int8, self.scales[0], self.bias, activation="gelu", gate=modulation, residual=x
            ),
            -tuned.add(x.mT, modulation.mT),
            tuned.add(x, modulation, alpha=-0.5),
            tuned.add(x, modulation, alpha=3),
            # AOTInductor cannot pass these two to a custom op.
            tuned.add(x, modulation, alpha=x.shape[1]),
            tuned.add(x, modulation, alpha=torch.inf),
            tuned.gated_residual(x, x, modulation),
            tuned.gated_activation(x, modulation, "gelu_tanh"),
            tuned.rms_norm(x),
            tuned.rms_norm(x, self.gain, 0.25),
            tuned.layer_norm(x, self.gain, self.bias),
            tuned.layer_norm(x, eps=0.25, scale=modulation, shift=modulation),
            -tuned.rope(heads, cos, sin),
            tuned.rope(heads, cos, sin, interleaved=False, norm_weight=self.gain[:HEAD_DIM], eps=0.25),
            -tuned.group_norm(x.mT, 4),
            tuned.group_norm(x.mT, 2, self.gain, self.bias, 0.25, activation="silu"),
        )


def traced(function, *args):
    """Return what `function` gives without gradients, and each op that it called with the kernel that served."""
    with torch.no_grad(), tt.trace() as calls:
        outputs = function(*args)
    return tuple(outputs), sorted((call.op, call.implementation) for call in calls if call.source != "fallback")


def ops_in(program):
    return {node.target.name() for node in program.graph.nodes if getattr(node.target, "namespace", None) == "tuned"}


def assert_close_to_float64(outputs, model, args):
    wide = [x.double() if x.is_floating_point() else x for x in args]
    weights = {name: x.double() for name, x in model.named_parameters()}  # `double()` would widen e4m3 buffers too.
    with torch.no_grad(), tt.settings(native="always"):
        native, exact = model(*args), torch.func.functional_call(model, weights, tuple(wide))
    assert_as_accurate(outputs, native, exact)


def assert_as_accurate(outputs, native, exact, label=""):
    """Allow each output twice the error that PyTorch's own kernels make, plus one rounding."""
    for number, (ours, theirs, truth) in enumerate(zip(outputs, native, exact, strict=True)):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device), (number, label)
        finite = truth.isfinite()
        assert torch.equal(ours[~finite].double(), truth[~finite]), (number, label)
        error, allowed = ((x - truth)[finite].norm() for x in (ours, theirs))
        assert error <= 2 * allowed + torch.finfo(ours.dtype).eps * truth[finite].norm(), (number, label)
