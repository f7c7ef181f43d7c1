"""One chunk of frames on its way through an encoder or a decoder.

Tensors here are contiguous, of shape (batch, frames, height, width, channels). Permuted, they are channels-last to
cuDNN, which also pads their borders. The weights are read from the module's own layers, which are not called.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from torch_tunedops.optimization.attention import Routed
from torch_tunedops.optimization.wan import passes
from torch_tunedops.optimization.wan.structure import role

Tensor = torch.Tensor

_HISTORY = 2
"""The frames before a chunk that a causal convolution reads."""
_SKIPPED = "Rep"
"""What diffusers caches for an upsampling in time after the first chunk, which skips it."""


class Features(NamedTuple):
    """PyTorch adds a convolution's bias in a pass of its own. Here it waits for the next pass that has to run."""

    values: Tensor
    bias: Tensor | None = None

    def settled(self) -> Tensor:
        return self.values if self.bias is None else self.values + self.bias

    def pending(self) -> Tensor:
        """Zeros spare the passes a second graph."""
        return self.values.new_zeros(self.values.shape[-1]) if self.bias is None else self.bias


class Chunk:
    """`cache` and `cursor` are diffusers' lists. Their entries mean what they do there, so either code can go on."""

    def __init__(self, runner: passes.Passes, cache: list[Any], cursor: list[int], is_first: bool) -> None:
        self._passes, self._cache, self._cursor, self._is_first = runner, cache, cursor, is_first

    def through(self, coder: Any, x: Tensor) -> Tensor:
        """Take and return what the coder's own `forward` does."""
        is_decoder = role(coder) == "Decoder3d"
        layers = [coder.mid_block, *coder.up_blocks] if is_decoder else [*coder.down_blocks, coder.mid_block]
        features = self._layers(layers, self._causal(coder.conv_in, Features(_inward(x))))
        return _outward(self._causal(coder.conv_out, features, coder.norm_out).settled()).contiguous()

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
        y = self._layers([*layer.resnets, layer.upsampler if goes_up else layer.downsampler], x)
        if layer.avg_shortcut is None:
            return y
        shortcut = layer.avg_shortcut(_outward(x.settled()), **{"first_chunk": self._is_first} if goes_up else {})
        return self._sum(y, Features(_inward(shortcut)))

    def _residual(self, block: Any, x: Features) -> Features:
        y = self._causal(block.conv2, self._causal(block.conv1, x, block.norm1), block.norm2)
        widens = role(block.conv_shortcut) == "CausalConv3d"
        return self._sum(y, _each_frame(block.conv_shortcut, x.settled()) if widens else x)

    def _sum(self, x: Features, y: Features) -> Features:
        bias = x.pending() if y.bias is None else x.pending() + y.bias
        return Features(self._passes.run(passes.add, [_rows(x.values), _rows(y.values)], bias).view(x.values.shape))

    def _causal(self, conv: Any, x: Features, norm: Any = None) -> Features:
        """Apply the norm with SiLU, if there is one, and then a convolution that also reads the frames before."""
        slot, shape = self._next_slot(), x.values.shape
        vectors = () if norm is None else (x.pending(), norm.gamma.flatten())
        rows = _rows(x.settled() if norm is None else x.values)
        past = self._cache[slot] if isinstance(self._cache[slot], Tensor) else None
        if past is None and shape[1] == 1:
            frame = (rows.clone() if norm is None else self._passes.run(passes.activate, [rows], *vectors)).view(shape)
            self._cache[slot] = _outward(frame)
            return _each_frame(conv, frame)
        history = _rows(_history(past, x.values))
        if norm is None:
            window, history = passes.extend(rows, history)
        else:
            window, history = self._passes.run(passes.activate_and_extend, [rows, history], *vectors)
        self._cache[slot] = _outward(history.view(shape[0], _HISTORY, *shape[2:]))
        return _across_frames(conv, window.view(shape[0], _HISTORY + shape[1], *shape[2:]))

    def _upsample(self, layer: Any, x: Features) -> Features:
        batch, frames, height, width, channels = x.values.shape
        if layer.mode == "upsample3d":
            if self._cache[self._cursor[0]] is None:
                self._cache[self._next_slot()] = _SKIPPED
            else:
                x = self._causal(layer.time_conv, x)  # It doubles the channels, whose halves are two frames.
        large = self._passes.run(passes.enlarge, [x.settled().view(batch * frames, height, width, -1, channels)])
        return _each_frame(layer.resample[1], large.view(batch, -1, 2 * height, 2 * width, channels))

    def _downsample(self, layer: Any, x: Features) -> Features:
        border, conv = layer.resample
        x = _each_frame(conv, F.pad(x.settled(), (0, 0, *border.padding)))
        if layer.mode == "downsample2d":
            return x
        slot, frames = self._next_slot(), x.settled()
        past, self._cache[slot] = self._cache[slot], _outward(frames[:, -1:].clone())
        if past is None:
            return Features(frames)
        return _across_frames(layer.time_conv, _joined(_inward(past[:, :, -1:]), frames))

    def _next_slot(self) -> int:
        self._cursor[0] += 1
        return self._cursor[0] - 1


def _each_frame(conv: Any, x: Tensor) -> Features:
    """A 2-D convolution. It is also what a causal one comes to where all earlier frames are zero."""
    weight, padding = (conv.weight, conv.padding) if conv.weight.dim() == 4 else (conv.weight[:, :, -1], _border(conv))
    y = F.conv2d(x.flatten(0, 1).permute(0, 3, 1, 2), weight, None, conv.stride[-2:], padding)
    return Features(y.permute(0, 2, 3, 1).contiguous().unflatten(0, x.shape[:2]), conv.bias)


def _across_frames(conv: Any, window: Tensor) -> Features:
    return Features(_inward(F.conv3d(_outward(window), conv.weight, None, conv.stride, (0, *_border(conv)))), conv.bias)


def _border(conv: Any) -> tuple[int, int]:
    return conv.kernel_size[1] // 2, conv.kernel_size[2] // 2


def _history(past: Tensor | None, like: Tensor) -> Tensor:
    """Frames before the first are zero."""
    known = like[:, :0] if past is None else _inward(past.to(like.device))
    missing = _HISTORY - known.shape[1]
    return _joined(like.new_zeros(like.shape[0], missing, *like.shape[2:]), known) if missing else known


def _joined(earlier: Tensor, later: Tensor) -> Tensor:
    """As rows, because `cat` would take five dims with a single frame for channels-last."""
    return torch.cat([_rows(earlier), _rows(later)], 1).view(later.shape[0], -1, *later.shape[2:])


def _rows(x: Tensor) -> Tensor:
    """The strides of dims of size 1 come out the same whatever they were, as the graphs' guards require."""
    return x.reshape(-1).view(x.shape[0], x.shape[1] * x.shape[2] * x.shape[3], x.shape[4])


def _inward(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 4, 1).contiguous()


def _outward(x: Tensor) -> Tensor:
    return x.permute(0, 4, 1, 2, 3)
