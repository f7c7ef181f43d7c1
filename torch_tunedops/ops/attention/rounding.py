"""Two more ways to the 8-bit kernels: for packed sequences of one length, and for a call with a precision of its own.

Both depend on the settings, which a compiled graph outlives. So a graph holds one op, which decides as it runs.
"""

from __future__ import annotations

from typing import Any

import torch

from torch_tunedops._compat import autograd, pytorch
from torch_tunedops._settings import current, pinning
from torch_tunedops.arch import detect
from torch_tunedops.ops.attention import arguments
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.op import flash_attn
from torch_tunedops.ops.attention.quantised.tunable import SHORTEST
from torch_tunedops.ops.attention.with_lse import WITH_LSE, forward
from torch_tunedops.runtime.layout import HALVES

Tensor = torch.Tensor

_HEAD_DIMS = (64, 128)


def takes(call: AttentionArgs) -> bool:
    """Say whether `attend` may run a call. An exported graph keeps to the ops that the C++ stub has."""
    plain = call.slopes is None and call.sink is None and call.softcap == 0 and call.dropout_p == 0
    if not (plain and call.left < 0 and call.right < 0 and call.query.dtype in HALVES):
        return False
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4]):
        return False
    return not (pytorch.is_transformed() or pytorch.is_exporting())


def attend(call: AttentionArgs, precision: str | None = None) -> Tensor:
    """Return the output of a call that `takes` has accepted.

    `precision` is allowed for this call whatever `attention_precision` says, except that "int8" there rules out "fp8".
    """
    return _opaque(*call, precision) if torch.compiler.is_compiling() else _attend(call, precision)


def _run(call: AttentionArgs) -> Tensor:
    query, key, value = call[:3]
    if call.query_starts is None or call.key_starts is None:
        return flash_attn(*call[:4], scale=call.scale, enable_gqa=query.shape[1] != key.shape[1])
    sequences = len(call.query_starts) - 1
    if not _may_gain(call, sequences):
        return forward(*call)[0]

    # Only the device knows whether the offsets are as even as the sizes suggest. So both kernels are launched: the
    # dense one on that guess, and the packed one with no rows if the guess is right.
    steps = torch.arange(sequences + 1, dtype=torch.int32, device=query.device)
    q_len, k_len = query.shape[2] // sequences, key.shape[2] // sequences
    even = ((call.query_starts == steps * q_len) & (call.key_starts == steps * k_len)).all()
    batch = [_batched(x, sequences) for x in (query, key, value)]
    guess = flash_attn(*batch, scale=call.scale, enable_gqa=query.shape[1] != key.shape[1])
    out = forward(*call._replace(query_starts=call.query_starts.masked_fill(even, 0)))[0]
    torch.where(even, guess, _batched(out, sequences), out=_batched(out, sequences))
    return out


def _may_gain(call: AttentionArgs, sequences: int) -> bool:
    """Say whether the sequences seem to be of one length, and the 8-bit kernels would take them as a batch."""
    settings = current()
    if settings.attention_precision == "exact" or settings.native == "always" or autograd.is_training():
        return False
    if call.query.is_meta or not (call.query.shape[3] == call.value.shape[3] in _HEAD_DIMS):
        return False
    arch = detect(call.query.device)
    shortest = 1 if arch.is_interpreter else SHORTEST
    return arch.obstacle is None and all(
        min(longest, x.shape[2]) * sequences == x.shape[2] and min(longest, x.shape[2]) >= shortest
        for longest, x in [(call.longest_query, call.query), (call.longest_key, call.key)]
    )


def _batched(x: Tensor, sequences: int) -> Tensor:
    return x[0].unflatten(1, (sequences, -1)).transpose(0, 1)


_PINNED = {precision: pinning(attention_precision=precision)(_run) for precision in ("exact", "int8", "fp8")}


def _attend(call: AttentionArgs, precision: str | None) -> Tensor:
    if precision is None or (precision == "fp8" and current().attention_precision == "int8"):
        return _run(call)
    return _PINNED[precision](call)


@pytorch.hidden_from_dynamo
def _kernel(*args: Any) -> Tensor:
    return _attend(AttentionArgs(*args[:-1]), args[-1])


# It is outside `tuned`, since it has no kernels of its own and no exported graph holds it.
_library = torch.library.Library("tunedops", "FRAGMENT")
_library.define(
    f"_rounded_attention({arguments.PARAMETERS}, str? precision) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_opaque = torch.ops.tunedops._rounded_attention.default
_library.impl(_opaque, _kernel, "CompositeExplicitAutograd")
_library.impl(_opaque, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_opaque, lambda *args: WITH_LSE.allocate(*args[:-1])[0], lib=_library)
