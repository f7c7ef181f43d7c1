"""The queries, keys and values of every layer of a vision transformer, on photographs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps

Call = tuple[torch.Tensor, ...]

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photographs(paths: Sequence[Path]) -> list[Image.Image]:
    """With no paths, take those that ship in scikit-image. They are small."""
    if paths:
        return [Image.open(path).convert("RGB") for path in paths]
    from skimage import data

    return [Image.fromarray(x) for x in (data.coffee(), data.rocket(), data.chelsea(), data.retina())]


def capture(model: Any, photos: Sequence[Image.Image], patches: tuple[int, int]) -> list[Call]:
    """Return each layer's call in bfloat16. The photographs are one batch, with so many patches across and down."""
    size = (patches[0] * model.config.patch_size, patches[1] * model.config.patch_size)
    pixels = np.stack([ImageOps.fit(photo, size) for photo in photos]) / 255
    inputs = torch.from_numpy((pixels - _MEAN) / _DEVIATION).permute(0, 3, 1, 2)
    with _Recorder() as recorder:
        model(inputs.to(model.device, model.dtype), interpolate_pos_encoding=True)
    return recorder.calls


class _Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            self.calls.append(tuple(x.bfloat16() for x in args[:3]))
        return function(*args, **(kwargs or {}))
