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
    """

    name: str
    model: str
    graphs: bool = False
    training: bool = False
    descends: bool = True
    contenders: tuple[str, ...] = EXACT


FLUX = Case("FLUX.1", "flux")
SD35 = Case("SD3.5 large", "sd35")
WAN = Case("Wan 1.3B", "wan", contenders=(*EXACT, FP8))
SDXL = Case("SDXL", "sdxl", graphs=True, descends=False)
STEPS = (FLUX, SD35, WAN, SDXL)
OTHERS = (
    Case("SDXL without CUDA graphs", "sdxl", contenders=("compile", "tuned")),
    Case("SD3.5 large, forward and backward", "sd35", training=True, contenders=("compile", "tuned")),
)
