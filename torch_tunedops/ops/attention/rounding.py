"""Two more ways to the 8-bit kernels: for packed sequences, and for a call with settings of its own.

Both depend on the settings, which a compiled graph outlives. So a graph holds one op, which decides as it runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_tunedops._compat import autograd, pytorch
from torch_tunedops._settings import current, pinning
from torch_tunedops.arch import Arch
from torch_tunedops.library import registry
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.ops.attention import arguments, describe
from torch_tunedops.ops.attention.arguments import AttentionArgs
from torch_tunedops.ops.attention.conditions import CONDITIONS, switches
from torch_tunedops.ops.attention.op import flash_attn
from torch_tunedops.ops.attention.quantised.tunable import under
from torch_tunedops.ops.attention.tunable import AttentionTunable
from torch_tunedops.ops.attention.with_lse import WITH_LSE, forward
from torch_tunedops.runtime.layout import HALVES, Layout

Tensor = torch.Tensor


class Packed(OpaqueOp):
    """`WITH_LSE` for a caller that drops the log-sum-exp, which the 8-bit kernels do not write for packed sequences."""

    schema = f"_flash_attn_packed({arguments.PARAMETERS}, str precision) -> (Tensor, Tensor)"
    name, implementations = WITH_LSE.name, WITH_LSE.implementations
    conditions, switches = CONDITIONS, staticmethod(switches)

    def outputs(self, *args: Any) -> list[Layout]:
        return WITH_LSE.outputs(*args[:-1])

    def reference(self, *args: Any) -> tuple[Tensor, Tensor]:
        return WITH_LSE.reference(*args[:-1])

    native = empty = reference

    def is_empty(self, *args: Any) -> bool:
        return WITH_LSE.is_empty(*args[:-1])

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> AttentionTunable:
        """The task belongs to `WITH_LSE`, whose arguments a search's samples have."""
        problem = describe.with_lse(arch, device, AttentionArgs(*args[:-1]))
        return under(args[-1], AttentionTunable(WITH_LSE, arch, device, problem))

    def flops(self, *args: Any, out_shape: Any) -> int:
        return WITH_LSE.flops(*args[:-1], out_shape=out_shape)


PACKED = registry.register(Packed())


def takes(call: AttentionArgs) -> bool:
    """Say whether `attend` may run a call. An exported graph keeps to the ops that the C++ stub has."""
    plain = call.slopes is None and call.sink is None and call.softcap == 0 and call.dropout_p == 0
    if not (plain and call.left < 0 and call.right < 0 and call.query.dtype in HALVES):
        return False
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call[:4]):
        return False
    return not (pytorch.is_transformed() or pytorch.is_exporting())


def attend(call: AttentionArgs, precision: str | None = None, tolerance: float | None = None) -> Tensor:
    """Return the output of a call that `takes` has accepted.

    `precision` is allowed for this call whatever `attention_precision` says, except that "int8" there rules out "fp8".
    `tolerance` takes the place of `attention_tolerance`.
    """
    return (
        _opaque(*call, precision, tolerance) if torch.compiler.is_compiling() else _attend(call, precision, tolerance)
    )


def _run(call: AttentionArgs) -> Tensor:
    if call.query_starts is None:
        return flash_attn(*call[:4], scale=call.scale, enable_gqa=call.query.shape[1] != call.key.shape[1])
    precision = current().attention_precision
    return (forward(*call) if precision == "exact" or autograd.is_training() else PACKED.opaque(*call, precision))[0]


@functools.lru_cache
def _pinned(precision: str | None, tolerance: float | None) -> Callable[[AttentionArgs], Tensor]:
    values = {"attention_precision": precision, "attention_tolerance": tolerance}
    own = {name: value for name, value in values.items() if value is not None}
    return pinning(**own)(_run) if own else _run


def _attend(call: AttentionArgs, precision: str | None, tolerance: float | None) -> Tensor:
    is_overruled = precision == "fp8" and current().attention_precision == "int8"
    return _pinned(None if is_overruled else precision, tolerance)(call)


@pytorch.hidden_from_dynamo
def _kernel(*args: Any) -> Tensor:
    return _attend(AttentionArgs(*args[:-2]), *args[-2:])


# It is outside `tuned`, since it has no kernels of its own and no exported graph holds it.
_library = torch.library.Library("tunedops", "FRAGMENT")
_library.define(
    f"_rounded_attention({arguments.PARAMETERS}, str? precision, float? tolerance) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag),
)
_opaque = torch.ops.tunedops._rounded_attention.default
_library.impl(_opaque, _kernel, "CompositeExplicitAutograd")
_library.impl(_opaque, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake(_opaque, lambda *args: WITH_LSE.allocate(*args[:-2])[0], lib=_library)
