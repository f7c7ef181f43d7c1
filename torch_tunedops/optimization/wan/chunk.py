"""One chunk of frames on its way through an encoder or a decoder.

Tensors here are contiguous, of shape (batch, frames, height, width, channels). The weights are read from the module's
own layers, which are not called.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from torch_tunedops.ops.conv.epilogue import HISTORY
from torch_tunedops.ops.conv.op import join
from torch_tunedops.optimization.attention import Routed
from torch_tunedops.optimization.wan.features import Features
from torch_tunedops.optimization.wan.structure import role

Tensor = torch.Tensor

_SKIPPED = "Rep"
"""What diffusers caches for an upsampling in time after the first chunk, which skips it."""


class Chunk:
    """`cache` and `cursor` are diffusers' lists. Their entries mean what they do there, so either code can go on."""

    def __init__(self, cache: list[Any], cursor: list[int], is_first: bool) -> None:
        self._cache, self._cursor, self._is_first = cache, cursor, is_first

    def through(self, coder: Any, x: Tensor) -> Tensor:
        """Take and return what the coder's own `forward` does."""
        is_decoder = role(coder) == "Decoder3d"
        layers = [coder.mid_block, *coder.up_blocks] if is_decoder else [*coder.down_blocks, coder.mid_block]
        features = self._layers(layers, self._causal(coder.conv_in, _pieces(_inward(x))))
        return _outward(self._causal(coder.conv_out, features.activated(coder.norm_out)).settled()).contiguous()

    def _layers(self, layers: Iterable[Any], x: Features) -> Features:
        for layer in layers:
            if layer is not None:
                x = self._layer(layer, x)
        return x

    def _layer(self, layer: Any, x: Features) -> Features:
        name = role(layer)
        if name == "ResidualBlock":
            return self._residual(layer, x)
        if name == "Resample":
            return self._upsample(layer, x) if layer.mode.startswith("up") else self._downsample(layer, x)
        if name == "AttentionBlock":  # It works on the smallest frames, where its own code costs little.
            return Features(_inward(Routed("exact").run(layer, _outward(x.settled()))))
        if name == "MidBlock":
            pairs = [part for pair in zip(layer.resnets, layer.attentions, strict=False) for part in pair]
            return self._layers([*pairs, layer.resnets[-1]], x)
        if name == "UpBlock":
            return self._layers([*layer.resnets, *(layer.upsamplers or ())], x)
        # Wan 2.2 has a shortcut around each stage.
        goes_up = name == "ResidualUpBlock"
        layers = [*layer.resnets, layer.upsampler if goes_up else layer.downsampler]
        if layer.avg_shortcut is None:
            return self._layers(layers, x)
        start = x.settled()
        y = self._layers(layers, Features(start))
        shortcut = layer.avg_shortcut(_outward(start), **{"first_chunk": self._is_first} if goes_up else {})
        return y.plus(Features(_inward(shortcut)))

    def _residual(self, block: Any, x: Features) -> Features:
        start, *pieces = x.activated(block.norm1, keeps_sum=True)
        pieces = self._causal(block.conv1, pieces).activated(block.norm2)
        widens = role(block.conv_shortcut) == "CausalConv3d"
        shortcut = Features.convolved(block.conv_shortcut, [start]) if widens else Features(start)
        return self._causal(block.conv2, pieces).plus(shortcut)

    def _causal(self, conv: Any, pieces: Sequence[Tensor]) -> Features:
        """Apply a convolution that also reads the frames before. The last piece becomes the next chunk's."""
        slot, last = self._next_slot(), pieces[-1]
        past = _inward(self._cache[slot].to(last.device)) if isinstance(self._cache[slot], Tensor) else None
        self._cache[slot] = _outward(last if past is None or last.shape[1] == HISTORY else join([past[:, -1:], last]))
        return Features.convolved(conv, pieces, past)

    def _upsample(self, layer: Any, x: Features) -> Features:
        frames = x.settled()
        if layer.mode == "upsample3d":
            if self._cache[self._cursor[0]] is None:
                self._cache[self._next_slot()] = _SKIPPED
            else:  # It doubles the channels, whose halves are two frames.
                halves = self._causal(layer.time_conv, _pieces(frames)).settled().unflatten(-1, (2, -1))
                frames = halves.movedim(4, 2).contiguous().flatten(1, 2)
        return Features.convolved(layer.resample[1], [frames], upsamples=True)

    def _downsample(self, layer: Any, x: Features) -> Features:
        border, conv = layer.resample
        large = F.pad(x.settled(), (0, 0, *border.padding))
        small = F.conv2d(large.flatten(0, 1).permute(0, 3, 1, 2), conv.weight, None, conv.stride, conv.padding)
        x = Features(small.permute(0, 2, 3, 1).contiguous().unflatten(0, large.shape[:2]), conv.bias)
        if layer.mode == "downsample2d":
            return x
        slot, frames, conv = self._next_slot(), x.settled(), layer.time_conv
        past, self._cache[slot] = self._cache[slot], _outward(frames[:, -1:].clone())
        if past is None:
            return Features(frames)
        window = _outward(join([_inward(past[:, :, -1:]), frames]))
        return Features(_inward(F.conv3d(window, conv.weight, None, conv.stride)), conv.bias)

    def _next_slot(self) -> int:
        self._cursor[0] += 1
        return self._cursor[0] - 1


def _pieces(x: Tensor) -> list[Tensor]:
    """Divide frames as an activation's are. The last piece is a copy, since the cache outlives `x`."""
    last = x[:, -HISTORY:].clone(memory_format=torch.contiguous_format)
    return [x[:, :-HISTORY].contiguous(), last] if x.shape[1] > HISTORY else [last]


def _inward(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1).contiguous()


def _outward(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)
