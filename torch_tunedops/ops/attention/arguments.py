"""The arguments of the ops in `with_lse`, their checks, and the layouts of the results. Sizes may be symbolic."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from torch_tunedops.library import checks
from torch_tunedops.ops.attention import shapes
from torch_tunedops.runtime.layout import Layout, dense

Tensor = torch.Tensor

PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? slopes, Tensor? sink, Tensor? seed,"
    " Tensor? query_starts, Tensor? key_starts, float? scale, bool bottom_right, SymInt left, SymInt right,"
    " float softcap, float dropout_p, SymInt longest_query, SymInt longest_key, bool deterministic"
)


class AttentionArgs(NamedTuple):
    """The query, key and value are (batch, heads, length, dim), and the last two may have fewer heads.

    Attributes:
        slopes: ALiBi's, float32, for each head or for each head of each sequence.
        sink: a float32 score for each head, which joins the softmax's denominator.
        seed: one int64, for dropout.
        query_starts, key_starts: int32 offsets of the sequences that are packed into a batch of one.
        bottom_right: whether the diagonal ends in the last row's last key, and not starts in the first's first.
        left, right: how many keys a row sees on each side of the diagonal, or -1 for all.
        longest_query, longest_key: of packed sequences. They only choose the config.
        deterministic: whether the backward pass must give the same bits in every run.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    slopes: Tensor | None = None
    sink: Tensor | None = None
    seed: Tensor | None = None
    query_starts: Tensor | None = None
    key_starts: Tensor | None = None
    scale: float | None = None
    bottom_right: bool = True
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    dropout_p: float = 0.0
    longest_query: int = 0
    longest_key: int = 0
    deterministic: bool = False

    def for_sdpa(self) -> tuple[Any, ...]:
        """Return the arguments of `flash_attn`'s twin, for a call that needs no more."""
        grouped = not self.query.shape[1] == self.key.shape[1] == self.value.shape[1]
        return *self[:4], self.right == 0, self.scale, grouped

    @property
    def factor(self) -> float:
        return self.scale if self.scale is not None else 1 / math.sqrt(max(self.query.shape[-1], 1))

    @property
    def is_empty(self) -> bool:
        return not all(x.numel() for x in self[:3]) or (self.query_starts is not None and len(self.query_starts) < 2)

    @property
    def precision(self) -> torch.dtype:
        """Of the sums and the log-sum-exp."""
        return torch.promote_types(self.query.dtype, torch.float32)


class BackwardArgs(NamedTuple):
    """What the backward op takes before the forward call's arguments."""

    grad: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    to_mask: bool


def draw_seed(dropout_p: float, query: Tensor) -> Tensor | None:
    """Drawn by one of PyTorch's own ops, which checkpointing, compilers and CUDA graphs know how to treat."""
    return torch.randint(2**62, (1,), device=query.device) if dropout_p != 0 else None


def split(args: tuple[Any, ...]) -> tuple[BackwardArgs, AttentionArgs]:
    count = len(BackwardArgs._fields)
    return BackwardArgs(*args[:count]), AttentionArgs(*args[count:])


def output_shape(call: AttentionArgs) -> tuple[int, ...]:
    """Check all that the kernels rely on to stay inside their tensors."""
    query, key, value = call[:3]
    if not query.dim() == key.dim() == value.dim() == 4:
        raise RuntimeError("query, key and value must have 4 dims")
    shape = shapes.output_shape(query, key, value, call.attn_mask, enable_gqa=True)
    if checks.known(key.shape[0] != query.shape[0]) or any(
        checks.known(key.shape[i] != value.shape[i]) for i in (0, 1)
    ):
        raise RuntimeError("key and value must have the batch size of query, and equally many heads")
    sequences, heads = query.shape[:2]
    if call.query_starts is not None or call.key_starts is not None:
        if call.query_starts is None or call.attn_mask is not None or checks.known(sequences != 1):
            raise RuntimeError("packed sequences need query_starts, a batch of one and no attn_mask")
        sequences = call.query_starts.numel() - 1
        for name in ("query_starts", "key_starts"):
            _check(name, getattr(call, name), query, torch.int32, (torch.sym_max(sequences, 0) + 1,))
    if call.slopes is not None:
        _check("slopes", call.slopes, query, torch.float32, (sequences, heads)[-max(call.slopes.dim(), 1) :])
    if call.sink is not None:
        _check("sink", call.sink, query, torch.float32, (heads,))
    shapes.check_dropout(call.dropout_p)
    if call.dropout_p:
        _check("seed", call.seed, query, torch.int64, (1,))
    return shape


def check_backward(saved: BackwardArgs, call: AttentionArgs) -> None:
    shape = output_shape(call)
    for name, x in [("grad", saved.grad), ("out", saved.out)]:
        _check(name, x, call.query, call.query.dtype, shape, contiguous=False)
    _check("lse", saved.lse, call.query, call.precision, shape[:-1])
    if saved.grad_lse is not None:
        _check("grad_lse", saved.grad_lse, call.query, call.precision, shape[:-1], contiguous=False)


def _check(
    name: str, x: Tensor | None, like: Tensor, dtype: torch.dtype, shape: tuple[Any, ...], contiguous: bool = True
) -> None:
    if (
        x is None
        or (x.dtype, x.device, x.dim()) != (dtype, like.device, len(shape))
        or any(checks.known(a != b) for a, b in zip(x.shape, shape, strict=True))
        or (contiguous and not x.is_contiguous())
    ):
        kind = "contiguous " * contiguous
        raise RuntimeError(f"{name} must be a {kind}{dtype} tensor of shape {tuple(shape)} on {like.device}")


def has_rows(x: Tensor) -> bool:
    """Say whether the rows are contiguous, start on multiples of 16 bytes, and are not one row repeated."""
    steps = [stride * x.element_size() for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if size > 1]
    return x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(step and step % 16 == 0 for step in steps)


def with_rows(grad: Tensor) -> Tensor:
    """Copy a gradient that lacks them, such as a sum's, which is one number broadcast."""
    return grad if has_rows(grad) else grad.clone(memory_format=torch.contiguous_format)


def forward_layouts(call: AttentionArgs) -> list[Layout]:
    """Of the output and the log-sum-exp."""
    shape = output_shape(call)
    return [_like(call.query, shape), dense(shape[:-1], call.precision)]


def backward_layouts(saved: BackwardArgs, call: AttentionArgs) -> list[Layout]:
    """Of the gradients of the query, key and value, and then of what further gradients need.

    A sink's needs `delta`, each row's sum of grad * out less the log-sum-exp's gradient. A mask's needs every score's.
    """
    check_backward(saved, call)
    found, rows = [_like(x, tuple(x.shape)) for x in call[:3]], tuple(saved.lse.shape)
    if call.sink is not None:
        found.append(dense(rows, call.precision))
    if saved.to_mask:
        found.append(dense((*rows, call.key.shape[2]), call.precision))
    return found


def _like(x: Tensor, shape: tuple[int, ...]) -> Layout:
    """Lay out a dense tensor with rows, whose other dims are in the order of `x`'s."""
    return Layout(shape, shapes.output_strides(x, shape), x.dtype)
