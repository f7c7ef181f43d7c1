"""The models, and the ways to run them."""

from __future__ import annotations

from dataclasses import dataclass

FP8 = "tuned-fp8"
LABELS = {
    "eager": "Eager",
    "patched": "Patched eager",
    "compile": "torch.compile",
    "max-autotune": "max-autotune",
    "tuned": 'backend="tuned"',
    FP8: 'backend="tuned", fp8',
}
EXACT = tuple(name for name in LABELS if name != FP8)
SEARCHING = ("patched", "tuned", FP8)
COMPILED = ("compile", "max-autotune", "tuned", FP8)


@dataclass(frozen=True)
class Case:
    """`model` is one of `torch_tunedops.cli.models`. With `graphs`, every compiled contender uses CUDA graphs.

    Unless the case `descends`, max-autotune leaves out its coordinate descent, which compiles one candidate at a time.
    `by_block` compiles only the repeated blocks. `blocks` and `pixels` replace the model's usual size. A case with
    `further_pixels` also times the first step at that size, after its warm start.
    """

    name: str
    model: str
    graphs: bool = False
    training: bool = False
    descends: bool = True
    contenders: tuple[str, ...] = EXACT
    by_block: bool = False
    blocks: int | None = None
    pixels: int | None = None
    further_pixels: int | None = None


FLUX = Case("FLUX.1", "flux")
SD35 = Case("SD3.5 large", "sd35")
WAN = Case("Wan 1.3B", "wan", contenders=(*EXACT, FP8))
SDXL = Case("SDXL", "sdxl", graphs=True, descends=False)
STEPS = (FLUX, SD35, WAN, SDXL)
_RIVALS = ("compile", "tuned")
OTHERS = (
    Case("SD3.5 large, forward and backward", "sd35", training=True, contenders=_RIVALS),
    Case("Host: SDXL whole", "sdxl", contenders=_RIVALS),
    Case("Host: SDXL by block", "sdxl", contenders=("eager", "patched", *_RIVALS), by_block=True, blocks=10),
    Case("Host: SD 1.5 by block", "sd15", contenders=("eager", "patched", *_RIVALS), by_block=True),
    Case("Host: small FLUX.1 by block", "flux", contenders=_RIVALS, by_block=True, pixels=512),
    Case("First call: FLUX.1 by block", "flux", contenders=_RIVALS, by_block=True, further_pixels=768),
)
