"""The models, and the ways to run them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """`model` is one of `torch_tunedops.cli.models`. `depths` has the real length of each of its lists of blocks."""

    name: str
    model: str
    size: str
    depths: Mapping[str, int]


@dataclass(frozen=True)
class Way:
    """`linears` is "bf16", a precision of `tt.quantize`, "torchao" for all, or "torchao-same" for those we convert."""

    label: str
    linears: str
    backend: str = "inductor"
    fp8_attention: bool = False


# The largest comes last, when the others' processes have left the GPU.
CASES = (
    Case("Wan 1.3B", "wan", "81 frames of 832 x 480", {"blocks": 30}),
    Case("FLUX.1", "flux", "1024 x 1024", {"transformer_blocks": 19, "single_transformer_blocks": 38}),
    Case("Qwen-Image", "qwen", "1328 x 1328", {"transformer_blocks": 60}),
)
WAYS = {
    "bf16": Way("bf16, torch.compile", "bf16"),
    "torchao": Way("torchao, torch.compile", "torchao"),
    "torchao-same": Way("torchao on our layers, torch.compile", "torchao-same"),
    "torchao-tuned": Way("torchao, our backend", "torchao", "tuned"),
    "torchao-tuned-fp8": Way("torchao, our backend, fp8 attention", "torchao", "tuned", True),
    "tuned": Way("bf16, our backend", "bf16", "tuned"),
    "fp8": Way("Our fp8, fp8 attention", "fp8", "tuned", True),
    "int8": Way("Our int8, fp8 attention", "int8", "tuned", True),
}
USUAL = ("bf16", "torchao", "torchao-tuned", "torchao-tuned-fp8", "fp8")
BASELINES = ("bf16", "torchao")
