"""One convolution without its tensors."""

from __future__ import annotations

from dataclasses import dataclass

from torch_tunedops.ops.conv.epilogue import Results

WIDEST_NORM = 192
"""The most output channels that the kernel normalises, for which one tile must hold them all."""

FRAMES = ("past", "earlier", "later")
"""The arguments that hold the input's frames, in the order of time."""


@dataclass(frozen=True)
class Problem:
    """`frames` counts those of each tensor in `FRAMES`. `channels` are the input's, and `span` the weight's frames."""

    frames: tuple[int, ...]
    channels: int
    span: int
    weight_strides: tuple[int, ...]
    upsamples: bool
    results: Results

    @property
    def taps(self) -> int:
        """How much of the weight's `span` ever meets a frame. The rest meets only the zeros before the first."""
        return min(self.span, sum(self.frames))
