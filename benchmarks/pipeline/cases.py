"""The pipelines and the VAEs, and the ways to run them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """A VAE of `subjects`, after a denoiser of `torch_tunedops.cli.models` if `model` names one.

    Attributes:
        latent: the shape that the VAE decodes.
        steps: each count gives a row.
        depths: the real length of each of the denoiser's lists of blocks.
        wave: in which of two waves a lone VAE is compiled. The GPU has no room for all at once.
    """

    name: str
    size: str
    vae: str
    vae_dtype: str
    latent: tuple[int, ...]
    model: str | None = None
    steps: tuple[int, ...] = (0,)
    depths: Mapping[str, int] = field(default_factory=dict)
    wave: int = 0


_SDXL_DEPTHS = {
    f"{stage}.attentions.{index}.transformer_blocks": depth
    for stage, count, depth in [
        ("down_blocks.1", 2, 2),
        ("down_blocks.2", 2, 10),
        ("mid_block", 1, 10),
        ("up_blocks.0", 3, 10),
        ("up_blocks.1", 3, 2),
    ]
    for index in range(count)
}
_FLUX_DEPTHS = {"transformer_blocks": 19, "single_transformer_blocks": 38}
_VIDEO, _VIDEO_LATENT = "81 frames of 832 x 480", (1, 16, 21, 60, 104)

CASES = {
    # The largest comes last, when the others' processes have left the GPU.
    "pipelines": (
        Case("Wan 1.3B", _VIDEO, "wan", "float32", _VIDEO_LATENT, "wan", (4,), {"blocks": 30}),
        Case("SDXL", "1024 x 1024", "sdxl", "bfloat16", (1, 4, 128, 128), "sdxl", (30,), _SDXL_DEPTHS),
        Case("FLUX.1", "1024 x 1024", "flux", "bfloat16", (1, 16, 128, 128), "flux", (4, 28), _FLUX_DEPTHS),
    ),
    "vaes": (
        Case("Wan, fp32", _VIDEO, "wan", "float32", _VIDEO_LATENT),
        Case("Wan, bf16", _VIDEO, "wan", "bfloat16", _VIDEO_LATENT),
        Case("Qwen-Image", "1328 x 1328", "qwen", "bfloat16", (1, 16, 1, 166, 166)),
        Case("LTX-Video", "97 frames of 704 x 480", "ltx", "bfloat16", (1, 128, 13, 15, 22), wave=1),
        Case("HunyuanVideo", "17 frames of 512 x 320", "hunyuan", "float16", (1, 16, 5, 40, 64), wave=1),
    ),
}
LABELS = {
    "eager": "Eager",
    "compile": "torch.compile",
    "torchao": "torchao fp8, torch.compile",
    "uncompiled": "tt.optimize, compile=False",
    "exact": "tt.optimize",
    "fp8": "tt.optimize, fp8",
    "int8": "tt.optimize, int8",
}
OURS = {
    "uncompiled": {"compile": False},
    "exact": {},
    "fp8": {"precision": "fp8"},
    "int8": {"precision": "int8"},
}
EIGHT_BIT = ("torchao", "fp8", "int8")
USUAL = {
    "pipelines": ("eager", "compile", "torchao", "exact", "fp8"),
    "vaes": ("eager", "compile", "exact"),
}
BASELINES = ("eager", "compile")


def case_named(name: str) -> Case:
    return next(case for cases in CASES.values() for case in cases if case.name == name)
