"""The rewrites. Each looks at one node, and offers ways to replace the chain around it, the best first."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch.fx import Node

from torch_tunedops.compiler.division import Division
from torch_tunedops.compiler.editing import Offer
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites import (
    attention,
    divide_linear,
    group_norm,
    layer_norm,
    linear,
    quantize,
    rejoin,
    rms_norm,
    rope,
    scaled_linear,
    scaled_mm,
    split_linear,
    torchao_linear,
)

AnyOffer = Offer | Division
Propose = Callable[[Graph, Node], Iterator[AnyOffer]]

REWRITES: dict[str, Propose] = {
    "rejoin": rejoin.propose,
    "torchao": torchao_linear.propose,
    "split_linear": split_linear.propose,
    "divide_linear": divide_linear.propose,
    "attention": attention.propose,
    "rope": rope.propose,
    "scaled_mm": scaled_mm.propose,
    "scaled_linear": scaled_linear.propose,
    "quantize_in_norm": quantize.propose_in_norm,
    "quantize_in_linear": quantize.propose_in_linear,
    "rms_norm": rms_norm.propose,
    "layer_norm": layer_norm.propose,
    "group_norm": group_norm.propose,
    "linear": linear.propose,
}
"""In the order in which they run. Whether one pays depends on what reads its result, so consumers come first."""
