"""A projection that is cut along its features becomes a linear for each part, if an activation follows one of them.

Single-stream blocks make q, k, v and the feed-forward's input in one projection. Apart, the last takes in its
activation. The other parts lose the gaps between their rows.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import Node

from torch_tunedops.compiler import calls, chains, payoff
from torch_tunedops.compiler.division import Division
from torch_tunedops.compiler.editing import Editor
from torch_tunedops.compiler.graph import Graph
from torch_tunedops.compiler.rewrites.linear import Epilogue, epilogues, objection_to, read_linear
from torch_tunedops.compiler.rewrites.scaled_linear import has_epilogue
from torch_tunedops.compiler.values import elements, example, is_float, is_last_dim, same, slice_of
from torch_tunedops.library.checks import estimate
from torch_tunedops.ops.scaled_linear.op import rounds_input

_NARROWEST_PART = 1024
_UNIT = 16  # Of a part's width, so that the next part's bias and scales start at a multiple of 16 bytes.


def propose(graph: Graph, node: Node) -> Iterator[Division | str]:
    call = read_linear(node) or calls.read(node, "scaled_linear")
    if call is None or not is_float(node) or len(epilogues(graph, node)) > 1:
        return
    is_scaled = calls.name_of(node) == "scaled_linear"
    if is_scaled and (has_epilogue(call) or not rounds_input(example(call.input), example(call.weight).dtype)):
        return
    parts = _parts(graph, node)
    fused = {part: found[1] for part in parts if (found := epilogues(graph, part))[-1].activation}
    if len(parts) < 2 or not fused:
        return
    if example(node).requires_grad:
        yield "gradients are recorded, and that of the input would be summed from parts"
        return
    objections = (_objection_to(graph, part, epilogue, is_scaled) for part, epilogue in fused.items())
    objection = next(filter(None, objections), None) or _objection(call, node, parts, fused)
    yield Division(f"linear + {len(parts)} parts", parts, functools.partial(_build, node, call), objection)


def _parts(graph: Graph, node: Node) -> list[Node]:
    """List the cuts along the last dim of `node`, if nothing else reads it."""
    readers = graph.readers(node)
    if len(readers) == 1 and (split := calls.read(readers[0], "split", "chunk")):
        items = graph.readers(readers[0])
        are_items = all((x := calls.read(item, "getitem")) and isinstance(x.index, int) for item in items)
        return items if are_items and is_last_dim(split.dim, node) else []
    cuts = [(x := calls.read(reader, "getitem")) and slice_of(x.index, node) for reader in readers]
    return readers if all(cut and cut.step == 1 and is_last_dim(cut.dim, node) for cut in cuts) else []


def _objection_to(graph: Graph, part: Node, epilogue: Epilogue, is_scaled: bool) -> str | None:
    """Dividing gains nothing unless the activation is then fused."""
    onward = None if is_scaled else payoff.fuses_onward(graph, chains.settled(graph, epilogue.last))
    return objection_to(graph, part, epilogue) or onward


def _objection(call: SimpleNamespace, node: Node, parts: list[Node], fused: dict[Node, Epilogue]) -> str | None:
    widths = [estimate(example(part).shape[-1]) for part in parts]
    if any(width < _NARROWEST_PART or width % _UNIT for width in widths):
        return "a part is narrow or unaligned"
    if sum(widths) > estimate(example(node).shape[-1]):
        return "the parts overlap, and would be computed twice"
    saved = sum(2 * elements(epilogue.last) for epilogue in fused.values())
    further_calls = len(parts) - 1 + sum(epilogue.takes_two_calls for epilogue in fused.values())
    if further_calls * elements(call.input) >= saved:
        return "reading the input for each part would cost more than the activation's pass"
    return None


def _build(node: Node, call: SimpleNamespace, editor: Editor, part: Node) -> Node:
    source, index = part.args

    def cut(x: Any) -> Any:
        """Cut a parameter, which is a scalar or has a row for each feature, as the model cuts the result."""
        if x is None or same(example(x).numel(), 1):
            return x
        if source is node:
            items = index if isinstance(index, tuple) else (index,)
            return editor.call(operator.getitem, x, next(i for i in items if i is not ... and i != slice(None)))
        if split := calls.read(source, "split"):
            return editor.call(operator.getitem, editor.call(torch.split, x, split.sizes), index)
        chunk: Any = calls.read(source, "chunk")
        return editor.call(operator.getitem, editor.call(torch.chunk, x, chunk.chunks), index)

    scale = [call.weight_scale] if calls.name_of(node) == "scaled_linear" else []
    return editor.call(node.target, call.input, *map(cut, (call.weight, *scale, call.bias)))
