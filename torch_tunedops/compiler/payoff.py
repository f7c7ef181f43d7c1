"""Objections to a rewrite that would not make the graph faster. Each function returns one in words, or None.

Inductor cannot fuse across our ops, so the steps around one may take further kernels, which the host must launch.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from torch_tunedops.arch import detect
from torch_tunedops.compiler import calls
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.values import elements, example
from torch_tunedops.library.checks import estimate

LEAST_ELEMENTS = 2**21
"""The smallest result for which a fusion gains."""
LEAST_MODULATED = 5 * 2**20
"""The same with a gate, a scale or a shift. Below it, the host's time for the further kernels outweighs the gain."""

_LONGEST_PROMOTED_SUM = 6144
_FUSED_BY_INDUCTOR = (*calls.POINTWISE, *calls.COPIES)


def too_small(node: Node, modulated: bool = False) -> str | None:
    count, least = elements(node), LEAST_MODULATED if modulated else LEAST_ELEMENTS
    return f"{count} elements are too few: it pays from {least}" if count < least else None


def fuses_onward(graph: Graph, end: Node) -> str | None:
    if all(calls.name_of(node) in _FUSED_BY_INDUCTOR for node in graph.consumers(end)):
        return "Inductor fuses it into the pointwise ops that follow, which have to run anyway"
    return None


def fuses_operand(graph: Graph, operand: Node | None, end: Node) -> str | None:
    if operand is None or calls.name_of(operand) not in calls.POINTWISE or len(graph.readers(operand)) > 1:
        return None
    if elements(operand) < elements(end):
        return None
    return "Inductor computes an operand on the fly that the op would need written out"


def widened(graph: Graph, end: Node) -> str | None:
    value = example(end)
    if value.dtype == torch.float32 and value.device.type in graph.state[end].autocast:
        return "under autocast Inductor rounds the result on the fly, where the op would write it in float32"
    return None


def norm(graph: Graph, end: Node, modulated: bool = False) -> str | None:
    return too_small(end, modulated) or widened(graph, end) or fuses_onward(graph, end)


def slow_product(node: Node) -> str | None:
    value = example(node)
    if value.dtype == torch.float32:
        return "cuBLAS is faster in float32"
    if not detect(value.device).has_wgmma:
        return "on this GPU the fused linear is not known to beat Inductor"
    return None


def long_promoted_sum(input: Node) -> str | None:
    if estimate(example(input).shape[-1]) > _LONGEST_PROMOTED_SUM:
        return "without fast accumulation, cuBLAS gains more on so long a sum than the epilogue saves"
    return None
