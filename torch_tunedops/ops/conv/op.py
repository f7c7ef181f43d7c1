"""The private op `_causal_conv`: a 3 x 3 convolution of each frame and those before it, followed by `_conv_epilogue`.

The frames are those of `earlier` and then `later`. `past` holds frames before them. Any before those are zero, as is
the border. `weight` is that of `conv3d`, with a stride of 1. With `upsamples`, each pixel is first doubled both ways.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from torch_tunedops._compat import pytorch
from torch_tunedops.arch import Arch
from torch_tunedops.library import checks, registry
from torch_tunedops.library.opaque import OpaqueOp
from torch_tunedops.library.trial import Expected, Sample
from torch_tunedops.library.tunable import Tunable
from torch_tunedops.ops.conv.epilogue import CONV_EPILOGUE, TERMS, Results, require_dense
from torch_tunedops.ops.conv.implementation import Hopper
from torch_tunedops.ops.conv.problem import FRAMES, WIDEST_NORM, Problem
from torch_tunedops.runtime.layout import ALIGNMENT, HALVES, Layout, dense, dtype_name
from torch_tunedops.tuning.conditions import Condition
from torch_tunedops.tuning.contract import NATIVE, Config, Key, Runner, Unsupported, bucket
from torch_tunedops.tuning.tabulate import Region, meta

Tensor = torch.Tensor

_TIMED_PIXELS = 2**19
_TF32_EPS = 2**-10


def obstacle(arch: Arch, weight: Tensor) -> str | None:
    """Say why the kernel cannot apply a weight, whatever the frames."""
    if not arch.has_wgmma:
        return "the kernel is for Hopper GPUs"
    if weight.dtype not in HALVES and not (weight.dtype == torch.float32 and pytorch.allows_tf32("conv")):
        return "the kernel takes float16, bfloat16, and float32 if convolutions may use TF32"
    if weight.shape[3:] != (3, 3) or weight.shape[1] * weight.dtype.itemsize % ALIGNMENT:
        return "the kernel takes 3 x 3 weights whose input channels fill a multiple of 16 bytes"
    return None


def convolve(past: Tensor | None, earlier: Tensor | None, later: Tensor, weight: Tensor, upsamples: bool) -> Tensor:
    """The convolution alone, for any odd height and width of the weight. To cuDNN it is channels-last."""
    batch, frames, height, width, channels = later.shape
    frames += 0 if earlier is None else earlier.shape[1]
    known = [x for x in (past, earlier, later) if x is not None]
    taps, border = min(weight.shape[2], sum(x.shape[1] for x in known)), (weight.shape[3] // 2, weight.shape[4] // 2)
    if missing := frames + taps - 1 - sum(x.shape[1] for x in known):
        known.insert(0, later.new_zeros(batch, missing, height, width, channels))
    x = join(known)
    if upsamples:
        x = (
            x[:, :, :, None, :, None]
            .expand(-1, -1, -1, 2, -1, 2, -1)
            .reshape(batch, -1, 2 * height, 2 * width, channels)
        )
    if taps == 1:
        y = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), weight[:, :, -1], None, 1, border)
        return y.permute(0, 2, 3, 1).contiguous().unflatten(0, (batch, frames))
    return F.conv3d(x.permute(0, 4, 1, 2, 3), weight[:, :, -taps:], None, 1, (0, *border)).movedim(1, -1).contiguous()


def join(pieces: Sequence[Tensor]) -> Tensor:
    """Join frames as rows, because `cat` would take five dims with a single frame for channels-last."""
    if len(pieces) == 1:
        return pieces[0]
    return torch.cat([x.flatten(1) for x in pieces], 1).unflatten(1, (-1, *pieces[0].shape[2:]))


class ConvTunable(Tunable[Problem]):
    def key(self) -> Key:
        """The terms after the convolution are left out, so that a stage's layers share one search."""
        p = self.problem
        batch, frames, height, width, outputs = p.results.shape
        sizes = {"inputs": p.channels, "outputs": outputs, "pixels": bucket(batch * frames * height * width)}
        return {"dtype": dtype_name(p.results.dtype), "taps": p.taps, "upsamples": p.upsamples, **sizes}

    def samples(self) -> list[Sample]:
        """The first is timed. The second is small enough for float64, and has every term and ragged edges."""
        p, (batch, frames, height, width, outputs) = self.problem, self.problem.results.shape
        kept = 1 if self.arch.is_interpreter else _TIMED_PIXELS // (batch * frames * width)
        timed = replace(p.results, shape=(batch, frames, min(height, max(kept // 2 * 2, 2)), width, outputs))
        whole = Results((1, 3, 10, 66, outputs), p.results.dtype, True, True, outputs <= WIDEST_NORM, True)
        return [self._sample(p.frames, timed, False), self._sample((p.span - 1, 1, 2), whole, True)]

    def baselines(self) -> Mapping[Config, Runner]:
        """This is `native` without the epilogue's dispatcher, which inside a search plans every call anew."""
        epilogues: dict[torch.Size, Runner] = {}

        def run(*args: Any) -> Any:
            x = convolve(*args[:5])
            if x.shape not in epilogues:
                task = CONV_EPILOGUE.task(x, *args[5:])
                epilogues[x.shape] = task.build(task.defaults()[0])
            return epilogues[x.shape](x, *args[5:])

        return {NATIVE: run}

    def _sample(self, frames: tuple[int, ...], results: Results, checked: bool) -> Sample:
        p, generator = self.problem, torch.Generator(self.device).manual_seed(0)
        batch, _, height, width, outputs = results.shape
        pieces = [
            dense((batch, count, height >> p.upsamples, width >> p.upsamples, p.channels), results.dtype)
            for count in frames
        ]
        weight = Layout((outputs, p.channels, p.span, 3, 3), p.weight_strides, results.dtype)
        args: list[Any] = [x.noise(generator) if x.shape[1] else None for x in pieces]
        args += [weight.noise(generator, (9 * p.span * p.channels) ** -0.5), p.upsamples, *results.noise(generator)]
        exact = self.op.reference(*(x.double() if isinstance(x, Tensor) else x for x in args)) if checked else []
        eps = max(torch.finfo(results.dtype).eps, _TF32_EPS)
        expected = [Expected(x, 2 * eps * float(x.abs().max()), i, order=math.inf) for i, x in enumerate(exact)]
        return Sample(self.with_problem(replace(p, frames=frames, results=results)).program, args, expected)


class CausalConv(OpaqueOp):
    schema = (
        "_causal_conv(Tensor? past, Tensor? earlier, Tensor later, Tensor weight, bool upsamples, Tensor bias,"
        " Tensor? residual, Tensor? gamma, bool keeps_sum) -> Tensor[]"
    )
    implementations = (Hopper,)
    conditions = (Condition("cudnn", lambda device: torch.backends.cudnn.version() or 0),)

    def switches(self) -> object:
        return pytorch.allows_tf32("conv")

    def outputs(self, *args: Any) -> list[Layout]:
        return list(self._results(*args).buffers().values())

    def reference(self, *args: Any) -> Any:
        return CONV_EPILOGUE.reference(convolve(*args[:5]), *args[5:])

    def native(self, *args: Any) -> Any:
        """cuDNN gets one pass of ours after it, in place of PyTorch's several."""
        return CONV_EPILOGUE.run(convolve(*args[:5]), *args[5:])

    def describe(self, arch: Arch, device: torch.device, *args: Any) -> ConvTunable:
        pieces, weight, results = args[:3], args[3], self._results(*args)
        if reason := obstacle(arch, weight):
            raise Unsupported(reason)
        require_dense(*pieces, *args[5:8])
        if results.activates and len(weight) > WIDEST_NORM:
            raise Unsupported(f"the kernel normalises up to {WIDEST_NORM} channels")
        if math.prod(results.shape[2:]) >= 2**30 or Layout.of(weight).extent >= 2**28:
            raise Unsupported("the kernel takes frames of less than 2**30 elements, and weights of less than 2**28")
        frames = tuple(0 if x is None else x.shape[1] for x in pieces)
        problem = Problem(frames, weight.shape[1], weight.shape[2], weight.stride(), args[4], results)
        return ConvTunable(self, arch, device, problem)

    def table_shapes(self, arch: Arch, device: torch.device) -> list[Region]:
        """The layers of Wan's decoder at 480p."""

        def task(dtype: torch.dtype, height: int, inputs: int, outputs: int) -> Any:
            x = meta(1, 2, height, height * 26 // 15, inputs, dtype=dtype)
            weight, bias = meta(outputs, inputs, 3, 3, 3, dtype=dtype), meta(outputs, dtype=dtype)
            return self.task_on(arch, device, x, x, x, weight, False, bias, None, None, True)

        layers = [({"max": 8}, 480, 96, 3), (96, 480, 96, 96), (192, 240, 192, 192), (384, 120, 384, 384)]
        dtypes = (torch.bfloat16, torch.float32) if pytorch.allows_tf32("conv") else (torch.bfloat16,)
        return [
            Region("default", {"outputs": when}, [task(dtype, *sizes) for dtype in dtypes], {})
            for when, *sizes in layers
            if arch.has_wgmma
        ]

    def flops(self, *shapes: Any, out_shape: Sequence[Sequence[int]]) -> int:
        _, earlier, later, weight, *_ = shapes
        frames = later[1] + (0 if earlier is None else earlier[1])
        return 2 * later[0] * frames * math.prod(out_shape[0][2:4]) * math.prod(weight)

    def _results(self, past: Any, earlier: Any, later: Tensor, weight: Tensor, upsamples: bool, *terms: Any) -> Results:
        checks.check_floating(later=later)
        checks.check_devices(
            later=later, past=past, earlier=earlier, weight=weight, **dict(zip(TERMS, terms, strict=False))
        )
        if weight.dim() != 5 or weight.dtype != later.dtype or not weight.shape[3] % 2 == weight.shape[4] % 2 == 1:
            raise RuntimeError(f"weight must be a {later.dtype} weight of conv3d, with an odd height and width")
        like = (*later.shape[:1], *later.shape[2:4], weight.shape[1])
        for name, x in zip(FRAMES, (past, earlier, later), strict=True):
            if x is not None and (x.dim() != 5 or (x.shape[0], *x.shape[2:]) != like or x.dtype != later.dtype):
                raise RuntimeError(f"{name} must hold {later.dtype} frames of one size, with {like[-1]} channels last")
        if past is not None and past.shape[1] >= weight.shape[2]:
            raise RuntimeError(f"past must have fewer than {weight.shape[2]} frames, but has {past.shape[1]}")
        frames = later.shape[1] + (0 if earlier is None else earlier.shape[1])
        return Results.of(
            (like[0], frames, *(2 * x if upsamples else x for x in like[1:3]), len(weight)), later.dtype, *terms
        )


CAUSAL_CONV = registry.register(CausalConv())
