"""The private op `_conv_epilogue`: all that follows a convolution, in one pass over its result.

Tensors are contiguous, of shape (batch, frames, height, width, channels). The results are the sum of the input, the
bias and the residual, if `keeps_sum`, and then SiLU of that sum's RMS norm, if there is a `gamma`. This activation's
last `HISTORY` frames are a tensor of their own, which a caller can keep for the next chunk without the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from torch_tunedops._compat.triton import narrow
from torch_tunedops.arch import Arch
from torch_tunedops.library import checks, registry
from torch_tunedops.library.implementation import Implementation, Options
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.trial import Sample, as_accurate_as
from torch_tunedops.library.tunable import Tunable
from torch_tunedops.primitives.activations import activate
from torch_tunedops.primitives.pdl import follow_predecessor, with_pdl
from torch_tunedops.runtime.launch import Pointer, Scalar
from torch_tunedops.runtime.layout import ALIGNMENT, Layout, dense, dtype_name
from torch_tunedops.runtime.program import Program
from torch_tunedops.tuning.contract import Config, Key, Unsupported

Tensor = torch.Tensor

HISTORY = 2
"""The frames before a chunk that a causal convolution reads."""

TERMS = ("bias", "residual", "gamma")

_LEAST_NORM = tl.constexpr(1e-12)
"""That of `F.normalize`. It bounds the root, where `rms_norm` adds an epsilon under it."""

_WIDEST = 4096


@triton.jit
def norm_scale(squares: tl.tensor, root: tl.tensor) -> tl.tensor:
    """Return the factors of some rows, given their sums of squares and the root of their length."""
    return root / tl.maximum(tl.sqrt(squares), _LEAST_NORM, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tuned_conv_epilogue(
    input: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    gamma: tl.tensor,
    sum: tl.tensor,
    early: tl.tensor,
    late: tl.tensor,
    pixels: tl.tensor,
    frames: tl.tensor,
    early_frames: tl.tensor,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    FAST_MATH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes some pixels of one frame."""
    follow_predecessor(EARLY)
    dtype: tl.constexpr = input.dtype.element_ty
    tiles = tl.cdiv(pixels, ROWS)
    number, rows = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    at, inside = rows[:, None] * CHANNELS + columns, (rows[:, None] < pixels) & (columns < CHANNELS)
    size = pixels * CHANNELS
    x = tl.load(input + number * size + at, inside, 0).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < CHANNELS, 0).to(tl.float32)
    if residual is not None:
        x += tl.load(residual + number * size + at, inside, 0).to(tl.float32)
    if sum is not None:
        tl.store(sum + number * size + at, narrow(x, dtype), inside)
    if gamma is not None:
        factors = tl.load(gamma + columns, columns < CHANNELS, 0).to(tl.float32)
        y = narrow(
            activate(x * norm_scale(tl.sum(x * x, 1)[:, None], CHANNELS**0.5) * factors, "silu", FAST_MATH), dtype
        )
        sample, frame = number // frames, number % frames
        if frame < early_frames:
            tl.store(early + (sample * early_frames + frame) * size + at, y, inside)
        else:
            tl.store(late + (sample * (frames - early_frames) + frame - early_frames) * size + at, y, inside)


@dataclass(frozen=True)
class Results:
    """What a call writes, and which terms it has. `shape` is that of the sum."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    has_bias: bool
    has_residual: bool
    activates: bool
    keeps_sum: bool

    @classmethod
    def of(cls, shape: Sequence[int], dtype: torch.dtype, *terms: Any) -> Results:
        """Check the arguments from `bias` on."""
        bias, residual, gamma, keeps_sum = terms
        checks.check_vectors(shape[-1], bias=bias, gamma=gamma)
        if residual is not None and checks.known(tuple(residual.shape) != tuple(shape)):
            raise RuntimeError(f"residual must have shape {tuple(shape)}, but has shape {tuple(residual.shape)}")
        for name, x in {"bias": bias, "residual": residual, "gamma": gamma}.items():
            if x is not None and x.dtype != dtype:
                raise RuntimeError(f"{name} must have the input's dtype, {dtype}, but is {x.dtype}")
        if gamma is None and not keeps_sum:
            raise RuntimeError("a call without gamma must keep its sum")
        return cls(tuple(shape), dtype, bias is not None, residual is not None, gamma is not None, keeps_sum)

    @property
    def early_frames(self) -> int:
        return self.shape[1] - HISTORY if self.activates and self.shape[1] > HISTORY else 0

    def buffers(self) -> dict[str, Layout]:
        batch, frames, *rest = self.shape
        counts = {"sum": frames} if self.keeps_sum else {}
        counts |= {"early": self.early_frames} if self.early_frames else {}
        counts |= {"late": frames - self.early_frames} if self.activates else {}
        return {name: dense((batch, count, *rest), self.dtype) for name, count in counts.items()}

    def noise(self, generator: torch.Generator) -> list[Any]:
        """Make the arguments from `bias` on."""
        vector, whole = dense(self.shape[-1:], self.dtype), dense(self.shape, self.dtype)
        terms = (self.has_bias, vector), (self.has_residual, whole), (self.activates, vector)
        return [*(layout.noise(generator) if given else None for given, layout in terms), self.keeps_sum]


def require_dense(*tensors: Tensor | None) -> None:
    checks.require_readable(*tensors)
    for x in tensors:
        if x is not None and not (x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0):
            raise Unsupported("the kernel takes contiguous tensors that start at a multiple of 16 bytes")
        if x is not None and math.prod(x.shape[2:]) >= 2**30:
            raise Unsupported("the kernel takes frames of less than 2**30 elements")


class Rows(Implementation[Results]):
    name = "rows"
    space: ClassVar = {"block": (2048, 1024, 4096)}

    def configs(self, exhaustive: bool) -> list[Options]:
        return [{"block": block} for block in self.space["block"][: None if exhaustive else 1]]

    def program(self, options: Options) -> Program:
        p, buffers = self.problem, self.problem.buffers()
        batch, frames, height, width, channels = p.shape
        columns = triton.next_power_of_2(channels)
        rows = max(options["block"] // columns, 1)
        given = {"input": True, "bias": p.has_bias, "residual": p.has_residual, "gamma": p.activates}
        names = given | {name: name in buffers for name in ("sum", "early", "late")}
        arguments: dict[str, Any] = {name: Pointer(name, p.dtype, True) if x else None for name, x in names.items()}
        arguments |= {
            "early": arguments["early"] or arguments["late"],
            "pixels": Scalar(height * width),
            "frames": Scalar(frames),
            "early_frames": Scalar(p.early_frames),
            "CHANNELS": channels,
            "ROWS": rows,
            "COLUMNS": columns,
            "FAST_MATH": self.arch.vendor == "nvidia" and p.dtype != torch.float32,
        }
        programs = batch * frames * triton.cdiv(height * width, rows)
        return Program(list(given), buffers, [with_pdl(self.arch, tuned_conv_epilogue, programs, arguments, {})], list)


class EpilogueTunable(Tunable[Results]):
    def key(self) -> Key:
        """Any terms and any number of pixels are a stream of rows."""
        return {"dtype": dtype_name(self.problem.dtype), "channels": self.problem.shape[-1]}

    def samples(self) -> list[Sample]:
        channels, generator = self.problem.shape[-1], torch.Generator(self.device).manual_seed(0)
        height = 1 if self.arch.is_interpreter else triton.cdiv(2**17, channels)
        problem = replace(self.problem, shape=(1, HISTORY + 1, height, 37, channels))
        args = [dense(problem.shape, problem.dtype).noise(generator), *problem.noise(generator)]
        return [Sample(self.with_problem(problem).program, args, as_accurate_as(self.op.reference, *args))]

    def defaults(self) -> list[Config]:
        """PyTorch takes several passes."""
        return self.configs(False)


class ConvEpilogue(OpaqueOp):
    schema = "_conv_epilogue(Tensor input, Tensor? bias, Tensor? residual, Tensor? gamma, bool keeps_sum) -> Tensor[]"
    implementations = (Rows,)

    def outputs(self, input: Tensor, *terms: Any) -> list[Layout]:
        if input.dim() != 5:
            raise RuntimeError(f"input must have 5 dims, but has shape {tuple(input.shape)}")
        checks.check_floating(input=input)
        checks.check_devices(input=input, **dict(zip(TERMS, terms, strict=False)))
        return list(Results.of(input.shape, input.dtype, *terms).buffers().values())

    def reference(
        self, input: Tensor, bias: Tensor | None, residual: Tensor | None, gamma: Tensor | None, keeps_sum: bool
    ) -> list[Tensor]:
        x = input if bias is None else input + bias
        x = x if residual is None else x + residual
        found = [x.clone() if x is input else x] if keeps_sum else []
        if gamma is None:
            return found
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
        x = (x * (x.shape[-1] ** 0.5 / norm.clamp_min(_LEAST_NORM.value))).to(x.dtype)
        pieces = [x[:, :-HISTORY], x[:, -HISTORY:]] if x.shape[1] > HISTORY else [x]
        return found + [F.silu(piece * gamma) for piece in pieces]

    def describe(self, arch: Arch, device: torch.device, input: Tensor, *terms: Any) -> EpilogueTunable:
        require_dense(input, *terms[:3])
        if input.shape[-1] > _WIDEST:
            raise Unsupported(f"the kernel takes up to {_WIDEST} channels")
        return EpilogueTunable(self, arch, device, Results.of(input.shape, input.dtype, *terms))


CONV_EPILOGUE = registry.register(ConvEpilogue())
