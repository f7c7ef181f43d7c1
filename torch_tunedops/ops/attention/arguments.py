"""The arguments of the two private ops, their checks, and the layouts of the results. Sizes may be symbolic."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from torch_tunedops.ops import checks
from torch_tunedops.ops.attention import shapes

Tensor = torch.Tensor

PARAMETERS = (
    "Tensor query, Tensor key, Tensor value, Tensor? attn_mask, Tensor? slopes, Tensor? sink, Tensor? seed,"
    " Tensor? query_starts, Tensor? key_starts, float? scale, bool bottom_right, SymInt left, SymInt right,"
    " float softcap, float dropout_p, SymInt longest_query, SymInt longest_key, bool deterministic"
)


class Call(NamedTuple):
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


class BackwardCall(NamedTuple):
    """What the backward op takes before the forward call's arguments."""

    grad: Tensor
    grad_lse: Tensor | None
    out: Tensor
    lse: Tensor
    to_mask: bool


def draw_seed(dropout_p: float, query: Tensor) -> Tensor | None:
    """Drawn by one of PyTorch's own ops, which checkpointing, compilers and CUDA graphs know how to treat."""
    return torch.randint(2**62, (1,), device=query.device) if dropout_p != 0 else None


def split(args: tuple[Any, ...]) -> tuple[BackwardCall, Call]:
    count = len(BackwardCall._fields)
    return BackwardCall(*args[:count]), Call(*args[count:])


def output_shape(call: Call) -> tuple[int, ...]:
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


def check_backward(saved: BackwardCall, call: Call) -> None:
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


def like(x: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
    """Allocate a dense tensor with rows, whose other dims are in the order of `x`'s."""
    shape = tuple(x.shape) if shape is None else shape
    return x.new_empty_strided(shape, shapes.output_strides(x, shape))


def allocate(*args: Any) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp, unwritten."""
    call = Call(*args)
    shape = output_shape(call)
    return like(call.query, shape), call.query.new_empty(shape[:-1], dtype=call.precision)


def allocate_backward(*args: Any) -> list[Tensor]:
    """Return the gradients of the query, key and value, then what `extra_results` picks."""
    saved, call = split(args)
    check_backward(saved, call)
    lse = saved.lse
    to_scores = lse.new_empty((*lse.shape, call.key.shape[2])) if saved.to_mask else None
    return [*map(like, call[:3]), *extra_results(saved, call, torch.empty_like(lse), to_scores)]


def extra_results(saved: BackwardCall, call: Call, delta: Tensor, to_scores: Tensor | None = None) -> list[Tensor]:
    """A sink's gradient needs `delta`, each row's sum of grad * out less the log-sum-exp's gradient. A mask's needs
    that of every score."""
    return [x for x, wanted in [(delta, call.sink is not None), (to_scores, saved.to_mask)] if wanted and x is not None]
