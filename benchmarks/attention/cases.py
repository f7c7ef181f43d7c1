"""The calls that are measured, with the dtypes, strides and masks that their models pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32


def shrink(length: int) -> int:
    return math.isqrt(length) // 2 + 1


@dataclass(frozen=True)
class Prompts:
    """Text tokens among the keys. Each prompt of the batch keeps its first few, and the rest is padding."""

    tokens: int
    kept: tuple[int, ...]
    at_end: bool = False


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, int, int, int, int]
    """B, H, Sq, Sk, D."""
    dtype: torch.dtype
    head_major: str = ""
    """Which of "qkv" lie in memory as (B, H, S, D). The others are views of (B, S, H, D)."""
    mask: Literal["bool", "additive", "dense", "square bool", "square bias"] | None = None
    prompts: Prompts | None = None
    causal: bool = False
    kv_heads: int | None = None
    scale: float | None = None
    score_gain: float = 1.0
    dropout: float = 0.0
    one_projection: bool = False
    """Whether q, k and v are the thirds of each row of one (B, H, S, 3D) tensor."""

    @property
    def flops(self) -> int:
        """Count both products. Causal calls count half; padding counts, since SDPA computes it."""
        return (2 if self.causal else 4) * math.prod(self.shape)

    def arguments(self, device: str) -> dict[str, Any]:
        """Make SDPA's arguments, by name, from seeded normal values."""
        batch, heads, queries, keys, head_dim = self.shape
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device=device, dtype=self.dtype)

        def operand(letter: str, heads: int, length: int) -> torch.Tensor:
            if letter in self.head_major:
                return normal(batch, heads, length, head_dim)
            return normal(batch, length, heads, head_dim).transpose(1, 2)

        if self.one_projection:
            query, key, value = normal(batch, heads, queries, 3 * head_dim).chunk(3, -1)
        else:
            query = operand("q", heads, queries)
            key, value = (operand(letter, self.kv_heads or heads, keys) for letter in "kv")
        return {
            "query": query.mul_(self.score_gain),
            "key": key,
            "value": value,
            "attn_mask": normal(1, heads, queries, keys) if self.mask == "dense" else self._padding_mask(device),
            "dropout_p": self.dropout,
            "is_causal": self.causal,
            "scale": self.scale,
            "enable_gqa": self.kv_heads is not None,
        }

    def _padding_mask(self, device: str) -> torch.Tensor | None:
        if self.prompts is None:
            return None
        batch, heads, _, keys, _ = self.shape
        keep = torch.ones(batch, 1, 1, keys, dtype=torch.bool, device=device)
        start = keys - self.prompts.tokens if self.prompts.at_end else 0
        for row, kept in zip(keep, self.prompts.kept, strict=True):
            row[..., start + kept : start + self.prompts.tokens] = False
        if self.mask == "bool":
            return keep
        if (
            self.mask != "additive"
        ):  # The padding is hidden as a query too. Chroma's zeros and ones are added as they are.
            return (keep & keep.mT).to(self.dtype if self.mask == "square bias" else torch.bool)
        return torch.where(keep, 0.0, -10000.0).to(self.dtype).repeat(1, heads, 1, 1)

    def miniature(self) -> Case:
        """Shrink the call until Triton's interpreter can run it, keeping its kind."""
        batch, heads, queries, keys, head_dim = self.shape
        prompts = self.prompts and replace(
            self.prompts, tokens=shrink(self.prompts.tokens), kept=tuple(map(shrink, self.prompts.kept[:2]))
        )
        shape = (min(batch, 2), min(heads, 2), shrink(queries), shrink(keys), head_dim)
        return replace(self, shape=shape, prompts=prompts, kv_heads=self.kv_heads and 1)


SDXL = Case("SDXL self", (2, 10, 4096, 4096, 64), FP16)
SD35 = Case("SD3.5 large", (2, 38, 4429, 4429, 64), BF16, head_major="qkv")
FLUX = Case("FLUX.1", (1, 24, 4608, 4608, 128), BF16)
# The text comes before 6889 image tokens, so the shorter prompt's padding lies inside the sequence.
QWEN = Case("Qwen-Image, two prompts", (2, 24, 6946, 6946, 128), BF16, mask="bool", prompts=Prompts(57, (57, 11)))
WAN_SELF = Case("Wan 1.3B self", (1, 12, 32760, 32760, 128), BF16)
WAN_CROSS = Case("Wan 1.3B cross", (1, 12, 32760, 512, 128), BF16)

HEADLINE = (
    Case("SD1.5 self", (2, 8, 4096, 4096, 40), FP16),
    SDXL,
    Case("SDXL self, small", (2, 20, 1024, 1024, 64), FP16),
    Case("SDXL cross", (2, 10, 4096, 77, 64), FP16),
    Case("PixArt self", (2, 16, 4096, 4096, 72), FP16),
    Case("PixArt cross", (2, 16, 4096, 300, 72), FP16, mask="additive", prompts=Prompts(300, (150, 60))),
    SD35,
    Case("CogVideoX", (2, 48, 17776, 17776, 64), BF16, head_major="qk"),
    FLUX,
    QWEN,
    WAN_SELF,
    WAN_CROSS,
)

WILD = tuple(replace(case, score_gain=60.0) for case in (FLUX, SD35, SDXL, QWEN))

# A check that the speed is not peculiar to the headline set.
OTHER = (
    Case("SDXL self, 832 x 1216", (2, 10, 3952, 3952, 64), FP16),
    Case("FLUX.1, 1536 x 1536", (1, 24, 9728, 9728, 128), BF16),
    Case("SD1.5 self, D=80", (2, 8, 1024, 1024, 80), FP16),
    Case("SD1.5 self, D=160", (2, 8, 256, 256, 160), FP16),
    Case("D=256", (1, 16, 4096, 4096, 256), BF16),
    Case("Causal", (1, 32, 4096, 4096, 128), BF16, causal=True),
    Case("GQA, 8 key heads", (1, 32, 4096, 4096, 128), BF16, kv_heads=8),
    Case("T5, dense bias", (1, 64, 512, 512, 64), BF16, mask="dense", scale=1.0),
    Case("CLIP, causal", (1, 12, 77, 77, 64), FP16, causal=True),
)

# No kernel, table or option is tuned on these. Whoever tunes on one must replace it.
UNSEEN = (
    Case("SD1.5, 768 x 768", (2, 8, 9216, 9216, 40), FP16),
    Case("SD2.1, 768 x 768", (2, 5, 9216, 9216, 64), FP16),
    Case("SDXL self, 1152 x 896, batch 8", (8, 10, 4032, 4032, 64), FP16),
    Case("SDXL cross, 1344 x 768, batch 8", (8, 20, 1008, 77, 64), FP16),
    Case("SD3.5 medium, 768 x 768", (2, 24, 2637, 2637, 64), BF16, head_major="qkv"),
    Case("LTX-Video, 121 frames of 768 x 512", (2, 32, 6144, 6144, 64), BF16),
    Case("PixArt, 512 x 512, batch 8", (8, 16, 1024, 1024, 72), FP16),
    Case("Hunyuan-DiT", (2, 16, 4096, 4096, 88), FP16),
    Case("Lumina 2", (1, 24, 4352, 4352, 96), BF16),
    Case("FLUX.1, 512 x 512, batch 4", (4, 24, 1536, 1536, 128), BF16),
    Case("Wan 2.2 5B, 121 frames of 1280 x 704", (1, 24, 27280, 27280, 128), BF16),
    Case("AuraFlow", (2, 12, 4360, 4360, 256), FP16),
    Case("Temporal, AnimateDiff, D=40", (8192, 8, 16, 16, 40), FP16),
    Case("Temporal, AnimateDiff, D=80", (2048, 8, 16, 16, 80), FP16),
    Case("Temporal, SVD, 14 frames", (4608, 10, 14, 14, 64), FP16),
    Case("Temporal, SVD, 25 frames", (18432, 5, 25, 25, 64), FP16),
)

CAUSAL = Case("Causal, batch 2", (2, 32, 4096, 4096, 128), BF16, causal=True)
VAE = Case("VAE, bf16", (1, 1, 16384, 16384, 512), BF16)
KINDS = (
    CAUSAL,
    VAE,
    replace(VAE, name="VAE, float32", dtype=FP32),
    Case("Wan VAE", (1, 1, 6240, 6240, 384), FP32, one_projection=True),
    replace(SDXL, name="Float32, D=64", dtype=FP32),
)

PRECISION = (WAN_SELF, FLUX, QWEN)

# FLUX.1 is here because the winner at a real size may cost more to launch than the winner at a tiny one.
HOST = (Case("Tiny", (1, 2, 128, 128, 64), FP16), FLUX)

MEMORY = tuple(
    Case(f"{length} tokens", (1, 4, length, length, 128), BF16, mask="bool", prompts=Prompts(256, (128,), at_end=True))
    for length in (4096, 16384, 65536)
)

HUNYUAN = Case("HunyuanVideo", (1, 24, 119056, 119056, 128), BF16, mask="bool", prompts=Prompts(256, (128,), True))

SQUARE = (
    Case("Chroma", FLUX.shape, BF16, mask="square bias", prompts=Prompts(512, (60,))),
    # The text has room for the tokens of three encoders.
    Case(
        "HunyuanVideo 1.5, 61 frames at 480p",
        (1, 16, 27425, 27425, 128),
        BF16,
        mask="square bool",
        prompts=Prompts(1985, (120,), at_end=True),
    ),
    Case("Dense bias, D=128", FLUX.shape, BF16, mask="dense"),
)

SEARCHES = {
    FLUX: "first key",
    WAN_CROSS: "other lengths",
    WAN_SELF: "other lengths",
    SDXL: "another head dim and dtype",
}

TRAINING = (SDXL, SD35, FLUX)
OTHER_TRAINING = (
    replace(CAUSAL, name="Causal, trained"),
    replace(WAN_CROSS, name="Wan 1.3B cross, trained"),
    replace(QWEN, name="Qwen-Image, bool mask"),
    Case(
        "PixArt, float mask",
        (16, 16, 4096, 300, 72),
        FP16,
        mask="additive",
        prompts=Prompts(300, tuple(range(270, 29, -16))),
    ),
)
DROPOUT = (
    replace(SDXL, name="Dropout, SDXL shape", dropout=0.1),
    replace(FLUX, name="Dropout, FLUX shape", dropout=0.1),
)

GROWTH = tuple(Case(f"Length {length}", (1, 4, length, length, 128), BF16) for length in (4096, 8192, 16384))
